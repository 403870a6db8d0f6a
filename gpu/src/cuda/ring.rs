//! The bounded pinned memory that copies pass through, as equal slots.
//!
//! Each direction has slots of its own, so a stalled sink never holds up an upload. Within a
//! direction, a thread waits for a slot only while it holds none, so waits cannot form a cycle.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use super::context::Context;
use super::memory::PinnedMemory;
use super::spare::{self, Counted};
use super::stream::OwnStream;
use crate::{CHUNK_ALIGN_BYTES, Error};

/// One for each direction.
const MIN_SLOTS: usize = 2;
const MIN_RING_BYTES: usize = MIN_SLOTS * CHUNK_ALIGN_BYTES;
/// Slots are made small enough for this many, so that several threads can upload at once.
const WANTED_SLOTS: usize = 16;
/// A copy of this size already dwarfs the cost of queueing it.
const MAX_SLOT_BYTES: usize = 4 << 20;

pub(super) struct Ring {
    pub down: Lane,
    pub up: Lane,
    pub pinned: Counted,
}

impl Ring {
    /// Pins at most `ring_bytes`, and less with a warning if that would leave the driver no spare.
    pub fn pin(context: &Arc<Context>, ring_bytes: usize) -> Result<Self, Error> {
        if ring_bytes < MIN_RING_BYTES {
            let cause = format!("a ring needs at least {MIN_RING_BYTES} bytes, not {ring_bytes}");
            return Err(Error::misuse("Cuda::open", cause));
        }
        let (mut slots, slot_bytes) = pin_slots(context, ring_bytes)?;
        let pinned = Counted::new(slots.len() * slot_bytes);
        let up_slots = slots.split_off(slots.len() / 2);
        Ok(Self {
            down: Lane::new(context, slots, slot_bytes)?,
            up: Lane::new(context, up_slots, slot_bytes)?,
            pinned,
        })
    }
}

fn pin_slots(
    context: &Arc<Context>,
    ring_bytes: usize,
) -> Result<(Vec<PinnedMemory>, usize), Error> {
    let ideal_bytes = (ring_bytes / WANTED_SLOTS).clamp(CHUNK_ALIGN_BYTES, MAX_SLOT_BYTES);
    let mut slot_bytes = 1 << ideal_bytes.ilog2();
    loop {
        let mut slots = Vec::new();
        let pinned = (0..ring_bytes / slot_bytes).try_for_each(|_| {
            PinnedMemory::allocate(context, slot_bytes).map(|slot| slots.push(slot))
        });
        let len_bytes = slots.len() * slot_bytes;
        let Err(refusal) = pinned.and_then(|()| spare::hold(context, len_bytes).map(drop)) else {
            return Ok((slots, slot_bytes));
        };
        if slots.len() >= MIN_SLOTS {
            let given_back = spare::bytes_to_give_back(len_bytes) / slot_bytes;
            slots.truncate(slots.len().saturating_sub(given_back).max(MIN_SLOTS));
            log::warn!(
                "the pinned ring has {} bytes instead of {ring_bytes}, so copies may be slower: \
                 {refusal}",
                slots.len() * slot_bytes
            );
            return Ok((slots, slot_bytes));
        }
        if slot_bytes == CHUNK_ALIGN_BYTES {
            return Err(Error::Pinning {
                needed_bytes: MIN_RING_BYTES,
                cause: refusal.to_string(),
            });
        }
        slot_bytes /= 2;
    }
}

/// One direction's stream and slots.
pub(super) struct Lane {
    pub stream: Arc<OwnStream>,
    pub slot_bytes: usize,
    pool: Mutex<Pool>,
    changed: Condvar,
}

struct Pool {
    free: Vec<PinnedMemory>,
    closed_by: Option<Error>,
}

impl Lane {
    fn new(
        context: &Arc<Context>,
        free: Vec<PinnedMemory>,
        slot_bytes: usize,
    ) -> Result<Self, Error> {
        Ok(Self {
            stream: OwnStream::create(context)?,
            slot_bytes,
            pool: Mutex::new(Pool {
                free,
                closed_by: None,
            }),
            changed: Condvar::new(),
        })
    }

    /// A free slot, if there is one now. With `may_wait`, which is only for a caller that holds
    /// no slot, there always is.
    pub fn take(&self, may_wait: bool) -> Result<Option<Slot<'_>>, Error> {
        let must_wait =
            |pool: &mut Pool| may_wait && pool.free.is_empty() && pool.closed_by.is_none();
        let pool = self.changed.wait_while(self.pool(), must_wait);
        let mut pool = pool.unwrap_or_else(PoisonError::into_inner);
        if let Some(error) = &pool.closed_by {
            return Err(error.clone());
        }
        Ok(pool.free.pop().map(|memory| Slot {
            lane: self,
            memory: Some(memory),
        }))
    }

    /// Fails everyone who asks for a slot from now on, because one will never come back.
    pub fn close(&self, error: Error) {
        self.pool().closed_by.get_or_insert(error);
        self.changed.notify_all();
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The sole use of one slot, until dropped.
pub(super) struct Slot<'a> {
    pub lane: &'a Lane,
    memory: Option<PinnedMemory>,
}

impl Slot<'_> {
    pub fn at(&self, offset_bytes: usize) -> *mut u8 {
        self.memory
            .as_ref()
            .expect("only drop takes the memory")
            .at(offset_bytes)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.lane.pool().free.extend(self.memory.take());
        self.lane.changed.notify_one();
    }
}
