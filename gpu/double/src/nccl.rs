//! NCCL's entry points, with ranks as threads.

#![allow(non_snake_case)]

use std::collections::BTreeMap;
use std::ffi::c_char;

use half::{bf16, f16};

use crate::driver::create;
use crate::machine::{Machine, Outcome, enter, fresh_numbers, require, violation};
use crate::memory::{Place, Span};
use crate::schedule::{Point, Work};
use crate::symbols::UniqueId;

const SUM: u32 = 0;
const AVERAGE: u32 = 4;

#[derive(Default)]
pub struct Group {
    /// The device of each rank that has joined.
    devices: BTreeMap<usize, usize>,
    rounds: Vec<Round>,
}

#[derive(Clone, Copy)]
pub struct Communicator {
    group: usize,
    rank: usize,
    ranks: usize,
    rounds_queued: usize,
}

/// One rank's part in one collective.
#[derive(Clone, Copy)]
pub struct Turn {
    communicator: usize,
    group: usize,
    round: usize,
}

/// One collective, as the ranks have queued it so far.
#[derive(Clone)]
struct Round {
    shape: Shape,
    members: BTreeMap<usize, Member>,
    is_done: bool,
}

/// What all ranks must agree on.
#[derive(Clone, Copy, PartialEq)]
struct Shape {
    scatters: bool,
    count: usize,
    element: Element,
    op: u32,
    ranks: usize,
}

#[derive(Clone, Copy)]
struct Member {
    from: Span,
    to: Span,
    /// Where the rank's stream arrives at the collective.
    arrival: Point,
}

#[derive(Clone, Copy, PartialEq)]
enum Element {
    F16,
    F32,
    F64,
    Bf16,
}

impl Element {
    fn from_code(code: u32) -> Outcome<Self> {
        match code {
            6 => Ok(Self::F16),
            7 => Ok(Self::F32),
            8 => Ok(Self::F64),
            9 => Ok(Self::Bf16),
            _ => Err(violation("not a floating-point type")),
        }
    }

    fn size_bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    fn decode(self, bytes: &[u8]) -> f64 {
        match self {
            Self::F16 => f16::from_ne_bytes([bytes[0], bytes[1]]).into(),
            Self::Bf16 => bf16::from_ne_bytes([bytes[0], bytes[1]]).into(),
            Self::F32 => f32::from_ne_bytes(std::array::from_fn(|index| bytes[index])).into(),
            Self::F64 => f64::from_ne_bytes(std::array::from_fn(|index| bytes[index])),
        }
    }

    fn encode(self, value: f64, bytes: &mut Vec<u8>) {
        match self {
            Self::F16 => bytes.extend(f16::from_f64(value).to_ne_bytes()),
            Self::Bf16 => bytes.extend(bf16::from_f64(value).to_ne_bytes()),
            Self::F32 => bytes.extend((value as f32).to_ne_bytes()),
            Self::F64 => bytes.extend(value.to_ne_bytes()),
        }
    }
}

pub extern "C" fn ncclGetErrorString(status: u32) -> *const c_char {
    match status {
        2 => c"injected failure".as_ptr(),
        _ => c"a rule was broken".as_ptr(),
    }
}

pub unsafe extern "C" fn ncclGetUniqueId(id: *mut UniqueId) -> u32 {
    let generate = |machine: &mut Machine| {
        let group = fresh_numbers(1);
        machine.groups.insert(group, Group::default());
        Ok(id_of(group))
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("ncclGetUniqueId", id, generate) }
}

/// Every byte matters, and half have the sign bit set.
fn id_of(group: usize) -> UniqueId {
    UniqueId(std::array::from_fn(|index| {
        group.to_le_bytes()[index % 8] ^ (2 * index as u8)
    }))
}

pub unsafe extern "C" fn ncclCommInitRank(
    comm: *mut usize,
    ranks: i32,
    id: UniqueId,
    rank: i32,
) -> u32 {
    enter("ncclCommInitRank", |machine| {
        require((0..ranks).contains(&rank), "no such rank")?;
        let (rank, ranks, device) = (rank as usize, ranks as usize, machine.current()?);
        let found = machine
            .groups
            .iter_mut()
            .find(|(group, _)| id_of(**group).0 == id.0);
        let (&group, Group { devices, .. }) = found.ok_or_else(|| violation("no such id"))?;
        require(
            devices.values().all(|&taken| taken != device),
            "two ranks share a device",
        )?;
        require(
            devices.insert(rank, device).is_none(),
            "the rank has joined already",
        )?;
        machine.block_until(|machine| machine.groups[&group].devices.len() == ranks)?;
        let handle = fresh_numbers(1);
        machine.communicators.insert(
            handle,
            Communicator {
                group,
                rank,
                ranks,
                rounds_queued: 0,
            },
        );
        // SAFETY: the program passed a valid output.
        unsafe { comm.write(handle) };
        Ok(())
    })
}

pub extern "C" fn ncclCommDestroy(comm: usize) -> u32 {
    enter("ncclCommDestroy", |machine| {
        machine.communicator(comm)?;
        let mut pending = machine.streams.values().flat_map(|queue| &queue.pending);
        let is_busy = pending
            .any(|work| matches!(work, Work::Collective { turn, .. } if turn.communicator == comm));
        machine.communicators.remove(&comm);
        require(!is_busy, "a collective is still running")
    })
}

pub extern "C" fn ncclCommAbort(comm: usize) -> u32 {
    enter("ncclCommAbort", |machine| {
        machine.communicator(comm)?;
        machine.communicators.remove(&comm);
        Ok(())
    })
}

pub extern "C" fn ncclReduceScatter(
    from: usize,
    to: usize,
    count: usize,
    dtype: u32,
    op: u32,
    comm: usize,
    stream: usize,
) -> u32 {
    enter("ncclReduceScatter", |machine| {
        let (element, ranks) = (
            Element::from_code(dtype)?,
            machine.communicator(comm)?.ranks,
        );
        let shape = Shape {
            scatters: true,
            count,
            element,
            op,
            ranks,
        };
        machine.queue_collective(shape, from, to, comm, stream)
    })
}

pub extern "C" fn ncclAllReduce(
    from: usize,
    to: usize,
    count: usize,
    dtype: u32,
    op: u32,
    comm: usize,
    stream: usize,
) -> u32 {
    enter("ncclAllReduce", |machine| {
        let (element, ranks) = (
            Element::from_code(dtype)?,
            machine.communicator(comm)?.ranks,
        );
        let shape = Shape {
            scatters: false,
            count,
            element,
            op,
            ranks,
        };
        machine.queue_collective(shape, from, to, comm, stream)
    })
}

impl Machine {
    fn communicator(&self, handle: usize) -> Outcome<Communicator> {
        let found = *self
            .communicators
            .get(&handle)
            .ok_or_else(|| violation("no such communicator"))?;
        let device = self.groups[&found.group].devices[&found.rank];
        require(
            device == self.current()?,
            "the communicator is on another device",
        )?;
        Ok(found)
    }

    fn rounds(&mut self, group: usize) -> &mut Vec<Round> {
        &mut self.groups.entry(group).or_default().rounds
    }

    fn queue_collective(
        &mut self,
        shape: Shape,
        from: usize,
        to: usize,
        communicator: usize,
        stream: usize,
    ) -> Outcome {
        let Communicator {
            group,
            rank,
            rounds_queued: round,
            ..
        } = self.communicator(communicator)?;
        require(
            shape.op == SUM || shape.op == AVERAGE,
            "only sums and means are simulated",
        )?;
        let (stream, place) = (self.resolve_stream(stream)?, Place::Device(self.current()?));
        let len = shape.count * shape.element.size_bytes();
        let (parts, own_part) = if shape.scatters {
            (shape.ranks, rank)
        } else {
            (1, 0)
        };
        let from = self.memory.span(place, from, len * parts)?;
        let to = self.memory.span(place, to, len)?;
        let is_in_place = to.start == from.start + own_part * len;
        require(
            is_in_place || !from.overlaps(to),
            "the buffers overlap, but not in place",
        )?;

        let arrival = self.end_of(stream);
        let rounds = self.rounds(group);
        if round == rounds.len() {
            rounds.push(Round {
                shape,
                members: BTreeMap::new(),
                is_done: false,
            });
        }
        require(
            rounds[round].shape == shape,
            "the ranks disagree about this collective",
        )?;
        rounds[round]
            .members
            .insert(rank, Member { from, to, arrival });
        self.communicators
            .entry(communicator)
            .and_modify(|found| found.rounds_queued += 1);
        let turn = Turn {
            communicator,
            group,
            round,
        };
        self.queue(stream)
            .pending
            .push_back(Work::Collective { from, to, turn });
        Ok(())
    }

    /// Runs a collective for all ranks at once. False if one of them has yet to arrive.
    pub fn run_collective(&mut self, turn: Turn) -> bool {
        let Round {
            shape,
            members,
            is_done,
        } = self.rounds(turn.group)[turn.round].clone();
        let is_aborted = !self.communicators.contains_key(&turn.communicator);
        if is_done || is_aborted {
            return true;
        }
        if members.len() < shape.ranks || !members.values().all(|member| self.reach(member.arrival))
        {
            return false;
        }
        let inputs: Vec<_> = members
            .values()
            .map(|member| self.memory.read(member.from))
            .collect();
        let reduced = reduce(shape, &inputs);
        for (rank, Member { to, .. }) in members {
            let start = if shape.scatters { rank * to.len } else { 0 };
            self.memory.write(to.start, &reduced[start..start + to.len]);
        }
        self.rounds(turn.group)[turn.round].is_done = true;
        true
    }
}

fn reduce(shape: Shape, inputs: &[Vec<u8>]) -> Vec<u8> {
    let divisor = if shape.op == AVERAGE {
        shape.ranks as f64
    } else {
        1.0
    };
    let mut reduced = Vec::new();
    for start in (0..inputs[0].len()).step_by(shape.element.size_bytes()) {
        let sum: f64 = inputs
            .iter()
            .map(|input| shape.element.decode(&input[start..]))
            .sum();
        shape.element.encode(sum / divisor, &mut reduced);
    }
    reduced
}
