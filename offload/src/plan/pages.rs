//! Cuts parameters into pages, and finds the segments that hold their elements.

use std::ops::Range;
use std::sync::Arc;

use super::{Parameter, Plan};
use crate::optim::Field;

/// Squares are summed over blocks of this length, counted from the start of their parameter.
/// Segments never split a block, so the page size cannot change the norm.
pub(crate) const BLOCK_ELEMENTS: usize = 16 << 10;
/// Bounds what is rewritten when one small tensor of a page on disk changes.
const MAX_PAGE_SEGMENTS: usize = 256;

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
    /// A moment that the optimizer does not keep is empty.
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
    /// Narrows one of the segment's byte ranges to this piece. Not for moments, which have blocks.
    pub fn narrow(&self, field: &Range<usize>) -> Range<usize> {
        let bytes = in_bytes(&self.in_segment, field.len() / self.segment.elements.len());
        field.start + bytes.start..field.start + bytes.end
    }
}

pub(crate) fn in_bytes(elements: &Range<usize>, element_bytes: usize) -> Range<usize> {
    elements.start * element_bytes..elements.end * element_bytes
}

impl Plan {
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

    /// Whether nothing follows `piece` in its page.
    pub(crate) fn ends_page(&self, piece: &Piece<'_>) -> bool {
        piece.index + 1 == self.pages[piece.segment.page].end
            && piece.in_segment.end == piece.segment.elements.len()
    }

    pub(super) fn cut_pages(&mut self, page_elements: usize) {
        let (mut room, mut last_kind) = (0, (false, false));
        for parameter in 0..self.parameters.len() {
            let (first_segment, elements) =
                (self.segments.len(), self.parameters[parameter].elements);
            let Parameter {
                trainable,
                is_in_files,
                ..
            } = self.parameters[parameter];
            let (mut start, stays_in_files) = (0, is_in_files && !trainable);
            // Or an adapter's update would write its frozen neighbours too.
            let kind = (trainable, stays_in_files);
            if elements > 0 && std::mem::replace(&mut last_kind, kind) != kind {
                room = 0;
            }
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
                    self.weights
                        .unreserved_pages
                        .extend(stays_in_files.then_some(self.pages.len()));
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
        for layout in self.layouts_mut() {
            layout.open_page();
        }
    }

    fn append_segment(&mut self, parameter: usize, elements: Range<usize>) {
        let (len, dtype) = (elements.len(), self.parameters[parameter].dtype);
        let trained = if self.parameters[parameter].trainable {
            len
        } else {
            0
        };
        let gradient_bytes = trained * self.gradient_dtype(parameter).size_bytes();
        let moments = self.moments_of(&self.parameters[parameter]);
        let [exp_avg_bytes, exp_avg_sq_bytes] =
            [Field::ExpAvg, Field::ExpAvgSq].map(|field| match moments.contains(&field) {
                true => self.moment_format.size_bytes(trained),
                false => 0,
            });
        let page = self.pages.len() - 1;
        self.pages[page].end += 1;
        Arc::make_mut(&mut self.segments).push(Segment {
            parameter,
            page,
            elements,
            weights: self.weights.append(len * dtype.size_bytes()),
            gradients: self.gradients.append(gradient_bytes),
            master_extra: self.state.append(trained * dtype.master_extra_bytes()),
            exp_avg: self.state.append(exp_avg_bytes),
            exp_avg_sq: self.state.append(exp_avg_sq_bytes),
        });
    }
}
