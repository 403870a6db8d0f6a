//! One step on the bytes of one page. An update and a replay of it both come here, so they agree.

use std::sync::Arc;

use offramp_simd::{Floats, Kernels, Moments, Step, Weights};
use rayon::ThreadPool;
use twox_hash::XxHash3_64;

use crate::base::{Meters, Resource};
use crate::plan::{Plan, Segment};

/// For each parameter, a step's constants, or None if it had no gradient.
pub(super) type Steps = Arc<[Option<Step>]>;

pub(super) struct Arithmetic {
    pub plan: Arc<Plan>,
    pub kernels: Kernels,
    /// Only computes, so that it is never idle while there is a page to update.
    pub pool: Arc<ThreadPool>,
    pub meters: Arc<Meters>,
}

impl Arithmetic {
    pub fn update(
        &self,
        page: usize,
        steps: &Steps,
        gradients: &[u8],
        weights: &mut [u8],
        state: &mut [u8],
    ) {
        let update = || {
            for segment in self.plan.segments_in(page) {
                if let Some(step) = &steps[segment.parameter] {
                    self.update_segment(segment, step, gradients, weights, state);
                }
            }
        };
        self.pool
            .install(|| self.meters.time(Resource::Update, 0, update));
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
