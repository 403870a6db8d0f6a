//! A trainer's way to an engine in the service.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use offramp_gpu::{Device, DeviceBuffer, Event};
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::handover::{Description, Memo, Opening};
use super::lender::{Lender, Purpose};
use super::protocol::{self, HOW_TO_UPGRADE, Request, Response, VERSION};
use super::remote::CHANNELS;
use super::saves::Saves;
use super::socket::{self, PATIENCE, Quiet};
use crate::base::{Arena, Error, OnProgress, Result};
use crate::engine::{Board, Milestone};
use crate::session::{Call, Operand, Step, StepReport, Transport};

/// Few enough for their responses to fit the socket's buffer.
const MAX_UNANSWERED: usize = 32;

#[derive(Default)]
struct Turn {
    times_out: bool,
    unanswered: usize,
}

/// A connection to the service.
pub struct Control {
    path: PathBuf,
    stream: UnixStream,
    /// Held from a request to its response.
    turn: Mutex<Turn>,
    /// Once the connection is broken, every later request fails the same way.
    failure: OnceLock<Error>,
}

impl Control {
    /// Connects to a service of this very version, and learns where it saves its jobs.
    pub fn connect(path: &Path) -> Result<(Self, Saves)> {
        let stream = socket::connect(path).and_then(|s| socket::check_peer(&s).map(|_| s));
        let stream = stream.map_err(|cause| {
            let path = path.display();
            Error::Service(format!(
                "cannot reach the service at {path}: {cause}. Start it with `offramp serve --socket {path}`"
            ))
        })?;
        let control = Self {
            path: path.to_owned(),
            stream,
            turn: Mutex::default(),
            failure: OnceLock::new(),
        };
        let version = VERSION.into();
        match control.request(&Request::Hello { version }, &mut |_| Ok(())) {
            // Such a service may have nowhere to save, and stopping it would then lose its jobs.
            Err(Error::Service(cause)) if cause.starts_with("malformed message") => {
                Err(Error::Service(format!(
                    "the service at {} is an earlier version than this client, {VERSION}. \
                     {HOW_TO_UPGRADE}. That version saves only with --checkpoint-dir: if it has \
                     none, first run its own `offramp serve checkpoint JOB --checkpoint-dir DIR`, \
                     and give DIR to the new one",
                    path.display()
                )))
            }
            greeting => Ok((control, parse(greeting?)?)),
        }
    }

    /// Sends a request, and waits for its result.
    pub fn request(&self, request: &Request, progress: OnProgress<'_>) -> Result<Value> {
        self.exchange(request, progress).map(|(value, _)| value)
    }

    /// Also returns the loans that have ended.
    fn exchange(&self, request: &Request, progress: OnProgress<'_>) -> Result<(Value, Vec<u64>)> {
        // These take no work, so silence means that the service is frozen.
        let is_prompt = matches!(
            request,
            Request::Hello { .. } | Request::List | Request::Call(Call::Wait { .. }, _)
        );
        let mut turn = self.send(request)?;
        let mut converse = || {
            if std::mem::replace(&mut turn.times_out, is_prompt) != is_prompt {
                self.stream
                    .set_read_timeout(is_prompt.then_some(3 * PATIENCE))?;
            }
            let (mut going_on, mut ended) = (Ok(()), Vec::new());
            loop {
                match protocol::receive(&self.stream)? {
                    Response::Done(value, loans) => {
                        ended.extend(loans);
                        match turn.unanswered.checked_sub(1) {
                            Some(fewer) => turn.unanswered = fewer,
                            None => return Ok(Ok((value, ended))),
                        }
                    }
                    // Its caller has gone on as if it had worked.
                    Response::Failed(failure, message) if turn.unanswered > 0 => {
                        return Ok(Err(self.fail(failure.error(message))));
                    }
                    Response::Failed(failure, message) => {
                        return Ok(going_on.and(Err(failure.error(message))));
                    }
                    Response::Progress(bytes) => {
                        going_on = progress(bytes);
                        protocol::send(Quiet(&self.stream), &Request::Continue(going_on.is_ok()))?;
                    }
                }
            }
        };
        converse().unwrap_or_else(|cause| Err(self.lost(cause)))
    }

    /// Sends a request whose result is known, and leaves its response to the next exchange.
    fn post(&self, request: &Request) -> Result<()> {
        self.send(request).map(|mut turn| turn.unanswered += 1)
    }

    fn can_post(&self) -> bool {
        self.turn.lock().unanswered < MAX_UNANSWERED
    }

    fn send(&self, request: &Request) -> Result<MutexGuard<'_, Turn>> {
        let frame = protocol::encode(request).map_err(|cause| Error::Invalid(cause.to_string()))?;
        let turn = self.turn.lock();
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        let sent = io::Write::write_all(&mut Quiet(&self.stream), &frame);
        sent.map(|()| turn).map_err(|cause| self.lost(cause))
    }

    fn lost(&self, cause: io::Error) -> Error {
        let what = match cause.kind() {
            io::ErrorKind::WouldBlock => "does not answer".to_owned(),
            io::ErrorKind::InvalidData => format!("sent a {cause}"),
            _ => "has stopped or died".to_owned(),
        };
        self.fail(Error::Service(format!(
            "the service at {} {what}",
            self.path.display()
        )))
    }

    /// Hangs up, which detaches from a job. Returns the first failure.
    fn fail(&self, error: Error) -> Error {
        let first = self.failure.get_or_init(|| error).clone();
        let _ = self.stream.shutdown(Shutdown::Both);
        first
    }
}

/// One rank's hold on a job. Dropping it detaches, and the job lives on.
pub struct Client {
    control: Arc<Control>,
    lender: Arc<Lender>,
    weights: Arc<Arena>,
    board: Board,
    channels: Vec<(UnixStream, JoinHandle<()>)>,
    /// What the job had committed, if it was there before.
    pub resumed: Option<Memo>,
    /// Where the service saves each job, under its name, when it stops.
    pub saves: Saves,
}

impl Client {
    /// Starts the job, or attaches to it. `device` holds the tensors that calls will name.
    pub fn open(path: &Path, opening: Opening, device: Arc<dyn Device>) -> Result<Self> {
        let (control, saves) = Control::connect(path)?;
        let (control, request) = (Arc::new(control), Request::Open(Box::new(opening)));
        let resumed = parse(control.request(&request, &mut |_| Ok(()))?)?;
        let start = || {
            let descriptors = socket::receive_descriptors(&control.stream)?;
            let [weights, board, ring, channels @ ..]: [_; 3 + CHANNELS] =
                descriptors
                    .try_into()
                    .map_err(|_| io::ErrorKind::UnexpectedEof)?;
            let lender = Arc::new(Lender::new(device, Arena::view(&File::from(ring))?));
            let channels = channels
                .into_iter()
                .enumerate()
                .map(|(channel, descriptor)| {
                    start_channel(channel, descriptor.into(), lender.clone(), control.clone())
                });
            Ok(Self {
                resumed,
                saves,
                weights: Arc::new(Arena::view(&File::from(weights))?),
                board: Board::view(Arena::view(&File::from(board))?),
                channels: channels.collect::<io::Result<_>>()?,
                control: control.clone(),
                lender,
            })
        };
        start().map_err(|cause| control.lost(cause))
    }

    /// Hands over what the next step commits. `tensors` is in RAM.
    pub fn stage(&self, memo: Memo, tensors: DeviceBuffer) -> Result<()> {
        self.plain(&Request::Stage(
            memo,
            self.lender.lend(tensors, Purpose::InRam),
        ))
    }

    /// Commits what is staged, without a step.
    pub fn commit_job(&self, description: Description) -> Result<()> {
        self.plain(&Request::Commit(Box::new(description)))
    }

    /// Gets the tensors of the [`resumed`](Self::resumed) memo.
    pub fn recall(&self, tensors: DeviceBuffer) -> Result<()> {
        self.plain(&Request::Recall(self.lender.lend(tensors, Purpose::InRam)))
    }

    /// Detaches now. The weights stay mapped, since tensors may still lie over them.
    pub fn detach(&self) {
        self.control.fail(Error::Service(
            "this engine has detached from its job".to_owned(),
        ));
    }

    /// The calls that come for each tensor mostly need no answer. Waiting for one would stall the
    /// trainer just when the update has all the cores.
    fn known_result(&self, call: &Call) -> Option<Value> {
        let is_reached = |milestone| match milestone {
            Milestone::Weights(parameter) => self.board.has_weights(parameter),
            // A bound that holds nothing back is how a caller asks whether all is well.
            Milestone::GradientsBelow(usize::MAX) => false,
            Milestone::GradientsBelow(bytes) => self.lender.gradient_bytes.load(Relaxed) <= bytes,
            _ => false,
        };
        match *call {
            Call::PushGradients { .. } | Call::ClearGradient(_) => Some(Value::Null),
            Call::Wait { milestone, .. } => is_reached(milestone).then_some(Value::Bool(true)),
            _ => None,
        }
    }

    fn plain(&self, request: &Request) -> Result<()> {
        self.request(request, &mut |_| Ok(())).map(drop)
    }

    fn request(&self, request: &Request, progress: OnProgress<'_>) -> Result<Value> {
        let (value, returned) = self.control.exchange(request, progress)?;
        self.lender.take_back(&returned);
        Ok(value)
    }
}

fn parse<T: DeserializeOwned>(result: Value) -> Result<T> {
    serde_json::from_value(result).map_err(|cause| Error::Internal(cause.to_string()))
}

fn start_channel(
    channel: usize,
    stream: UnixStream,
    lender: Arc<Lender>,
    control: Arc<Control>,
) -> io::Result<(UnixStream, JoinHandle<()>)> {
    let own = stream.try_clone()?;
    let thread = std::thread::Builder::new()
        .name("offramp-lend".to_owned())
        .spawn(move || {
            if let Err(error) = Error::catching(|| lender.serve(channel, &own)) {
                control.fail(error);
            }
        });
    Ok((stream, thread?))
}

impl Transport for Client {
    fn call(&self, call: Call, operand: Operand, progress: OnProgress<'_>) -> Result<Value> {
        let known = self.known_result(&call).filter(|_| self.control.can_post());
        let loan = match (&call, operand) {
            // Losing another rank ends this process, but the job must outlive that.
            (Call::Fail(message), _) => {
                return Err(self.control.fail(Error::Rank(message.clone())));
            }
            (Call::AttachMirror(_), Operand::Device(buffer)) => {
                Some(self.lender.lend(buffer, Purpose::Mirror))
            }
            (Call::PushGradients { .. }, Operand::Device(buffer)) => {
                Some(self.lender.lend(buffer, Purpose::Gradient))
            }
            (_, Operand::Device(buffer)) => Some(self.lender.lend(buffer, Purpose::OnDevice)),
            (_, Operand::Host(buffer)) => Some(self.lender.lend(buffer, Purpose::InRam)),
            (_, Operand::None) => None,
        };
        let request = Request::Call(call, loan);
        match known {
            Some(result) => self.control.post(&request).map(|()| result),
            None => self.request(&request, progress),
        }
    }

    fn take_step(&self, step: Step, weights_free: Event) -> Result<StepReport> {
        self.lender.hold_mirrors_until(&weights_free);
        parse(self.request(&Request::Step(step), &mut |_| Ok(()))?)
    }

    fn weights(&self) -> &Arc<Arena> {
        &self.weights
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.detach();
        for (stream, thread) in self.channels.drain(..) {
            let _ = stream.shutdown(Shutdown::Both);
            let _ = thread.join();
        }
    }
}
