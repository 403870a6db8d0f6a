//! Device memory, at addresses that the host cannot read, and pinned memory.

use std::collections::BTreeMap;
use std::ptr;

use crate::backing::Backing;
use crate::machine::{Outcome, Refusal, fresh_numbers, require, violation};

const GARBAGE: u8 = 0xcd;
const POISON: u8 = 0xdd;
const OUT_OF_MEMORY: Refusal = Refusal::Status(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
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
        self.start.max(other.start) < (self.start + self.len).min(other.start + other.len)
    }
}

/// Blocks by their address.
pub struct Memory {
    blocks: BTreeMap<usize, Block>,
    live_bytes: BTreeMap<Place, usize>,
    card_bytes: usize,
    /// Whether a full card takes more, as under WSL2's driver, which puts the rest in RAM.
    spills: bool,
    spilled_bytes: usize,
    pub pin_limit_bytes: usize,
    /// Whether fresh blocks hold garbage and freed ones stay, poisoned, so that late use is
    /// harmless and seen. A model of real size cannot afford either.
    pub poisons: bool,
}

struct Block {
    place: Place,
    len: usize,
    /// None for the program's own memory, which it has registered.
    backing: Option<Backing>,
    is_freed: bool,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            blocks: BTreeMap::new(),
            live_bytes: BTreeMap::new(),
            card_bytes: 12 << 30,
            spills: false,
            spilled_bytes: 0,
            pin_limit_bytes: usize::MAX,
            poisons: true,
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A device that outlives its test must not be left with a dangling ring.
        if self.place == Place::Pinned && !self.is_freed {
            std::mem::forget(self.backing.take());
        }
    }
}

impl Memory {
    pub fn allocate(&mut self, place: Place, len: usize) -> Outcome<usize> {
        self.require_room(place, len)?;
        let mut backing = Backing::map(len).ok_or(OUT_OF_MEMORY)?;
        let start = match place {
            Place::Device(_) => {
                backing.keep_from_forks();
                fresh_numbers(len)
            }
            // Pinned memory is resident from the start.
            Place::Pinned => backing.reach(0, len).expose_provenance(),
        };
        let block = Span { start, len };
        self.insert(place, block, Some(backing));
        if self.poisons {
            self.fill(block, GARBAGE);
        }
        Ok(start)
    }

    /// Pins memory that the program has already.
    pub fn register(&mut self, block: Span) -> Outcome {
        self.require_room(Place::Pinned, block.len)?;
        require(
            self.place_of(block).is_none(),
            "the range is pinned already",
        )?;
        self.insert(Place::Pinned, block, None);
        Ok(())
    }

    fn require_room(&self, place: Place, len: usize) -> Outcome {
        require(len > 0, "an allocation of no bytes")?;
        let may_spill = self.spills && place != Place::Pinned;
        (may_spill || len <= self.free_bytes(place))
            .then_some(())
            .ok_or(OUT_OF_MEMORY)
    }

    fn insert(&mut self, place: Place, Span { start, len }: Span, backing: Option<Backing>) {
        *self.live_bytes.entry(place).or_default() += len;
        self.note_spill();
        self.blocks.insert(
            start,
            Block {
                place,
                len,
                backing,
                is_freed: false,
            },
        );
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

    /// Frees what [`Self::block_at`] found.
    pub fn free(&mut self, span: Span) {
        let block = self.blocks.get_mut(&span.start).expect("the block is live");
        block.is_freed = true;
        *self.live_bytes.entry(block.place).or_default() -= block.len;
        if self.poisons && block.backing.is_some() {
            self.fill(span, POISON);
        } else {
            self.blocks.remove(&span.start);
        }
    }

    pub fn live_bytes(&self, place: Place) -> usize {
        self.live_bytes.get(&place).copied().unwrap_or(0)
    }

    pub fn free_bytes(&self, place: Place) -> usize {
        let limit = match place {
            Place::Device(_) => self.card_bytes,
            Place::Pinned => self.pin_limit_bytes,
        };
        limit.saturating_sub(self.live_bytes(place))
    }

    pub fn card_bytes(&self) -> usize {
        self.card_bytes
    }

    pub fn resize_cards(&mut self, bytes: usize) {
        self.card_bytes = bytes;
        self.note_spill();
    }

    /// Switches WSL2's driver on or off, and starts [`Self::spilled_bytes`] anew.
    pub fn spill(&mut self, enabled: bool) {
        (self.spills, self.spilled_bytes) = (enabled, 0);
        self.note_spill();
    }

    /// The most that has lain beyond any one card since the last [`Self::spill`].
    pub fn spilled_bytes(&self) -> usize {
        self.spilled_bytes
    }

    fn note_spill(&mut self) {
        for (_, bytes) in self.live_bytes.range(..Place::Pinned) {
            let beyond_bytes = bytes.saturating_sub(self.card_bytes);
            self.spilled_bytes = self.spilled_bytes.max(beyond_bytes);
        }
    }

    /// The host's RAM that stands for device memory.
    pub fn resident_device_bytes(&self) -> usize {
        let on_devices = self
            .blocks
            .values()
            .filter(|block| block.place != Place::Pinned);
        on_devices
            .flat_map(|block| &block.backing)
            .map(Backing::resident_bytes)
            .sum()
    }

    /// The place of the live block that holds all of `span`, if one does.
    pub fn place_of(&self, span: Span) -> Option<Place> {
        let block = &self.blocks[&self.block_around(span)?];
        (!block.is_freed).then_some(block.place)
    }

    /// The span, if it lies within one live block in `place`.
    pub fn span(&self, place: Place, start: usize, len: usize) -> Outcome<Span> {
        let span = Span { start, len };
        match self
            .block_around(span)
            .map(|address| &self.blocks[&address])
        {
            Some(block) if block.is_freed => Err(violation("use after free")),
            Some(block) if block.place == place => Ok(span),
            _ if place == Place::Pinned => Err(violation("the host range is not pinned")),
            _ => Err(violation(
                "the range is not within an allocation on this device",
            )),
        }
    }

    /// Where the bytes of `span` really are. The program writes them too, so they are only ever
    /// reached through raw pointers.
    pub fn locate(&mut self, span: Span) -> Option<*mut u8> {
        let address = self.block_around(span)?;
        Some(match &mut self.blocks.get_mut(&address)?.backing {
            Some(backing) => backing.reach(span.start - address, span.len),
            None => ptr::with_exposed_provenance_mut(span.start),
        })
    }

    pub fn read(&mut self, span: Span) -> Vec<u8> {
        let mut bytes = vec![POISON; span.len];
        if let Some(start) = self.locate(span) {
            // SAFETY: the span lies within a block.
            unsafe { ptr::copy_nonoverlapping(start, bytes.as_mut_ptr(), span.len) };
        }
        bytes
    }

    pub fn write(&mut self, start: usize, bytes: &[u8]) {
        let len = bytes.len();
        if let Some(start) = self.locate(Span { start, len }) {
            // SAFETY: the span lies within a block.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, len) };
        }
    }

    pub fn fill(&mut self, span: Span, value: u8) {
        if let Some(start) = self.locate(span) {
            // SAFETY: the span lies within a block.
            unsafe { start.write_bytes(value, span.len) };
        }
    }

    pub fn copy(&mut self, from: Span, to: Span) {
        if let (Some(source), Some(target)) = (self.locate(from), self.locate(to)) {
            // SAFETY: both spans lie within blocks.
            unsafe { ptr::copy(source, target, from.len.min(to.len)) };
        }
    }

    /// The address of the block that holds all of `span`.
    fn block_around(&self, span: Span) -> Option<usize> {
        let (&address, block) = self.blocks.range(..=span.start).next_back()?;
        ((span.start - address).checked_add(span.len)? <= block.len).then_some(address)
    }
}
