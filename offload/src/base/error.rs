//! What can go wrong in the engine.

use std::io;
use std::path::{Path, PathBuf};

/// An engine's result.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. `Disk`, `ModelFile`, `Device`, `Rank` and `Internal` latch: later calls
/// return them too.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or setting is unusable. Nothing was changed.
    #[error("{0}")]
    Invalid(String),

    /// The swap folder cannot hold the job. Nothing was allocated.
    #[error("{key}: cannot keep {} of swap in {}: {cause}", Bytes(*needed_bytes), path.display())]
    SwapFolder {
        /// The config key that named the folder.
        key: String,
        /// The folder.
        path: PathBuf,
        /// The size of the swap file.
        needed_bytes: u64,
        /// What stood in the way.
        cause: String,
    },

    /// The swap file failed, or returned other bytes than were written.
    #[error("the swap file in {} failed at byte {offset_bytes}: {cause}", path.display())]
    Disk {
        /// The swap folder; the file itself has no name.
        path: PathBuf,
        /// Where the page starts in the file.
        offset_bytes: u64,
        /// The failed operation and its reason.
        cause: String,
    },

    /// A file that weights are read from has failed, or has been overwritten.
    #[error("the model's file {} failed: {cause}", path.display())]
    ModelFile {
        /// Its name when the model was loaded.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },

    /// A checkpoint's file could not be read or written. The engine is unharmed.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// "read" or "write".
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The class of the failure.
        kind: io::ErrorKind,
        /// The system's reason.
        cause: String,
    },

    /// A checkpoint is damaged, too new, or of another model. Nothing was changed.
    #[error("cannot load {}: {cause}", path.display())]
    Checkpoint {
        /// The file or folder at fault.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },

    /// A copy to or from the device failed.
    #[error(transparent)]
    Device(#[from] offramp_gpu::Error),

    /// Another rank died, failed, or cannot be reached.
    #[error("{0}")]
    Rank(String),

    /// The service cannot be reached, or reports a failure.
    #[error("{0}")]
    Service(String),

    /// The service reports the failure of a file.
    #[error("{0}")]
    ServiceStorage(String),

    /// So many steps in a row were skipped that training will not recover.
    #[error(
        "stopping: {steps} steps in a row had a non-finite gradient, this one first in \
         '{parameter}'. Check the weights, the data and the learning rate"
    )]
    Diverged {
        /// The length of the run of skipped steps.
        steps: u64,
        /// The first parameter whose gradient was not finite.
        parameter: String,
    },

    /// A worker panicked or could not start.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    /// Runs `work`, and turns a panic into [`Error::Internal`].
    pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            Err(Error::Internal(text.unwrap_or("a panic").to_owned()))
        })
    }

    pub(crate) fn reading(path: &Path) -> impl FnOnce(io::Error) -> Self {
        Self::in_file("read", path)
    }

    pub(crate) fn writing(path: &Path) -> impl FnOnce(io::Error) -> Self {
        Self::in_file("write", path)
    }

    fn in_file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File {
            action,
            path: path.to_owned(),
            kind: cause.kind(),
            cause: cause.to_string(),
        }
    }

    pub(crate) fn refusing(path: &Path, cause: impl Into<String>) -> Self {
        Self::Checkpoint {
            path: path.to_owned(),
            cause: cause.into(),
        }
    }

    pub(crate) fn latches(&self) -> bool {
        matches!(
            self,
            Self::Disk { .. }
                | Self::ModelFile { .. }
                | Self::Device(_)
                | Self::Rank(_)
                | Self::Internal(_)
        )
    }
}

/// A size for messages: exact, with a round figure beside it.
pub(crate) struct Bytes(pub u64);

impl std::fmt::Display for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes ({})", self.0, format_bytes(self.0 as f64))
    }
}

/// A size as a round figure, such as "26.0 GiB".
pub fn format_bytes(size_bytes: f64) -> String {
    let unit_bytes = |shift: u32| (1u64 << shift) as f64;
    let (shift, unit) = [(40, "TiB"), (30, "GiB"), (20, "MiB")]
        .into_iter()
        .find(|&(shift, _)| size_bytes >= unit_bytes(shift))
        .unwrap_or((10, "KiB"));
    format!("{:.1} {unit}", size_bytes / unit_bytes(shift))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_takes_the_largest_unit_that_it_fills() {
        let shown = [0, 1536, (1 << 20) - 1, 1 << 20, 26 << 30, 3u64 << 39]
            .map(|bytes| format_bytes(bytes as f64))
            .join(", ");
        assert_eq!(
            shown,
            "0.0 KiB, 1.5 KiB, 1024.0 KiB, 1.0 MiB, 26.0 GiB, 1.5 TiB"
        );
        assert_eq!(Bytes(2048).to_string(), "2048 bytes (2.0 KiB)");
    }
}
