//! A pretrained model's folder of safetensors, in one file or in shards under an index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::base::{Error, Result};
use crate::checkpoint::StoredType;
use crate::checkpoint::folder::{open_regular, read_small, replace_file};
use crate::checkpoint::tensor_file::{MAX_HEADER_BYTES, read_header};

pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const CONFIG: &str = "config.json";
pub(super) const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, PathBuf>,
}

/// A base model. Its files are only read.
pub(super) struct Pretrained {
    pub folder: PathBuf,
    pub tensors: BTreeMap<String, Stored>,
    files: Vec<(PathBuf, File)>,
}

pub(super) struct Stored {
    pub dtype: StoredType,
    pub shape: Vec<usize>,
    /// The number of its file.
    pub shard: usize,
    offset_bytes: u64,
}

impl Pretrained {
    pub fn open(folder: &Path) -> Result<Self> {
        if is_quantized(folder) {
            let cause = "it is quantized. Name the model that it was made from with --base";
            return Err(Error::refusing(folder, cause));
        }
        let mut base = Self {
            folder: folder.to_owned(),
            tensors: BTreeMap::new(),
            files: Vec::new(),
        };
        // Transformers prefers the single file too.
        if folder.join(WEIGHTS).exists() {
            return base.add(folder.join(WEIGHTS)).map(|()| base);
        }
        if !folder.join(INDEX).exists() {
            let cause = format!("it has neither {WEIGHTS} nor {INDEX}");
            return Err(Error::refusing(folder, cause));
        }
        let Index { weight_map } = read_json(&folder.join(INDEX))?;
        for file in weight_map.values().collect::<BTreeSet<_>>() {
            base.add(folder.join(file))?;
        }
        match (weight_map.iter()).find(|(name, _)| !base.tensors.contains_key(*name)) {
            Some((name, file)) => {
                let cause = format!("it lacks '{name}', which the index promises");
                Err(Error::refusing(&folder.join(file), cause))
            }
            None => Ok(base),
        }
    }

    fn add(&mut self, path: PathBuf) -> Result<()> {
        let (file, len_bytes) = open_regular(&path).map_err(Error::reading(&path))?;
        let (metadata, data_start) = read_header(&path, len_bytes, &mut |offset_bytes, out| {
            (file.read_exact_at(out, offset_bytes)).map_err(Error::reading(&path))
        })?;
        for (name, info) in metadata.tensors() {
            let stored = Stored {
                dtype: info.dtype,
                shape: info.shape.clone(),
                shard: self.files.len(),
                offset_bytes: data_start + info.data_offsets.0 as u64,
            };
            self.tensors.insert(name, stored);
        }
        self.files.push((path, file));
        Ok(())
    }

    /// Reads one of its tensors from element `start` on.
    pub fn read(&self, tensor: &Stored, start: usize, out: &mut [u8]) -> Result<()> {
        let (path, file) = &self.files[tensor.shard];
        let offset_bytes = tensor.offset_bytes + (start * tensor.dtype.bitsize() / 8) as u64;
        (file.read_exact_at(out, offset_bytes)).map_err(Error::reading(path))
    }
}

fn is_quantized(folder: &Path) -> bool {
    // A search of the text, since Python writes numbers such as Infinity that JSON lacks.
    let text = read_small(&folder.join(CONFIG), MAX_HEADER_BYTES).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let mut values = text.split("\"quantization_config\"").skip(1);
    values.any(|rest| {
        rest.trim_start()
            .trim_start_matches(':')
            .trim_start()
            .starts_with('{')
    })
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = read_small(path, MAX_HEADER_BYTES).map_err(Error::reading(path))?;
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    serde_json::from_str(&text).map_err(|cause| Error::refusing(path, cause.to_string()))
}

/// The name of one of `count` files.
pub(super) fn shard_name(index: usize, count: usize) -> String {
    match count {
        1 => WEIGHTS.to_owned(),
        _ => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
    }
}

pub(super) fn write_index(
    folder: &Path,
    weight_map: BTreeMap<&str, String>,
    total_bytes: usize,
) -> Result<PathBuf> {
    let index = json!({"metadata": {"total_size": total_bytes}, "weight_map": weight_map});
    let path = folder.join(INDEX);
    replace_file(&path, format!("{index:#}\n").as_bytes()).map(|()| path)
}

/// Removes an earlier model's weights, which a loader would mix with the next ones or prefer.
pub(super) fn remove_weights(folder: &Path) -> Result<()> {
    let is_shard = |name: &str| {
        let numbers = name.strip_prefix("model-");
        let numbers =
            numbers.and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
        numbers
            .is_some_and(|(index, count)| [index, count].iter().all(|n| n.parse::<u32>().is_ok()))
    };
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name == WEIGHTS || name == INDEX || is_shard(&name) {
            fs::remove_file(entry.path()).map_err(Error::writing(&entry.path()))?;
        }
    }
    Ok(())
}
