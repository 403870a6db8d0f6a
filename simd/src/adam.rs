//! The fused Adam and AdamW update.

use std::iter::zip;

use crate::cache::prefetch;
use crate::element::Element;
use crate::masters::Masters;
use crate::vector::{BLOCK, Kernel, Scalar, Simd};

/// In values. Hardware prefetch alone falls behind on five streams; 512 to 768 do equally well.
const PREFETCH_DISTANCE: usize = 640;

/// Adam's hyperparameters, with the meanings that `torch.optim.Adam` gives them.
#[derive(Clone, Copy, Debug, PartialEq)]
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
pub struct AdamStep {
    gradient_scale: f32,
    /// `None` rather than 0, which an infinite weight would turn into a NaN gradient.
    l2_decay: Option<f32>,
    /// Like PyTorch's `lerp`, interpolate from the nearer end: a `beta1` of 0 is then exact.
    lerp_from_gradient: bool,
    lerp_weight: f32,
    beta2: f32,
    one_minus_beta2: f32,
    inverse_sqrt_correction2: f32,
    eps: f32,
    /// Adding a zero step would still change -0.0, and any weight whose direction is not finite.
    moves_weights: bool,
    shrink: f32,
    negative_step_size: f32,
}

impl AdamStep {
    /// Prepares update number `step`, which multiplies each gradient by `gradient_scale` first.
    ///
    /// # Panics
    ///
    /// If `step` is 0: steps count from 1.
    pub fn new(adam: &Adam, step: u64, gradient_scale: f64) -> Self {
        assert!(step > 0, "steps count from 1");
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
            gradient_scale: gradient_scale as f32,
            l2_decay: (l2_decay != 0.0).then_some(l2_decay as f32),
            lerp_from_gradient,
            lerp_weight: lerp_weight as f32,
            beta2: adam.beta2 as f32,
            one_minus_beta2: (1.0 - adam.beta2) as f32,
            inverse_sqrt_correction2: correction(adam.beta2).sqrt().recip() as f32,
            eps: adam.eps as f32,
            moves_weights: adam.lr != 0.0,
            shrink: (1.0 - adam.lr * decoupled_decay) as f32,
            negative_step_size: (-adam.lr / correction(adam.beta1)) as f32,
        }
    }
}

/// One update of runs of equal length.
pub(crate) struct AdamKernel<'a, G, M> {
    pub step: AdamStep,
    pub gradients: &'a [G],
    pub masters: M,
    pub exp_avg: &'a mut [f32],
    pub exp_avg_sq: &'a mut [f32],
}

impl<G: Element, M: Masters> Kernel for AdamKernel<'_, G, M> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let step = self.step;
        let (gradient_blocks, gradients) = self.gradients.as_chunks::<BLOCK>();
        let (master_blocks, masters) = self.masters.into_blocks();
        let (average_blocks, exp_avg) = self.exp_avg.as_chunks_mut::<BLOCK>();
        let (square_blocks, exp_avg_sq) = self.exp_avg_sq.as_chunks_mut::<BLOCK>();
        let blocks = zip(
            zip(gradient_blocks, master_blocks),
            zip(average_blocks, square_blocks),
        );
        for ((gradients, masters), (exp_avg, exp_avg_sq)) in blocks {
            prefetch(gradients, PREFETCH_DISTANCE);
            masters.prefetch(PREFETCH_DISTANCE);
            prefetch(exp_avg, PREFETCH_DISTANCE);
            prefetch(exp_avg_sq, PREFETCH_DISTANCE);
            AdamKernel {
                step,
                gradients,
                masters,
                exp_avg,
                exp_avg_sq,
            }
            .update_all(simd);
        }
        AdamKernel {
            step,
            gradients,
            masters,
            exp_avg,
            exp_avg_sq,
        }
        .update_all(Scalar);
    }
}

impl<G: Element, M: Masters> AdamKernel<'_, G, M> {
    #[inline(always)]
    fn update_all<S: Simd>(mut self, simd: S) {
        for vector in 0..self.gradients.len() / S::LANES {
            self.update(simd, vector * S::LANES);
        }
    }

    #[inline(always)]
    fn update<S: Simd>(&mut self, simd: S, at: usize) {
        let step = &self.step;
        let master = self.masters.load(simd, at);
        let gradient = G::load(simd, &self.gradients[at..]);
        let mut gradient = simd.mul(gradient, simd.splat(step.gradient_scale));
        if let Some(l2_decay) = step.l2_decay {
            gradient = simd.mul_add(simd.splat(l2_decay), master, gradient);
        }

        let average = simd.load(&self.exp_avg[at..]);
        let start = if step.lerp_from_gradient {
            gradient
        } else {
            average
        };
        let distance = simd.sub(gradient, average);
        let average = simd.mul_add(simd.splat(step.lerp_weight), distance, start);
        simd.store(&mut self.exp_avg[at..], average);

        let kept = simd.mul(simd.load(&self.exp_avg_sq[at..]), simd.splat(step.beta2));
        let weighted = simd.mul(gradient, simd.splat(step.one_minus_beta2));
        let average_sq = simd.mul_add(weighted, gradient, kept);
        simd.store(&mut self.exp_avg_sq[at..], average_sq);

        if step.moves_weights {
            let correction = simd.splat(step.inverse_sqrt_correction2);
            let denominator = simd.mul_add(simd.sqrt(average_sq), correction, simd.splat(step.eps));
            let direction = simd.div(average, denominator);
            let shrunk = simd.mul(master, simd.splat(step.shrink));
            let master = simd.mul_add(simd.splat(step.negative_step_size), direction, shrunk);
            self.masters.store(simd, at, master);
        }
    }
}
