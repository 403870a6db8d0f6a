//! Serves one client, on a thread of its own. Whatever it sends can end only this connection.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use offramp_gpu::{Device, Event};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, pidfd_open};
use serde_json::Value;

use super::handover::{Memo, Opening};
use super::job::Snapshot;
use super::note;
use super::protocol::{self, HOW_TO_UPGRADE, Loan, Request, Response, VERSION};
use super::registry::Seat;
use super::remote::{Link, Remote};
use super::server::JobKeeper;
use super::socket::{self, PATIENCE, Quiet};
use crate::base::{Bytes, Error, OnProgress, Result};
use crate::session::{Call, Operand, Step, StepReport, Transport, download_whole, reply};

const PROGRESS_EVERY: Duration = Duration::from_millis(100);
const MAX_MEMO_BYTES: usize = 1 << 30;

pub(super) fn serve(keeper: &JobKeeper, stream: &UnixStream) {
    let served = converse(keeper, stream);
    if let Some(cause) = served.err().filter(|cause| !is_departure(cause)) {
        note(format_args!("a client is refused: {cause}"));
        let _ = protocol::send(
            Quiet(stream),
            &Response::failed(&Error::Service(cause.to_string())),
        );
    }
    let _ = stream.shutdown(Shutdown::Both);
}

fn is_departure(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof, WouldBlock};
    matches!(
        cause.kind(),
        UnexpectedEof | BrokenPipe | ConnectionReset | WouldBlock
    )
}

fn converse(keeper: &JobKeeper, stream: &UnixStream) -> io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let pid = socket::check_peer(stream)?;
    match protocol::receive(stream)? {
        Request::Hello { version } if version == VERSION => {
            respond(stream, reply(Ok(&keeper.saves)), Vec::new())?;
        }
        Request::Hello { version } => {
            let client = version.as_str().unwrap_or("an earlier one");
            let cause = format!(
                "the service is version {VERSION}, and this client {client:.80}; they must be the \
                 same. {HOW_TO_UPGRADE}. If the client is the older one, upgrade that instead"
            );
            return Err(io::Error::other(cause));
        }
        _ => return Err(io::Error::other("the first message must be a hello")),
    }
    loop {
        let result = match protocol::receive(stream)? {
            Request::List => reply(Ok(keeper.list())),
            Request::Drop(job) => reply(keeper.drop_job(&job)),
            Request::Checkpoint { job, folder } => with_progress(stream, |progress| {
                reply(keeper.checkpoint(&job, folder, progress))
            }),
            Request::Open(opening) => {
                let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
                return attend(keeper, stream, *opening, process);
            }
            _ => Err(Error::Invalid("this request needs an open job".to_owned())),
        };
        respond(stream, result, Vec::new())?;
    }
}

fn respond(stream: &UnixStream, result: Result<Value>, returned: Vec<u64>) -> io::Result<()> {
    let response = result.map_or_else(
        |error| Response::failed(&error),
        |value| Response::Done(value, returned),
    );
    protocol::send(Quiet(stream), &response)
}

/// Runs `work`, which the client hears of now and then, and may call off.
fn with_progress(
    stream: &UnixStream,
    work: impl FnOnce(OnProgress<'_>) -> Result<Value>,
) -> Result<Value> {
    let (mut untold_bytes, mut told_at) = (0, Instant::now());
    work(&mut |bytes| {
        untold_bytes += bytes;
        if told_at.elapsed() < PROGRESS_EVERY {
            return Ok(());
        }
        told_at = Instant::now();
        let told = protocol::send(
            Quiet(stream),
            &Response::Progress(std::mem::take(&mut untold_bytes)),
        );
        match told.and_then(|()| protocol::receive(stream)) {
            Ok(Request::Continue(true)) => Ok(()),
            _ => Err(Error::Invalid("it was called off".to_owned())),
        }
    })
}

/// Serves a trainer from its `Open` until it goes.
fn attend(
    keeper: &JobKeeper,
    stream: &UnixStream,
    opening: Opening,
    process: Option<OwnedFd>,
) -> io::Result<()> {
    // A trainer may think for as long as it likes.
    stream.set_read_timeout(None)?;
    let (link, client_ends) = Link::new()?;
    let seat = match keeper.registry.open(opening) {
        Ok(seat) => seat,
        Err(error) => return respond(stream, Err(error), Vec::new()),
    };
    let mut trainer = Trainer {
        seat: &seat,
        link: &link,
        staged: None,
    };
    let served = std::thread::scope(|scope| {
        let watch = || {
            wait_for_departure(stream, process.as_ref());
            let _ = stream.shutdown(Shutdown::Read);
            link.close();
            seat.job.lose(seat.rank, seat.generation);
        };
        std::thread::Builder::new().spawn_scoped(scope, watch)?;
        let served = trainer.serve(stream, client_ends);
        let _ = stream.shutdown(Shutdown::Read); // Ends the watch.
        served
    });
    keeper.registry.leave(seat);
    served
}

/// A dead trainer's forked workers may keep its socket open, so its process is watched too.
fn wait_for_departure(stream: &UnixStream, process: Option<&OwnedFd>) {
    let mut watched = vec![PollFd::new(stream, PollFlags::RDHUP)];
    watched.extend(process.map(|process| PollFd::new(process, PollFlags::IN)));
    let _ = rustix::io::retry_on_intr(|| poll(&mut watched, None));
}

struct Trainer<'a> {
    seat: &'a Seat,
    link: &'a Arc<Link>,
    staged: Option<Arc<Snapshot>>,
}

impl Trainer<'_> {
    fn serve(&mut self, stream: &UnixStream, client_ends: [UnixStream; 2]) -> io::Result<()> {
        let Seat {
            job, rank, engine, ..
        } = self.seat;
        let written_since = job.state.lock().ranks[*rank].written_since_memo;
        let memo = self.committed().map(|committed| Memo {
            written_since,
            ..committed.memo.clone()
        });
        match &memo {
            Some(memo) => note(format_args!(
                "job '{}': rank {rank} attaches at step {}",
                job.name, memo.step
            )),
            None => note(format_args!("job '{}': rank {rank} starts", job.name)),
        }
        respond(stream, reply(Ok(memo)), Vec::new())?;
        let engine = &*engine.session.engine();
        let arenas = [
            engine.weights_arena(),
            engine.board().arena(),
            &self.link.ring,
        ];
        let arenas = arenas
            .into_iter()
            .filter_map(|arena| Some(arena.file()?.as_fd()));
        let descriptors: Vec<_> = arenas.chain(client_ends.iter().map(AsFd::as_fd)).collect();
        socket::send_descriptors(stream, &descriptors)?;
        drop(client_ends);
        loop {
            let request = protocol::receive(stream)?;
            let result = with_progress(stream, |progress| {
                Error::catching(|| self.handle(request, progress))
            });
            let returned = if result.is_ok() {
                self.link.take_returned()
            } else {
                Vec::new()
            };
            respond(stream, result, returned)?;
        }
    }

    fn handle(&mut self, request: Request, progress: OnProgress<'_>) -> Result<Value> {
        match request {
            Request::Call(call, loan) => self.call(call, loan, progress),
            Request::Step(step) => reply(self.step(step)),
            Request::Stage(memo, loan) => reply(self.stage(memo, loan)),
            Request::Commit(description) => {
                let rank = &mut self.seat.job.state.lock().ranks[self.seat.rank];
                // Only a step, or a state that was set anew, makes up for earlier writes.
                rank.written_since_memo &= rank.memo.is_some();
                (rank.memo, rank.description) = (self.staged.take(), Some(description.into()));
                Ok(Value::Null)
            }
            Request::Recall(loan) => {
                let memo = self
                    .committed()
                    .filter(|memo| memo.tensors.len() == loan.len_bytes);
                let memo =
                    memo.ok_or_else(|| Error::Invalid("there is no such memo".to_owned()))?;
                reply(Ok(
                    Remote.upload(&[(self.link.borrow(loan), &memo.tensors)])?
                ))
            }
            _ => Err(Error::Invalid(
                "this request needs a connection of its own".to_owned(),
            )),
        }
    }

    fn call(&mut self, call: Call, loan: Option<Loan>, progress: OnProgress<'_>) -> Result<Value> {
        let session = &self.seat.engine.session;
        match call {
            Call::Restore { .. } => self.commit(None),
            Call::WriteWeights(_)
            | Call::PullWeights(_)
            | Call::NoteOverwrite(_)
            | Call::Write { .. } => {
                self.seat.job.state.lock().ranks[self.seat.rank].written_since_memo = true;
            }
            _ => {}
        }
        let operand = match loan {
            None => Operand::None,
            Some(loan) if loan.on_device => Operand::Device(self.link.borrow(loan)),
            Some(loan) => Operand::Host(self.link.borrow(loan)),
        };
        session.execute(call, operand, &Remote, progress)
    }

    fn stage(&mut self, memo: Memo, loan: Loan) -> Result<()> {
        if loan.len_bytes > MAX_MEMO_BYTES {
            let (given, limit) = (Bytes(loan.len_bytes as u64), Bytes(MAX_MEMO_BYTES as u64));
            return Err(Error::Invalid(format!(
                "the model's buffers and the script's own tensors in optimizer.state take {given}, \
                 and the service keeps {limit}. Run this job without the service"
            )));
        }
        let tensors = download_whole(&Remote, self.link.borrow(loan))?;
        self.staged = Some(Arc::new(Snapshot { memo, tensors }));
        Ok(())
    }

    fn step(&mut self, step: Step) -> Result<StepReport> {
        let session = &self.seat.engine.session;
        step.groups_for(&session.engine())?; // After the commit, nothing may refuse it.
        let memo = self
            .staged
            .take()
            .ok_or_else(|| Error::Invalid("a step needs a staged memo".to_owned()))?;
        // Gradients that were still on their way when the client went must not be stepped on.
        session.engine().synchronize()?;
        if self.link.is_closed() {
            return Err(Error::Service("the client has gone".to_owned()));
        }
        self.seat.job.commit_step(self.seat.generation)?;
        self.commit(Some(memo));
        session.take_step(step, Event::done())
    }

    fn committed(&self) -> Option<Arc<Snapshot>> {
        self.seat.job.state.lock().ranks[self.seat.rank]
            .memo
            .clone()
    }

    fn commit(&self, memo: Option<Arc<Snapshot>>) {
        let rank = &mut self.seat.job.state.lock().ranks[self.seat.rank];
        (rank.memo, rank.written_since_memo) = (memo, false);
    }
}
