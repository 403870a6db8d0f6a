//! Which blocks have a slot on the device, which are fetched ahead, and which leave for them.
//!
//! The order that it has seen only decides what comes early. A block that comes out of order is
//! fetched then, which costs time and nothing else.

use std::collections::{BTreeSet, HashMap};

use super::order::Order;
use super::room::{Gauge, Room, Sighting};

/// Visits in a row that show a block to be used in chunks. A tied head has up to three anyway.
const CHUNKED_VISITS: usize = 4;
/// A block this much smaller, such as a bias, does not end such a run.
const COMPANION_SHARE: usize = 64;

/// The part of the device of those engines whose configs set the same bound.
#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    /// The most that their blocks may take. Those in use always fit.
    pub bound_bytes: usize,
    /// What they may take before anything is known of the passes.
    pub floor_bytes: usize,
    /// How much is fetched before it is needed.
    pub ahead_bytes: usize,
}

/// The circumstances in which blocks are entered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Visit {
    /// Whether a backward is running.
    pub is_backward: bool,
    /// Whether operators record a graph.
    pub has_gradients: bool,
    /// The size of the module's input, which tells a larger batch. Zero if there is none.
    pub input_elements: usize,
    /// None on a device whose allocator keeps no accounts.
    pub gauge: Option<Gauge>,
}

/// What the caller has to do, in the order given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// Frees the slot of this block.
    Evict(usize),
    /// Has the allocator give its unused memory back to the driver.
    Trim,
    /// Starts to fill a slot.
    Fetch {
        /// Whose slot it then is.
        block: usize,
        /// The block whose slot it takes, which may be itself. Without one, a slot is allocated.
        from: Option<usize>,
        /// Whether a new slot should lie where activations cannot settle in it once it is freed.
        is_apart: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Nothing,
    /// A slot, with weights that have changed since. If only a few have, it is worth keeping.
    Stale {
        is_worthless: bool,
    },
    /// Weights that have not been used yet.
    Ahead,
    Used,
}

const WORTHLESS: Holds = Holds::Stale { is_worthless: true };

struct Block {
    share: usize,
    size_bytes: usize,
    /// Blocks with the same can use each other's slots.
    shape: usize,
    is_on_disk: bool,
    holds: Holds,
    /// Of its slot.
    is_apart: bool,
    is_chunked: bool,
    users: usize,
    last_visit: u64,
    /// How many visits away its next one is, as of the visit with this number.
    distance: (u64, usize),
}

/// The cache of one device. Numbers that it has not given out make its methods panic.
#[derive(Default)]
pub struct Schedule {
    /// Each with the bytes that it holds.
    shares: HashMap<usize, (Share, usize)>,
    blocks: Vec<Block>,
    held: BTreeSet<usize>,
    model_bytes: usize,
    order: Order,
    room: Room,
    gauge: Option<Gauge>,
    visits: u64,
    /// The blocks and the direction of the last visit.
    latest: (Vec<usize>, bool),
    /// The latest block, and how often it has come in a row.
    run: Option<(usize, usize)>,
}

impl Schedule {
    /// Adds or changes the share with this number.
    pub fn set_share(&mut self, number: usize, share: Share) {
        self.shares.entry(number).or_default().0 = share;
    }

    /// Returns the number of a new block.
    pub fn add(&mut self, share: usize, size_bytes: usize, shape: usize) -> usize {
        self.shares.entry(share).or_default();
        self.model_bytes += size_bytes;
        self.blocks.push(Block {
            share,
            size_bytes,
            shape,
            is_on_disk: false,
            holds: Holds::Nothing,
            is_apart: false,
            is_chunked: false,
            users: 0,
            last_visit: 0,
            distance: (0, 0),
        });
        self.blocks.len() - 1
    }

    /// Blocks that would come from a disk have first claim on the slots.
    pub fn set_on_disk(&mut self, block: usize, is_on_disk: bool) {
        self.blocks[block].is_on_disk = is_on_disk;
    }

    /// Hears that a block has gone for good, with its engine.
    pub fn remove(&mut self, block: usize) {
        self.set(block, Holds::Nothing);
        self.model_bytes -= std::mem::take(&mut self.blocks[block].size_bytes);
    }

    /// Hears that a block has no slot, whatever was asked for.
    pub fn note_absent(&mut self, block: usize) {
        self.set(block, Holds::Nothing);
    }

    /// Hears that a block's weights have changed: most of them, or only a few, such as adapters.
    pub fn note_stale(&mut self, block: usize, is_worthless: bool) {
        if self.blocks[block].holds != Holds::Nothing {
            self.set(block, Holds::Stale { is_worthless });
        }
    }

    /// Hears of a step.
    pub fn restart(&mut self) {
        self.order.restart();
        self.latest.0.clear();
        self.run = None;
    }

    /// Hears that passes of another model begin or have ended, so that they must be watched anew.
    pub fn forget_passes(&mut self) {
        self.room.forget();
    }

    /// Of one share, or of all.
    pub fn held_bytes(&self, share: Option<usize>) -> usize {
        let shares = self.shares.iter();
        let chosen = shares.filter(|(number, _)| share.is_none_or(|share| share == **number));
        chosen.map(|(_, (_, held_bytes))| held_bytes).sum()
    }

    /// Gives `blocks` slots, which they keep until [`leave`](Self::leave), and fetches ahead.
    pub fn enter(&mut self, blocks: &[usize], visit: Visit) -> Vec<Move> {
        let trims = self.note_visit(blocks, visit);
        let mut moves = Vec::new();
        // The driver gets memory back only in large pieces, and any one slot may hold such a piece.
        if trims && self.held_bytes(None) > self.room.floor_bytes {
            let is_idle = |at: &usize| self.blocks[*at].users == usize::from(blocks.contains(at));
            for idle in self
                .held
                .iter()
                .copied()
                .filter(is_idle)
                .collect::<Vec<_>>()
            {
                self.set(idle, Holds::Nothing);
                moves.push(Move::Evict(idle));
            }
        }
        while let Some(victim) = self
            .excess(None)
            .and_then(|from| self.victim(from, None, 0))
        {
            self.set(victim, Holds::Nothing);
            moves.push(Move::Evict(victim));
        }
        moves.extend(trims.then_some(Move::Trim));
        for &block in blocks {
            let is_in_use = self.blocks[block].users > 1;
            match self.blocks[block].holds {
                Holds::Stale { .. } if is_in_use => continue,
                Holds::Nothing | Holds::Stale { .. } => _ = self.fetch(block, None, &mut moves),
                Holds::Ahead | Holds::Used => {}
            }
            self.set(block, Holds::Used);
        }
        if let Some(&block) = blocks.first() {
            self.fetch_ahead(self.shares[&self.blocks[block].share].0, &mut moves);
        }
        moves
    }

    /// Returns those of `blocks` that are too large to stay, and must be evicted now.
    pub fn leave(&mut self, blocks: &[usize]) -> Vec<usize> {
        let most_bytes = (self.gauge).map_or(usize::MAX, |gauge| gauge.capacity_bytes / 4);
        let mut crowding = Vec::new();
        for &number in blocks {
            let block = &mut self.blocks[number];
            block.users = block.users.saturating_sub(1);
            if block.users == 0 && block.size_bytes > most_bytes && !block.is_chunked {
                self.set(number, Holds::Nothing);
                crowding.push(number);
            }
        }
        crowding
    }

    /// Returns all blocks that have a slot and are not in use, which must be evicted now.
    pub fn empty(&mut self) -> Vec<usize> {
        let unused = self.held.iter().filter(|&&at| self.blocks[at].users == 0);
        let unused: Vec<_> = unused.copied().collect();
        unused.iter().for_each(|&at| self.set(at, Holds::Nothing));
        unused
    }

    /// Returns whether the allocator should be trimmed.
    fn note_visit(&mut self, blocks: &[usize], visit: Visit) -> bool {
        let is_new = self.latest.0 != blocks || self.latest.1 != visit.is_backward;
        blocks.clone_into(&mut self.latest.0);
        self.latest.1 = visit.is_backward;
        self.visits += 1;
        let mut visited_bytes = 0;
        for &number in blocks {
            let is_further_chunk = self.extend_run(number);
            let block = &mut self.blocks[number];
            (block.users, block.last_visit) = (block.users + 1, self.visits);
            // Chunks would make the order lead in a circle.
            if is_new && !is_further_chunk {
                self.order.visit(number, visit.is_backward);
                visited_bytes += block.size_bytes;
            }
        }
        for (distance, (number, _)) in self.order.expected().enumerate() {
            let known = &mut self.blocks[number].distance;
            if known.0 != self.visits {
                *known = (self.visits, distance);
            }
        }
        let floors = self.shares.values().map(|(share, _)| share.floor_bytes);
        self.gauge = visit.gauge;
        let (Some(gauge), Some(&block)) = (visit.gauge, blocks.first()) else {
            self.room.limit_bytes = floors.fold(0, usize::saturating_add);
            return false;
        };
        self.room.observe(&Sighting {
            gauge,
            block,
            input_elements: visit.input_elements,
            trains: visit.has_gradients || visit.is_backward,
            visited_bytes,
            model_bytes: self.model_bytes,
            held_bytes: self.held_bytes(None),
            floor_bytes: floors.max().unwrap_or(0),
        })
    }

    /// Returns whether the block belongs to a run of chunks that has begun already.
    fn extend_run(&mut self, number: usize) -> bool {
        let size_bytes = self.blocks[number].size_bytes;
        match &mut self.run {
            Some((block, visits)) if *block == number => {
                *visits += 1;
                self.blocks[number].is_chunked |= *visits >= CHUNKED_VISITS;
                *visits >= CHUNKED_VISITS
            }
            Some((block, visits))
                if size_bytes < self.blocks[*block].size_bytes / COMPANION_SHARE =>
            {
                *visits >= CHUNKED_VISITS
            }
            _ => {
                self.run = Some((number, 1));
                false
            }
        }
    }

    fn fetch_ahead(&mut self, share: Share, moves: &mut Vec<Move>) {
        let expected = self.order.expected();
        let mut coming = expected.take_while(|&(_, is_this_step)| is_this_step);
        let (mut wanted, mut ahead_bytes) = (Vec::new(), 0);
        while ahead_bytes < share.ahead_bytes
            && let Some((number, _)) = coming.next()
        {
            let block = &self.blocks[number];
            if block.holds != Holds::Used && block.users == 0 && !wanted.contains(&number) {
                ahead_bytes += block.size_bytes;
                wanted.push(number);
            }
        }
        drop(coming);
        for number in wanted {
            let block = &self.blocks[number];
            let is_lacking = block.holds != Holds::Ahead && block.size_bytes > 0;
            if is_lacking && !self.fetch(number, Some(block.distance.1), moves) {
                return;
            }
        }
    }

    /// A fetch ahead, of a block at this `distance`, takes no slot from one that is needed sooner.
    /// It returns false instead.
    fn fetch(&mut self, block: usize, distance: Option<usize>, moves: &mut Vec<Move>) -> bool {
        let mut from = matches!(self.blocks[block].holds, Holds::Stale { .. }).then_some(block);
        let mut victims = Vec::new();
        while let Some(share) = self.excess(Some(block)).filter(|_| from.is_none()) {
            match self.victim(share, Some(block), distance.unwrap_or(0)) {
                Some(victim) => victims.push((victim, self.blocks[victim].holds)),
                None if distance.is_none() => break,
                None => {
                    victims.into_iter().for_each(|(at, was)| self.set(at, was));
                    return false;
                }
            }
            self.set(victims[victims.len() - 1].0, Holds::Nothing);
        }
        for (victim, _) in victims {
            match from {
                None if self.blocks[victim].shape == self.blocks[block].shape => {
                    from = Some(victim)
                }
                _ => moves.push(Move::Evict(victim)),
            }
        }
        self.set(block, Holds::Ahead);
        let is_apart = from.map_or_else(|| self.goes_apart(block), |at| self.blocks[at].is_apart);
        self.blocks[block].is_apart = is_apart;
        moves.push(Move::Fetch {
            block,
            from,
            is_apart,
        });
        true
    }

    /// The floor lies among the activations, where the allocator keeps room for it in any case.
    fn goes_apart(&self, block: usize) -> bool {
        let size_bytes = self.blocks[block].size_bytes;
        let others = self.held.iter().filter(|&&at| at != block);
        let among = others
            .map(|&at| &self.blocks[at])
            .filter(|one| !one.is_apart);
        let among_bytes: usize = among.map(|one| one.size_bytes).sum();
        self.gauge.is_some_and(|gauge| {
            let is_extra = among_bytes + size_bytes > self.room.floor_bytes.max(size_bytes);
            is_extra || size_bytes > gauge.capacity_bytes / 3
        })
    }

    /// Where room is lacking, with a slot for `block` if there is one: in a share, or on the device.
    fn excess(&self, block: Option<usize>) -> Option<Option<usize>> {
        let block = block.map(|block| &self.blocks[block]);
        let added_bytes = |share: Option<usize>| {
            let counts = |block: &&Block| share.is_none_or(|share| share == block.share);
            block.filter(counts).map_or(0, |block| block.size_bytes)
        };
        let is_over = |&(&number, &(share, held_bytes)): &(&usize, &(Share, usize))| {
            let is_concerned = block.is_none_or(|block| block.share == number);
            is_concerned && held_bytes + added_bytes(Some(number)) > share.bound_bytes
        };
        match self.shares.iter().find(is_over) {
            Some((&number, _)) => Some(Some(number)),
            None => {
                (self.held_bytes(None) + added_bytes(None) > self.room.limit_bytes).then_some(None)
            }
        }
    }

    /// The block of `share` whose slot is missed least, of those that are `beyond` so many visits.
    fn victim(&self, share: Option<usize>, heir: Option<usize>, beyond: usize) -> Option<usize> {
        let distance = |block: &Block| match block.distance {
            (visit, distance) if visit == self.visits => distance,
            _ => usize::MAX,
        };
        let from_ram = self.held.iter().map(|&at| &self.blocks[at]);
        let ram_bytes: usize = (from_ram.filter(|block| !block.is_on_disk))
            .map(|block| block.size_bytes)
            .sum();
        // Those slots are enough to keep the bus busy.
        let spares_disk = |heir: usize| beyond > 0 && ram_bytes >= 3 * self.blocks[heir].size_bytes;
        let spares_disk = heir.is_some_and(spares_disk);
        let candidates = self.held.iter().copied().filter(|&at| {
            let block = &self.blocks[at];
            let is_free = block.users == 0 && share.is_none_or(|share| share == block.share);
            let is_running = block.is_chunked && self.run.is_some_and(|(block, _)| block == at);
            let is_later = distance(block) >= beyond && !(spares_disk && block.is_on_disk);
            is_free && !is_running && (block.holds == WORTHLESS || is_later)
        });
        candidates.max_by_key(|&at| {
            let block = &self.blocks[at];
            let is_imminent = block.holds == Holds::Ahead && distance(block) != usize::MAX;
            (
                block.holds == WORTHLESS,
                !is_imminent,
                !block.is_on_disk,
                distance(block) == usize::MAX,
                heir.is_some_and(|heir| self.blocks[heir].shape == block.shape),
                distance(block),
                std::cmp::Reverse(block.last_visit),
            )
        })
    }

    fn set(&mut self, number: usize, holds: Holds) {
        let block = &mut self.blocks[number];
        let held_bytes = &mut self.shares.entry(block.share).or_default().1;
        block.holds = holds;
        if holds == Holds::Nothing && self.held.remove(&number) {
            *held_bytes -= block.size_bytes;
        } else if holds != Holds::Nothing && self.held.insert(number) {
            *held_bytes += block.size_bytes;
        }
    }
}
