//! A strict stand-in for the CUDA driver and NCCL, which the real CUDA path loads.
//!
//! Queued work runs as late as stream and event order allow, or earlier as a seed decides, so a
//! missing wait yields wrong bytes. Fresh memory holds garbage and freed memory poison. Whatever
//! real hardware would punish only sometimes is recorded as a violation: freeing memory under
//! queued work, copying through pageable memory, calling without the right context. Ranks are
//! threads, each on its own device; a mean is computed in `f64` and rounded once.
//!
//! ```
//! use offramp_gpu::{Cuda, Device};
//! use offramp_gpu_double::Double;
//!
//! let double = Double::load(7);
//! let cuda = Cuda::open(0, 1 << 20)?;
//! let (compute, gradient) = (double.stream(0), double.tensor(0, 3));
//! compute.write(&gradient, &[1, 2, 3]);
//! let gradient = gradient.after(cuda.record(compute.handle())?);
//! cuda.download(vec![gradient], &mut |chunk| assert_eq!(chunk.bytes, [1, 2, 3]))?;
//! drop(cuda);
//! double.assert_clean();
//! # Ok::<(), offramp_gpu::Error>(())
//! ```

#[macro_use]
mod symbols;

mod caller;
mod driver;
mod harness;
mod machine;
mod memory;
mod nccl;
mod schedule;

pub use caller::{CallerStream, Readback};
pub use harness::{Double, WaitSite};
