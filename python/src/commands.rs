//! What the command line needs of the engine.

use std::path::PathBuf;
use std::time::Duration;

use offramp::Error;
use pyo3::prelude::*;

use crate::calls::{to_json, with_progress};

#[pyfunction]
pub fn stress(
    py: Python<'_>,
    folder: PathBuf,
    size_bytes: u64,
    seconds: f64,
    progress: Py<PyAny>,
) -> PyResult<String> {
    with_progress(py, progress, |progress| {
        let duration = Duration::try_from_secs_f64(seconds)
            .map_err(|_| Error::Invalid(format!("--seconds cannot be {seconds}")))?;
        to_json(&offramp::stress::run(
            &folder, size_bytes, duration, progress,
        )?)
    })
}
