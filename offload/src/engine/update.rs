//! The deferred update: one pass over the pages, behind the caller's next forward.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use offramp_gpu::Event;
use offramp_simd::{Floats, Kernels, Moments, Step, Weights};
use rayon::ThreadPool;
use twox_hash::XxHash3_64;

use super::gradients::Gradients;
use super::state::OptimizerState;
use super::tracker::Tracker;
use super::weights::HostWeights;
use super::worker::Lanes;
use crate::base::{Meters, Resource, Result};
use crate::plan::{Plan, Segment};

pub(super) struct Pass {
    /// For each parameter, its constants, or None if it had no gradient.
    pub steps: Vec<Option<Step>>,
    /// The pages that hold a parameter with a gradient, in the order that they are wanted.
    pub pages: Vec<usize>,
    /// Completes when the device has stopped reading the old weights.
    pub weights_free: Event,
}

/// Runs passes in the background. Dropping it lets the last one finish.
pub(super) struct Updater {
    lanes: Lanes,
    update: Arc<PageUpdate>,
    /// Whether a page may wait even without mirrors: for the disk, or for other ranks' turns.
    may_wait: bool,
}

impl Updater {
    pub fn start(update: PageUpdate, may_wait: bool) -> Result<Self> {
        let threads = update.pool.current_num_threads();
        Ok(Self {
            lanes: Lanes::start(update.plan.state.ring_slots.max(2 * threads))?,
            update: Arc::new(update),
            may_wait,
        })
    }

    pub fn threads(&self) -> usize {
        self.update.pool.current_num_threads()
    }

    /// Starts `pass` and returns. The last pass must be over.
    pub fn run(&self, pass: Pass) {
        let (update, next) = (self.update.clone(), AtomicUsize::new(0));
        // With nothing to wait for, handing each page from a lane to a core would only cost time.
        let waits = self.may_wait || update.weights.has_mirrors();
        let lanes = if waits {
            self.lanes.count()
        } else {
            self.threads()
        };
        let parameters = pass
            .pages
            .iter()
            .flat_map(|&page| update.parameters_in(page));
        update.tracker.update_started(parameters, lanes);
        let run_lane = move || {
            while let Some(&page) = pass.pages.get(next.fetch_add(1, Relaxed)) {
                let updated = update.tracker.guard(|| update.update_page(&pass, page));
                if updated.is_err() {
                    break;
                }
            }
            update.tracker.lane_finished();
        };
        if waits {
            self.lanes.broadcast(move |_| run_lane());
        } else {
            self.update.pool.spawn_broadcast(move |_| run_lane());
        }
    }

    /// Fills the ring with the first of `pages` that are on disk, ahead of their update.
    pub fn read_ahead(&self, pages: Vec<usize>) {
        let update = self.update.clone();
        let swapped = pages
            .into_iter()
            .filter(|&page| !update.state.is_resident(page));
        let first: Vec<usize> = swapped.take(update.plan.state.ring_slots).collect();
        self.lanes.broadcast(move |lane| {
            if let Some(&page) = first.get(lane) {
                let _ = update.tracker.guard(|| update.state.lock(page).map(drop));
            }
        });
    }
}

impl Drop for Updater {
    fn drop(&mut self) {
        // Broadcasts run in order, so this returns when the pool has let go of the engine's memory.
        self.update.pool.broadcast(|_| ());
    }
}

/// What it takes to update a page. It is the only holder of pages of all three stores at once.
pub(super) struct PageUpdate {
    pub plan: Arc<Plan>,
    pub kernels: Kernels,
    pub state: Arc<OptimizerState>,
    pub gradients: Arc<Gradients>,
    pub weights: Arc<HostWeights>,
    /// Only computes, so that it is never idle while there is a page to update.
    pub pool: Arc<ThreadPool>,
    pub meters: Arc<Meters>,
    pub tracker: Arc<Tracker>,
}

impl PageUpdate {
    fn parameters_in(&self, page: usize) -> impl Iterator<Item = usize> {
        self.plan
            .segments_in(page)
            .iter()
            .map(|segment| segment.parameter)
    }

    fn update_page(&self, pass: &Pass, page: usize) -> Result<()> {
        let active = || {
            let segments = self.plan.pages[page]
                .clone()
                .zip(self.plan.segments_in(page));
            segments.filter_map(|(index, segment)| {
                Some((index, segment, pass.steps[segment.parameter].as_ref()?))
            })
        };
        let mut state = self.state.lock(page)?;
        let gradients = self.gradients.lock(page)?;
        let mut weights = self.weights.lock(page)?;
        let (state_bytes, gradient_bytes, weight_bytes) = (&mut *state, &*gradients, &mut *weights);
        for (index, segment, _) in active() {
            let overwritten = self.weights.overwrites.take(index)?;
            overwritten.clear_in(&mut state_bytes[segment.master_extra.clone()]);
        }
        let update = || {
            for (_, segment, step) in active() {
                self.update_segment(segment, step, gradient_bytes, weight_bytes, state_bytes);
            }
        };
        self.pool
            .install(|| self.meters.time(Resource::Update, 0, update));
        drop(gradients);

        self.weights.refresh_mirrors(
            active().map(|(_, segment, _)| segment),
            &weights,
            &pass.weights_free,
        )?;
        weights.write_back()?;
        // Before the state is written, which the next forward need not wait for.
        self.tracker.page_updated(self.parameters_in(page));
        state.write_back()
    }

    fn update_segment(
        &self,
        segment: &Segment,
        step: &Step,
        gradients: &[u8],
        weights: &mut [u8],
        state: &mut [u8],
    ) {
        let fields =
            [&segment.master_extra, &segment.exp_avg, &segment.exp_avg_sq].map(Clone::clone);
        let [extra, exp_avg, exp_avg_sq] = state.get_disjoint_mut(fields).expect("planned apart");
        let parameter = &self.plan.parameters[segment.parameter];
        self.kernels.update_stored(
            step,
            Floats::from_bytes(
                self.plan.gradient_dtype(segment.parameter),
                &gradients[segment.gradients.clone()],
            ),
            Weights::from_bytes(
                parameter.dtype,
                &mut weights[segment.weights.clone()],
                extra,
            ),
            Moments {
                format: self.plan.moment_format,
                exp_avg,
                exp_avg_sq,
                // Not its index, which depends on whether frozen weights are streamed too.
                seed: XxHash3_64::oneshot(parameter.name.as_bytes()),
                start: segment.elements.start,
            },
        );
    }
}
