//! What the workers have finished, and the first failure. Every wait in the engine is here.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::board::Board;
use crate::base::{Error, Result};

/// A point in the background work that a caller can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Milestone {
    /// The last step's update of this parameter is finished, on the device too.
    Weights(usize),
    /// At most this many bytes of pushed gradients, or only one gradient, are still on their way.
    GradientsBelow(usize),
    /// Every pushed gradient has reached the host.
    GradientsLanded,
    /// Every fetch of this parameter has reached the device.
    Fetched(usize),
    /// Nothing is left to land, update, write or fetch.
    Idle,
}

#[derive(Default)]
pub(super) struct Counts {
    /// For each parameter, the pages of it that the update has yet to finish.
    pub pending_pages: Vec<usize>,
    pub running_lanes: usize,
    /// The updates started so far.
    pub passes: u64,
    /// The pages on their way to the device: of each parameter, and of all.
    pub fetching: Vec<usize>,
    pub all_fetching: usize,
    pub gradients_in_flight: usize,
    pub gradient_bytes_in_flight: usize,
    failure: Option<Error>,
}

impl Counts {
    fn reached(&self, milestone: Milestone) -> bool {
        match milestone {
            Milestone::Weights(parameter) => self.pending_pages[parameter] == 0,
            Milestone::GradientsBelow(bytes) => {
                self.gradients_in_flight <= 1 || self.gradient_bytes_in_flight <= bytes
            }
            Milestone::GradientsLanded => self.gradients_in_flight == 0,
            Milestone::Fetched(parameter) => self.fetching[parameter] == 0,
            Milestone::Idle => {
                self.gradients_in_flight + self.running_lanes + self.all_fetching == 0
            }
        }
    }

    fn health(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }
}

pub(super) struct Progress {
    counts: Mutex<Counts>,
    changed: Condvar,
    /// What other ranks see of this.
    pub board: Board,
}

impl Progress {
    pub fn new(parameters: usize, shared: bool) -> Result<Self> {
        let counts = Counts {
            pending_pages: vec![0; parameters],
            fetching: vec![0; parameters],
            ..Counts::default()
        };
        Ok(Self {
            counts: Mutex::new(counts),
            changed: Condvar::new(),
            board: Board::new(parameters, shared)?,
        })
    }

    pub fn passes(&self) -> u64 {
        self.counts.lock().passes
    }

    /// Changes the counts, and wakes the waiters if `change` says that they may care.
    pub fn record(&self, change: impl FnOnce(&mut Counts) -> bool) {
        if change(&mut self.counts.lock()) {
            self.changed.notify_all();
        }
    }

    /// Runs `work` unless the engine has failed, and latches a failure or panic of its own.
    pub fn guard<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.counts.lock().health()?;
        Error::catching(work).inspect_err(|error| {
            if error.latches() {
                self.counts
                    .lock()
                    .failure
                    .get_or_insert_with(|| error.clone());
                self.board.post_failure();
                self.changed.notify_all();
            }
        })
    }

    /// Returns false if `timeout` passed first.
    pub fn wait_for(&self, milestone: Milestone, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now().checked_add(timeout);
        let mut counts = self.counts.lock();
        loop {
            counts.health()?;
            match deadline {
                _ if counts.reached(milestone) => return Ok(true),
                None => self.changed.wait(&mut counts),
                Some(deadline) if Instant::now() >= deadline => return Ok(false),
                Some(deadline) => drop(self.changed.wait_until(&mut counts, deadline)),
            }
        }
    }

    pub fn wait(&self, milestone: Milestone) -> Result<()> {
        self.wait_for(milestone, Duration::MAX).map(drop)
    }
}
