//! Leaves some pinned memory to the script's data loaders and to NCCL.
//!
//! Some drivers, such as WSL2's, pin well under 1 GiB in all, and none says what its limit is. So
//! whoever pins tries whether a *spare* can be pinned too, and frees that again. Freeing waits for
//! the whole device, which may be waiting for another rank, so a worker that the other ranks rely
//! on must not try.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::context::Context;
use super::memory::PinnedMemory;
use crate::Error;

const MAX_SPARE_BYTES: usize = 256 << 20;
/// A driver that has pinned this much is limited by the RAM, and trying would only cost time.
const UNLIMITED_BYTES: usize = 4 << 30;

static PINNED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Bytes that count as pinned by this process's devices until it is dropped.
pub(super) struct Counted(pub usize);

impl Counted {
    pub fn new(len_bytes: usize) -> Self {
        PINNED_BYTES.fetch_add(len_bytes, Relaxed);
        Self(len_bytes)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        PINNED_BYTES.fetch_sub(self.0, Relaxed);
    }
}

/// The spare beside what is counted and `more_bytes`: a quarter of all, if they reach the limit.
fn spare_bytes(more_bytes: usize) -> usize {
    ((PINNED_BYTES.load(Relaxed) + more_bytes) / 3).clamp(1, MAX_SPARE_BYTES)
}

/// Pins the spare that belongs beside `more_bytes`, which are not counted yet.
pub(super) fn hold(context: &Arc<Context>, more_bytes: usize) -> Result<PinnedMemory, Error> {
    PinnedMemory::allocate(context, spare_bytes(more_bytes))
}

/// What to free of `more_bytes`, which are not counted yet, and have left no spare.
pub(super) fn bytes_to_give_back(more_bytes: usize) -> usize {
    ((PINNED_BYTES.load(Relaxed) + more_bytes) / 4).min(MAX_SPARE_BYTES)
}

/// How much more an allocator that holds `held_bytes` may pin: `wanted_bytes` or more, or else 0.
/// The answer grows with what is pinned, so that few questions are needed.
pub fn room_to_pin(ordinal: usize, held_bytes: usize, wanted_bytes: usize) -> Result<usize, Error> {
    let granted_bytes = wanted_bytes.max(spare_bytes(held_bytes));
    if PINNED_BYTES.load(Relaxed) + held_bytes >= UNLIMITED_BYTES {
        return Ok(granted_bytes);
    }
    let tried_bytes = granted_bytes + spare_bytes(held_bytes + granted_bytes);
    let tried = PinnedMemory::allocate(&Context::retain(ordinal)?, tried_bytes);
    Ok(tried.map_or(0, |_| granted_bytes))
}
