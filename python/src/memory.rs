//! Tensors as they cross the binding.
//!
//! The package makes every [`Span`] from a live, dense tensor whose storage it has found large
//! enough, and touches that tensor only when the engine is done with it. All the binding's `unsafe`
//! rests on that.

use std::path::PathBuf;
use std::sync::Arc;

use offramp::gpu::{Device, DeviceBuffer, Event, Host, Stream};
use offramp::{Dtype, Error, Result, binding};
use pyo3::prelude::*;

use crate::calls::{detached, exception};

/// The fields of the package's `Span`.
#[derive(FromPyObject)]
pub struct Span {
    #[pyo3(item(0))]
    address: usize,
    #[pyo3(item(1))]
    len_bytes: usize,
    /// None for the CPU.
    #[pyo3(item(2))]
    cuda_ordinal: Option<usize>,
    /// The CUDA stream that last used it.
    #[pyo3(item(3))]
    stream: usize,
    #[pyo3(item(4))]
    tensor: Py<PyAny>,
    /// The arguments of [`DeviceBuffer::unless`], which `tensor` keeps alive.
    #[pyo3(item(5))]
    veto: Option<(usize, usize)>,
}

impl Span {
    /// The tensor as the work queued on its stream so far leaves it.
    pub fn on(self, device: &dyn Device, cuda_ordinal: Option<usize>) -> Result<DeviceBuffer> {
        self.check(cuda_ordinal)?;
        let (ready, owner) = (record(device, self.stream)?, Arc::new(self.tensor));
        // SAFETY: the buffer holds the tensor, and so its memory, which is on this device. If a
        // worker drops it, PyO3 defers the release to the next thread that has the GIL.
        let buffer = unsafe { DeviceBuffer::new(self.address, self.len_bytes, ready, owner) };
        Ok(match self.veto {
            // SAFETY: the package touches the two only before the event, or after the fetch.
            Some((flag, report)) => unsafe { buffer.unless(flag, report) },
            None => buffer,
        })
    }

    /// A CPU tensor, whatever the engine's device.
    pub fn in_ram(self) -> Result<DeviceBuffer> {
        self.on(&Host, None)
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

    fn check(&self, cuda_ordinal: Option<usize>) -> Result<()> {
        let place =
            |ordinal: Option<usize>| ordinal.map_or("cpu".to_owned(), |n| format!("cuda:{n}"));
        let fault = if self.cuda_ordinal != cuda_ordinal {
            format!(
                "is on {}, not {}",
                place(self.cuda_ordinal),
                place(cuda_ordinal)
            )
        } else if self.address == 0 && self.len_bytes > 0 {
            "has no memory".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("a tensor for the engine {fault}")))
    }

    fn parts<T>(&self) -> Result<(*mut T, usize)> {
        self.check(None)?;
        // An empty tensor's address is null; this one is aligned for every dtype.
        let start: *mut T = match self.len_bytes {
            0 => std::ptr::dangling_mut::<u64>().cast(),
            _ => self.address as *mut T,
        };
        match start.is_aligned() {
            true => Ok((start, self.len_bytes / size_of::<T>())),
            false => Err(Error::Invalid("a tensor's memory is misaligned".to_owned())),
        }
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
pub struct Arena(pub Arc<binding::Arena>);

#[pymethods]
impl Arena {
    #[new]
    fn new(len_bytes: usize) -> PyResult<Self> {
        let arena = binding::Arena::new(len_bytes).map_err(exception)?;
        Ok(Self(Arc::new(arena)))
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

#[pyfunction]
pub fn room_to_pin(
    py: Python<'_>,
    ordinal: usize,
    held_bytes: usize,
    wanted_bytes: usize,
) -> PyResult<usize> {
    detached(py, || {
        Ok(offramp::gpu::room_to_pin(
            ordinal,
            held_bytes,
            wanted_bytes,
        )?)
    })
}

/// A hash of a CPU tensor, which tells whether it has been written.
#[pyfunction]
pub fn digest(memory: Span) -> PyResult<u64> {
    Ok(binding::XxHash3_64::oneshot(
        memory.host().map_err(exception)?,
    ))
}

/// Lets go of the tensors that workers have dropped, which PyO3 does on the way into any call.
#[pyfunction]
pub fn release_tensors() {}
