//! One thread of each kernel on a bf16 model too large for the cache, cut up as the engine cuts it.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use offramp_simd::{Adam, Floats, FloatsMut, Kernels, Landing, Rule, Step, Weights, bf16};

const PARAMETERS: usize = 64 << 20;
const LANDING_BLOCK: usize = 16384;

fn values() -> Vec<bf16> {
    (0..PARAMETERS)
        .map(|index| bf16::from_f32((index % 1009) as f32 / 1e4 - 0.05))
        .collect()
}

fn on_each_backend(criterion: &mut Criterion, name: &str, mut pass: impl FnMut(Kernels)) {
    let mut group = criterion.benchmark_group(name);
    group
        .throughput(Throughput::Elements(PARAMETERS as u64))
        .sample_size(10);
    for kernels in Kernels::available() {
        group.bench_function(kernels.name(), |bencher| bencher.iter(|| pass(kernels)));
    }
    group.finish();
}

fn adam(criterion: &mut Criterion) {
    let adamw = Adam {
        lr: 1e-4,
        beta1: 0.9,
        beta2: 0.999,
        eps: 1e-8,
        weight_decay: 0.01,
        decoupled_decay: true,
        bias_correction: true,
    };
    let step = Step::new(&Rule::Adam(adamw), 100, 0.5);
    let (gradients, mut weights, mut remainders) = (values(), values(), vec![0; PARAMETERS]);
    let (mut exp_avg, mut exp_avg_sq) = (vec![0.0; PARAMETERS], vec![0.0; PARAMETERS]);
    on_each_backend(criterion, "adam", |kernels| {
        let weights = Weights::Bf16 {
            weights: &mut weights,
            remainders: &mut remainders,
        };
        kernels.update(
            &step,
            Floats::Bf16(&gradients),
            weights,
            &mut exp_avg,
            &mut exp_avg_sq,
        );
    });
}

fn accumulate(criterion: &mut Criterion) {
    let (addends, mut totals) = (values(), values());
    for (name, scale, landing) in [
        ("copy", 1.0, Landing::Overwrite),
        ("scale", 0.5, Landing::Overwrite),
        ("add", 1.0, Landing::Add),
    ] {
        on_each_backend(criterion, name, |kernels| {
            for (total, addend) in totals
                .chunks_mut(LANDING_BLOCK)
                .zip(addends.chunks(LANDING_BLOCK))
            {
                black_box(kernels.accumulate(
                    FloatsMut::Bf16(total),
                    Floats::Bf16(addend),
                    scale,
                    landing,
                ));
            }
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    adam(&mut criterion);
    accumulate(&mut criterion);
    criterion.final_summary();
}
