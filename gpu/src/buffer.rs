//! Device memory together with what keeps it alive and what must precede its use.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::Event;
use crate::cuda::Veto;

/// An address, a length, their owner, and the event that must precede any access.
#[derive(Clone)]
pub struct DeviceBuffer {
    pub(crate) address: usize,
    len_bytes: usize,
    pub(crate) ready: Event,
    pub(crate) veto: Option<Arc<Veto>>,
    owner: Arc<dyn Any + Send + Sync>,
}

impl DeviceBuffer {
    /// Describes memory that someone else allocated, such as a tensor's. `owner` is held until
    /// every copy that touches the memory has completed, even if a call fails.
    /// [`Device::allocate`](crate::Device::allocate) is the safe way to get a buffer.
    ///
    /// # Safety
    ///
    /// While `owner` lives, the range must be initialized memory of the device that the buffer
    /// is handed to. Once `ready` has completed, nothing else may write the bytes that a call
    /// is reading, or touch those that it is writing.
    pub unsafe fn new(
        address: usize,
        len_bytes: usize,
        ready: Event,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self {
            address,
            len_bytes,
            ready,
            veto: None,
            owner,
        }
    }

    /// Where the memory starts, for the caller's own kernels.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The length in bytes.
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// The event that must precede any access.
    pub fn ready(&self) -> &Event {
        &self.ready
    }

    /// A part of this buffer, with the same owner and event.
    ///
    /// # Panics
    ///
    /// If `bytes` does not lie within the buffer.
    pub fn slice(&self, bytes: Range<usize>) -> Self {
        assert!(
            bytes.start <= bytes.end && bytes.end <= self.len_bytes,
            "bytes {bytes:?} lie outside a buffer of {}",
            self.len_bytes
        );
        Self {
            address: self.address + bytes.start,
            len_bytes: bytes.len(),
            ..self.clone()
        }
    }

    /// The same memory, to be touched only after `ready`, which replaces the earlier event.
    #[must_use]
    pub fn after(self, ready: Event) -> Self {
        Self { ready, ..self }
    }

    /// The same memory, which a GPU's uploads leave alone if the byte at `flag` is set once it is
    /// ready. The first of them then sets `report` from 0 to 2, or else to 1.
    ///
    /// # Safety
    ///
    /// The owner must keep `flag` alive on the device, and `report` in host memory. Once the event
    /// has completed, nothing else may touch either until the uploads have ended.
    #[doc(hidden)]
    #[must_use]
    pub unsafe fn unless(self, flag: usize, report: usize) -> Self {
        let flag = Self {
            address: flag,
            len_bytes: 1,
            ..self.clone()
        };
        let veto = Some(Arc::new(Veto {
            flag,
            report: report.into(),
        }));
        Self { veto, ..self }
    }

    /// Whether any other buffer refers to the same owner.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.owner) > 1
    }

    /// The owner, if it is a `T`. This tells our own allocations from foreign memory.
    pub fn owner<T: Any>(&self) -> Option<&T> {
        self.owner.downcast_ref()
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "DeviceBuffer({} bytes at {:#x})",
            self.len_bytes, self.address
        )
    }
}
