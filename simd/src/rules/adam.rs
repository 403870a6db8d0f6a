//! Adam and AdamW.

use serde::{Deserialize, Serialize};

use super::{Formula, State};
use crate::vector::Simd;

/// Adam's hyperparameters, with the meanings that `torch.optim.Adam` gives them.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Adam {
    /// The learning rate. At 0 the moments advance and the weights are not written.
    pub lr: f64,
    /// The decay of the gradient's running average.
    pub beta1: f64,
    /// The decay of the squared gradient's running average.
    pub beta2: f64,
    /// Added to the denominator, after the square root.
    pub eps: f64,
    /// The strength of weight decay.
    pub weight_decay: f64,
    /// Whether decay shrinks the weight (AdamW) or is added to the scaled gradient (Adam).
    pub decoupled_decay: bool,
    /// Whether to correct both averages for having started at zero.
    pub bias_correction: bool,
}

/// The constants of one update, each computed in f64 and rounded once.
#[derive(Clone, Copy, Debug)]
pub struct AdamFormula {
    /// `None` rather than 0, which an infinite weight would turn into a NaN gradient.
    l2_decay: Option<f32>,
    /// Like PyTorch's `lerp`, interpolate from the nearer end: a `beta1` of 0 is then exact.
    lerp_from_gradient: bool,
    lerp_weight: f32,
    beta2: f32,
    one_minus_beta2: f32,
    inverse_sqrt_correction2: f32,
    eps: f32,
    shrink: f32,
    negative_step_size: f32,
}

impl AdamFormula {
    pub fn new(adam: &Adam, step: u64) -> Self {
        let correction = |beta: f64| match adam.bias_correction {
            true => 1.0 - beta.powf(step as f64),
            false => 1.0,
        };
        let (decoupled_decay, l2_decay) = match adam.decoupled_decay {
            true => (adam.weight_decay, 0.0),
            false => (0.0, adam.weight_decay),
        };
        let lerp_from_gradient = adam.beta1 <= 0.5;
        let lerp_weight = if lerp_from_gradient {
            -adam.beta1
        } else {
            1.0 - adam.beta1
        };
        Self {
            l2_decay: (l2_decay != 0.0).then_some(l2_decay as f32),
            lerp_from_gradient,
            lerp_weight: lerp_weight as f32,
            beta2: adam.beta2 as f32,
            one_minus_beta2: (1.0 - adam.beta2) as f32,
            inverse_sqrt_correction2: correction(adam.beta2).sqrt().recip() as f32,
            eps: adam.eps as f32,
            shrink: (1.0 - adam.lr * decoupled_decay) as f32,
            negative_step_size: (-adam.lr / correction(adam.beta1)) as f32,
        }
    }
}

impl Formula for AdamFormula {
    const KEEPS: [bool; 2] = [true, true];

    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, mut gradient: S::Vector, old: State<S>) -> State<S> {
        if let Some(l2_decay) = self.l2_decay {
            gradient = simd.mul_add(simd.splat(l2_decay), old.master, gradient);
        }
        let start = if self.lerp_from_gradient {
            gradient
        } else {
            old.exp_avg
        };
        let distance = simd.sub(gradient, old.exp_avg);
        let exp_avg = simd.mul_add(simd.splat(self.lerp_weight), distance, start);

        let kept = simd.mul(old.exp_avg_sq, simd.splat(self.beta2));
        let weighted = simd.mul(gradient, simd.splat(self.one_minus_beta2));
        let exp_avg_sq = simd.mul_add(weighted, gradient, kept);

        let correction = simd.splat(self.inverse_sqrt_correction2);
        let denominator = simd.mul_add(simd.sqrt(exp_avg_sq), correction, simd.splat(self.eps));
        let direction = simd.div(exp_avg, denominator);
        let shrunk = simd.mul(old.master, simd.splat(self.shrink));
        State {
            master: simd.mul_add(simd.splat(self.negative_step_size), direction, shrunk),
            exp_avg,
            exp_avg_sq,
        }
    }
}
