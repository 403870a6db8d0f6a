//! Checkpoints: safetensors files under a checksummed manifest. `docs/checkpoints.md` has the format.
//!
//! One rank begins a [`Save`], each writes its files, and the first commits them. To load, each
//! opens the [`Checkpoint`] and reads whatever ranges its own shards cover. Formats of files
//! that outlive the process belong here, and nowhere else.

mod export;
mod folder;
mod foreign;
mod manifest;
mod origin;
mod place;
mod reader;
mod shards;
mod tensor_file;
#[cfg(test)]
mod tests;
mod whole;

pub use export::{Base, export, merge};
pub(crate) use folder::LATEST;
pub use folder::{Save, find_foreign};
pub use manifest::{Model, Role, Tensor};
pub use place::Place;
pub use reader::Checkpoint;
pub use safetensors::Dtype as StoredType;
pub use shards::{Restore, Shard, restore_shards, verify_shards, write_shards};
pub use tensor_file::{Outline, TensorWriter};
pub use whole::export_weights;

/// How much of a tensor moves at a time. It is a whole number of the norm's blocks.
const CHUNK_ELEMENTS: usize = 16 * crate::plan::BLOCK_ELEMENTS;

/// The runs of at most that length which make up `elements`.
pub(crate) fn chunks(elements: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..elements)
        .step_by(CHUNK_ELEMENTS)
        .map(move |start| start..elements.min(start + CHUNK_ELEMENTS))
}
