//! Writes what a checkpoint holds: the whole model, or a LoRA adapter as PEFT saves it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use offramp_simd::Dtype;

use super::assembly::Assembly;
use super::lora::Product;
use super::pretrained::{CONFIG, INDEX, WEIGHTS};
use super::{ADAPTER_CONFIG, check_sizes, checked, read_key, write_config, write_file};
use crate::base::{Error, OnProgress, Result};
use crate::checkpoint::folder::MANIFEST;
use crate::checkpoint::manifest::{Kind, Tensor, float_type, stored_type};
use crate::checkpoint::origin::{Merging, Original, Recipe};
use crate::checkpoint::{Checkpoint, StoredType};

/// Writes the model with parameters in `dtype` or else their own type, and returns its file.
///
/// If `out` is a `.safetensors` file, it gets every key of the model's `state_dict()`. A folder
/// gets a LoRA model's adapter, or else the model as it came, with its `config.json`.
pub fn export(
    checkpoint: &mut Checkpoint,
    out: &Path,
    dtype: Option<Dtype>,
    progress: OnProgress<'_>,
) -> Result<PathBuf> {
    let model = checkpoint.model().clone();
    let same_name = |key: &str, _| Some(key.to_owned());
    if out.extension().is_some_and(|end| end == "safetensors") {
        if out.exists() && out.with_file_name(MANIFEST).exists() {
            let out = out.display();
            return Err(Error::Invalid(format!("{out} may be part of a checkpoint")));
        }
        let tensors = renamed(&model.tensors, same_name);
        return write_tensors(checkpoint, out, &tensors, dtype, progress);
    }
    let lora = model
        .adapter
        .as_ref()
        .filter(|adapter| (adapter.config.get("peft_type")).is_some_and(|kind| kind == "LORA"));
    let (other, is_other_there) = match lora {
        Some(_) => (
            "a whole model",
            [WEIGHTS, INDEX].iter().any(|name| out.join(name).exists())
                && out.join(CONFIG).exists(),
        ),
        None => (
            "an adapter",
            model.config.is_some() && out.join(ADAPTER_CONFIG).exists(),
        ),
    };
    if is_other_there {
        return Err(Error::Invalid(format!(
            "{} holds {other}, and from_pretrained would load the two together. Choose another folder",
            out.display()
        )));
    }
    if let Some(adapter) = lora {
        if let Some(Merging::Possible(merge)) = &adapter.merging {
            // A factor may be frozen, and left out.
            (merge.updates.iter()).try_for_each(|one| Product::new(checkpoint, one).map(drop))?;
        }
        let rename = |key: &str, kind| key_in_adapter(key, kind, &adapter.name);
        let (path, tensors) = (
            out.join("adapter_model.safetensors"),
            renamed(&model.tensors, rename),
        );
        write_tensors(checkpoint, &path, &tensors, dtype, progress)?;
        let config = Some(adapter.config.clone());
        return write_config(&out.join(ADAPTER_CONFIG), config, None).map(|()| path);
    }
    let originals = model.origin.filter(|_| model.adapter.is_none());
    let mut tensors = originals.map(|origin| origin.tensors).unwrap_or_default();
    // Without the frozen weights, a part of an original tensor can only keep the model's name.
    tensors.retain(|one| (one.recipe.keys().iter()).all(|key| checkpoint.tensor(key).is_some()));
    let used: HashSet<&str> = tensors.iter().flat_map(|one| one.recipe.keys()).collect();
    let rest = renamed(&model.tensors, |key, _| {
        (!used.contains(key)).then(|| key.to_owned())
    });
    tensors.extend(rest);
    let path = write_tensors(checkpoint, &out.join(WEIGHTS), &tensors, dtype, progress)?;
    let trained = model.tensors.iter().find(|one| one.kind == Kind::Trained);
    let dtype = dtype.or(trained.and_then(|tensor| float_type(tensor.dtype)));
    write_config(&out.join(CONFIG), model.config, dtype).map(|()| path)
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

/// The keys to which `rename` gives a name.
fn renamed(tensors: &[Tensor], rename: impl Fn(&str, Kind) -> Option<String>) -> Vec<Original> {
    let keys = (tensors.iter()).flat_map(|saved| saved.keys.iter().map(move |key| (saved, key)));
    let kept = keys.filter_map(|(saved, key)| {
        Some(Original {
            name: rename(key, saved.kind)?,
            shape: saved.shape.clone(),
            recipe: Recipe::Key(key.clone()),
            tied_to: None,
            is_repeat: false,
        })
    });
    kept.collect()
}

fn write_tensors(
    checkpoint: &mut Checkpoint,
    path: &Path,
    tensors: &[Original],
    dtype: Option<Dtype>,
    progress: OnProgress<'_>,
) -> Result<PathBuf> {
    let (max_elements, mut entries) = (check_sizes(checkpoint)?, Vec::new());
    for tensor in tensors {
        let key = checked(checkpoint, tensor, max_elements)?.recipe.keys()[0];
        let dtype = type_in_export(checkpoint, key, dtype)?;
        let outline = (tensor.name.clone(), dtype, tensor.shape.clone());
        entries.push((outline, (&tensor.recipe, dtype)));
    }
    let mut assembly = Assembly::new(0);
    write_file(path, entries, progress, |&(recipe, dtype), start, out| {
        if start == 0 {
            assembly = Assembly::new(dtype.bitsize() / 8);
        }
        assembly.read(recipe, start, out, &mut |key, start, out| {
            read_key(checkpoint, key, dtype, start, out)
        })
    })?;
    Ok(path.to_owned())
}

fn type_in_export(checkpoint: &Checkpoint, key: &str, dtype: Option<Dtype>) -> Result<StoredType> {
    let saved = checkpoint.needed(key)?;
    // bitsandbytes saves scales beside each weight that holds 4-bit codes.
    let is_packed =
        key.ends_with(".absmax") || checkpoint.tensor(&format!("{key}.absmax")).is_some();
    let is_cast = saved.kind != Kind::Buffer && float_type(saved.dtype).is_some() && !is_packed;
    Ok(dtype.filter(|_| is_cast).map_or(saved.dtype, stored_type))
}
