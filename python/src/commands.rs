//! What the command line needs of the engine.

use std::path::PathBuf;
use std::time::Duration;

use offramp::binding::{self, Budget, Control, DriveSurvey, MachineSurvey, Options, Ram, Server};
use offramp::gpu::{Cuda, Device};
use offramp::{Error, Settings};
use pyo3::prelude::*;

use crate::calls::{SIGNAL_POLL, detached, from_json, to_json, with_progress};
use crate::memory::Span;

/// What is left for training of this machine's RAM.
#[pyfunction]
pub fn usable_ram_bytes() -> u64 {
    Ram::usable_bytes(Ram::of_this_machine())
}

#[pyfunction]
pub fn format_bytes(size_bytes: f64) -> String {
    binding::format_bytes(size_bytes)
}

#[pyfunction]
pub fn move_bytes(
    py: Python<'_>,
    read: Span,
    mut written: Vec<Span>,
    turns: usize,
) -> PyResult<()> {
    detached(py, || {
        let written = written
            .iter_mut()
            .map(Span::host_mut)
            .collect::<Result<_, _>>()?;
        binding::move_bytes(read.host()?, written, turns);
        Ok(())
    })
}

/// Rates are in bytes a second.
#[pyfunction]
pub fn model_drive(folder: PathBuf, read_rate: f64, write_rate: f64) {
    binding::model_drive(folder, read_rate, write_rate);
}

#[pyfunction]
pub fn time_update(py: Python<'_>) -> PyResult<f64> {
    detached(py, binding::update_rate)
}

#[pyfunction]
pub fn survey(py: Python<'_>, folder: PathBuf) -> PyResult<String> {
    detached(py, || to_json(&MachineSurvey::take(&folder)))
}

#[pyfunction]
pub fn survey_drive(py: Python<'_>, folder: PathBuf) -> PyResult<String> {
    detached(py, || to_json(&DriveSurvey::take(&folder)))
}

#[pyfunction]
pub fn free_bytes(py: Python<'_>, folder: PathBuf) -> Option<u64> {
    py.detach(|| binding::free_bytes(&folder))
}

/// Opens the first GPU as an engine would. Returns the bytes that it pinned, and that it asked for.
#[pyfunction]
pub fn pin_ring(py: Python<'_>) -> PyResult<(usize, usize)> {
    let wanted_bytes = Budget::of(&Settings::default()).pinned_ring_bytes();
    detached(py, || {
        Ok((Cuda::open(0, wanted_bytes)?.pinned_bytes(), wanted_bytes))
    })
}

/// Serves for as long as `goes_on`, which is asked many times a second. If the jobs then cannot be
/// saved, it tells `on_unsaved` why, and serves on.
#[pyfunction]
pub fn serve(
    py: Python<'_>,
    socket: PathBuf,
    host_memory_bytes: Option<u64>,
    threads: Option<usize>,
    checkpoint_folder: Option<PathBuf>,
    goes_on: Py<PyAny>,
    on_unsaved: Py<PyAny>,
) -> PyResult<()> {
    let options = Options {
        host_memory_bytes,
        threads,
        checkpoint_folder,
    };
    let mut server = detached(py, || Server::bind(&socket, options))?;
    loop {
        let mut serve = || {
            while goes_on.call0(py)?.is_truthy(py)? {
                py.detach(|| server.accept(SIGNAL_POLL));
            }
            Ok(())
        };
        let served = serve();
        match detached(py, || server.stop()) {
            Err(cause) if served.is_ok() => drop(on_unsaved.call1(py, (cause,))?),
            stopped => return stopped.and(served),
        }
    }
}

#[pyfunction]
pub fn ask_service(
    py: Python<'_>,
    socket: PathBuf,
    request: &str,
    progress: Py<PyAny>,
) -> PyResult<String> {
    with_progress(py, progress, |progress| {
        let (control, _) = Control::connect(&socket)?;
        to_json(&control.request(&from_json(request)?, progress)?)
    })
}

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
        to_json(&binding::stress(&folder, size_bytes, duration, progress)?)
    })
}
