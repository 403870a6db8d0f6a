//! Simulated CUDA cards: one machine behind the driver, the runtime and NCCL.
//!
//! The Rust tests reach it through a [`Double`]. `on-card` preloads it as a shared library under
//! PyTorch, with the parts in `pytorch/`; `docs/simulated-card.md` describes that.
//!
//! Queued work runs as late as stream and event order allow, or earlier as a seed decides, so a
//! missing wait yields wrong bytes. In a Rust test, fresh memory holds garbage and freed memory
//! poison. Whatever real hardware would punish only sometimes is recorded as a violation: a race
//! between streams, freeing memory under queued work, giving the driver pageable memory, calling
//! without the right context. Ranks are threads or processes, each on its own device; a mean is
//! computed in `f64` and rounded once.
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

mod backing;
mod caller;
mod control;
mod driver;
mod harness;
mod machine;
mod memory;
mod nccl;
mod process;
mod races;
mod runtime;
mod schedule;
mod timing;

pub use caller::{CallerStream, Readback};
pub use harness::{Double, WaitSite};
