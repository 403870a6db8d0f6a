//! `offramp._native`: the engine for the Python package, and private to it.
//!
//! Tensors cross as addresses, which only the package can vouch for; see [`memory`].

mod account;
mod blobs;
mod buckets;
mod calls;
mod card;
mod checkpoint;
mod commands;
mod config;
mod engine;
mod in_place;
mod memory;
mod notices;
mod planning;
mod start;

use offramp::binding;
use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    notices::install();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("PREFETCH_PARAMETERS", binding::PREFETCH_PARAMETERS)?;
    module.add("ACTIVATION_WINDOW_SHARE", binding::ACTIVATION_WINDOW_SHARE)?;
    module.add("MOST_MICRO_BATCHES", binding::MOST_MICRO_BATCHES)?;
    module.add("SUM_SHARE", binding::SUM_SHARE)?;
    module.add_class::<account::Account>()?;
    module.add_class::<blobs::Blob>()?;
    module.add_class::<blobs::Blobs>()?;
    module.add_class::<card::Schedule>()?;
    module.add_class::<checkpoint::Checkpoint>()?;
    module.add_class::<checkpoint::Save>()?;
    module.add_class::<checkpoint::TensorWriter>()?;
    module.add_class::<config::Config>()?;
    module.add_class::<config::Group>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<engine::Outcome>()?;
    module.add_class::<in_place::InPlaceOptimizer>()?;
    module.add_class::<memory::Arena>()?;
    module.add_class::<memory::Scratch>()?;
    module.add_function(wrap_pyfunction!(blobs::read_origin, module)?)?;
    module.add_function(wrap_pyfunction!(card::plan_device, module)?)?;
    module.add_function(wrap_pyfunction!(card::fit_activations, module)?)?;
    module.add_function(wrap_pyfunction!(buckets::plan_buckets, module)?)?;
    module.add_function(wrap_pyfunction!(buckets::shard_range, module)?)?;
    module.add_function(wrap_pyfunction!(commands::ask_service, module)?)?;
    module.add_function(wrap_pyfunction!(commands::format_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(commands::free_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(commands::model_drive, module)?)?;
    module.add_function(wrap_pyfunction!(commands::move_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(commands::pin_ring, module)?)?;
    module.add_function(wrap_pyfunction!(commands::serve, module)?)?;
    module.add_function(wrap_pyfunction!(commands::survey, module)?)?;
    module.add_function(wrap_pyfunction!(commands::survey_drive, module)?)?;
    module.add_function(wrap_pyfunction!(commands::time_update, module)?)?;
    module.add_function(wrap_pyfunction!(commands::stress, module)?)?;
    module.add_function(wrap_pyfunction!(commands::usable_ram_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(config::check_hyperparameter, module)?)?;
    module.add_function(wrap_pyfunction!(config::scheduler_minimum, module)?)?;
    module.add_function(wrap_pyfunction!(in_place::read_masters, module)?)?;
    module.add_function(wrap_pyfunction!(in_place::write_masters, module)?)?;
    module.add_function(wrap_pyfunction!(memory::digest, module)?)?;
    module.add_function(wrap_pyfunction!(memory::release_tensors, module)?)?;
    module.add_function(wrap_pyfunction!(memory::room_to_pin, module)?)?;
    module.add_function(wrap_pyfunction!(planning::assumed_rates, module)?)?;
    module.add_function(wrap_pyfunction!(planning::plan, module)?)?;
    module.add_function(wrap_pyfunction!(planning::turns_save_time, module)?)?;
    module.add_function(wrap_pyfunction!(notices::take_notices, module)?)
}
