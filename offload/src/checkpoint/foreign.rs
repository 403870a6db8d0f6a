//! A checkpoint in DeepSpeed's files. The Python package reads their pickles, and says where in
//! them each tensor's bytes lie. From there on, it is read like one of our own.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::StoredType;
use super::folder::open_regular;
use super::manifest::{Contents, Model, Optimizer, Role, Share, Tensor};
use crate::base::{Error, Result};

#[derive(Deserialize)]
struct Description {
    model: Model,
    optimizer: Optimizer,
    /// Within the checkpoint's folder.
    files: Vec<PathBuf>,
    /// By the tensor's name.
    places: HashMap<String, BTreeMap<Role, Place>>,
}

/// Where a tensor's weights, or one of its moments, are.
#[derive(Deserialize)]
struct Place {
    dtype: StoredType,
    /// Joined, these are its elements in memory order.
    extents: Vec<Extent>,
}

#[derive(Deserialize)]
struct Extent {
    file: usize,
    offset_bytes: u64,
    len_bytes: usize,
}

pub(super) struct Foreign {
    paths: Vec<PathBuf>,
    places: HashMap<String, BTreeMap<Role, Place>>,
    /// Only one, since state on NVMe has a file for each moment of each part of each rank.
    open: Option<(usize, File)>,
    folder: PathBuf,
}

impl Foreign {
    pub fn new(folder: &Path, description: &str) -> Result<(Self, Contents)> {
        let refuse = |cause: String| Error::refusing(folder, cause);
        let described: Description =
            serde_json::from_str(description).map_err(|cause| refuse(cause.to_string()))?;
        let is_inside =
            |file: &PathBuf| file.components().all(|p| matches!(p, Component::Normal(_)));
        if let Some(file) = described.files.iter().find(|file| !is_inside(file)) {
            return Err(refuse(format!(
                "the file {file:?} is outside the checkpoint"
            )));
        }
        let places = described.places.values().flat_map(BTreeMap::values);
        if (places.flat_map(|place| &place.extents)).any(|e| e.file >= described.files.len()) {
            return Err(refuse(
                "a tensor is in a file that is not listed".to_owned(),
            ));
        }
        let share = Share {
            files: BTreeMap::new(),
            state: RawValue::NULL.to_owned(),
            optimizer: Some(described.optimizer),
        };
        let contents = Contents {
            model: described.model,
            ranks: vec![share],
        };
        contents.check().map_err(refuse)?;
        let foreign = Self {
            paths: described
                .files
                .iter()
                .map(|file| folder.join(file))
                .collect(),
            places: described.places,
            open: None,
            folder: folder.to_owned(),
        };
        Ok((foreign, contents))
    }

    /// The type in which it is stored, once its extents are known to hold all of it.
    pub fn stored_as(&self, tensor: &Tensor, role: Role) -> Result<StoredType> {
        let is_whole = |place: &&Place| {
            let mut lengths = place.extents.iter().map(|extent| extent.len_bytes);
            let element_bytes = place.dtype.bitsize() / 8;
            element_bytes > 0
                && lengths.try_fold(0, usize::checked_add)
                    == Some(tensor.elements() * element_bytes)
        };
        let place = self.places.get(&tensor.name).and_then(|all| all.get(&role));
        let place = place.filter(is_whole).ok_or_else(|| {
            let cause = format!("its files do not hold the {role:?} of '{}'", tensor.name);
            Error::refusing(&self.folder, cause)
        })?;
        Ok(place.dtype)
    }

    pub fn read(
        &mut self,
        tensor: &Tensor,
        role: Role,
        mut skip_bytes: usize,
        mut out: &mut [u8],
    ) -> Result<()> {
        self.stored_as(tensor, role)?;
        for extent in &self.places[&tensor.name][&role].extents {
            let len = extent.len_bytes.saturating_sub(skip_bytes).min(out.len());
            let (now, later) = out.split_at_mut(len);
            if len > 0 {
                let path = &self.paths[extent.file];
                let file = match self.open.take() {
                    Some((at, file)) if at == extent.file => file,
                    _ => open_regular(path).map_err(Error::reading(path))?.0,
                };
                let offset_bytes = extent.offset_bytes.saturating_add(skip_bytes as u64);
                (file.read_exact_at(now, offset_bytes)).map_err(Error::reading(path))?;
                self.open = Some((extent.file, file));
            }
            (skip_bytes, out) = (skip_bytes.saturating_sub(extent.len_bytes), later);
        }
        Ok(())
    }
}
