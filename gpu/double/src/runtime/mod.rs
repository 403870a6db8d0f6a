//! The entry points of CUDA's runtime, which PyTorch calls. A pointer must be valid, as the real
//! runtime requires. Unlike the driver, the runtime makes a thread's context current by itself.

#![allow(non_snake_case)]

mod devices;
mod kernels;
mod memory;
mod streams;

use std::cell::Cell;
use std::ffi::c_char;

use crate::driver::{INVALID_DEVICE, describe};
use crate::machine::{Locked, Outcome, enter, violation};

const NOT_READY: u32 = 600;
const NOT_SUPPORTED: u32 = 801;

thread_local! {
    static DEVICE: Cell<usize> = const { Cell::new(0) };
    static LAST_ERROR: Cell<u32> = const { Cell::new(0) };
}

/// The device that this thread has chosen.
pub fn chosen_device() -> usize {
    DEVICE.get()
}

/// Reports a call to a function that is not simulated.
pub fn lack(function: &str) -> u32 {
    enter("not simulated", |_| Err(violation(function)));
    remember(NOT_SUPPORTED)
}

fn remember(status: u32) -> u32 {
    if status != 0 && status != NOT_READY {
        LAST_ERROR.set(status);
    }
    status
}

/// Runs a call on this thread's device, whose context it starts.
fn on_device(call: &'static str, body: impl FnOnce(&mut Locked, usize) -> Outcome) -> u32 {
    remember(enter(call, |machine| {
        let device = chosen_device();
        machine
            .devices
            .get_mut(device)
            .ok_or(INVALID_DEVICE)?
            .has_runtime = true;
        body(machine, device)
    }))
}

/// The same for a call that stores its result in `output`.
unsafe fn create<T>(
    call: &'static str,
    output: *mut T,
    body: impl FnOnce(&mut Locked, usize) -> Outcome<T>,
) -> u32 {
    on_device(call, |machine, device| {
        // SAFETY: the program passed a valid output.
        body(machine, device).map(|value| unsafe { output.write(value) })
    })
}

/// A call whose answer never changes.
unsafe fn answer<T>(output: *mut T, value: T) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { output.write(value) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> u32 {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> u32 {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(status: u32) -> *const c_char {
    describe(status)
        .unwrap_or(c"unrecognized error code")
        .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(status: u32) -> *const c_char {
    cudaGetErrorString(status)
}
