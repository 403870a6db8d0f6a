//! What this machine offers: memory, cores and instructions.

mod cgroup;
pub(crate) mod mounts;

use std::path::Path;

use offramp_simd::Kernels;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::base::{Error, Result};

/// Beyond any machine's cores. Many more would use up the system's threads before one did work.
pub(crate) const MAX_THREADS: usize = 4096;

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
    match threads.unwrap_or_else(cores) {
        threads @ ..=MAX_THREADS => named_pool("adam", threads),
        threads => Err(Error::Invalid(format!(
            "{threads} threads are over the limit of {MAX_THREADS}. Leave the count out to get one \
             for each core"
        ))),
    }
}

pub(crate) fn named_pool(name: &'static str, threads: usize) -> Result<ThreadPool> {
    ThreadPoolBuilder::new()
        .num_threads(threads.max(1))
        .thread_name(move |index| format!("offramp-{name}{index}"))
        .build()
        .map_err(|cause| Error::Internal(format!("cannot start the {name} threads: {cause}")))
}
