//! What the device holds: its budget, and which blocks of weights are in its cache.
//!
//! The caller owns the device's allocator, so it allocates and frees. These types only decide.

mod budget;
mod fit;
mod order;
mod room;
mod schedule;
#[cfg(test)]
mod tests;

pub use budget::{DevicePlan, DeviceRequest, ModelBytes};
pub use fit::{Batch, Needs};
pub use room::Gauge;
pub(crate) use room::left_for_cache;
pub use schedule::{Move, Schedule, Share, Visit};
