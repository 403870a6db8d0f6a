//! One lane of portable Rust: the fallback, and the tail of every other backend.

use half::{bf16, f16};

use super::Simd;

#[derive(Clone, Copy, Debug)]
pub struct Scalar;

impl Simd for Scalar {
    type Vector = f32;
    type Mask = bool;

    const LANES: usize = 1;

    #[inline(always)]
    fn splat(self, value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn add(self, a: f32, b: f32) -> f32 {
        a + b
    }

    #[inline(always)]
    fn sub(self, a: f32, b: f32) -> f32 {
        a - b
    }

    #[inline(always)]
    fn mul(self, a: f32, b: f32) -> f32 {
        a * b
    }

    #[inline(always)]
    fn div(self, a: f32, b: f32) -> f32 {
        a / b
    }

    #[inline(always)]
    fn sqrt(self, a: f32) -> f32 {
        a.sqrt()
    }

    #[inline(always)]
    fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn add_squares(self, sums: &mut [f64], a: f32) {
        // The square of an fp32 is exact in f64, so this equals the other backends' fused form.
        sums[0] += f64::from(a) * f64::from(a);
    }

    #[inline(always)]
    fn add_bits(self, a: f32, b: f32) -> f32 {
        f32::from_bits(a.to_bits().wrapping_add(b.to_bits()))
    }

    #[inline(always)]
    fn and_bits(self, a: f32, b: f32) -> f32 {
        f32::from_bits(a.to_bits() & b.to_bits())
    }

    #[inline(always)]
    fn max_bits(self, a: f32, b: f32) -> f32 {
        f32::from_bits(
            self.largest_bits(a)
                .max(self.largest_bits(b))
                .cast_unsigned(),
        )
    }

    #[inline(always)]
    fn largest_bits(self, a: f32) -> i32 {
        a.to_bits().cast_signed()
    }

    #[inline(always)]
    fn shift_left(self, a: f32, count: u32) -> f32 {
        f32::from_bits(a.to_bits() << count)
    }

    #[inline(always)]
    fn shift_right(self, a: f32, count: u32) -> f32 {
        f32::from_bits(a.to_bits() >> count)
    }

    #[inline(always)]
    fn less(self, a: f32, b: f32) -> bool {
        a < b
    }

    #[inline(always)]
    fn either_is_nan(self, a: f32, b: f32) -> bool {
        a.is_nan() || b.is_nan()
    }

    #[inline(always)]
    fn same_bits(self, a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits()
    }

    #[inline(always)]
    fn select(self, mask: bool, yes: f32, no: f32) -> f32 {
        if mask { yes } else { no }
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> f32 {
        from[0]
    }

    #[inline(always)]
    fn store(self, to: &mut [f32], a: f32) {
        to[0] = a;
    }

    #[inline(always)]
    fn load_high_bits(self, from: &[bf16]) -> f32 {
        f32::from_bits(u32::from(from[0].to_bits()) << 16)
    }

    #[inline(always)]
    fn store_high_bits(self, to: &mut [bf16], a: f32) {
        to[0] = bf16::from_bits((a.to_bits() >> 16) as u16);
    }

    #[inline(always)]
    fn load_low_bits(self, from: &[i16]) -> f32 {
        f32::from_bits(i32::from(from[0]).cast_unsigned())
    }

    #[inline(always)]
    fn store_low_bits(self, to: &mut [i16], a: f32) {
        to[0] = a.to_bits() as i16;
    }

    #[inline(always)]
    fn load_top_bytes(self, from: &[u8]) -> f32 {
        f32::from_bits(u32::from(from[0]) << 24)
    }

    #[inline(always)]
    fn store_top_bytes(self, to: &mut [u8], a: f32) {
        to[0] = (a.to_bits() >> 24) as u8;
    }

    #[inline(always)]
    fn load_f16(self, from: &[f16]) -> f32 {
        from[0].to_f32()
    }

    #[inline(always)]
    fn store_f16(self, to: &mut [f16], a: f32) {
        to[0] = f16::from_f32(a);
    }

    #[inline(always)]
    fn round_to_f16(self, a: f32) -> f32 {
        f16::from_f32(a).to_f32()
    }
}
