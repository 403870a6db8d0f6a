//! How much of a GPU the cache may take: what the passes have left free.
//!
//! An allocator cannot ask the cache for memory back, and WSL2's driver never even fails. So the
//! cache stays at a small *floor* until it has watched a whole pass, and shrinks as soon as a
//! block's input shows a larger batch. The allocator keeps what it has once needed, so its reserve
//! shows the peaks between two blocks too.

use std::collections::HashMap;

/// For cuBLAS, NCCL and kernels that are loaded late, which go to the driver themselves.
const DRIVER_SHARE: usize = 16;
/// Passes of one size still differ a little.
const JITTER_SHARE: usize = 8;

fn usable_bytes(capacity_bytes: usize) -> usize {
    capacity_bytes - capacity_bytes / DRIVER_SHARE
}

/// What the cache may take, if the allocator has reserved `need_bytes` beside it.
pub(crate) fn left_for_cache(capacity_bytes: usize, need_bytes: usize) -> usize {
    usable_bytes(capacity_bytes)
        .saturating_sub(need_bytes.saturating_add(need_bytes / JITTER_SHARE))
}

/// The state of the GPU's allocator, with the cache in it.
#[derive(Clone, Copy, Debug)]
pub struct Gauge {
    /// What this process's tensors may take in all.
    pub capacity_bytes: usize,
    /// What the allocator has from the driver.
    pub reserved_bytes: usize,
    /// What tensors take of that.
    pub allocated_bytes: usize,
}

/// What passes of one kind, with gradients or without, take beside the cache.
#[derive(Default)]
struct Need {
    peak_bytes: usize,
    /// The peak of the last batch that was watched whole.
    known_bytes: Option<usize>,
    /// Stands in for the peak while a larger batch is being watched.
    forecast_bytes: usize,
    watched_bytes: usize,
    /// For each block, its largest input.
    inputs: HashMap<usize, usize>,
}

/// One visit, as far as it bears on the room.
pub(super) struct Sighting {
    pub gauge: Gauge,
    pub block: usize,
    pub input_elements: usize,
    pub trains: bool,
    pub visited_bytes: usize,
    /// Of all blocks, and of those in the cache.
    pub model_bytes: usize,
    pub held_bytes: usize,
    pub floor_bytes: usize,
}

#[derive(Default)]
pub(super) struct Room {
    training: Need,
    /// Only while passes without gradients follow each other, as in generation.
    inference: Option<Need>,
    bytes_without_gradients: usize,
    /// The cache's share of the reserve: the most that it has held since that was trimmed.
    held_peak_bytes: usize,
    /// What is still to be visited before a full card is trimmed again.
    rest_bytes: usize,
    pub floor_bytes: usize,
    pub limit_bytes: usize,
}

impl Room {
    /// Sets the limit, and returns whether the allocator should give its unused memory back.
    pub fn observe(&mut self, seen: &Sighting) -> bool {
        let gauge = seen.gauge;
        let usable_bytes = usable_bytes(gauge.capacity_bytes);
        self.held_peak_bytes = (self.held_peak_bytes).max(seen.held_bytes.min(self.limit_bytes));
        let others_bytes = gauge.reserved_bytes.saturating_sub(self.held_peak_bytes);
        let has_switched = self.follow_kind(seen);
        let need = self.inference.as_mut().unwrap_or(&mut self.training);
        let is_larger = need.note_input(seen.block, seen.input_elements);
        // What smaller batches have left in the reserve is of no use to this one.
        let starts_afresh =
            is_larger && gauge.reserved_bytes.saturating_add(need.forecast_bytes) > usable_bytes;
        if starts_afresh {
            need.peak_bytes = 0;
        } else if !has_switched {
            need.watch(others_bytes, seen);
        }
        let left_bytes =
            (need.bytes()).map_or(0, |bytes| left_for_cache(gauge.capacity_bytes, bytes));
        let in_use_bytes = gauge.allocated_bytes.saturating_sub(seen.held_bytes);
        self.floor_bytes =
            (seen.floor_bytes).min(gauge.capacity_bytes.saturating_sub(in_use_bytes) / 4);
        let earlier_limit =
            std::mem::replace(&mut self.limit_bytes, left_bytes.max(self.floor_bytes));
        let has_shrunk = self.limit_bytes < seen.held_bytes.min(earlier_limit)
            && earlier_limit > seen.floor_bytes;
        self.rest_bytes = self.rest_bytes.saturating_sub(seen.visited_bytes);
        let is_full = gauge.reserved_bytes > usable_bytes && self.rest_bytes == 0;
        let trims = starts_afresh || has_switched || has_shrunk || is_full;
        if trims {
            (self.held_peak_bytes, self.rest_bytes) = (0, seen.model_bytes);
        }
        trims
    }

    /// Returns whether the reserve so far is that of the other kind of pass.
    fn follow_kind(&mut self, seen: &Sighting) -> bool {
        if seen.trains {
            self.bytes_without_gradients = 0;
            return (self.inference.take()).is_some_and(|need| need.known_bytes.is_some());
        }
        self.bytes_without_gradients += seen.visited_bytes;
        // A reentrant checkpoint, or a reference model, is a part of training.
        let switches = self.inference.is_none()
            && self.bytes_without_gradients > seen.model_bytes + seen.model_bytes / 2;
        if switches {
            self.inference = Some(Need::default());
        }
        switches && self.training.watched_bytes > 0
    }

    /// What has been watched no longer tells what a pass needs.
    pub fn forget(&mut self) {
        (self.training, self.inference) = (Need::default(), None);
    }
}

impl Need {
    /// None while it is unknown.
    fn bytes(&self) -> Option<usize> {
        (self.known_bytes).map(|_| self.peak_bytes.max(self.forecast_bytes))
    }

    /// Returns whether it is larger than any before.
    fn note_input(&mut self, block: usize, elements: usize) -> bool {
        let largest = self.inputs.entry(block).or_default();
        let before = std::mem::replace(largest, elements.max(*largest));
        let Some(known_bytes) = self.known_bytes.filter(|_| (1..elements).contains(&before)) else {
            return false;
        };
        // Attention's scores grow with the square of the length.
        let forecast = (known_bytes as f64 * (elements as f64 / before as f64).powi(2)) as usize;
        let is_news = forecast > self.forecast_bytes;
        (self.forecast_bytes, self.watched_bytes) = (forecast.max(self.forecast_bytes), 0);
        is_news
    }

    fn watch(&mut self, others_bytes: usize, seen: &Sighting) {
        self.peak_bytes = self.peak_bytes.max(others_bytes);
        self.watched_bytes += seen.visited_bytes;
        // A forward, the loss and a good part of backward.
        if self.watched_bytes > seen.model_bytes + seen.model_bytes / 2 {
            (self.known_bytes, self.forecast_bytes) = (Some(self.peak_bytes), 0);
        }
    }
}
