//! Runs the real pager and update against a drive, and holds every value to a computation of its own.
//!
//! Weights, gradients and state all live on the drive. A lap updates one parameter after another,
//! and each is checked a whole lap later, when the drive has long stopped caching it.

mod latency;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use offramp_gpu::{Event, Host};
use offramp_simd::{Adam, Dtype, Floats, Rule};
use serde::Serialize;

pub use self::latency::Latencies;
use self::latency::{Histogram, Timed};
use crate::base::{Bytes, Error, OnProgress, Result};
use crate::engine::Engine;
use crate::optim::{Field, Group};
use crate::plan::{MAX_RING_SLOTS, Parameter, Plan, Settings, SwapFolder};
use crate::store::disk::SwapFile;
use crate::store::{Files, Swap};

const MIN_BYTES: u64 = 1 << 20;
/// Weight, gradient, remainder and two moments.
const ELEMENT_BYTES: u64 = 14;
const PARAMETER_ELEMENTS: usize = 16 << 20;
/// Values repeat with this period. It is prime, so neighbouring pages never hold the same bytes.
const PERIOD: usize = 16_381;
const MAX_CHECKERS: usize = 4;
const MAX_INTERVALS: usize = 12;

/// What a run found.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The size of the swap files.
    pub size_bytes: u64,
    /// How long it ran.
    pub seconds: f64,
    /// The bytes read and written in a second of updating.
    pub bytes_per_second: f64,
    /// The same for each part of the run, after the second at which that part ends.
    pub timeline: Vec<(f64, f64)>,
    /// Reads of one page.
    pub reads: Latencies,
    /// Writes of one page.
    pub writes: Latencies,
    /// The bytes of weights and state that were found to be right.
    pub verified_bytes: u64,
    /// What ended the run early: a wrong value, a wrong checksum or an I/O error.
    pub failure: Option<String>,
}

/// Runs for `duration`, and at least until every page was written, read back and rewritten.
pub fn run(
    folder: &Path,
    size_bytes: u64,
    duration: Duration,
    progress: OnProgress<'_>,
) -> Result<Report> {
    Test::start(folder, size_bytes)?.run(duration, progress)
}

struct Test {
    folder: PathBuf,
    engine: Engine,
    timings: Arc<[Histogram; 2]>,
    /// For each parameter, the master and both moments at each place in the period.
    expected: Vec<[Vec<f32>; 3]>,
}

impl Test {
    fn start(folder: &Path, size_bytes: u64) -> Result<Self> {
        if size_bytes < MIN_BYTES {
            return Err(Error::Invalid(format!(
                "--size must be at least {}",
                Bytes(MIN_BYTES)
            )));
        }
        let path = folder.to_owned();
        let folder = SwapFolder {
            path: path.clone(),
            key: "--path".to_owned(),
        };
        // Before the plan, which for an absurd size would take long and be large itself.
        drop(SwapFile::create(&folder, size_bytes, 1)?);
        let elements = (size_bytes / ELEMENT_BYTES) as usize;
        let count = elements.div_ceil(PARAMETER_ELEMENTS);
        let settings = Settings {
            swap_folder: Some(folder),
            // This only sizes the pages, so that even a small test has many.
            host_memory_bytes: Some(8 * size_bytes),
            ..Settings::default()
        };
        let parameter = Parameter::new("stress", elements / count, Dtype::Bf16);
        let mut plan = Plan::new(vec![parameter; count], &settings, 0)?;
        plan.swap_everything((plan.pages.len() / 4).clamp(1, MAX_RING_SLOTS));
        plan.journal = None; // It is the drive that is tested, by writes that are all read back.
        let timings = Arc::new([Histogram::new(), Histogram::new()]);
        let timed = |files: Files| {
            let time = |inner| Box::new(Timed(inner, timings.clone())) as _;
            let files = files.into_iter().filter_map(Arc::into_inner);
            files.map(|file| Arc::new(file.wrapped(time))).collect()
        };
        let swap = Swap::create(&plan, &settings)?;
        let swap = Swap {
            state: timed(swap.state),
            gradients: timed(swap.gradients),
            weights: timed(swap.weights),
            ..Swap::default()
        };
        Ok(Self {
            folder: path,
            engine: Engine::over(plan, &settings, Arc::new(Host), swap)?,
            timings,
            expected: vec![std::array::from_fn(|_| vec![0.0; PERIOD]); count],
        })
    }

    fn run(mut self, duration: Duration, progress: OnProgress<'_>) -> Result<Report> {
        let (start, count) = (Instant::now(), self.expected.len());
        let (mut report, mut updates) = (Report::default(), Vec::new());
        let mut laps = || {
            let (mut round, mut last_round) = (0, usize::MAX);
            while round < last_round {
                let (parameter, before) = (round % count, self.moved_bytes());
                if round >= count {
                    report.verified_bytes += self.verify(parameter)?;
                }
                if last_round == usize::MAX && round >= 2 * count && start.elapsed() >= duration {
                    last_round = round + count; // One lap more, which only checks.
                }
                if last_round == usize::MAX {
                    let (bytes, seconds) = self.update(parameter, round as u64)?;
                    updates.push((start.elapsed().as_secs_f64(), bytes, seconds));
                }
                progress(self.moved_bytes() - before)?;
                round += 1;
            }
            Ok(())
        };
        report.failure = match laps() {
            Err(failure @ Error::Disk { .. }) => Some(failure.to_string()),
            other => other.map(|()| None)?,
        };
        let rate = |part: &[(f64, u64, f64)]| {
            let (bytes, seconds) = part
                .iter()
                .fold((0, 0.0), |sum, u| (sum.0 + u.1, sum.1 + u.2));
            bytes as f64 / f64::max(seconds, 1e-9)
        };
        let parts = updates.chunks(updates.len().div_ceil(MAX_INTERVALS).max(1));
        Ok(Report {
            size_bytes: self.engine.plan().disk_bytes(),
            seconds: start.elapsed().as_secs_f64(),
            bytes_per_second: rate(&updates),
            timeline: parts
                .map(|part| (part[part.len() - 1].0, rate(part)))
                .collect(),
            reads: self.timings[0].summary(),
            writes: self.timings[1].summary(),
            ..report
        })
    }

    /// Returns the bytes that the update itself moved, and its seconds.
    fn update(&mut self, parameter: usize, round: u64) -> Result<(u64, f64)> {
        let group = Group::from(Rule::Adam(Adam {
            lr: 0.25,
            beta1: 0.75,
            beta2: 0.875,
            eps: 0.5,
            weight_decay: 0.5,
            decoupled_decay: true,
            bias_correction: false,
        }));
        // Whole numbers below 256, which bf16 holds exactly.
        let gradient_at = |at: usize| {
            let mixed = (at as u64 + 1).wrapping_mul(round.wrapping_mul(0x9e37_79b9) + 0x85eb_ca6b);
            ((mixed >> 13) % 511) as f32 - 255.0
        };
        let period: Vec<f32> = (0..PERIOD).map(gradient_at).collect();
        let [masters, averages, squares] = &mut self.expected[parameter];
        for (at, &gradient) in period.iter().enumerate() {
            averages[at] = 0.25f32.mul_add(gradient - averages[at], averages[at]);
            squares[at] = (gradient * 0.125).mul_add(gradient, squares[at] * 0.875);
            let direction = averages[at] / (squares[at].sqrt() + 0.5);
            masters[at] = (-0.25f32).mul_add(direction, masters[at] * 0.875);
        }

        let elements = self.engine.plan().parameters()[parameter].elements;
        let period: Vec<_> = period
            .into_iter()
            .map(offramp_simd::bf16::from_f32)
            .collect();
        let gradient = period.repeat(elements.div_ceil(PERIOD));
        self.engine
            .add_gradient(parameter, Floats::Bf16(&gradient[..elements]))?;
        let (start, before) = (Instant::now(), self.moved_bytes());
        self.engine
            .step(&vec![group; self.expected.len()], Event::done())?;
        self.engine.synchronize()?;
        Ok((self.moved_bytes() - before, start.elapsed().as_secs_f64()))
    }

    /// Returns the bytes that were right.
    fn verify(&self, parameter: usize) -> Result<u64> {
        let elements = self.engine.plan().parameters()[parameter].elements;
        // Each checker needs a slot of its own, or the others would take its page away.
        let checkers = (self.engine.plan().state.ring_slots / 2).clamp(1, MAX_CHECKERS);
        let share = elements.div_ceil(checkers).next_multiple_of(PERIOD);
        let check_from = |first: usize| {
            let mut found = vec![0.0; PERIOD];
            for start in (first..elements.min(first + share)).step_by(PERIOD) {
                let found = &mut found[..PERIOD.min(elements - start)];
                let fields = [Field::Master, Field::ExpAvg, Field::ExpAvgSq];
                for (field, expected) in fields.into_iter().zip(&self.expected[parameter]) {
                    self.engine.read(parameter, field, start, found)?;
                    if *found != expected[..found.len()] {
                        return Err(self.mismatch(parameter, field, start));
                    }
                }
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let start = |first| scope.spawn(move || check_from(first));
            let threads: Vec<_> = (0..elements).step_by(share).map(start).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("reads do not panic"))
        })?;
        Ok(elements as u64 * (ELEMENT_BYTES - 2))
    }

    fn mismatch(&self, parameter: usize, field: Field, start: usize) -> Error {
        let plan = self.engine.plan();
        let page = plan
            .pieces(parameter, start, 1)
            .next()
            .map_or(0, |piece| piece.segment.page);
        Error::Disk {
            path: self.folder.clone(),
            offset_bytes: plan.state.swapped_page_bytes().take(page).sum::<usize>() as u64,
            cause: format!(
                "mismatch: {field:?} is wrong under a right checksum, so suspect the RAM or the processor"
            ),
        }
    }

    fn moved_bytes(&self) -> u64 {
        self.timings
            .iter()
            .map(|timing| timing.bytes.load(Relaxed))
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_value_under_a_right_checksum_is_found() {
        for field in [Field::Master, Field::ExpAvg, Field::ExpAvgSq] {
            let folder = tempfile::tempdir().unwrap();
            let test = Test::start(folder.path(), 4 << 20).unwrap();
            test.engine.write(0, field, 200_000, &[1e4]).unwrap();
            let report = test.run(Duration::ZERO, &mut |_| Ok(())).unwrap();
            assert!(report.failure.unwrap().contains("mismatch"));
            assert_eq!(report.verified_bytes, 0);
        }
    }
}
