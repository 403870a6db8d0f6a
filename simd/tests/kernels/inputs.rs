//! Seeded inputs that dwell on the awkward values.

use offramp_simd::{Adagrad, Adam, Dtype, Lion, Rule};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

pub const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::Bf16, Dtype::F16];

/// Lower halves of an fp32 at and around the ties of bf16, and of fp16 with either parity.
pub const LOW_HALVES: [u32; 10] = [
    0, 1, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff,
];

/// Zero, the denormals and the largest finite values of each format, infinity, and NaNs.
const HIGH_HALVES: [u32; 13] = [
    0, 1, 0x007f, 0x0080, 0x3300, 0x3380, 0x387f, 0x3880, 0x477f, 0x7f7f, 0x7f80, 0x7fc0, 0x7fff,
];

pub fn config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(0x0ff2_a3b5),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub fn dtype() -> impl Strategy<Value = Dtype> {
    select(&DTYPES[..])
}

/// Mostly of a gradient's size, and otherwise anything at all.
///
/// Made from one integer because a union of strategies is slow to draw, above all when emulated.
pub fn float() -> impl Strategy<Value = f32> {
    any::<u64>().prop_map(|random| {
        let (bits, choice) = (random as u32, (random >> 40) as usize);
        let ordinary = (bits & 0x87ff_ffff) | 0x3800_0000;
        let low = LOW_HALVES[choice % LOW_HALVES.len()];
        let high = HIGH_HALVES[choice % HIGH_HALVES.len()];
        f32::from_bits(match (random >> 32) % 16 {
            0 => bits,
            1 => bits & 0x8000_0000,
            2 => (bits & 0x8000_0000) | (high << 16),
            3 => (bits & 0x8000_0000) | (high << 16) | low,
            4 | 5 => (ordinary & 0xffff_0000) | low,
            _ => ordinary,
        })
    })
}

/// Runs from empty to several blocks with a tail.
pub fn run_of<S: Strategy>(element: S) -> impl Strategy<Value = Vec<S::Value>> {
    proptest::collection::vec(element, 0..160)
}

/// Where each of `N` slices starts within a cache line.
pub fn offsets<const N: usize>() -> impl Strategy<Value = [usize; N]> {
    proptest::array::uniform(0..32usize)
}

pub fn scale() -> impl Strategy<Value = f64> {
    prop_oneof![Just(1.0), Just(1.0 / 65536.0), 0.0..2.0]
}

prop_compose! {
    pub fn adam()(
        lr in prop_oneof![1 => Just(0.0), 7 => 1e-6..0.1],
        beta1 in prop_oneof![Just(0.0), Just(0.5), Just(0.9), 0.0..0.999],
        beta2 in prop_oneof![1 => Just(0.0), 2 => Just(0.999), 2 => 0.0..0.9999],
        eps in select(&[0.0, 1e-8, 1e-3][..]),
        weight_decay in prop_oneof![Just(0.0), 0.0..0.5],
        decoupled_decay in any::<bool>(),
        bias_correction in any::<bool>(),
    ) -> Adam {
        Adam { lr, beta1, beta2, eps, weight_decay, decoupled_decay, bias_correction }
    }
}

prop_compose! {
    pub fn rule()(adam in adam(), choice in 0..4, lr_decay in prop_oneof![Just(0.0), 0.0..0.5]) -> Rule {
        let Adam { lr, beta1, beta2, eps, weight_decay, .. } = adam;
        match choice {
            0 => Rule::Lion(Lion { lr, beta1, beta2, weight_decay }),
            1 => Rule::Adagrad(Adagrad { lr, lr_decay, eps, weight_decay }),
            _ => Rule::Adam(adam),
        }
    }
}

pub fn step() -> impl Strategy<Value = u64> {
    prop_oneof![1..4u64, 1..2000u64, Just(1 << 40)]
}
