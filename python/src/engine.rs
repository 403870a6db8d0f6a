//! `offramp::Engine`, method for method, with waits that Ctrl-C can end.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use offramp::gpu::{Cuda, Device, Host};
use offramp::{Error, Field, Milestone, Norm, Outcome, Parameter, Part, Result, Settings};
use pyo3::prelude::*;

use crate::calls::{SIGNAL_POLL, Unforked, detached, exception};
use crate::config::{Config, Group, optimizer_named};
use crate::memory::{Span, dtype_named, record};

const PINNED_RING_BYTES: u64 = 128 << 20;

struct Parts {
    engine: offramp::Engine,
    device: Arc<dyn Device>,
}

#[pyclass(frozen, module = "offramp._native")]
pub struct Engine(Unforked<Parts>);

impl Engine {
    pub fn inner(&self) -> PyResult<&offramp::Engine> {
        Ok(&self.0.get()?.engine)
    }

    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&offramp::Engine, &dyn Device) -> Result<T> + Send,
    ) -> PyResult<T> {
        let Parts { engine, device } = self.0.get()?;
        detached(py, || work(engine, &**device))
    }

    fn wait(&self, py: Python<'_>, milestone: Milestone) -> PyResult<()> {
        while !self.call(py, |engine, _| engine.wait_for(milestone, SIGNAL_POLL))? {
            py.check_signals()?;
        }
        Ok(())
    }
}

fn field_named(name: &str) -> PyResult<Field> {
    match name {
        "master" => Ok(Field::Master),
        "exp_avg" => Ok(Field::ExpAvg),
        "exp_avg_sq" => Ok(Field::ExpAvgSq),
        _ => Err(exception(Error::Invalid(format!(
            "unknown optimizer state '{name}'"
        )))),
    }
}

#[pymethods]
impl Engine {
    /// `optimizer` is its name and what its moments start from.
    #[new]
    fn new(
        py: Python<'_>,
        config: &Config,
        optimizer: (String, f32),
        parameters: Vec<(String, usize, String, bool)>,
        cuda_ordinal: Option<usize>,
        ranks_on_machine: usize,
        ranks_on_cores: usize,
    ) -> PyResult<Self> {
        detached(py, || {
            let mut settings =
                Settings::from(&config.0).shared_by(ranks_on_machine, ranks_on_cores);
            settings.optimizer = optimizer_named(&optimizer.0)?;
            settings.initial_accumulator_value = optimizer.1;
            let parameters = parameters
                .into_iter()
                .map(|(name, elements, dtype, trainable)| {
                    let mut parameter = Parameter::new(name, elements, dtype_named(&dtype)?);
                    parameter.trainable = trainable;
                    Ok(parameter)
                });
            let ring_bytes =
                PINNED_RING_BYTES.min(settings.host_memory_bytes.unwrap_or(u64::MAX) / 8);
            let device: Arc<dyn Device> = match cuda_ordinal {
                Some(ordinal) => Arc::new(Cuda::open(ordinal, ring_bytes as usize)?),
                None => Arc::new(Host),
            };
            let engine = offramp::Engine::new(
                parameters.collect::<Result<_>>()?,
                &settings,
                device.clone(),
            )?;
            Ok(Self(Unforked::new(Parts { engine, device })))
        })
    }

    /// Raises the latched failure, if there is one.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, Milestone::GradientsBelow(usize::MAX))
    }

    fn wait_weights(&self, py: Python<'_>, parameter: usize) -> PyResult<()> {
        self.wait(py, Milestone::Weights(parameter))
    }

    fn wait_gradients_below(&self, py: Python<'_>, bytes: usize) -> PyResult<()> {
        self.wait(py, Milestone::GradientsBelow(bytes))
    }

    fn wait_gradients(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, Milestone::GradientsLanded)
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, Milestone::Idle)
    }

    fn push_gradient(
        &self,
        py: Python<'_>,
        parameter: usize,
        gradient: Span,
        dtype: &str,
        scale: f32,
    ) -> PyResult<()> {
        self.call(py, |engine, device| {
            engine.push_gradient(parameter, gradient.on(device)?, dtype_named(dtype)?, scale)
        })
    }

    fn fetch_gradient(&self, py: Python<'_>, parameter: usize, target: Span) -> PyResult<()> {
        self.call(py, |engine, device| {
            engine.fetch_gradient(parameter, &target.on(device)?)
        })
    }

    fn clear_gradient(&self, py: Python<'_>, parameter: usize) -> PyResult<()> {
        self.call(py, |engine, _| engine.clear_gradient(parameter))
    }

    /// This rank's sum of squares, first non-finite gradient, and whether it has any gradient.
    fn norm(&self, py: Python<'_>) -> PyResult<(f64, Option<usize>, bool)> {
        let norm = self.call(py, |engine, _| engine.norm())?;
        Ok((
            norm.sum_of_squares,
            norm.first_non_finite,
            norm.any_gradient,
        ))
    }

    /// Returns the unscaled norm, or None if nothing was updated. Frozen parameters have no
    /// group, and those at the end need no entry.
    fn step(
        &self,
        py: Python<'_>,
        norm: (f64, Option<usize>, bool),
        groups: Vec<Option<Group>>,
        stream: usize,
    ) -> PyResult<Option<f64>> {
        let (sum_of_squares, first_non_finite, any_gradient) = norm;
        let norm = Norm {
            sum_of_squares,
            first_non_finite,
            any_gradient,
        };
        let frozen = offramp::Group::adamw(0.0);
        let mut groups: Vec<_> = groups
            .into_iter()
            .map(|group| group.map_or(frozen, |group| group.0))
            .collect();
        self.call(py, |engine, device| {
            groups.resize(engine.plan().parameters().len(), frozen);
            Ok(
                match engine.step_with_norm(norm, &groups, record(device, stream)?)? {
                    Outcome::Applied { norm } => Some(norm),
                    Outcome::Skipped { .. } | Outcome::NoGradients => None,
                },
            )
        })
    }

    /// Each part is a peer, or None for this engine, and the parameter there.
    fn fetch(
        &self,
        py: Python<'_>,
        parameter: usize,
        parts: Vec<(Option<usize>, usize)>,
        target: Span,
    ) -> PyResult<()> {
        let parts: Vec<_> = parts
            .into_iter()
            .map(|(peer, parameter)| Part { peer, parameter })
            .collect();
        self.call(py, |engine, device| {
            engine.fetch_parts(parameter, &parts, &target.on(device)?)
        })
    }

    fn wait_fetched(&self, py: Python<'_>, parameter: usize) -> PyResult<()> {
        self.wait(py, Milestone::Fetched(parameter))
    }

    fn invitation(&self, py: Python<'_>) -> PyResult<String> {
        self.call(py, |engine, _| engine.invitation())
    }

    fn join(
        &self,
        py: Python<'_>,
        invitations: Vec<(usize, String)>,
        timeout_seconds: f64,
    ) -> PyResult<()> {
        self.call(py, |engine, _| {
            engine.join(&invitations, Duration::from_secs_f64(timeout_seconds))
        })
    }

    /// Latches a failure of the ranks, and raises the first one.
    fn fail(&self, py: Python<'_>, message: String) -> PyResult<()> {
        self.call(py, |engine, _| engine.fail(message))
    }

    fn keeps_weights_resident(&self) -> PyResult<bool> {
        Ok(self.0.get()?.engine.plan().keeps_weights_resident())
    }

    fn write_weights(&self, py: Python<'_>, parameter: usize, weights: Span) -> PyResult<()> {
        self.call(py, |engine, _| {
            engine.write_weights(parameter, weights.host()?)
        })
    }

    fn loss_scale(&self, py: Python<'_>) -> PyResult<f64> {
        self.call(py, |engine, _| Ok(engine.loss_scale()))
    }

    fn attach_mirror(&self, py: Python<'_>, parameter: usize, mirror: Span) -> PyResult<()> {
        self.call(py, |engine, device| {
            engine.attach_mirror(parameter, mirror.on(device)?)
        })
    }

    fn pull_weights(&self, py: Python<'_>, parameter: usize, source: Span) -> PyResult<()> {
        self.call(py, |engine, device| {
            engine.pull_weights(parameter, source.on(device)?)
        })
    }

    fn weights_address(&self, py: Python<'_>, parameter: usize) -> PyResult<Option<usize>> {
        self.call(py, |engine, _| {
            Ok(engine
                .weights_address(parameter)?
                .map(|address| address as usize))
        })
    }

    fn set_weights_inherited(&self, inherited: bool) -> PyResult<()> {
        self.0
            .get()
            .map(|parts| parts.engine.set_weights_inherited(inherited))
    }

    fn note_overwrite(
        &self,
        py: Python<'_>,
        parameter: usize,
        before: Option<Span>,
    ) -> PyResult<()> {
        self.call(py, |engine, _| {
            engine.note_overwrite(parameter, before.as_ref().map(Span::host).transpose()?)
        })
    }

    fn read(&self, py: Python<'_>, parameter: usize, field: &str, mut out: Span) -> PyResult<()> {
        let field = field_named(field)?;
        self.call(py, |engine, _| {
            engine.read(parameter, field, 0, out.host_mut()?)
        })
    }

    fn write(&self, py: Python<'_>, parameter: usize, field: &str, values: Span) -> PyResult<()> {
        let field = field_named(field)?;
        self.call(py, |engine, _| {
            engine.write(parameter, field, 0, values.host()?)
        })
    }

    fn step_count(&self, py: Python<'_>, parameter: usize) -> PyResult<u64> {
        self.call(py, |engine, _| engine.step_count(parameter))
    }

    fn set_step_count(&self, py: Python<'_>, parameter: usize, count: u64) -> PyResult<()> {
        self.call(py, |engine, _| engine.set_step_count(parameter, count))
    }

    fn instruction_set(&self) -> PyResult<&'static str> {
        Ok(self.0.get()?.engine.instruction_set())
    }

    fn counts(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        self.call(py, |engine, device| {
            Ok(HashMap::from([
                ("threads", engine.threads() as u64),
                ("host_bytes", engine.plan().host_bytes()),
                ("pinned_bytes", device.pinned_bytes() as u64),
                ("disk_bytes", engine.plan().disk_bytes()),
                ("disk_read_bytes", engine.traffic().read_bytes),
                ("disk_written_bytes", engine.traffic().written_bytes),
            ]))
        })
    }
}
