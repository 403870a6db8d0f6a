//! An NVIDIA GPU as a device. It runs no kernels of ours: the copy engines do all the work.

mod context;
mod event;
mod in_flight;
mod in_place;
mod library;
mod memory;
mod packing;
mod ring;
mod spare;
mod stream;
mod transfer;
mod veto;

use std::fmt;
use std::sync::Arc;

pub(crate) use context::Context;
pub(crate) use event::CudaEvent;
pub(crate) use in_flight::InFlight;
pub use in_place::PinnedInPlace;
pub(crate) use memory::DeviceMemory;
pub use spare::room_to_pin;
pub(crate) use stream::OwnStream;
pub(crate) use veto::Veto;

use self::in_place::PinnedRanges;
use self::ring::Ring;
use crate::device::check_lengths;
use crate::host::HostMemory;
use crate::{Chunk, Device, DeviceBuffer, Error, Event, Stream};

/// A CUDA [`Device`], in the primary context that PyTorch also uses. Clones share one ring.
///
/// Any thread may call it, and keeps whatever context was current on it.
#[derive(Clone)]
pub struct Cuda {
    pub(crate) context: Arc<Context>,
    ring: Arc<Ring>,
    in_place: PinnedRanges,
    /// For the flags of vetoes.
    flags: Arc<OwnStream>,
}

impl Cuda {
    /// Loads the driver and opens device `ordinal`, with a pinned ring of at most `ring_bytes`
    /// (128 KiB or more). Where the system limits pinning, the ring shrinks and a warning is logged.
    pub fn open(ordinal: usize, ring_bytes: usize) -> Result<Self, Error> {
        let context = Context::retain(ordinal)?;
        let ring = Arc::new(Ring::pin(&context, ring_bytes)?);
        Ok(Self {
            flags: OwnStream::create(&context)?,
            context,
            ring,
            in_place: PinnedRanges::default(),
        })
    }

    /// Refuses a buffer that is known to live elsewhere.
    pub(crate) fn check_home(
        &self,
        call: &'static str,
        buffer: &DeviceBuffer,
    ) -> Result<(), Error> {
        if buffer.owner::<HostMemory>().is_some() {
            return Err(Error::misuse(
                call,
                "a CUDA device was handed a host buffer",
            ));
        }
        match buffer.owner::<DeviceMemory>() {
            Some(memory) if !memory.context.is_same_device(&self.context) => {
                Err(Error::misuse(call, "the buffer is on another CUDA device"))
            }
            _ => Ok(()),
        }
    }
}

impl Device for Cuda {
    fn allocate(&self, len_bytes: usize) -> Result<DeviceBuffer, Error> {
        // CUDA refuses to allocate nothing.
        let block_bytes = len_bytes.max(1);
        let memory = DeviceMemory::allocate(&self.context, block_bytes)?;
        // SAFETY: `memory` owns the range, which is zeroed before anyone else sees it.
        let block = unsafe {
            DeviceBuffer::new(memory.address, block_bytes, Event::done(), Arc::new(memory))
        };
        let stream = &self.ring.up.stream;
        let mut zeroing = InFlight::new(stream, block);
        // SAFETY: `zeroing` holds the block.
        unsafe { stream.zero(zeroing.held()) }?;
        zeroing.seal()?;
        zeroing.wait()?;
        Ok(zeroing.held().slice(0..len_bytes))
    }

    fn record(&self, stream: Stream) -> Result<Event, Error> {
        // SAFETY: a `Stream` is null or live, by the contract of `Stream::from_raw`.
        unsafe { CudaEvent::record(&self.context, stream.0 as _) }
    }

    fn download(
        &self,
        mut sources: Vec<DeviceBuffer>,
        sink: &mut dyn FnMut(Chunk<'_>),
    ) -> Result<(), Error> {
        self.download_all(&mut || std::mem::take(&mut sources), sink)
    }

    fn download_all(
        &self,
        more: &mut dyn FnMut() -> Vec<DeviceBuffer>,
        sink: &mut dyn FnMut(Chunk<'_>),
    ) -> Result<(), Error> {
        let checked = || {
            let sources = more();
            (sources.iter()).try_for_each(|source| self.check_home("download", source))?;
            Ok(sources)
        };
        transfer::download(&self.ring.down, checked, sink)
    }

    fn upload(&self, pieces: &[(DeviceBuffer, &[u8])]) -> Result<(), Error> {
        check_lengths(pieces)?;
        let mut allowed = Vec::with_capacity(pieces.len());
        for piece in pieces {
            self.check_home("upload", &piece.0)?;
            match &piece.0.veto {
                Some(veto) if veto.is_set(&self.ring.up, &self.flags)? => {}
                _ => allowed.push(piece.clone()),
            }
        }
        self.in_place.upload(&self.ring.up, &allowed)
    }

    unsafe fn pin_in_place(&self, bytes: *const [u8]) -> Option<PinnedInPlace> {
        // SAFETY: the caller's promise.
        unsafe { self.in_place.pin(&self.context, bytes) }
    }

    fn pinned_bytes(&self) -> usize {
        self.ring.pinned.0
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Cuda")
            .field("context", &self.context)
            .field("pinned_bytes", &self.pinned_bytes())
            .finish()
    }
}
