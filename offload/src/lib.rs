//! An engine for Adam, Lion and Adagrad, whose optimizer state lives in RAM or on NVMe.
//!
//! An [`Engine`] takes gradients as backward produces them, clips them by their global norm, and
//! updates the weights on the CPU behind the caller's next forward. The result is that of PyTorch's
//! `AdamW` on fp32 masters, and does not depend on the tier, the threads or the instruction set.
//!
//! ```
//! use std::sync::Arc;
//!
//! use offramp::gpu::{Event, Host};
//! use offramp::{Dtype, Engine, Field, Floats, Group, Parameter, Settings, SwapFolder};
//!
//! # let folder = tempfile::tempdir()?;
//! let mut settings = Settings::default();
//! settings.swap_folder = Some(SwapFolder::new(folder.path()));
//! let bias = Parameter::new("bias", 2, Dtype::Bf16);
//! let engine = Engine::new(vec![bias], &settings, Arc::new(Host))?;
//! engine.write(0, Field::Master, 0, &[1.0, -1.0])?;
//!
//! engine.add_gradient(0, Floats::F32(&[0.5, -0.5]))?;
//! engine.step(&[Group::adamw(0.1)], Event::done())?;
//!
//! let mut masters = [0.0; 2];
//! engine.read(0, Field::Master, 0, &mut masters)?;
//! assert!((masters[0] - 0.899).abs() < 1e-6);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`config`] reads DeepSpeed's configs into [`Settings`]. Notices go to the `log` crate.

mod arena;
#[doc(hidden)]
pub mod call;
#[doc(hidden)]
pub mod checkpoint;
pub mod config;
mod disk;
mod engine;
mod error;
mod group;
mod in_place;
mod machine;
mod meters;
mod plan;
mod policy;
mod remainders;
mod scratch;
#[doc(hidden)]
pub mod service;
mod settings;
mod shelf;
mod store;
#[doc(hidden)]
pub mod stress;

pub use offramp_gpu as gpu;
pub use offramp_simd::{Adagrad, Adam, Dtype, Floats, Lion, MomentFormat, Rule, bf16, f16};

pub use engine::{Engine, Field, Milestone, Norm, Outcome, Traffic};
pub use error::{Error, Result};
pub use group::{Group, Optimizer};
pub use plan::Plan;
pub use settings::{Parameter, Settings, SwapFolder};
// These serve the Python binding, and are not part of the stable API.
#[doc(hidden)]
pub use {
    arena::Arena,
    engine::Part,
    in_place::{InPlaceOptimizer, Tensor},
    machine::Survey,
    offramp_simd::{Weights, move_bytes, read_masters},
    plan::Ram,
    scratch::Scratch,
    shelf::{Shelf, Shelved},
};
