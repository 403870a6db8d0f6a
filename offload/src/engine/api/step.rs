//! The engine's step, and the norm that decides it.

use offramp_gpu::Event;

use super::Engine;
use crate::base::Result;
use crate::engine::ledger::{Norm, Outcome, Terms};
use crate::engine::tracker::Milestone;
use crate::optim::Group;

impl Engine {
    /// Waits for the gradients to land, and measures them.
    pub fn norm(&self) -> Result<Norm> {
        let ledger = self.ledger.lock();
        self.tracker.wait(Milestone::GradientsLanded)?;
        Ok(ledger.norm(|parameter| self.gradients.sum_of_squares(parameter)))
    }

    /// Waits likewise, and gives each parameter's sum of squares. One without a gradient has that
    /// of its last.
    pub(crate) fn squares(&self) -> Result<Vec<f64>> {
        self.tracker.wait(Milestone::GradientsLanded)?;
        let parameters = 0..self.plan.parameters.len();
        Ok((parameters.map(|parameter| self.gradients.sum_of_squares(parameter))).collect())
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
        self.step_on_terms(norm, &Terms::default(), groups, weights_free)
    }

    pub(crate) fn step_on_terms(
        &self,
        norm: Norm,
        terms: &Terms,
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
            let kept = terms.keeps_gradients.then(|| ledger.has_gradient.clone());
            let outcome = if let Some(parameter) = norm.first_non_finite {
                ledger.skip(&self.plan, parameter)
            } else {
                let norm = norm.sum_of_squares.sqrt() / ledger.policy.loss_scale();
                let clip = terms.clip.unwrap_or_else(|| ledger.policy.clip(norm));
                let pass = ledger.accept(&self.plan, clip, &terms.factors, groups, weights_free);
                self.updater.run(pass);
                Ok(Outcome::Applied { norm })
            };
            // An update only reads the gradients, so their bytes are still there.
            if let Some(kept) = kept {
                ledger.has_gradient = kept;
            }
            outcome
        })
    }
}
