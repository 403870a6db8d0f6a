//! Moments in each format.

use offramp_simd::Moment::{First, Second};
use offramp_simd::MomentFormat::{Bf16, Fp32, Int8};
use offramp_simd::{Dtype, Floats, Kernels, Moment, MomentFormat, Moments, Rule, Step, Weights};
use proptest::prelude::*;
use proptest::sample::select;

use crate::buffer::{Buffer, assert_same};
use crate::masters::assert_stored;
use crate::oracle::{self, State};
use crate::update::ADAMW;
use crate::{backends, inputs};

const HALF: u32 = 1 << 31;

/// One stored moment, between guards.
struct Packed {
    kernels: Kernels,
    format: MomentFormat,
    moment: Moment,
    len: usize,
    buffer: Buffer,
}

impl Packed {
    fn new(kernels: Kernels, format: MomentFormat, moment: Moment, values: &[f32]) -> Self {
        let len = values.len();
        let buffer = Buffer::from_bits(Dtype::Bf16, vec![0; format.size_bytes(len) / 2], 2);
        let mut packed = Self {
            kernels,
            format,
            moment,
            len,
            buffer,
        };
        packed.write(0, values);
        packed
    }

    fn write(&mut self, start: usize, values: &[f32]) {
        self.kernels.write_moment(
            self.format,
            self.moment,
            self.buffer.bytes_mut(),
            start,
            values,
        );
    }

    fn read(&self, start: usize, len: usize) -> Vec<f32> {
        let mut out = vec![-1.0; len];
        self.kernels.read_moment(
            self.format,
            self.moment,
            self.buffer.bytes(),
            start,
            &mut out,
        );
        out
    }

    fn values(&self) -> Vec<f32> {
        self.read(0, self.len)
    }

    /// Checks that the bytes depend on nothing but the values, also when they come in two pieces.
    fn assert_restorable(&self, cut: usize) {
        let mut copy = Self::new(self.kernels, self.format, self.moment, &vec![0.0; self.len]);
        let cut = cut.min(self.len);
        copy.write(cut, &self.read(cut, self.len - cut));
        copy.write(0, &self.read(0, cut));
        assert_eq!(copy.buffer.bytes(), self.buffer.bytes());
    }
}

fn format() -> impl Strategy<Value = MomentFormat> {
    select(&[Fp32, Bf16, Bf16, Int8, Int8, Int8][..])
}

/// Up to two tiles and a tail. Half of the runs are finite, or most blocks would hold little else
/// than an infinity.
fn rows() -> impl Strategy<Value = Vec<[f32; 4]>> {
    let rows = proptest::collection::vec(proptest::array::uniform4(inputs::float()), 0..600);
    (rows, any::<bool>()).prop_map(|(rows, wild)| {
        let tame = |value: f32| {
            if wild || value.abs() < 1e4 {
                value
            } else {
                0.0
            }
        };
        rows.into_iter().map(|row| row.map(tame)).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..inputs::config() })]

    #[test]
    fn every_backend_updates_as_the_oracle_does(
        (rule, step, scale) in (inputs::rule(), inputs::step(), inputs::scale()),
        (format, dtype) in (format(), inputs::dtype()),
        (seed, start, cut) in (any::<u64>(), (0..1usize << 30).prop_map(|n| n * 32), 0..600usize),
        rows in rows(),
    ) {
        let column = |at: usize| rows.iter().map(|row| row[at]).collect::<Vec<_>>();
        let (gradients, averages) = (column(0), column(2));
        let squares: Vec<_> = column(3).into_iter().map(f32::abs).collect();
        let before: Vec<_> = rows.iter().map(|row| oracle::encode(dtype, row[1])).collect();
        let old_averages = oracle::store_moment(format, First, &averages, |_| HALF);
        let old_squares = oracle::store_moment(format, Second, &squares, |_| HALF);
        let after: Vec<_> = (0..rows.len()).map(|at| {
            let master = oracle::decode(dtype, before[at]);
            let state = State { master, exp_avg: old_averages[at], exp_avg_sq: old_squares[at] };
            oracle::update(&rule, step, scale, gradients[at], state)
        }).collect();
        let [first, second] = oracle::moment_lengths(&rule, rows.len());
        let expected = |moment, values: Vec<f32>| {
            let dither = |at| oracle::dither(seed, step, moment, start + at);
            oracle::store_moment(format, moment, &values, dither)
        };
        let new_averages = expected(First, after[..first].iter().map(|s| s.exp_avg).collect());
        let new_squares = expected(Second, after[..second].iter().map(|s| s.exp_avg_sq).collect());
        let stored: Vec<_> = match oracle::lr(&rule) {
            0.0 => before.clone(),
            _ => after.iter().map(|state| oracle::encode(dtype, state.master)).collect(),
        };

        for kernels in backends() {
            let mut weights = Buffer::new(dtype, before.iter().map(|stored| stored.weight), 1);
            let mut extra = Buffer::extra(dtype, before.iter().map(|stored| stored.extra), 3);
            let mut exp_avg = Packed::new(kernels, format, First, &averages[..first]);
            let mut exp_avg_sq = Packed::new(kernels, format, Second, &squares[..second]);
            kernels.update_stored(
                &Step::new(&rule, step, scale),
                Floats::F32(&gradients),
                Weights::from_bytes(dtype, weights.bytes_mut(), extra.bytes_mut()),
                Moments {
                    format,
                    exp_avg: exp_avg.buffer.bytes_mut(),
                    exp_avg_sq: exp_avg_sq.buffer.bytes_mut(),
                    seed,
                    start,
                },
            );
            assert_stored(dtype, &weights, &extra, &stored, kernels.name());
            assert_same(&exp_avg.values(), &new_averages, kernels.name());
            assert_same(&exp_avg_sq.values(), &new_squares, kernels.name());
            exp_avg.assert_restorable(cut);
            exp_avg_sq.assert_restorable(cut);
        }
    }

    #[test]
    fn int8_errs_by_a_sixteenth_at_most_and_loses_no_denominator(rows in rows()) {
        let magnitudes = rows.iter().map(|row| row[0].abs());
        let values: Vec<_> = magnitudes.filter(|&value| value < 1e38).collect();
        for kernels in backends() {
            let stored = Packed::new(kernels, Int8, Second, &values).values();
            for (values, stored) in values.chunks(32).zip(stored.chunks(32)) {
                let largest = values.iter().copied().fold(0.0, f32::max);
                let least = (largest / 2f32.powi(31)).max(f32::MIN_POSITIVE);
                for (&value, &stored) in values.iter().zip(stored) {
                    prop_assert_eq!(stored > 0.0, value > 0.0);
                    prop_assert!(value < least || (stored - value).abs() <= value / 16.0);
                }
            }
        }
    }
}

/// Each step takes 0.1% off, which rounding to nearest would put back.
#[test]
fn changes_far_below_a_step_of_the_format_add_up() {
    const LEN: usize = 2048;
    let kernels = backends()[0];
    for (format, tolerance) in [(Bf16, 0.005), (Int8, 0.02)] {
        let mut exp_avg = Packed::new(kernels, format, First, &[0.0; LEN]);
        let mut exp_avg_sq = Packed::new(kernels, format, Second, &[1.0; LEN]);
        for step in 1..=500 {
            let moments = Moments {
                format,
                exp_avg: exp_avg.buffer.bytes_mut(),
                exp_avg_sq: exp_avg_sq.buffer.bytes_mut(),
                seed: 7,
                start: 0,
            };
            let step = Step::new(&Rule::Adam(ADAMW), step, 1.0);
            kernels.update_stored(
                &step,
                Floats::F32(&[0.0; LEN]),
                Weights::F32(&mut [0.0; LEN]),
                moments,
            );
        }
        let mean = exp_avg_sq.values().iter().sum::<f32>() / LEN as f32;
        assert!(
            (mean / 0.999f32.powi(500) - 1.0).abs() < tolerance,
            "{format:?}: {mean}"
        );
    }
}
