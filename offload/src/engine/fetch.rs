//! Streams weights to a device that holds only some of them at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use offramp_gpu::DeviceBuffer;
use serde::{Deserialize, Serialize};

use super::core::Core;
use super::peer::Peer;
use super::worker::Worker;
use super::{Engine, Milestone};
use crate::base::{Error, Result};

/// Enough pages in flight to keep a drive or a bus busy.
const FETCHERS: usize = 4;

/// One shard of a tensor.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Part {
    /// Its holder, counted among those that were joined; None for this engine.
    pub peer: Option<usize>,
    /// Its index in the holder's engine.
    pub parameter: usize,
}

/// The weights of one parameter within one page.
#[derive(Clone, serde::Deserialize, serde::Serialize)]
pub(super) struct Run {
    pub page: usize,
    pub bytes: Range<usize>,
}

struct Job {
    /// The parameter whose [`Milestone::Fetched`] this counts towards.
    ticket: usize,
    part: Part,
    run: Run,
    /// The update that the weights must have had.
    pass: u64,
    target: DeviceBuffer,
}

pub(super) struct Fetchers {
    workers: Vec<Worker<Job>>,
    next: AtomicUsize,
}

impl Fetchers {
    pub fn start(core: &Arc<Core>) -> Result<Self> {
        let start = |_| {
            let core = core.clone();
            Worker::start("fetch", move |jobs| {
                jobs.into_iter().for_each(|job| core.run_fetch(job))
            })
        };
        Ok(Self {
            workers: (0..FETCHERS).map(start).collect::<Result<_>>()?,
            next: AtomicUsize::new(0),
        })
    }
}

impl Engine {
    /// Starts copying a parameter's weights to `target` as soon as its update is finished, and
    /// returns. Wait for [`Milestone::Fetched`] before using them.
    pub fn fetch(&self, parameter: usize, target: &DeviceBuffer) -> Result<()> {
        self.fetch_parts(
            parameter,
            &[Part {
                peer: None,
                parameter,
            }],
            target,
        )
    }

    /// [`fetch`](Self::fetch) of a tensor whose consecutive shards several ranks hold.
    #[doc(hidden)]
    pub fn fetch_parts(
        &self,
        parameter: usize,
        parts: &[Part],
        target: &DeviceBuffer,
    ) -> Result<()> {
        self.core.progress.guard(|| {
            let name = &self.parameter(parameter)?.name;
            let mut runs = Vec::new();
            for &part in parts {
                let found = match part.peer {
                    None => self
                        .parameter(part.parameter)
                        .map(|_| self.core.runs_of(part.parameter))?,
                    Some(peer) => self.core.peer(peer)?.runs_of(part.parameter)?,
                };
                runs.extend(found.into_iter().map(|run| (part, run)));
            }
            let (held, room) = (
                runs.iter().map(|(_, run)| run.bytes.len()).sum::<usize>(),
                target.len_bytes(),
            );
            if held != room {
                return Err(Error::Invalid(format!(
                    "'{name}' has {held} bytes of weights, not {room}"
                )));
            }
            self.core.progress.record(|counts| {
                counts.fetching[parameter] += runs.len();
                counts.all_fetching += runs.len();
                false
            });
            let (pass, mut start) = (self.core.progress.passes(), 0);
            for (part, run) in runs {
                let target = target.slice(start..start + run.bytes.len());
                start += run.bytes.len();
                let worker =
                    &self.fetchers.workers[self.fetchers.next.fetch_add(1, Relaxed) % FETCHERS];
                worker.send(Job {
                    ticket: parameter,
                    part,
                    run,
                    pass,
                    target,
                });
            }
            Ok(())
        })
    }
}

impl Core {
    pub(super) fn runs_of(&self, parameter: usize) -> Vec<Run> {
        let segments = self.plan.segments_of(parameter).iter();
        segments
            .map(|segment| Run {
                page: segment.page,
                bytes: segment.weights.clone(),
            })
            .collect()
    }

    fn peer(&self, index: usize) -> Result<&Peer> {
        let peer = self.peers.get().and_then(|peers| peers.get(index));
        peer.ok_or_else(|| Error::Invalid(format!("no peer {index} was joined")))
    }

    fn run_fetch(&self, job: Job) {
        let Job {
            ticket,
            part,
            run,
            pass,
            target,
        } = job;
        let upload = |bytes: &[u8]| self.upload(&[(target, bytes)]);
        // A failure is latched for whoever waits.
        let _ = self.progress.guard(|| match part.peer {
            Some(peer) => self.peer(peer)?.read(part.parameter, &run, pass, upload),
            None => {
                self.progress.wait(Milestone::Weights(part.parameter))?;
                upload(&self.weights.lock(run.page)?[run.bytes])
            }
        });
        self.progress.record(|counts| {
            counts.fetching[ticket] -= 1;
            counts.all_fetching -= 1;
            counts.fetching[ticket] == 0
        });
    }
}
