//! Saving and reading checkpoints. Descriptions cross as JSON.

use std::ffi::OsString;
use std::path::PathBuf;

use offramp::binding::{self, Base, Place, Tensor};
use offramp::{Error, Result};
use pyo3::prelude::*;

use crate::calls::{detached, exception, from_json, to_json, with_progress};
use crate::memory::{Span, dtype_named};

/// Python ends these itself, since a traceback can keep an object alive for long.
fn still_open<T>(value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::Invalid("this save has ended".to_owned()))
}

#[pyclass(module = "offramp._native")]
pub struct Save(Option<binding::Save>);

#[pymethods]
impl Save {
    #[new]
    fn new(py: Python<'_>, root: PathBuf, tag: &str, updates_latest: bool) -> PyResult<Self> {
        detached(py, || binding::Save::begin(&root, tag, updates_latest))
            .map(|save| Self(Some(save)))
    }

    /// The fields of a `Place`, but for the rank.
    fn place(&self) -> PyResult<(OsString, String, Vec<OsString>)> {
        let place = still_open(self.0.as_ref()).map_err(exception)?.place(0);
        let earlier = place.earlier.into_iter().map(Into::into).collect();
        Ok((place.folder.into(), place.token, earlier))
    }

    fn commit(&mut self, py: Python<'_>, model: &str, shares: &str) -> PyResult<()> {
        detached(py, || {
            still_open(self.0.take())?.commit(from_json(model)?, from_json(shares)?)
        })
    }

    fn close(&mut self) {
        self.0 = None;
    }
}

#[pyclass(module = "offramp._native")]
pub struct TensorWriter(Option<binding::TensorWriter>);

#[pymethods]
impl TensorWriter {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, outlines: &str) -> PyResult<Self> {
        detached(py, || {
            binding::TensorWriter::create(&path, from_json(outlines)?)
        })
        .map(|writer| Self(Some(writer)))
    }

    #[staticmethod]
    fn in_save(py: Python<'_>, place: &str, role: &str, outlines: &str) -> PyResult<Self> {
        detached(py, || {
            from_json::<Place>(place)?.create(from_json(role)?, from_json(outlines)?)
        })
        .map(|writer| Self(Some(writer)))
    }

    fn append(&mut self, py: Python<'_>, source: Span) -> PyResult<()> {
        detached(py, || still_open(self.0.as_mut())?.append(source.host()?))
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<String> {
        detached(py, || to_json(&still_open(self.0.take())?.finish()?))
    }

    fn close(&mut self) {
        self.0 = None;
    }
}

#[pyclass(module = "offramp._native")]
pub struct Checkpoint(binding::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[staticmethod]
    fn open(
        py: Python<'_>,
        root: PathBuf,
        tag: Option<&str>,
        rank: usize,
        ranks: usize,
    ) -> PyResult<Option<Self>> {
        detached(py, || {
            Ok(binding::Checkpoint::open(&root, tag, rank, ranks)?.map(Self))
        })
    }

    /// The folder that `open` would look in, if DeepSpeed saved it.
    #[staticmethod]
    fn find_foreign(
        py: Python<'_>,
        root: PathBuf,
        tag: Option<&str>,
    ) -> PyResult<Option<OsString>> {
        detached(
            py,
            || Ok(binding::find_foreign(&root, tag)?.map(Into::into)),
        )
    }

    #[staticmethod]
    fn open_foreign(py: Python<'_>, folder: PathBuf, description: &str) -> PyResult<Self> {
        detached(py, || {
            binding::Checkpoint::open_foreign(&folder, description).map(Self)
        })
    }

    fn folder(&self) -> OsString {
        self.0.folder().into()
    }

    fn model(&self) -> PyResult<String> {
        to_json(self.0.model()).map_err(exception)
    }

    fn set_origin(&mut self, py: Python<'_>, origin: &str, adapter: &str) -> PyResult<()> {
        detached(py, || {
            self.0.set_origin(from_json(origin)?, from_json(adapter)?);
            Ok(())
        })
    }

    fn state(&self) -> &str {
        self.0.state()
    }

    fn gradients(&self) -> Vec<String> {
        self.0.gradients().to_vec()
    }

    fn check_fit(&self, py: Python<'_>, tensors: &str) -> PyResult<()> {
        detached(py, || {
            let tensors: Vec<Tensor> = from_json(tensors)?;
            tensors
                .iter()
                .try_for_each(|tensor| self.0.counterpart(tensor).map(drop))
        })
    }

    fn read_weights(
        &mut self,
        py: Python<'_>,
        tensor: &str,
        start: usize,
        mut target: Span,
    ) -> PyResult<()> {
        detached(py, || {
            self.0
                .read_weights(&from_json(tensor)?, start, target.host_mut()?)
        })
    }

    fn outline(&mut self, py: Python<'_>, name: &str) -> PyResult<String> {
        detached(py, || to_json(&self.0.outline(name)?))
    }

    fn read_whole(&mut self, py: Python<'_>, name: &str, mut target: Span) -> PyResult<()> {
        detached(py, || self.0.read_whole(name, target.host_mut()?))
    }

    fn identity(&self) -> &str {
        self.0.identity()
    }

    fn export(
        &mut self,
        py: Python<'_>,
        out: PathBuf,
        dtype: Option<&str>,
        progress: Py<PyAny>,
    ) -> PyResult<OsString> {
        with_progress(py, progress, |progress| {
            let dtype = dtype.map(dtype_named).transpose()?;
            Ok(binding::export(&mut self.0, &out, dtype, progress)?.into())
        })
    }

    fn merge(
        &mut self,
        py: Python<'_>,
        base: Option<PathBuf>,
        is_named: bool,
        out: PathBuf,
        dtype: Option<&str>,
        progress: Py<PyAny>,
    ) -> PyResult<OsString> {
        let base = match &base {
            Some(folder) if is_named => Base::Named(folder),
            Some(folder) => Base::Found(folder),
            None => Base::Missing,
        };
        with_progress(py, progress, |progress| {
            let dtype = dtype.map(dtype_named).transpose()?;
            Ok(binding::merge(&mut self.0, base, &out, dtype, progress)?.into())
        })
    }
}
