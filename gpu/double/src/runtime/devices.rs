//! Choosing a device, and the few functions of the driver that PyTorch calls beside the runtime.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use super::{DEVICE, answer, chosen_device, lack, on_device, remember};
use crate::driver::{FIRST_CONTEXT, INVALID_DEVICE, create};
use crate::machine::{Machine, Refusal, enter};

/// CUDA 13.2.
const VERSION: i32 = 13_020;
const NO_DEVICE: Refusal = Refusal::Status(100);

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaDriverGetVersion(version: *mut i32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { answer(version, VERSION) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaRuntimeGetVersion(version: *mut i32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { answer(version, VERSION) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetDeviceCount(count: *mut i32) -> u32 {
    let get = |machine: &mut Machine| match machine.devices.len() {
        0 => Err(NO_DEVICE),
        count => Ok(count as i32),
    };
    // SAFETY: the program passed a valid output.
    remember(unsafe { create("cudaGetDeviceCount", count, get) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetDevice(device: *mut i32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { answer(device, chosen_device() as i32) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaSetDevice(device: i32) -> u32 {
    remember(enter("cudaSetDevice", |machine| {
        machine
            .devices
            .get_mut(device as usize)
            .ok_or(INVALID_DEVICE)?
            .has_runtime = true;
        DEVICE.set(device as usize);
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceSynchronize() -> u32 {
    const CALL: &str = "cudaDeviceSynchronize";
    on_device(CALL, |machine, device| {
        machine.synchronize_device(CALL, device)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaDeviceCanAccessPeer(can: *mut i32, _device: i32, _peer: i32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { answer(can, 0) }
}

/// A function of the driver that is missing only fails when it is called.
#[unsafe(no_mangle)]
unsafe extern "C" fn cudaGetDriverEntryPointByVersion(
    name: *const c_char,
    function: *mut *mut c_void,
    _version: u32,
    _flags: u64,
    outcome: *mut u32,
) -> u32 {
    extern "C" fn missing() -> u32 {
        lack("a function of the driver")
    }
    // SAFETY: the program passed a string and valid outputs, of which `outcome` may be null.
    unsafe {
        // PyTorch reads the driver's log after any error, if there is one.
        let found = if CStr::from_ptr(name).to_bytes().starts_with(b"cuLogs") {
            ptr::null_mut()
        } else {
            let found = libc::dlsym(libc::RTLD_DEFAULT, name);
            if found.is_null() {
                missing as *mut c_void
            } else {
                found
            }
        };
        if !outcome.is_null() {
            outcome.write(found.is_null().into());
        }
        answer(function, found)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetAttribute(value: *mut i32, _attribute: u32, _device: i32) -> u32 {
    // SAFETY: the program passed a valid output. It asks only about optional features.
    unsafe { answer(value, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuCtxGetCurrent(context: *mut usize) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { answer(context, FIRST_CONTEXT + chosen_device()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDevicePrimaryCtxGetState(
    device: i32,
    flags: *mut u32,
    is_active: *mut i32,
) -> u32 {
    let get = |machine: &mut Machine| {
        let device = machine.devices.get(device as usize).ok_or(INVALID_DEVICE)?;
        Ok((device.has_runtime || device.references > 0).into())
    };
    // SAFETY: the program passed valid outputs.
    unsafe {
        flags.write(0);
        create("cuDevicePrimaryCtxGetState", is_active, get)
    }
}
