//! The fraction of a step that is added to each magnitude before its low bits are cut off.
//!
//! Rounding to nearest would freeze a moment that changes by less than half a step, as one with a
//! decay of 0.999 does. A uniform fraction rounds without bias. It is a function of the parameter,
//! the step and the element alone, so there is no generator to save or to share among threads.

use super::Moment;
use crate::vector::{BLOCK, Simd};

/// 2^64 over the golden ratio.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// One hash serves a block: a uniform fraction plus a constant is still uniform, and these
/// constants spread the block's fractions evenly.
static SPREAD: [u32; BLOCK] = {
    let (mut spread, mut at) = ([0; BLOCK], 0);
    while at < BLOCK {
        spread[at] = ((GOLDEN >> 32) as u32).wrapping_mul(at as u32);
        at += 1;
    }
    spread
};

/// The fractions of consecutive blocks.
#[derive(Clone, Copy)]
pub enum Dither {
    /// Rounds to nearest, with ties away from zero.
    Half,
    /// The state of a SplitMix64 sequence, which has one number a block.
    Stochastic(u64),
}

impl Dither {
    /// For a parameter's first block.
    pub fn stochastic(seed: u64, step: u64, moment: Moment) -> Self {
        Self::Stochastic(mix(mix(mix(seed) ^ step) ^ moment as u64))
    }

    #[inline(always)]
    pub fn skip(self, blocks: usize) -> Self {
        match self {
            Self::Half => Self::Half,
            Self::Stochastic(state) => {
                Self::Stochastic(state.wrapping_add(GOLDEN.wrapping_mul(blocks as u64)))
            }
        }
    }

    #[inline(always)]
    pub fn first_block(self) -> Fractions {
        let (offset, spread) = match self {
            Self::Half => (1 << 31, &[0; BLOCK]),
            Self::Stochastic(state) => ((mix(state) >> 32) as u32, &SPREAD),
        };
        Fractions { offset, spread }
    }
}

/// The fractions of one block, in units of 2^-32.
#[derive(Clone, Copy)]
pub struct Fractions {
    offset: u32,
    spread: &'static [u32; BLOCK],
}

impl Fractions {
    /// The `S::LANES` fractions from `at` on, as integers of `bits` bits.
    #[inline(always)]
    pub fn load<S: Simd>(self, simd: S, at: usize, bits: u32) -> S::Vector {
        let spread = simd.load(bytemuck::cast_slice(&self.spread[at..]));
        simd.shift_right(
            simd.add_bits(spread, simd.splat_bits(self.offset)),
            32 - bits,
        )
    }
}

/// SplitMix64's output function.
#[inline(always)]
fn mix(state: u64) -> u64 {
    let state = state.wrapping_add(GOLDEN);
    let state = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ (state >> 31)
}
