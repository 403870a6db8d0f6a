//! One block of a moment, to and from each compact format.
//!
//! Both formats keep the leading bits of an fp32, so they need only integer arithmetic, and what
//! they decode is on the grid that they round to.

use std::iter::zip;

use bytemuck::Pod;
use half::bf16;

use super::dither::{Dither, Fractions};
use crate::element::with_canonical_nans;
use crate::vector::{BLOCK, Kernel, Simd};

const SIGN: u32 = 1 << 31;

pub trait Codec {
    type Block: Pod;

    fn decode<S: Simd>(simd: S, block: &Self::Block, values: &mut [f32; BLOCK]);
    fn encode<S: Simd>(
        simd: S,
        values: &[f32; BLOCK],
        fractions: Fractions,
        block: &mut Self::Block,
    );
}

pub struct Bf16;

impl Codec for Bf16 {
    type Block = [bf16; BLOCK];

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &Self::Block, values: &mut [f32; BLOCK]) {
        for vector in 0..BLOCK / S::LANES {
            let at = vector * S::LANES;
            simd.store(&mut values[at..], simd.load_high_bits(&block[at..]));
        }
    }

    #[inline(always)]
    fn encode<S: Simd>(
        simd: S,
        values: &[f32; BLOCK],
        fractions: Fractions,
        block: &mut Self::Block,
    ) {
        for vector in 0..BLOCK / S::LANES {
            let at = vector * S::LANES;
            let values = with_canonical_nans(simd, simd.load(&values[at..]));
            let dithered = simd.add_bits(values, fractions.load(simd, at, 16));
            simd.store_high_bits(&mut block[at..], dithered);
        }
    }
}

/// A magnitude's *level* is its exponent and first three bits of fraction, read as an integer.
///
/// A block is a code for each value and then a 16-bit base. A code holds the sign, if `SIGNED`, and
/// the level minus the base; 0 there means zero. The base gives the largest level the largest code.
/// So the error is relative: a linear code would round most squares of a block to zero.
pub struct Int8<const SIGNED: bool>;

/// The bits of an fp32 below its level.
const CUT_BITS: u32 = 20;
/// How far a level is from the top byte of an fp32, where codes are loaded and stored.
const TO_TOP_BYTE: u32 = 24 - CUT_BITS;

impl<const SIGNED: bool> Int8<SIGNED> {
    const MAX_CODE: u32 = if SIGNED { 127 } else { 255 };

    /// Adds the fractions to the magnitudes, and returns the bits of the largest sum.
    #[inline(always)]
    fn dither<S: Simd>(
        simd: S,
        values: &[f32; BLOCK],
        fractions: Fractions,
        sums: &mut [f32; BLOCK],
    ) -> u32 {
        let mut largest = simd.splat_bits(0);
        for vector in 0..BLOCK / S::LANES {
            let at = vector * S::LANES;
            let values = with_canonical_nans(simd, simd.load(&values[at..]));
            let magnitudes = simd.and_bits(values, simd.splat_bits(!SIGN));
            let sum = simd.add_bits(magnitudes, fractions.load(simd, at, CUT_BITS));
            simd.store(&mut sums[at..], sum);
            largest = simd.max_bits(largest, sum);
        }
        simd.largest_bits(largest).cast_unsigned()
    }

    #[inline(always)]
    fn cut<S: Simd>(
        simd: S,
        values: &[f32; BLOCK],
        dithered: &[f32; BLOCK],
        base: u16,
        codes: &mut [u8],
    ) {
        let zero = simd.splat_bits(0);
        let minus_base = simd.splat_bits((u32::from(base) << CUT_BITS).wrapping_neg());
        for vector in 0..BLOCK / S::LANES {
            let at = vector * S::LANES;
            let values = simd.load(&values[at..]);
            let above = simd.add_bits(simd.load(&dithered[at..]), minus_base);
            let code = if SIGNED {
                let code = simd.shift_left(simd.max_bits(above, zero), TO_TOP_BYTE);
                simd.add_bits(code, simd.and_bits(values, simd.splat_bits(SIGN)))
            } else {
                let least = simd.select(
                    simd.less(zero, values),
                    simd.splat_bits(1 << CUT_BITS),
                    zero,
                );
                simd.shift_left(simd.max_bits(above, least), TO_TOP_BYTE)
            };
            simd.store_top_bytes(&mut codes[at..], code);
        }
    }
}

impl<const SIGNED: bool> Codec for Int8<SIGNED> {
    /// Two codes to an element, and then the base.
    type Block = [u16; BLOCK / 2 + 1];

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &Self::Block, values: &mut [f32; BLOCK]) {
        let [codes @ .., base] = block;
        let codes: &[u8] = bytemuck::cast_slice(codes);
        let (zero, base) = (
            simd.splat_bits(0),
            simd.splat_bits(u32::from(*base) << CUT_BITS),
        );
        for vector in 0..BLOCK / S::LANES {
            let at = vector * S::LANES;
            let codes = simd.load_top_bytes(&codes[at..]);
            let above = simd.and_bits(codes, simd.splat_bits(Self::MAX_CODE << 24));
            let above = simd.shift_right(above, TO_TOP_BYTE);
            let mut value = simd.select(
                simd.same_bits(above, zero),
                zero,
                simd.add_bits(above, base),
            );
            if SIGNED {
                value = simd.add_bits(value, simd.and_bits(codes, simd.splat_bits(SIGN)));
            }
            simd.store(&mut values[at..], value);
        }
    }

    #[inline(always)]
    fn encode<S: Simd>(
        simd: S,
        values: &[f32; BLOCK],
        fractions: Fractions,
        block: &mut Self::Block,
    ) {
        let [codes @ .., base] = block;
        let mut dithered = [0.0; BLOCK];
        let largest = Self::dither(simd, values, fractions, &mut dithered);
        *base = (largest >> CUT_BITS).saturating_sub(Self::MAX_CODE) as u16;
        Self::cut(
            simd,
            values,
            &dithered,
            *base,
            bytemuck::cast_slice_mut(codes),
        );
    }
}

/// Fills as many of `values` as there are `blocks`.
pub struct Decode<'a, C: Codec> {
    pub blocks: &'a [C::Block],
    pub values: &'a mut [[f32; BLOCK]],
}

impl<C: Codec> Kernel for Decode<'_, C> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (block, values) in zip(self.blocks, self.values) {
            C::decode(simd, block, values);
        }
    }
}

/// Fills `blocks` from the first of `values`.
pub struct Encode<'a, C: Codec> {
    pub values: &'a [[f32; BLOCK]],
    pub dither: Dither,
    pub blocks: &'a mut [C::Block],
}

impl<C: Codec> Kernel for Encode<'_, C> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (index, (values, block)) in zip(self.values, self.blocks).enumerate() {
            C::encode(simd, values, self.dither.skip(index).first_block(), block);
        }
    }
}
