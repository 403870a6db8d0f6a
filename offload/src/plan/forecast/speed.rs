//! Predicts a step's traffic and its time, from a job's placement and its machine's rates.
//!
//! A step is a series of rounds, which in the usual order have one micro-batch each. A round's
//! forward or backward takes as long as the busiest part that it needs. The first forward also waits
//! for the update, and the first backward for the gradients before it to be logged.

use serde::Serialize;

use super::{Job, Placement};
use crate::plan::has_idle_time;
use crate::plan::traffic::{DriveBytes, UpdateTraffic};

/// Python's time for each weight in a micro-batch, with the launches of its kernels.
const SECONDS_A_WEIGHT: f64 = 5e-4;
/// Adding a gradient moves 6 bytes a parameter through RAM, where the update moves 26.
const LANDING_SHARE: f64 = 6.0 / 26.0;
/// If other parts add less than this to the time of the arithmetic, that is the limit.
const NEGLIGIBLE_WAIT: f64 = 0.1;

/// The parts of a machine, by their index in [`Busy`].
const PARTS: [&str; 5] = ["compute", "drive", "bus", "update", "python"];
const COMPUTE: usize = 0;
const DRIVE: usize = 1;
const BUS: usize = 2;
const UPDATE: usize = 3;

/// The seconds that each part is busy.
type Busy = [f64; PARTS.len()];

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Speed {
    pub seconds: f64,
    pub compute_seconds: f64,
    /// One of [`PARTS`].
    pub limit: &'static str,
}

/// Of one round. The bus's bytes are each GPU's, and the drive's those of all.
#[derive(Clone, Copy, Default)]
struct Phase {
    flops: f64,
    up_bytes: f64,
    /// Of those, the weights; and the part of the model that is on the device already.
    weight_bytes: f64,
    cached_share: f64,
    down_bytes: f64,
    drive: DriveBytes,
    cpu_seconds: f64,
    python_seconds: f64,
}

impl Placement {
    /// A step's traffic on the drive, and its time unless activations are left out of the plan.
    pub fn step(&self, job: Job<'_>) -> (DriveBytes, Option<Speed>) {
        let Some(step) = Step::of(job, self) else {
            let passes = job.micro_batches() as f64;
            return match self.device.cache_bytes {
                Some(_) => (self.pages.step(passes), None),
                None => (
                    self.pages.update(false).total() + self.pages.landings(passes, true),
                    None,
                ),
            };
        };
        // The first updates have no state to read, so compactions begin by waiting.
        let mut update = self.pages.update(true);
        let idle_seconds = step.speed(update).seconds - step.on_drive(step.traffic(update));
        if !has_idle_time(idle_seconds, step.update_seconds(update), true) {
            update = self.pages.update(false);
        }
        (step.traffic(update), Some(step.speed(update)))
    }
}

struct Step<'a> {
    job: Job<'a>,
    rounds: f64,
    forward: Phase,
    /// The first, and each later one, which goes on from the gradients so far.
    backwards: [Phase; 2],
}

impl<'a> Step<'a> {
    fn of(job: Job<'a>, placement: &Placement) -> Option<Self> {
        let ((pass, sequences), workload) = (job.pass()?, job.workload);
        let Placement {
            pages,
            device,
            peak,
            ..
        } = placement;
        let rounds = job.micro_batches().div_ceil(placement.round_size as u64) as f64;
        let (count, forwards) = (
            job.micro_batches() as f64 / rounds,
            workload.sequences_a_sample(),
        );

        let missed_share = (1.0 - peak.retained_bytes / device.managed_bytes.max(1.0)).max(0.0);
        let forward_bytes = missed_share * pass.forward_weight_bytes * forwards;
        // Backward begins with what the forward has left in the cache.
        let mut backward_bytes =
            missed_share * (pass.backward_weight_bytes - peak.floor_bytes / 2.0).max(0.0);
        // A layer that is cut at its children passes the cache twice in its backward.
        let whole_bytes = device
            .most_module_bytes
            .unwrap_or(0.0)
            .max(peak.floor_bytes);
        if job.batch?.checkpoints && workload.block_bytes > whole_bytes {
            backward_bytes *= 2.0 - peak.floor_bytes / workload.block_bytes;
        }
        // Weights that are on disk have first claim on what the GPU retains.
        let fetched_bytes = job.ranks() * (pages.weights.disk_bytes - peak.retained_bytes).max(0.0);
        let reference_bytes = job.ranks() * placement.disk_bytes_of("reference model");
        let saved_bytes = count * job.leaving_bytes(placement.round_size);
        let spilled_bytes = placement.disk_bytes_of("activations");

        let gradient_bytes = workload.size_bytes(true);
        let summed = workload
            .sizes_bytes(true)
            .filter(|&one| count > 1.0 && device.sums(one));
        let summed_bytes: f64 = summed.sum();
        let sent_bytes = summed_bytes + count * (gradient_bytes - summed_bytes);
        let landings = (sent_bytes / gradient_bytes.max(1.0)).max(1.0);
        let reduced_bytes = sent_bytes * (1.0 - 1.0 / job.ranks());

        let python_seconds = count * workload.weights.len() as f64 * SECONDS_A_WEIGHT;
        let forward_share =
            pass.forward_flops / (pass.forward_flops + pass.backward_flops).max(1.0);
        let forward = Phase {
            flops: count * pass.forward_flops * sequences * forwards,
            up_bytes: forward_bytes,
            weight_bytes: forward_bytes,
            cached_share: 1.0 - missed_share,
            down_bytes: saved_bytes,
            drive: DriveBytes::new(fetched_bytes + reference_bytes, spilled_bytes),
            cpu_seconds: 0.0,
            python_seconds: python_seconds * forward_share,
        };
        let backward = |is_first: bool| Phase {
            flops: count * pass.backward_flops * sequences,
            up_bytes: backward_bytes
                + saved_bytes
                + reduced_bytes
                + f64::from(!is_first) * summed_bytes,
            weight_bytes: backward_bytes,
            cached_share: (1.0 - backward_bytes / pass.backward_weight_bytes.max(1.0)).max(0.0),
            down_bytes: sent_bytes,
            drive: DriveBytes::new(fetched_bytes + spilled_bytes, 0.0)
                + pages.landings(landings, is_first),
            cpu_seconds: landings * LANDING_SHARE * arithmetic_seconds(job),
            python_seconds: python_seconds * (1.0 - forward_share),
        };
        Some(Self {
            job,
            rounds,
            forward,
            backwards: [true, false].map(backward),
        })
    }

    fn traffic(&self, update: UpdateTraffic) -> DriveBytes {
        let [first, later] = self.backwards.map(|one| one.drive);
        update.total() + self.forward.drive * self.rounds + first + later * (self.rounds - 1.0)
    }

    fn speed(&self, update: UpdateTraffic) -> Speed {
        let (forward, [first, later]) = (self.forward, self.backwards);
        let (workload, rates) = (self.job.workload, self.job.machine.rates);
        let gradient_bytes = workload.size_bytes(true);
        let first_forward = Phase {
            drive: forward.drive + update.at_once,
            up_bytes: forward.up_bytes.max(gradient_bytes),
            cpu_seconds: arithmetic_seconds(self.job),
            ..forward
        };
        let first_backward = Phase {
            drive: first.drive + update.logged,
            ..first
        };
        // Nothing computes while the last block's gradient leaves, and the first block is updated.
        let block_share = workload.block_bytes / workload.size_bytes(false).max(1.0);
        let edge_share = block_share.max(workload.largest_bytes(true) / gradient_bytes.max(1.0));
        let edge_share = edge_share.min(1.0) * f64::from(self.job.machine.has_card());
        let leaving = Phase {
            down_bytes: gradient_bytes,
            drive: DriveBytes::new(0.0, first.drive.written),
            ..Phase::default()
        };
        let arriving = Phase {
            flops: 0.0,
            python_seconds: 0.0,
            ..first_forward
        };
        let mut hidden = self.busy(first_forward);
        for part in [DRIVE, BUS, UPDATE] {
            hidden[part] *= 1.0 - edge_share;
        }
        let phases = [
            (self.busy(arriving), edge_share),
            (hidden, 1.0),
            (self.busy(first_backward), 1.0),
            (self.busy(forward), self.rounds - 1.0),
            (self.busy(later), self.rounds - 1.0),
            (self.busy(leaving), edge_share),
        ];
        let mut waits = Busy::default();
        for (busy, count) in phases {
            waits[busiest(&busy)] += count * (busy[busiest(&busy)] - busy[COMPUTE]);
        }
        let compute_seconds = self.rounds * (forward.flops + first.flops) / rates.flops;
        let mut seconds = compute_seconds + waits.iter().sum::<f64>();
        let drive_seconds = self.on_drive(self.traffic(update));
        waits[DRIVE] += (drive_seconds - seconds).max(0.0);
        seconds = seconds.max(drive_seconds);
        let waits_much = seconds > (1.0 + NEGLIGIBLE_WAIT) * compute_seconds;
        Speed {
            seconds,
            compute_seconds,
            limit: PARTS[if waits_much { busiest(&waits) } else { COMPUTE }],
        }
    }

    fn busy(&self, phase: Phase) -> Busy {
        let rates = self.job.machine.rates;
        let (compute, drive) = (phase.flops / rates.flops, self.on_drive(phase.drive));
        // While the cached blocks run, there is no slot to fetch the others into.
        let beside_bytes = (1.0 - phase.cached_share) * (phase.up_bytes - phase.weight_bytes);
        let fetching = (phase.weight_bytes + beside_bytes) / rates.bus;
        let bus = (phase.up_bytes.max(phase.down_bytes) / rates.bus)
            .max(fetching + phase.cached_share * compute);
        match self.job.machine.has_card() {
            true => [compute, drive, bus, phase.cpu_seconds, phase.python_seconds],
            // The same cores do everything.
            false => [compute, drive, 0.0, compute + phase.cpu_seconds, 0.0],
        }
    }

    fn update_seconds(&self, update: UpdateTraffic) -> f64 {
        self.on_drive(update.at_once)
            .max(arithmetic_seconds(self.job))
    }

    fn on_drive(&self, bytes: DriveBytes) -> f64 {
        let [for_state, for_weights] = self.job.setup.settings.drives().map(|all| all.len());
        let drives = if for_state > 0 {
            for_state
        } else {
            for_weights
        };
        self.job.machine.rates.drive_seconds(bytes) / drives.max(1) as f64
    }
}

/// The CPU's, for an update.
fn arithmetic_seconds(job: Job<'_>) -> f64 {
    job.workload.size_bytes(true) / job.workload.element_bytes() / job.machine.rates.update
}

/// Of equals, the first.
fn busiest(busy: &Busy) -> usize {
    (0..busy.len()).fold(
        0,
        |most, part| if busy[part] > busy[most] { part } else { most },
    )
}
