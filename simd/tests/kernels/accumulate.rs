//! Accumulation, casts and sums of squares.

use offramp_simd::{Dtype, Landing};
use proptest::prelude::*;

use crate::buffer::{Buffer, assert_same};
use crate::inputs::{self, DTYPES, LOW_HALVES};
use crate::{backends, oracle};

#[track_caller]
fn assert_same_sum(actual: f64, expected: f64, name: &str) {
    let same = actual.to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan());
    assert!(
        same,
        "{name}: the sum of squares is {actual:e}, not {expected:e}"
    );
}

fn assert_lands_like_the_oracle(
    dtype: Dtype,
    before: &[f32],
    offset: usize,
    addend: &Buffer,
    scale: f32,
    landing: Landing,
) {
    let expected: Vec<_> = (before.iter().zip(addend.values()))
        .map(|(&total, addend)| oracle::accumulate(dtype, total, addend, scale, landing))
        .collect();
    let expected_sum = oracle::sum_of_squares(&expected);
    assert_eq!(
        expected_sum.is_finite(),
        expected.iter().all(|total| total.is_finite())
    );
    for kernels in backends() {
        let mut total = Buffer::new(dtype, before.iter().copied(), offset);
        let sum = kernels.accumulate(total.floats_mut(), addend.floats(), scale, landing);
        assert_same(&total.values(), &expected, kernels.name());
        assert_same_sum(sum, expected_sum, kernels.name());
        assert_same_sum(
            kernels.sum_of_squares(total.floats()),
            expected_sum,
            kernels.name(),
        );
    }
}

fn assert_casts_like_the_oracle(source: &Buffer, dtype: Dtype) {
    let garbage = vec![f32::NAN; source.floats().len()];
    assert_lands_like_the_oracle(dtype, &garbage, 0, source, 1.0, Landing::Overwrite);
}

proptest! {
    #![proptest_config(inputs::config())]

    #[test]
    fn every_backend_matches_the_oracle(
        (total_dtype, addend_dtype) in (inputs::dtype(), inputs::dtype()),
        scale in prop_oneof![
            3 => inputs::scale().prop_map(|scale| scale as f32),
            1 => inputs::float(),
        ],
        landing in prop_oneof![Just(Landing::Overwrite), Just(Landing::Add)],
        [total_offset, addend_offset] in inputs::offsets(),
        rows in inputs::run_of((inputs::float(), inputs::float())),
    ) {
        let before: Vec<_> = rows.iter().map(|row| oracle::round(total_dtype, row.0)).collect();
        let addend = Buffer::new(addend_dtype, rows.iter().map(|row| row.1), addend_offset);
        assert_lands_like_the_oracle(total_dtype, &before, total_offset, &addend, scale, landing);
    }

    /// One huge or non-finite value, which most runs above have, would hide the order.
    #[test]
    fn ordinary_values_are_summed_in_the_fixed_order(
        dtype in inputs::dtype(),
        [total_offset, addend_offset] in inputs::offsets(),
        values in inputs::run_of(-4.0f32..4.0),
    ) {
        let spread = values.iter().map(|value| value.powi(7));
        let addend = Buffer::new(Dtype::F32, spread, addend_offset);
        let before = vec![0.0; values.len()];
        assert_lands_like_the_oracle(dtype, &before, total_offset, &addend, 0.3, Landing::Add);

        let in_sequence: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
        prop_assert!((oracle::sum_of_squares(&values) - in_sequence).abs() <= 1e-13 * in_sequence);
    }
}

#[test]
fn every_16_bit_value_casts_to_every_dtype() {
    for source_dtype in [Dtype::Bf16, Dtype::F16] {
        let source = Buffer::from_bits(source_dtype, 0..=0xffff, 1);
        for dtype in DTYPES {
            assert_casts_like_the_oracle(&source, dtype);
        }
    }
}

#[test]
fn fp32_values_around_the_ties_round_to_even() {
    // Every sign, exponent and bf16 parity, with the rest of the fraction all zeros or all ones.
    let highs = (0..=0xffff).filter(|high| matches!(high & 0x7e, 0 | 0x7e));
    let bits = highs.flat_map(|high| LOW_HALVES.map(|low| high << 16 | low));
    let source = Buffer::from_bits(Dtype::F32, bits, 1);
    for dtype in DTYPES {
        assert_casts_like_the_oracle(&source, dtype);
    }
}

#[test]
fn one_non_finite_value_anywhere_shows_in_the_sum() {
    for kernels in backends() {
        let mut values = [3e38; 71];
        let sum = |values: [f32; 71]| {
            kernels.sum_of_squares(Buffer::new(Dtype::Bf16, values, 0).floats())
        };
        assert!(sum(values).is_finite());
        for at in 0..values.len() {
            for bad in [f32::NEG_INFINITY, f32::NAN] {
                values[at] = bad;
                assert!(
                    !sum(values).is_finite(),
                    "{}: {bad} at {at}",
                    kernels.name()
                );
            }
            values[at] = 3e38;
        }
    }
}

#[test]
fn a_total_that_overflows_its_dtype_shows_in_the_sum() {
    let addend = Buffer::new(Dtype::F16, [40_000.0; 32], 0);
    for kernels in backends() {
        let mut total = Buffer::new(Dtype::F16, [40_000.0; 32], 0);
        let sum = kernels.accumulate(total.floats_mut(), addend.floats(), 1.0, Landing::Add);
        assert_eq!(sum, f64::INFINITY);
    }
}

#[test]
fn a_copy_is_exact_at_every_alignment() {
    for dtype in DTYPES {
        for offset in 0..32 {
            let values = (0..90 + offset).map(|index| (index as f32 - 40.3).powi(-3));
            let (source, garbage) = (Buffer::new(dtype, values, 3), vec![f32::NAN; 90 + offset]);
            assert_lands_like_the_oracle(dtype, &garbage, offset, &source, 1.0, Landing::Overwrite);
        }
    }
}
