//! The schedule, on a device that only counts.

use std::collections::BTreeSet;

use super::{Gauge, Move, Schedule, Share, Visit};

const LAYERS: usize = 12;
const BYTES: usize = 100;

/// Carries out the moves, and holds them to the rules.
struct Device {
    schedule: Schedule,
    slots: BTreeSet<usize>,
    fetched: Vec<usize>,
    misses: usize,
    peak_slots: usize,
}

impl Device {
    fn new(slots: usize, ahead_slots: usize) -> Self {
        let mut schedule = Schedule::default();
        let share = Share {
            bound_bytes: slots * BYTES,
            floor_bytes: slots * BYTES,
            ahead_bytes: ahead_slots * BYTES,
        };
        schedule.set_share(0, share);
        (0..LAYERS).for_each(|_| _ = schedule.add(0, BYTES, 0));
        Self {
            schedule,
            slots: BTreeSet::new(),
            fetched: Vec::new(),
            misses: 0,
            peak_slots: 0,
        }
    }

    fn visit(&mut self, blocks: &[usize], visit: Visit) {
        for one in self.schedule.enter(blocks, visit) {
            match one {
                Move::Evict(block) => assert!(self.slots.remove(&block)),
                Move::Fetch { block, from, .. } => {
                    let may_give = |from| from == block || !blocks.contains(&from);
                    assert!(from.is_none_or(|from| may_give(from) && self.slots.remove(&from)));
                    assert!(self.slots.insert(block));
                    self.fetched.push(block);
                    self.misses += usize::from(blocks.contains(&block));
                }
                Move::Trim => {}
            }
            self.peak_slots = self.peak_slots.max(self.slots.len());
        }
        assert!(blocks.iter().all(|block| self.slots.contains(block)));
        for block in self.schedule.leave(blocks) {
            assert!(self.slots.remove(&block));
        }
    }

    /// Returns the blocks that it fetched, and those that it had to wait for.
    fn pass(&mut self, has_backward: bool) -> (usize, usize) {
        let before = (self.fetched.len(), self.misses);
        let forward = (0..LAYERS).map(|block| (block, false));
        let backward = (0..LAYERS).rev().map(|block| (block, true));
        for (block, is_backward) in forward.chain(backward.filter(|_| has_backward)) {
            let visit = Visit {
                is_backward,
                ..Visit::default()
            };
            self.visit(&[block], visit);
        }
        (self.fetched.len() - before.0, self.misses - before.1)
    }
}

#[test]
fn each_end_of_a_pass_finds_what_the_other_half_has_left() {
    let mut device = Device::new(4, 3);
    let passes: Vec<_> = (0..4).map(|_| device.pass(true)).collect();
    assert_eq!(passes[0], (2 * LAYERS - 4, 2 * LAYERS - 4));
    assert_eq!(passes[3], (2 * (LAYERS - 4), 0));
    assert_eq!(device.peak_slots, 4);
}

#[test]
fn generation_keeps_all_but_the_slots_that_fetch_ahead() {
    let mut device = Device::new(8, 1);
    let passes: Vec<_> = (0..20).map(|_| device.pass(false)).collect();
    let (fetched, misses) = passes[19];
    assert!(fetched <= LAYERS - 6 && misses == 0, "{passes:?}");
}

#[test]
fn nothing_is_fetched_across_a_step_and_changed_blocks_come_again() {
    let mut device = Device::new(4, 3);
    for step in 0..3 {
        let (fetched, misses) = device.pass(true);
        assert_eq!(fetched, 2 * LAYERS - 4);
        assert!(step == 0 || misses == 1);
        (0..LAYERS).for_each(|block| device.schedule.note_stale(block, true));
        device.schedule.restart();
    }
}

#[test]
fn blocks_from_a_disk_keep_their_slots() {
    let mut device = Device::new(6, 2);
    let on_disk = [4, 5, 6];
    (on_disk.iter()).for_each(|&block| device.schedule.set_on_disk(block, true));
    (0..3).for_each(|_| _ = device.pass(true));
    device.fetched.clear();
    assert_eq!(device.pass(true).1, 0);
    assert!(!device.fetched.iter().any(|block| on_disk.contains(block)));
}

#[test]
fn any_order_gets_its_blocks_within_the_bound() {
    for seed in 1..200_u64 {
        let mut state = seed;
        let mut below = |limit: usize| {
            state = state
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            (state >> 33) as usize % limit
        };
        let slots = below(6);
        let mut device = Device::new(slots, below(4));
        for _ in 0..300 {
            let first = below(LAYERS - 1);
            let visit = Visit {
                is_backward: below(2) == 0,
                ..Visit::default()
            };
            match below(12) {
                0 => device.schedule.note_stale(first, below(2) == 0),
                1 => device.schedule.restart(),
                2 => device.visit(&[first, first + 1], visit),
                _ => device.visit(&[first], visit),
            }
            assert_eq!(device.schedule.held_bytes(None), device.slots.len() * BYTES);
        }
        assert!(device.peak_slots <= slots.max(2), "seed {seed}");
    }
}

#[test]
fn a_head_that_crowds_the_card_leaves_at_once_unless_it_is_used_in_chunks() {
    let mut device = Device::new(1, 0);
    let [head, bias] =
        [(50 * BYTES, 1), (1, 2)].map(|(size, shape)| device.schedule.add(0, size, shape));
    let gauge = Gauge {
        capacity_bytes: 150 * BYTES,
        reserved_bytes: 0,
        allocated_bytes: 0,
    };
    let visit = Visit {
        gauge: Some(gauge),
        ..Visit::default()
    };
    device.visit(&[head], visit);
    assert!(device.slots.is_empty());
    for _ in 0..2 {
        device.visit(&[0], visit);
        assert!(!device.slots.contains(&head));
        device.fetched.clear();
        for _ in 0..8 {
            device.visit(&[bias], visit);
            device.visit(&[head], visit);
        }
    }
    assert_eq!(device.fetched.iter().filter(|&&at| at == head).count(), 1);
}
