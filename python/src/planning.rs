//! The planner, and what the engine shares with it.

use std::path::PathBuf;

use offramp::binding::{self, Question, Rates};
use pyo3::prelude::*;

use crate::calls::{detached, exception, from_json, to_json};

#[pyfunction]
pub fn plan(py: Python<'_>, question: &str, config_path: Option<PathBuf>) -> PyResult<String> {
    detached(py, || {
        to_json(&from_json::<Question>(question)?.answer(config_path)?)
    })
}

#[pyfunction]
pub fn assumed_rates() -> PyResult<String> {
    to_json(&Rates::ASSUMED).map_err(exception)
}

#[pyfunction]
pub fn turns_save_time(streams_weights: bool, has_card: bool, has_weights_on_disk: bool) -> bool {
    binding::turns_save_time(streams_weights, has_card, has_weights_on_disk)
}
