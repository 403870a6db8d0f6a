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
//! [`Engine::save`] and [`Engine::load`] keep and resume the training, and [`export_weights`] writes
//! the model for other tools. [`config`] reads DeepSpeed's configs into [`Settings`]. Notices go to the
//! `log` crate.

// Each folder imports only those before it in this list, which `tests/layers.rs` holds them to:
// base, optim, plan, store, config, engine, checkpoint, session, service, tools.
mod base;
mod checkpoint;
pub mod config;
mod engine;
mod optim;
mod plan;
mod service;
mod session;
mod store;
mod tools;

pub use offramp_gpu as gpu;
pub use offramp_simd::{Adagrad, Adam, Dtype, Floats, Lion, MomentFormat, Rule, bf16, f16};

pub use base::{Error, Result};
pub use checkpoint::export_weights;
pub use engine::{Engine, Milestone, Norm, Outcome};
pub use optim::{Field, Group, Optimizer};
pub use plan::{Parameter, Plan, Settings, SwapFolder};
pub use store::Traffic;

/// What the Python binding needs beyond the API. Any release may change it.
#[doc(hidden)]
pub mod binding {
    pub use offramp_simd::{Weights, move_bytes, read_masters};
    pub use twox_hash::XxHash3_64;

    pub use crate::base::{Arena, OnProgress, format_bytes};
    pub use crate::checkpoint::{
        Base, Checkpoint, Place, Save, Tensor, TensorWriter, export, find_foreign, merge,
    };
    pub use crate::config::launcher::read_any;
    pub use crate::config::resolve::{LIVE_PARAMETERS, PREFETCH_PARAMETERS};
    pub use crate::config::scheduler::scheduler_minimum;
    pub use crate::engine::{Part, Placed, Terms};
    pub use crate::optim::{InPlaceOptimizer, InPlaceTensor, check_hyperparameter};
    pub use crate::plan::forecast::{ACTIVATION_WINDOW_SHARE, SUM_SHARE};
    pub use crate::plan::{
        Account, Batch, Budget, DevicePlan, DeviceRequest, Gauge, MOST_MICRO_BATCHES, ModelBytes,
        Move, Needs, Ram, Rates, Schedule, Share, Visit, turns_save_time,
    };
    pub use crate::service::{Client, Control, Opening, Options, Saves, Server};
    pub use crate::session::{Call, Operand, Session, Step, StepReport, Transport};
    pub use crate::store::disk::model_drive;
    pub use crate::store::{Blob, Blobs, Origins, Scratch, free_bytes};
    pub use crate::tools::{DriveSurvey, MachineSurvey, Question, stress, update_rate};
}
