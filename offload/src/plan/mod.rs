//! Where every byte goes: a pure function of the parameters and the settings.
//!
//! Parameters are cut into segments, and consecutive segments form a page. Each page has an
//! extent in three layouts: optimizer state, gradients and weights. A layout keeps its first pages
//! in RAM and the rest in the swap file, behind a ring of page-sized slots.

#[cfg(test)]
mod tests;

use std::ops::Range;

use offramp_simd::Dtype;

use crate::error::{Bytes, Error, Result};
use crate::settings::{Parameter, Settings};

/// Squares are summed over blocks of this length, counted from the start of their parameter.
/// Segments never split a block, so the page size cannot change the norm.
pub(crate) const BLOCK_ELEMENTS: usize = 16 << 10;
/// `O_DIRECT` needs offsets, lengths and buffers on this boundary.
pub(crate) const SECTOR_BYTES: usize = 4096;

const MAX_PAGE_ELEMENTS: usize = 512 << 10;
/// Bounds what is rewritten when one small tensor of a page on disk changes.
const MAX_PAGE_SEGMENTS: usize = 256;
const MAX_RING_SLOTS: usize = 16;
const MIN_RING_SLOTS: usize = 2;
/// Weight, gradient, master and moments at their widest.
const MAX_ELEMENT_BYTES: usize = 18;
const CACHE_LINE_BYTES: usize = 64;
/// Far beyond any machine, and small enough that no size computed from it overflows.
const MAX_TOTAL_ELEMENTS: usize = 1 << 40;

/// A run of one parameter's elements, with its byte ranges inside its page's three extents.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub parameter: usize,
    pub page: usize,
    pub elements: Range<usize>,
    pub weights: Range<usize>,
    pub gradients: Range<usize>,
    /// What the fp32 master needs beyond the weight: nothing, a remainder, or all of it.
    pub master_extra: Range<usize>,
    pub exp_avg: Range<usize>,
    pub exp_avg_sq: Range<usize>,
}

/// The part of a segment that a range of its parameter covers.
pub(crate) struct Piece<'a> {
    pub index: usize,
    pub segment: &'a Segment,
    /// Elements, counted from the segment's start.
    pub in_segment: Range<usize>,
    /// The same elements, counted from the range's start.
    pub in_range: Range<usize>,
}

impl Piece<'_> {
    /// Narrows one of the segment's byte ranges to this piece.
    pub fn narrow(&self, field: &Range<usize>) -> Range<usize> {
        let bytes = in_bytes(&self.in_segment, field.len() / self.segment.elements.len());
        field.start + bytes.start..field.start + bytes.end
    }
}

pub(crate) fn in_bytes(elements: &Range<usize>, element_bytes: usize) -> Range<usize> {
    elements.start * element_bytes..elements.end * element_bytes
}

/// The pages of one kind of data, and their tier.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout {
    /// Back to back, so that a resident parameter's weights are one contiguous tensor.
    pub extents: Vec<Range<usize>>,
    pub resident_pages: usize,
    pub ring_slots: usize,
}

impl Layout {
    fn open_page(&mut self) {
        let end = self.total_bytes();
        self.extents.push(end..end);
    }

    /// Appends a field to the open page, and returns its range there.
    fn append(&mut self, bytes: usize) -> Range<usize> {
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

    pub fn slot_bytes(&self) -> usize {
        self.swapped_page_bytes().max().unwrap_or(0)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.swapped_page_bytes().sum::<usize>() as u64
    }

    fn ram_bytes(&self) -> usize {
        self.resident_bytes() + self.ring_slots * self.slot_bytes()
    }

    fn keep_resident(&mut self) {
        (self.resident_pages, self.ring_slots) = (self.extents.len(), 0);
    }

    fn swap_out(&mut self, ring_slots: usize) {
        (self.resident_pages, self.ring_slots) = (0, ring_slots.min(self.extents.len()));
    }

    /// Spends up to `spare_bytes` more on keeping pages of a swapped-out layout in RAM.
    fn grow(&mut self, spare_bytes: usize) {
        if self.total_bytes() <= self.ram_bytes() + spare_bytes {
            self.keep_resident();
        } else {
            self.resident_pages = self.extents.partition_point(|page| page.end <= spare_bytes);
        }
    }
}

/// The place of every parameter's weights, gradient and optimizer state.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) segments: Vec<Segment>,
    /// For each page, its range of `segments`.
    pub(crate) pages: Vec<Range<usize>>,
    pub(crate) state: Layout,
    pub(crate) gradients: Layout,
    pub(crate) weights: Layout,
    segments_of: Vec<Range<usize>>,
    gradient_dtype: Option<Dtype>,
    overhead_bytes: usize,
}

impl Plan {
    /// Plans `parameters`, given in forward order, beside a device's `pinned_bytes`.
    ///
    /// Fails, with the figures, when they cannot fit `settings.host_memory_bytes`.
    pub fn new(
        parameters: Vec<Parameter>,
        settings: &Settings,
        pinned_bytes: usize,
    ) -> Result<Self> {
        let elements = parameters
            .iter()
            .map(|p| p.elements)
            .fold(0, usize::saturating_add);
        if elements > MAX_TOTAL_ELEMENTS {
            return Err(Error::Invalid(format!(
                "{elements} parameters are too many for one engine"
            )));
        }
        let budget = settings.host_memory_bytes.map(|bytes| bytes as usize);
        // Under a tight cap the rings shrink to about an eighth of it: first pages, then slots.
        let ring_elements = budget.unwrap_or(usize::MAX) / 8 / MAX_ELEMENT_BYTES;
        let page_blocks = ring_elements / MAX_RING_SLOTS / BLOCK_ELEMENTS;
        let page_elements = (page_blocks * BLOCK_ELEMENTS).clamp(BLOCK_ELEMENTS, MAX_PAGE_ELEMENTS);
        let ring_slots = (ring_elements / page_elements).clamp(MIN_RING_SLOTS, MAX_RING_SLOTS);

        let mut plan = Plan {
            parameters,
            gradient_dtype: settings.gradient_dtype,
            overhead_bytes: pinned_bytes + elements / BLOCK_ELEMENTS * size_of::<f64>(),
            ..Plan::default()
        };
        plan.cut_pages(page_elements);
        plan.choose_tiers(settings.swap_folder.is_some(), budget, ring_slots)?;
        Ok(plan)
    }

    /// The RAM that an engine with this plan holds.
    pub fn host_bytes(&self) -> u64 {
        (self.overhead_bytes + self.layouts().map(Layout::ram_bytes).sum::<usize>()) as u64
    }

    /// The size of its swap file.
    pub fn disk_bytes(&self) -> u64 {
        self.layouts().map(Layout::disk_bytes).sum()
    }

    /// The parameters that were planned.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The type that a parameter's gradients add up in.
    pub fn gradient_dtype(&self, parameter: usize) -> Dtype {
        self.gradient_dtype
            .unwrap_or(self.parameters[parameter].dtype)
    }

    pub(crate) fn segments_of(&self, parameter: usize) -> &[Segment] {
        &self.segments[self.segments_of[parameter].clone()]
    }

    pub(crate) fn segments_in(&self, page: usize) -> &[Segment] {
        &self.segments[self.pages[page].clone()]
    }

    /// The pieces that make up `len` elements of a parameter from `start` on.
    pub(crate) fn pieces(
        &self,
        parameter: usize,
        start: usize,
        len: usize,
    ) -> impl Iterator<Item = Piece<'_>> {
        let all = self.segments_of[parameter].clone();
        let before = self
            .segments_of(parameter)
            .partition_point(|s| s.elements.end <= start);
        (all.start + before..all.end).map_while(move |index| {
            let segment = &self.segments[index];
            let origin = segment.elements.start;
            let (from, to) = (origin.max(start), segment.elements.end.min(start + len));
            (from < to).then(|| Piece {
                index,
                segment,
                in_segment: from - origin..to - origin,
                in_range: from - start..to - start,
            })
        })
    }

    fn layouts(&self) -> impl Iterator<Item = &Layout> {
        [&self.state, &self.gradients, &self.weights].into_iter()
    }

    fn cut_pages(&mut self, page_elements: usize) {
        let mut room = 0;
        for parameter in 0..self.parameters.len() {
            let (first_segment, elements) =
                (self.segments.len(), self.parameters[parameter].elements);
            let mut start = 0;
            while start < elements {
                let left = elements - start;
                let len = if left <= room {
                    left
                } else {
                    room - room % BLOCK_ELEMENTS
                };
                if len == 0
                    || self
                        .pages
                        .last()
                        .is_some_and(|page| page.len() == MAX_PAGE_SEGMENTS)
                {
                    self.open_page();
                    room = page_elements;
                    continue;
                }
                self.append_segment(parameter, start..start + len);
                (start, room) = (start + len, room - len);
            }
            self.segments_of.push(first_segment..self.segments.len());
        }
    }

    fn open_page(&mut self) {
        self.pages.push(self.segments.len()..self.segments.len());
        for layout in [&mut self.state, &mut self.gradients, &mut self.weights] {
            layout.open_page();
        }
    }

    fn append_segment(&mut self, parameter: usize, elements: Range<usize>) {
        let (len, dtype) = (elements.len(), self.parameters[parameter].dtype);
        let gradient_bytes = len * self.gradient_dtype(parameter).size_bytes();
        let page = self.pages.len() - 1;
        self.pages[page].end += 1;
        self.segments.push(Segment {
            parameter,
            page,
            elements,
            weights: self.weights.append(len * dtype.size_bytes()),
            gradients: self.gradients.append(gradient_bytes),
            master_extra: self.state.append(len * dtype.master_extra_bytes()),
            exp_avg: self.state.append(len * size_of::<f32>()),
            exp_avg_sq: self.state.append(len * size_of::<f32>()),
        });
    }

    fn choose_tiers(
        &mut self,
        has_swap: bool,
        budget: Option<usize>,
        ring_slots: usize,
    ) -> Result<()> {
        self.weights.keep_resident();
        self.gradients.keep_resident();
        if has_swap {
            self.state.swap_out(ring_slots);
        } else {
            self.state.keep_resident();
        }
        let Some(budget) = budget else { return Ok(()) };
        if has_swap {
            self.state
                .grow(budget.saturating_sub(self.host_bytes() as usize));
        }
        if self.host_bytes() <= budget as u64 {
            return Ok(());
        }
        let remedy = if has_swap {
            "Raise it"
        } else {
            "Raise it, or set zero_optimization.offload_optimizer.device to \"nvme\""
        };
        Err(Error::Invalid(format!(
            "offramp.host_memory is {}, but this job needs {}: {} for weights, {} for gradients \
             and {} for optimizer state. {remedy}",
            Bytes(budget as u64),
            Bytes(self.host_bytes()),
            Bytes(self.weights.ram_bytes() as u64),
            Bytes(self.gradients.ram_bytes() as u64),
            Bytes(self.state.ram_bytes() as u64),
        )))
    }
}
