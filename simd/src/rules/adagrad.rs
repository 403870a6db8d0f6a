//! Adagrad.

use serde::{Deserialize, Serialize};

use super::{Formula, State};
use crate::vector::Simd;

/// Adagrad's hyperparameters, with the meanings that `torch.optim.Adagrad` gives them. It keeps
/// only its sum of squared gradients, in the place of `exp_avg_sq`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Adagrad {
    /// The learning rate. At 0 the sum advances and the weights are not written.
    pub lr: f64,
    /// Step `n` divides the rate by `1 + (n - 1) * lr_decay`.
    pub lr_decay: f64,
    /// Added to the denominator, after the square root.
    pub eps: f64,
    /// The strength of weight decay, which is added to the scaled gradient.
    pub weight_decay: f64,
}

/// The constants of one update, each computed in f64 and rounded once.
#[derive(Clone, Copy, Debug)]
pub struct AdagradFormula {
    /// `None` rather than 0, which an infinite weight would turn into a NaN gradient.
    l2_decay: Option<f32>,
    eps: f32,
    negative_step_size: f32,
}

impl AdagradFormula {
    pub fn new(adagrad: &Adagrad, step: u64) -> Self {
        let slowdown = 1.0 + (step - 1) as f64 * adagrad.lr_decay;
        Self {
            l2_decay: (adagrad.weight_decay != 0.0).then_some(adagrad.weight_decay as f32),
            eps: adagrad.eps as f32,
            negative_step_size: (-adagrad.lr / slowdown) as f32,
        }
    }
}

impl Formula for AdagradFormula {
    const KEEPS: [bool; 2] = [false, true];

    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, mut gradient: S::Vector, old: State<S>) -> State<S> {
        if let Some(l2_decay) = self.l2_decay {
            gradient = simd.mul_add(simd.splat(l2_decay), old.master, gradient);
        }
        let sum = simd.mul_add(gradient, gradient, old.exp_avg_sq);
        let direction = simd.div(gradient, simd.add(simd.sqrt(sum), simd.splat(self.eps)));
        State {
            master: simd.mul_add(simd.splat(self.negative_step_size), direction, old.master),
            exp_avg_sq: sum,
            ..old
        }
    }
}
