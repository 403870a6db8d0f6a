//! The order in which passes visit the blocks, as far as it has been seen.

use std::collections::HashMap;

/// Visits that are looked ahead, which bounds the cost of one.
const HORIZON: usize = 2048;
const START: usize = 0;

/// A point in a pass. The block before tells the uses of a tied weight apart, and the direction
/// tells a recomputed forward from the first.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Place {
    before: Option<usize>,
    block: Option<usize>,
    is_backward: bool,
}

pub(super) struct Order {
    /// Each with the index of the one that followed it last time.
    places: Vec<(Place, Option<usize>)>,
    indices: HashMap<Place, usize>,
    at: usize,
}

impl Default for Order {
    fn default() -> Self {
        Self {
            places: vec![(Place::default(), None)],
            indices: HashMap::new(),
            at: START,
        }
    }
}

impl Order {
    pub fn visit(&mut self, block: usize, is_backward: bool) {
        let place = Place {
            before: self.places[self.at].0.block,
            block: Some(block),
            is_backward,
        };
        let index = *self.indices.entry(place).or_insert_with(|| {
            self.places.push((place, None));
            self.places.len() - 1
        });
        self.places[self.at].1 = Some(index);
        self.at = index;
    }

    /// After a step, across which nothing can be fetched ahead.
    pub fn restart(&mut self) {
        self.at = START;
    }

    /// The blocks that are expected next, each with whether it comes before the next step.
    pub fn expected(&self) -> impl Iterator<Item = (usize, bool)> {
        let next = |&(at, is_this_step): &(usize, bool)| match self.places[at].1 {
            Some(next) => Some((next, is_this_step)),
            // A path that has never been taken before says nothing of the next step.
            None if at == self.at && is_this_step && !self.places[at].0.is_backward => None,
            None => self.places[START].1.map(|first| (first, false)),
        };
        std::iter::successors(Some((self.at, true)), next)
            .skip(1)
            .take(HORIZON.min(self.places.len()))
            .filter_map(|(at, is_this_step)| Some((self.places[at].0.block?, is_this_step)))
    }
}
