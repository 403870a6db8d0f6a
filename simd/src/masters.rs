//! How fp32 masters are decoded from, and encoded into, each layout of [`crate::Weights`].

use std::iter::zip;

use half::{bf16, f16};

use crate::cache::prefetch;
use crate::element::with_canonical_nans;
use crate::vector::{BLOCK, Simd};

/// A run of weights that an optimizer reads and writes as fp32.
pub trait Masters: Sized {
    /// Cuts the run into whole blocks and a tail. A block's constant length spares bounds checks.
    fn into_blocks(self) -> (impl Iterator<Item = Self>, Self);
    /// Calls [`prefetch`] on each slice of a block.
    fn prefetch(&self, distance: usize);
    /// Decodes the `S::LANES` masters that start at `at`.
    fn load<S: Simd>(&self, simd: S, at: usize) -> S::Vector;
    /// Encodes the `S::LANES` masters that start at `at`, and with them their weights.
    fn store<S: Simd>(&mut self, simd: S, at: usize, masters: S::Vector);
}

/// fp32 weights, which are their own masters.
pub struct Plain<'a>(pub &'a mut [f32]);

impl Masters for Plain<'_> {
    #[inline(always)]
    fn into_blocks(self) -> (impl Iterator<Item = Self>, Self) {
        let (blocks, tail) = self.0.as_chunks_mut::<BLOCK>();
        (blocks.iter_mut().map(|block| Self(block)), Self(tail))
    }

    #[inline(always)]
    fn prefetch(&self, distance: usize) {
        prefetch(self.0, distance);
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, at: usize) -> S::Vector {
        simd.load(&self.0[at..])
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, simd: S, at: usize, masters: S::Vector) {
        simd.store(&mut self.0[at..], masters);
    }
}

/// bf16 weights, each with the signed distance from its bits to its master's.
pub struct Split<'a> {
    pub weights: &'a mut [bf16],
    pub remainders: &'a mut [i16],
}

impl Split<'_> {
    #[inline(always)]
    pub fn decode<S: Simd>(simd: S, weights: &[bf16], remainders: &[i16]) -> S::Vector {
        let weights = simd.load_high_bits(weights);
        let joined = simd.add_bits(weights, simd.load_low_bits(remainders));
        // One comparison finds both cases that ignore the remainder: a negative one under a zero
        // borrows its way to a NaN, and only a non-finite weight minus itself is a NaN.
        let ignored = simd.either_is_nan(joined, simd.sub(weights, weights));
        simd.select(ignored, weights, joined)
    }
}

impl Masters for Split<'_> {
    #[inline(always)]
    fn into_blocks(self) -> (impl Iterator<Item = Self>, Self) {
        let (weight_blocks, weights) = self.weights.as_chunks_mut::<BLOCK>();
        let (remainder_blocks, remainders) = self.remainders.as_chunks_mut::<BLOCK>();
        let blocks = zip(weight_blocks, remainder_blocks).map(|(weights, remainders)| Self {
            weights,
            remainders,
        });
        (
            blocks,
            Self {
                weights,
                remainders,
            },
        )
    }

    #[inline(always)]
    fn prefetch(&self, distance: usize) {
        prefetch(self.weights, distance);
        prefetch(self.remainders, distance);
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, at: usize) -> S::Vector {
        Self::decode(simd, &self.weights[at..], &self.remainders[at..])
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, simd: S, at: usize, masters: S::Vector) {
        let masters = with_canonical_nans(simd, masters);
        // Ties go away from zero. Rounding them to even would need a remainder of +0x8000 too.
        let rounded = simd.add_bits(masters, simd.splat_bits(0x8000));
        simd.store_high_bits(&mut self.weights[at..], rounded);
        simd.store_low_bits(&mut self.remainders[at..], masters);
    }
}

/// [`Split`] weights, each with a copy that shows whether someone has written it since.
pub struct Watched<'a> {
    pub split: Split<'a>,
    pub shadow: &'a mut [bf16],
}

impl Masters for Watched<'_> {
    #[inline(always)]
    fn into_blocks(self) -> (impl Iterator<Item = Self>, Self) {
        let (split_blocks, split) = self.split.into_blocks();
        let (shadow_blocks, shadow) = self.shadow.as_chunks_mut::<BLOCK>();
        let blocks = zip(split_blocks, shadow_blocks).map(|(split, shadow)| Self { split, shadow });
        (blocks, Self { split, shadow })
    }

    #[inline(always)]
    fn prefetch(&self, distance: usize) {
        self.split.prefetch(distance);
        prefetch(self.shadow, distance);
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, at: usize) -> S::Vector {
        let weights = simd.load_high_bits(&self.split.weights[at..]);
        let unwritten = simd.same_bits(weights, simd.load_high_bits(&self.shadow[at..]));
        simd.select(unwritten, self.split.load(simd, at), weights)
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, simd: S, at: usize, masters: S::Vector) {
        self.split.store(simd, at, masters);
        self.shadow[at..][..S::LANES].copy_from_slice(&self.split.weights[at..][..S::LANES]);
    }
}

/// fp16 weights, each with a whole fp32 master.
pub struct Shadowed<'a> {
    pub weights: &'a mut [f16],
    pub masters: &'a mut [f32],
}

impl Shadowed<'_> {
    #[inline(always)]
    pub fn decode<S: Simd>(simd: S, weights: &[f16], masters: &[f32]) -> S::Vector {
        let (weights, masters) = (simd.load_f16(weights), simd.load(masters));
        let current = simd.same_bits(simd.round_to_f16(masters), weights);
        simd.select(current, masters, weights)
    }
}

impl Masters for Shadowed<'_> {
    #[inline(always)]
    fn into_blocks(self) -> (impl Iterator<Item = Self>, Self) {
        let (weight_blocks, weights) = self.weights.as_chunks_mut::<BLOCK>();
        let (master_blocks, masters) = self.masters.as_chunks_mut::<BLOCK>();
        let blocks =
            zip(weight_blocks, master_blocks).map(|(weights, masters)| Self { weights, masters });
        (blocks, Self { weights, masters })
    }

    #[inline(always)]
    fn prefetch(&self, distance: usize) {
        prefetch(self.weights, distance);
        prefetch(self.masters, distance);
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, at: usize) -> S::Vector {
        Self::decode(simd, &self.weights[at..], &self.masters[at..])
    }

    #[inline(always)]
    fn store<S: Simd>(&mut self, simd: S, at: usize, masters: S::Vector) {
        simd.store_f16(&mut self.weights[at..], masters);
        simd.store(&mut self.masters[at..], masters);
    }
}

/// Evaluates `$body` with `$masters` bound to the [`Masters`] of a `Weights`, by value or borrowed.
macro_rules! with_masters {
    ($masters:pat = $weights:expr => $body:expr) => {
        match $weights {
            $crate::Weights::F32(weights) => {
                let $masters = $crate::masters::Plain(weights);
                $body
            }
            $crate::Weights::Bf16 {
                weights,
                remainders,
            } => {
                let $masters = $crate::masters::Split {
                    weights,
                    remainders,
                };
                $body
            }
            $crate::Weights::WatchedBf16 {
                weights,
                remainders,
                shadow,
            } => {
                let split = $crate::masters::Split {
                    weights,
                    remainders,
                };
                let $masters = $crate::masters::Watched { split, shadow };
                $body
            }
            $crate::Weights::F16 { weights, masters } => {
                let $masters = $crate::masters::Shadowed { weights, masters };
                $body
            }
        }
    };
}
pub(crate) use with_masters;
