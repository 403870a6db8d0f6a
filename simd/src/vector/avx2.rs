//! Sixteen lanes of AVX2, with FMA and F16C.
//!
//! A vector is two registers. Their chains of division and square root then overlap, and a pair
//! narrows to one register with a single shuffle across its halves.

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

type Pair = [__m256; 2];

/// Evaluates `$body` for each register of the pairs that are named. Not a closure: see [`super`].
macro_rules! each {
    ($($pair:ident),* => $body:expr) => {
        [{ $(let $pair = $pair[0];)* $body }, { $(let $pair = $pair[1];)* $body }]
    };
}

/// [`each`] with the registers read as integers.
macro_rules! each_as_bits {
    ($($pair:ident),* => $body:expr) => {
        each!($($pair),* => {
            $(let $pair = _mm256_castps_si256($pair);)*
            _mm256_castsi256_ps($body)
        })
    };
}

/// The addresses of the values that go with each register.
#[inline(always)]
fn halves<T>(values: &[T]) -> [*const T; 2] {
    let start = values[..Avx2::LANES].as_ptr();
    [start, start.wrapping_add(Avx2::LANES / 2)]
}

#[inline(always)]
fn halves_mut<T>(values: &mut [T]) -> [*mut T; 2] {
    let start = values[..Avx2::LANES].as_mut_ptr();
    [start, start.wrapping_add(Avx2::LANES / 2)]
}

/// Packs lanes that are below 2^16 into as many bits, in their order.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow(a: Pair) -> __m256i {
    let [first, second] = each!(a => _mm256_castps_si256(a));
    _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(first, second))
}

impl Simd for Avx2 {
    type Vector = Pair;
    type Mask = Pair;

    const LANES: usize = 16;

    intrinsics! {
        fn splat(value: f32) -> Pair { [_mm256_set1_ps(value); 2] }
        fn add(a: Pair, b: Pair) -> Pair { each!(a, b => _mm256_add_ps(a, b)) }
        fn sub(a: Pair, b: Pair) -> Pair { each!(a, b => _mm256_sub_ps(a, b)) }
        fn mul(a: Pair, b: Pair) -> Pair { each!(a, b => _mm256_mul_ps(a, b)) }
        fn div(a: Pair, b: Pair) -> Pair { each!(a, b => _mm256_div_ps(a, b)) }
        fn sqrt(a: Pair) -> Pair { each!(a => _mm256_sqrt_ps(a)) }
        fn mul_add(a: Pair, b: Pair, c: Pair) -> Pair { each!(a, b, c => _mm256_fmadd_ps(a, b, c)) }

        fn add_squares(sums: &mut [f64], a: Pair) {
            let sums = halves_mut(sums);
            each!(sums, a => {
                let upper = _mm256_cvtps_pd(_mm256_extractf128_ps::<1>(a));
                let lower = _mm256_cvtps_pd(_mm256_castps256_ps128(a));
                _mm256_storeu_pd(sums, _mm256_fmadd_pd(lower, lower, _mm256_loadu_pd(sums)));
                let sums = sums.add(Self::LANES / 4);
                _mm256_storeu_pd(sums, _mm256_fmadd_pd(upper, upper, _mm256_loadu_pd(sums)));
            });
        }

        fn add_bits(a: Pair, b: Pair) -> Pair { each_as_bits!(a, b => _mm256_add_epi32(a, b)) }
        fn and_bits(a: Pair, b: Pair) -> Pair { each_as_bits!(a, b => _mm256_and_si256(a, b)) }
        fn max_bits(a: Pair, b: Pair) -> Pair { each_as_bits!(a, b => _mm256_max_epi32(a, b)) }

        fn largest_bits(a: Pair) -> i32 {
            let a = _mm256_max_epi32(_mm256_castps_si256(a[0]), _mm256_castps_si256(a[1]));
            let four = _mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0b11_10>(four));
            _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<0b01>(two)))
        }

        fn shift_left(a: Pair, count: u32) -> Pair {
            each_as_bits!(a => _mm256_sll_epi32(a, _mm_cvtsi32_si128(count.cast_signed())))
        }

        fn shift_right(a: Pair, count: u32) -> Pair {
            each_as_bits!(a => _mm256_srl_epi32(a, _mm_cvtsi32_si128(count.cast_signed())))
        }

        fn less(a: Pair, b: Pair) -> Pair { each!(a, b => _mm256_cmp_ps::<_CMP_LT_OQ>(a, b)) }

        fn either_is_nan(a: Pair, b: Pair) -> Pair {
            each!(a, b => _mm256_cmp_ps::<_CMP_UNORD_Q>(a, b))
        }

        fn same_bits(a: Pair, b: Pair) -> Pair { each_as_bits!(a, b => _mm256_cmpeq_epi32(a, b)) }

        fn select(mask: Pair, yes: Pair, no: Pair) -> Pair {
            each!(mask, yes, no => _mm256_blendv_ps(no, yes, mask))
        }

        fn load(from: &[f32]) -> Pair {
            let from = halves(from);
            each!(from => _mm256_loadu_ps(from))
        }

        fn store(to: &mut [f32], a: Pair) {
            let to = halves_mut(to);
            each!(to, a => _mm256_storeu_ps(to, a));
        }

        fn load_high_bits(from: &[bf16]) -> Pair {
            let from = halves(from);
            let bits = each!(from => _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())));
            each!(bits => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits)))
        }

        fn store_high_bits(to: &mut [bf16], a: Pair) {
            let bits = narrow(each_as_bits!(a => _mm256_srli_epi32::<16>(a)));
            _mm256_storeu_si256(to[..Self::LANES].as_mut_ptr().cast(), bits)
        }

        fn load_low_bits(from: &[i16]) -> Pair {
            let from = halves(from);
            each!(from => _mm256_castsi256_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128(from.cast()))))
        }

        fn store_low_bits(to: &mut [i16], a: Pair) {
            let bits = narrow(each_as_bits!(a => _mm256_and_si256(a, _mm256_set1_epi32(0xffff))));
            _mm256_storeu_si256(to[..Self::LANES].as_mut_ptr().cast(), bits)
        }

        fn load_top_bytes(from: &[u8]) -> Pair {
            let from = halves(from);
            let bits = each!(from => _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())));
            each!(bits => _mm256_castsi256_ps(_mm256_slli_epi32::<24>(bits)))
        }

        fn store_top_bytes(to: &mut [u8], a: Pair) {
            let order = _mm256_set1_epi32(i32::from_le_bytes([3, 7, 11, 15]));
            let [first, second] = each!(a => _mm256_shuffle_epi8(_mm256_castps_si256(a), order));
            let both = _mm256_blend_epi32::<0b1100_1100>(first, second);
            let upper = _mm256_extracti128_si256::<1>(both);
            let bytes = _mm_blend_epi32::<0b1010>(_mm256_castsi256_si128(both), upper);
            _mm_storeu_si128(to[..Self::LANES].as_mut_ptr().cast(), bytes)
        }

        fn load_f16(from: &[f16]) -> Pair {
            let from = halves(from);
            each!(from => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())))
        }

        fn store_f16(to: &mut [f16], a: Pair) {
            let to = halves_mut(to);
            let bits = each!(a => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a));
            each!(to, bits => _mm_storeu_si128(to.cast(), bits));
        }

        fn round_to_f16(a: Pair) -> Pair {
            each!(a => _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a)))
        }
    }
}
