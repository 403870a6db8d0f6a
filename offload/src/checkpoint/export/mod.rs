//! A checkpoint's model as ordinary safetensors, and what the two ways to write it share.

mod assembly;
mod lora;
mod merge;
mod merge_plan;
mod plain;
mod pretrained;
mod same_base;

use std::cmp::Reverse;
use std::path::Path;

use offramp_simd::{Dtype, Floats, FloatsMut, Landing};
use serde_json::{Map, Value};

use self::assembly::Buffer;
pub use self::merge::{Base, merge};
pub use self::plain::export;
use super::folder::replace_file;
use super::manifest::{Tensor, float_type};
use super::origin::Original;
use super::{Checkpoint, Outline, StoredType, TensorWriter, chunks};
use crate::base::{Error, OnProgress, Result, machine};

const ADAPTER_CONFIG: &str = "adapter_config.json";

/// Holds every tensor's size to the files, and returns all their elements together.
fn check_sizes(checkpoint: &mut Checkpoint) -> Result<usize> {
    let mut elements = 0usize;
    for index in 0..checkpoint.model().tensors.len() {
        let saved = &checkpoint.model().tensors[index];
        let (names, saved) = (saved.keys.len(), saved.without_keys());
        checkpoint.check_size(&saved)?;
        elements = elements.saturating_add(saved.elements().saturating_mul(names));
    }
    Ok(elements)
}

fn checked<'a>(
    checkpoint: &Checkpoint,
    original: &'a Original,
    max_elements: usize,
) -> Result<&'a Original> {
    if original.fits(max_elements) {
        return Ok(original);
    }
    let cause = format!("'{}' has an impossible layout", original.name);
    Err(Error::refusing(checkpoint.folder(), cause))
}

/// Reads the row-major elements of `key` in `dtype`, from `start` on.
fn read_key(
    checkpoint: &mut Checkpoint,
    key: &str,
    dtype: StoredType,
    start: usize,
    out: &mut [u8],
) -> Result<()> {
    let wanted = Tensor {
        dtype,
        order: Vec::new(),
        ..checkpoint.needed(key)?.without_keys()
    };
    checkpoint.read_weights(&wanted, start, out)
}

/// The same in fp32: the weights that the model computed with, and not their masters.
fn read_widened(
    checkpoint: &mut Checkpoint,
    key: &str,
    start: usize,
    out: &mut [f32],
) -> Result<()> {
    let dtype = checkpoint.needed(key)?.dtype;
    for chunk in chunks(out.len()) {
        let mut stored = Buffer::new(chunk.len() * dtype.bitsize() / 8);
        read_key(checkpoint, key, dtype, start + chunk.start, stored.bytes())?;
        widen(key, dtype, stored.bytes(), &mut out[chunk])?;
    }
    Ok(())
}

fn widen(name: &str, dtype: StoredType, stored: &[u8], out: &mut [f32]) -> Result<()> {
    let refusal = || {
        Error::Invalid(format!(
            "'{name}' is of the type {dtype}, which cannot be cast"
        ))
    };
    let stored = Floats::from_bytes(float_type(dtype).ok_or_else(refusal)?, stored);
    machine::kernels()?.accumulate(FloatsMut::F32(out), stored, 1.0, Landing::Overwrite);
    Ok(())
}

/// `fill` gets each entry's chunks in order, with the first element of each.
fn write_file<T>(
    path: &Path,
    mut entries: Vec<(Outline, T)>,
    progress: OnProgress<'_>,
    mut fill: impl FnMut(&T, usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    entries.sort_by_key(|((_, dtype, _), _)| Reverse(dtype.bitsize()));
    let outlines = entries.iter().map(|(outline, _)| outline.clone());
    let mut writer = TensorWriter::create(path, outlines.collect())?;
    for ((_, dtype, shape), entry) in &entries {
        for chunk in chunks(shape.iter().product()) {
            let mut buffer = Buffer::new(chunk.len() * dtype.bitsize() / 8);
            fill(entry, chunk.start, buffer.bytes())?;
            writer.append(buffer.bytes())?;
            progress(buffer.bytes().len() as u64)?;
        }
    }
    writer.finish().map(drop)
}

/// Writes it if there is one, and says in it that the weights are in `dtype`.
fn write_config(
    path: &Path,
    config: Option<Map<String, Value>>,
    dtype: Option<Dtype>,
) -> Result<()> {
    let Some(mut config) = config else {
        return Ok(());
    };
    if let Some(dtype) = dtype {
        let name = match dtype {
            Dtype::F32 => "float32",
            Dtype::Bf16 => "bfloat16",
            Dtype::F16 => "float16",
        };
        // Transformers 4 reads the first, and 5 the second.
        config.extend(["torch_dtype", "dtype"].map(|key| (key.to_owned(), name.into())));
    }
    replace_file(path, format!("{:#}\n", Value::Object(config)).as_bytes())
}
