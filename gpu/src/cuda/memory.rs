//! Allocations that the driver makes for us, on the device and pinned on the host.

use std::ptr;
use std::sync::Arc;

use super::context::{Context, driver};
use crate::Error;

/// The owner behind a buffer from [`Cuda`](super::Cuda)'s `allocate`.
pub(crate) struct DeviceMemory {
    pub(super) context: Arc<Context>,
    pub(super) address: usize,
}

impl DeviceMemory {
    pub(super) fn allocate(context: &Arc<Context>, len_bytes: usize) -> Result<Self, Error> {
        let mut address = 0;
        // SAFETY: the output is a local.
        unsafe { driver!(context, cuMemAlloc_v2(&mut address, len_bytes)) }?;
        Ok(Self {
            context: context.clone(),
            address: address as usize,
        })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the memory, and queued work would still be holding `self`.
        let _ = unsafe { driver!(self.context, cuMemFree_v2(self.address as u64)) };
    }
}

/// Page-locked, and so page-aligned, host memory. Only such memory is copied asynchronously.
pub(super) struct PinnedMemory {
    context: Arc<Context>,
    address: usize,
}

impl PinnedMemory {
    pub fn allocate(context: &Arc<Context>, len_bytes: usize) -> Result<Self, Error> {
        let mut start = ptr::null_mut();
        // SAFETY: the output is a local.
        unsafe { driver!(context, cuMemHostAlloc(&mut start, len_bytes, 0)) }?;
        Ok(Self {
            context: context.clone(),
            address: start.expose_provenance(),
        })
    }

    pub fn at(&self, offset_bytes: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address + offset_bytes)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the memory, and queued work would still be holding `self`.
        let _ = unsafe { driver!(self.context, cuMemFreeHost(self.at(0).cast())) };
    }
}
