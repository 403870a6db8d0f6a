//! Reads DeepSpeed configs, in the forms in which people save them.
//!
//! Bytes are decoded (`text`), parsed into a tree (`syntax`), sorted against the table of known
//! keys (`keys`, `survey`), and resolved into a [`Config`] (`resolve`), of which the engine takes
//! its part (`settings`).
//!
//! ```
//! use offramp::config::{Config, Offload};
//!
//! let text = r#"{
//!     "train_batch_size": 32,
//!     "train_micro_batch_size_per_gpu": 4,
//!     "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}
//! }"#;
//! let config = Config::from_json(text, 2)?;
//! assert_eq!(config.batch.accumulation_steps, 4);
//! assert_eq!(config.optimizer_offload, Offload::Cpu);
//! # Ok::<(), offramp::config::ConfigError>(())
//! ```

mod bare_words;
mod entry;
mod error;
mod hjson;
mod keys;
pub(crate) mod launcher;
mod monitors;
mod optimizer;
mod references;
pub(crate) mod resolve;
pub(crate) mod scheduler;
mod settings;
mod survey;
mod syntax;
mod text;
mod types;

use std::path::Path;

pub use error::ConfigError;
pub use types::{
    Autocast, Batch, Config, ExternalOptimizer, Level, Monitor, Notice, Offload, OptimizerConfig,
    Precision, SchedulerConfig, Service,
};

pub use crate::optim::LossScale;
pub(crate) use resolve::check_job_name;
use syntax::Format;

/// The largest config that is read, in bytes.
pub const MAX_BYTES: usize = 1 << 20;

/// How deeply sections and lists may nest.
pub const MAX_DEPTH: usize = 32;

impl Config {
    /// Reads a JSON, Hjson or YAML file, for a job of `world_size` ranks.
    pub fn from_path(path: &Path, world_size: u64) -> Result<Config, ConfigError> {
        let read = || {
            let (text, encoding_notice) = text::read(path)?;
            let text = text::normalize(&text);
            let mut config = Config::parse(&text, Format::of(path, &text), world_size)?;
            config.notices.extend(encoding_notice);
            Ok(config)
        };
        read().map_err(|error: ConfigError| error.in_file(path))
    }

    /// Reads JSON or Hjson text, such as a dict that went through Python's `json.dumps`.
    pub fn from_json(json: &str, world_size: u64) -> Result<Config, ConfigError> {
        text::check_size(json.len())?;
        Config::parse(&text::normalize(json), Format::Hjson, world_size)
    }

    fn parse(text: &str, format: Format, world_size: u64) -> Result<Config, ConfigError> {
        let document = syntax::parse(text, format)?;
        resolve::resolve(survey::Survey::of(&document)?, world_size)
    }
}
