//! A checkpoint's model as one ordinary safetensors file.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use offramp_simd::Dtype;

use super::folder::{MANIFEST, replace_file};
use super::manifest::{Kind, Tensor, float_type, stored_type};
use super::reader::Checkpoint;
use super::tensor_file::TensorWriter;
use super::{CHUNK_ELEMENTS, chunks};
use crate::base::{Error, OnProgress, Result};

/// Writes every key of the model's `state_dict()`, with parameters in `dtype` or else their
/// own type. `out` is a `.safetensors` file, or a folder that gets `model.safetensors` and a
/// Hugging Face model's `config.json`. Returns the file.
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
    let mut entries = Vec::new();
    for saved in &checkpoint.model().tensors {
        let is_cast = saved.kind != Kind::Buffer && float_type(saved.dtype).is_some();
        let wanted = Tensor {
            dtype: dtype.filter(|_| is_cast).map_or(saved.dtype, stored_type),
            order: Vec::new(),
            keys: Vec::new(),
            ..saved.clone()
        };
        entries.extend(saved.keys.iter().map(|key| (key.clone(), wanted.clone())));
    }
    entries.sort_by_key(|(_, tensor)| Reverse(tensor.dtype.bitsize()));
    for (_, tensor) in &entries {
        checkpoint.check_size(tensor)?;
    }
    let outlines = entries
        .iter()
        .map(|(key, t)| (key.clone(), t.dtype, t.shape.clone()));
    let mut writer = TensorWriter::create(&path, outlines.collect())?;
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
    writer.finish()?;
    if !is_file {
        export_config(checkpoint, &out.join("config.json"), dtype)?;
    }
    Ok(path)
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
    replace_file(
        path,
        format!("{:#}\n", serde_json::Value::Object(config)).as_bytes(),
    )
}
