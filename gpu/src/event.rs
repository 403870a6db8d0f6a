//! Streams that callers lend us, and points in their work.

use std::sync::Arc;

use crate::Error;
use crate::cuda::CudaEvent;

/// A caller's CUDA stream, borrowed. The default is CUDA's default stream. The host ignores it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stream(pub(crate) usize);

impl Stream {
    /// Borrows a `CUstream`, as PyTorch's `Stream.cuda_stream` gives it.
    ///
    /// # Safety
    ///
    /// Whenever the result is handed to a CUDA device, `handle` must be 0 or a live stream.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self(handle)
    }
}

/// A point in a stream's work. Clones share it.
#[derive(Clone, Debug)]
pub struct Event(pub(crate) Option<Arc<CudaEvent>>);

impl Event {
    /// An event that is already complete, on every kind of device.
    pub fn done() -> Self {
        Self(None)
    }

    /// False for an event that was complete from the start, as all the host's are.
    pub fn may_be_pending(&self) -> bool {
        self.0.is_some()
    }

    /// Puts this thread to sleep until the event has completed.
    pub fn wait(&self) -> Result<(), Error> {
        self.0.as_ref().map_or(Ok(()), |event| event.synchronize())
    }
}
