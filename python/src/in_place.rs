//! The update behind `offramp.optim`.

use offramp::binding::{self, InPlaceTensor, Weights};
use offramp::{Floats, Result};
use pyo3::prelude::*;

use crate::calls::{Unforked, detached};
use crate::config::Group;
use crate::memory::{Span, dtype_named};

/// The fields of `binding::InPlaceTensor`, as the package's `_Update` holds them.
#[derive(FromPyObject)]
struct Update {
    group: Group,
    step: u64,
    dtype: String,
    gradient_dtype: String,
    gradient: Span,
    weights: Span,
    master_extra: Option<Span>,
    exp_avg: Option<Span>,
    exp_avg_sq: Option<Span>,
    shadow: Option<Span>,
}

impl Update {
    fn tensor(&mut self) -> Result<InPlaceTensor<'_>> {
        Ok(InPlaceTensor {
            group: self.group.0,
            step: self.step,
            dtype: dtype_named(&self.dtype)?,
            gradient: Floats::from_bytes(dtype_named(&self.gradient_dtype)?, self.gradient.host()?),
            weights: self.weights.host_mut()?,
            master_extra: or_empty(&mut self.master_extra)?,
            exp_avg: or_empty(&mut self.exp_avg)?,
            exp_avg_sq: or_empty(&mut self.exp_avg_sq)?,
            shadow: self.shadow.as_mut().map(Span::host_mut).transpose()?,
        })
    }
}

fn or_empty<T: Copy>(span: &mut Option<Span>) -> Result<&mut [T]> {
    span.as_mut().map_or(Ok(&mut []), Span::host_mut)
}

#[pyclass(frozen, module = "offramp._native")]
pub struct InPlaceOptimizer(Unforked<binding::InPlaceOptimizer>);

#[pymethods]
impl InPlaceOptimizer {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        detached(py, || binding::InPlaceOptimizer::new(None))
            .map(Unforked::new)
            .map(Self)
    }

    fn step(&self, py: Python<'_>, mut updates: Vec<Update>) -> PyResult<()> {
        let optimizer = self.0.get()?;
        detached(py, || {
            optimizer.step(
                updates
                    .iter_mut()
                    .map(Update::tensor)
                    .collect::<Result<_>>()?,
            )
        })
    }
}

#[pyfunction]
pub fn read_masters(
    py: Python<'_>,
    dtype: &str,
    weights: Span,
    extra: Span,
    mut out: Span,
) -> PyResult<()> {
    detached(py, || {
        let weights = Floats::from_bytes(dtype_named(dtype)?, weights.host()?);
        binding::read_masters(weights, extra.host()?, out.host_mut()?);
        Ok(())
    })
}

#[pyfunction]
pub fn write_masters(
    py: Python<'_>,
    dtype: &str,
    masters: Span,
    mut weights: Span,
    mut extra: Span,
) -> PyResult<()> {
    detached(py, || {
        Weights::from_bytes(dtype_named(dtype)?, weights.host_mut()?, extra.host_mut()?)
            .write_masters(masters.host()?);
        Ok(())
    })
}
