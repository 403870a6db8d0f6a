//! What a caller tells the engine before it starts.

use std::path::PathBuf;

use offramp_simd::Dtype;

use crate::config::{Config, LossScale, Offload, Precision};

/// One flat tensor of the model, or one rank's shard of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// Names it in messages.
    pub name: String,
    /// Its length; zero is fine.
    pub elements: usize,
    /// The type of its weights.
    pub dtype: Dtype,
}

/// A folder for the swap file.
#[derive(Clone, Debug, PartialEq)]
pub struct SwapFolder {
    /// Created if it is missing.
    pub path: PathBuf,
    /// The config key that errors blame.
    pub key: String,
}

impl SwapFolder {
    /// A folder that no config named.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            key: "swap_folder".to_owned(),
        }
    }
}

/// How gradients are treated, and where state lives. The place never changes a result.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The type that gradients add up in; by default, their parameter's.
    pub gradient_dtype: Option<Dtype>,
    /// The global norm that gradients are clipped to.
    pub gradient_clipping: Option<f64>,
    /// The factor that gradients carry so that fp16 does not flush them to zero.
    pub loss_scale: Option<LossScale>,
    /// Without one, everything stays in RAM.
    pub swap_folder: Option<SwapFolder>,
    /// Caps the engine's RAM. Without a cap, all optimizer state goes to the swap folder.
    pub host_memory_bytes: Option<u64>,
    /// Threads that update; by default, one for each core.
    pub threads: Option<usize>,
}

impl From<Precision> for Dtype {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Fp32 => Dtype::F32,
            Precision::Bf16 => Dtype::Bf16,
            Precision::Fp16 => Dtype::F16,
        }
    }
}

impl From<&Config> for Settings {
    fn from(config: &Config) -> Self {
        let swap_folder = match &config.optimizer_offload {
            Offload::Nvme { path } => Some(SwapFolder {
                path: path.clone(),
                key: "zero_optimization.offload_optimizer.nvme_path".to_owned(),
            }),
            Offload::Cpu | Offload::None => None,
        };
        Self {
            gradient_dtype: config.gradient_dtype.map(Dtype::from),
            gradient_clipping: config.gradient_clipping,
            loss_scale: config.loss_scale,
            swap_folder,
            host_memory_bytes: config.host_memory_bytes,
            threads: config.threads,
        }
    }
}
