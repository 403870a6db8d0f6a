//! What is decided on the caller's thread, in the order of its calls.
//!
//! No worker reads any of it: a step hands them all that they need as a [`Pass`]. So the caller may
//! go on to the next step's gradients while they are still busy with the last.

use offramp_gpu::Event;
use offramp_simd::Landing;
use serde::{Deserialize, Serialize};

use super::order::UseOrder;
use super::update::Pass;
use crate::base::{Error, Result};
use crate::optim::{Group, Policy};
use crate::plan::{Plan, Settings};

/// The gradients of one step, before the loss scale is divided out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Norm {
    /// The sum of their squares, in a fixed order.
    #[serde(with = "as_bits")]
    pub sum_of_squares: f64,
    /// The first parameter whose gradient holds an infinity or a NaN.
    pub first_non_finite: Option<usize>,
    /// Whether any parameter has a gradient.
    pub any_gradient: bool,
}

/// JSON has no infinity.
pub(crate) mod as_bits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &f64, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u64(value.to_bits())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
        u64::deserialize(from).map(f64::from_bits)
    }
}

/// How a step treats the gradients, where its caller knows better than the settings.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Terms {
    /// The factor that clips all gradients. Without one, the engine's settings decide.
    pub clip: Option<f64>,
    /// A further factor for each parameter's gradient. Those past its end have none.
    pub factors: Vec<f64>,
    /// Whether the gradients outlast the step, so that later ones add to them until cleared.
    pub keeps_gradients: bool,
}

/// What a step did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The update is under way.
    Applied {
        /// The global norm of the unscaled gradients, before clipping.
        norm: f64,
    },
    /// A gradient was not finite. All were dropped, and only the loss scale may have changed.
    Skipped {
        /// The first parameter with such a gradient.
        parameter: usize,
    },
    /// No parameter had a gradient, so nothing changed.
    NoGradients,
}

pub(super) struct Ledger {
    /// The stores keep a gradient's bytes after it is cleared, so only this says that it counts.
    pub has_gradient: Vec<bool>,
    pub step_counts: Vec<u64>,
    /// False until a parameter's master may differ from its weight.
    pub has_master: Vec<bool>,
    pub use_order: UseOrder,
    pub policy: Policy,
    reading_ahead: bool,
}

impl Ledger {
    pub fn new(parameters: usize, settings: &Settings) -> Self {
        Self {
            has_gradient: vec![false; parameters],
            step_counts: vec![0; parameters],
            has_master: vec![false; parameters],
            use_order: UseOrder::new(parameters),
            policy: settings.policy(),
            reading_ahead: false,
        }
    }

    /// Once a step, and only with state on disk: the pages that its update will likely want.
    pub fn pages_to_read_ahead(&mut self, plan: &Plan) -> Option<Vec<usize>> {
        let is_first = !std::mem::replace(&mut self.reading_ahead, true);
        (is_first && plan.state.ring_slots > 0)
            .then(|| self.use_order.pages(plan, |p| self.has_master[p]))
    }

    /// Counts a new gradient, and says whether it adds to an earlier one.
    pub fn open_gradient(&mut self, parameter: usize) -> Landing {
        match std::mem::replace(&mut self.has_gradient[parameter], true) {
            true => Landing::Add,
            false => Landing::Overwrite,
        }
    }

    /// Of the parameters that have a gradient, in the order of their indices.
    pub fn norm(&self, sum_of_squares: impl Fn(usize) -> f64) -> Norm {
        let mut norm = Norm::default();
        for parameter in (0..self.has_gradient.len()).filter(|&p| self.has_gradient[p]) {
            let squares = sum_of_squares(parameter);
            norm.sum_of_squares += squares;
            norm.any_gradient = true;
            if !squares.is_finite() {
                norm.first_non_finite.get_or_insert(parameter);
            }
        }
        norm
    }

    /// Counts a step with this `clip` factor, consumes the gradients, and returns its update.
    /// `factors` are as in [`Terms`].
    pub fn accept(
        &mut self,
        plan: &Plan,
        clip: f64,
        factors: &[f64],
        groups: &[Group],
        weights_free: Event,
    ) -> Pass {
        let gradient_scale = self.policy.accept(clip);
        for (has_gradient, parameter) in self.has_gradient.iter_mut().zip(plan.parameters()) {
            *has_gradient &= !parameter.is_external;
        }
        let pages = self.use_order.pages(plan, |p| self.has_gradient[p]);
        (self.use_order, self.reading_ahead) = (UseOrder::new(groups.len()), false);
        let steps = groups.iter().enumerate().map(|(p, group)| {
            std::mem::take(&mut self.has_gradient[p]).then(|| {
                self.step_counts[p] += 1;
                self.has_master[p] = true;
                let factor = factors.get(p).unwrap_or(&1.0);
                group.at(self.step_counts[p], gradient_scale * factor)
            })
        });
        Pass {
            steps: steps.collect(),
            pages,
            weights_free,
        }
    }

    /// Counts a step that the gradient of `parameter` has spoilt, and drops the gradients.
    pub fn skip(&mut self, plan: &Plan, parameter: usize) -> Result<Outcome> {
        let name = plan.parameter(parameter)?.name.clone();
        self.has_gradient.fill(false);
        if self.policy.skip() {
            return Ok(Outcome::Skipped { parameter });
        }
        Err(Error::Diverged {
            steps: self.policy.skips_in_a_row,
            parameter: name,
        })
    }
}
