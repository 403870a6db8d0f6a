//! Plans the tiers anew, once a job has shown what its activations need.
//!
//! Activations get RAM first: no byte of a page crosses the drive more often than theirs would.

use serde::{Deserialize, Serialize};

use super::journal::WRITE_COST;
use super::tiers::{GRADIENTS, STATE, WEIGHTS};
use super::{Plan, Settings};
use crate::base::Error;

/// Activations get such a part more than they ask for, so that a slightly longer batch moves nothing:
/// the first that does not begin to push weights or gradients out of RAM.
const MARGIN_SHARES: [u64; 3] = [8, 16, 32];
/// They give RAM back once they ask for less than this part of what they have.
const SLACK_SHARE: u64 = 2;
/// After a move that was not needed, the next such one waits for this many rounds in a row that call
/// for it, and each later one this many times as long. Or mixed lengths would move pages at every step.
const PATIENCE: u32 = 8;

/// What a job's steps want of the RAM.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Demand {
    /// What the engine and the activations may hold together.
    pub budget_bytes: u64,
    /// What saved activations want at their peak.
    pub activation_bytes: u64,
    /// How often a step fetches the weights for forward and backward, and lands all gradients.
    pub passes: u32,
    /// Whether the caller uses weights through their address.
    pub weights_stay: bool,
}

/// What the present tiers were planned for.
#[derive(Clone, Copy)]
pub(crate) struct Replanner {
    kept_bytes: u64,
    claims: [usize; 3],
    weights_stayed: bool,
    /// The demands in a row that other tiers would serve better, and how many it lets pass.
    doubts: u32,
    patience: u32,
}

impl Replanner {
    pub fn at_start_of(plan: &Plan) -> Self {
        Self {
            kept_bytes: 0,
            claims: plan.first_claims(),
            weights_stayed: false,
            doubts: 0,
            patience: 0,
        }
    }

    /// Itself after `demand`, and the plan for that unless `plan` will do.
    pub fn answer(self, plan: &Plan, settings: &Settings, demand: Demand) -> (Self, Option<Plan>) {
        let (claims, wanted_bytes) = (plan.claims_for(demand.passes), demand.activation_bytes);
        let free_bytes = demand.budget_bytes.saturating_sub(plan.host_bytes());
        let is_served = wanted_bytes <= self.kept_bytes.max(free_bytes)
            && self.weights_stayed <= demand.weights_stay;
        let is_apt = wanted_bytes >= self.kept_bytes / SLACK_SHARE && claims == self.claims;
        if is_served && (is_apt || self.doubts < self.patience) {
            let doubts = if is_apt { 0 } else { self.doubts + 1 };
            return (Self { doubts, ..self }, None);
        }
        let (kept_bytes, new) = plan.with_margin(settings, demand);
        let next = Self {
            kept_bytes,
            claims,
            weights_stayed: demand.weights_stay,
            doubts: 0,
            patience: match is_served && self.kept_bytes > 0 {
                true => self.patience.max(1).saturating_mul(PATIENCE),
                false => self.patience,
            },
        };
        let differs =
            |new: &Plan| !(new.layouts().zip(plan.layouts())).all(|(a, b)| a.has_tiers_of(b));
        (next, new.filter(differs))
    }
}

impl Plan {
    /// The tiers for `demand`, whatever they have been so far. None if nothing can move.
    pub(super) fn answering(&self, settings: &Settings, demand: Demand) -> Option<Self> {
        can_move(settings).then(|| self.with_margin(settings, demand).1)?
    }

    /// The same, after the bytes that it keeps for activations.
    fn with_margin(&self, settings: &Settings, demand: Demand) -> (u64, Option<Self>) {
        let (mut trial, wanted_bytes) = (self.clone(), demand.activation_bytes);
        let mut spills = |kept_bytes| {
            trial.spill_beside(kept_bytes, settings, demand);
            trial.spills()
        };
        let tight = spills(wanted_bytes);
        let ample = MARGIN_SHARES.map(|share| wanted_bytes.saturating_add(wanted_bytes / share));
        let kept_bytes = ample
            .into_iter()
            .find(|&bytes| spills(bytes) == tight)
            .unwrap_or(wanted_bytes);
        let new = trial.beside(kept_bytes, settings, demand, self.host_bytes());
        (kept_bytes, new)
    }

    /// Notes how much of each layout a later plan may bring to RAM.
    pub(super) fn allow_moves(&mut self, settings: &Settings) {
        let limits = [settings.host_memory_bytes, settings.ram.machine_bytes];
        let most_bytes = limits.into_iter().flatten().min().unwrap_or(u64::MAX) as usize;
        for claim in movable(self.first_claims(), settings, false) {
            let layout = &mut self.layouts_mut()[claim];
            if !settings.staying_on_disk()[claim] {
                layout.most_resident_bytes = layout.total_bytes().min(most_bytes);
            }
        }
    }

    /// The most of its budget that `demand` could get for activations.
    pub(crate) fn activation_room(&self, settings: &Settings, demand: Demand) -> u64 {
        let least = self
            .clone()
            .beside(u64::MAX, settings, demand, self.host_bytes());
        (demand.budget_bytes).saturating_sub(least.as_ref().unwrap_or(self).host_bytes())
    }

    /// With as little on disk as `kept_bytes` allow. None if nothing can move, or if its rings
    /// alone take more than both the budget and the `held_bytes` that the engine has now.
    fn beside(
        self,
        kept_bytes: u64,
        settings: &Settings,
        demand: Demand,
        held_bytes: u64,
    ) -> Option<Self> {
        let arrange = |plan: &mut Self| {
            plan.spill_beside(kept_bytes, settings, demand);
            match plan.host_bytes() <= demand.budget_bytes.max(held_bytes) {
                true => Ok(()),
                false => Err(Error::Invalid("its rings do not fit".to_owned())),
            }
        };
        can_move(settings).then(|| self.arranged(arrange).ok())?
    }

    fn spill_beside(&mut self, kept_bytes: u64, settings: &Settings, demand: Demand) {
        let claims = movable(
            self.claims_for(demand.passes),
            settings,
            demand.weights_stay,
        );
        let machine_bytes = settings.ram.machine_bytes.unwrap_or(u64::MAX);
        self.spill(
            settings,
            [demand.budget_bytes.min(machine_bytes), kept_bytes],
            &claims,
        );
    }

    /// The layouts, by the time that a byte of them on disk costs a step.
    fn claims_for(&self, passes: u32) -> [usize; 3] {
        let mut claims = [WEIGHTS, GRADIENTS, STATE];
        if !self.has_card {
            return self.first_claims();
        }
        let (mut all, mut trained) = (0, 0);
        for parameter in &self.parameters {
            all += parameter.elements;
            trained += parameter.elements * usize::from(parameter.trainable);
        }
        // In reads. Of equals the weights come first, since the next forward waits for their writes.
        let (passes, rewrite) = (passes.max(1) as usize, 1 + WRITE_COST);
        let update = (rewrite * trained + all / 2) / all.max(1);
        let costs = [2 * passes + update, rewrite * passes, rewrite];
        claims.sort_by_key(|&claim| std::cmp::Reverse(costs[claim]));
        claims
    }
}

/// Not in a service, which has divided its RAM among its jobs.
fn can_move(settings: &Settings) -> bool {
    settings.folder_for_state().is_some() && !settings.shares_weights
}

/// Those of `claims` that can change tier. Other ranks have mapped the weights where they are.
fn movable(claims: [usize; 3], settings: &Settings, weights_stay: bool) -> Vec<usize> {
    let weights_move = settings.peers == 0 && !weights_stay;
    let moves = |&claim: &usize| can_move(settings) && (claim != WEIGHTS || weights_move);
    claims.into_iter().filter(moves).collect()
}
