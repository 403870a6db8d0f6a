//! Eight lanes of AVX2, with FMA and F16C.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Kernel, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_features<K: Kernel>(simd: Avx2, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` came from `detect`, which found all three features.
        unsafe { with_features(self, kernel) }
    }
}

/// Packs the two bytes at offset `BYTE` of each lane. AVX2's own packs would saturate them.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow<const BYTE: i8>(a: __m256) -> __m128i {
    let pairs = _mm_set1_epi64x(i64::from_le_bytes([0, 1, 4, 5, 8, 9, 12, 13]));
    let order = _mm256_broadcastsi128_si256(_mm_add_epi8(pairs, _mm_set1_epi8(BYTE)));
    let packed_in_each_half = _mm256_shuffle_epi8(_mm256_castps_si256(a), order);
    _mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b10_00>(packed_in_each_half))
}

impl Simd for Avx2 {
    type Vector = __m256;
    type Mask = __m256;

    const LANES: usize = 8;

    intrinsics! {
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn sqrt(a: __m256) -> __m256 { _mm256_sqrt_ps(a) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }

        fn add_squares(sums: &mut [f64], a: __m256) {
            let sums = sums[..Self::LANES].as_mut_ptr();
            let upper = _mm256_cvtps_pd(_mm256_extractf128_ps::<1>(a));
            let lower = _mm256_cvtps_pd(_mm256_castps256_ps128(a));
            _mm256_storeu_pd(sums, _mm256_fmadd_pd(lower, lower, _mm256_loadu_pd(sums)));
            let sums = sums.add(Self::LANES / 2);
            _mm256_storeu_pd(sums, _mm256_fmadd_pd(upper, upper, _mm256_loadu_pd(sums)));
        }

        fn add_bits(a: __m256, b: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)))
        }

        fn and_bits(a: __m256, b: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_and_si256(_mm256_castps_si256(a), _mm256_castps_si256(b)))
        }

        fn max_bits(a: __m256, b: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)))
        }

        fn largest_bits(a: __m256) -> i32 {
            let a = _mm256_castps_si256(a);
            let four = _mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0b11_10>(four));
            _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<0b01>(two)))
        }

        fn shift_left(a: __m256, count: u32) -> __m256 {
            let count = _mm_cvtsi32_si128(count.cast_signed());
            _mm256_castsi256_ps(_mm256_sll_epi32(_mm256_castps_si256(a), count))
        }

        fn shift_right(a: __m256, count: u32) -> __m256 {
            let count = _mm_cvtsi32_si128(count.cast_signed());
            _mm256_castsi256_ps(_mm256_srl_epi32(_mm256_castps_si256(a), count))
        }

        fn less(a: __m256, b: __m256) -> __m256 { _mm256_cmp_ps::<_CMP_LT_OQ>(a, b) }

        fn either_is_nan(a: __m256, b: __m256) -> __m256 { _mm256_cmp_ps::<_CMP_UNORD_Q>(a, b) }

        fn same_bits(a: __m256, b: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_cmpeq_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)))
        }

        fn select(mask: __m256, yes: __m256, no: __m256) -> __m256 {
            _mm256_blendv_ps(no, yes, mask)
        }

        fn load(from: &[f32]) -> __m256 { _mm256_loadu_ps(from[..Self::LANES].as_ptr()) }
        fn store(to: &mut [f32], a: __m256) { _mm256_storeu_ps(to[..Self::LANES].as_mut_ptr(), a) }

        fn load_high_bits(from: &[bf16]) -> __m256 {
            let bits = _mm_loadu_si128(from[..Self::LANES].as_ptr().cast());
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(bits)))
        }

        fn store_high_bits(to: &mut [bf16], a: __m256) {
            _mm_storeu_si128(to[..Self::LANES].as_mut_ptr().cast(), narrow::<2>(a))
        }

        fn load_low_bits(from: &[i16]) -> __m256 {
            let bits = _mm_loadu_si128(from[..Self::LANES].as_ptr().cast());
            _mm256_castsi256_ps(_mm256_cvtepi16_epi32(bits))
        }

        fn store_low_bits(to: &mut [i16], a: __m256) {
            _mm_storeu_si128(to[..Self::LANES].as_mut_ptr().cast(), narrow::<0>(a))
        }

        fn load_top_bytes(from: &[u8]) -> __m256 {
            let bytes = _mm_loadl_epi64(from[..Self::LANES].as_ptr().cast());
            _mm256_castsi256_ps(_mm256_slli_epi32::<24>(_mm256_cvtepu8_epi32(bytes)))
        }

        fn store_top_bytes(to: &mut [u8], a: __m256) {
            let order = _mm256_set1_epi32(i32::from_le_bytes([3, 7, 11, 15]));
            let halves = _mm256_shuffle_epi8(_mm256_castps_si256(a), order);
            let upper = _mm256_extracti128_si256::<1>(halves);
            let bytes = _mm_blend_epi32::<0b10>(_mm256_castsi256_si128(halves), upper);
            _mm_storel_epi64(to[..Self::LANES].as_mut_ptr().cast(), bytes)
        }

        fn load_f16(from: &[f16]) -> __m256 {
            _mm256_cvtph_ps(_mm_loadu_si128(from[..Self::LANES].as_ptr().cast()))
        }

        fn store_f16(to: &mut [f16], a: __m256) {
            let bits = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a);
            _mm_storeu_si128(to[..Self::LANES].as_mut_ptr().cast(), bits)
        }

        fn round_to_f16(a: __m256) -> __m256 {
            _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
    }
}
