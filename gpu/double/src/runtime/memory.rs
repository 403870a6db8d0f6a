//! Allocations and copies. Unlike the driver's here, these free only after the device is idle, and
//! take pageable memory.

use std::ptr;

use super::{chosen_device, create, on_device};
use crate::machine::{Locked, Outcome, is_fresh_number, require, violation};
use crate::memory::{Place, Span};
use crate::races::Access;
use crate::schedule::Work;
use crate::timing::{Kind, Task};

/// `cudaMemcpyDefault`. Below it, bit 0 says that the target is on a device, and bit 1 the source.
const ANY_DIRECTION: u32 = 4;

/// The leading fields of `cudaPointerAttributes`.
#[repr(C)]
struct PointerAttributes {
    memory_type: u32,
    device: i32,
    on_device: usize,
    on_host: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMemGetInfo(free_bytes: *mut usize, total_bytes: *mut usize) -> u32 {
    on_device("cudaMemGetInfo", |machine, device| {
        // SAFETY: the program passed valid outputs.
        unsafe {
            free_bytes.write(machine.memory.free_bytes(Place::Device(device)));
            total_bytes.write(machine.memory.card_bytes());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMalloc(address: *mut usize, len: usize) -> u32 {
    let allocate =
        |machine: &mut Locked, device| machine.memory.allocate(Place::Device(device), len.max(1));
    // SAFETY: the program passed a valid output.
    unsafe { create("cudaMalloc", address, allocate) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaHostAlloc(address: *mut usize, len: usize, _flags: u32) -> u32 {
    let allocate = |machine: &mut Locked, _| machine.memory.allocate(Place::Pinned, len.max(1));
    // SAFETY: the program passed a valid output.
    unsafe { create("cudaHostAlloc", address, allocate) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaHostRegister(start: usize, len: usize, _flags: u32) -> u32 {
    on_device("cudaHostRegister", |machine, _| {
        machine.memory.register(Span { start, len })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaFree(address: usize) -> u32 {
    release("cudaFree", address)
}

#[unsafe(no_mangle)]
extern "C" fn cudaFreeHost(address: usize) -> u32 {
    release("cudaFreeHost", address)
}

#[unsafe(no_mangle)]
extern "C" fn cudaHostUnregister(address: usize) -> u32 {
    release("cudaHostUnregister", address)
}

fn release(call: &'static str, start: usize) -> u32 {
    on_device(call, |machine, device| {
        if start == 0 {
            return Ok(());
        }
        let place = machine.memory.place_of(Span { start, len: 1 });
        let place = place.ok_or_else(|| violation("no such allocation, or freed already"))?;
        machine.synchronize_device(
            call,
            if let Place::Device(own) = place {
                own
            } else {
                device
            },
        )?;
        machine.free(place, start)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaPointerGetAttributes(
    attributes: *mut PointerAttributes,
    start: usize,
) -> u32 {
    let get = |machine: &mut Locked, _| {
        let (memory_type, device, on_device, on_host) =
            match machine.memory.place_of(Span { start, len: 1 }) {
                None => (0, chosen_device(), 0, start),
                Some(Place::Pinned) => (1, chosen_device(), start, start),
                Some(Place::Device(device)) => (2, device, start, 0),
            };
        Ok(PointerAttributes {
            memory_type,
            device: device as i32,
            on_device,
            on_host,
        })
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("cudaPointerGetAttributes", attributes, get) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemsetAsync(to: usize, value: i32, len: usize, stream: usize) -> u32 {
    on_device("cudaMemsetAsync", |machine, device| {
        let stream = machine.resolve_stream(device, stream)?;
        machine.enqueue_fill(stream, to, value as u8, len)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudaMemcpyAsync(
    to: usize,
    from: usize,
    len: usize,
    direction: u32,
    stream: usize,
) -> u32 {
    on_device("cudaMemcpyAsync", |machine, device| {
        if len == 0 {
            return Ok(());
        }
        let stream = machine.find_stream(device, stream)?;
        let found = u32::from(is_fresh_number(to)) + 2 * u32::from(is_fresh_number(from));
        require(
            direction == found || direction == ANY_DIRECTION,
            "the pointers do not suit the direction",
        )?;
        let (source, target) = (Span { start: from, len }, Span { start: to, len });
        let places = (
            machine.memory.place_of(source),
            machine.memory.place_of(target),
        );
        // SAFETY: the program passed valid host memory, where it is not the device's.
        unsafe {
            match places {
                (Some(here), Some(there)) => {
                    machine.enqueue_copy(stream, (here, from), (there, to), len)
                }
                (None, Some(Place::Device(_))) if !is_fresh_number(from) => {
                    machine.upload_pageable(stream, ptr::with_exposed_provenance(from), target)
                }
                (Some(Place::Device(_)), None) if !is_fresh_number(to) => {
                    machine.download_pageable(stream, source, ptr::with_exposed_provenance_mut(to))
                }
                _ => Err(violation("a range is not within an allocation on a device")),
            }
        }
    })
}

/// Pageable memory is the program's again when the call returns, so these cannot be put off.
impl Locked {
    unsafe fn upload_pageable(&mut self, stream: usize, from: *const u8, to: Span) -> Outcome {
        self.catch_up(stream)?;
        // SAFETY: the caller vouches for as many bytes at `from`.
        self.memory.write(to.start, unsafe {
            std::slice::from_raw_parts(from, to.len)
        });
        let task = Task::new(Kind::Upload, "pageable", to.len);
        self.enqueue(stream, task, Work::Ran(vec![Access::write(to)]));
        Ok(())
    }

    unsafe fn download_pageable(&mut self, stream: usize, from: Span, to: *mut u8) -> Outcome {
        self.catch_up(stream)?;
        let source = self
            .memory
            .locate(from)
            .ok_or_else(|| violation("use after free"))?;
        // SAFETY: the caller vouches for as many bytes at `to`.
        unsafe { ptr::copy_nonoverlapping(source, to, from.len) };
        let task = Task::new(Kind::Download, "pageable", from.len);
        self.enqueue(stream, task, Work::Ran(vec![Access::read(from)]));
        let mark = self.mark(stream);
        self.synchronize("cudaMemcpyAsync", &mark)
    }
}
