//! The pages of one layout, wherever they live. A page has one user at a time.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use parking_lot::{RwLock, RwLockWriteGuard};

use super::disk::SwapFile;
use super::origins::Origins;
use super::pager::{Lease, Pager};
use super::transfers::side_by_side;
use crate::base::{Arena, Error, Meters, OnProgress, Result};
use crate::plan::{Layout, Plan};

pub(crate) struct Store {
    pub(super) layout: Layout,
    /// Shared, since tensors over the weights may outlive the engine.
    arena: Arc<Arena>,
    resident_locks: Vec<RwLock<()>>,
    pub pager: Option<Pager>,
}

/// A page, and some bytes of it.
type Place = (usize, Range<usize>);

/// Exclusive use of a page. Pages start as zeros.
pub(crate) enum Page<'a> {
    Resident {
        bytes: &'a mut [u8],
        _lock: RwLockWriteGuard<'a, ()>,
    },
    Swapped(Lease<'a>),
}

impl Store {
    /// Its swapped pages fill `files`. If `shared`, other ranks can read it.
    pub fn new(
        layout: &Layout,
        files: &[Arc<SwapFile>],
        shared: bool,
        meters: &Arc<Meters>,
    ) -> Result<Self> {
        let used_bytes = layout.resident_bytes();
        // Addresses cost nothing, unless the system limits them. Fewer pages can then come to RAM.
        let arena = Arena::create(used_bytes.max(layout.most_resident_bytes), shared)
            .or_else(|_| Arena::create(used_bytes, shared))?;
        // SAFETY: it is new.
        unsafe { arena.use_only(used_bytes) };
        Self::over(Arc::new(arena), layout, files, meters)
    }

    pub(super) fn over(
        arena: Arc<Arena>,
        layout: &Layout,
        files: &[Arc<SwapFile>],
        meters: &Arc<Meters>,
    ) -> Result<Self> {
        if layout.resident_bytes() > arena.len_bytes() {
            return Err(Error::Invalid("the process may map no more RAM".to_owned()));
        }
        let swaps = !files.is_empty() && layout.resident_pages < layout.extents.len();
        let shared = arena.file().is_some();
        Ok(Self {
            layout: layout.clone(),
            arena,
            resident_locks: (0..layout.resident_pages)
                .map(|_| RwLock::new(()))
                .collect(),
            pager: swaps
                .then(|| Pager::new(layout, files, shared, meters.clone()))
                .transpose()?,
        })
    }

    /// For the store of weights: a page on disk comes from `origins` until it is written.
    pub fn reading_from(mut self, plan: &Arc<Plan>, origins: Option<Arc<Origins>>) -> Self {
        if let Some(pager) = &mut self.pager {
            pager.origins = origins.map(|origins| (plan.clone(), origins));
        }
        self
    }

    /// Gives the pages of weights in RAM their first values.
    pub fn load(&self, plan: &Plan, origins: &Origins, progress: OnProgress<'_>) -> Result<()> {
        let is_listed = |page: &usize| {
            (plan.segments_in(*page).iter()).any(|segment| origins.of(segment.parameter).is_some())
        };
        let pages: Vec<_> = (0..self.layout.resident_pages).filter(is_listed).collect();
        let load = |page| {
            let mut bytes = self.lock(page)?;
            origins.fill(plan, page, &mut bytes)?;
            Ok(bytes.len() as u64)
        };
        side_by_side(pages.into_iter(), load, progress)
    }

    /// Waits for a page, and reads it from disk if need be. A thread may hold one page of a store
    /// at a time; only the `*_across` methods take several, in ascending order.
    pub fn lock(&self, page: usize) -> Result<Page<'_>> {
        self.lock_for(page, true)
    }

    /// [`lock`](Self::lock), which saves the read unless the caller `needs_contents`.
    pub fn lock_for(&self, page: usize, needs_contents: bool) -> Result<Page<'_>> {
        let Some(lock) = self.resident_locks.get(page) else {
            let pager = self
                .pager
                .as_ref()
                .expect("the plan swaps only with a swap file");
            return pager.lease(page, needs_contents).map(Page::Swapped);
        };
        let (lock, extent) = (lock.write(), &self.layout.extents[page]);
        // SAFETY: resident extents lie within the arena and do not overlap, and the page's lock
        // travels with the slice.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(self.arena.as_ptr().add(extent.start), extent.len())
        };
        Ok(Page::Resident { bytes, _lock: lock })
    }

    /// Lends the resident bytes from the start of one place to the end of another.
    pub fn read_across<T>(&self, from: Place, to: Place, read: impl FnOnce(&[u8]) -> T) -> T {
        let _locks: Vec<_> =
            (self.resident_locks[from.0..=to.0].iter().map(RwLock::read)).collect();
        // SAFETY: the bytes lie within the pages that are locked against writers.
        read(unsafe { &*self.bytes_across(from, to) })
    }

    /// [`read_across`](Self::read_across) for a writer.
    pub fn write_across(&self, from: Place, to: Place, write: impl FnOnce(&mut [u8])) {
        let _locks: Vec<_> =
            (self.resident_locks[from.0..=to.0].iter().map(RwLock::write)).collect();
        // SAFETY: the bytes lie within the pages that are locked.
        write(unsafe { &mut *self.bytes_across(from, to) });
    }

    fn bytes_across(&self, (first, from): Place, (last, to): Place) -> *mut [u8] {
        let extents = &self.layout.extents;
        let bytes = extents[first].start + from.start..extents[last].start + to.end;
        assert!(bytes.start <= bytes.end && bytes.end <= extents[last].end);
        std::ptr::slice_from_raw_parts_mut(
            self.arena.as_ptr().wrapping_add(bytes.start),
            bytes.len(),
        )
    }

    pub fn is_resident(&self, page: usize) -> bool {
        page < self.layout.resident_pages
    }

    /// Gives back the RAM of a page, whose bytes are then lost.
    pub fn discard(&self, page: usize) {
        if let Some(lock) = self.resident_locks.get(page) {
            let _lock = lock.write();
            // SAFETY: only the holder of a page's lock has a reference to its bytes.
            unsafe { self.arena.discard(self.layout.extents[page].clone()) }
        }
    }

    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }
}

impl Page<'_> {
    /// Writes changes to disk now. Otherwise whoever next needs the slot has to.
    pub fn write_back(mut self) -> Result<()> {
        self.flush()
    }

    /// [`write_back`](Self::write_back), and keeps the page.
    pub fn flush(&mut self) -> Result<()> {
        match self {
            Page::Resident { .. } => Ok(()),
            Page::Swapped(lease) => lease.write_back(),
        }
    }

    /// Whether it has changes that the disk lacks.
    pub fn is_changed(&self) -> bool {
        matches!(self, Page::Swapped(lease) if lease.is_dirty())
    }

    /// The next user of a page on disk reads it anew, without any changes that were not written.
    pub fn forget_on_drop(&mut self) {
        if let Page::Swapped(lease) = self {
            lease.is_scratch = true;
        }
    }
}

impl Deref for Page<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Page::Resident { bytes, .. } => bytes,
            Page::Swapped(lease) => lease.bytes(),
        }
    }
}

impl DerefMut for Page<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Page::Resident { bytes, .. } => bytes,
            Page::Swapped(lease) => lease.bytes_mut(),
        }
    }
}
