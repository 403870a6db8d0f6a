//! The CUDA driver's entry points. An output pointer must be valid, as the real driver requires.

#![allow(non_snake_case)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use crate::WaitSite;
use crate::machine::{CONTEXTS, Event, Machine, Outcome, Refusal, enter, require, violation};
use crate::memory::{Place, Span};
use crate::schedule::{Maker, Mark};

pub const INVALID_DEVICE: Refusal = Refusal::Status(101);
pub const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_BLOCKING_SYNC: u32 = 1;
/// A device's context has this handle plus its ordinal.
pub const FIRST_CONTEXT: usize = 0xc000;
const CAPTURE_MODE_GLOBAL: u32 = 0;

thread_local! {
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(CAPTURE_MODE_GLOBAL) };
}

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

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) -> u32 {
    // SAFETY: the program passed a valid mode.
    unsafe { mode.write(CAPTURE_MODE.replace(mode.read())) };
    0
}

fn allow_wait(machine: &Machine) -> Outcome<()> {
    let spoils = machine.is_capturing && CAPTURE_MODE.get() == CAPTURE_MODE_GLOBAL;
    require(!spoils, "another thread is capturing a graph")
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: u32) -> u32 {
    enter("cuInit", |machine| {
        machine.is_initialized = true;
        require(flags == 0, "the flags must be 0")
    })
}

/// The driver and the runtime number these alike.
pub fn describe(status: u32) -> Option<&'static CStr> {
    Some(match status {
        0 => c"no error",
        1 => c"a rule was broken",
        2 => c"out of memory",
        3 => c"initialization error",
        100 => c"no CUDA-capable device is detected",
        101 => c"invalid device ordinal",
        400 => c"invalid resource handle",
        600 => c"device not ready",
        801 => c"the simulated card lacks this",
        999 => c"injected failure",
        _ => return None,
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorString(status: u32, text: *mut *const c_char) -> u32 {
    let Some(description) = describe(status) else {
        return 1;
    };
    // SAFETY: the program passed a valid output.
    unsafe { text.write(description.as_ptr()) };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGet(device: *mut i32, ordinal: i32) -> u32 {
    let get = |machine: &mut Machine| {
        require(machine.is_initialized, "the driver is not initialized")?;
        (0..machine.devices.len() as i32)
            .find(|&known| known == ordinal)
            .ok_or(INVALID_DEVICE)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuDeviceGet", device, get) }
}

#[unsafe(no_mangle)]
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

#[unsafe(no_mangle)]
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

#[unsafe(no_mangle)]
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

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuCtxPopCurrent_v2(context: *mut usize) -> u32 {
    // This pops even when told to fail, since no program could recover from a pop that did not.
    let popped = CONTEXTS
        .with_borrow_mut(Vec::pop)
        .map(|ordinal| FIRST_CONTEXT + ordinal);
    let pop = |_: &mut Machine| popped.ok_or_else(|| violation("no context is current"));
    // SAFETY: the program passed a valid output.
    unsafe { create("cuCtxPopCurrent_v2", context, pop) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuStreamCreate(stream: *mut usize, flags: u32) -> u32 {
    let make = |machine: &mut Machine| {
        require(
            flags == STREAM_NON_BLOCKING,
            "the stream would wait for the default stream",
        )?;
        let device = machine.current()?;
        let is_taken = |index| {
            let mut live = machine.streams.values().filter(|queue| !queue.is_destroyed);
            live.any(|queue| queue.device == device && queue.maker == Maker::Program { index })
        };
        let index = (0..).take_while(|&index| is_taken(index)).count();
        Ok(machine.create_stream(device, Maker::Program { index }))
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuStreamCreate", stream, make) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: usize) -> u32 {
    enter("cuStreamDestroy_v2", |machine| {
        let stream = machine.current_stream(stream)?;
        let queue = machine.queue(stream);
        require(
            matches!(queue.maker, Maker::Program { .. }),
            "the stream was only borrowed",
        )?;
        queue.is_destroyed = true;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) -> u32 {
    enter("cuStreamWaitEvent", |machine| {
        require(flags == 0, "the flags must be 0")?;
        let (stream, mark) = (machine.current_stream(stream)?, machine.recorded(event)?);
        if machine.honours_wait("cuStreamWaitEvent", stream) {
            machine.follow(stream, &mark);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: usize) -> u32 {
    enter("cuStreamSynchronize", |machine| {
        allow_wait(machine)?;
        let stream = machine.current_stream(stream)?;
        let end = machine.mark(stream);
        if machine.honours_wait("cuStreamSynchronize", stream) {
            machine.synchronize("cuStreamSynchronize", &end)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuEventCreate(event: *mut usize, flags: u32) -> u32 {
    let make = |machine: &mut Machine| {
        require(
            flags & EVENT_BLOCKING_SYNC != 0,
            "waiting for the event would spin",
        )?;
        Ok(machine.create_event(machine.current()?))
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuEventCreate", event, make) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: usize) -> u32 {
    enter("cuEventDestroy_v2", |machine| {
        machine.current_event(event)?;
        machine.events.remove(&event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: usize, stream: usize) -> u32 {
    enter("cuEventRecord", |machine| {
        let stream = machine.current_stream(stream)?;
        machine.current_event(event)?.recorded = Some(machine.mark(stream));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: usize) -> u32 {
    enter("cuEventSynchronize", |machine| {
        allow_wait(machine)?;
        machine.current_event(event)?;
        let mark = machine.recorded(event)?;
        if machine.honours_wait("cuEventSynchronize", mark.point.stream) {
            machine.synchronize("cuEventSynchronize", &mark)?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemAlloc_v2(address: *mut usize, len: usize) -> u32 {
    let allocate = |machine: &mut Machine| {
        machine
            .memory
            .allocate(Place::Device(machine.current()?), len)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuMemAlloc_v2", address, allocate) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: usize) -> u32 {
    enter("cuMemFree_v2", |machine| {
        let place = Place::Device(machine.current()?);
        machine.free(place, address)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemHostAlloc(address: *mut usize, len: usize, flags: u32) -> u32 {
    let allocate = |machine: &mut Machine| {
        require(flags == 0, "only plain pinned memory is simulated")?;
        machine.current()?;
        machine.memory.allocate(Place::Pinned, len)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cuMemHostAlloc", address, allocate) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(address: usize) -> u32 {
    enter("cuMemFreeHost", |machine| {
        machine.current()?;
        machine.free(Place::Pinned, address)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostRegister_v2(start: usize, len: usize, flags: u32) -> u32 {
    enter("cuMemHostRegister_v2", |machine| {
        require(flags == 0, "only plain pinned memory is simulated")?;
        machine.current()?;
        machine.memory.register(Span { start, len })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostUnregister(start: usize) -> u32 {
    enter("cuMemHostUnregister", |machine| {
        machine.current()?;
        machine.free(Place::Pinned, start)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(to: usize, value: u8, len: usize, stream: usize) -> u32 {
    enter("cuMemsetD8Async", |machine| {
        let stream = machine.current_stream(stream)?;
        machine.enqueue_fill(stream, to, value, len)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) -> u32 {
    enter("cuMemcpyDtoHAsync_v2", |machine| {
        let device = Place::Device(machine.current()?);
        machine.copy((device, from), (Place::Pinned, to), len, stream)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) -> u32 {
    enter("cuMemcpyHtoDAsync_v2", |machine| {
        let device = Place::Device(machine.current()?);
        machine.copy((Place::Pinned, from), (device, to), len, stream)
    })
}

#[unsafe(no_mangle)]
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
        let stream = self.current_stream(stream)?;
        self.enqueue_copy(stream, from, to, len)
    }

    fn current_stream(&mut self, handle: usize) -> Outcome<usize> {
        self.resolve_stream(self.current()?, handle)
    }

    fn current_event(&mut self, event: usize) -> Outcome<&mut Event> {
        let device = self.current()?;
        let event = self
            .events
            .get_mut(&event)
            .filter(|event| event.device == device);
        event.ok_or_else(|| violation("no such event in the current context"))
    }

    fn recorded(&self, event: usize) -> Outcome<Mark> {
        let mark = self
            .events
            .get(&event)
            .and_then(|event| event.recorded.clone());
        mark.ok_or_else(|| violation("the event does not exist, or was never recorded"))
    }

    /// Notes a wait, and says whether it is to have any effect.
    fn honours_wait(&mut self, call: &'static str, stream: usize) -> bool {
        let stream = match self.streams[&stream].maker {
            Maker::Program { index } => Some(index),
            Maker::Caller | Maker::Default => None,
        };
        let site = WaitSite { call, stream };
        self.wait_sites.insert(site);
        !self.ignored_waits.contains(&site)
    }
}
