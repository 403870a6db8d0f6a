//! Sixteen lanes of AVX-512. Only the foundation subset is used, which every such processor has.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Kernel, Simd};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512f").then_some(Self(()))
    }

    pub fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "avx512f")]
        fn with_features<K: Kernel>(simd: Avx512, kernel: K) -> K::Output {
            kernel.run(simd)
        }
        // SAFETY: `self` came from `detect`, which found the feature.
        unsafe { with_features(self, kernel) }
    }
}

impl Simd for Avx512 {
    type Vector = __m512;
    type Mask = __mmask16;

    const LANES: usize = 16;

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn sqrt(a: __m512) -> __m512 { _mm512_sqrt_ps(a) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }

        fn add_squares(sums: &mut [f64], a: __m512) {
            let sums = sums[..Self::LANES].as_mut_ptr();
            let upper = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(a)));
            let upper = _mm512_cvtps_pd(upper);
            let lower = _mm512_cvtps_pd(_mm512_castps512_ps256(a));
            _mm512_storeu_pd(sums, _mm512_fmadd_pd(lower, lower, _mm512_loadu_pd(sums)));
            let sums = sums.add(Self::LANES / 2);
            _mm512_storeu_pd(sums, _mm512_fmadd_pd(upper, upper, _mm512_loadu_pd(sums)));
        }

        fn add_bits(a: __m512, b: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }

        fn and_bits(a: __m512, b: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }

        fn max_bits(a: __m512, b: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_max_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }

        fn largest_bits(a: __m512) -> i32 { _mm512_reduce_max_epi32(_mm512_castps_si512(a)) }

        fn shift_left(a: __m512, count: u32) -> __m512 {
            let count = _mm_cvtsi32_si128(count.cast_signed());
            _mm512_castsi512_ps(_mm512_sll_epi32(_mm512_castps_si512(a), count))
        }

        fn shift_right(a: __m512, count: u32) -> __m512 {
            let count = _mm_cvtsi32_si128(count.cast_signed());
            _mm512_castsi512_ps(_mm512_srl_epi32(_mm512_castps_si512(a), count))
        }

        fn less(a: __m512, b: __m512) -> __mmask16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b) }

        fn either_is_nan(a: __m512, b: __m512) -> __mmask16 {
            _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(a, b)
        }

        fn same_bits(a: __m512, b: __m512) -> __mmask16 {
            _mm512_cmpeq_epi32_mask(_mm512_castps_si512(a), _mm512_castps_si512(b))
        }

        fn select(mask: __mmask16, yes: __m512, no: __m512) -> __m512 {
            _mm512_mask_blend_ps(mask, no, yes)
        }

        fn load(from: &[f32]) -> __m512 { _mm512_loadu_ps(from[..Self::LANES].as_ptr()) }
        fn store(to: &mut [f32], a: __m512) { _mm512_storeu_ps(to[..Self::LANES].as_mut_ptr(), a) }

        fn load_high_bits(from: &[bf16]) -> __m512 {
            let bits = _mm256_loadu_si256(from[..Self::LANES].as_ptr().cast());
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bits)))
        }

        fn store_high_bits(to: &mut [bf16], a: __m512) {
            let bits = _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(_mm512_castps_si512(a)));
            _mm256_storeu_si256(to[..Self::LANES].as_mut_ptr().cast(), bits)
        }

        fn load_low_bits(from: &[i16]) -> __m512 {
            let bits = _mm256_loadu_si256(from[..Self::LANES].as_ptr().cast());
            _mm512_castsi512_ps(_mm512_cvtepi16_epi32(bits))
        }

        fn store_low_bits(to: &mut [i16], a: __m512) {
            let bits = _mm512_cvtepi32_epi16(_mm512_castps_si512(a));
            _mm256_storeu_si256(to[..Self::LANES].as_mut_ptr().cast(), bits)
        }

        fn load_top_bytes(from: &[u8]) -> __m512 {
            let bytes = _mm_loadu_si128(from[..Self::LANES].as_ptr().cast());
            _mm512_castsi512_ps(_mm512_slli_epi32::<24>(_mm512_cvtepu8_epi32(bytes)))
        }

        fn store_top_bytes(to: &mut [u8], a: __m512) {
            let bytes = _mm512_cvtepi32_epi8(_mm512_srli_epi32::<24>(_mm512_castps_si512(a)));
            _mm_storeu_si128(to[..Self::LANES].as_mut_ptr().cast(), bytes)
        }

        fn load_f16(from: &[f16]) -> __m512 {
            _mm512_cvtph_ps(_mm256_loadu_si256(from[..Self::LANES].as_ptr().cast()))
        }

        fn store_f16(to: &mut [f16], a: __m512) {
            let bits = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a);
            _mm256_storeu_si256(to[..Self::LANES].as_mut_ptr().cast(), bits)
        }

        fn round_to_f16(a: __m512) -> __m512 {
            _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
    }
}
