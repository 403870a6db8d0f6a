//! The disk, for tensors that the engine has no pages for.

use std::path::PathBuf;
use std::sync::Arc;

use offramp::{Settings, SwapFolder, binding};
use pyo3::prelude::*;

use crate::calls::{Unforked, detached, from_json};
use crate::config::Config;
use crate::memory::Span;

#[pyclass(frozen, module = "offramp._native")]
pub struct Blobs(pub Unforked<Arc<binding::Blobs>>);

#[pyclass(frozen, weakref, module = "offramp._native")]
pub struct Blob(Unforked<binding::Blob>);

#[pymethods]
impl Blobs {
    #[new]
    fn new(first: PathBuf, further: Vec<PathBuf>) -> Self {
        let folders = std::iter::once(first)
            .chain(further)
            .map(|path| SwapFolder {
                path,
                key: "nvme_path".to_owned(),
            });
        Self(Unforked::new(binding::Blobs::new(folders.collect())))
    }

    #[staticmethod]
    fn for_weights(py: Python<'_>, config: &Config) -> PyResult<Option<Self>> {
        let blobs = detached(py, || {
            binding::Blobs::for_weights(&Settings::from(&config.0))
        })?;
        Ok(blobs.map(|blobs| Self(Unforked::new(blobs))))
    }

    fn set_aside(&self, py: Python<'_>, lengths: Vec<usize>, ranks: u64) -> PyResult<()> {
        let blobs = self.0.get()?;
        detached(py, || blobs.set_aside(&lengths, ranks))
    }

    fn make(&self, py: Python<'_>, len_bytes: usize) -> PyResult<Blob> {
        let blobs = self.0.get()?;
        detached(py, || blobs.make(len_bytes)).map(|blob| Blob(Unforked::new(blob)))
    }

    fn announcement(&self, what: &str) -> PyResult<Option<String>> {
        Ok(self.0.get()?.announcement(what))
    }

    /// The room that they take, and the bytes that were read and written.
    fn usage(&self) -> PyResult<(u64, u64, u64)> {
        let blobs = self.0.get()?;
        let traffic = blobs.traffic();
        Ok((
            blobs.taken_bytes(),
            traffic.read_bytes,
            traffic.written_bytes,
        ))
    }
}

#[pymethods]
impl Blob {
    fn write(&self, py: Python<'_>, source: Span) -> PyResult<()> {
        let blob = self.0.get()?;
        detached(py, || blob.write(source.host()?))
    }

    fn read(&self, py: Python<'_>, mut target: Span) -> PyResult<()> {
        let blob = self.0.get()?;
        detached(py, || blob.read(target.host_mut()?))
    }
}

/// Reads the one tensor of a listing from a model's files.
#[pyfunction]
pub fn read_origin(py: Python<'_>, listing: &str, mut target: Span) -> PyResult<()> {
    detached(py, || {
        binding::Origins::open(from_json(listing)?)?.read_first(target.host_mut()?)
    })
}
