//! CUDA events, each recorded exactly once.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};

use super::context::{Context, driver};
use crate::{Error, Event};

/// Without blocking sync a wait spins, on a core that the optimizer wants.
const FLAGS: u32 =
    CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;

#[derive(Debug)]
pub(crate) struct CudaEvent {
    context: Arc<Context>,
    handle: usize,
}

impl CudaEvent {
    /// # Safety
    ///
    /// `stream` must be null or a live stream.
    pub(super) unsafe fn record(context: &Arc<Context>, stream: CUstream) -> Result<Event, Error> {
        let mut handle = ptr::null_mut();
        // SAFETY: the output is a local.
        unsafe { driver!(context, cuEventCreate(&mut handle, FLAGS)) }?;
        let event = Self {
            context: context.clone(),
            handle: handle as usize,
        };
        // SAFETY: the event is new, and the caller vouches for the stream.
        unsafe { driver!(context, cuEventRecord(handle, stream)) }?;
        Ok(Event(Some(Arc::new(event))))
    }

    pub(super) fn handle(&self) -> CUevent {
        self.handle as CUevent
    }

    /// Puts this thread to sleep until the event has completed.
    pub(crate) fn synchronize(&self) -> Result<(), Error> {
        // SAFETY: `self` owns the event.
        unsafe { driver!(self.context, cuEventSynchronize(self.handle())) }
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event. CUDA still honours the waits already queued on it.
        let _ = unsafe { driver!(self.context, cuEventDestroy_v2(self.handle())) };
    }
}
