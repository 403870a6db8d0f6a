//! Tensors as they cross the binding.
//!
//! The package makes every [`Span`] from a live, dense tensor, and touches that tensor only when
//! the engine is done with it. All the binding's `unsafe` rests on that.

use std::path::PathBuf;
use std::sync::Arc;

use offramp::gpu::{Device, DeviceBuffer, Event, Host, Stream};
use offramp::{Dtype, Error, Result, binding};
use pyo3::prelude::*;

use crate::calls::{detached, exception};

/// A tensor's address, its length in bytes, the CUDA stream that last used it, and the tensor.
#[derive(FromPyObject)]
pub struct Span(usize, usize, usize, Py<PyAny>);

impl Span {
    /// The tensor as the work queued on its stream so far leaves it.
    pub fn on(self, device: &dyn Device) -> Result<DeviceBuffer> {
        let Self(address, len_bytes, stream, tensor) = self;
        // SAFETY: the buffer holds the tensor, and so its memory. If a worker drops it, PyO3
        // defers the release to the next thread that has the GIL.
        Ok(unsafe {
            DeviceBuffer::new(
                address,
                len_bytes,
                record(device, stream)?,
                Arc::new(tensor),
            )
        })
    }

    /// A CPU tensor, whatever the engine's device.
    pub fn in_ram(mut self) -> Result<DeviceBuffer> {
        self.2 = 0;
        self.on(&Host)
    }

    /// The elements of a CPU tensor.
    pub fn host<T: Copy>(&self) -> Result<&[T]> {
        let (start, len) = self.parts()?;
        // SAFETY: `self` holds the tensor, `parts` checked the alignment, and `T` is a number.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// The elements of a CPU tensor that no other argument of the call overlaps.
    pub fn host_mut<T: Copy>(&mut self) -> Result<&mut [T]> {
        let (start, len) = self.parts()?;
        // SAFETY: as in `host`; the package passes each written tensor once.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    fn parts<T>(&self) -> Result<(*mut T, usize)> {
        // An empty tensor's address is null; this one is aligned for every dtype.
        let start = if self.1 == 0 {
            std::ptr::dangling_mut::<u64>().cast()
        } else {
            self.0 as *mut T
        };
        if start.is_null() || !start.is_aligned() {
            return Err(Error::Invalid(
                "a tensor's memory is missing or misaligned".to_owned(),
            ));
        }
        Ok((start, self.1 / size_of::<T>()))
    }
}

/// An event behind the work queued so far on one of PyTorch's streams.
pub fn record(device: &dyn Device, stream: usize) -> Result<Event> {
    // SAFETY: the package passes the current stream of the engine's device, and PyTorch never
    // destroys its streams.
    Ok(device.record(unsafe { Stream::from_raw(stream) })?)
}

pub fn dtype_named(name: &str) -> Result<Dtype> {
    match name {
        "fp32" => Ok(Dtype::F32),
        "bf16" => Ok(Dtype::Bf16),
        "fp16" => Ok(Dtype::F16),
        _ => Err(Error::Invalid(format!("unknown dtype {name}"))),
    }
}

#[pyclass(frozen, weakref, module = "offramp._native")]
pub struct Arena(binding::Arena);

#[pymethods]
impl Arena {
    #[new]
    fn new(len_bytes: usize) -> PyResult<Self> {
        binding::Arena::new(len_bytes).map(Self).map_err(exception)
    }

    fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    fn set_inherited(&self, inherited: bool) {
        self.0.set_inherited(inherited);
    }
}

#[pyclass(frozen, module = "offramp._native")]
pub struct Scratch(binding::Scratch);

#[pymethods]
impl Scratch {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf, len_bytes: usize) -> PyResult<Self> {
        detached(py, || binding::Scratch::new(&folder, len_bytes).map(Self))
    }

    fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }
}

/// Lets go of the tensors that workers have dropped, which PyO3 does on the way into any call.
#[pyfunction]
pub fn release_tensors() {}
