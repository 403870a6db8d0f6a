//! Moves gradients and weights between a device and the host.

mod buffer;
mod device;
mod error;
mod event;
mod host;

pub use buffer::DeviceBuffer;
pub use device::{CHUNK_ALIGN_BYTES, Chunk, Device};
pub use error::Error;
pub use event::{Event, Stream};
pub use host::Host;

/// A CUDA device.
pub enum Cuda {}

impl Cuda {
    /// Opens device `ordinal`.
    pub fn open(_ordinal: usize, _ring_bytes: usize) -> Result<Self, Error> {
        Err(Error::Misuse {
            call: "Cuda::open",
            cause: "this build has no CUDA support".into(),
        })
    }
}

impl Device for Cuda {
    fn allocate(&self, _: usize) -> Result<DeviceBuffer, Error> {
        match *self {}
    }
    fn record(&self, _: Stream) -> Result<Event, Error> {
        match *self {}
    }
    fn download(&self, _: Vec<DeviceBuffer>, _: &mut dyn FnMut(Chunk<'_>)) -> Result<(), Error> {
        match *self {}
    }
    fn upload(&self, _: &[(DeviceBuffer, &[u8])]) -> Result<(), Error> {
        match *self {}
    }
    fn pinned_bytes(&self) -> usize {
        match *self {}
    }
}
