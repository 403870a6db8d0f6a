//! The engine's calls, wherever it runs, with waits that Ctrl-C can end.

use std::path::PathBuf;

use offramp::binding::{Call, Operand, Part, Placed, Saves, Step, StepReport, Terms};
use offramp::{Error, Field, Milestone, Norm, Result};
use pyo3::prelude::*;
use serde::de::DeserializeOwned;

use crate::blobs::Blobs;
use crate::calls::{SIGNAL_POLL, Unforked, detached, exception, from_json, to_json, with_progress};
use crate::config::{Config, Group};
use crate::memory::{Arena, Span, dtype_named, record};
use crate::start::{Held, Ranks, Shape, Started};

/// Where the tensor of a call is.
enum With {
    Nothing,
    Device(Span),
    Host(Span),
}

/// A parameter, its shards, and the range of bytes that they go to. A shard is a peer, or None
/// for this engine, and the parameter there.
type Place = (usize, Vec<(Option<usize>, usize)>, usize, usize);

/// Two fields of [`StepReport`].
#[pyclass(frozen, get_all, module = "offramp._native")]
pub struct Outcome {
    culprit: Option<usize>,
    loss_scale: f64,
}

#[pyclass(frozen, module = "offramp._native")]
pub struct Engine(Unforked<Started>);

impl Engine {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Started) -> Result<T> + Send,
    ) -> PyResult<T> {
        let started = self.0.get()?;
        detached(py, || work(started))
    }

    fn call<T: DeserializeOwned + Send>(
        &self,
        py: Python<'_>,
        call: Call,
        with: With,
    ) -> PyResult<T> {
        self.run(py, |started| {
            let operand = match with {
                With::Nothing => Operand::None,
                With::Device(span) => {
                    Operand::Device(span.on(&*started.device, started.cuda_ordinal)?)
                }
                With::Host(span) => Operand::Host(span.in_ram()?),
            };
            let value = started.transport().call(call, operand, &mut |_| Ok(()))?;
            serde_json::from_value(value).map_err(|cause| Error::Internal(cause.to_string()))
        })
    }

    fn wait(&self, py: Python<'_>, milestone: Milestone) -> PyResult<()> {
        let timeout_ms = SIGNAL_POLL.as_millis() as u16;
        while !self.call::<bool>(
            py,
            Call::Wait {
                milestone,
                timeout_ms,
            },
            With::Nothing,
        )? {
            py.check_signals()?;
        }
        Ok(())
    }
}

fn field_named(name: &str) -> PyResult<Field> {
    serde_json::from_value(name.into())
        .map_err(|_| exception(Error::Invalid(format!("unknown optimizer state '{name}'"))))
}

#[pymethods]
impl Engine {
    /// `optimizer` is its name and what its moments start from. Only a service needs `outline`.
    /// With the `shapes` comes the listing of the files that hold them.
    #[new]
    #[expect(clippy::too_many_arguments, reason = "Python's own call")]
    fn new(
        py: Python<'_>,
        config: &Config,
        optimizer: (String, f32),
        shapes: (Vec<Shape>, String),
        cuda_ordinal: Option<usize>,
        ranks: Ranks,
        held: Held,
        outline: Vec<String>,
    ) -> PyResult<Self> {
        detached(py, || {
            Started::new(
                &config.0,
                optimizer,
                shapes,
                cuda_ordinal,
                ranks,
                held,
                outline,
            )
        })
        .map(|started| Self(Unforked::new(started)))
    }

    /// Makes a call that is seldom made and takes no tensor, in JSON.
    fn ask(&self, py: Python<'_>, call: &str, progress: Py<PyAny>) -> PyResult<String> {
        let transport = self.0.get()?.transport();
        with_progress(py, progress, |progress| {
            to_json(&transport.call(from_json(call)?, Operand::None, progress)?)
        })
    }

    /// Raises the latched failure, if there is one.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, Milestone::GradientsBelow(usize::MAX))
    }

    fn wait_weights(&self, py: Python<'_>, parameter: usize) -> PyResult<()> {
        self.wait(py, Milestone::Weights(parameter))
    }

    fn wait_fetched(&self, py: Python<'_>, parameter: usize) -> PyResult<()> {
        self.wait(py, Milestone::Fetched(parameter))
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

    fn push_gradients(
        &self,
        py: Python<'_>,
        parameters: Vec<usize>,
        gradients: Span,
        dtype: &str,
        scale: f32,
    ) -> PyResult<()> {
        let dtype = dtype_named(dtype).map_err(exception)?;
        self.call(
            py,
            Call::PushGradients {
                parameters,
                dtype,
                scale,
            },
            With::Device(gradients),
        )
    }

    fn fetch_gradient(&self, py: Python<'_>, parameter: usize, target: Span) -> PyResult<()> {
        self.call(py, Call::FetchGradient(parameter), With::Device(target))
    }

    /// [`fetch_gradient`](Self::fetch_gradient) into RAM, which no work on the device can hold up.
    fn read_gradient(&self, py: Python<'_>, parameter: usize, out: Span) -> PyResult<()> {
        self.call(py, Call::FetchGradient(parameter), With::Host(out))
    }

    fn clear_gradient(&self, py: Python<'_>, parameter: usize) -> PyResult<()> {
        self.call(py, Call::ClearGradient(parameter), With::Nothing)
    }

    /// This rank's sum of squares, first non-finite gradient, and whether it has any gradient.
    fn norm(&self, py: Python<'_>) -> PyResult<(f64, Option<usize>, bool)> {
        let norm: Norm = self.call(py, Call::Norm, With::Nothing)?;
        Ok((
            norm.sum_of_squares,
            norm.first_non_finite,
            norm.any_gradient,
        ))
    }

    /// The sum of the squares of this rank's shard of each gradient.
    fn squares(&self, py: Python<'_>) -> PyResult<Vec<f64>> {
        let bits: Vec<u64> = self.call(py, Call::Squares, With::Nothing)?;
        Ok(bits.into_iter().map(f64::from_bits).collect())
    }

    /// Some rank must have a gradient. `stream` is the one that last used the weights.
    fn step(
        &self,
        py: Python<'_>,
        norm: (f64, Option<usize>, bool),
        terms: (f64, Vec<f64>, bool),
        groups: Vec<Group>,
        group_of: Vec<Option<usize>>,
        stream: usize,
    ) -> PyResult<Outcome> {
        let (sum_of_squares, first_non_finite, any_gradient) = norm;
        let (clip, factors, keeps_gradients) = terms;
        let step = Step {
            norm: Norm {
                sum_of_squares,
                first_non_finite,
                any_gradient,
            },
            terms: Terms {
                clip: Some(clip),
                factors,
                keeps_gradients,
            },
            groups: groups.into_iter().map(|group| group.0).collect(),
            group_of,
        };
        let StepReport {
            culprit,
            loss_scale,
            ..
        } = self.run(py, |started| {
            started
                .transport()
                .take_step(step, record(&*started.device, stream)?)
        })?;
        Ok(Outcome {
            culprit,
            loss_scale,
        })
    }

    fn loss_scale(&self, py: Python<'_>) -> PyResult<f64> {
        self.call(py, Call::LossScale, With::Nothing)
    }

    fn fetch(
        &self,
        py: Python<'_>,
        parameter: usize,
        tensors: Vec<Place>,
        target: Span,
    ) -> PyResult<()> {
        let part = |(peer, parameter)| Part { peer, parameter };
        let placed = |(parameter, parts, start, end): Place| Placed {
            parameter,
            parts: parts.into_iter().map(part).collect(),
            bytes: start..end,
        };
        let tensors = tensors.into_iter().map(placed).collect();
        self.call(py, Call::Fetch { parameter, tensors }, With::Device(target))
    }

    fn invitation(&self, py: Python<'_>) -> PyResult<String> {
        self.call(py, Call::Invitation, With::Nothing)
    }

    fn join(
        &self,
        py: Python<'_>,
        invitations: Vec<(usize, String)>,
        timeout_seconds: u64,
    ) -> PyResult<()> {
        self.call(
            py,
            Call::Join {
                invitations,
                timeout_seconds,
            },
            With::Nothing,
        )
    }

    /// Latches a failure of the ranks, and raises the first one.
    fn fail(&self, py: Python<'_>, message: String) -> PyResult<()> {
        self.call(py, Call::Fail(message), With::Nothing)
    }

    fn write_weights(&self, py: Python<'_>, parameter: usize, weights: Span) -> PyResult<()> {
        self.call(py, Call::WriteWeights(parameter), With::Host(weights))
    }

    fn attach_mirror(&self, py: Python<'_>, parameter: usize, mirror: Span) -> PyResult<()> {
        self.call(py, Call::AttachMirror(parameter), With::Device(mirror))
    }

    fn pull_weights(&self, py: Python<'_>, parameter: usize, source: Span) -> PyResult<()> {
        self.call(py, Call::PullWeights(parameter), With::Device(source))
    }

    /// Where a parameter's weights start in [`weights`](Self::weights); None if any are on disk.
    fn weights_offset(&self, py: Python<'_>, parameter: usize) -> PyResult<Option<usize>> {
        self.call(py, Call::WeightsOffset(parameter), With::Nothing)
    }

    fn weights(&self) -> PyResult<Arena> {
        Ok(Arena(self.0.get()?.transport().weights().clone()))
    }

    fn succeed(
        &self,
        py: Python<'_>,
        old: &Self,
        places: Vec<usize>,
        keeps_weights: bool,
    ) -> PyResult<()> {
        let old = old.0.get()?;
        self.run(py, |new| {
            (new.session()?).succeed(old.session()?, &places, keeps_weights)
        })
    }

    fn note_overwrite(
        &self,
        py: Python<'_>,
        parameter: usize,
        before: Option<Span>,
    ) -> PyResult<()> {
        self.call(
            py,
            Call::NoteOverwrite(parameter),
            before.map_or(With::Nothing, With::Host),
        )
    }

    fn read(&self, py: Python<'_>, parameter: usize, field: &str, out: Span) -> PyResult<()> {
        let field = field_named(field)?;
        self.call(py, Call::Read { parameter, field }, With::Host(out))
    }

    fn write(&self, py: Python<'_>, parameter: usize, field: &str, values: Span) -> PyResult<()> {
        let field = field_named(field)?;
        self.call(py, Call::Write { parameter, field }, With::Host(values))
    }

    fn step_count(&self, py: Python<'_>, parameter: usize) -> PyResult<u64> {
        self.call(py, Call::StepCount(parameter), With::Nothing)
    }

    fn set_step_count(&self, py: Python<'_>, parameter: usize, count: u64) -> PyResult<()> {
        self.call(py, Call::SetStepCount { parameter, count }, With::Nothing)
    }

    /// Counts the transfers of `blobs` as its time on the disk, unless it is in a service.
    fn meter(&self, blobs: &Blobs) -> PyResult<()> {
        if let Ok(session) = self.0.get()?.session() {
            session.meter(blobs.0.get()?);
        }
        Ok(())
    }

    fn pinned_bytes(&self) -> PyResult<usize> {
        Ok(self.0.get()?.device.pinned_bytes())
    }

    /// The memo of the service's job, if this engine attached to one.
    fn resumed(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.run(py, |started| {
            let memo = started
                .client()
                .ok()
                .and_then(|client| client.resumed.as_ref());
            memo.map(to_json).transpose()
        })
    }

    /// Where the service saves its jobs, and whether it chose that folder itself.
    fn saves(&self, py: Python<'_>) -> PyResult<(PathBuf, bool)> {
        self.run(py, |started| {
            let Saves { folder, is_default } = started.client()?.saves.clone();
            Ok((folder, is_default))
        })
    }

    fn stage(&self, py: Python<'_>, memo: &str, tensors: Span) -> PyResult<()> {
        self.run(py, |started| {
            started.client()?.stage(from_json(memo)?, tensors.in_ram()?)
        })
    }

    fn commit_job(&self, py: Python<'_>, description: &str) -> PyResult<()> {
        self.run(py, |started| {
            started.client()?.commit_job(from_json(description)?)
        })
    }

    fn recall(&self, py: Python<'_>, tensors: Span) -> PyResult<()> {
        self.run(py, |started| started.client()?.recall(tensors.in_ram()?))
    }

    /// Leaves a service's job, even if tensors keep this object alive.
    fn detach(&self) {
        if let Some(client) = self.0.get().ok().and_then(|started| started.client().ok()) {
            client.detach();
        }
    }
}
