//! The host as a device: ordinary memory, no streams and no ring.

use std::alloc::{self, Layout};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{ptr, slice};

use crate::cuda::DeviceMemory;
use crate::device::check_lengths;
use crate::{Chunk, Device, DeviceBuffer, Error, Event, Stream};

/// A [`Device`] over ordinary memory. A download lends each source as one chunk, without a copy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host;

impl Device for Host {
    fn allocate(&self, len_bytes: usize) -> Result<DeviceBuffer, Error> {
        let memory = HostMemory::zeroed(len_bytes).ok_or_else(|| Error::Failed {
            call: "allocate",
            cause: format!("the host has no room for {len_bytes} bytes"),
        })?;
        // SAFETY: `memory` owns the zeroed range, and its claims keep accesses apart.
        Ok(
            unsafe {
                DeviceBuffer::new(memory.address, len_bytes, Event::done(), Arc::new(memory))
            },
        )
    }

    fn record(&self, _stream: Stream) -> Result<Event, Error> {
        Ok(Event::done())
    }

    fn download(
        &self,
        sources: Vec<DeviceBuffer>,
        sink: &mut dyn FnMut(Chunk<'_>),
    ) -> Result<(), Error> {
        sources
            .iter()
            .try_for_each(|buffer| check_kind("download", buffer))?;
        for (source, buffer) in sources.into_iter().enumerate() {
            if buffer.len_bytes() == 0 {
                continue;
            }
            let _claim = Claim::take("download", &buffer, false)?;
            let start = ptr::with_exposed_provenance(buffer.address);
            // SAFETY: the buffer keeps the range alive. The claim, or for foreign memory the
            // contract of `DeviceBuffer::new`, keeps writers away.
            let bytes = unsafe { slice::from_raw_parts(start, buffer.len_bytes()) };
            sink(Chunk {
                source,
                offset_bytes: 0,
                bytes,
            });
        }
        Ok(())
    }

    fn upload(&self, pieces: &[(DeviceBuffer, &[u8])]) -> Result<(), Error> {
        check_lengths(pieces)?;
        pieces
            .iter()
            .try_for_each(|(target, _)| check_kind("upload", target))?;
        for (target, bytes) in pieces {
            // Weights that were updated in place are already where they belong.
            if bytes.is_empty() || bytes.as_ptr().addr() == target.address {
                continue;
            }
            let _claim = Claim::take("upload", target, true)?;
            let start = ptr::with_exposed_provenance_mut(target.address);
            // SAFETY: the lengths agree and the buffer keeps the range alive. The claim, or for
            // foreign memory the contract of `DeviceBuffer::new`, keeps everyone else away.
            unsafe { ptr::copy(bytes.as_ptr(), start, bytes.len()) };
        }
        Ok(())
    }

    fn pinned_bytes(&self) -> usize {
        0
    }
}

fn check_kind(call: &'static str, buffer: &DeviceBuffer) -> Result<(), Error> {
    if buffer.ready.0.is_some() || buffer.owner::<DeviceMemory>().is_some() {
        return Err(Error::misuse(
            call,
            "the host was handed a CUDA buffer or event",
        ));
    }
    Ok(())
}

/// What [`Host::allocate`] hands out.
pub(crate) struct HostMemory {
    address: usize,
    layout: Layout,
    /// Buffers can be cloned in safe code, so overlapping use has to be caught at run time.
    accesses: Mutex<Vec<Access>>,
}

impl HostMemory {
    fn zeroed(len_bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(len_bytes.max(1), 64).ok()?;
        // SAFETY: the layout is not empty.
        let address = unsafe { alloc::alloc_zeroed(layout) }.expose_provenance();
        (address != 0).then(|| Self {
            address,
            layout,
            accesses: Mutex::default(),
        })
    }

    fn accesses(&self) -> MutexGuard<'_, Vec<Access>> {
        self.accesses.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated this with this layout, and no buffer refers to it any more.
        unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(self.address), self.layout) };
    }
}

#[derive(Clone, PartialEq)]
struct Access {
    addresses: Range<usize>,
    writes: bool,
}

impl Access {
    fn conflicts_with(&self, other: &Self) -> bool {
        (self.writes || other.writes)
            && self.addresses.start < other.addresses.end
            && other.addresses.start < self.addresses.end
    }
}

/// A borrow of part of a [`HostMemory`], given back on drop.
struct Claim<'a> {
    memory: &'a HostMemory,
    access: Access,
}

impl<'a> Claim<'a> {
    /// Foreign memory needs no claim.
    fn take(
        call: &'static str,
        buffer: &'a DeviceBuffer,
        writes: bool,
    ) -> Result<Option<Self>, Error> {
        let Some(memory) = buffer.owner::<HostMemory>() else {
            return Ok(None);
        };
        let addresses = buffer.address..buffer.address + buffer.len_bytes();
        let access = Access { addresses, writes };
        let mut accesses = memory.accesses();
        if accesses.iter().any(|other| other.conflicts_with(&access)) {
            return Err(Error::misuse(call, "another copy is using the same bytes"));
        }
        accesses.push(access.clone());
        Ok(Some(Self { memory, access }))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let mut accesses = self.memory.accesses();
        if let Some(index) = accesses.iter().position(|other| *other == self.access) {
            accesses.swap_remove(index);
        }
    }
}
