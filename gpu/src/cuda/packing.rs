//! Cuts large buffers and gathers small ones, so that they fill ring slots.

use std::ops::Range;

use crate::CHUNK_ALIGN_BYTES;

/// A cache line, and the widest SIMD load.
const PART_ALIGN_BYTES: usize = 64;

/// Some bytes of one buffer, and their place in a slot.
pub(super) struct Part {
    pub buffer: usize,
    pub bytes: Range<usize>,
    pub slot_offset_bytes: usize,
}

/// The parts of each slot in turn. `slot_bytes` is a multiple of [`CHUNK_ALIGN_BYTES`].
pub(super) fn pack(lengths: impl Iterator<Item = usize>, slot_bytes: usize) -> Vec<Vec<Part>> {
    let mut slots = Vec::new();
    let mut parts = Vec::new();
    let mut used_bytes = 0;
    for (buffer, len_bytes) in lengths.enumerate() {
        let mut start = 0;
        while start < len_bytes {
            let room = slot_bytes - used_bytes;
            let end = if len_bytes - start <= room {
                len_bytes
            } else {
                start + room - room % CHUNK_ALIGN_BYTES
            };
            if end == start {
                slots.push(std::mem::take(&mut parts));
                used_bytes = 0;
                continue;
            }
            parts.push(Part {
                buffer,
                bytes: start..end,
                slot_offset_bytes: used_bytes,
            });
            used_bytes += (end - start).next_multiple_of(PART_ALIGN_BYTES);
            start = end;
        }
    }
    if !parts.is_empty() {
        slots.push(parts);
    }
    slots
}
