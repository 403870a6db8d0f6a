//! Finds missing waits by vector clocks, whichever order the work happens to run in.
//!
//! Two pieces of work race if they are on different streams, share a byte that one of them writes,
//! and the first is neither among those that the second's stream has waited for nor known by the
//! host to be complete. All of the host's threads count as one.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::memory::Span;
use crate::schedule::Point;

/// For each stream, how many pieces of its work come before some moment.
#[derive(Clone, Default)]
pub struct Clock(BTreeMap<usize, usize>);

impl Clock {
    pub fn covers(&self, point: Point) -> bool {
        point.position <= self.0.get(&point.stream).copied().unwrap_or(0)
    }

    pub fn include(&mut self, point: Point) {
        let position = self.0.entry(point.stream).or_default();
        *position = point.position.max(*position);
    }

    pub fn merge(&mut self, other: &Self) {
        for (&stream, &position) in &other.0 {
            self.include(Point { stream, position });
        }
    }
}

#[derive(Clone, Copy)]
pub struct Access {
    pub span: Span,
    pub writes: bool,
}

impl Access {
    pub fn read(span: Span) -> Self {
        Self {
            span,
            writes: false,
        }
    }

    pub fn write(span: Span) -> Self {
        Self { span, writes: true }
    }

    fn conflicts_with(self, other: Self) -> bool {
        (self.writes || other.writes) && self.span.overlaps(other.span)
    }

    fn verb(self) -> &'static str {
        if self.writes { "write" } else { "read" }
    }
}

struct Unfinished {
    access: Access,
    by: Arc<str>,
    end: Point,
}

#[derive(Default)]
pub struct Races {
    /// By stream, oldest first: the accesses that the host does not know to be complete.
    unfinished: BTreeMap<usize, VecDeque<Unfinished>>,
    known: Clock,
}

impl Races {
    /// Notes the work that ends at `end` and comes after `clock`, and describes a race if it has one.
    pub fn check(
        &mut self,
        name: &str,
        accesses: &[Access],
        end: Point,
        clock: &Clock,
    ) -> Option<String> {
        let race = accesses.iter().find_map(|&access| {
            let others = self.unfinished.iter().filter(|(stream, _)| **stream != end.stream);
            let mut unordered = others.flat_map(|(_, earlier)| {
                earlier.iter().rev().take_while(|earlier| !clock.covers(earlier.end))
            });
            let rival = unordered.find(|earlier| earlier.access.conflicts_with(access))?;
            Some(format!(
                "race: a {} of {} bytes by {name} is not ordered after a {} by {} on another stream",
                access.verb(),
                access.span.len,
                rival.access.verb(),
                rival.by,
            ))
        });
        let by = Arc::<str>::from(name);
        let noted = accesses.iter().map(|&access| Unfinished {
            access,
            by: by.clone(),
            end,
        });
        self.unfinished.entry(end.stream).or_default().extend(noted);
        race
    }

    /// The host has seen that everything before `clock` is complete.
    pub fn learn(&mut self, clock: &Clock) {
        self.known.merge(clock);
        self.unfinished.retain(|_, accesses| {
            accesses.drain(..accesses.partition_point(|access| clock.covers(access.end)));
            !accesses.is_empty()
        });
    }

    pub fn is_known_complete(&self, point: Point) -> bool {
        self.known.covers(point)
    }
}
