//! Whether micro-batches take turns, and how many go into a round. The engine and the planner both
//! ask here.
//!
//! Nothing here is timed, so a job is planned the same when it is resumed, and as it was predicted.

use serde::{Deserialize, Serialize};

use super::traffic::{Footprint, Rates};
use super::{Demand, Plan, Settings};

/// Beyond it a round saves next to nothing, and each micro-batch has a thread.
pub const MOST_MICRO_BATCHES: usize = 64;
/// On the CPU they lie on the heap, where so little is not worth the budget's while.
const HEAP_BYTES: f64 = (64 << 20) as f64;
/// The allocator loses much between tensors that live long.
const WAITING_FACTOR: f64 = 1.5;

/// Only weights that are fetched gain, and on a CPU only those that come from a drive.
pub fn turns_save_time(streams_weights: bool, has_card: bool, has_weights_on_disk: bool) -> bool {
    streams_weights && (has_card || has_weights_on_disk)
}

/// What some micro-batches that went together needed. It is taken to grow with their sizes.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Needs {
    pub size: f64,
    pub largest_size: f64,
    /// In RAM, of their saved activations.
    pub saved_bytes: f64,
    /// On the card: what they hold while they wait, and what the running one adds at most.
    pub waiting_bytes: f64,
    pub peak_bytes: f64,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct CardRoom {
    pub capacity_bytes: f64,
    /// What it holds between passes, with the least cache.
    pub idle_bytes: f64,
    /// What a thread's libraries keep on it, and the threads that are counted already.
    pub thread_bytes: f64,
    pub threads: usize,
}

/// A step's micro-batches, and the room that there is for them.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Window {
    pub(crate) micro_batches: usize,
    /// Of each, in any unit. If they are fewer, they repeat.
    pub(crate) sizes: Vec<f64>,
    /// The micro-batches that earlier rounds have run.
    pub(crate) done: usize,
    pub(crate) most: usize,
    pub(crate) needs: Needs,
    /// The most that activations can be given.
    pub(crate) ram_bytes: f64,
    pub(crate) card: Option<CardRoom>,
}

impl Window {
    /// For each micro-batch of the next round, the RAM that a round wants which ends with it. The
    /// engine has `plan` now, and `demand` without activations.
    pub(crate) fn next_round(&self, plan: &Plan, settings: &Settings, demand: Demand) -> Vec<u64> {
        let count = self.round_size(|activation_bytes, passes| {
            let demand = Demand {
                activation_bytes,
                passes,
                ..demand
            };
            Footprint::of(plan.answering(settings, demand).as_ref().unwrap_or(plan), 1)
        });
        let saved_bytes = |count| self.saved_bytes(self.coming(count).sum()) as u64;
        (1..=count).map(saved_bytes).collect()
    }

    /// `beside` gives the engine's pages beside so many bytes of activations, in so many rounds.
    pub(super) fn round_size(&self, beside: impl FnMut(u64, u32) -> Footprint) -> usize {
        let left = self.micro_batches.saturating_sub(self.done).max(1);
        let fitting = self.most_that_fit(left, |count| {
            let largest_size = self.coming(count).fold(0.0, f64::max);
            (self.coming(count).sum(), largest_size)
        });
        match fitting {
            1 => 1,
            _ => evenly(left, fitting.min(self.most_that_pay(beside))),
        }
    }

    /// A larger round fetches the weights less often, but its activations may push pages to the
    /// drive. This is worked out for the whole window, so that its rounds agree.
    fn most_that_pay(&self, mut beside: impl FnMut(u64, u32) -> Footprint) -> usize {
        let mean_size = self.sizes.iter().sum::<f64>() / self.sizes.len() as f64;
        let mut seconds = |count: usize| {
            let rounds = self.micro_batches.div_ceil(count);
            let saved_bytes = self.saved_bytes(count as f64 * mean_size);
            transfer_seconds(&beside(saved_bytes as u64, rounds as u32), rounds as f64)
        };
        let all = self.micro_batches;
        let fitting = self.most_that_fit(all, |count| (count as f64 * mean_size, mean_size));
        let (mut count, mut most) = (evenly(all, fitting), usize::MAX);
        let mut least_seconds = seconds(count);
        while count > 1 {
            count = evenly(all, count - 1);
            match seconds(count) {
                fewer if fewer < least_seconds => (least_seconds, most) = (fewer, count),
                _ => break,
            }
        }
        most
    }

    /// Of `available` micro-batches. `sizes_of` that many gives their sum and the largest.
    fn most_that_fit(&self, available: usize, sizes_of: impl Fn(usize) -> (f64, f64)) -> usize {
        let mut counts = (2..=available.min(self.most)).rev();
        (counts.find(|&count| self.fits(count, sizes_of(count)))).unwrap_or(1)
    }

    fn fits(&self, count: usize, (size, largest_size): (f64, f64)) -> bool {
        let (needs, saved_bytes) = (self.needs, self.saved_bytes(size));
        let Some(card) = self.card else {
            return saved_bytes <= self.ram_bytes.max(HEAP_BYTES);
        };
        let peak_bytes = needs.peak_bytes * (largest_size / needs.largest_size).max(1.0);
        let added_bytes = WAITING_FACTOR * needs.waiting_bytes * size / needs.size
            + card.thread_bytes * count.saturating_sub(card.threads) as f64;
        let free_bytes = card.capacity_bytes * 15.0 / 16.0 - card.idle_bytes - peak_bytes;
        // The cache gives way by that little, however full the card is.
        saved_bytes <= self.ram_bytes && added_bytes <= free_bytes.max(card.capacity_bytes / 64.0)
    }

    fn saved_bytes(&self, size: f64) -> f64 {
        self.needs.saved_bytes * size / self.needs.size
    }

    /// The sizes of the next micro-batches.
    fn coming(&self, count: usize) -> impl Iterator<Item = f64> {
        (self.sizes.iter().copied().cycle().skip(self.done)).take(count)
    }
}

/// The size of the first round, if `all` go in as few as `most` allows, and those are alike.
fn evenly(all: usize, most: usize) -> usize {
    all.div_ceil(all.div_ceil(most).max(1)).max(1)
}

/// What the bus and the drive of an ordinary machine would be busy for in a step.
fn transfer_seconds(pages: &Footprint, rounds: f64) -> f64 {
    let bus_bytes = rounds * (2.0 * pages.weights.size_bytes + pages.gradients.size_bytes);
    bus_bytes / Rates::ASSUMED.bus + Rates::ASSUMED.drive_seconds(pages.step(rounds))
}

#[cfg(test)]
mod tests {
    use offramp_simd::Dtype;

    use super::*;
    use crate::plan::{Parameter, SwapFolder};

    const GIB: u64 = 1 << 30;

    /// Each micro-batch saves a GiB.
    fn window(micro_batches: usize, ram_gib: u64) -> Window {
        Window {
            micro_batches,
            sizes: vec![1.0],
            done: 0,
            most: MOST_MICRO_BATCHES,
            needs: Needs {
                size: 1.0,
                largest_size: 1.0,
                saved_bytes: GIB as f64,
                waiting_bytes: 100.0,
                peak_bytes: 4000.0,
            },
            ram_bytes: (ram_gib * GIB) as f64,
            card: None,
        }
    }

    /// For a model of that many parameters, with a drive and 20 GiB of RAM.
    fn next_round(window: &Window, parameters: usize) -> Vec<u64> {
        let settings = Settings {
            swap_folder: Some(SwapFolder::new("swap")),
            host_memory_bytes: Some(20 * GIB),
            ..Settings::default()
        };
        let model = vec![Parameter::new("all", parameters, Dtype::Bf16)];
        let demand = Demand {
            budget_bytes: 20 * GIB,
            activation_bytes: 0,
            passes: 1,
            weights_stay: false,
        };
        window.next_round(&Plan::new(model, &settings, 1).unwrap(), &settings, demand)
    }

    #[test]
    fn rounds_are_as_large_as_the_ram_allows_and_alike() {
        for (ram_gib, count) in [(16, 16), (15, 8), (7, 6), (5, 4), (2, 2), (1, 1)] {
            assert_eq!(next_round(&window(16, ram_gib), 1000).len(), count);
        }
    }

    #[test]
    fn a_later_round_is_sized_by_its_own_micro_batches() {
        let mut window = window(6, 4);
        window.sizes = vec![2.0, 2.0, 1.0, 0.5, 1.0, 1.0];
        assert_eq!(next_round(&window, 1000), [2 * GIB, 4 * GIB]);
        window.done = 2;
        let wanted_bytes = [2, 3, 5, 7].map(|halves| halves * GIB / 2);
        assert_eq!(next_round(&window, 1000), wanted_bytes);
    }

    #[test]
    fn the_card_holds_what_waits_and_each_new_thread() {
        let count = |thread_bytes, threads| {
            let mut window = window(16, 16);
            window.card = Some(CardRoom {
                capacity_bytes: 8000.0,
                idle_bytes: 1000.0,
                thread_bytes,
                threads,
            });
            next_round(&window, 1000).len()
        };
        assert_eq!(
            [count(0.0, 0), count(100.0, 0), count(100.0, 16)],
            [16, 8, 16]
        );
    }

    #[test]
    fn micro_batches_run_alone_if_two_would_push_the_weights_to_the_drive() {
        let mut window = window(16, 18);
        window.needs.saved_bytes *= 8.0;
        assert_eq!(next_round(&window, 2_500_000_000).len(), 1);
    }

    #[test]
    fn a_round_is_smaller_where_the_pages_that_it_pushes_out_cost_more_than_it_saves() {
        let mut window = window(16, 18);
        // Beside 16 GiB most of this one's state would be on the drive, and beside 8 none.
        assert_eq!(next_round(&window, 800_000_000).len(), 8);
        assert_eq!(next_round(&window, 8_000_000_000).len(), 16);
        window.done = 8;
        assert_eq!(next_round(&window, 800_000_000).len(), 8);
    }
}
