//! A bounded ring of slots in front of pages on disk.
//!
//! Checksums stay in RAM, not beside their pages. So a lost or misdirected write, which leaves a
//! whole but wrong page, is caught as surely as a damaged one.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::disk::SwapFile;
use super::origins::Origins;
use crate::base::{Arena, Counters, Meters, Resource, Result};
use crate::plan::{DiskPage, Layout, Plan};

pub(crate) struct Pager {
    /// One on each drive, and as many more for each later plan that has needed room.
    pub files: Vec<Arc<SwapFile>>,
    pub pages: Vec<DiskPage>,
    pub checksums: Counters,
    /// For a pager of weights, where the pages lie that were never written.
    pub(super) origins: Option<(Arc<Plan>, Arc<Origins>)>,
    meters: Arc<Meters>,
    ring: Mutex<Ring>,
    /// All slots, since one alone may be too small for a huge page. On small pages a transfer has
    /// hundreds of pieces, which slows the drive.
    buffers: Arena,
    slot_bytes: usize,
    slot_released: Condvar,
}

struct Ring {
    slots: Vec<PageSlot>,
    clock: u64,
}

#[derive(Default)]
struct PageSlot {
    page: Option<usize>,
    is_leased: bool,
    dirty: bool,
    released_at: u64,
}

/// A slot and the page in it, held until dropped.
pub(crate) struct Lease<'a> {
    pager: &'a Pager,
    slot: usize,
    page: usize,
    dirty: bool,
    /// Whether the buffer holds the page.
    loaded: bool,
    /// Whether the slot is to be emptied afterwards, changes and all.
    pub is_scratch: bool,
}

impl Pager {
    pub fn new(
        layout: &Layout,
        files: &[Arc<SwapFile>],
        shared: bool,
        meters: Arc<Meters>,
    ) -> Result<Self> {
        let slot_bytes = layout.slot_bytes();
        let slots = (0..layout.ring_slots).map(|_| PageSlot::default());
        Ok(Self {
            files: files.to_vec(),
            origins: None,
            meters,
            checksums: Counters::new(layout.extents.len(), shared)?,
            pages: layout.places_in(files.len()),
            ring: Mutex::new(Ring {
                slots: slots.collect(),
                clock: 0,
            }),
            buffers: Arena::new(layout.ring_slots * slot_bytes)?,
            slot_bytes,
            slot_released: Condvar::new(),
        })
    }

    /// Unless `needs_contents`, the slot may hold anything.
    pub fn lease(&self, page: usize, needs_contents: bool) -> Result<Lease<'_>> {
        let mut ring = self.ring.lock();
        loop {
            let Some(slot) = ring.slot_for(page) else {
                self.slot_released.wait(&mut ring);
                continue;
            };
            match ring.slots[slot].page {
                Some(held) if held == page => return Ok(self.take(&mut ring, slot, page)),
                Some(held) if ring.slots[slot].dirty => {
                    let mut evicted = self.take(&mut ring, slot, held);
                    MutexGuard::unlocked(&mut ring, move || evicted.write_back())?;
                }
                _ => {
                    let mut lease = self.take(&mut ring, slot, page);
                    drop(ring);
                    if needs_contents {
                        lease.load()?;
                    }
                    lease.loaded = true;
                    return Ok(lease);
                }
            }
        }
    }

    /// Writes every change that only the ring has, and gives back its RAM if nobody is using it.
    pub fn vacate(&self) -> Result<()> {
        let ring = self.ring.lock();
        let changed = ring.slots.iter().filter(|slot| slot.dirty);
        let changed: Vec<_> = changed.filter_map(|slot| slot.page).collect();
        drop(ring);
        (changed.into_iter()).try_for_each(|page| self.lease(page, true)?.write_back())?;
        let mut ring = self.ring.lock();
        if !ring.slots.iter().any(|slot| slot.is_leased || slot.dirty) {
            ring.slots.fill_with(PageSlot::default);
            // SAFETY: only a lease refers to a slot, and none can begin while the ring is locked.
            unsafe { self.buffers.discard(0..self.buffers.len_bytes()) };
        }
        Ok(())
    }

    fn take(&self, ring: &mut Ring, index: usize, page: usize) -> Lease<'_> {
        let slot = &mut ring.slots[index];
        slot.is_leased = true;
        let loaded = slot.page.replace(page) == Some(page);
        Lease {
            pager: self,
            slot: index,
            page,
            dirty: slot.dirty,
            loaded,
            is_scratch: false,
        }
    }
}

impl Ring {
    /// The slot that holds `page`, else the one unused for longest. None means wait.
    fn slot_for(&self, page: usize) -> Option<usize> {
        let is_free = |&slot: &usize| !self.slots[slot].is_leased;
        match self.slots.iter().position(|slot| slot.page == Some(page)) {
            Some(slot) => Some(slot).filter(is_free),
            None => (0..self.slots.len())
                .filter(is_free)
                .min_by_key(|&slot| self.slots[slot].released_at),
        }
    }
}

impl Lease<'_> {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the buffer is initialized, and only this lease reaches it.
        unsafe { &*self.buffer() }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.dirty = true;
        // SAFETY: as in `bytes`, and the lease is borrowed exclusively.
        unsafe { &mut *self.buffer() }
    }

    /// No page is larger than a slot.
    fn buffer(&self) -> *mut [u8] {
        let Pager {
            buffers,
            slot_bytes,
            pages,
            ..
        } = self.pager;
        let start = buffers.as_ptr().wrapping_add(self.slot * slot_bytes);
        std::ptr::slice_from_raw_parts_mut(start, pages[self.page].len_bytes)
    }

    pub fn is_dirty(&self) -> bool {
        self.dirty
    }

    fn load(&mut self) -> Result<()> {
        let (pager, page) = (self.pager, self.page);
        let checksum = pager.checksums.at(page).load(Acquire);
        let place = pager.pages[page];
        let read = || match &pager.origins {
            Some((plan, origins)) if checksum == 0 => origins.fill(plan, page, self.bytes_mut()),
            _ => pager.files[place.drive].read(self.bytes_mut(), place.offset_bytes, checksum),
        };
        pager.meters.time(Resource::Disk, 0, read)?;
        self.dirty = false;
        Ok(())
    }

    pub fn write_back(&mut self) -> Result<()> {
        if self.dirty {
            let (pager, page) = (self.pager, self.page);
            let place = pager.pages[page];
            if !place.is_reserved && pager.checksums.at(page).load(Acquire) == 0 {
                pager.files[place.drive].check_room(place.len_bytes, place.offset_bytes)?;
            }
            let write = || pager.files[place.drive].write(self.bytes(), place.offset_bytes);
            let checksum = pager.meters.time(Resource::Disk, 0, write)?;
            pager.checksums.at(page).store(checksum, Release);
            self.dirty = false;
        }
        Ok(())
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let mut ring = self.pager.ring.lock();
        ring.clock += 1;
        let is_kept = self.loaded && !self.is_scratch;
        ring.slots[self.slot] = PageSlot {
            page: is_kept.then_some(self.page),
            is_leased: false,
            dirty: is_kept && self.dirty,
            released_at: if is_kept { ring.clock } else { 0 },
        };
        self.pager.slot_released.notify_all();
    }
}
