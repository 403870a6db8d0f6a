//! Moves gradients and weights between a device and the host.
//!
//! A [`Device`] is either [`Cuda`], which streams through a bounded ring of pinned memory, or the
//! [`Host`] itself. A [`DeviceBuffer`] carries its owner and the event that must precede any
//! access, so a copy can neither start early nor outlive its memory. With several ranks, a
//! [`Reducer`] first cuts each gradient down to this rank's shard of the mean.
//!
//! ```
//! use offramp_gpu::{Cuda, Device, Host};
//!
//! let device: Box<dyn Device> = match Cuda::open(0, 8 << 20) {
//!     Ok(cuda) => Box::new(cuda),
//!     Err(_) => Box::new(Host),
//! };
//! let buffer = device.allocate(3)?;
//! device.upload(&[(buffer.clone(), &[1, 2, 3])])?;
//! let mut bytes = Vec::new();
//! device.download(vec![buffer], &mut |chunk| bytes.extend_from_slice(chunk.bytes))?;
//! assert_eq!(bytes, [1, 2, 3]);
//! # Ok::<(), offramp_gpu::Error>(())
//! ```

mod buffer;
mod collective;
mod cuda;
mod device;
mod error;
mod event;
mod host;

pub use buffer::DeviceBuffer;
#[doc(hidden)]
pub use collective::buckets;
pub use collective::{Collective, Dtype, Nccl, NcclId, Reducer, shard_range};
pub use cuda::Cuda;
#[doc(hidden)]
pub use cuda::{PinnedInPlace, room_to_pin};
pub use device::{CHUNK_ALIGN_BYTES, Chunk, Device};
pub use error::Error;
pub use event::{Event, Stream};
pub use host::Host;
