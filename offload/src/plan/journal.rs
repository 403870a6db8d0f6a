//! Which pages of state keep a journal, and the room that takes. `engine/journal.rs` says why.

use offramp_simd::MomentFormat;

use super::traffic::{DriveBytes, UpdateTraffic};
use super::{Layout, Plan};

/// A page of state is rewritten once in this many of its updates. At five, the longer reads would
/// cost more than the writes that they save.
pub(crate) const JOURNAL_STEPS: usize = 4;
/// How much longer a consumer drive takes to write a byte than to read one, once its cache is spent.
pub(super) const WRITE_COST: usize = 3;
/// Steps that are this quick lose nothing worth a further read.
const MIN_IDLE_SECONDS: f64 = 0.5;
/// The idle time that it takes, in updates: to begin, and to go on, when the work is already done.
const IDLE_SHARES: [f64; 2] = [0.5, 0.125];

/// Whether compactions wait until their update is over, on a drive that was idle so long in a step.
pub(crate) fn has_idle_time(idle_seconds: f64, update_seconds: f64, is_at_work: bool) -> bool {
    idle_seconds > MIN_IDLE_SECONDS.max(IDLE_SHARES[usize::from(is_at_work)] * update_seconds)
}

/// Every page is on disk, and those that keep no journal are empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct JournalPlan {
    /// For each page, the weights that its stored state goes with.
    pub bases: Layout,
    /// For each page, room for `JOURNAL_STEPS` gradients.
    pub logs: Layout,
}

/// The bytes of a page's state, weights and gradients.
#[derive(Clone, Copy, Default)]
struct PageBytes {
    state: usize,
    weights: usize,
    gradients: usize,
}

impl PageBytes {
    fn of(plan: &Plan, page: usize) -> Self {
        Self {
            state: plan.state.extents[page].len(),
            weights: plan.weights.extents[page].len(),
            gradients: plan.gradients.extents[page].len(),
        }
    }

    /// Over `JOURNAL_STEPS` updates. A compaction that waits for idle time replays the page again,
    /// and so its last gradient is logged too.
    fn journal_traffic(&self, has_idle_time: bool) -> UpdateTraffic {
        let [state, weights, gradients] =
            [self.state, self.weights, self.gradients].map(|bytes| bytes as f64);
        let (steps, stored) = (JOURNAL_STEPS as f64, state + weights);
        let read = steps * state + (steps - 1.0) * (weights + steps / 2.0 * gradients);
        match has_idle_time {
            true => UpdateTraffic {
                at_once: DriveBytes::new(read, 0.0),
                logged: DriveBytes::new(0.0, steps * gradients),
                later: DriveBytes::new(stored + steps * gradients, stored),
            },
            false => UpdateTraffic {
                at_once: DriveBytes::new(read, stored),
                logged: DriveBytes::new(0.0, (steps - 1.0) * gradients),
                later: DriveBytes::default(),
            },
        }
    }

    /// Not where weights and gradients are large beside the state, as in fp32 or under LoRA.
    fn gains(&self) -> bool {
        let DriveBytes { read, written } = self.journal_traffic(false).total();
        read + WRITE_COST as f64 * written < ((1 + WRITE_COST) * JOURNAL_STEPS * self.state) as f64
    }
}

impl JournalPlan {
    /// None if no page would gain. Compact moments gain too little to be worth the arithmetic.
    pub fn new(plan: &Plan) -> Option<Self> {
        Self::among(plan, |_| true)
    }

    /// [`new`](Self::new) for only the pages that `may_have` one.
    pub fn among(plan: &Plan, may_have: impl Fn(usize) -> bool) -> Option<Self> {
        if plan.moment_format != MomentFormat::Fp32 {
            return None;
        }
        let mut journal = Self::default();
        journal.bases.extents.reserve_exact(plan.pages.len());
        journal
            .logs
            .extents
            .reserve_exact(JOURNAL_STEPS * plan.pages.len());
        for page in 0..plan.pages.len() {
            let bytes = PageBytes::of(plan, page);
            let is_on_disk = page >= plan.state.resident_pages;
            let is_kept = usize::from(is_on_disk && bytes.gains() && may_have(page));
            journal.bases.open_page();
            journal.bases.append(is_kept * bytes.weights);
            for _ in 0..JOURNAL_STEPS {
                journal.logs.open_page();
                journal.logs.append(is_kept * bytes.gradients);
            }
        }
        journal.bases.swap_out(plan.state.ring_slots);
        journal.logs.swap_out(plan.state.ring_slots);
        (journal.bases.total_bytes() > 0).then_some(journal)
    }

    pub fn covers(&self, page: usize) -> bool {
        !self.bases.extents[page].is_empty()
    }

    pub fn disk_bytes(&self) -> u64 {
        self.bases.reserved_bytes() + self.logs.reserved_bytes()
    }

    pub(super) fn ram_bytes(&self) -> usize {
        self.bases.ram_bytes() + self.logs.ram_bytes()
    }
}

/// What an average update moves of the state and its journal: on a busy drive, and on one with idle
/// time.
pub(super) fn state_traffic(plan: &Plan) -> [UpdateTraffic; 2] {
    // Without a journal; with one and gradients on disk; with one and gradients in RAM.
    let mut sums = [PageBytes::default(); 3];
    for page in plan.state.resident_pages..plan.pages.len() {
        let is_covered = plan.journal.as_ref().is_some_and(|one| one.covers(page));
        let is_in_ram = is_covered && page < plan.gradients.resident_pages;
        let sum = &mut sums[usize::from(is_covered) + usize::from(is_in_ram)];
        let bytes = PageBytes::of(plan, page);
        sum.state += bytes.state;
        sum.weights += bytes.weights;
        sum.gradients += bytes.gradients;
    }
    let rewritten = DriveBytes::new(1.0, 1.0) * sums[0].state as f64;
    [false, true].map(|has_idle_time| {
        let [mut on_disk, in_ram] =
            [sums[1], sums[2]].map(|sum| sum.journal_traffic(has_idle_time));
        match has_idle_time {
            // They are read again for that.
            true => on_disk.logged.read = on_disk.logged.written,
            false => on_disk.at_once = on_disk.at_once + std::mem::take(&mut on_disk.logged),
        }
        let share = 1.0 / JOURNAL_STEPS as f64;
        UpdateTraffic {
            at_once: rewritten + (on_disk.at_once + in_ram.at_once) * share,
            logged: (on_disk.logged + in_ram.logged) * share,
            later: (on_disk.later + in_ram.later) * share,
        }
    })
}
