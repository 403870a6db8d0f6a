//! Packs gradients into bounded buckets and reduce-scatters them.
//!
//! Picture a table with one row for each rank, holding that rank's shard of every gradient, each
//! padded to the length of the gradient's first shard. A bucket is a range of the table's columns.
//! Reduce-scattering the buckets in turn leaves each rank with its own row in one piece, however
//! many buckets a gradient spans. Padding is never read, so it is never cleared.

use std::ops::Range;
use std::sync::Arc;

use crate::cuda::{InFlight, OwnStream};
use crate::{Collective, Cuda, Device, DeviceBuffer, Dtype, Error, shard_range};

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

    /// This rank's [`shard_range`] of each gradient's mean, ready for [`Device::download`].
    ///
    /// Every rank must pass gradients of the same lengths in the same order. They are dropped
    /// before this returns, while the last collective may still be running. The shards share one
    /// allocation, so call this for a few layers at a time to bound device memory.
    pub fn reduce(
        &mut self,
        dtype: Dtype,
        gradients: Vec<DeviceBuffer>,
    ) -> Result<Vec<DeviceBuffer>, Error> {
        for gradient in &gradients {
            self.cuda.check_home("reduce", gradient)?;
        }
        let (rank, world_size) = (self.collective.rank(), self.collective.world_size());
        let table = Table::new(dtype, &gradients, world_size)?;
        let row = self.spare_row(table.row_bytes)?;
        let width_bytes = self.bucket.len_bytes() / world_size;
        let mut packing = InFlight::new(&self.stream, (gradients, self.bucket.clone()));
        let mut reduced = Vec::new();
        for start in (0..table.row_bytes).step_by(width_bytes) {
            let columns = start..table.row_bytes.min(start + width_bytes);
            let input = self.pack(&table, &columns, &mut packing)?;
            let done = self
                .collective
                .reduce_scatter(dtype, &input, &row.slice(columns))?;
            self.bucket.ready = done.clone();
            reduced.push(done);
        }
        packing.wait()?;
        let shard = |entry: &Entry| {
            let end = entry.columns.start + table.shard_bytes(entry, rank).len();
            let shard = row.slice(entry.columns.start..end);
            match shard.len_bytes() {
                0 => shard,
                // Each bucket waits for the one before, so the last one stands for them all.
                _ => shard.after(reduced[(end - 1) / width_bytes].clone()),
            }
        };
        Ok(table.entries.iter().map(shard).collect())
    }

    /// Queues the copies that fill the bucket with `columns` of every row.
    fn pack(
        &self,
        table: &Table,
        columns: &Range<usize>,
        packing: &mut InFlight<(Vec<DeviceBuffer>, DeviceBuffer)>,
    ) -> Result<DeviceBuffer, Error> {
        self.stream.wait_for(&self.bucket)?;
        for (index, entry) in table.entries_in(columns) {
            let gradient = &packing.held().0[index];
            self.stream.wait_for(gradient)?;
            for rank in 0..table.world_size {
                let shard = gradient.slice(table.shard_bytes(entry, rank));
                let origin = entry.columns.start;
                let start = columns.start.max(origin);
                let end = columns.end.min(origin + shard.len_bytes());
                if start < end {
                    let source = shard.slice(start - origin..end - origin);
                    let place = rank * columns.len() + start - columns.start;
                    let target = self.bucket.slice(place..place + source.len_bytes());
                    // SAFETY: `packing` holds the gradient and the bucket.
                    unsafe { self.stream.copy_on_device(&source, &target) }?;
                }
            }
        }
        let input = self.bucket.slice(0..table.world_size * columns.len());
        Ok(input.after(packing.seal()?))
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

/// Where each gradient lies in a row. Columns are counted in bytes.
struct Table {
    entries: Vec<Entry>,
    row_bytes: usize,
    element_bytes: usize,
    world_size: usize,
}

struct Entry {
    elements: usize,
    columns: Range<usize>,
}

impl Table {
    fn new(dtype: Dtype, gradients: &[DeviceBuffer], world_size: usize) -> Result<Self, Error> {
        let element_bytes = dtype.size_bytes();
        let mut entries = Vec::new();
        let mut start = 0;
        for (index, gradient) in gradients.iter().enumerate() {
            if !gradient.len_bytes().is_multiple_of(element_bytes) {
                let cause = format!("gradient {index} is not made of whole {dtype:?} elements");
                return Err(Error::misuse("reduce", cause));
            }
            let elements = gradient.len_bytes() / element_bytes;
            let end = start + shard_range(elements, 0, world_size).len() * element_bytes;
            entries.push(Entry {
                elements,
                columns: start..end,
            });
            start = end;
        }
        let row_bytes = start.next_multiple_of(ROW_ALIGN_BYTES);
        Ok(Self {
            entries,
            row_bytes,
            element_bytes,
            world_size,
        })
    }

    fn entries_in(&self, columns: &Range<usize>) -> impl Iterator<Item = (usize, &Entry)> {
        let first = self
            .entries
            .partition_point(|entry| entry.columns.end <= columns.start);
        let end = self
            .entries
            .partition_point(|entry| entry.columns.start < columns.end);
        (first..end).map(|index| (index, &self.entries[index]))
    }

    /// The bytes of the gradient that `rank` owns.
    fn shard_bytes(&self, entry: &Entry, rank: usize) -> Range<usize> {
        let shard = shard_range(entry.elements, rank, self.world_size);
        shard.start * self.element_bytes..shard.end * self.element_bytes
    }
}
