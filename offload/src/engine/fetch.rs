//! Streams weights to a device that holds only some of them at a time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use offramp_gpu::DeviceBuffer;
use serde::{Deserialize, Serialize};

use super::bus::Bus;
use super::peer::Peer;
use super::tracker::{Milestone, Tracker};
use super::weights::{HostWeights, Run};
use super::worker::Worker;
use crate::base::{Error, Result};
use crate::plan::Plan;

/// While one waits for its copy, the others queue theirs, so the bus never rests.
const FETCHERS: usize = 4;
/// Enough pages in flight to keep a drive busy.
const FETCHERS_FROM_DISK: usize = 16;
/// Of pages in RAM. More would save nothing, and hold up a weight that is needed at once.
const MAX_COPY_BYTES: usize = 32 << 20;

/// One shard of a tensor.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Part {
    /// Its holder, counted among those that were joined; None for this engine.
    pub peer: Option<usize>,
    /// Its index in the holder's engine.
    pub parameter: usize,
}

/// One copy.
struct Fetch {
    /// The parameter whose [`Milestone::Fetched`] this counts towards.
    ticket: usize,
    part: Part,
    /// Several only if they are in this engine's RAM.
    runs: Vec<Run>,
    /// The update that the weights must have had.
    pass: u64,
    target: DeviceBuffer,
}

pub(super) struct Fetchers {
    workers: Vec<Worker<Fetch>>,
    next: AtomicUsize,
    sources: Arc<Sources>,
}

impl Fetchers {
    pub fn start(
        plan: &Plan,
        weights: &Arc<HostWeights>,
        bus: &Bus,
        tracker: &Arc<Tracker>,
    ) -> Result<Self> {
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
            workers: (0..plan.weights.ring_slots.clamp(FETCHERS, FETCHERS_FROM_DISK))
                .map(start)
                .collect::<Result<_>>()?,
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
        let mut copies = Vec::new();
        for &part in parts {
            copies.extend(
                self.sources
                    .copies_of(part)?
                    .into_iter()
                    .map(|runs| (part, runs)),
            );
        }
        let held: usize = copies.iter().map(|(_, runs)| len_bytes(runs)).sum();
        let room = target.len_bytes();
        if held != room {
            return Err(Error::Invalid(format!(
                "'{name}' has {held} bytes of weights, not {room}"
            )));
        }
        let weights = &self.sources.weights;
        let is_in_arena = |(part, runs): &(Part, Vec<Run>)| {
            part.peer.is_none() && weights.store().is_resident(runs[0].page)
        };
        if copies.iter().any(is_in_arena) {
            weights.pin();
        }
        self.sources.tracker.fetch_started(parameter, copies.len());
        let (pass, mut start) = (self.sources.tracker.passes(), 0);
        for (part, runs) in copies {
            let target = target.slice(start..start + len_bytes(&runs));
            start += target.len_bytes();
            let worker = &self.workers[self.next.fetch_add(1, Relaxed) % self.workers.len()];
            worker.send(Fetch {
                ticket: parameter,
                part,
                runs,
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
    /// The runs of each copy that a part takes.
    fn copies_of(&self, part: Part) -> Result<Vec<Vec<Run>>> {
        let runs = match part.peer {
            None => self.weights.runs_of(part.parameter)?,
            Some(peer) => self.peer(peer)?.runs_of(part.parameter)?,
        };
        let mut copies: Vec<Vec<Run>> = Vec::new();
        for run in runs {
            let may_join = part.peer.is_none() && self.weights.store().is_resident(run.page);
            match copies.last_mut() {
                Some(last) if may_join && len_bytes(last) < MAX_COPY_BYTES => last.push(run),
                _ => copies.push(vec![run]),
            }
        }
        Ok(copies)
    }

    fn peer(&self, index: usize) -> Result<&Peer> {
        let peer = self.peers.get().and_then(|peers| peers.get(index));
        peer.ok_or_else(|| Error::Invalid(format!("no peer {index} was joined")))
    }

    fn run(&self, fetch: Fetch) {
        let Fetch {
            ticket,
            part,
            runs,
            pass,
            target,
        } = fetch;
        // A failure is latched for whoever waits.
        let _ = self.tracker.guard(|| match part.peer {
            Some(peer) => {
                let upload = |bytes: &[u8]| self.bus.upload(&[(target, bytes)]);
                self.peer(peer)?
                    .read(part.parameter, &runs[0], pass, upload)
            }
            None => {
                self.tracker.wait(Milestone::Weights(part.parameter))?;
                self.weights.upload(&runs, target)
            }
        });
        self.tracker.run_fetched(ticket);
    }
}

fn len_bytes(runs: &[Run]) -> usize {
    runs.iter().map(|run| run.bytes.len()).sum()
}
