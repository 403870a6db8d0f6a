//! How each float format enters and leaves a vector of fp32.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::vector::Simd;

/// A format that kernels read and write.
pub trait Element: Pod {
    /// Widens the first `S::LANES` values, which is exact.
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector;
    /// Rounds to nearest even into the first `S::LANES` values.
    fn store<S: Simd>(simd: S, to: &mut [Self], values: S::Vector);
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.load(from)
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [Self], values: S::Vector) {
        simd.store(to, values);
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.load_high_bits(from)
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [Self], values: S::Vector) {
        let values = with_canonical_nans(simd, values);
        // A tie carries into the upper half only where that half is odd.
        let parity = simd.and_bits(simd.shift_right(values, 16), simd.splat_bits(1));
        let bias = simd.add_bits(simd.splat_bits(0x7fff), parity);
        simd.store_high_bits(to, simd.add_bits(values, bias));
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.load_f16(from)
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, to: &mut [Self], values: S::Vector) {
        simd.store_f16(to, values);
    }
}

/// Replaces every NaN with one that survives rounding by integer addition, which would turn some
/// others into a zero or an infinity.
#[inline(always)]
pub fn with_canonical_nans<S: Simd>(simd: S, values: S::Vector) -> S::Vector {
    let is_nan = simd.either_is_nan(values, values);
    simd.select(is_nan, simd.splat_bits(0x7fc0_0000), values)
}
