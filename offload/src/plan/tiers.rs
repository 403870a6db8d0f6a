//! Gives each page its tier.

use super::budget::EARLIER_ENGINES;
use super::{Budget, JournalPlan, Plan, Settings};
use crate::base::{Bytes, Error, Result};

impl Plan {
    /// Puts every page on disk, to test the disk.
    pub(crate) fn swap_everything(&mut self, ring_slots: usize) {
        for layout in self.layouts_mut() {
            layout.swap_out(ring_slots);
        }
        self.journal = JournalPlan::new(self);
    }

    /// None if no page would gain, or if its rings would push weights or gradients out of RAM.
    pub(super) fn with_journal(&self, settings: &Settings, ring_slots: usize) -> Option<Self> {
        let rings_bytes = JournalPlan::new(self)?.ram_bytes();
        let mut plan = self.clone();
        plan.overhead_bytes += rings_bytes;
        plan.choose_tiers(settings, ring_slots).ok()?;
        plan.journal = JournalPlan::new(&plan);
        let spills = |plan: &Self| [&plan.weights, &plan.gradients].map(|l| l.disk_bytes() > 0);
        let fits = plan.journal.as_ref()?.ram_bytes() <= rings_bytes;
        (fits && spills(&plan) == spills(self)).then_some(plan)
    }

    pub(super) fn choose_tiers(&mut self, settings: &Settings, ring_slots: usize) -> Result<()> {
        let asked_on_disk = [
            settings.weights_folder.is_some(),
            false,
            settings.swap_folder.is_some(),
        ];
        for (layout, on_disk) in self.layouts_mut().into_iter().zip(asked_on_disk) {
            match on_disk {
                true => layout.swap_out(ring_slots),
                false => layout.keep_resident(),
            }
        }
        let can_spill = settings.folder_for_state().is_some();
        let Some(cap_bytes) = Budget::of(settings).cap_bytes() else {
            let exceeded = Budget::of(settings).default_budget_bytes();
            let exceeded = exceeded.filter(|&budget| can_spill && budget < self.host_bytes());
            if let Some(budget_bytes) = exceeded {
                self.spill(budget_bytes, [0; 2], asked_on_disk, ring_slots);
            }
            return Ok(());
        };
        if can_spill {
            let budget = Budget::of(settings);
            self.spill(
                cap_bytes,
                [budget.headroom_bytes(), budget.activation_bytes()],
                [false; 3],
                ring_slots,
            );
        }
        match self.host_bytes() <= cap_bytes {
            true => Ok(()),
            false => Err(self.refusal(settings, cap_bytes)),
        }
    }

    /// Keeps in RAM what `budget_bytes` allow of the layouts that need not `stay_on_disk`. Optimizer
    /// state, and any layout that has to spill anyway, leaves `headroom_bytes` unspent. State that
    /// has to spill leaves `activation_bytes` too, as those would cross the drive more often.
    fn spill(
        &mut self,
        budget_bytes: u64,
        [headroom_bytes, activation_bytes]: [u64; 2],
        stay_on_disk: [bool; 3],
        ring_slots: usize,
    ) {
        for (layout, stays) in self.layouts_mut().into_iter().zip(stay_on_disk) {
            layout.swap_out(ring_slots);
            if !stays {
                layout.grow(0); // One no larger than its ring gains nothing on disk.
            }
        }
        // Gradients on disk are rewritten for each micro-batch. Weights are rewritten once a step,
        // and not read while a card keeps them. The CPU, though, computes on the weights in RAM.
        let claims = if self.has_card { [1, 0, 2] } else { [0, 1, 2] };
        for claim in claims.into_iter().filter(|&claim| !stay_on_disk[claim]) {
            let spare_bytes = budget_bytes.saturating_sub(self.host_bytes()) as usize;
            let is_state = claim == stay_on_disk.len() - 1;
            let layout = &mut self.layouts_mut()[claim];
            let allowed_bytes = spare_bytes.saturating_sub(headroom_bytes as usize);
            match is_state {
                false if layout.fits_in_ram_with(spare_bytes) => layout.keep_resident(),
                true if !layout.fits_in_ram_with(allowed_bytes) => {
                    layout.grow(allowed_bytes.saturating_sub(activation_bytes as usize));
                }
                _ => layout.grow(allowed_bytes),
            }
        }
    }

    fn refusal(&self, settings: &Settings, cap_bytes: u64) -> Error {
        let share = match settings.peers {
            0 => String::new(),
            peers => format!(" for each of this machine's {} ranks", peers + 1),
        };
        let (others, earlier) = match settings.ram.held_under_cap_bytes {
            0 => (String::new(), ""),
            held => (
                format!(
                    " beside the {} of this process's other engines",
                    Bytes(held)
                ),
                EARLIER_ENGINES,
            ),
        };
        let remedy = match settings.folder_for_state() {
            Some(_) => "Raise it",
            None => "Raise it, or set zero_optimization.offload_optimizer.device to \"nvme\"",
        };
        Error::Invalid(format!(
            "offramp.host_memory allows {}{share}{others}, but this job needs {}: {} for weights, \
             {} for gradients and {} for optimizer state. {remedy}{earlier}",
            Bytes(cap_bytes),
            Bytes(self.host_bytes()),
            Bytes(self.weights.ram_bytes() as u64),
            Bytes(self.gradients.ram_bytes() as u64),
            Bytes(self.state.ram_bytes() as u64),
        ))
    }
}
