//! Streams weights to a device that holds only some of them at a time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use offramp_gpu::DeviceBuffer;
use serde::Deserialize;

use super::bus::Bus;
use super::peer::Peer;
use super::tracker::{Milestone, Tracker};
use super::weights::{HostWeights, Run};
use super::worker::Worker;
use crate::base::{Error, Result};

/// Enough pages in flight to keep a drive or a bus busy.
const FETCHERS: usize = 4;

/// One shard of a tensor.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Part {
    /// Its holder, counted among those that were joined; None for this engine.
    pub peer: Option<usize>,
    /// Its index in the holder's engine.
    pub parameter: usize,
}

struct PageFetch {
    /// The parameter whose [`Milestone::Fetched`] this counts towards.
    ticket: usize,
    part: Part,
    run: Run,
    /// The update that the weights must have had.
    pass: u64,
    target: DeviceBuffer,
}

pub(super) struct Fetchers {
    workers: Vec<Worker<PageFetch>>,
    next: AtomicUsize,
    sources: Arc<Sources>,
}

impl Fetchers {
    pub fn start(weights: &Arc<HostWeights>, bus: &Bus, tracker: &Arc<Tracker>) -> Result<Self> {
        let sources = Arc::new(Sources {
            weights: weights.clone(),
            peers: OnceLock::new(),
            bus: bus.clone(),
            tracker: tracker.clone(),
        });
        let start = |_| {
            let sources = sources.clone();
            Worker::start("fetch", move |fetches| {
                fetches.into_iter().for_each(|fetch| sources.run(fetch))
            })
        };
        Ok(Self {
            workers: (0..FETCHERS).map(start).collect::<Result<_>>()?,
            next: AtomicUsize::new(0),
            sources,
        })
    }

    pub fn join(&self, peers: Vec<Peer>) -> Result<()> {
        let joined = self.sources.peers.set(peers);
        joined.map_err(|_| Error::Invalid("peers are joined once".to_owned()))
    }

    /// Queues the copies of `parts`, back to back, to the `target` of the parameter called `name`.
    pub fn fetch(
        &self,
        parameter: usize,
        name: &str,
        parts: &[Part],
        target: &DeviceBuffer,
    ) -> Result<()> {
        let mut runs = Vec::new();
        for &part in parts {
            runs.extend(
                self.sources
                    .runs_of(part)?
                    .into_iter()
                    .map(|run| (part, run)),
            );
        }
        let held: usize = runs.iter().map(|(_, run)| run.bytes.len()).sum();
        let room = target.len_bytes();
        if held != room {
            return Err(Error::Invalid(format!(
                "'{name}' has {held} bytes of weights, not {room}"
            )));
        }
        self.sources.tracker.fetch_started(parameter, runs.len());
        let (pass, mut start) = (self.sources.tracker.passes(), 0);
        for (part, run) in runs {
            let target = target.slice(start..start + run.bytes.len());
            start += run.bytes.len();
            let worker = &self.workers[self.next.fetch_add(1, Relaxed) % FETCHERS];
            worker.send(PageFetch {
                ticket: parameter,
                part,
                run,
                pass,
                target,
            });
        }
        Ok(())
    }
}

/// Where the fetching threads find weights, and what they send them with.
struct Sources {
    weights: Arc<HostWeights>,
    /// The weights of the other ranks on this machine.
    peers: OnceLock<Vec<Peer>>,
    bus: Bus,
    tracker: Arc<Tracker>,
}

impl Sources {
    fn runs_of(&self, part: Part) -> Result<Vec<Run>> {
        match part.peer {
            None => self.weights.runs_of(part.parameter),
            Some(peer) => self.peer(peer)?.runs_of(part.parameter),
        }
    }

    fn peer(&self, index: usize) -> Result<&Peer> {
        let peer = self.peers.get().and_then(|peers| peers.get(index));
        peer.ok_or_else(|| Error::Invalid(format!("no peer {index} was joined")))
    }

    fn run(&self, fetch: PageFetch) {
        let PageFetch {
            ticket,
            part,
            run,
            pass,
            target,
        } = fetch;
        let upload = |bytes: &[u8]| self.bus.upload(&[(target, bytes)]);
        // A failure is latched for whoever waits.
        let _ = self.tracker.guard(|| match part.peer {
            Some(peer) => self.peer(peer)?.read(part.parameter, &run, pass, upload),
            None => {
                self.tracker.wait(Milestone::Weights(part.parameter))?;
                upload(&self.weights.lock(run.page)?[run.bytes])
            }
        });
        self.tracker.page_fetched(ticket);
    }
}
