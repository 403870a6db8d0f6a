//! What this machine offers: memory, cores and instructions.

mod cgroup;

use std::path::Path;

use offramp_simd::Kernels;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::Serialize;

use crate::disk;
use crate::error::{Error, Result};

/// What works here, and for what does not, why.
#[derive(Debug, Serialize)]
pub struct Survey {
    instruction_set: std::result::Result<&'static str, String>,
    cores: usize,
    memory_bytes: u64,
    folder_is_in_ram: bool,
    o_direct: std::result::Result<(), String>,
    io_uring: std::result::Result<(), String>,
}

impl Survey {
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

/// The RAM that this process may have. Swap does not count, since a step touches all the state.
pub(crate) fn memory_limit_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    let installed_bytes = info.totalram * u64::from(info.mem_unit);
    installed_bytes.min(cgroup::memory_limit_bytes(Path::new("/")).unwrap_or(u64::MAX))
}

pub(crate) fn kernels() -> Result<Kernels> {
    Kernels::detect().map_err(|cause| Error::Invalid(cause.to_string()))
}

/// The cores that this process may use. Launchers set `OMP_NUM_THREADS` to 1, so it is no guide.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Starts `threads` workers, or one for each core.
pub(crate) fn thread_pool(threads: Option<usize>) -> Result<ThreadPool> {
    ThreadPoolBuilder::new()
        .num_threads(threads.unwrap_or_else(cores).max(1))
        .thread_name(|index| format!("offramp-adam{index}"))
        .build()
        .map_err(|cause| Error::Internal(format!("cannot start the update threads: {cause}")))
}
