//! Streams as queues of work that runs only when it must, or when the seed says so.
//!
//! PyTorch's kernels are the exception, since the host computes them as they are launched. A launch
//! first runs what the stream holds, and then queues only a note of what the kernel touched.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::machine::{Locked, Machine, Outcome, fresh_numbers, require, violation};
use crate::memory::{Place, Span};
use crate::nccl::Collective;
use crate::races::{Access, Clock};
use crate::timing::{Kind, Task, now};

pub enum Work {
    Wait(Point),
    Copy {
        from: Span,
        to: Span,
    },
    Fill {
        to: Span,
        value: u8,
    },
    Write {
        to: Span,
        bytes: Vec<u8>,
    },
    Read {
        from: Span,
        into: Arc<OnceLock<Vec<u8>>>,
    },
    Collective(Collective),
    /// It took effect as it was queued.
    Ran(Vec<Access>),
}

impl Work {
    fn accesses(&self) -> Vec<Access> {
        match self {
            Self::Wait(_) => Vec::new(),
            Self::Copy { from, to } => vec![Access::read(*from), Access::write(*to)],
            Self::Fill { to, .. } | Self::Write { to, .. } => vec![Access::write(*to)],
            Self::Read { from, .. } => vec![Access::read(*from)],
            Self::Collective(collective) => collective.accesses(),
            Self::Ran(accesses) => accesses.clone(),
        }
    }
}

/// Reached once `stream` has done `position` pieces of work.
#[derive(Clone, Copy)]
pub struct Point {
    pub stream: usize,
    pub position: usize,
}

/// What recording an event captures of a stream.
#[derive(Clone)]
pub struct Mark {
    pub point: Point,
    clock: Clock,
    /// When the point is reached, at the modelled rates.
    pub time: f64,
}

/// Who made a stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Maker {
    /// The program under test. The index is the lowest that its other streams on the device left.
    Program { index: usize },
    /// PyTorch, or the test that plays it.
    Caller,
    /// Nobody: it is the device's default stream.
    Default,
}

pub struct Queue {
    pub device: usize,
    pub maker: Maker,
    pub is_destroyed: bool,
    pub pending: VecDeque<Work>,
    pub done: usize,
    /// The work of other streams that this one has waited for.
    clock: Clock,
    end_time: f64,
}

impl Machine {
    pub fn create_stream(&mut self, device: usize, maker: Maker) -> usize {
        let handle = fresh_numbers(1);
        let queue = Queue {
            device,
            maker,
            is_destroyed: false,
            pending: VecDeque::new(),
            done: 0,
            clock: Clock::default(),
            end_time: 0.0,
        };
        self.streams.insert(handle, queue);
        handle
    }

    pub fn default_stream(&mut self, device: usize) -> usize {
        let known = self.devices[device].default_stream;
        let stream = known.unwrap_or_else(|| self.create_stream(device, Maker::Default));
        *self.devices[device].default_stream.insert(stream)
    }

    /// The stream that `handle` means to a thread that works on `device`.
    pub fn find_stream(&mut self, device: usize, handle: usize) -> Outcome<usize> {
        // The default stream is null, or `cudaStreamLegacy`.
        if handle <= 1 {
            return Ok(self.default_stream(device));
        }
        let queue = self
            .streams
            .get(&handle)
            .ok_or_else(|| violation("no such stream"))?;
        require(!queue.is_destroyed, "the stream was destroyed")?;
        Ok(handle)
    }

    /// The same for work that touches memory, whose stream must be on `device`.
    pub fn resolve_stream(&mut self, device: usize, handle: usize) -> Outcome<usize> {
        let stream = self.find_stream(device, handle)?;
        require(
            self.streams[&stream].device == device,
            "the stream is in another context",
        )?;
        Ok(stream)
    }

    pub fn queue(&mut self, stream: usize) -> &mut Queue {
        self.streams
            .get_mut(&stream)
            .expect("streams stay until the next load")
    }

    /// The handle by which the program knows `stream`.
    fn handle_of(&self, stream: usize) -> usize {
        if self.streams[&stream].maker == Maker::Default {
            0
        } else {
            stream
        }
    }

    pub fn end_of(&self, stream: usize) -> Point {
        let queue = &self.streams[&stream];
        Point {
            stream,
            position: queue.done + queue.pending.len(),
        }
    }

    pub fn enqueue(&mut self, stream: usize, task: Task<'_>, work: Work) {
        self.join_implicitly(stream);
        let (accesses, handle) = (work.accesses(), self.handle_of(stream));
        let end_time = self
            .timing
            .book(task, handle, self.streams[&stream].end_time);
        let queue = self.queue(stream);
        queue.end_time = end_time;
        queue.pending.push_back(work);
        let (end, clock) = (self.end_of(stream), &self.streams[&stream].clock);
        if let Some(race) = self.races.check(task.name(), &accesses, end, clock) {
            self.report(race);
        }
    }

    /// Queues a copy between device or pinned memory.
    pub fn enqueue_copy(
        &mut self,
        stream: usize,
        from: (Place, usize),
        to: (Place, usize),
        len: usize,
    ) -> Outcome {
        let task = match (from.0, to.0) {
            (Place::Pinned, _) => Task::new(Kind::Upload, "pinned", len),
            (_, Place::Pinned) => Task::new(Kind::Download, "pinned", len),
            _ => Task::new(Kind::DeviceCopy, "memcpy", len),
        };
        let from = self.memory.span(from.0, from.1, len)?;
        let to = self.memory.span(to.0, to.1, len)?;
        require(!from.overlaps(to), "the ranges overlap")?;
        self.enqueue(stream, task, Work::Copy { from, to });
        Ok(())
    }

    pub fn enqueue_fill(&mut self, stream: usize, to: usize, value: u8, len: usize) -> Outcome {
        let place = Place::Device(self.streams[&stream].device);
        let to = self.memory.span(place, to, len)?;
        self.enqueue(
            stream,
            Task::new(Kind::Kernel, "memset", len),
            Work::Fill { to, value },
        );
        Ok(())
    }

    /// The end of the work queued on `stream` so far.
    pub fn mark(&mut self, stream: usize) -> Mark {
        self.join_implicitly(stream);
        self.own_mark(stream)
    }

    fn own_mark(&self, stream: usize) -> Mark {
        let (queue, point) = (&self.streams[&stream], self.end_of(stream));
        let mut clock = queue.clock.clone();
        clock.include(point);
        Mark {
            point,
            clock,
            time: queue.end_time.max(now()),
        }
    }

    /// Holds back the later work of `stream` until `mark`.
    pub fn follow(&mut self, stream: usize, mark: &Mark) {
        let queue = self.queue(stream);
        queue.pending.push_back(Work::Wait(mark.point));
        queue.clock.merge(&mark.clock);
        queue.end_time = queue.end_time.max(mark.time);
    }

    /// The default stream and the blocking streams of its device wait for each other unasked.
    fn join_implicitly(&mut self, stream: usize) {
        let device = &self.devices[self.streams[&stream].device];
        let partners = if device.default_stream == Some(stream) {
            device.blocking_streams.clone()
        } else if device.blocking_streams.contains(&stream) {
            Vec::from_iter(device.default_stream)
        } else {
            return;
        };
        for partner in partners {
            if !self.streams[&stream].clock.covers(self.end_of(partner)) {
                self.follow(stream, &self.own_mark(partner));
            }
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

    /// Answers the host's question whether `mark` is complete.
    pub fn query(&mut self, mark: &Mark) -> bool {
        let is_complete = mark.time <= now() && self.reach(mark.point);
        if is_complete {
            self.races.learn(&mark.clock);
        }
        is_complete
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
            Work::Collective(collective) => self.run_collective(collective),
            _ => true,
        };
        if !may_run {
            return false;
        }
        let queue = self.queue(stream);
        queue.done += 1;
        match queue.pending.pop_front() {
            Some(Work::Copy { from, to }) => self.memory.copy(from, to),
            Some(Work::Fill { to, value }) => self.memory.fill(to, value),
            Some(Work::Write { to, bytes }) => self.memory.write(to.start, &bytes),
            Some(Work::Read { from, into }) => _ = into.set(self.memory.read(from)),
            _ => {}
        }
        true
    }

    /// Frees a block at once: `cuMemFree` only may synchronize, and a caching allocator never does.
    pub fn free(&mut self, place: Place, address: usize) -> Outcome {
        let block = self.memory.block_at(place, address)?;
        let touches = |work: &Work| {
            work.accesses()
                .iter()
                .any(|access| access.span.overlaps(block))
        };
        let mut is_in_use = false;
        let mut kernels = Vec::new();
        for (&stream, queue) in &self.streams {
            let Some(last) = queue.pending.iter().rposition(touches) else {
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
    /// Runs all that `stream` holds, for work that takes effect as it is queued. The host learns
    /// nothing by this, and loses no modelled time.
    pub fn catch_up(&mut self, stream: usize) -> Outcome {
        self.join_implicitly(stream);
        let end = self.end_of(stream);
        self.block_until(|machine| machine.reach(end))
    }

    /// Makes the host wait for `mark`, in `call`.
    pub fn synchronize(&mut self, call: &str, mark: &Mark) -> Outcome {
        let start = now();
        self.block_until(|machine| machine.reach(mark.point))?;
        if let Ok(rest) = Duration::try_from_secs_f64(mark.time - now()) {
            self.sleep(rest);
        }
        self.races.learn(&mark.clock);
        let handle = self.handle_of(mark.point.stream);
        self.timing
            .note(Task::new(Kind::Wait, call, 0), handle, start, start..now());
        Ok(())
    }

    pub fn synchronize_device(&mut self, call: &str, device: usize) -> Outcome {
        let busy = self.streams.iter().filter(|&(&stream, queue)| {
            queue.device == device && !self.races.is_known_complete(self.end_of(stream))
        });
        let marks: Vec<Mark> = busy.map(|(&stream, _)| self.own_mark(stream)).collect();
        marks
            .iter()
            .try_for_each(|mark| self.synchronize(call, mark))
    }
}
