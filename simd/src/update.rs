//! The fused update: one pass over gradients, masters and moments, for any rule.

use std::iter::zip;

use crate::cache::prefetch;
use crate::element::Element;
use crate::masters::Masters;
use crate::rules::{Formula, State};
use crate::vector::{BLOCK, Kernel, Scalar, Simd};

/// In values. Hardware prefetch alone falls behind on five streams; 512 to 768 do equally well.
pub const PREFETCH_DISTANCE: usize = 640;

/// One update of runs of equal length. A moment that the formula does not keep is empty.
pub struct UpdateKernel<'a, F, G, M> {
    pub formula: F,
    pub gradient_scale: f32,
    pub moves_weights: bool,
    pub gradients: &'a [G],
    pub masters: M,
    pub exp_avg: &'a mut [f32],
    pub exp_avg_sq: &'a mut [f32],
}

impl<F: Formula, G: Element, M: Masters> Kernel for UpdateKernel<'_, F, G, M> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let (gradient_blocks, gradients) = self.gradients.as_chunks::<BLOCK>();
        let (master_blocks, masters) = self.masters.into_blocks();
        for (gradients, masters) in zip(gradient_blocks, master_blocks) {
            let exp_avg = next_block(&mut self.exp_avg, F::KEEPS[0]);
            let exp_avg_sq = next_block(&mut self.exp_avg_sq, F::KEEPS[1]);
            prefetch(gradients, PREFETCH_DISTANCE);
            masters.prefetch(PREFETCH_DISTANCE);
            prefetch(exp_avg, PREFETCH_DISTANCE);
            prefetch(exp_avg_sq, PREFETCH_DISTANCE);
            UpdateKernel {
                gradients,
                masters,
                exp_avg,
                exp_avg_sq,
                ..self
            }
            .update_all(simd);
        }
        UpdateKernel {
            gradients,
            masters,
            ..self
        }
        .update_all(Scalar);
    }
}

#[inline(always)]
fn next_block<'a>(moment: &mut &'a mut [f32], is_kept: bool) -> &'a mut [f32] {
    let (block, rest) = std::mem::take(moment).split_at_mut(if is_kept { BLOCK } else { 0 });
    *moment = rest;
    block
}

impl<F: Formula, G: Element, M: Masters> UpdateKernel<'_, F, G, M> {
    #[inline(always)]
    pub fn update_all<S: Simd>(mut self, simd: S) {
        for vector in 0..self.gradients.len() / S::LANES {
            self.update(simd, vector * S::LANES);
        }
    }

    #[inline(always)]
    fn update<S: Simd>(&mut self, simd: S, at: usize) {
        let mut old = State::<S> {
            master: self.masters.load(simd, at),
            exp_avg: simd.splat(0.0),
            exp_avg_sq: simd.splat(0.0),
        };
        if F::KEEPS[0] {
            old.exp_avg = simd.load(&self.exp_avg[at..]);
        }
        if F::KEEPS[1] {
            old.exp_avg_sq = simd.load(&self.exp_avg_sq[at..]);
        }
        let gradient = G::load(simd, &self.gradients[at..]);
        let gradient = simd.mul(gradient, simd.splat(self.gradient_scale));

        let new = self.formula.apply(simd, gradient, old);
        if F::KEEPS[0] {
            simd.store(&mut self.exp_avg[at..], new.exp_avg);
        }
        if F::KEEPS[1] {
            simd.store(&mut self.exp_avg_sq[at..], new.exp_avg_sq);
        }
        if self.moves_weights {
            self.masters.store(simd, at, new.master);
        }
    }
}
