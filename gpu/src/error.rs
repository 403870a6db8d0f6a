//! What can go wrong, with the call and the cause.

/// A failure of a device, or of a request made to one.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine lacks a library, or has one that is too old.
    #[error("cannot use {library}: {cause}")]
    Unavailable {
        /// The file that was looked for.
        library: &'static str,
        /// What the loader said.
        cause: String,
    },
    /// CUDA, NCCL or the allocator refused a call.
    #[error("{call} failed: {cause}")]
    Failed {
        /// The function that was called.
        call: &'static str,
        /// Its own account of the failure.
        cause: String,
    },
    /// Not even the smallest ring could be pinned.
    #[error(
        "cannot pin the {needed_bytes} bytes of host memory that copies need at least: {cause}"
    )]
    Pinning {
        /// The size of the smallest ring.
        needed_bytes: usize,
        /// The driver's refusal.
        cause: String,
    },
    /// The arguments cannot be right. The device is still usable.
    #[error("{call}: {cause}")]
    Misuse {
        /// The method that was called.
        call: &'static str,
        /// What is wrong with its arguments.
        cause: String,
    },
}

impl Error {
    pub(crate) fn misuse(call: &'static str, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        Self::Misuse { call, cause }
    }
}
