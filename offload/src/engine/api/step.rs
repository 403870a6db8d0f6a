//! The engine's step, and the norm that decides it.

use offramp_gpu::Event;

use super::Engine;
use crate::base::Result;
use crate::engine::ledger::{Norm, Outcome};
use crate::engine::tracker::Milestone;
use crate::optim::Group;

impl Engine {
    /// Waits for the gradients to land, and measures them.
    pub fn norm(&self) -> Result<Norm> {
        let ledger = self.ledger.lock();
        self.tracker.wait(Milestone::GradientsLanded)?;
        Ok(ledger.norm(|parameter| self.gradients.sum_of_squares(parameter)))
    }

    /// Clips the gradients by their global norm, starts the update, and consumes them.
    ///
    /// `groups` has an entry for each parameter, frozen or not. No copy on the device is written before
    /// `weights_free`, which the caller records behind its last use of the old weights.
    pub fn step(&self, groups: &[Group], weights_free: Event) -> Result<Outcome> {
        self.step_with_norm(self.norm()?, groups, weights_free)
    }

    /// [`step`](Self::step) for one rank of several, with every rank's [`norm`](Self::norm) merged.
    pub fn step_with_norm(
        &self,
        norm: Norm,
        groups: &[Group],
        weights_free: Event,
    ) -> Result<Outcome> {
        self.step_with_clip(norm, None, groups, weights_free)
    }

    /// A `clip` factor for the gradients takes the place of the one that the settings give.
    pub(crate) fn step_with_clip(
        &self,
        norm: Norm,
        clip: Option<f64>,
        groups: &[Group],
        weights_free: Event,
    ) -> Result<Outcome> {
        self.tracker.guard(|| {
            self.plan.check_groups(groups)?;
            let ledger = &mut *self.ledger.lock();
            self.tracker.wait(Milestone::Idle)?;
            if !norm.any_gradient {
                return Ok(Outcome::NoGradients);
            }
            if let Some(parameter) = norm.first_non_finite {
                return ledger.skip(&self.plan, parameter);
            }
            let norm = norm.sum_of_squares.sqrt() / ledger.policy.loss_scale();
            let clip = clip.unwrap_or_else(|| ledger.policy.clip(norm));
            self.updater
                .run(ledger.accept(&self.plan, clip, groups, weights_free));
            Ok(Outcome::Applied { norm })
        })
    }
}
