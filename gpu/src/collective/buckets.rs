//! Where gradients lie in a reduction, for the [`Reducer`](super::Reducer) and for PyTorch's
//! communicator alike.
//!
//! Picture a [`Table`] with one row for each rank, holding that rank's shard of every gradient,
//! each padded to the length of the gradient's first shard. Reduce-scattering it leaves each rank
//! with its own row. A bucket is a range of its columns: [`Table::cut`] makes them of one width,
//! and [`pack`] of whole gradients, so that each can go as soon as those have arrived.

use std::collections::HashMap;
use std::ops::Range;

use super::Dtype;

/// The elements of a tensor that `rank` owns. The last shards may be short or empty.
///
/// ```
/// let shards = [0, 1, 2].map(|rank| offramp_gpu::shard_range(4, rank, 3));
/// assert_eq!(shards, [0..2, 2..4, 4..4]);
/// ```
pub fn shard_range(elements: usize, rank: usize, world_size: usize) -> Range<usize> {
    let full_shard = elements.div_ceil(world_size);
    elements.min(rank * full_shard)..elements.min((rank + 1) * full_shard)
}

/// Where each of some gradients of one type lies in the ranks' rows, in elements.
pub struct Table {
    entries: Vec<Entry>,
    world_size: usize,
}

/// One gradient of a [`Table`].
pub struct Entry {
    /// The length of the whole gradient.
    pub elements: usize,
    /// Its place in every row, with the padding.
    pub columns: Range<usize>,
}

/// A run of one gradient's elements, and where it goes in a bucket whose rows lie end to end.
pub struct Piece {
    /// The elements of the gradient.
    pub source: Range<usize>,
    /// The elements of the bucket.
    pub target: Range<usize>,
}

impl Table {
    /// Lays gradients of these lengths side by side.
    pub fn new(lengths: impl IntoIterator<Item = usize>, world_size: usize) -> Self {
        let mut end = 0;
        let entry = |elements| {
            let start = end;
            end += shard_range(elements, 0, world_size).len();
            let columns = start..end;
            Entry { elements, columns }
        };
        Self {
            entries: lengths.into_iter().map(entry).collect(),
            world_size,
        }
    }

    /// The gradients, in the order given.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The length of a row.
    pub fn width(&self) -> usize {
        self.entries.last().map_or(0, |entry| entry.columns.end)
    }

    /// The columns of `entry` that hold values in the row of `rank`.
    pub fn shard_columns(&self, entry: &Entry, rank: usize) -> Range<usize> {
        let shard = shard_range(entry.elements, rank, self.world_size);
        entry.columns.start..entry.columns.start + shard.len()
    }

    /// Buckets of `width` columns, but for the last, which is padded to a multiple of `align`.
    pub fn cut(&self, width: usize, align: usize) -> impl Iterator<Item = Range<usize>> {
        let end = self.width().next_multiple_of(align);
        (0..end)
            .step_by(width)
            .map(move |start| start..end.min(start + width))
    }

    /// The entries that `bucket` has a part of, with their indices.
    pub fn entries_in(&self, bucket: &Range<usize>) -> impl Iterator<Item = (usize, &Entry)> {
        let first = self
            .entries
            .partition_point(|entry| entry.columns.end <= bucket.start);
        let end = self
            .entries
            .partition_point(|entry| entry.columns.start < bucket.end);
        (first..end).map(|index| (index, &self.entries[index]))
    }

    /// The copies that put what `bucket` has of `entry` in its place. They leave out the padding.
    pub fn pieces(&self, entry: &Entry, bucket: &Range<usize>) -> impl Iterator<Item = Piece> {
        (0..self.world_size).filter_map(move |rank| {
            let columns = self.shard_columns(entry, rank);
            let (start, end) = (bucket.start.max(columns.start), bucket.end.min(columns.end));
            let source = rank * entry.columns.len() + start - columns.start;
            let target = rank * bucket.len() + start - bucket.start;
            (start < end).then(|| Piece {
                source: source..source + end - start,
                target: target..target + end - start,
            })
        })
    }
}

/// What [`pack`] needs to know of a gradient.
#[derive(Clone, Copy)]
pub struct Gradient {
    /// Its length.
    pub elements: usize,
    /// Its type.
    pub dtype: Dtype,
    /// Equal for the gradients that backward gives together, such as a layer's.
    pub block: Option<usize>,
}

/// Buckets of one type each, as indices of `gradients`, in the order that backward tends to fill
/// them: from the last gradient to the first.
///
/// Only a bucket of one gradient exceeds `bucket_bytes`. A block's gradients of one type start a new
/// bucket unless they all fit the open one.
pub fn pack(gradients: &[Gradient], bucket_bytes: usize) -> Vec<Vec<usize>> {
    struct Bucket {
        dtype: Dtype,
        held_bytes: usize,
        members: Vec<usize>,
    }

    let bytes_of = |index: usize| gradients[index].elements * gradients[index].dtype.size_bytes();
    let mut buckets: Vec<Bucket> = Vec::new();
    for group in groups(gradients).iter().rev() {
        let dtype = gradients[group[0]].dtype;
        let mut group_bytes = Some(group.iter().copied().map(bytes_of).sum());
        for &index in group.iter().rev() {
            let needed_bytes = group_bytes.take().unwrap_or(bytes_of(index));
            // Another type's buckets wait behind an open one, so it may not stay open for long.
            let open = buckets.iter_mut().rev().take(2).find(|b| b.dtype == dtype);
            match open.filter(|bucket| bucket.held_bytes + needed_bytes <= bucket_bytes) {
                Some(bucket) => {
                    bucket.held_bytes += bytes_of(index);
                    bucket.members.push(index);
                }
                None => buckets.push(Bucket {
                    dtype,
                    held_bytes: bytes_of(index),
                    members: vec![index],
                }),
            }
        }
    }
    buckets.into_iter().map(|bucket| bucket.members).collect()
}

/// The indices of each block's gradients of one type. A group stands where its first member does,
/// which backward reaches last, so one that is spread over the model holds up no other.
fn groups(gradients: &[Gradient]) -> Vec<Vec<usize>> {
    let mut groups: Vec<Vec<usize>> = Vec::new();
    let mut places = HashMap::new();
    for (index, gradient) in gradients.iter().enumerate() {
        let place = gradient.block.map_or(groups.len(), |block| {
            *places
                .entry((block, gradient.dtype))
                .or_insert(groups.len())
        });
        match groups.get_mut(place) {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups
}
