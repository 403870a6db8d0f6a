//! Packs gradients into bounded buckets and reduce-scatters them.
//!
//! A bucket is a range of the columns of a [`Table`]. Reduce-scattering the buckets in turn leaves
//! each rank with its own row in one piece, however many buckets a gradient spans. Padding is never
//! read, so it is never cleared.

use std::ops::Range;
use std::sync::Arc;

use super::buckets::{Entry, Table};
use crate::cuda::{InFlight, OwnStream};
use crate::{Collective, Cuda, Device, DeviceBuffer, Dtype, Error};

/// NCCL is fastest when each rank's part of a bucket starts on a vector boundary.
const ROW_ALIGN_BYTES: usize = 16;

/// Turns whole gradients into this rank's shards of their mean over all ranks.
pub struct Reducer<C> {
    collective: C,
    cuda: Cuda,
    stream: Arc<OwnStream>,
    /// Its event is that of the latest collective, which is still reading it.
    bucket: DeviceBuffer,
    /// Rows are reused, because freeing device memory stalls the whole device.
    rows: Vec<DeviceBuffer>,
}

impl<C: Collective> Reducer<C> {
    /// Allocates a bucket of at most `bucket_bytes`, which must be the same on every rank.
    pub fn new(cuda: &Cuda, collective: C, bucket_bytes: usize) -> Result<Self, Error> {
        let min_bytes = ROW_ALIGN_BYTES * collective.world_size();
        if bucket_bytes < min_bytes {
            let cause = format!("a bucket needs at least {min_bytes} bytes, not {bucket_bytes}");
            return Err(Error::misuse("Reducer::new", cause));
        }
        Ok(Self {
            collective,
            cuda: cuda.clone(),
            stream: OwnStream::create(&cuda.context)?,
            bucket: cuda.allocate(bucket_bytes - bucket_bytes % min_bytes)?,
            rows: Vec::new(),
        })
    }

    /// The collective, for the all-reduce of a norm.
    pub fn collective(&mut self) -> &mut C {
        &mut self.collective
    }

    /// This rank's [shard](crate::shard_range) of each gradient's mean, ready for
    /// [`Device::download`].
    ///
    /// Every rank must pass gradients of the same lengths in the same order. They are dropped
    /// before this returns, while the last collective may still be running. The shards share one
    /// allocation, so call this for a few layers at a time to bound device memory.
    pub fn reduce(
        &mut self,
        dtype: Dtype,
        gradients: Vec<DeviceBuffer>,
    ) -> Result<Vec<DeviceBuffer>, Error> {
        let element_bytes = dtype.size_bytes();
        for (index, gradient) in gradients.iter().enumerate() {
            self.cuda.check_home("reduce", gradient)?;
            if !gradient.len_bytes().is_multiple_of(element_bytes) {
                let cause = format!("gradient {index} is not made of whole {dtype:?} elements");
                return Err(Error::misuse("reduce", cause));
            }
        }
        let (rank, world_size) = (self.collective.rank(), self.collective.world_size());
        let lengths = gradients.iter().map(|one| one.len_bytes() / element_bytes);
        let table = Table::new(lengths, world_size);
        let row_bytes = (table.width() * element_bytes).next_multiple_of(ROW_ALIGN_BYTES);
        let row = self.spare_row(row_bytes)?;
        let width = self.bucket.len_bytes() / world_size / element_bytes;
        let mut packing = InFlight::new(&self.stream, (gradients, self.bucket.clone()));
        let mut reduced = Vec::new();
        for columns in table.cut(width, ROW_ALIGN_BYTES / element_bytes) {
            let input = self.fill(dtype, &table, &columns, &mut packing)?;
            let output = part(&row, dtype, columns);
            let done = self.collective.reduce_scatter(dtype, &input, &output)?;
            self.bucket.ready = done.clone();
            reduced.push(done);
        }
        packing.wait()?;
        let shard = |entry: &Entry| {
            let columns = table.shard_columns(entry, rank);
            let shard = part(&row, dtype, columns.clone());
            match columns.last() {
                None => shard,
                // Each bucket waits for the one before, so the last one stands for them all.
                Some(last) => shard.after(reduced[last / width].clone()),
            }
        };
        Ok(table.entries().iter().map(shard).collect())
    }

    /// Queues the copies that fill the bucket with `columns` of every row.
    fn fill(
        &self,
        dtype: Dtype,
        table: &Table,
        columns: &Range<usize>,
        packing: &mut InFlight<(Vec<DeviceBuffer>, DeviceBuffer)>,
    ) -> Result<DeviceBuffer, Error> {
        self.stream.wait_for(&self.bucket)?;
        for (index, entry) in table.entries_in(columns) {
            let gradient = &packing.held().0[index];
            self.stream.wait_for(gradient)?;
            for piece in table.pieces(entry, columns) {
                let source = part(gradient, dtype, piece.source);
                let target = part(&self.bucket, dtype, piece.target);
                // SAFETY: `packing` holds the gradient and the bucket.
                unsafe { self.stream.copy_on_device(&source, &target) }?;
            }
        }
        let elements = self.collective.world_size() * columns.len();
        Ok(part(&self.bucket, dtype, 0..elements).after(packing.seal()?))
    }

    /// A row that no shard and no collective refers to any more.
    fn spare_row(&mut self, len_bytes: usize) -> Result<DeviceBuffer, Error> {
        let fits = |row: &&DeviceBuffer| !row.is_shared() && row.len_bytes() >= len_bytes;
        if let Some(row) = self
            .rows
            .iter()
            .filter(fits)
            .min_by_key(|row| row.len_bytes())
        {
            return Ok(row.clone());
        }
        self.rows.retain(DeviceBuffer::is_shared);
        let row = self.cuda.allocate(len_bytes)?;
        self.rows.push(row.clone());
        Ok(row)
    }
}

fn part(buffer: &DeviceBuffer, dtype: Dtype, elements: Range<usize>) -> DeviceBuffer {
    buffer.slice(elements.start * dtype.size_bytes()..elements.end * dtype.size_bytes())
}
