//! How every call crosses the binding: without the GIL, and with failures as exceptions.

use offramp::Error;
use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid(_) => PyValueError::new_err(message),
        Error::SwapFolder { .. } | Error::Disk { .. } => PyOSError::new_err(message),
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
