//! Device memory, at addresses that the host cannot read, and pinned memory.

use std::collections::BTreeMap;
use std::ptr;

use crate::machine::{Outcome, Refusal, fresh_numbers, require, violation};

const GARBAGE: u8 = 0xcd;
const POISON: u8 = 0xdd;
const DEVICE_BYTES: usize = 12 << 30;
const OUT_OF_MEMORY: Refusal = Refusal::Status(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Device(usize),
    Pinned,
}

#[derive(Clone, Copy)]
pub struct Span {
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.start + other.len && other.start < self.start + self.len
    }
}

/// Blocks by their address. Freed ones stay, poisoned, so that late use is harmless and seen.
#[derive(Default)]
pub struct Memory {
    blocks: BTreeMap<usize, Block>,
    pub pin_limit_bytes: Option<usize>,
}

struct Block {
    place: Place,
    len: usize,
    /// Where the bytes really are. The program writes pinned ones too, so they are only ever
    /// reached through raw pointers.
    backing: usize,
    storage: Vec<u8>,
    is_freed: bool,
}

impl Drop for Block {
    fn drop(&mut self) {
        // A device that outlives its test must not be left with a dangling ring.
        if self.place == Place::Pinned && !self.is_freed {
            std::mem::take(&mut self.storage).leak();
        }
    }
}

impl Memory {
    pub fn allocate(&mut self, place: Place, len: usize) -> Outcome<usize> {
        require(len > 0, "an allocation of no bytes")?;
        let limit = match place {
            Place::Device(_) => DEVICE_BYTES,
            Place::Pinned => self.pin_limit_bytes.unwrap_or(usize::MAX),
        };
        if self.live_bytes(place).saturating_add(len) > limit {
            return Err(OUT_OF_MEMORY);
        }
        let mut storage = vec![GARBAGE; len + 256];
        let backing = storage
            .as_mut_ptr()
            .expose_provenance()
            .next_multiple_of(256);
        let address = match place {
            Place::Device(_) => fresh_numbers(len),
            Place::Pinned => backing,
        };
        self.blocks.insert(
            address,
            Block {
                place,
                len,
                backing,
                storage,
                is_freed: false,
            },
        );
        Ok(address)
    }

    /// The whole of the live block that starts at `address`.
    pub fn block_at(&self, place: Place, address: usize) -> Outcome<Span> {
        let block = self
            .blocks
            .get(&address)
            .filter(|block| block.place == place && !block.is_freed);
        let block = block.ok_or_else(|| violation("no such allocation here, or freed already"))?;
        Ok(Span {
            start: address,
            len: block.len,
        })
    }

    pub fn free(&mut self, block: Span) {
        self.write(block.start, &vec![POISON; block.len]);
        self.blocks
            .entry(block.start)
            .and_modify(|block| block.is_freed = true);
    }

    pub fn live_bytes(&self, place: Place) -> usize {
        let live = self
            .blocks
            .values()
            .filter(|block| block.place == place && !block.is_freed);
        live.map(|block| block.len).sum()
    }

    /// The span, if it lies within one live block in `place`.
    pub fn span(&self, place: Place, start: usize, len: usize) -> Outcome<Span> {
        let span = Span { start, len };
        match self.find(span) {
            Some((block, _)) if block.is_freed => Err(violation("use after free")),
            Some((block, _)) if block.place == place => Ok(span),
            _ if place == Place::Pinned => Err(violation("the host range is not pinned")),
            _ => Err(violation(
                "the range is not within an allocation on this device",
            )),
        }
    }

    pub fn read(&self, span: Span) -> Vec<u8> {
        let mut bytes = vec![POISON; span.len];
        if let Some((_, start)) = self.find(span) {
            // SAFETY: the span lies within a block's storage.
            unsafe { ptr::copy_nonoverlapping(start, bytes.as_mut_ptr(), span.len) };
        }
        bytes
    }

    pub fn write(&mut self, start: usize, bytes: &[u8]) {
        let len = bytes.len();
        if let Some((_, start)) = self.find(Span { start, len }) {
            // SAFETY: the span lies within a block's storage.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, len) };
        }
    }

    fn find(&self, span: Span) -> Option<(&Block, *mut u8)> {
        let (address, block) = self.blocks.range(..=span.start).next_back()?;
        let offset = span.start - address;
        let fits = offset.checked_add(span.len)? <= block.len;
        fits.then(|| {
            (
                block,
                ptr::with_exposed_provenance_mut(block.backing + offset),
            )
        })
    }
}
