//! What the kernels must compute, one value at a time and with none of their bit tricks.
//!
//! A 16-bit float is passed as the `f32` that equals it.

use std::hint::black_box;
use std::sync::LazyLock;

use offramp_simd::{Adagrad, Adam, Dtype, Landing, Lion, Moment, MomentFormat, Rule, f16};

/// Bochs 2.7 rounds fp16 ties away from zero, which no processor does. The oracle follows suit only
/// inside that emulator, and only if the `half` crate's use of the instruction shows the fault.
static FP16_TIES_GO_AWAY: LazyLock<bool> = LazyLock::new(|| {
    let tie = black_box(1.0 + 1.0 / 2048.0);
    std::env::var_os("INSIDE_BOCHS").is_some() && f16::from_f32(tie) != f16::ONE
});

/// Rounds to the nearest value of `dtype`, with ties to even.
pub fn round(dtype: Dtype, value: f32) -> f32 {
    let (fraction_bits, least_exponent, overflow_exponent) = match dtype {
        Dtype::F32 => return value,
        Dtype::Bf16 => (7, -126, 128),
        Dtype::F16 => (10, -14, 16),
    };
    if !value.is_finite() {
        return value;
    }
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).max(least_exponent);
    let spacing = 2f64.powi(exponent - fraction_bits);
    let steps = f64::from(value) / spacing;
    let rounded = match dtype {
        Dtype::F16 if *FP16_TIES_GO_AWAY => steps.round() * spacing,
        _ => steps.round_ties_even() * spacing,
    };
    if rounded.abs() >= 2f64.powi(overflow_exponent) {
        return f32::INFINITY.copysign(value);
    }
    rounded as f32
}

/// A weight, and the bits of its extra state: a remainder, a master, or 0 for fp32.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    pub weight: f32,
    pub extra: u32,
}

pub fn encode(dtype: Dtype, master: f32) -> Stored {
    let (high, low) = (master.to_bits() / 0x1_0000, master.to_bits() % 0x1_0000);
    let (weight, extra) = match dtype {
        Dtype::F32 => (master, 0),
        Dtype::Bf16 if master.is_nan() => (f32::NAN, 0),
        Dtype::Bf16 if low < 0x8000 => (f32::from_bits(high << 16), low),
        Dtype::Bf16 => (f32::from_bits((high + 1) << 16), low),
        Dtype::F16 => (round(dtype, master), master.to_bits()),
    };
    Stored { weight, extra }
}

pub fn decode(dtype: Dtype, Stored { weight, extra }: Stored) -> f32 {
    let (remainder, master) = (i32::from(extra as i16), f32::from_bits(extra));
    match dtype {
        Dtype::Bf16 if !weight.is_finite() || (weight == 0.0 && remainder < 0) => weight,
        Dtype::Bf16 => f32::from_bits(weight.to_bits().strict_add_signed(remainder)),
        Dtype::F16 if round(dtype, master).to_bits() == weight.to_bits() => master,
        Dtype::F16 | Dtype::F32 => weight,
    }
}

#[derive(Clone, Copy, Debug)]
pub struct State {
    pub master: f32,
    pub exp_avg: f32,
    pub exp_avg_sq: f32,
}

pub fn lr(rule: &Rule) -> f64 {
    let (Rule::Adam(Adam { lr, .. })
    | Rule::Lion(Lion { lr, .. })
    | Rule::Adagrad(Adagrad { lr, .. })) = *rule;
    lr
}

/// The lengths of `exp_avg` and `exp_avg_sq` for `len` weights.
pub fn moment_lengths(rule: &Rule, len: usize) -> [usize; 2] {
    match rule {
        Rule::Adam(_) => [len, len],
        Rule::Lion(_) => [len, 0],
        Rule::Adagrad(_) => [0, len],
    }
}

pub fn update(rule: &Rule, step: u64, gradient_scale: f64, gradient: f32, state: State) -> State {
    match rule {
        Rule::Adam(rule) => adam(rule, step, gradient_scale, gradient, state),
        Rule::Lion(rule) => lion(rule, gradient * gradient_scale as f32, state),
        Rule::Adagrad(rule) => adagrad(rule, step, gradient * gradient_scale as f32, state),
    }
}

fn lion(lion: &Lion, gradient: f32, mut state: State) -> State {
    let blend = |beta: f64| gradient.mul_add((1.0 - beta) as f32, state.exp_avg * beta as f32);
    let sign = match blend(lion.beta1) {
        zero @ 0.0 => zero,
        other => other.signum(),
    };
    state.exp_avg = blend(lion.beta2);
    state.master *= (1.0 - lion.lr * lion.weight_decay) as f32;
    state.master -= lion.lr as f32 * sign;
    state
}

fn adagrad(adagrad: &Adagrad, step: u64, mut gradient: f32, mut state: State) -> State {
    if adagrad.weight_decay != 0.0 {
        gradient = state.master.mul_add(adagrad.weight_decay as f32, gradient);
    }
    state.exp_avg_sq = gradient.mul_add(gradient, state.exp_avg_sq);
    let rate = adagrad.lr / (1.0 + (step - 1) as f64 * adagrad.lr_decay);
    let direction = gradient / (state.exp_avg_sq.sqrt() + adagrad.eps as f32);
    state.master = direction.mul_add(-rate as f32, state.master);
    state
}

pub fn adam(adam: &Adam, step: u64, gradient_scale: f64, gradient: f32, state: State) -> State {
    let State {
        mut master,
        mut exp_avg,
        mut exp_avg_sq,
    } = state;
    let mut gradient = gradient * gradient_scale as f32;
    if adam.weight_decay != 0.0 && adam.decoupled_decay {
        master *= (1.0 - adam.lr * adam.weight_decay) as f32;
    } else if adam.weight_decay != 0.0 {
        gradient = master.mul_add(adam.weight_decay as f32, gradient);
    }

    exp_avg = if 1.0 - adam.beta1 < 0.5 {
        (gradient - exp_avg).mul_add((1.0 - adam.beta1) as f32, exp_avg)
    } else {
        (gradient - exp_avg).mul_add(-adam.beta1 as f32, gradient)
    };
    exp_avg_sq *= adam.beta2 as f32;
    exp_avg_sq = gradient.mul_add((1.0 - adam.beta2) as f32 * gradient, exp_avg_sq);

    let (mut step_size, mut root_factor) = (adam.lr, 1.0);
    if adam.bias_correction {
        step_size /= 1.0 - adam.beta1.powf(step as f64);
        root_factor /= (1.0 - adam.beta2.powf(step as f64)).sqrt();
    }
    if adam.lr != 0.0 {
        let denominator = exp_avg_sq
            .sqrt()
            .mul_add(root_factor as f32, adam.eps as f32);
        master = (exp_avg / denominator).mul_add(-step_size as f32, master);
    }
    State {
        master,
        exp_avg,
        exp_avg_sq,
    }
}

pub fn accumulate(dtype: Dtype, total: f32, addend: f32, scale: f32, landing: Landing) -> f32 {
    match landing {
        Landing::Overwrite => round(dtype, addend * scale),
        Landing::Add => round(dtype, addend.mul_add(scale, total)),
    }
}

/// Every 32nd square in order, under a tree whose root adds the even places to the odd.
pub fn sum_of_squares(values: &[f32]) -> f64 {
    fn strided(values: &[f32], first: usize, stride: usize) -> f64 {
        if stride < 32 {
            return strided(values, first, 2 * stride)
                + strided(values, first + stride, 2 * stride);
        }
        let column = values.iter().skip(first).step_by(stride);
        column.fold(0.0, |sum, &value| sum + f64::from(value) * f64::from(value))
    }
    strided(values, 0, 1)
}

/// The fraction of a step, in units of 2^-32, by which an update raises a magnitude before the cut.
pub fn dither(seed: u64, step: u64, moment: Moment, element: usize) -> u32 {
    let split_mix = |state: u64, index: u64| {
        let mut z = state.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    let key = split_mix(split_mix(split_mix(seed, 0) ^ step, 0) ^ moment as u64, 0);
    let of_block = split_mix(key, element as u64 / 32) >> 32;
    (of_block + element as u64 % 32 * 0x9e37_79b9) as u32
}

/// What a moment reads back as, given each element's `dither`.
pub fn store_moment(
    format: MomentFormat,
    moment: Moment,
    values: &[f32],
    dither: impl Fn(usize) -> u32,
) -> Vec<f32> {
    let (spacing, codes) = match (format, moment) {
        (MomentFormat::Fp32, _) => return values.to_vec(),
        (MomentFormat::Bf16, _) => (1 << 16, None),
        (MomentFormat::Int8, Moment::First) => (1 << 20, Some(127)),
        (MomentFormat::Int8, Moment::Second) => (1 << 20, Some(255)),
    };
    let level = |at: usize| {
        let magnitude = if values[at].is_nan() {
            f32::NAN
        } else {
            values[at].abs()
        };
        let exact = f64::from(magnitude.to_bits()) / f64::from(spacing);
        (exact.fract() + f64::from(dither(at)) / 2f64.powi(32)) as u32 + exact as u32
    };
    let stored = |at: usize| {
        let on_grid = |level: u32| f32::from_bits(level * spacing);
        let Some(codes) = codes else {
            return on_grid(level(at)).copysign(values[at]);
        };
        let block = at / 32 * 32..values.len().min(at / 32 * 32 + 32);
        let least = block.map(level).max().unwrap().saturating_sub(codes) + 1;
        match moment {
            Moment::First if level(at) < least => 0f32.copysign(values[at]),
            Moment::First => on_grid(level(at)).copysign(values[at]),
            Moment::Second if values[at] == 0.0 => 0.0,
            Moment::Second => on_grid(level(at).max(least)),
        }
    };
    (0..values.len()).map(stored).collect()
}
