//! Encoding and decoding masters, over every 16-bit weight.

use std::array::from_fn;

use offramp_simd::{Adam, Dtype, Floats, Rule, Step, Weights, bf16, f16, read_masters};

use crate::backends;
use crate::buffer::{Buffer, assert_same};
use crate::inputs::{DTYPES, LOW_HALVES};
use crate::oracle::{self, Stored};
use crate::update::ADAMW;

const EDGE_REMAINDERS: [i16; 5] = [i16::MIN, -1, 0, 1, i16::MAX];

#[track_caller]
pub fn assert_stored(
    dtype: Dtype,
    weights: &Buffer,
    extra: &Buffer,
    expected: &[Stored],
    name: &str,
) {
    let expected_weights: Vec<_> = expected.iter().map(|stored| stored.weight).collect();
    assert_same(
        &weights.values(),
        &expected_weights,
        &format!("{name}: weights"),
    );
    let expected_extra = Buffer::extra(dtype, expected.iter().map(|stored| stored.extra), 0);
    if dtype == Dtype::F16 {
        assert_same(
            &extra.values(),
            &expected_extra.values(),
            &format!("{name}: masters"),
        );
    } else {
        let mut pairs = extra.bytes().iter().zip(expected_extra.bytes());
        let wrong_byte = pairs.position(|(actual, expected)| actual != expected);
        assert_eq!(wrong_byte, None, "{name}: remainders");
    }
}

fn read(weights: Floats, extra: &[u8]) -> Vec<f32> {
    let mut masters = vec![0.0; weights.len()];
    read_masters(weights, extra, &mut masters);
    masters
}

/// Checks `read_masters`, then each backend's own decoding and encoding, by a step of no length.
fn assert_decodes_like_the_oracle(dtype: Dtype, weight_bits: &[u32], extra_bits: &[u32]) {
    let buffers = || {
        let weights = Buffer::from_bits(dtype, weight_bits.iter().copied(), 0);
        (weights, Buffer::extra(dtype, extra_bits.iter().copied(), 0))
    };
    let (weights, extra) = buffers();
    let masters: Vec<_> = (weights.values().into_iter().zip(extra_bits))
        .map(|(weight, &extra)| oracle::decode(dtype, Stored { weight, extra }))
        .collect();
    assert_same(
        &read(weights.floats(), extra.bytes()),
        &masters,
        "read_masters",
    );

    let encoded: Vec<_> = masters
        .iter()
        .map(|&master| oracle::encode(dtype, master))
        .collect();
    let step = Step::new(&Rule::Adam(Adam { lr: 1.0, ..ADAMW }), 1, 1.0);
    let zeros = vec![0.0; masters.len()];
    for kernels in backends() {
        let (mut weights, mut extra) = buffers();
        let target = Weights::from_bytes(dtype, weights.bytes_mut(), extra.bytes_mut());
        kernels.update(
            &step,
            Floats::F32(&zeros),
            target,
            &mut zeros.clone(),
            &mut zeros.clone(),
        );
        assert_stored(dtype, &weights, &extra, &encoded, kernels.name());
    }
}

#[test]
fn every_bf16_weight_decodes_with_the_edge_remainders() {
    let weights: Vec<_> = (0..=0xffff).collect();
    for remainder in EDGE_REMAINDERS {
        let remainders = vec![remainder.cast_unsigned().into(); weights.len()];
        assert_decodes_like_the_oracle(Dtype::Bf16, &weights, &remainders);
    }
}

#[test]
fn every_remainder_decodes_under_the_edge_bf16_weights() {
    let remainders: Vec<_> = (0..=0xffff).collect();
    for weight in [
        0x0000, 0x8000, 0x8001, 0x7f7f, 0x7f80, 0xff80, 0x7f81, 0xffff,
    ] {
        assert_decodes_like_the_oracle(Dtype::Bf16, &vec![weight; remainders.len()], &remainders);
    }
}

#[test]
fn every_fp16_weight_decodes_with_fresh_near_and_stale_masters() {
    let weights: Vec<_> = (0..=0xffff).collect();
    assert_decodes_like_the_oracle(Dtype::F16, &weights, &vec![0; weights.len()]);
    for distance in [-0x1000, 0x0fff, 0x1000, 0x1001] {
        let widened = (0..=0xffff).map(|bits| f16::from_bits(bits).to_f32().to_bits());
        let masters: Vec<_> = widened
            .map(|bits| bits.wrapping_add_signed(distance))
            .collect();
        assert_decodes_like_the_oracle(Dtype::F16, &weights, &masters);
    }
}

#[test]
fn written_masters_read_back_unless_they_round_to_a_bf16_infinity() {
    let masters: Vec<_> = (0..=0xffff)
        .map(|high| f32::from_bits(high << 16 | LOW_HALVES[high as usize % LOW_HALVES.len()]))
        .chain([f32::MAX, f32::MIN, -0.0])
        .collect();
    for dtype in DTYPES {
        let mut weights = Buffer::from_bits(dtype, vec![1; masters.len()], 1);
        let mut extra = Buffer::extra(dtype, vec![1; masters.len()], 1);
        Weights::from_bytes(dtype, weights.bytes_mut(), extra.bytes_mut()).write_masters(&masters);
        let encoded: Vec<_> = masters
            .iter()
            .map(|&master| oracle::encode(dtype, master))
            .collect();
        assert_stored(dtype, &weights, &extra, &encoded, "write_masters");

        let expected: Vec<_> = (masters.iter().zip(encoded))
            .map(|(&master, Stored { weight, .. })| match dtype {
                Dtype::Bf16 if weight.is_infinite() => weight,
                _ => master,
            })
            .collect();
        assert_same(
            &read(weights.floats(), extra.bytes()),
            &expected,
            "read_masters",
        );
    }
}

#[test]
fn the_split_layout_is_the_documented_one() {
    for (master, weight, remainder) in [
        (0x3f80_7fff, 0x3f80, i16::MAX),
        (0x3f80_8000, 0x3f81, i16::MIN),
        (0xbf80_8000, 0xbf81, i16::MIN),
        (0x3f80_ffff, 0x3f81, -1),
        (0x8000_0001, 0x8000, 1),
        (0x7f7f_ffff, 0x7f80, -1),
        (0x7f80_0001, 0x7fc0, 0),
        (0xffff_ffff, 0x7fc0, 0),
    ] {
        let (mut weights, mut remainders) = ([bf16::ONE], [5]);
        Weights::Bf16 {
            weights: &mut weights,
            remainders: &mut remainders,
        }
        .write_masters(&[f32::from_bits(master)]);
        assert_eq!(
            (weights[0].to_bits(), remainders[0]),
            (weight, remainder),
            "{master:#x}"
        );
    }
}

#[test]
fn a_weight_that_differs_from_its_shadow_is_its_own_master() {
    let step = Step::new(&Rule::Adam(ADAMW), 1, 1.0);
    let is_written = |at: usize| at.is_multiple_of(3);
    for kernels in backends() {
        let update = |weights: Weights<'_>| {
            let gradient = Floats::Bf16(&[bf16::ONE; 301]);
            kernels.update(&step, gradient, weights, &mut [0.0; 301], &mut [0.0; 301]);
        };
        let mut shadow = [bf16::ONE; 301];
        let mut weights: [_; 301] = from_fn(|at| if is_written(at) { bf16::PI } else { bf16::ONE });
        let mut remainders = [9000; 301];
        let mut expected: (_, [i16; 301]) =
            (weights, from_fn(|at| if is_written(at) { 0 } else { 9000 }));
        update(Weights::Bf16 {
            weights: &mut expected.0,
            remainders: &mut expected.1,
        });
        update(Weights::WatchedBf16 {
            weights: &mut weights,
            remainders: &mut remainders,
            shadow: &mut shadow,
        });
        assert_eq!((weights, remainders), expected);
        assert_eq!(shadow, weights);
    }
}
