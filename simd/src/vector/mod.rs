//! The vector operations that kernels are written over, and one implementation an instruction set.
//!
//! Everything between a backend's `run` and its intrinsics must be `#[inline(always)]`, so no
//! closure may call one: code left out of line is compiled without the backend's target features,
//! and calls each intrinsic as a function.

use half::{bf16, f16};

/// Defines inlined [`Simd`] methods whose bodies call the backend's intrinsics.
///
/// A body may touch memory only through a slice that it has first cut to `LANES` values.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $output)? {
            // SAFETY: `self` exists only where the processor has these instructions. Loads and
            // stores need no alignment, and stay inside slices whose length has been checked.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use scalar::Scalar;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The values that a kernel handles in one turn of its loop: a cache line of 16-bit floats, and
/// a multiple of every backend's `LANES`. What is left over goes through [`Scalar`].
pub const BLOCK: usize = 32;

/// A computation that can be compiled for any instruction set.
pub trait Kernel {
    type Output;

    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// An instruction set. Holding a value proves that the processor has it.
///
/// Loads and stores use the first `LANES` values of their slice, and panic if it has fewer.
pub trait Simd: Copy {
    /// `LANES` lanes of 32 bits, read as fp32 unless a method's name says otherwise.
    type Vector: Copy;
    /// One truth value a lane.
    type Mask: Copy;

    const LANES: usize;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sqrt(self, a: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Adds the square of each lane, in f64, to that lane's place in `sums`.
    fn add_squares(self, sums: &mut [f64], a: Self::Vector);

    /// Wrapping integer addition.
    fn add_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn and_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The larger as signed integers.
    fn max_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// The largest lane as a signed integer.
    fn largest_bits(self, a: Self::Vector) -> i32;
    /// Shifts in zeros. `count` is below 32.
    fn shift_left(self, a: Self::Vector, count: u32) -> Self::Vector;
    /// Shifts in zeros. `count` is below 32.
    fn shift_right(self, a: Self::Vector, count: u32) -> Self::Vector;

    /// False where either is a NaN.
    fn less(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn either_is_nan(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn same_bits(self, a: Self::Vector, b: Self::Vector) -> Self::Mask;
    fn select(self, mask: Self::Mask, yes: Self::Vector, no: Self::Vector) -> Self::Vector;

    fn load(self, from: &[f32]) -> Self::Vector;
    fn store(self, to: &mut [f32], a: Self::Vector);

    /// Fills the upper 16 bits of each lane, and clears the lower.
    fn load_high_bits(self, from: &[bf16]) -> Self::Vector;
    fn store_high_bits(self, to: &mut [bf16], a: Self::Vector);
    /// Fills the lower 16 bits of each lane, and extends their sign.
    fn load_low_bits(self, from: &[i16]) -> Self::Vector;
    fn store_low_bits(self, to: &mut [i16], a: Self::Vector);
    /// Fills the upper 8 bits of each lane, and clears the others.
    fn load_top_bytes(self, from: &[u8]) -> Self::Vector;
    fn store_top_bytes(self, to: &mut [u8], a: Self::Vector);

    fn load_f16(self, from: &[f16]) -> Self::Vector;
    /// Rounds to nearest even.
    fn store_f16(self, to: &mut [f16], a: Self::Vector);
    /// What `store_f16` and then `load_f16` would give.
    fn round_to_f16(self, a: Self::Vector) -> Self::Vector;

    #[inline(always)]
    fn splat_bits(self, bits: u32) -> Self::Vector {
        self.splat(f32::from_bits(bits))
    }
}
