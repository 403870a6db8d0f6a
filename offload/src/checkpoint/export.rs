//! A checkpoint's model as ordinary safetensors.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use offramp_simd::Dtype;
use serde_json::{Map, Value};

use super::folder::{MANIFEST, replace_file};
use super::manifest::{Adapter, Kind, Tensor, float_type, stored_type};
use super::reader::Checkpoint;
use super::tensor_file::TensorWriter;
use super::{CHUNK_ELEMENTS, chunks};
use crate::base::{Error, OnProgress, Result};

/// Writes every key of the model's `state_dict()`, with parameters in `dtype` or else their
/// own type. `out` is a `.safetensors` file, or a folder that gets `model.safetensors` and a
/// Hugging Face model's `config.json`, and an adapter's two files. Returns the model's file.
pub fn export(
    checkpoint: &mut Checkpoint,
    out: &Path,
    dtype: Option<Dtype>,
    progress: OnProgress<'_>,
) -> Result<PathBuf> {
    let is_file = out.extension().is_some_and(|end| end == "safetensors");
    let path = if is_file {
        out.to_owned()
    } else {
        out.join("model.safetensors")
    };
    if is_file && path.exists() && path.with_file_name(MANIFEST).exists() {
        let path = path.display();
        return Err(Error::Invalid(format!(
            "{path} may be part of a checkpoint"
        )));
    }
    write_tensors(checkpoint, &path, dtype, progress, |key, _| {
        Some(key.to_owned())
    })?;
    if is_file {
        return Ok(path);
    }
    export_config(checkpoint, &out.join("config.json"), dtype)?;
    if let Some(Adapter { name, config }) = checkpoint.model().adapter.clone() {
        let weights = out.join("adapter_model.safetensors");
        write_tensors(checkpoint, &weights, dtype, progress, |key, kind| {
            key_in_adapter(key, kind, &name)
        })?;
        write_json(&out.join("adapter_config.json"), config)?;
    }
    Ok(path)
}

/// What PEFT calls a tensor in an adapter's file. It holds the adapter's own, and any that trained.
fn key_in_adapter(key: &str, kind: Kind, adapter: &str) -> Option<String> {
    let mut parts: Vec<&str> = key.split('.').collect();
    let holds_adapters = |part: &str| {
        part.starts_with("lora_") || ["modules_to_save", "trainable_tokens_delta"].contains(&part)
    };
    match parts.iter().position(|part| holds_adapters(part)) {
        Some(at) if parts.get(at + 1) != Some(&adapter) => return None,
        Some(at) => drop(parts.remove(at + 1)),
        None if kind != Kind::Trained => return None,
        None => {}
    }
    parts.retain(|&part| part != "modules_to_save");
    let key = parts.join(".");
    // A model that was given its adapter by Transformers has no wrapper.
    let inner = key.strip_prefix("base_model.model.").unwrap_or(&key);
    Some(format!("base_model.model.{inner}"))
}

/// Writes the keys to which `rename` gives a name.
fn write_tensors(
    checkpoint: &mut Checkpoint,
    path: &Path,
    dtype: Option<Dtype>,
    progress: OnProgress<'_>,
    rename: impl Fn(&str, Kind) -> Option<String>,
) -> Result<()> {
    let (tensors, mut entries) = (&checkpoint.model().tensors, Vec::new());
    // bitsandbytes saves scales beside each weight that holds 4-bit codes.
    let keys = tensors.iter().flat_map(|tensor| &tensor.keys);
    let packed: HashSet<&str> = keys.filter_map(|key| key.strip_suffix(".absmax")).collect();
    for saved in tensors {
        let is_packed = saved.keys.iter().any(|key| packed.contains(key.as_str()));
        let is_cast = saved.kind != Kind::Buffer && float_type(saved.dtype).is_some() && !is_packed;
        let wanted = Tensor {
            dtype: dtype.filter(|_| is_cast).map_or(saved.dtype, stored_type),
            order: Vec::new(),
            ..saved.without_keys()
        };
        let keys = saved.keys.iter().filter_map(|key| rename(key, saved.kind));
        entries.extend(keys.map(|key| (key, wanted.clone())));
    }
    entries.sort_by_key(|(_, tensor)| Reverse(tensor.dtype.bitsize()));
    for (_, tensor) in &entries {
        checkpoint.check_size(tensor)?;
    }
    let outlines = entries
        .iter()
        .map(|(key, t)| (key.clone(), t.dtype, t.shape.clone()));
    let mut writer = TensorWriter::create(path, outlines.collect())?;
    let mut buffer = vec![0u64; CHUNK_ELEMENTS];
    for (_, tensor) in &entries {
        for chunk in chunks(tensor.elements()) {
            let len_bytes = chunk.len() * tensor.dtype.bitsize() / 8;
            let bytes = &mut bytemuck::cast_slice_mut(&mut buffer)[..len_bytes];
            checkpoint.read_weights(tensor, chunk.start, bytes)?;
            writer.append(bytes)?;
            progress(len_bytes as u64)?;
        }
    }
    writer.finish().map(drop)
}

fn export_config(checkpoint: &Checkpoint, path: &Path, dtype: Option<Dtype>) -> Result<()> {
    let Some(mut config) = checkpoint.model().config.clone() else {
        return Ok(());
    };
    let trained = checkpoint
        .model()
        .tensors
        .iter()
        .find(|t| t.kind == Kind::Trained);
    if let Some(dtype) = dtype.or(trained.and_then(|tensor| float_type(tensor.dtype))) {
        let name = match dtype {
            Dtype::F32 => "float32",
            Dtype::Bf16 => "bfloat16",
            Dtype::F16 => "float16",
        };
        // Transformers 4 reads the first, and 5 the second.
        config.extend(["torch_dtype", "dtype"].map(|key| (key.to_owned(), name.into())));
    }
    write_json(path, config)
}

fn write_json(path: &Path, object: Map<String, Value>) -> Result<()> {
    replace_file(path, format!("{:#}\n", Value::Object(object)).as_bytes())
}
