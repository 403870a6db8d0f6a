//! The deferred update: one pass over the pages, behind the caller's next forward.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use offramp_gpu::{DeviceBuffer, Event};
use offramp_simd::{Floats, Moments, Step, Weights};
use twox_hash::XxHash3_64;

use super::core::Core;
use super::worker::Lanes;
use crate::base::{Resource, Result};
use crate::plan::{Segment, in_bytes};

pub(super) struct Pass {
    /// For each parameter, its constants, or None if it had no gradient.
    pub steps: Vec<Option<Step>>,
    /// The pages that hold a parameter with a gradient, in the order that they are wanted.
    pub pages: Vec<usize>,
    /// Completes when the device has stopped reading the old weights.
    pub weights_free: Event,
}

impl Core {
    /// Starts `pass` and returns. The last pass must be over.
    pub(super) fn start_update(self: &Arc<Self>, lanes: &Lanes, pass: Pass) {
        // With nothing to wait for, handing each page from a lane to a core would only cost time.
        let waits = self.shares_pool
            || self.swap.files().next().is_some()
            || self.mirrors.iter().any(|mirror| mirror.lock().is_some());
        self.progress.record(|counts| {
            for segment in pass
                .pages
                .iter()
                .flat_map(|&page| self.plan.segments_in(page))
            {
                counts.pending_pages[segment.parameter] += 1;
            }
            counts.passes += 1;
            self.progress.board.post_started(counts.passes);
            for (parameter, _) in counts
                .pending_pages
                .iter()
                .enumerate()
                .filter(|&(_, &pages)| pages == 0)
            {
                self.progress.board.post_finished(parameter, counts.passes);
            }
            counts.running_lanes = if waits {
                lanes.count()
            } else {
                self.compute.current_num_threads()
            };
            false
        });
        let (core, next) = (self.clone(), AtomicUsize::new(0));
        let run_lane = move || {
            while let Some(&page) = pass.pages.get(next.fetch_add(1, Relaxed)) {
                if core
                    .progress
                    .guard(|| core.update_page(&pass, page))
                    .is_err()
                {
                    break;
                }
            }
            core.progress.record(|counts| {
                counts.running_lanes -= 1;
                counts.running_lanes == 0
            });
        };
        if waits {
            lanes.broadcast(move |_| run_lane());
        } else {
            self.compute.spawn_broadcast(move |_| run_lane());
        }
    }

    /// Fills the ring with the first of `pages` that are on disk, ahead of their update.
    pub(super) fn read_ahead(self: &Arc<Self>, lanes: &Lanes, pages: Vec<usize>) {
        let swapped = pages
            .into_iter()
            .filter(|&page| !self.state.is_resident(page));
        let first: Vec<usize> = swapped.take(self.plan.state.ring_slots).collect();
        let core = self.clone();
        lanes.broadcast(move |lane| {
            if let Some(&page) = first.get(lane) {
                let _ = core.progress.guard(|| core.state.lock(page).map(drop));
            }
        });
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
        let update = || {
            for (index, segment, step) in active() {
                self.overwritten[index]
                    .lock()
                    .clear_in(&mut state_bytes[segment.master_extra.clone()]);
                self.update_segment(segment, step, gradient_bytes, weight_bytes, state_bytes);
            }
        };
        self.compute
            .install(|| self.meters.time(Resource::Update, 0, update));
        drop(gradients);

        self.refresh_mirrors(
            active().map(|(_, segment, _)| segment),
            &weights,
            &pass.weights_free,
        )?;
        weights.write_back()?;
        self.progress.record(|counts| {
            let mut some_parameter_is_ready = false;
            for segment in self.plan.segments_in(page) {
                counts.pending_pages[segment.parameter] -= 1;
                if counts.pending_pages[segment.parameter] == 0 {
                    self.progress
                        .board
                        .post_finished(segment.parameter, counts.passes);
                    some_parameter_is_ready = true;
                }
            }
            some_parameter_is_ready
        });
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

    /// Copies segments of one page of weights to the device, where it keeps a copy of them.
    pub(super) fn refresh_mirrors<'a>(
        &self,
        segments: impl Iterator<Item = &'a Segment>,
        page: &[u8],
        after: &Event,
    ) -> Result<()> {
        let copies = segments.filter_map(|segment| {
            let element_bytes = self.plan.parameters[segment.parameter].dtype.size_bytes();
            let target = self.mirrors[segment.parameter]
                .lock()
                .as_ref()?
                .slice(in_bytes(&segment.elements, element_bytes));
            Some((target.after(after.clone()), &page[segment.weights.clone()]))
        });
        let copies: Vec<_> = copies.collect();
        if !copies.is_empty() {
            self.upload(&copies)?;
        }
        Ok(())
    }

    pub(super) fn upload(&self, copies: &[(DeviceBuffer, &[u8])]) -> Result<()> {
        for (target, _) in copies {
            self.await_device(target.ready())?;
        }
        let bytes = copies.iter().map(|copy| copy.1.len()).sum();
        Ok(self
            .meters
            .time(Resource::Upload, bytes, || self.device.upload(copies))?)
    }
}
