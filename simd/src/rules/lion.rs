//! Lion, which steps by the sign of an average.

use serde::{Deserialize, Serialize};

use super::{Formula, State};
use crate::vector::Simd;

/// Lion's hyperparameters. It keeps only `exp_avg`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Lion {
    /// The learning rate. At 0 the moment advances and the weights are not written.
    pub lr: f64,
    /// The running average's share in the direction; the rest is the gradient's.
    pub beta1: f64,
    /// The decay of the gradient's running average.
    pub beta2: f64,
    /// The strength of weight decay, which shrinks the weight as in AdamW.
    pub weight_decay: f64,
}

/// The constants of one update, each computed in f64 and rounded once.
#[derive(Clone, Copy, Debug)]
pub struct LionFormula {
    beta1: f32,
    one_minus_beta1: f32,
    beta2: f32,
    one_minus_beta2: f32,
    shrink: f32,
    negative_lr: f32,
}

impl LionFormula {
    pub fn new(lion: &Lion) -> Self {
        Self {
            beta1: lion.beta1 as f32,
            one_minus_beta1: (1.0 - lion.beta1) as f32,
            beta2: lion.beta2 as f32,
            one_minus_beta2: (1.0 - lion.beta2) as f32,
            shrink: (1.0 - lion.lr * lion.weight_decay) as f32,
            negative_lr: -lion.lr as f32,
        }
    }
}

impl Formula for LionFormula {
    const KEEPS: [bool; 2] = [true, false];

    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, gradient: S::Vector, old: State<S>) -> State<S> {
        let recalled = simd.mul(old.exp_avg, simd.splat(self.beta1));
        let blend = simd.mul_add(gradient, simd.splat(self.one_minus_beta1), recalled);
        let shrunk = simd.mul(old.master, simd.splat(self.shrink));
        let kept = simd.mul(old.exp_avg, simd.splat(self.beta2));
        State {
            master: simd.mul_add(simd.splat(self.negative_lr), sign(simd, blend), shrunk),
            exp_avg: simd.mul_add(gradient, simd.splat(self.one_minus_beta2), kept),
            ..old
        }
    }
}

/// A zero stays, so that an unused row of an embedding does not drift, and so does a NaN, which
/// would otherwise freeze its weight unseen.
#[inline(always)]
fn sign<S: Simd>(simd: S, values: S::Vector) -> S::Vector {
    let zero = simd.splat(0.0);
    let not_positive = simd.select(simd.less(values, zero), simd.splat(-1.0), values);
    simd.select(simd.less(zero, values), simd.splat(1.0), not_positive)
}
