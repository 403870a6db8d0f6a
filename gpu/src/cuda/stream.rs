//! The streams that we create, and the work that we queue on them.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUstream, CUstream_flags};

use super::context::{Context, driver};
use super::event::CudaEvent;
use crate::{DeviceBuffer, Error, Event};

/// A stream that does not synchronize with the default one, where PyTorch computes.
///
/// Its unsafe methods queue work and return. They share one contract: the memory must be valid
/// for the work until it has completed, which an [`InFlight`](super::InFlight) sees to.
pub(crate) struct OwnStream {
    context: Arc<Context>,
    handle: usize,
}

impl OwnStream {
    pub fn create(context: &Arc<Context>) -> Result<Arc<Self>, Error> {
        let mut handle = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the output is a local.
        unsafe { driver!(context, cuStreamCreate(&mut handle, flags)) }?;
        Ok(Arc::new(Self {
            context: context.clone(),
            handle: handle as usize,
        }))
    }

    pub fn handle(&self) -> CUstream {
        self.handle as CUstream
    }

    /// Holds back later work on this stream, but not this thread, until `buffer` may be touched.
    pub fn wait_for(&self, buffer: &DeviceBuffer) -> Result<(), Error> {
        let Some(event) = &buffer.ready.0 else {
            return Ok(());
        };
        // SAFETY: both handles are alive.
        unsafe {
            driver!(
                self.context,
                cuStreamWaitEvent(self.handle(), event.handle(), 0)
            )
        }
    }

    pub(super) fn record(&self) -> Result<Event, Error> {
        // SAFETY: `self` owns the stream.
        unsafe { CudaEvent::record(&self.context, self.handle()) }
    }

    /// Waits for everything queued. It may spin, but needs no event, so it suits error paths.
    pub(super) fn drain(&self) -> Result<(), Error> {
        // SAFETY: `self` owns the stream.
        unsafe { driver!(self.context, cuStreamSynchronize(self.handle())) }
    }

    pub(super) unsafe fn zero(&self, target: &DeviceBuffer) -> Result<(), Error> {
        let (to, len) = (target.address as u64, target.len_bytes());
        // SAFETY: the contract on the type.
        unsafe { driver!(self.context, cuMemsetD8Async(to, 0, len, self.handle())) }
    }

    pub(super) unsafe fn copy_to_host(
        &self,
        source: &DeviceBuffer,
        to: *mut u8,
    ) -> Result<(), Error> {
        let (to, from, len) = (to.cast(), source.address as u64, source.len_bytes());
        // SAFETY: the contract on the type.
        unsafe {
            driver!(
                self.context,
                cuMemcpyDtoHAsync_v2(to, from, len, self.handle())
            )
        }
    }

    pub(super) unsafe fn copy_from_host(
        &self,
        from: *const u8,
        target: &DeviceBuffer,
    ) -> Result<(), Error> {
        let (to, from, len) = (target.address as u64, from.cast(), target.len_bytes());
        // SAFETY: the contract on the type.
        unsafe {
            driver!(
                self.context,
                cuMemcpyHtoDAsync_v2(to, from, len, self.handle())
            )
        }
    }

    pub unsafe fn copy_on_device(
        &self,
        source: &DeviceBuffer,
        target: &DeviceBuffer,
    ) -> Result<(), Error> {
        let len = source.len_bytes();
        assert_eq!(len, target.len_bytes());
        let (to, from) = (target.address as u64, source.address as u64);
        // SAFETY: the contract on the type.
        unsafe {
            driver!(
                self.context,
                cuMemcpyDtoDAsync_v2(to, from, len, self.handle())
            )
        }
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: `self` owns the stream.
        let _ = unsafe { driver!(self.context, cuStreamDestroy_v2(self.handle())) };
    }
}
