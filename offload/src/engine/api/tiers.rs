//! Moves the engine's pages between RAM and disk, in place.
//!
//! New stores and workers are put together over the same memory and files. Until they stand, the
//! engine is as it was. Only the pages whose tier changes are then read or written.

use std::iter::zip;

use serde::Serialize;

use super::Engine;
use super::start::Lasting;
use crate::base::{Error, Result};
use crate::plan::{Demand, JournalPlan, Plan, Settings, Window};
use crate::store::{JournalFiles, Move, Swap};

/// What a new plan has changed.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Moved {
    /// What has left RAM, of the weights, the gradients and the state. Below zero, it came back.
    pub left_bytes: [i64; 3],
    /// The part of those weights that their files hold, and that was not written.
    pub dropped_bytes: u64,
    /// Why nothing has moved.
    pub refusal: Option<String>,
}

impl Engine {
    /// The most RAM that [`replan`](Self::replan) could leave to activations.
    pub(crate) fn activation_room(&self, demand: Demand) -> u64 {
        self.plan.activation_room(&self.settings, demand)
    }

    /// For each micro-batch of `window`'s next round, the RAM that a round wants which ends with it.
    pub(crate) fn next_round(&self, window: &Window, demand: Demand) -> Vec<u64> {
        window.next_round(&self.plan, &self.settings, demand)
    }

    /// What an average step writes of the pages, if it passes through the model so often.
    pub(crate) fn step_writes_bytes(&self, passes: u32) -> f64 {
        self.plan.step_writes_bytes(passes)
    }

    /// Whether `demand` calls for a [`replan`](Self::replan).
    pub(crate) fn must_replan(&self, demand: Demand) -> bool {
        let replanner = &mut *self.replanner.lock();
        let (next, plan) = replanner.answer(&self.plan, &self.settings, demand);
        if plan.is_none() {
            *replanner = next;
        }
        plan.is_some()
    }

    /// Gives each page the tier that `demand` calls for. After a refusal, only another demand is
    /// tried. Weights that leave RAM lose their address.
    pub(crate) fn replan(&mut self, demand: Demand) -> Result<Moved> {
        let (next, plan) = (self.replanner.get_mut()).answer(&self.plan, &self.settings, demand);
        let moved = plan.map_or_else(
            || Ok(Moved::default()),
            |plan| self.move_to(plan, Swap::create),
        );
        *self.replanner.get_mut() = next;
        moved.or_else(|cause| match cause {
            Error::SwapFolder { .. } | Error::Invalid(_) => Ok(Moved {
                refusal: Some(cause.to_string()),
                ..Moved::default()
            }),
            _ => Err(cause),
        })
    }

    /// `reserve` makes the files for the pages of `plan` that have no place on disk yet.
    pub(in crate::engine) fn move_to(
        &mut self,
        mut plan: Plan,
        reserve: impl FnOnce(&Plan, &Settings) -> Result<Swap>,
    ) -> Result<Moved> {
        self.synchronize()?;
        let leaving = plan.weights.resident_pages..self.plan.weights.resident_pages;
        let in_files = self.found_in_files(leaving.clone())?;
        (plan.weights.unreserved_pages)
            .retain(|page| !leaving.contains(page) || in_files.binary_search(page).is_ok());
        self.swap.bequeath(&self.plan, &mut plan);
        let mut added = reserve(&plan, &self.settings)?;
        if let (None, Some(journal)) = (&added.journal, self.state.journal()) {
            // The drive has no room for a larger one.
            let is_wanted = plan.journal.is_some();
            plan.journal = JournalPlan::among(&plan, |page| is_wanted && journal.covers(page));
            self.swap.bequeath(&self.plan, &mut plan);
            added.journal = Some(JournalFiles::default());
        }

        let mut moved = Moved::default();
        for (left_bytes, (was, is)) in zip(
            &mut moved.left_bytes,
            zip(self.plan.layouts(), plan.layouts()),
        ) {
            *left_bytes = was.resident_bytes() as i64 - is.resident_bytes() as i64;
        }
        let dropped = in_files
            .iter()
            .map(|&page| plan.weights.extents[page].len() as u64);
        moved.dropped_bytes = dropped.sum();

        let lasting = Lasting {
            bus: self.bus.clone(),
            pool: self.updater.pool().clone(),
            tracker: self.tracker.clone(),
            meters: self.meters.clone(),
        };
        let swap = added.behind(&self.swap, &plan);
        let new = Self::assemble(plan, &self.settings, swap, lasting, Some(self))?;
        let old = std::mem::replace(self, new);
        self.go_on_from(old, &in_files).map(|()| moved)
    }

    /// Those of the resident `pages` of weights that a model's files still hold.
    fn found_in_files(&self, pages: impl Iterator<Item = usize>) -> Result<Vec<usize>> {
        let Some(origins) = &self.swap.origins else {
            return Ok(Vec::new());
        };
        let ledger = self.ledger.lock();
        let may_be_there = |p: usize| origins.of(p).is_some() && !ledger.has_master[p];
        let pages = pages.filter(|&page| {
            (self.plan.segments_in(page).iter()).all(|one| may_be_there(one.parameter))
        });
        (self.weights.store()).found_in(origins, &self.plan, pages.collect())
    }

    /// A failure leaves some pages nowhere, and latches.
    fn go_on_from(&mut self, old: Self, in_files: &[usize]) -> Result<()> {
        drop(old.updater); // It may still be reading ahead, or compacting.
        *self.ledger.get_mut() = old.ledger.into_inner();
        self.gradients.go_on_from(&old.gradients);
        let moved = self.tracker.guard(|| {
            for page in 0..self.plan.pages.len() {
                if old
                    .state
                    .journal_of(page)
                    .is_some_and(|journal| journal.has_steps(page))
                    && self.state.journal_of(page).is_none()
                {
                    old.state.lock_current(page)?;
                }
            }
            let journals = old.state.journal().zip(self.state.journal());
            journals.inspect(|(was, is)| is.go_on_from(was));
            let others = [
                (old.gradients.store(), self.gradients.store()),
                (old.state.store(), self.state.store()),
            ];
            let logs = journals
                .into_iter()
                .flat_map(|(was, is)| zip(was.stores(), is.stores()));
            let others = others.into_iter().chain(logs).map(|(from, to)| Move {
                from,
                to,
                in_files: None,
            });
            let weights = Move {
                from: old.weights.store(),
                to: self.weights.store(),
                in_files: Some(in_files),
            };
            Move::all(others.chain([weights]).collect())
        });
        self.closed_traffic = (old.closed_traffic).and(old.swap.traffic_lost_to(&self.swap));
        moved
    }
}
