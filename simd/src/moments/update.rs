//! The update over compact moments. Each block is decoded, updated and encoded in registers, so
//! that the integer work of the codecs runs while the square root and the division do.

use std::iter::zip;

use super::codec::Codec;
use super::dither::Dither;
use crate::cache::{prefetch, prefetch_line};
use crate::element::Element;
use crate::masters::Masters;
use crate::rules::{Formula, Step};
use crate::update::{PREFETCH_DISTANCE, UpdateKernel};
use crate::vector::{BLOCK, Kernel, Simd};

/// The blocks of one moment that are still to come; none if the formula does not keep it.
pub struct Blocks<'a, C: Codec> {
    pub stored: &'a mut [C::Block],
    /// That of the first.
    pub dither: Dither,
}

impl<C: Codec> Blocks<'_, C> {
    #[inline(always)]
    fn decode_next<S: Simd>(&self, simd: S, values: &mut [f32; BLOCK]) {
        prefetch_line(&self.stored[0], PREFETCH_DISTANCE / BLOCK);
        C::decode(simd, &self.stored[0], values);
    }

    #[inline(always)]
    fn encode_next<S: Simd>(&mut self, simd: S, values: &[f32; BLOCK]) {
        let block = self.stored.split_off_first_mut().expect("it was decoded");
        C::encode(simd, values, self.dither.first_block(), block);
        self.dither = self.dither.skip(1);
    }
}

/// One update of whole blocks.
pub struct CompactUpdate<'a, F, G, M, A: Codec, B: Codec> {
    pub formula: F,
    pub step: &'a Step,
    pub gradients: &'a [G],
    pub masters: M,
    pub exp_avg: Blocks<'a, A>,
    pub exp_avg_sq: Blocks<'a, B>,
}

impl<F: Formula, G: Element, M: Masters, A: Codec, B: Codec> Kernel
    for CompactUpdate<'_, F, G, M, A, B>
{
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let (gradient_scale, moves_weights) = (self.step.gradient_scale, self.step.moves_weights);
        let gradients = self.gradients.as_chunks::<BLOCK>().0;
        for (gradients, masters) in zip(gradients, self.masters.into_blocks().0) {
            prefetch(gradients, PREFETCH_DISTANCE);
            masters.prefetch(PREFETCH_DISTANCE);
            let (mut exp_avg, mut exp_avg_sq) = ([0.0; BLOCK], [0.0; BLOCK]);
            if F::KEEPS[0] {
                self.exp_avg.decode_next(simd, &mut exp_avg);
            }
            if F::KEEPS[1] {
                self.exp_avg_sq.decode_next(simd, &mut exp_avg_sq);
            }
            let block = UpdateKernel {
                formula: self.formula,
                gradient_scale,
                moves_weights,
                gradients,
                masters,
                exp_avg: &mut exp_avg,
                exp_avg_sq: &mut exp_avg_sq,
            };
            block.update_all(simd);
            if F::KEEPS[0] {
                self.exp_avg.encode_next(simd, &exp_avg);
            }
            if F::KEEPS[1] {
                self.exp_avg_sq.encode_next(simd, &exp_avg_sq);
            }
        }
    }
}
