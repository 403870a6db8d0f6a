//! Four lanes of NEON.

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected;

use half::{bf16, f16};

use super::{Kernel, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "neon")]
        fn with_features<K: Kernel>(simd: Neon, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` came from `detect`, which found the feature.
        unsafe { with_features(self, kernel) }
    }
}

impl Simd for Neon {
    type Vector = float32x4_t;
    type Mask = uint32x4_t;

    const LANES: usize = 4;

    intrinsics! {
        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn sqrt(a: float32x4_t) -> float32x4_t { vsqrtq_f32(a) }

        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
            vfmaq_f32(c, a, b)
        }

        fn add_squares(sums: &mut [f64], a: float32x4_t) {
            let sums = sums[..Self::LANES].as_mut_ptr();
            let upper = vcvt_high_f64_f32(a);
            let lower = vcvt_f64_f32(vget_low_f32(a));
            vst1q_f64(sums, vfmaq_f64(vld1q_f64(sums), lower, lower));
            let sums = sums.add(Self::LANES / 2);
            vst1q_f64(sums, vfmaq_f64(vld1q_f64(sums), upper, upper));
        }

        fn add_bits(a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vaddq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)))
        }

        fn and_bits(a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)))
        }

        fn max_bits(a: float32x4_t, b: float32x4_t) -> float32x4_t {
            vreinterpretq_f32_s32(vmaxq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)))
        }

        fn largest_bits(a: float32x4_t) -> i32 { vmaxvq_s32(vreinterpretq_s32_f32(a)) }

        fn shift_left(a: float32x4_t, count: u32) -> float32x4_t {
            let count = vdupq_n_s32(count.cast_signed());
            vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(a), count))
        }

        fn shift_right(a: float32x4_t, count: u32) -> float32x4_t {
            let count = vdupq_n_s32(-count.cast_signed());
            vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(a), count))
        }

        fn less(a: float32x4_t, b: float32x4_t) -> uint32x4_t { vcltq_f32(a, b) }

        fn either_is_nan(a: float32x4_t, b: float32x4_t) -> uint32x4_t {
            vmvnq_u32(vandq_u32(vceqq_f32(a, a), vceqq_f32(b, b)))
        }

        fn same_bits(a: float32x4_t, b: float32x4_t) -> uint32x4_t {
            vceqq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b))
        }

        fn select(mask: uint32x4_t, yes: float32x4_t, no: float32x4_t) -> float32x4_t {
            vbslq_f32(mask, yes, no)
        }

        fn load(from: &[f32]) -> float32x4_t { vld1q_f32(from[..Self::LANES].as_ptr()) }
        fn store(to: &mut [f32], a: float32x4_t) { vst1q_f32(to[..Self::LANES].as_mut_ptr(), a) }

        fn load_high_bits(from: &[bf16]) -> float32x4_t {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from[..Self::LANES].as_ptr().cast())))
        }

        fn store_high_bits(to: &mut [bf16], a: float32x4_t) {
            let bits = vshrn_n_u32::<16>(vreinterpretq_u32_f32(a));
            vst1_u16(to[..Self::LANES].as_mut_ptr().cast(), bits)
        }

        fn load_low_bits(from: &[i16]) -> float32x4_t {
            vreinterpretq_f32_s32(vmovl_s16(vld1_s16(from[..Self::LANES].as_ptr())))
        }

        fn store_low_bits(to: &mut [i16], a: float32x4_t) {
            vst1_s16(to[..Self::LANES].as_mut_ptr(), vmovn_s32(vreinterpretq_s32_f32(a)))
        }

        fn load_top_bytes(from: &[u8]) -> float32x4_t {
            let bytes = from[..Self::LANES].as_ptr().cast::<u32>().read_unaligned();
            let halves = vget_low_u16(vshll_n_u8::<8>(vcreate_u8(bytes.into())));
            vreinterpretq_f32_u32(vshll_n_u16::<16>(halves))
        }

        fn store_top_bytes(to: &mut [u8], a: float32x4_t) {
            let halves = vshrn_n_u32::<16>(vreinterpretq_u32_f32(a));
            let bytes = vreinterpret_u32_u8(vshrn_n_u16::<8>(vcombine_u16(halves, halves)));
            to[..Self::LANES].copy_from_slice(&vget_lane_u32::<0>(bytes).to_le_bytes())
        }

        fn load_f16(from: &[f16]) -> float32x4_t {
            vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from[..Self::LANES].as_ptr().cast())))
        }

        fn store_f16(to: &mut [f16], a: float32x4_t) {
            vst1_u16(to[..Self::LANES].as_mut_ptr().cast(), vreinterpret_u16_f16(vcvt_f16_f32(a)))
        }

        fn round_to_f16(a: float32x4_t) -> float32x4_t { vcvt_f32_f16(vcvt_f16_f32(a)) }
    }
}
