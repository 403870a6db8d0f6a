//! Spares the drive most writes of the state.
//!
//! The state after a step follows from the state before it, the gradient and a few constants. So an
//! update logs only its gradient, and whoever next needs the page replays the log. The stored page
//! is rewritten, or *compacted*, once in `JOURNAL_STEPS` updates, and the pages take turns.
//!
//! A master is partly its weight, so a replay starts from a *base*: the weights as they were before
//! the first logged step. It must end at the present weights. If it does not, a user has written to
//! them, and the page is compacted. A page with an empty log is just as it is without a journal.
//!
//! A gradient in RAM is logged only after all pages are updated, since the next forward waits for
//! the reads alone. So is one on disk, if the drive has the time to read it again. It stays where it
//! is until then, and whoever would overwrite it logs it first.
//!
//! Callers hold the page of state, except those that only log a gradient.

use std::sync::Arc;

use parking_lot::Mutex;
use twox_hash::XxHash3_64;

use super::arithmetic::{Arithmetic, Steps};
use crate::base::{Error, Result};
use crate::plan::{JOURNAL_STEPS, JournalPlan};
use crate::store::{Page, Store};

struct Log {
    /// Of each logged gradient.
    steps: Vec<Steps>,
    /// Whether the last of them is still only in the page of gradients.
    is_pending: bool,
    /// The page's updates until its turn to be compacted.
    until_turn: usize,
    /// Of the stored base, which may go on serving after a compaction.
    base_hash: Option<u64>,
    /// Whether the state was read or written since the last update, as it then will be again.
    was_visited: bool,
    /// What has left the log and the disk at odds. A reader may be waiting for the page already,
    /// past the engine's own check for failures.
    failure: Option<Error>,
}

pub(super) struct Journal {
    plan: JournalPlan,
    arithmetic: Arc<Arithmetic>,
    bases: Arc<Store>,
    /// The engine's own gradients, and the logged ones.
    current: Arc<Store>,
    gradients: Arc<Store>,
    logs: Vec<Mutex<Log>>,
}

/// A page whose state has been brought up to date, in its slot only.
pub(super) struct Replayed<'a> {
    journal: &'a Journal,
    page: usize,
    /// The weights that the replay has ended at; anything, if there was nothing to replay.
    weights: Page<'a>,
    /// Whether the slot held changes that the disk lacks, which no replay would bring back.
    was_changed: bool,
}

/// A step that is about to be logged. None of it is on disk before [`finish`](Self::finish).
pub(super) struct Entry<'a> {
    journal: &'a Journal,
    page: usize,
    new_base: Option<Page<'a>>,
    /// None if it can wait.
    gradients: Option<Page<'a>>,
}

impl Journal {
    pub fn new(
        plan: &JournalPlan,
        [bases, gradients]: [Arc<Store>; 2],
        current: Arc<Store>,
        arithmetic: Arc<Arithmetic>,
    ) -> Self {
        let log = |page| Log {
            steps: Vec::new(),
            is_pending: false,
            until_turn: page % JOURNAL_STEPS,
            base_hash: None,
            was_visited: false,
            failure: None,
        };
        Self {
            bases,
            gradients,
            logs: (0..plan.bases.extents.len())
                .map(log)
                .map(Mutex::new)
                .collect(),
            plan: plan.clone(),
            current,
            arithmetic,
        }
    }

    /// Of the bases, and of the logged gradients.
    pub fn stores(&self) -> [&Arc<Store>; 2] {
        [&self.bases, &self.gradients]
    }

    /// Takes the logs of the pages that `earlier` covers too.
    pub fn go_on_from(&self, earlier: &Self) {
        for page in (0..self.logs.len()).filter(|&page| self.covers(page) && earlier.covers(page)) {
            std::mem::swap(
                &mut *self.logs[page].lock(),
                &mut *earlier.logs[page].lock(),
            );
        }
    }

    pub fn covers(&self, page: usize) -> bool {
        self.plan.covers(page)
    }

    pub fn has_steps(&self, page: usize) -> bool {
        !self.logs[page].lock().steps.is_empty()
    }

    /// Logs the page's last gradient, if that was put off. Afterwards it may be overwritten.
    pub fn log_pending(&self, page: usize) -> Result<()> {
        if !self.logs[page].lock().is_pending {
            return Ok(());
        }
        let copy = self.copy_pending(page, &self.current.lock(page)?)?;
        self.latch(page, copy.map_or(Ok(()), Page::write_back))
    }

    /// The caller's hold on `gradients` keeps others from copying them too.
    fn copy_pending(&self, page: usize, gradients: &[u8]) -> Result<Option<Page<'_>>> {
        let log = self.logs[page].lock();
        let Some(logged) = log.is_pending.then(|| log.steps.len() - 1) else {
            return Ok(None);
        };
        drop(log);
        let at = page * JOURNAL_STEPS + logged;
        let mut slot = self.latch(page, self.gradients.lock_for(at, false))?;
        let len_bytes = self.plan.logs.extents[at].len();
        slot[..len_bytes].copy_from_slice(&gradients[..len_bytes]);
        self.logs[page].lock().is_pending = false;
        Ok(Some(slot))
    }

    /// Applies the logged steps to `state`.
    pub fn replay<'a>(&'a self, page: usize, state: &mut Page<'_>) -> Result<Replayed<'a>> {
        self.log_pending(page)?;
        let log = self.logs[page].lock();
        if let Some(failure) = &log.failure {
            return Err(failure.clone());
        }
        let (logged, was_changed) = (log.steps.clone(), state.is_changed());
        drop(log);
        let mut weights = self.bases.lock_for(page, !logged.is_empty())?;
        weights.forget_on_drop(); // Unless it becomes the new base, it is the stored one no more.
        for (at, steps) in logged.iter().enumerate() {
            let gradients = self.latch(page, self.gradients.lock(page * JOURNAL_STEPS + at))?;
            (self.arithmetic).update(page, steps, &gradients, &mut weights, state);
        }
        Ok(Replayed {
            journal: self,
            page,
            weights,
            was_changed,
        })
    }

    /// Whether the last update was the page's turn, and left the compaction for later.
    pub fn is_overdue(&self, page: usize) -> bool {
        let log = self.logs[page].lock();
        !log.steps.is_empty() && log.until_turn == JOURNAL_STEPS - 1
    }

    /// Brings `state` up to date, for good.
    pub fn compact(&self, page: usize, state: &mut Page<'_>) -> Result<()> {
        let mut log = self.logs[page].lock();
        log.was_visited = true;
        if !log.steps.is_empty() {
            drop(log);
            self.replay(page, state)?.give_up();
            state.flush()?;
        }
        Ok(())
    }

    /// [`compact`](Self::compact), which also stores the base that the next update would have to.
    pub fn compact_ahead(&self, page: usize, mut state: Page<'_>) -> Result<()> {
        let mut weights = self.replay(page, &mut state)?.weights;
        let log = &self.logs[page];
        log.lock().steps.clear();
        state.flush()?;
        state.forget_on_drop(); // It must not push out the pages that were read ahead.
        log.lock().base_hash = Some(XxHash3_64::oneshot(&weights[..self.base_bytes(page)]));
        self.latch(page, weights.flush())
    }

    fn latch<T>(&self, page: usize, result: Result<T>) -> Result<T> {
        result.inspect_err(|failure| self.logs[page].lock().failure = Some(failure.clone()))
    }

    fn base_bytes(&self, page: usize) -> usize {
        self.plan.bases.extents[page].len()
    }
}

impl<'a> Replayed<'a> {
    /// Takes the step that is about to be made from these `weights` and `gradients`. None means
    /// that the caller must write the state back. If it `may_wait`, the page's turn and the
    /// logging of a gradient on disk are put off.
    pub fn log(
        mut self,
        steps: &Steps,
        gradients: &[u8],
        weights: &[u8],
        may_wait: bool,
    ) -> Result<Option<Entry<'a>>> {
        let (journal, page) = (self.journal, self.page);
        let weights = &weights[..journal.base_bytes(page)];
        let mut log = journal.logs[page].lock();
        let (logged, is_turn) = (log.steps.len(), log.until_turn == 0);
        log.until_turn = (log.until_turn + JOURNAL_STEPS - 1) % JOURNAL_STEPS;
        let is_written = self.was_changed || (logged > 0 && !self.weights.starts_with(weights));
        let was_visited = std::mem::take(&mut log.was_visited);
        if is_written || was_visited || logged == JOURNAL_STEPS || (is_turn && !may_wait) {
            log.steps.clear();
            return Ok(None);
        }
        log.steps.push(steps.clone());
        log.is_pending = true;
        let hash = (logged == 0).then(|| XxHash3_64::oneshot(weights));
        let needs_base = hash.is_some_and(|hash| log.base_hash.replace(hash) != Some(hash));
        drop(log);
        if needs_base {
            self.weights[..weights.len()].copy_from_slice(weights);
        }
        let copy = match may_wait || journal.current.is_resident(page) {
            true => None,
            false => journal.copy_pending(page, gradients)?,
        };
        Ok(Some(Entry {
            journal,
            page,
            new_base: needs_base.then_some(self.weights),
            gradients: copy,
        }))
    }

    /// The caller will write the state back.
    pub fn give_up(self) {
        self.journal.logs[self.page].lock().steps.clear();
    }
}

impl Entry<'_> {
    pub fn finish(self) -> Result<()> {
        let written =
            (self.new_base.into_iter().chain(self.gradients)).try_for_each(Page::write_back);
        self.journal.latch(self.page, written)
    }
}
