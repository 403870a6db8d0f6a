//! Collectives as work on a stream. A rank sends when its stream arrives at one, and the stream
//! goes on when all ranks have sent.

use std::thread;

use super::communicator::hash;
use super::element::{Element, Reduction};
use crate::machine::{Machine, Outcome, POLL, Refusal, lock, require};
use crate::memory::{Place, Span};
use crate::races::Access;
use crate::schedule::{Point, Work};
use crate::timing::{Kind, Task};

#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    Reduce { reduction: Reduction, root: usize },
    AllGather,
    Broadcast { root: usize },
}

/// What all ranks must agree on.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub pattern: Pattern,
    pub element: Element,
    /// The elements that one rank sends to one other.
    pub count: usize,
}

impl Shape {
    fn part_bytes(self) -> usize {
        self.count * self.element.size_bytes()
    }
}

/// One rank's part in one collective. A span that the rank does not use is empty.
#[derive(Clone, Copy)]
pub struct Collective {
    communicator: usize,
    call: &'static str,
    group: u64,
    round: u64,
    shape: Shape,
    from: Span,
    to: Span,
}

impl Collective {
    pub fn accesses(&self) -> Vec<Access> {
        vec![Access::read(self.from), Access::write(self.to)]
    }

    /// The part of the input that goes to `rank`.
    fn part_for(&self, rank: usize) -> Span {
        let len = self.shape.part_bytes();
        match self.shape.pattern {
            Pattern::ReduceScatter(_) => Span {
                start: self.from.start + rank * len,
                len,
            },
            _ => self.from,
        }
    }

    fn combine(&self, parts: &[Vec<u8>]) -> Vec<u8> {
        match self.shape.pattern {
            Pattern::AllReduce(reduction)
            | Pattern::ReduceScatter(reduction)
            | Pattern::Reduce { reduction, .. } => self.shape.element.reduce(reduction, parts),
            // In a broadcast all parts but the root's are empty.
            Pattern::AllGather | Pattern::Broadcast { .. } => parts.concat(),
        }
    }
}

impl Machine {
    pub fn queue_collective(
        &mut self,
        call: &'static str,
        shape: Shape,
        (from, to): (usize, usize),
        handle: usize,
        stream: usize,
    ) -> Outcome {
        let communicator = self.communicator(handle)?;
        let (device, rank, ranks) = (communicator.device, communicator.rank, communicator.ranks());
        let stream = self.resolve_stream(device, stream)?;
        let part = shape.part_bytes();
        if let Pattern::Reduce { root, .. } | Pattern::Broadcast { root } = shape.pattern {
            require(root < ranks, "no such root")?;
        }
        let (from_len, to_len, is_in_place) = match shape.pattern {
            Pattern::ReduceScatter(_) => (ranks * part, part, to == from + rank * part),
            Pattern::AllGather => (part, ranks * part, from == to + rank * part),
            Pattern::Reduce { root, .. } if root != rank => (part, 0, false),
            Pattern::Broadcast { root } if root != rank => (0, part, false),
            Pattern::Broadcast { .. } if from == to => (part, 0, false),
            _ => (part, part, from == to),
        };
        let span = |start, len| match len {
            0 => Ok(Span { start, len }),
            _ => self.memory.span(Place::Device(device), start, len),
        };
        let (from, to) = (span(from, from_len)?, span(to, to_len)?);
        require(
            is_in_place || !from.overlaps(to),
            "the buffers overlap, but not in place",
        )?;

        let communicator = self.communicator(handle)?;
        let (group, round) = (communicator.group, communicator.begin_round());
        let collective = Collective {
            communicator: handle,
            call,
            group,
            round,
            shape,
            from,
            to,
        };
        let task = Task::new(Kind::Collective, call, from_len.max(to_len));
        self.enqueue(stream, task, Work::Collective(collective));
        if self.is_preloaded && !std::mem::replace(&mut self.has_proxy, true) {
            thread::spawn(run_collectives_unasked);
        }
        Ok(())
    }

    pub fn is_busy(&self, communicator: usize) -> bool {
        self.pending_collectives()
            .iter()
            .any(|(_, collective)| collective.communicator == communicator)
    }

    /// Every collective that has yet to run, with the point at which its stream arrives at it.
    fn pending_collectives(&self) -> Vec<(Point, Collective)> {
        let mut found = Vec::new();
        for (&stream, queue) in &self.streams {
            for (position, work) in (queue.done..).zip(&queue.pending) {
                if let Work::Collective(collective) = work {
                    found.push((Point { stream, position }, *collective));
                }
            }
        }
        found
    }

    /// Runs a collective at which its stream has arrived. False if another rank has yet to.
    pub fn run_collective(&mut self, collective: Collective) -> bool {
        self.send_input(collective);
        // A rank in this process runs nothing unless it must, and now it must.
        for (arrival, other) in self.pending_collectives() {
            let is_peer = (other.group, other.round) == (collective.group, collective.round)
                && other.communicator != collective.communicator;
            if is_peer && self.reach(arrival) {
                self.send_input(other);
            }
        }
        let Some(communicator) = self.communicators.get_mut(&collective.communicator) else {
            return true; // It was aborted.
        };
        match communicator.receive(collective.round) {
            Ok(None) => return false,
            Ok(Some(parts)) if collective.to.len > 0 => {
                self.memory
                    .write(collective.to.start, &collective.combine(&parts));
            }
            Err(Refusal::Violation(what)) => {
                communicator.has_failed = true;
                self.report(format!("{}: {what}", collective.call));
            }
            _ => {}
        }
        true
    }

    fn send_input(&mut self, collective: Collective) {
        if let Some(communicator) = self.communicators.get_mut(&collective.communicator)
            && !communicator.has_sent(collective.round)
        {
            let shape = hash(format!("{:?}", collective.shape));
            communicator.send(collective.round, shape, |rank| {
                self.memory.read(collective.part_for(rank))
            });
        }
    }
}

/// A rank in another process cannot make this one's streams run, so a thread does while there are
/// collectives on them. The program may meanwhile wait for that rank by other means.
fn run_collectives_unasked() {
    let mut machine = lock();
    loop {
        let pending = machine.pending_collectives();
        if pending.is_empty() {
            machine.has_proxy = false;
            return;
        }
        for (Point { stream, position }, _) in pending {
            machine.reach(Point {
                stream,
                position: position + 1,
            });
        }
        machine.sleep(POLL);
    }
}
