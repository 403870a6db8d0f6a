//! How every call crosses the binding: without the GIL, and with failures as exceptions.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use offramp::Error;
use offramp::binding::OnProgress;
use pyo3::exceptions::{PyFileNotFoundError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pub const SIGNAL_POLL: Duration = Duration::from_millis(50);

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid(_) | Error::Checkpoint { .. } => PyValueError::new_err(message),
        Error::File {
            kind: ErrorKind::NotFound,
            ..
        } => PyFileNotFoundError::new_err(message),
        Error::SwapFolder { .. }
        | Error::Disk { .. }
        | Error::ModelFile { .. }
        | Error::File { .. }
        | Error::ServiceStorage(_) => PyOSError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// Runs `work` with the GIL released. A panic becomes an ordinary exception.
pub fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> offramp::Result<T> + Send,
) -> PyResult<T> {
    py.detach(|| Error::catching(work)).map_err(exception)
}

/// [`detached`] for long work, which tells `report` of its bytes now and then. Ctrl-C ends it.
pub fn with_progress<T: Send>(
    py: Python<'_>,
    report: Py<PyAny>,
    work: impl FnOnce(OnProgress<'_>) -> offramp::Result<T> + Send,
) -> PyResult<T> {
    let (mut raised, mut untold_bytes, mut told_at) = (None, 0, Instant::now());
    let result = detached(py, || {
        work(&mut |bytes| {
            untold_bytes += bytes;
            if told_at.elapsed() >= SIGNAL_POLL {
                let bytes = std::mem::take(&mut untold_bytes);
                raised = Python::attach(|py| {
                    py.check_signals().and_then(|()| report.call1(py, (bytes,)))
                })
                .err();
                told_at = Instant::now();
            }
            match &raised {
                None => Ok(()),
                Some(_) => Err(Error::Invalid("it was interrupted".to_owned())),
            }
        })
    });
    raised
        .map_or(result, Err)
        .and_then(|value| report.call1(py, (untold_bytes,)).map(|_| value))
}

/// The package passes what is too large for a signature as JSON.
pub fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> offramp::Result<T> {
    serde_json::from_str(text).map_err(|cause| Error::Invalid(cause.to_string()))
}

pub fn to_json(value: &impl serde::Serialize) -> offramp::Result<String> {
    serde_json::to_string(value).map_err(|cause| Error::Internal(cause.to_string()))
}

/// A value with threads behind it. A forked child has the value but not the threads, so there it
/// can be neither used nor dropped.
pub struct Unforked<T> {
    value: Option<T>,
    pid: u32,
}

impl<T> Unforked<T> {
    pub fn new(value: T) -> Self {
        Self {
            value: Some(value),
            pid: std::process::id(),
        }
    }

    pub fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| std::process::id() == self.pid).ok_or_else(|| {
            PyRuntimeError::new_err(
                "a forked process, such as a DataLoader worker, cannot use a model or optimizer \
                 that Offramp manages in its parent. Give it a copy.deepcopy() made before the fork",
            )
        })
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if std::process::id() != self.pid {
            std::mem::forget(self.value.take());
        }
    }
}
