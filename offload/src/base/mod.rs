//! What every other folder may need: errors, memory, clocks, and the facts of the machine.
//!
//! Nothing here knows of parameters or of optimizers.

mod arena;
mod error;
pub(crate) mod machine;
mod meters;

pub use arena::Arena;
pub(crate) use arena::Counters;
pub(crate) use error::Bytes;
pub use error::{Error, Result, format_bytes};
pub(crate) use meters::{Meters, Resource};

/// Hears how many bytes more of some long work are done. An error from it ends the work.
pub type OnProgress<'a> = &'a mut dyn FnMut(u64) -> Result<()>;
