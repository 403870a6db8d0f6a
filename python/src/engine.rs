//! `offramp::Engine`, method for method, with waits that Ctrl-C can end.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use offramp::gpu::{Cuda, Device, Host};
use offramp::{Error, Field, Milestone, Outcome, Parameter, Result, Settings};
use pyo3::prelude::*;

use crate::calls::{Unforked, detached, exception};
use crate::config::{Config, Group};
use crate::memory::{Span, dtype_named, record};

const SIGNAL_POLL: Duration = Duration::from_millis(50);
const PINNED_RING_BYTES: u64 = 128 << 20;

struct Parts {
    engine: offramp::Engine,
    device: Arc<dyn Device>,
}

#[pyclass(frozen, module = "offramp._native")]
pub struct Engine(Unforked<Parts>);

impl Engine {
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
    #[new]
    fn new(
        py: Python<'_>,
        config: &Config,
        parameters: Vec<(String, usize, String)>,
        cuda_ordinal: Option<usize>,
    ) -> PyResult<Self> {
        detached(py, || {
            let settings = Settings::from(&config.0);
            let parameters = parameters.into_iter().map(|(name, elements, dtype)| {
                Ok(Parameter {
                    name,
                    elements,
                    dtype: dtype_named(&dtype)?,
                })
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

    /// Returns the norm, None without gradients, and the parameter that made the step be skipped.
    fn step(
        &self,
        py: Python<'_>,
        groups: Vec<Group>,
        stream: usize,
    ) -> PyResult<(Option<f64>, Option<usize>)> {
        let groups: Vec<_> = groups.into_iter().map(|group| group.0).collect();
        self.call(py, |engine, device| {
            let norm = engine.norm()?;
            Ok(
                match engine.step_with_norm(norm, &groups, record(device, stream)?)? {
                    Outcome::Applied { norm } => (Some(norm), None),
                    Outcome::Skipped { parameter } => (Some(norm.sum_of_squares), Some(parameter)),
                    Outcome::NoGradients => (None, None),
                },
            )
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

    fn weights_address(&self, py: Python<'_>, parameter: usize) -> PyResult<usize> {
        self.call(py, |engine, _| {
            Ok(engine.weights_address(parameter)? as usize)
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

    fn byte_counts(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        self.call(py, |engine, device| {
            Ok(HashMap::from([
                ("host_bytes", engine.plan().host_bytes()),
                ("pinned_bytes", device.pinned_bytes() as u64),
                ("disk_bytes", engine.plan().disk_bytes()),
                ("disk_read_bytes", engine.traffic().read_bytes),
                ("disk_written_bytes", engine.traffic().written_bytes),
            ]))
        })
    }
}
