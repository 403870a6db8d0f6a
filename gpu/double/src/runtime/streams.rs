//! Streams and events. Priorities change nothing, and no stream is ever captured into a graph.

use super::{NOT_READY, answer, create, on_device};
use crate::driver::STREAM_NON_BLOCKING;
use crate::machine::{Event, Locked, Machine, Outcome, Refusal, violation};
use crate::schedule::{Maker, Mark};

const NOT_CAPTURING: u32 = 0;
const NEVER_RECORDED: Refusal = Refusal::Status(400);

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaStreamCreateWithPriority(
    stream: *mut usize,
    flags: u32,
    _priority: i32,
) -> u32 {
    let make = |machine: &mut Locked, device| {
        let stream = machine.create_stream(device, Maker::Caller);
        if flags & STREAM_NON_BLOCKING == 0 {
            machine.devices[device].blocking_streams.push(stream);
        }
        Ok(stream)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cudaStreamCreate", stream, make) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaStreamCreateWithFlags(stream: *mut usize, flags: u32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { cudaStreamCreateWithPriority(stream, flags, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaStreamCreate(stream: *mut usize) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { cudaStreamCreateWithPriority(stream, 0, 0) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamDestroy(stream: usize) -> u32 {
    on_device("cudaStreamDestroy", |machine, device| {
        let stream = machine.find_stream(device, stream)?;
        machine.queue(stream).is_destroyed = true;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaDeviceGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) -> u32 {
    // SAFETY: the program passed valid outputs.
    unsafe { answer(least, 0) | answer(greatest, -5) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaStreamGetPriority(_stream: usize, priority: *mut i32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { answer(priority, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaStreamIsCapturing(_stream: usize, status: *mut u32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { answer(status, NOT_CAPTURING) }
}

/// The further arguments are outputs that only a capture fills.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudaStreamGetCaptureInfo(_stream: usize, status: *mut u32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { answer(status, NOT_CAPTURING) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaThreadExchangeStreamCaptureMode(_mode: *mut u32) -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamSynchronize(stream: usize) -> u32 {
    on_device("cudaStreamSynchronize", |machine, device| {
        let mark = machine.mark_handle(device, stream)?;
        machine.synchronize("cudaStreamSynchronize", &mark)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamQuery(stream: usize) -> u32 {
    on_device("cudaStreamQuery", |machine, device| {
        let mark = machine.mark_handle(device, stream)?;
        machine.require_complete(&mark)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamWaitEvent(stream: usize, event: usize, _flags: u32) -> u32 {
    on_device("cudaStreamWaitEvent", |machine, device| {
        let stream = machine.find_stream(device, stream)?;
        if let Some(mark) = machine.event(event)?.recorded.clone() {
            machine.follow(stream, &mark);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaEventCreateWithFlags(event: *mut usize, _flags: u32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe {
        create("cudaEventCreate", event, |machine, device| {
            Ok(machine.create_event(device))
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventDestroy(event: usize) -> u32 {
    on_device("cudaEventDestroy", |machine, _| {
        machine.event(event)?;
        machine.events.remove(&event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventRecord(event: usize, stream: usize) -> u32 {
    on_device("cudaEventRecord", |machine, device| {
        machine.event(event)?.recorded = Some(machine.mark_handle(device, stream)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventRecordWithFlags(event: usize, stream: usize, _flags: u32) -> u32 {
    cudaEventRecord(event, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventQuery(event: usize) -> u32 {
    on_device("cudaEventQuery", |machine, _| {
        let recorded = machine.event(event)?.recorded.clone();
        recorded.map_or(Ok(()), |mark| machine.require_complete(&mark))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventSynchronize(event: usize) -> u32 {
    on_device("cudaEventSynchronize", |machine, _| {
        let recorded = machine.event(event)?.recorded.clone();
        recorded.map_or(Ok(()), |mark| {
            machine.synchronize("cudaEventSynchronize", &mark)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize) -> u32 {
    let measure = |machine: &mut Locked, _| {
        let mut time_of = |event| {
            let mark = machine
                .event(event)?
                .recorded
                .clone()
                .ok_or(NEVER_RECORDED)?;
            machine.require_complete(&mark).map(|()| mark.time)
        };
        Ok(((time_of(end)? - time_of(start)?) * 1e3) as f32)
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cudaEventElapsedTime", milliseconds, measure) }
}

impl Machine {
    fn event(&mut self, handle: usize) -> Outcome<&mut Event> {
        self.events
            .get_mut(&handle)
            .ok_or_else(|| violation("no such event"))
    }

    fn mark_handle(&mut self, device: usize, handle: usize) -> Outcome<Mark> {
        let stream = self.find_stream(device, handle)?;
        Ok(self.mark(stream))
    }

    fn require_complete(&mut self, mark: &Mark) -> Outcome {
        self.query(mark)
            .then_some(())
            .ok_or(Refusal::Status(NOT_READY))
    }
}
