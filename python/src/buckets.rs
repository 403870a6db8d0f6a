//! The shards of a tensor, and the buckets that PyTorch's communicator reduces.

use std::num::NonZeroUsize;

use offramp::gpu::buckets::{Entry, Gradient, Table, pack};
use offramp::gpu::{self, Dtype};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// A gradient's index, its first column, its columns, and how many of them this rank's row fills.
type Place = (usize, usize, usize, usize);

/// The start and the end of the elements that `rank` owns.
#[pyfunction]
pub fn shard_range(elements: usize, rank: usize, ranks: NonZeroUsize) -> (usize, usize) {
    let shard = gpu::shard_range(elements, rank, ranks.get());
    (shard.start, shard.end)
}

/// Each bucket's width and places, for gradients given by their elements, dtype and block.
#[pyfunction]
pub fn plan_buckets(
    gradients: Vec<(usize, String, Option<usize>)>,
    bucket_bytes: usize,
    rank: usize,
    ranks: NonZeroUsize,
) -> PyResult<Vec<(usize, Vec<Place>)>> {
    let gradients: Vec<_> = gradients
        .into_iter()
        .map(gradient)
        .collect::<PyResult<_>>()?;
    let lay_out = |members: Vec<usize>| {
        let lengths = members.iter().map(|&index| gradients[index].elements);
        let table = Table::new(lengths, ranks.get());
        let place = |(&index, entry): (&usize, &Entry)| {
            let own = table.shard_columns(entry, rank);
            (index, own.start, entry.columns.len(), own.len())
        };
        let places = members.iter().zip(table.entries()).map(place);
        (table.width(), places.collect())
    };
    let buckets = pack(&gradients, bucket_bytes);
    Ok(buckets.into_iter().map(lay_out).collect())
}

fn gradient((elements, dtype, block): (usize, String, Option<usize>)) -> PyResult<Gradient> {
    let dtype = match dtype.as_str() {
        "fp32" => Dtype::F32,
        "bf16" => Dtype::Bf16,
        "fp16" => Dtype::F16,
        _ => return Err(PyValueError::new_err(format!("unknown dtype {dtype}"))),
    };
    Ok(Gradient {
        elements,
        dtype,
        block,
    })
}
