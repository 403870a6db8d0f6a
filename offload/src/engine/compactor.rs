//! Compacts the journal behind the caller's next micro-batches, while the drive has nothing to do.
//!
//! That reads a page once more than compacting it during its update does. So it is done only if the
//! drive was idle before this step for a good part of the time that the last update took.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::state::OptimizerState;
use super::tracker::Tracker;
use super::worker::Lanes;
use crate::base::{Meters, Resource, Result};
use crate::plan::has_idle_time;

/// Few, so that spilled weights and gradients, which somebody waits for, get most of the drive.
const LANES: usize = 4;

struct UpdateEnd {
    at: Instant,
    /// How long the drive had been busy until then.
    disk_seconds: f64,
}

pub(super) struct Compactor {
    lanes: Lanes,
    state: Arc<OptimizerState>,
    tracker: Arc<Tracker>,
    meters: Arc<Meters>,
    /// Changing it calls off what is left to compact.
    round: Arc<AtomicU64>,
    /// When the last update started and ended.
    times: Mutex<(Instant, Option<UpdateEnd>)>,
    is_at_work: AtomicBool,
}

impl Compactor {
    pub fn start(
        state: &Arc<OptimizerState>,
        tracker: &Arc<Tracker>,
        meters: &Arc<Meters>,
    ) -> Result<Self> {
        Ok(Self {
            lanes: Lanes::start(LANES)?,
            state: state.clone(),
            tracker: tracker.clone(),
            meters: meters.clone(),
            round: Arc::default(),
            times: Mutex::new((Instant::now(), None)),
            is_at_work: AtomicBool::new(false),
        })
    }

    /// Gives way to an update, and says whether that may leave its compactions to this.
    pub fn update_starts(&self) -> bool {
        self.round.fetch_add(1, Relaxed);
        let now = Instant::now();
        let (started, ended) = std::mem::replace(&mut *self.times.lock(), (now, None));
        let is_at_work = self.is_at_work.load(Relaxed);
        let has_time = ended.is_some_and(|ended| {
            let busy_seconds = self.meters.busy_seconds(Resource::Disk) - ended.disk_seconds;
            let idle_seconds = (now - ended.at).as_secs_f64() - busy_seconds;
            has_idle_time(idle_seconds, (ended.at - started).as_secs_f64(), is_at_work)
        });
        self.is_at_work.store(has_time, Relaxed);
        has_time
    }

    /// Starts on those of the update's `pages` that it has left.
    pub fn update_ends(&self, pages: &[usize]) {
        self.times.lock().1 = Some(UpdateEnd {
            at: Instant::now(),
            disk_seconds: self.meters.busy_seconds(Resource::Disk),
        });
        let (state, tracker, round) =
            (self.state.clone(), self.tracker.clone(), self.round.clone());
        let mut overdue = pages.to_vec();
        overdue.retain(|&page| state.is_overdue(page));
        if overdue.is_empty() {
            return;
        }
        let (own_round, next) = (round.load(Relaxed), AtomicUsize::new(0));
        self.lanes.broadcast(move |_| {
            while let Some(&page) = overdue.get(next.fetch_add(1, Relaxed)) {
                // A failure is latched for the caller's next call.
                if round.load(Relaxed) != own_round
                    || tracker.guard(|| state.compact_if_overdue(page)).is_err()
                {
                    break;
                }
            }
        });
    }
}

impl Drop for Compactor {
    fn drop(&mut self) {
        self.round.fetch_add(1, Relaxed);
    }
}
