//! Which pages of state keep a journal, and the room that takes. `engine/journal.rs` says why.

use offramp_simd::MomentFormat;

use super::{Layout, Plan};

/// A page of state is rewritten once in this many of its updates. At five, the longer reads would
/// cost more than the writes that they save.
pub(crate) const JOURNAL_STEPS: usize = 4;
/// How much longer a consumer drive takes to write a byte than to read one, once its cache is spent.
pub(super) const WRITE_COST: usize = 3;

/// Every page is on disk, and those that keep no journal are empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct JournalPlan {
    /// For each page, the weights that its stored state goes with.
    pub bases: Layout,
    /// For each page, room for `JOURNAL_STEPS` gradients.
    pub logs: Layout,
}

/// The bytes of a page's state, weights and gradients.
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

    /// Read and written over `JOURNAL_STEPS` updates, with no idle time.
    fn journal_traffic(&self) -> (usize, usize) {
        let logged = JOURNAL_STEPS - 1;
        let replayed = logged * self.weights + logged * JOURNAL_STEPS / 2 * self.gradients;
        let written = self.state + self.weights + logged * self.gradients;
        (JOURNAL_STEPS * self.state + replayed, written)
    }

    /// Not where weights and gradients are large beside the state, as in fp32 or under LoRA.
    fn gains(&self) -> bool {
        let (read, written) = self.journal_traffic();
        read + WRITE_COST * written < (1 + WRITE_COST) * JOURNAL_STEPS * self.state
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

/// The bytes of state and journal that a step reads and writes on average, with no idle time.
pub(super) fn state_traffic(plan: &Plan) -> (u64, u64) {
    let (mut read, mut written) = (0, 0);
    for page in plan.state.resident_pages..plan.pages.len() {
        let bytes = PageBytes::of(plan, page);
        let moved = match &plan.journal {
            Some(journal) if journal.covers(page) => bytes.journal_traffic(),
            _ => (JOURNAL_STEPS * bytes.state, JOURNAL_STEPS * bytes.state),
        };
        (read, written) = (read + moved.0, written + moved.1);
    }
    (
        (read / JOURNAL_STEPS) as u64,
        (written / JOURNAL_STEPS) as u64,
    )
}
