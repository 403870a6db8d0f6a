//! Each update beside its limit: a plain loop that moves the same bytes and computes nothing.
//!
//! `cargo bench -p offramp-simd --bench bandwidth`. Every core runs, and contenders take turns, so
//! that a noisy machine slows them alike.

use std::thread;
use std::time::Instant;

use offramp_simd::{
    Adam, Dtype, Floats, FloatsMut, Kernels, Landing, MomentFormat, Moments, Rule, Step, Weights,
};

const ELEMENTS_A_THREAD: usize = 32 << 20;
const ROUNDS: u64 = 21;
const ADAMW: Rule = Rule::Adam(Adam {
    lr: 1e-4,
    beta1: 0.9,
    beta2: 0.999,
    eps: 1e-8,
    weight_decay: 0.01,
    decoupled_decay: true,
    bias_correction: true,
});

/// One thread's part of a model.
struct Shard {
    dtype: Dtype,
    format: MomentFormat,
    gradients: Vec<u64>,
    /// Weights, the masters' extra state, and both moments.
    written: [Vec<u64>; 4],
}

impl Shard {
    fn new(kernels: Kernels, dtype: Dtype, format: MomentFormat) -> Self {
        let zeros = |bytes: usize| vec![0; bytes / size_of::<u64>()];
        let values: Vec<_> = (0..ELEMENTS_A_THREAD)
            .map(|at| (at % 1009) as f32 / 1e4 - 0.05)
            .collect();
        let mut gradients = zeros(values.len() * dtype.size_bytes());
        let target = FloatsMut::from_bytes(dtype, bytemuck::cast_slice_mut(&mut gradients));
        kernels.accumulate(target, Floats::F32(&values), 1.0, Landing::Overwrite);
        let moment = || zeros(format.size_bytes(values.len()));
        let extra = zeros(values.len() * dtype.master_extra_bytes());
        let written = [gradients.clone(), extra, moment(), moment()];
        Self {
            dtype,
            format,
            gradients,
            written,
        }
    }

    fn update(&mut self, kernels: Kernels, step: &Step) {
        let [weights, extra, exp_avg, exp_avg_sq] = self
            .written
            .each_mut()
            .map(|words| bytemuck::cast_slice_mut(words));
        kernels.update_stored(
            step,
            Floats::from_bytes(self.dtype, bytemuck::cast_slice(&self.gradients)),
            Weights::from_bytes(self.dtype, weights, extra),
            Moments {
                format: self.format,
                exp_avg,
                exp_avg_sq,
                seed: 0,
                start: 0,
            },
        );
    }

    /// Reads the gradients and rewrites the rest as it is, `turn_elements` of each in turn.
    fn move_bytes(&mut self, turn_elements: usize) {
        let (turns, zero) = (ELEMENTS_A_THREAD / turn_elements, std::hint::black_box(0));
        let mut written = self.written.each_mut().map(|words| {
            let len = (words.len() / turns).max(1);
            words.chunks_mut(len)
        });
        let mut seen = 0;
        for gradients in self.gradients.chunks(self.gradients.len() / turns) {
            for line in gradients.as_chunks::<8>().0 {
                prefetch_past(line);
                seen ^= line.iter().fold(0, |seen, word| seen ^ word);
            }
            for words in written.iter_mut().filter_map(Iterator::next) {
                let (lines, rest) = words.as_chunks_mut::<8>();
                for line in lines {
                    prefetch_past(line);
                    line.iter_mut().for_each(|word| *word ^= zero);
                }
                rest.iter_mut().for_each(|word| *word ^= zero);
            }
        }
        std::hint::black_box(seen);
    }
}

/// As the kernels do; without it they would beat their limit.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch_past(line: &[u64; 8]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch does not fault on any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().wrapping_add(256).cast());
    }
}

/// In G parameters a second.
fn rate(shards: &mut [Shard], work: impl Fn(&mut Shard) + Sync) -> f64 {
    let start = Instant::now();
    thread::scope(|scope| {
        for shard in shards.iter_mut() {
            scope.spawn(|| work(shard));
        }
    });
    (shards.len() * ELEMENTS_A_THREAD) as f64 / 1e9 / start.elapsed().as_secs_f64()
}

/// The median, and the range of the middle half.
fn summary(values: impl Iterator<Item = f64>) -> String {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| values[quarter * values.len() / 4]);
    format!("{median:.2} ({low:.2} to {high:.2})")
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (kernels, threads) = (Kernels::detect()?, thread::available_parallelism()?.get());
    println!(
        "AdamW on {threads} threads of {}, in G parameters/s",
        kernels.name()
    );
    for (dtype, format) in [
        (Dtype::Bf16, MomentFormat::Fp32),
        (Dtype::F32, MomentFormat::Fp32),
        (Dtype::Bf16, MomentFormat::Bf16),
        (Dtype::Bf16, MomentFormat::Int8),
    ] {
        let mut shards: Vec<_> = (0..threads)
            .map(|_| Shard::new(kernels, dtype, format))
            .collect();
        let rounds: Vec<_> = (1..=ROUNDS)
            .map(|number| {
                let step = Step::new(&ADAMW, number, 0.5);
                let update = rate(&mut shards, |shard| shard.update(kernels, &step));
                // Which is faster depends on the processor: streams side by side, or one by one.
                let limits = [256, ELEMENTS_A_THREAD]
                    .map(|turn| rate(&mut shards, |shard| shard.move_bytes(turn)));
                (update, limits[0].max(limits[1]))
            })
            .collect();
        println!(
            "{dtype} weights, {format:?} moments: {}; limit {}; ratio {}",
            summary(rounds.iter().map(|round| round.0)),
            summary(rounds.iter().map(|round| round.1)),
            summary(rounds.iter().map(|round| round.0 / round.1)),
        );
    }
    Ok(())
}
