//! The update.

use offramp_simd::{Adagrad, Adam, Dtype, Floats, Lion, Rule, Step, Weights, bf16};
use proptest::prelude::*;

use crate::buffer::{Buffer, assert_same};
use crate::masters::assert_stored;
use crate::oracle::{self, State, Stored};
use crate::{backends, inputs};

pub const ADAMW: Adam = Adam {
    lr: 1e-3,
    beta1: 0.9,
    beta2: 0.999,
    eps: 1e-8,
    weight_decay: 0.0,
    decoupled_decay: true,
    bias_correction: true,
};

#[derive(Clone, Copy, Debug)]
struct Parameter {
    gradient: f32,
    stored: Stored,
    exp_avg: f32,
    exp_avg_sq: f32,
}

#[derive(Debug)]
struct Update {
    rule: Rule,
    step: u64,
    scale: f64,
    gradient_dtype: Dtype,
    weight_dtype: Dtype,
    offsets: [usize; 5],
}

impl Update {
    fn expected(&self, before: &Parameter) -> Parameter {
        let state = State {
            master: oracle::decode(self.weight_dtype, before.stored),
            exp_avg: before.exp_avg,
            exp_avg_sq: before.exp_avg_sq,
        };
        let after = oracle::update(&self.rule, self.step, self.scale, before.gradient, state);
        let stored = match oracle::lr(&self.rule) {
            0.0 => before.stored,
            _ => oracle::encode(self.weight_dtype, after.master),
        };
        Parameter {
            stored,
            exp_avg: after.exp_avg,
            exp_avg_sq: after.exp_avg_sq,
            ..*before
        }
    }

    fn assert_matches_oracle(&self, before: &[Parameter]) {
        let after: Vec<_> = before
            .iter()
            .map(|parameter| self.expected(parameter))
            .collect();
        let stored: Vec<_> = after.iter().map(|parameter| parameter.stored).collect();
        let [first, second] = oracle::moment_lengths(&self.rule, before.len());
        let averages: Vec<_> = after[..first].iter().map(|p| p.exp_avg).collect();
        let squares: Vec<_> = after[..second].iter().map(|p| p.exp_avg_sq).collect();

        let (dtype, offsets) = (self.weight_dtype, self.offsets);
        let buffer = |dtype, field: fn(&Parameter) -> f32, offset| {
            Buffer::new(dtype, before.iter().map(field), offset)
        };
        let gradients = buffer(self.gradient_dtype, |p| p.gradient, offsets[0]);
        for kernels in backends() {
            let mut weights = buffer(dtype, |p| p.stored.weight, offsets[1]);
            let mut extra = Buffer::extra(dtype, before.iter().map(|p| p.stored.extra), offsets[2]);
            let mut exp_avg = Buffer::new(
                Dtype::F32,
                before[..first].iter().map(|p| p.exp_avg),
                offsets[3],
            );
            let mut exp_avg_sq = Buffer::new(
                Dtype::F32,
                before[..second].iter().map(|p| p.exp_avg_sq),
                offsets[4],
            );
            kernels.update(
                &Step::new(&self.rule, self.step, self.scale),
                gradients.floats(),
                Weights::from_bytes(dtype, weights.bytes_mut(), extra.bytes_mut()),
                exp_avg.f32s_mut(),
                exp_avg_sq.f32s_mut(),
            );
            let name = kernels.name();
            assert_same(&exp_avg.values(), &averages, &format!("{name}: exp_avg"));
            assert_same(
                &exp_avg_sq.values(),
                &squares,
                &format!("{name}: exp_avg_sq"),
            );
            assert_stored(dtype, &weights, &extra, &stored, name);
        }
    }
}

/// The textbook update in f64, with the size of the terms that each result is made of.
fn exact_update(adam: &Adam, step: u64, gradient: f64, state: State) -> [(f64, f64); 3] {
    let [mut master, average, square] =
        [state.master, state.exp_avg, state.exp_avg_sq].map(f64::from);
    let mut penalty = adam.weight_decay * master;
    if adam.decoupled_decay {
        master -= adam.lr * penalty;
        penalty = 0.0;
    }
    let gradient_size = gradient.abs() + penalty.abs();
    let average_size = average.abs() + gradient_size;
    let gradient = gradient + penalty;
    let average = adam.beta1 * average + (1.0 - adam.beta1) * gradient;
    let square = adam.beta2 * square + (1.0 - adam.beta2) * gradient * gradient;
    let square_size = square + (1.0 - adam.beta2) * gradient_size * gradient.abs();

    let [unbias1, unbias2] = [adam.beta1, adam.beta2].map(|beta| match adam.bias_correction {
        true => 1.0 / (1.0 - beta.powf(step as f64)),
        false => 1.0,
    });
    let rate = adam.lr * unbias1 / ((square * unbias2).sqrt() + adam.eps);
    let master_size = master.abs() + rate * average_size * square_size / square;
    [
        (master - rate * average, master_size),
        (average, average_size),
        (square, square_size),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 640, ..inputs::config() })]

    #[test]
    fn every_backend_matches_the_oracle(
        (rule, step, scale) in (inputs::rule(), inputs::step(), inputs::scale()),
        (gradient_dtype, weight_dtype) in (inputs::dtype(), inputs::dtype()),
        offsets in inputs::offsets(),
        rows in inputs::run_of((proptest::array::uniform5(inputs::float()), 0..8)),
    ) {
        let parameters: Vec<_> = rows
            .into_iter()
            .map(|([gradient, master, written, exp_avg, square], choice)| {
                let mut stored = oracle::encode(weight_dtype, master);
                match choice {
                    0 => stored.extra = 0,
                    1 | 2 => stored.weight = oracle::round(weight_dtype, written),
                    _ => {}
                }
                let gradient = oracle::round(gradient_dtype, gradient);
                Parameter { gradient, stored, exp_avg, exp_avg_sq: square.abs() }
            })
            .collect();
        Update { rule, step, scale, gradient_dtype, weight_dtype, offsets }
            .assert_matches_oracle(&parameters);
    }
}

proptest! {
    #![proptest_config(inputs::config())]

    #[test]
    fn the_oracle_is_the_textbook_update_to_fp32_rounding(
        (adam, step, scale) in (inputs::adam(), inputs::step(), inputs::scale()),
        rows in inputs::run_of(proptest::array::uniform4(-2.0f32..2.0)),
    ) {
        for [gradient, master, exp_avg, root] in rows {
            let before = State { master, exp_avg, exp_avg_sq: root * root };
            let after = oracle::adam(&adam, step, scale, gradient, before);
            let exact = exact_update(&adam, step, f64::from(gradient) * scale, before);
            let actual = [after.master, after.exp_avg, after.exp_avg_sq];
            for (actual, (exact, size)) in actual.into_iter().zip(exact) {
                let error = (f64::from(actual) - exact).abs();
                let allowed = 4.0 * f64::from(f32::EPSILON) * size;
                prop_assert!(error <= allowed, "{actual} is not {exact}");
            }
        }
    }
}

#[test]
fn a_long_run_matches_the_oracle() {
    let parameters: Vec<_> = (0..20_011)
        .map(|index| Parameter {
            gradient: (index % 201 - 100) as f32 / 64.0,
            stored: oracle::encode(Dtype::Bf16, index as f32 / 7001.0 - 1.0),
            exp_avg: (index % 13) as f32 / 11.0,
            exp_avg_sq: (index % 17) as f32 / 19.0,
        })
        .collect();
    let update = Update {
        rule: Rule::Adam(ADAMW),
        step: 7,
        scale: 0.3,
        gradient_dtype: Dtype::Bf16,
        weight_dtype: Dtype::Bf16,
        offsets: [1, 2, 3, 4, 5],
    };
    update.assert_matches_oracle(&parameters);
}

#[test]
fn a_learning_rate_of_zero_advances_only_the_moments() {
    let frozen = Adam {
        lr: 0.0,
        eps: 0.0,
        weight_decay: 0.1,
        ..ADAMW
    };
    let before = [-0.0, 0.0, 1e-42, f32::MAX, -1.5].repeat(9);
    let gradients = [-1.0, 0.0, 1e-30].repeat(15);
    for kernels in backends() {
        let (mut weights, mut exp_avg) = (before.clone(), [0.0; 45]);
        kernels.update(
            &Step::new(&Rule::Adam(frozen), 1, 1.0),
            Floats::F32(&gradients),
            Weights::F32(&mut weights),
            &mut exp_avg,
            &mut [0.0; 45],
        );
        assert_same(&weights, &before, kernels.name());
        assert_eq!(exp_avg[0], -0.1);
    }
}

#[test]
fn a_zero_gradient_on_fresh_moments_only_decays() {
    let decaying = Adam {
        lr: 0.5,
        weight_decay: 0.5,
        ..ADAMW
    };
    for kernels in backends() {
        let mut weights = [4.0; 45];
        kernels.update(
            &Step::new(&Rule::Adam(decaying), 1, 1.0),
            Floats::F32(&[0.0; 45]),
            Weights::F32(&mut weights),
            &mut [0.0; 45],
            &mut [0.0; 45],
        );
        assert_eq!(weights, [3.0; 45]);
    }
}

#[test]
fn steps_too_small_for_bf16_add_up_in_the_remainder() {
    let slow = Adam {
        lr: 1.0 / 4096.0,
        ..ADAMW
    };
    for kernels in backends() {
        let (mut weights, mut remainders) = ([bf16::ONE; 45], [0; 45]);
        let (mut exp_avg, mut exp_avg_sq) = ([0.0; 45], [0.0; 45]);
        for step in 1..=256 {
            kernels.update(
                &Step::new(&Rule::Adam(slow), step, 1.0),
                Floats::Bf16(&[bf16::ONE; 45]),
                Weights::Bf16 {
                    weights: &mut weights,
                    remainders: &mut remainders,
                },
                &mut exp_avg,
                &mut exp_avg_sq,
            );
        }
        assert_eq!(weights.map(bf16::to_f32), [1.0 - 256.0 / 4096.0; 45]);
    }
}

fn update_once(
    rule: Rule,
    step: u64,
    gradients: [f32; 3],
    moment: [f32; 3],
    expected: [[f32; 3]; 2],
) {
    for kernels in backends() {
        let (mut weights, mut moment) = (vec![4.0; 45], moment.repeat(15));
        let (exp_avg, exp_avg_sq) = moment.split_at_mut(oracle::moment_lengths(&rule, 45)[0]);
        kernels.update(
            &Step::new(&rule, step, 1.0),
            Floats::F32(&gradients.repeat(15)),
            Weights::F32(&mut weights),
            exp_avg,
            exp_avg_sq,
        );
        assert_same(&weights, &expected[0].repeat(15), kernels.name());
        assert_same(&moment, &expected[1].repeat(15), kernels.name());
    }
}

#[test]
fn lion_follows_the_sign_of_its_blend_and_rests_at_zero() {
    let lion = Rule::Lion(Lion {
        lr: 0.5,
        beta1: 0.5,
        beta2: 0.75,
        weight_decay: 0.5,
    });
    // The first blend is negative although both the old and the new average are positive.
    let expected = [[3.5, 3.0, 2.5], [1.0, 0.0, 2.0]];
    update_once(lion, 1, [-8.0, 0.0, 8.0], [4.0, 0.0, 0.0], expected);
    update_once(lion, 1, [f32::NAN; 3], [0.0; 3], [[f32::NAN; 3]; 2]);
}

#[test]
fn adagrad_divides_by_the_root_of_its_sum() {
    let adagrad = Rule::Adagrad(Adagrad {
        lr: 2.0,
        lr_decay: 0.5,
        eps: 3.0,
        weight_decay: 0.25,
    });
    let expected = [[3.625, 4.0, 4.5], [25.0, 0.0, 9.0]];
    update_once(adagrad, 3, [2.0, -1.0, -4.0], [16.0, 0.0, 0.0], expected);
}
