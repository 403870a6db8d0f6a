//! Combines the gradients of several ranks, for Rust callers.
//!
//! PyTorch programs reduce through `torch.distributed` instead, and use only [`buckets`].

pub mod buckets;
mod library;
mod nccl;
mod reducer;

pub use buckets::shard_range;
pub use nccl::{Nccl, NcclId};
pub use reducer::Reducer;

use crate::{DeviceBuffer, Error, Event};

/// The element type of a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// The upper half of an `f32`.
    Bf16,
    /// IEEE half precision.
    F16,
}

impl Dtype {
    /// The size of one element.
    pub fn size_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }
}

/// One rank's end of a group. Every rank must make the same calls, with the same sizes, in the
/// same order. A rank that gets an error should end the job, as the others may be waiting for it.
pub trait Collective: Send {
    /// This rank, counted from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// Queues the mean of all ranks' `input`, of which rank `r` gets the `r`th part in `output`.
    ///
    /// `input` is `world_size` times as long as `output`, and apart from it. The work waits for
    /// both buffers' events, and both are held at least until the returned event has completed.
    fn reduce_scatter(
        &mut self,
        dtype: Dtype,
        input: &DeviceBuffer,
        output: &DeviceBuffer,
    ) -> Result<Event, Error>;

    /// Replaces each value with its sum over all ranks, such as the squares of a global norm.
    fn all_reduce(&mut self, values: &mut [f64]) -> Result<(), Error>;
}
