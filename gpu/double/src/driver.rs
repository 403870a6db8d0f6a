//! The CUDA driver's entry points. An output pointer must be valid, as the real driver requires.

#![allow(non_snake_case)]

use std::ffi::c_char;

use crate::WaitSite;
use crate::machine::{
    CONTEXTS, DEVICES, Event, Machine, Outcome, Refusal, enter, fresh_numbers, require, violation,
};
use crate::memory::Place;
use crate::schedule::{Maker, Point, Work};

const INVALID_DEVICE: Refusal = Refusal::Status(101);
const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_BLOCKING_SYNC: u32 = 1;
/// A device's context has this handle plus its ordinal.
const FIRST_CONTEXT: usize = 0xc000;

/// An entry point that creates something, and stores it in `output`.
pub unsafe fn create<T>(
    call: &'static str,
    output: *mut T,
    body: impl FnOnce(&mut Machine) -> Outcome<T>,
) -> u32 {
    enter(call, |machine| {
        // SAFETY: the program passed a valid output.
        body(machine).map(|value| unsafe { output.write(value) })
    })
}

pub extern "C" fn cuInit(flags: u32) -> u32 {
    enter("cuInit", |_| require(flags == 0, "the flags must be 0"))
}

pub unsafe extern "C" fn cuGetErrorString(status: u32, text: *mut *const c_char) -> u32 {
    let description = match status {
        2 => c"out of memory",
        101 => c"invalid device ordinal",
        999 => c"injected failure",
        1 => c"a rule was broken",
        _ => return 1,
    };
    // SAFETY: the program passed a valid output.
    unsafe { text.write(description.as_ptr()) };
    0
}

pub unsafe extern "C" fn cuDeviceGet(device: *mut i32, ordinal: i32) -> u32 {
    let get = |machine: &mut Machine| {
        require(
            machine.calls.contains(&"cuInit"),
            "the driver is not initialized",
        )?;
        (0..DEVICES as i32)
            .find(|&known| known == ordinal)
            .ok_or(INVALID_DEVICE)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuDeviceGet", device, get) }
}

pub unsafe extern "C" fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) -> u32 {
    let retain = |machine: &mut Machine| {
        machine
            .devices
            .get_mut(device as usize)
            .ok_or(INVALID_DEVICE)?
            .references += 1;
        Ok(FIRST_CONTEXT + device as usize)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuDevicePrimaryCtxRetain", context, retain) }
}

pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> u32 {
    enter("cuDevicePrimaryCtxRelease_v2", |machine| {
        let device = machine
            .devices
            .get_mut(device as usize)
            .ok_or(INVALID_DEVICE)?;
        require(device.references > 0, "the context is not retained")?;
        device.references -= 1;
        Ok(())
    })
}

pub extern "C" fn cuCtxPushCurrent_v2(context: usize) -> u32 {
    enter("cuCtxPushCurrent_v2", |machine| {
        let ordinal = context.wrapping_sub(FIRST_CONTEXT);
        let device = machine.devices.get(ordinal);
        require(
            device.is_some_and(|device| device.references > 0),
            "no such context",
        )?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(ordinal));
        Ok(())
    })
}

pub unsafe extern "C" fn cuCtxPopCurrent_v2(context: *mut usize) -> u32 {
    // This pops even when told to fail, since no program could recover from a pop that did not.
    let popped = CONTEXTS
        .with_borrow_mut(Vec::pop)
        .map(|ordinal| FIRST_CONTEXT + ordinal);
    let pop = |_: &mut Machine| popped.ok_or_else(|| violation("no context is current"));
    // SAFETY: the program passed a valid output.
    unsafe { create("cuCtxPopCurrent_v2", context, pop) }
}

pub unsafe extern "C" fn cuStreamCreate(stream: *mut usize, flags: u32) -> u32 {
    let make = |machine: &mut Machine| {
        require(
            flags == STREAM_NON_BLOCKING,
            "the stream would wait for the default stream",
        )?;
        let device = machine.current()?;
        let index = machine.devices[device].streams_created;
        machine.devices[device].streams_created += 1;
        Ok(machine.create_stream(
            device,
            Maker::Program {
                index,
                is_destroyed: false,
            },
        ))
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuStreamCreate", stream, make) }
}

pub extern "C" fn cuStreamDestroy_v2(stream: usize) -> u32 {
    enter("cuStreamDestroy_v2", |machine| {
        let stream = machine.resolve_stream(stream)?;
        let Maker::Program { is_destroyed, .. } = &mut machine.queue(stream).maker else {
            return Err(violation("the stream was only borrowed"));
        };
        *is_destroyed = true;
        Ok(())
    })
}

pub extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) -> u32 {
    enter("cuStreamWaitEvent", |machine| {
        require(flags == 0, "the flags must be 0")?;
        let (stream, point) = (machine.resolve_stream(stream)?, machine.recorded(event)?);
        if machine.honours_wait("cuStreamWaitEvent", stream) {
            machine.queue(stream).pending.push_back(Work::Wait(point));
        }
        Ok(())
    })
}

pub extern "C" fn cuStreamSynchronize(stream: usize) -> u32 {
    enter("cuStreamSynchronize", |machine| {
        let stream = machine.resolve_stream(stream)?;
        let end = machine.end_of(stream);
        if machine.honours_wait("cuStreamSynchronize", stream) {
            machine.synchronize(end)?;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn cuEventCreate(event: *mut usize, flags: u32) -> u32 {
    let make = |machine: &mut Machine| {
        require(
            flags & EVENT_BLOCKING_SYNC != 0,
            "waiting for the event would spin",
        )?;
        let (handle, device) = (fresh_numbers(1), machine.current()?);
        machine.events.insert(
            handle,
            Event {
                device,
                recorded: None,
            },
        );
        Ok(handle)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuEventCreate", event, make) }
}

pub extern "C" fn cuEventDestroy_v2(event: usize) -> u32 {
    enter("cuEventDestroy_v2", |machine| {
        machine.current_event(event)?;
        machine.events.remove(&event);
        Ok(())
    })
}

pub extern "C" fn cuEventRecord(event: usize, stream: usize) -> u32 {
    enter("cuEventRecord", |machine| {
        let stream = machine.resolve_stream(stream)?;
        machine.current_event(event)?.recorded = Some(machine.end_of(stream));
        Ok(())
    })
}

pub extern "C" fn cuEventSynchronize(event: usize) -> u32 {
    enter("cuEventSynchronize", |machine| {
        machine.current_event(event)?;
        let point = machine.recorded(event)?;
        if machine.honours_wait("cuEventSynchronize", point.stream) {
            machine.synchronize(point)?;
        }
        Ok(())
    })
}

pub unsafe extern "C" fn cuMemAlloc_v2(address: *mut usize, len: usize) -> u32 {
    let allocate = |machine: &mut Machine| {
        machine
            .memory
            .allocate(Place::Device(machine.current()?), len)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuMemAlloc_v2", address, allocate) }
}

pub extern "C" fn cuMemFree_v2(address: usize) -> u32 {
    enter("cuMemFree_v2", |machine| {
        let place = Place::Device(machine.current()?);
        machine.free(place, address)
    })
}

pub unsafe extern "C" fn cuMemHostAlloc(address: *mut usize, len: usize, flags: u32) -> u32 {
    let allocate = |machine: &mut Machine| {
        require(flags == 0, "only plain pinned memory is simulated")?;
        machine.current()?;
        machine.memory.allocate(Place::Pinned, len)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuMemHostAlloc", address, allocate) }
}

pub extern "C" fn cuMemFreeHost(address: usize) -> u32 {
    enter("cuMemFreeHost", |machine| {
        machine.current()?;
        machine.free(Place::Pinned, address)
    })
}

pub extern "C" fn cuMemsetD8Async(to: usize, value: u8, len: usize, stream: usize) -> u32 {
    enter("cuMemsetD8Async", |machine| {
        let stream = machine.resolve_stream(stream)?;
        let to = machine
            .memory
            .span(Place::Device(machine.current()?), to, len)?;
        let bytes = vec![value; len];
        machine
            .queue(stream)
            .pending
            .push_back(Work::Write { to, bytes });
        Ok(())
    })
}

pub extern "C" fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) -> u32 {
    enter("cuMemcpyDtoHAsync_v2", |machine| {
        let device = Place::Device(machine.current()?);
        machine.copy((device, from), (Place::Pinned, to), len, stream)
    })
}

pub extern "C" fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) -> u32 {
    enter("cuMemcpyHtoDAsync_v2", |machine| {
        let device = Place::Device(machine.current()?);
        machine.copy((Place::Pinned, from), (device, to), len, stream)
    })
}

pub extern "C" fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) -> u32 {
    enter("cuMemcpyDtoDAsync_v2", |machine| {
        let device = Place::Device(machine.current()?);
        machine.copy((device, from), (device, to), len, stream)
    })
}

impl Machine {
    fn copy(
        &mut self,
        from: (Place, usize),
        to: (Place, usize),
        len: usize,
        stream: usize,
    ) -> Outcome {
        let stream = self.resolve_stream(stream)?;
        let from = self.memory.span(from.0, from.1, len)?;
        let to = self.memory.span(to.0, to.1, len)?;
        require(!from.overlaps(to), "the ranges overlap")?;
        self.queue(stream)
            .pending
            .push_back(Work::Copy { from, to });
        Ok(())
    }

    fn current_event(&mut self, event: usize) -> Outcome<&mut Event> {
        let device = self.current()?;
        let event = self
            .events
            .get_mut(&event)
            .filter(|event| event.device == device);
        event.ok_or_else(|| violation("no such event in the current context"))
    }

    fn recorded(&self, event: usize) -> Outcome<Point> {
        let point = self.events.get(&event).and_then(|event| event.recorded);
        point.ok_or_else(|| violation("the event does not exist, or was never recorded"))
    }

    /// Notes a wait, and says whether it is to have any effect.
    fn honours_wait(&mut self, call: &'static str, stream: usize) -> bool {
        let Maker::Program { index, .. } = self.streams[&stream].maker else {
            return true;
        };
        let site = WaitSite {
            call,
            stream: index,
        };
        self.wait_sites.insert(site);
        self.ignored_wait != Some(site)
    }
}
