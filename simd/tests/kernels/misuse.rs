//! Slices that do not fit together.

use offramp_simd::{
    Dtype, Floats, FloatsMut, Kernels, Landing, Rule, Step, Weights, bf16, read_masters,
};

use crate::inputs::DTYPES;
use crate::update::ADAMW;

fn update_with_lengths([weights, remainders, exp_avg, exp_avg_sq]: [usize; 4]) {
    Kernels::available()[0].update(
        &Step::new(&Rule::Adam(ADAMW), 1, 1.0),
        Floats::F32(&[0.0; 32]),
        Weights::Bf16 {
            weights: &mut vec![bf16::ZERO; weights],
            remainders: &mut vec![0; remainders],
        },
        &mut vec![0.0; exp_avg],
        &mut vec![0.0; exp_avg_sq],
    );
}

#[test]
#[should_panic(expected = "wrong length of weights")]
fn adam_refuses_more_weights_than_gradients() {
    update_with_lengths([33, 32, 32, 32]);
}

#[test]
#[should_panic(expected = "wrong length of extra state")]
fn adam_refuses_too_few_remainders() {
    update_with_lengths([32, 31, 32, 32]);
}

#[test]
#[should_panic(expected = "wrong length of exp_avg\n")]
fn adam_refuses_too_many_first_moments() {
    update_with_lengths([32, 32, 33, 32]);
}

#[test]
#[should_panic(expected = "wrong length of exp_avg_sq")]
fn adam_refuses_too_few_second_moments() {
    update_with_lengths([32, 32, 32, 31]);
}

#[test]
#[should_panic(expected = "steps count from 1")]
fn there_is_no_step_zero() {
    Step::new(&Rule::Adam(ADAMW), 0, 1.0);
}

#[test]
#[should_panic(expected = "wrong length of addend")]
fn accumulate_refuses_a_short_addend() {
    let (total, addend) = (FloatsMut::F32(&mut [0.0; 64]), Floats::F32(&[0.0; 32]));
    Kernels::available()[0].accumulate(total, addend, 1.0, Landing::Add);
}

#[test]
#[should_panic(expected = "wrong length of extra state")]
fn reading_masters_refuses_missing_remainders() {
    read_masters(Floats::Bf16(&[bf16::ONE]), &[], &mut [0.0]);
}

#[test]
#[should_panic(expected = "wrong length of extra state")]
fn fp32_weights_refuse_extra_state() {
    Weights::from_bytes(Dtype::F32, bytemuck::bytes_of_mut(&mut 0f32), &mut [0; 4]);
}

#[test]
fn empty_bytes_need_no_alignment() {
    for dtype in DTYPES {
        assert!(Floats::from_bytes(dtype, &[]).is_empty());
        Weights::from_bytes(dtype, &mut [], &mut []).write_masters(&[]);
    }
}
