//! The pages of one kind of data, and how many of them stay in RAM.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::SECTOR_BYTES;

const CACHE_LINE_BYTES: usize = 64;
/// 2^64 over the golden ratio.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// A page's place on disk. One that has none has no length.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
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
    /// The most that a later plan may keep in RAM.
    pub most_resident_bytes: usize,
    /// Of any page.
    longest_bytes: usize,
    /// The places that an earlier plan has given its pages, and the number of their files.
    inherited: (Vec<DiskPage>, usize),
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
        self.longest_bytes = self.longest_bytes.max(extent.len());
        start..start + bytes
    }

    pub(super) fn total_bytes(&self) -> usize {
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

    /// Leaves the pages the places that they have in `earlier`, which has that many `files`. Those
    /// that come to RAM keep theirs for their return, unless all do.
    pub fn inherit(&mut self, earlier: &Self, files: usize) {
        self.inherited = match files > 0 && self.disk_bytes() > 0 {
            true => (earlier.places_in(files), files),
            false => Default::default(),
        };
    }

    pub fn inherited_files(&self) -> usize {
        self.inherited.1
    }

    /// Every page's place in that many `files`, of which the inherited ones come first.
    pub fn places_in(&self, files: usize) -> Vec<DiskPage> {
        self.dealt_over(files - self.inherited_files()).0
    }

    /// The pages on disk that have inherited no place, each with the one that it wants.
    pub fn unplaced(&self) -> impl Iterator<Item = (usize, DiskPage)> {
        let pages = (self.resident_pages..).zip(self.swapped_page_bytes());
        pages.filter_map(|(page, len_bytes)| {
            let is_reserved = self.unreserved_pages.binary_search(&page).is_err();
            let had = self.inherited.0.get(page).copied().unwrap_or_default();
            let wanted = DiskPage {
                len_bytes,
                is_reserved,
                ..DiskPage::default()
            };
            let suits = had.len_bytes == len_bytes && had.is_reserved >= is_reserved;
            (len_bytes > 0 && !suits).then_some((page, wanted))
        })
    }

    /// Deals those pages over a new file on each of `drives`. Returns every page's place, and the
    /// new files' sizes.
    ///
    /// Not in turn: the journal rewrites every fourth page, and those would all meet on one of two
    /// drives. Steps of the golden ratio spread any such series evenly.
    pub fn dealt_over(&self, drives: usize) -> (Vec<DiskPage>, Vec<u64>) {
        let (mut places, mut ends) = (self.inherited.0.clone(), vec![0; drives]);
        places.resize(self.extents.len(), DiskPage::default());
        let [sizes, _] = [true, false].map(|is_reserved| {
            for (page, mut place) in self.unplaced() {
                if place.is_reserved == is_reserved {
                    let turn = ((page - self.resident_pages) as u64).wrapping_mul(GOLDEN) >> 32;
                    let drive = ((turn * drives as u64) >> 32) as usize;
                    (place.drive, place.offset_bytes) =
                        (self.inherited_files() + drive, ends[drive]);
                    ends[drive] += place.len_bytes as u64;
                    places[page] = place;
                }
            }
            ends.clone()
        });
        (places, sizes)
    }

    /// The room that its files have set aside, also for pages that are in RAM for now.
    pub fn reserved_bytes(&self) -> u64 {
        reserved_bytes_of(self.inherited.0.iter().copied()) + self.added_bytes()
    }

    /// The part of that which new files must set aside.
    pub fn added_bytes(&self) -> u64 {
        reserved_bytes_of(self.unplaced().map(|(_, place)| place))
    }

    pub fn has_tiers_of(&self, other: &Self) -> bool {
        (self.resident_pages, &self.extents) == (other.resident_pages, &other.extents)
    }

    /// The part of [`disk_bytes`](Self::disk_bytes) that takes no room in a swap file.
    pub fn unreserved_bytes(&self) -> u64 {
        let swapped = (self.unreserved_pages.iter()).filter(|&&page| page >= self.resident_pages);
        let bytes = swapped.map(|&page| self.extents[page].len().next_multiple_of(SECTOR_BYTES));
        bytes.sum::<usize>() as u64
    }

    pub fn slot_bytes(&self) -> usize {
        // Planning asks often, and one of the first pages is usually as long as any.
        let most_bytes = self.longest_bytes.next_multiple_of(SECTOR_BYTES);
        let found = self.swapped_page_bytes().find(|&bytes| bytes == most_bytes);
        found
            .or_else(|| self.swapped_page_bytes().max())
            .unwrap_or(0)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.swapped_page_bytes().sum::<usize>() as u64
    }

    pub fn staging_bytes(&self) -> usize {
        match self.is_staged {
            true => self.ring_slots * self.slot_bytes(),
            false => 0,
        }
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

fn reserved_bytes_of(places: impl Iterator<Item = DiskPage>) -> u64 {
    let reserved = places.filter(|place| place.is_reserved);
    reserved.map(|place| place.len_bytes as u64).sum()
}
