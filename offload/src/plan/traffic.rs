//! What a plan's pages take, and what a step moves of them over the drive.

use std::ops::{Add, Mul};

use serde::{Deserialize, Serialize};

use super::Plan;
use super::journal::state_traffic;

/// What each part of a machine does in a second.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Rates {
    /// Operations of a GPU, in matrix products.
    pub flops: f64,
    /// Bytes each way between a GPU and RAM.
    pub bus: f64,
    /// Bytes that a drive reads.
    pub drive_read: f64,
    /// Bytes that it writes.
    pub drive_write: f64,
    /// Parameters that the CPU updates.
    pub update: f64,
}

impl Rates {
    /// An RTX 3060 on PCIe 3, a PCIe 4 drive whose cache is spent, and six cores with DDR4.
    pub const ASSUMED: Self = Self {
        flops: 22e12,
        bus: 12e9,
        drive_read: 6.5e9,
        drive_write: 1.8e9,
        update: 1.3e9,
    };

    pub(super) fn drive_seconds(&self, bytes: DriveBytes) -> f64 {
        bytes.read / self.drive_read + bytes.written / self.drive_write
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct DriveBytes {
    pub read: f64,
    pub written: f64,
}

impl DriveBytes {
    pub fn new(read: f64, written: f64) -> Self {
        Self { read, written }
    }
}

impl Add for DriveBytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::new(self.read + other.read, self.written + other.written)
    }
}

impl Mul<f64> for DriveBytes {
    type Output = Self;

    fn mul(self, count: f64) -> Self {
        Self::new(self.read * count, self.written * count)
    }
}

/// An average update's, by when it comes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct UpdateTraffic {
    /// The next forward waits for this.
    pub at_once: DriveBytes,
    /// The gradients that a journal logs afterwards, for which the next backward waits.
    pub logged: DriveBytes,
    /// The compactions that wait for the drive to be idle.
    pub later: DriveBytes,
}

impl UpdateTraffic {
    pub fn total(&self) -> DriveBytes {
        self.at_once + self.logged + self.later
    }
}

impl Plan {
    pub(crate) fn step_writes_bytes(&self, passes: u32) -> f64 {
        Footprint::of(self, 1).step(f64::from(passes)).written
    }
}

/// One kind of data.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kind {
    pub size_bytes: f64,
    /// With its rings.
    pub ram_bytes: f64,
    pub disk_bytes: f64,
}

/// The figures of a plan, for one or several ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Footprint {
    pub host_bytes: f64,
    pub weights: Kind,
    pub gradients: Kind,
    pub state: Kind,
    pub journal_bytes: f64,
    /// Of the weights on disk, those that the model's own files hold.
    pub in_files_bytes: f64,
    /// On a busy drive, and on one with idle time.
    updates: [UpdateTraffic; 2],
}

impl Footprint {
    /// Of that many `ranks`, which each have `plan`.
    pub fn of(plan: &Plan, ranks: usize) -> Self {
        let all = |size_bytes: u64| size_bytes as f64 * ranks as f64;
        let [weights, gradients, state] =
            [&plan.weights, &plan.gradients, &plan.state].map(|layout| Kind {
                size_bytes: all(layout.total_bytes() as u64),
                ram_bytes: all(layout.ram_bytes() as u64),
                disk_bytes: all(layout.disk_bytes()),
            });
        let on_disk = (plan.weights.resident_pages..).zip(plan.weights.swapped_page_bytes());
        let trained = on_disk.filter(|&(page, _)| !plan.gradients.extents[page].is_empty());
        let rewritten_bytes = all(trained.map(|(_, size_bytes)| size_bytes as u64).sum());
        let beside = DriveBytes::new(rewritten_bytes + gradients.disk_bytes, rewritten_bytes);
        Self {
            host_bytes: all(plan.host_bytes()),
            weights,
            gradients,
            state,
            journal_bytes: all(plan.journal_bytes()),
            in_files_bytes: all(plan.weights.unreserved_bytes()),
            updates: state_traffic(plan).map(|own| UpdateTraffic {
                at_once: own.at_once * ranks as f64 + beside,
                logged: own.logged * ranks as f64,
                later: own.later * ranks as f64,
            }),
        }
    }

    pub fn update(&self, has_idle_time: bool) -> UpdateTraffic {
        self.updates[usize::from(has_idle_time)]
    }

    /// Gradients land `count` times. All but a step's first add to what is there.
    pub fn landings(&self, count: f64, has_first: bool) -> DriveBytes {
        DriveBytes::new(count - f64::from(has_first), count) * self.gradients.disk_bytes
    }

    /// Of a step that passes through the model so often, on a busy drive and with no weight cached.
    pub fn step(&self, passes: f64) -> DriveBytes {
        let fetches = DriveBytes::new(2.0 * passes * self.weights.disk_bytes, 0.0);
        self.update(false).total() + fetches + self.landings(passes, true)
    }
}
