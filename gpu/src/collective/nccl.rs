//! [`Collective`] on NCCL.

use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::{ptr, thread};

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::library::{Library, Reduction};
use crate::cuda::{InFlight, OwnStream};
use crate::{CHUNK_ALIGN_BYTES, Collective, Cuda, Device, DeviceBuffer, Dtype, Error, Event};

/// Host values cross the device in pieces of this size, each of which comes back as one chunk.
const SCRATCH_BYTES: usize = CHUNK_ALIGN_BYTES;

/// Names a group. One rank generates it, and passes the bytes to the others by any means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NcclId(pub [u8; 128]);

impl NcclId {
    /// A fresh name, good for one group. This process then listens for that group's ranks.
    pub fn generate() -> Result<Self, Error> {
        let library = Library::get()?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: the output is a local.
        library.check("ncclGetUniqueId", unsafe {
            (library.get_unique_id)(&mut id)
        })?;
        Ok(Self(id.internal.map(|byte| byte.to_ne_bytes()[0])))
    }
}

/// One rank of an NCCL (2.10 or later) communicator.
///
/// Give each rank its own GPU and its own process. Within one process, allocating or freeing
/// device memory can wait for a peer's collective, which in turn waits for this rank.
pub struct Nccl {
    library: &'static Library,
    cuda: Cuda,
    stream: Arc<OwnStream>,
    communicator: usize,
    rank: usize,
    world_size: usize,
    scratch: DeviceBuffer,
    /// The buffers of the latest collective, held until the next one starts.
    latest: Option<InFlight<[DeviceBuffer; 2]>>,
    /// After a failure the ranks are out of step, so no later collective can be trusted.
    failure: Option<Error>,
}

/// What a collective computes.
struct Operation {
    call: &'static str,
    function: Reduction,
    element_type: ncclDataType_t,
    element_bytes: usize,
    combine: ncclRedOp_t,
}

impl Nccl {
    /// Joins the group `id`, and returns once all `world_size` ranks have.
    pub fn join(cuda: &Cuda, id: NcclId, rank: usize, world_size: usize) -> Result<Self, Error> {
        if rank >= world_size || c_int::try_from(world_size).is_err() {
            let cause = format!("there is no rank {rank} in a world of {world_size}");
            return Err(Error::misuse("Nccl::join", cause));
        }
        let library = Library::get()?;
        let stream = OwnStream::create(&cuda.context)?;
        let scratch = cuda.allocate(SCRATCH_BYTES)?;
        let id = ncclUniqueId {
            internal: id.0.map(|byte| c_char::from_ne_bytes([byte])),
        };
        let mut communicator = ptr::null_mut();
        // SAFETY: the output is a local. NCCL takes its device from the current context.
        let status = cuda.context.bound(|| unsafe {
            (library.comm_init_rank)(&mut communicator, world_size as c_int, id, rank as c_int)
        })?;
        library.check("ncclCommInitRank", status)?;
        Ok(Self {
            library,
            cuda: cuda.clone(),
            stream,
            communicator: communicator as usize,
            rank,
            world_size,
            scratch,
            latest: None,
            failure: None,
        })
    }

    fn latching<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        work(self).inspect_err(|error| self.failure = Some(error.clone()))
    }

    fn finish_latest(&mut self) -> Result<(), Error> {
        if let Some(latest) = &mut self.latest {
            latest.wait()?;
        }
        self.latest = None;
        Ok(())
    }

    /// # Safety
    ///
    /// `input` must be as long as `operation` needs in order to fill `output`.
    unsafe fn queue(
        &mut self,
        operation: &Operation,
        input: &DeviceBuffer,
        output: &DeviceBuffer,
    ) -> Result<Event, Error> {
        self.finish_latest()?;
        self.stream.wait_for(input)?;
        self.stream.wait_for(output)?;
        let held = InFlight::new(&self.stream, [input.clone(), output.clone()]);
        let latest = self.latest.insert(held);
        // SAFETY: `latest` holds both buffers, and `&mut self` keeps other threads off the
        // communicator.
        let status = self.cuda.context.bound(|| unsafe {
            (operation.function)(
                input.address as _,
                output.address as _,
                output.len_bytes() / operation.element_bytes,
                operation.element_type,
                operation.combine,
                self.communicator as ncclComm_t,
                self.stream.handle().cast(),
            )
        })?;
        self.library.check(operation.call, status)?;
        latest.seal()
    }

    fn check_shapes(
        &self,
        dtype: Dtype,
        input: &DeviceBuffer,
        output: &DeviceBuffer,
    ) -> Result<(), Error> {
        let (input_bytes, output_bytes) = (input.len_bytes(), output.len_bytes());
        let sizes = [input.address, output.address, output_bytes];
        let cause = if output_bytes.checked_mul(self.world_size) != Some(input_bytes) {
            let ranks = self.world_size;
            format!("{input_bytes} bytes do not make {output_bytes} for each of {ranks} ranks")
        } else if !sizes
            .iter()
            .all(|size| size.is_multiple_of(dtype.size_bytes()))
        {
            format!("the buffers are not made of whole, aligned {dtype:?} elements")
        } else if input.address < output.address + output_bytes
            && output.address < input.address + input_bytes
        {
            "the input and the output overlap".into()
        } else {
            return Ok(());
        };
        Err(Error::misuse("reduce_scatter", cause))
    }

    fn sum_through_scratch(&mut self, values: &mut [f64]) -> Result<(), Error> {
        let operation = Operation {
            call: "ncclAllReduce",
            function: self.library.all_reduce,
            element_type: ncclDataType_t::ncclFloat64,
            element_bytes: size_of::<f64>(),
            combine: ncclRedOp_t::ncclSum,
        };
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
        let scratch = self.scratch.slice(0..bytes.len());
        self.cuda.upload(&[(scratch.clone(), bytes)])?;
        // SAFETY: an all-reduce reads as much as it writes, and may do so in place.
        let summed = unsafe { self.queue(&operation, &scratch, &scratch) }?;
        let sums = vec![scratch.after(summed)];
        self.cuda
            .download(sums, &mut |chunk| bytes.copy_from_slice(chunk.bytes))
    }
}

impl Collective for Nccl {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn reduce_scatter(
        &mut self,
        dtype: Dtype,
        input: &DeviceBuffer,
        output: &DeviceBuffer,
    ) -> Result<Event, Error> {
        self.cuda.check_home("reduce_scatter", input)?;
        self.cuda.check_home("reduce_scatter", output)?;
        self.check_shapes(dtype, input, output)?;
        let operation = Operation {
            call: "ncclReduceScatter",
            function: self.library.reduce_scatter,
            element_type: match dtype {
                Dtype::F32 => ncclDataType_t::ncclFloat32,
                Dtype::Bf16 => ncclDataType_t::ncclBfloat16,
                Dtype::F16 => ncclDataType_t::ncclFloat16,
            },
            element_bytes: dtype.size_bytes(),
            combine: ncclRedOp_t::ncclAvg,
        };
        // SAFETY: `check_shapes` found one output's worth of input for each rank.
        self.latching(|this| unsafe { this.queue(&operation, input, output) })
    }

    fn all_reduce(&mut self, values: &mut [f64]) -> Result<(), Error> {
        let mut pieces = values.chunks_mut(SCRATCH_BYTES / size_of::<f64>());
        self.latching(|this| pieces.try_for_each(|piece| this.sum_through_scratch(piece)))
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // After a failure the peers may never finish the latest collective. An abort ends it.
        let is_healthy =
            self.failure.is_none() && !thread::panicking() && self.finish_latest().is_ok();
        let end = if is_healthy {
            self.library.comm_destroy
        } else {
            self.library.comm_abort
        };
        let communicator = self.communicator as ncclComm_t;
        // SAFETY: `self` owns the communicator, and does not use it again.
        let _ = self.cuda.context.bound(|| unsafe { end(communicator) });
    }
}
