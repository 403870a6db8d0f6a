//! A model's weights together with their fp32 masters.

use std::ops::Range;

use half::{bf16, f16};

use crate::floats::{Dtype, Floats, view, view_mut};
use crate::masters::{Masters, Shadowed, Split, with_masters};
use crate::vector::Scalar;

/// A run of weights, with whatever else their fp32 masters need.
///
/// Where that extra state is all zeros, every master equals its weight.
#[derive(Debug)]
pub enum Weights<'a> {
    /// Each weight is its own master.
    F32(&'a mut [f32]),
    /// A master's bits are `(weight << 16) + remainder`. The remainder is ignored where the weight
    /// is not finite, and where it is negative under a zero.
    Bf16 {
        /// The masters rounded to nearest, with ties away from zero. A NaN is `0x7fc0`.
        weights: &'a mut [bf16],
        /// The lower 16 bits of the masters, and 0 for a NaN.
        remainders: &'a mut [i16],
    },
    /// The same, where someone may write the weights between updates. A remainder counts only
    /// where its weight still has the bits of its shadow.
    WatchedBf16 {
        /// As for [`Bf16`](Self::Bf16).
        weights: &'a mut [bf16],
        /// As for [`Bf16`](Self::Bf16).
        remainders: &'a mut [i16],
        /// The weights as last stored.
        shadow: &'a mut [bf16],
    },
    /// A stored master counts only where it rounds to its weight's bits. Elsewhere someone has
    /// written the weight since, and the weight is the master.
    F16 {
        /// The masters rounded to nearest even.
        weights: &'a mut [f16],
        /// The masters as last stored.
        masters: &'a mut [f32],
    },
}

impl<'a> Weights<'a> {
    /// Views weights of `dtype` and their `extra` state: remainders, masters, or nothing.
    ///
    /// # Panics
    ///
    /// If either slice is misaligned, or `extra` is not [`Dtype::master_extra_bytes`] a weight.
    pub fn from_bytes(dtype: Dtype, weights: &'a mut [u8], extra: &'a mut [u8]) -> Self {
        assert_extra_fits(dtype, weights.len() / dtype.size_bytes(), extra);
        match dtype {
            Dtype::F32 => Self::F32(view_mut(weights)),
            Dtype::Bf16 => Self::Bf16 {
                weights: view_mut(weights),
                remainders: view_mut(extra),
            },
            Dtype::F16 => Self::F16 {
                weights: view_mut(weights),
                masters: view_mut(extra),
            },
        }
    }

    /// Gives bf16 weights a shadow.
    ///
    /// # Panics
    ///
    /// If they are of another type, or `shadow` is misaligned.
    pub fn watched(self, shadow: &'a mut [u8]) -> Self {
        let Self::Bf16 {
            weights,
            remainders,
        } = self
        else {
            panic!("only bf16 weights have a shadow");
        };
        let shadow = view_mut(shadow);
        Self::WatchedBf16 {
            weights,
            remainders,
            shadow,
        }
    }

    /// Sets the masters, and the weights to their roundings.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    pub fn write_masters(&mut self, masters: &[f32]) {
        self.assert_len(masters.len());
        with_masters!(mut target = self => {
            for (at, &master) in masters.iter().enumerate() {
                target.store(Scalar, at, master);
            }
        });
    }

    pub(crate) fn slice(&mut self, range: Range<usize>) -> Weights<'_> {
        match self {
            Self::F32(weights) => Weights::F32(&mut weights[range]),
            Self::Bf16 {
                weights,
                remainders,
            } => Weights::Bf16 {
                weights: &mut weights[range.clone()],
                remainders: &mut remainders[range],
            },
            Self::WatchedBf16 {
                weights,
                remainders,
                shadow,
            } => Weights::WatchedBf16 {
                weights: &mut weights[range.clone()],
                remainders: &mut remainders[range.clone()],
                shadow: &mut shadow[range],
            },
            Self::F16 { weights, masters } => Weights::F16 {
                weights: &mut weights[range.clone()],
                masters: &mut masters[range],
            },
        }
    }

    pub(crate) fn assert_len(&self, expected: usize) {
        let (weights, masters) = match self {
            Self::F32(weights) => (weights.len(), weights.len()),
            Self::Bf16 {
                weights,
                remainders,
            } => (weights.len(), remainders.len()),
            Self::WatchedBf16 {
                weights,
                remainders,
                shadow,
            } => {
                assert_eq!(shadow.len(), expected, "wrong length of shadow");
                (weights.len(), remainders.len())
            }
            Self::F16 { weights, masters } => (weights.len(), masters.len()),
        };
        assert_eq!(weights, expected, "wrong length of weights");
        assert_eq!(masters, expected, "wrong length of extra state");
    }
}

/// Decodes into `out` the masters of `weights` and their `extra` state. See [`Weights`].
///
/// # Panics
///
/// If `extra` is misaligned, or the lengths differ.
pub fn read_masters(weights: Floats, extra: &[u8], out: &mut [f32]) {
    assert_eq!(weights.len(), out.len(), "wrong length of weights");
    match weights {
        Floats::F32(weights) => {
            assert_extra_fits(Dtype::F32, weights.len(), extra);
            out.copy_from_slice(weights);
        }
        Floats::Bf16(weights) => {
            assert_extra_fits(Dtype::Bf16, weights.len(), extra);
            for ((out, &weight), &remainder) in out.iter_mut().zip(weights).zip(view(extra)) {
                *out = Split::decode(Scalar, &[weight], &[remainder]);
            }
        }
        Floats::F16(weights) => {
            assert_extra_fits(Dtype::F16, weights.len(), extra);
            for ((out, &weight), &master) in out.iter_mut().zip(weights).zip(view(extra)) {
                *out = Shadowed::decode(Scalar, &[weight], &[master]);
            }
        }
    }
}

fn assert_extra_fits(dtype: Dtype, weight_count: usize, extra: &[u8]) {
    let expected_bytes = weight_count * dtype.master_extra_bytes();
    assert_eq!(extra.len(), expected_bytes, "wrong length of extra state");
}
