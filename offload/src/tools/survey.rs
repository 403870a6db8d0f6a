//! Which of the engine's fast paths work on this machine.

use std::path::Path;

use offramp_simd::Kernels;
use serde::Serialize;

use crate::base::machine::{cores, kernels, memory_limit_bytes};
use crate::store::disk;

/// What works here, and for what does not, why.
#[derive(Debug, Serialize)]
pub struct MachineSurvey {
    instruction_set: Result<&'static str, String>,
    cores: usize,
    memory_bytes: u64,
    folder_is_in_ram: bool,
    o_direct: Result<(), String>,
    io_uring: Result<(), String>,
}

impl MachineSurvey {
    /// Tries the disk's fast paths in `folder`.
    pub fn take(folder: &Path) -> Self {
        let [o_direct, io_uring] = disk::try_fast_paths(folder);
        Self {
            instruction_set: kernels()
                .map(Kernels::name)
                .map_err(|cause| cause.to_string()),
            cores: cores(),
            memory_bytes: memory_limit_bytes(),
            folder_is_in_ram: disk::is_in_ram(folder),
            o_direct,
            io_uring,
        }
    }
}
