//! The disk, for tensors that the engine has no pages for.

use std::path::PathBuf;
use std::sync::Arc;

use offramp::{Settings, SwapFolder, binding};
use pyo3::prelude::*;

use crate::calls::{Unforked, detached, from_json};
use crate::config::Config;
use crate::memory::Span;

#[pyclass(frozen, module = "offramp._native")]
pub struct Shelf(Arc<Unforked<binding::Shelf>>);

/// One tensor's place. The file goes with the last of these.
#[pyclass(module = "offramp._native")]
pub struct Shelved {
    shelf: Arc<Unforked<binding::Shelf>>,
    place: binding::Shelved,
}

#[pymethods]
impl Shelf {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf) -> PyResult<Self> {
        let shelf = detached(py, || binding::Shelf::new(&SwapFolder::new(folder)))?;
        Ok(Self(Arc::new(Unforked::new(shelf))))
    }

    #[staticmethod]
    fn open(py: Python<'_>, config: &Config) -> PyResult<Option<Self>> {
        let shelf = detached(py, || binding::Shelf::open(&Settings::from(&config.0)))?;
        Ok(shelf.map(|shelf| Self(Arc::new(Unforked::new(shelf)))))
    }

    fn reserve(&self, len_bytes: usize) -> PyResult<Shelved> {
        Ok(Shelved {
            shelf: self.0.clone(),
            place: self.0.get()?.reserve(len_bytes),
        })
    }
}

#[pymethods]
impl Shelved {
    fn write(&mut self, py: Python<'_>, source: Span) -> PyResult<()> {
        let (shelf, place) = (self.shelf.get()?, &mut self.place);
        detached(py, || shelf.write(place, source.host()?))
    }

    fn read(&self, py: Python<'_>, mut target: Span) -> PyResult<()> {
        let shelf = self.shelf.get()?;
        detached(py, || shelf.read(&self.place, target.host_mut()?))
    }
}

/// Reads the one tensor of a listing from a model's files.
#[pyfunction]
pub fn read_origin(py: Python<'_>, listing: &str, mut target: Span) -> PyResult<()> {
    detached(py, || {
        binding::Origins::open(from_json(listing)?)?.read_first(target.host_mut()?)
    })
}
