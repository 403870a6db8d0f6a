//! The pages of one kind of data, and how many of them stay in RAM.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::SECTOR_BYTES;

const CACHE_LINE_BYTES: usize = 64;
/// 2^64 over the golden ratio.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Where a page that is not resident lies.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct DiskPage {
    /// Which of its layout's files has it.
    pub drive: usize,
    pub offset_bytes: u64,
    pub len_bytes: usize,
    pub is_reserved: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Layout {
    /// Back to back, so that a resident parameter's weights are one contiguous tensor.
    pub extents: Vec<Range<usize>>,
    pub resident_pages: usize,
    pub ring_slots: usize,
    /// Whether values for its pages on disk wait in RAM of their own, as those of gradients do.
    pub is_staged: bool,
    /// In order, the pages of frozen weights that a model's files hold. Few are ever written, so
    /// on disk they lie past the end of their file, which grows for one that is.
    pub unreserved_pages: Vec<usize>,
}

impl Layout {
    pub(super) fn open_page(&mut self) {
        let end = self.total_bytes();
        self.extents.push(end..end);
    }

    /// Appends a field to the open page, and returns its range there.
    pub(super) fn append(&mut self, bytes: usize) -> Range<usize> {
        let extent = self.extents.last_mut().expect("a page is open");
        let start = extent.len();
        extent.end += bytes.next_multiple_of(CACHE_LINE_BYTES);
        start..start + bytes
    }

    fn total_bytes(&self) -> usize {
        self.extents.last().map_or(0, |extent| extent.end)
    }

    pub fn resident_bytes(&self) -> usize {
        self.extents[..self.resident_pages]
            .last()
            .map_or(0, |extent| extent.end)
    }

    /// The sizes on disk of the pages that are not resident.
    pub fn swapped_page_bytes(&self) -> impl Iterator<Item = usize> {
        let swapped = self.extents[self.resident_pages..].iter();
        swapped.map(|extent| extent.len().next_multiple_of(SECTOR_BYTES))
    }

    /// Deals those pages over a file on each of `drives`, and returns the files' sizes too.
    ///
    /// Not in turn: the journal rewrites every fourth page, and those would all meet on one of two
    /// drives. Steps of the golden ratio spread any such series evenly.
    pub fn dealt_over(&self, drives: usize) -> (Vec<DiskPage>, Vec<u64>) {
        let pages = self.swapped_page_bytes().enumerate();
        let pages = pages.map(|(index, len_bytes)| DiskPage {
            drive: ((((index as u64).wrapping_mul(GOLDEN) >> 32) * drives as u64) >> 32) as usize,
            offset_bytes: 0,
            len_bytes,
            is_reserved: (self.unreserved_pages)
                .binary_search(&(self.resident_pages + index))
                .is_err(),
        });
        let (mut pages, mut ends) = (pages.collect::<Vec<_>>(), vec![0; drives]);
        let [sizes, _] = [true, false].map(|is_reserved| {
            for page in pages
                .iter_mut()
                .filter(|page| page.is_reserved == is_reserved)
            {
                page.offset_bytes = ends[page.drive];
                ends[page.drive] += page.len_bytes as u64;
            }
            ends.clone()
        });
        (pages, sizes)
    }

    /// The part of [`disk_bytes`](Self::disk_bytes) that takes no room in a swap file.
    pub fn unreserved_bytes(&self) -> u64 {
        let swapped = (self.unreserved_pages.iter()).filter(|&&page| page >= self.resident_pages);
        let bytes = swapped.map(|&page| self.extents[page].len().next_multiple_of(SECTOR_BYTES));
        bytes.sum::<usize>() as u64
    }

    pub fn slot_bytes(&self) -> usize {
        self.swapped_page_bytes().max().unwrap_or(0)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.swapped_page_bytes().sum::<usize>() as u64
    }

    pub fn staging_bytes(&self) -> usize {
        usize::from(self.is_staged) * self.ring_slots * self.slot_bytes()
    }

    pub(super) fn ram_bytes(&self) -> usize {
        self.resident_bytes() + self.ring_slots * self.slot_bytes() + self.staging_bytes()
    }

    pub(super) fn keep_resident(&mut self) {
        (self.resident_pages, self.ring_slots) = (self.extents.len(), 0);
    }

    pub(super) fn swap_out(&mut self, ring_slots: usize) {
        (self.resident_pages, self.ring_slots) = (0, ring_slots.min(self.extents.len()));
        if self.total_bytes() == 0 {
            self.keep_resident(); // It gets no file.
        }
    }

    pub(super) fn fits_in_ram_with(&self, spare_bytes: usize) -> bool {
        self.total_bytes() <= self.ram_bytes() + spare_bytes
    }

    /// Spends up to `spare_bytes` more on keeping pages of a swapped-out layout in RAM.
    pub(super) fn grow(&mut self, spare_bytes: usize) {
        if self.fits_in_ram_with(spare_bytes) {
            self.keep_resident();
        } else {
            self.resident_pages = self.extents.partition_point(|page| page.end <= spare_bytes);
        }
    }
}
