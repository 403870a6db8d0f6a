//! Checkpoints: safetensors files under a checksummed manifest. `docs/checkpoints.md` has the format.
//!
//! One rank begins a [`Save`], each writes its files, and the first commits them. To load, each
//! opens the [`Checkpoint`] and reads whatever ranges its own shards cover.

mod export;
mod folder;
mod manifest;
mod reader;
mod shards;
mod tensor_file;
#[cfg(test)]
mod tests;

pub use folder::Save;
pub use manifest::{Kind, Model, Role, Share, Tensor};
pub use reader::Checkpoint;
pub use safetensors::Dtype as StoredType;
pub use shards::{Restore, Shard, write_shards};
pub use tensor_file::{FileRecord, Outline, TensorWriter};

/// Hears how many bytes more are done. An error from it ends the work.
pub type Progress<'a> = &'a mut dyn FnMut(u64) -> crate::Result<()>;

/// How much of a tensor moves at a time. It is a whole number of the norm's blocks.
const CHUNK_ELEMENTS: usize = 16 * crate::plan::BLOCK_ELEMENTS;

fn chunks(elements: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..elements)
        .step_by(CHUNK_ELEMENTS)
        .map(move |start| start..elements.min(start + CHUNK_ELEMENTS))
}
