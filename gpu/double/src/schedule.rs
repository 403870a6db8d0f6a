//! Streams as queues of work that runs only when it must, or when the seed says so.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use crate::machine::{Locked, Machine, Outcome, fresh_numbers, require, violation};
use crate::memory::{Place, Span};
use crate::nccl::Turn;

pub enum Work {
    Wait(Point),
    Copy {
        from: Span,
        to: Span,
    },
    Write {
        to: Span,
        bytes: Vec<u8>,
    },
    Read {
        from: Span,
        into: Arc<OnceLock<Vec<u8>>>,
    },
    Collective {
        from: Span,
        to: Span,
        turn: Turn,
    },
}

impl Work {
    fn touches(&self, block: Span) -> bool {
        match self {
            Self::Wait(_) => false,
            Self::Write { to: span, .. } | Self::Read { from: span, .. } => span.overlaps(block),
            Self::Copy { from, to } | Self::Collective { from, to, .. } => {
                from.overlaps(block) || to.overlaps(block)
            }
        }
    }
}

/// Reached once `stream` has done `position` pieces of work.
#[derive(Clone, Copy)]
pub struct Point {
    pub stream: usize,
    pub position: usize,
}

/// Who made a stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Maker {
    /// The program under test, as its `index`th on this device.
    Program {
        index: usize,
        is_destroyed: bool,
    },
    Caller,
    /// Nobody: it is the device's default stream.
    Default,
}

pub struct Queue {
    pub device: usize,
    pub maker: Maker,
    pub pending: VecDeque<Work>,
    pub done: usize,
}

impl Machine {
    pub fn create_stream(&mut self, device: usize, maker: Maker) -> usize {
        let handle = fresh_numbers(1);
        self.streams.insert(
            handle,
            Queue {
                device,
                maker,
                pending: VecDeque::new(),
                done: 0,
            },
        );
        handle
    }

    pub fn default_stream(&mut self, device: usize) -> usize {
        let mut streams = self.streams.iter();
        match streams.find(|(_, queue)| queue.device == device && queue.maker == Maker::Default) {
            Some((&handle, _)) => handle,
            None => self.create_stream(device, Maker::Default),
        }
    }

    /// The stream that `handle` means on this thread, which must be in the current context.
    pub fn resolve_stream(&mut self, handle: usize) -> Outcome<usize> {
        let device = self.current()?;
        if handle == 0 {
            return Ok(self.default_stream(device));
        }
        let queue = self
            .streams
            .get(&handle)
            .ok_or_else(|| violation("no such stream"))?;
        let is_destroyed = matches!(
            queue.maker,
            Maker::Program {
                is_destroyed: true,
                ..
            }
        );
        require(!is_destroyed, "the stream was destroyed")?;
        require(queue.device == device, "the stream is in another context")?;
        Ok(handle)
    }

    pub fn queue(&mut self, stream: usize) -> &mut Queue {
        self.streams
            .get_mut(&stream)
            .expect("streams stay until the next load")
    }

    pub fn end_of(&self, stream: usize) -> Point {
        let queue = &self.streams[&stream];
        Point {
            stream,
            position: queue.done + queue.pending.len(),
        }
    }

    /// Runs the least work that reaches `point`. False if that needs a rank that has yet to call.
    pub fn reach(&mut self, point: Point) -> bool {
        while self.streams[&point.stream].done < point.position {
            if !self.run_next(point.stream) {
                return false;
            }
        }
        true
    }

    /// Seed 0 never runs work early. Other seeds differ in how much they do.
    pub fn run_some_work(&mut self) {
        let odds = [64, 16, 4, 1][self.seed as usize % 4];
        if self.seed == 0 || !self.draw().is_multiple_of(odds) {
            return;
        }
        let busy = self
            .streams
            .iter()
            .filter(|(_, queue)| !queue.pending.is_empty());
        let busy: Vec<usize> = busy.map(|(&stream, _)| stream).collect();
        if !busy.is_empty() {
            let stream = busy[self.draw() % busy.len()];
            self.run_next(stream);
        }
    }

    fn run_next(&mut self, stream: usize) -> bool {
        let may_run = match self.streams[&stream].pending[0] {
            Work::Wait(point) => self.reach(point),
            Work::Collective { turn, .. } => self.run_collective(turn),
            _ => true,
        };
        if !may_run {
            return false;
        }
        let queue = self.queue(stream);
        queue.done += 1;
        match queue.pending.pop_front() {
            Some(Work::Copy { from, to }) => self.memory.write(to.start, &self.memory.read(from)),
            Some(Work::Write { to, bytes }) => self.memory.write(to.start, &bytes),
            Some(Work::Read { from, into }) => _ = into.set(self.memory.read(from)),
            _ => {}
        }
        true
    }

    /// Frees a block at once: `cuMemFree` only may synchronize, and a caching allocator never does.
    pub fn free(&mut self, place: Place, address: usize) -> Outcome {
        let block = self.memory.block_at(place, address)?;
        let mut is_in_use = false;
        let mut kernels = Vec::new();
        for (&stream, queue) in &self.streams {
            let Some(last) = queue.pending.iter().rposition(|work| work.touches(block)) else {
                continue;
            };
            match queue.maker {
                Maker::Program { .. } => is_in_use = true,
                _ => kernels.push(Point {
                    stream,
                    position: queue.done + last + 1,
                }),
            }
        }
        // The caller's allocator does know about the caller's own kernels.
        for point in kernels {
            self.reach(point);
        }
        self.memory.free(block);
        require(
            !is_in_use,
            "use after free: queued work still touches the memory",
        )
    }
}

impl Locked {
    pub fn synchronize(&mut self, point: Point) -> Outcome {
        self.block_until(|machine| machine.reach(point))
    }
}
