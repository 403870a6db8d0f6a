//! What the C++ and the Python under `pytorch/` call. A string argument must be a valid C string.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::mem::take;
use std::{ptr, slice};

use serde_json::{Value, json};

use crate::WaitSite;
use crate::machine::{enter, lock, violation};
use crate::memory::{Place, Span};
use crate::races::Access;
use crate::schedule::Work;
use crate::timing::{Bus, Compute, Kind, Task};

/// `CardAccess` in `card.h`.
#[repr(C)]
struct RawAccess {
    address: usize,
    bytes: usize,
    writes: bool,
}

/// Where the host can reach a range of device memory. Null, and a fault, if it is not allocated.
#[unsafe(no_mangle)]
extern "C" fn card_locate(start: usize, len: usize) -> *mut u8 {
    let mut found = None;
    enter("a kernel", |machine| {
        let span = Span { start, len };
        let Some(Place::Device(_)) = machine.memory.place_of(span) else {
            return Err(violation(&format!(
                "{len} bytes at {start:#x} are not device memory"
            )));
        };
        found = machine.memory.locate(span);
        Ok(())
    });
    found.unwrap_or(ptr::null_mut())
}

/// Readies device memory for a kernel that the host is about to compute.
#[unsafe(no_mangle)]
extern "C" fn card_begin_kernel(device: i32, stream: usize) {
    enter("a kernel", |machine| {
        let stream = machine.resolve_stream(device as usize, stream)?;
        machine.catch_up(stream)
    });
}

/// Queues the kernel that the host has computed, with its `count` accesses.
#[unsafe(no_mangle)]
unsafe extern "C" fn card_end_kernel(
    device: i32,
    stream: usize,
    name: *const c_char,
    operations: f64,
    accesses: *const RawAccess,
    count: usize,
) {
    // SAFETY: the caller passed a string, and an array that is only null if it is empty.
    let (name, accesses) = unsafe {
        let accesses = if count == 0 {
            &[]
        } else {
            slice::from_raw_parts(accesses, count)
        };
        (CStr::from_ptr(name).to_string_lossy(), accesses)
    };
    let bytes = accesses.iter().map(|access| access.bytes).sum();
    let accesses = accesses.iter().map(|access| Access {
        span: Span {
            start: access.address,
            len: access.bytes,
        },
        writes: access.writes,
    });
    enter("a kernel", |machine| {
        let stream = machine.resolve_stream(device as usize, stream)?;
        let task = Task {
            operations,
            ..Task::new(Kind::Kernel, &name, bytes)
        };
        machine.enqueue(stream, task, Work::Ran(accesses.collect()));
        Ok(())
    });
}

/// Stands for every function of the runtime or of NCCL that is not simulated.
#[unsafe(no_mangle)]
unsafe extern "C" fn card_lacks(function: *const c_char) -> u32 {
    const INVALID_USAGE: u32 = 5;
    // SAFETY: the caller passed a string.
    let function = unsafe { CStr::from_ptr(function) }.to_string_lossy();
    let status = crate::runtime::lack(&function);
    if function.starts_with("nccl") {
        INVALID_USAGE
    } else {
        status
    }
}

#[unsafe(no_mangle)]
extern "C" fn card_size_bytes() -> usize {
    lock().memory.card_bytes()
}

#[unsafe(no_mangle)]
extern "C" fn card_resize(bytes: usize) {
    lock().memory.resize_cards(bytes);
}

#[unsafe(no_mangle)]
extern "C" fn card_spill(enabled: bool) {
    lock().memory.spill(enabled);
}

#[unsafe(no_mangle)]
extern "C" fn card_spilled_bytes() -> usize {
    lock().memory.spilled_bytes()
}

#[unsafe(no_mangle)]
extern "C" fn card_limit_pinning(bytes: usize) {
    lock().memory.pin_limit_bytes = bytes;
}

#[unsafe(no_mangle)]
extern "C" fn card_resident_bytes() -> usize {
    lock().memory.resident_device_bytes()
}

#[unsafe(no_mangle)]
extern "C" fn card_set_bus(bytes_per_second: f64, latency_seconds: f64) {
    lock().timing.bus = Bus {
        bytes_per_second,
        latency_seconds,
    };
}

#[unsafe(no_mangle)]
extern "C" fn card_set_compute(
    launch_seconds: f64,
    operations_per_second: f64,
    bytes_per_second: f64,
    skips_matmuls: bool,
) {
    lock().timing.compute = Compute {
        launch_seconds,
        operations_per_second,
        bytes_per_second,
        skips_matmuls,
    };
}

#[unsafe(no_mangle)]
extern "C" fn card_skips_matmuls() -> bool {
    lock().timing.compute.skips_matmuls
}

#[unsafe(no_mangle)]
extern "C" fn card_take_faults() -> *const c_char {
    reply(take(&mut lock().violations).into())
}

#[unsafe(no_mangle)]
extern "C" fn card_start_trace() {
    lock().timing.trace = Some(Vec::new());
}

#[unsafe(no_mangle)]
extern "C" fn card_take_trace() -> *const c_char {
    let rows = lock().timing.trace.take();
    reply(rows.unwrap_or_default().into())
}

#[unsafe(no_mangle)]
extern "C" fn card_take_wait_sites() -> *const c_char {
    let sites = take(&mut lock().wait_sites).into_iter();
    reply(
        sites
            .map(|site| json!({"call": site.call, "stream": site.stream}))
            .collect(),
    )
}

/// Ignores the waits of one more site. A negative `stream` stands for PyTorch's.
#[unsafe(no_mangle)]
unsafe extern "C" fn card_ignore_waits(call: *const c_char, stream: isize) {
    // SAFETY: the caller passed a string.
    let call = unsafe { CStr::from_ptr(call) }.to_string_lossy();
    lock().ignored_waits.insert(WaitSite {
        call: call.into_owned().leak(),
        stream: stream.try_into().ok(),
    });
}

#[unsafe(no_mangle)]
extern "C" fn card_honour_waits() {
    lock().ignored_waits.clear();
}

/// `value` as JSON, which is valid until this thread's next reply.
fn reply(value: Value) -> *const c_char {
    thread_local! {
        static LATEST: RefCell<CString> = RefCell::default();
    }
    LATEST.set(CString::new(value.to_string()).expect("JSON escapes zero bytes"));
    LATEST.with_borrow(|text| text.as_ptr())
}
