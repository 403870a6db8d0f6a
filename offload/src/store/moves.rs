//! Moves a store's pages between RAM and disk.
//!
//! A new store takes the old one's arena and files, so a page that keeps its tier is not touched.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

use super::Store;
use super::disk::SwapFile;
use super::origins::Origins;
use super::pager::Pager;
use super::transfers::side_by_side;
use crate::base::{Meters, Result};
use crate::plan::{Layout, Plan};

impl Store {
    /// The same pages under `layout`, which are there after a [`Move`]. None if it has that layout.
    pub fn under(
        &self,
        layout: &Layout,
        files: &[Arc<SwapFile>],
        meters: &Arc<Meters>,
    ) -> Result<Option<Self>> {
        (!layout.has_tiers_of(&self.layout))
            .then(|| Self::over(self.arena().clone(), layout, files, meters))
            .transpose()
    }

    /// In order, those of the resident `pages` of weights that `origins` would give back as they
    /// are. Only a read tells: the caller writes in place, and a file may have been overwritten.
    pub fn found_in(
        &self,
        origins: &Origins,
        plan: &Plan,
        pages: Vec<usize>,
    ) -> Result<Vec<usize>> {
        let found = Mutex::new(Vec::new());
        let compare = |page| {
            let held = self.lock(page)?;
            let mut words = vec![0u32; held.len().div_ceil(size_of::<u32>())];
            let filed: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
            let is_read = origins.fill(plan, page, filed).is_ok();
            let mut ranges = plan.segments_in(page).iter().map(|one| &one.weights);
            if is_read && ranges.all(|bytes| filed[bytes.clone()] == held[bytes.clone()]) {
                found.lock().push(page);
            }
            Ok(0)
        };
        side_by_side(pages.into_iter(), compare, &mut |_| Ok(()))?;
        let mut found = found.into_inner();
        found.sort_unstable();
        Ok(found)
    }
}

/// A store, and the one that [takes its place](Store::under). Nobody else may be using either.
pub(crate) struct Move<'a> {
    pub from: &'a Store,
    pub to: &'a Store,
    /// For weights: the pages that [their files have](Store::found_in), and that need no write.
    pub in_files: Option<&'a [usize]>,
}

impl Move<'_> {
    /// Carries out several. All RAM that they give back is free before they take any.
    pub fn all(mut moves: Vec<Self>) -> Result<()> {
        moves.retain(|one| !std::ptr::eq(one.from, one.to));
        moves.iter().try_for_each(Self::send_out)?;
        moves.iter().try_for_each(Self::bring_in)
    }

    fn send_out(&self) -> Result<()> {
        let (was, is) = (&self.from.layout, &self.to.layout);
        self.from.pager.iter().try_for_each(Pager::vacate)?;
        if let Some((from, to)) = self.from.pager.as_ref().zip(self.to.pager.as_ref()) {
            for page in was.resident_pages.max(is.resident_pages)..is.extents.len() {
                (to.checksums.at(page)).store(from.checksums.at(page).load(Acquire), Release);
            }
        }
        let send = |page| {
            let held = self.from.lock(page)?;
            // That is what a page that was never written reads as.
            let is_implied = match self.in_files {
                Some(pages) => pages.binary_search(&page).is_ok(),
                None => held.iter().all(|&byte| byte == 0),
            };
            if !is_implied && !held.is_empty() {
                let mut slot = self.to.lock_for(page, false)?;
                slot.forget_on_drop(); // So that a few slots serve, and the ring takes no RAM yet.
                slot[..held.len()].copy_from_slice(&held);
                slot.write_back()?;
            }
            Ok(0)
        };
        side_by_side(is.resident_pages..was.resident_pages, send, &mut |_| Ok(()))?;
        // SAFETY: nobody holds a page of either store, or uploads from them.
        unsafe { self.to.arena().use_only(is.resident_bytes()) };
        Ok(())
    }

    fn bring_in(&self) -> Result<()> {
        let bring = |page| {
            let mut held = self.to.lock(page)?;
            if let len_bytes @ 1.. = held.len() {
                let mut slot = self.from.lock(page)?;
                slot.forget_on_drop();
                held.copy_from_slice(&slot[..len_bytes]);
            }
            Ok(0)
        };
        let pages = self.from.layout.resident_pages..self.to.layout.resident_pages;
        side_by_side(pages, bring, &mut |_| Ok(()))
    }
}
