//! Downloads and uploads, pipelined through the slots of a lane.

use std::collections::VecDeque;
use std::{ptr, slice};

use super::in_flight::InFlight;
use super::packing::{Part, pack};
use super::ring::{Lane, Slot};
use crate::{Chunk, DeviceBuffer, Error};

/// One slot is filled while the other travels. More would only starve the other threads.
const SLOTS_PER_UPLOAD: usize = 2;

/// Downloads what `more` gives, as [`Device::download_all`](crate::Device::download_all) does.
pub(super) fn download(
    lane: &Lane,
    mut more: impl FnMut() -> Result<Vec<DeviceBuffer>, Error>,
    sink: &mut dyn FnMut(Chunk<'_>),
) -> Result<(), Error> {
    let mut earlier = 0;
    // Once it returns, only its parts keep a source alive.
    let loads = || {
        let sources = more()?;
        let loads = pack(sources.iter().map(DeviceBuffer::len_bytes), lane.slot_bytes);
        let mut loads = Load::cut(loads, |index| &sources[index]);
        for part in loads.iter_mut().flat_map(|load| &mut load.parts) {
            part.buffer += earlier;
        }
        earlier += sources.len();
        Ok(loads)
    };
    let queue = |part: &Part, source: &DeviceBuffer, place| {
        if part.bytes.start == 0 {
            lane.stream.wait_for(source)?;
        }
        // SAFETY: the batch holds the source and the slot, in which `pack` left room.
        unsafe { lane.stream.copy_to_host(source, place) }
    };
    let landed = |part: &Part, place: *mut u8| {
        // SAFETY: the copy has filled these bytes, and the slot is ours until the sink returns.
        let bytes = unsafe { slice::from_raw_parts(place, part.bytes.len()) };
        sink(Chunk {
            source: part.buffer,
            offset_bytes: part.bytes.start,
            bytes,
        });
    };
    pipeline(lane, loads, usize::MAX, queue, landed)
}

pub(super) fn upload(lane: &Lane, pieces: &[(DeviceBuffer, &[u8])]) -> Result<(), Error> {
    let loads = pack(pieces.iter().map(|(_, bytes)| bytes.len()), lane.slot_bytes);
    let mut loads = Load::cut(loads, |index| &pieces[index].0);
    let loads = || Ok(std::mem::take(&mut loads));
    let queue = |part: &Part, target: &DeviceBuffer, place| {
        let bytes = &pieces[part.buffer].1[part.bytes.clone()];
        // SAFETY: the slot is ours alone, and `pack` left room for the part.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), place, bytes.len()) };
        if part.bytes.start == 0 {
            lane.stream.wait_for(target)?;
        }
        // SAFETY: the batch holds the target and the slot.
        unsafe { lane.stream.copy_from_host(place, target) }
    };
    pipeline(lane, loads, SLOTS_PER_UPLOAD, queue, |_, _| ())
}

/// Keeps up to `depth` slots in flight, until `more` has no loads and all have completed. Both
/// callbacks get each part, in order, with its place in the slot: `queue` to start its copy, and
/// `landed` when the copy has completed.
fn pipeline(
    lane: &Lane,
    mut more: impl FnMut() -> Result<Vec<Load>, Error>,
    depth: usize,
    queue: impl Fn(&Part, &DeviceBuffer, *mut u8) -> Result<(), Error>,
    mut landed: impl FnMut(&Part, *mut u8),
) -> Result<(), Error> {
    let (mut loads, mut batches) = (VecDeque::new(), VecDeque::<Batch<'_>>::new());
    let mut fill = |batches: &mut VecDeque<_>| {
        loads.extend(more()?);
        while !loads.is_empty()
            && batches.len() < depth
            && let Some(slot) = lane.take(batches.is_empty())?
            && let Some(load) = loads.pop_front()
        {
            batches.push_back(Batch::start(slot, load, &queue)?);
        }
        Ok::<_, Error>(())
    };
    loop {
        fill(&mut batches)?;
        let Some(oldest) = batches.front_mut() else {
            return Ok(());
        };
        oldest.0.wait()?;
        // What has come during that wait travels while `landed` works.
        fill(&mut batches)?;
        let oldest = batches.pop_front().expect("it was waited for");
        oldest.finish(&mut landed)?;
    }
}

/// What one slot will carry: the parts, and the device memory of each.
struct Load {
    parts: Vec<Part>,
    buffers: Vec<DeviceBuffer>,
}

impl Load {
    fn cut<'a>(slots: Vec<Vec<Part>>, buffer: impl Fn(usize) -> &'a DeviceBuffer) -> Vec<Self> {
        let slice = |part: &Part| buffer(part.buffer).slice(part.bytes.clone());
        let load = |parts: Vec<Part>| Self {
            buffers: parts.iter().map(slice).collect(),
            parts,
        };
        slots.into_iter().map(load).collect()
    }
}

/// A slot and its load, on their way under one event.
struct Batch<'a>(InFlight<(Slot<'a>, Load)>);

impl<'a> Batch<'a> {
    fn start(
        slot: Slot<'a>,
        load: Load,
        queue: impl Fn(&Part, &DeviceBuffer, *mut u8) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let mut batch = Self(InFlight::new(&slot.lane.stream, (slot, load)));
        let (slot, load) = batch.0.held();
        for (part, buffer) in load.parts.iter().zip(&load.buffers) {
            queue(part, buffer, slot.at(part.slot_offset_bytes))?;
        }
        batch.0.seal()?;
        Ok(batch)
    }

    fn finish(mut self, mut landed: impl FnMut(&Part, *mut u8)) -> Result<(), Error> {
        self.0.wait()?;
        let (slot, load) = self.0.held_mut();
        load.buffers.clear();
        for part in &load.parts {
            landed(part, slot.at(part.slot_offset_bytes));
        }
        Ok(())
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0.settle() {
            self.0.held().0.lane.close(error);
        }
    }
}
