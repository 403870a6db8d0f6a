//! Where one rank writes its files of a save, and which earlier files they may share bytes with.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::manifest::Role;
use super::tensor_file::{Outline, TensorWriter};
use crate::base::Result;

/// One rank's part in a [`Save`](super::Save).
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Place {
    /// The folder of the tag.
    pub folder: PathBuf,
    /// What the names of this save's files carry.
    pub token: String,
    /// The rank that writes.
    pub rank: usize,
    /// Folders of checkpoints that may hold the same frozen weights, the likeliest first.
    pub earlier: Vec<PathBuf>,
}

impl Place {
    /// Starts this rank's file for `role`.
    pub fn create(&self, role: Role, tensors: Vec<Outline>) -> Result<TensorWriter> {
        let start = role.start_of_name(self.rank);
        let is_frozen = matches!(role, Role::Frozen | Role::FrozenLocal);
        let folders = self.earlier.iter().filter(|_| is_frozen);
        let earlier = folders
            .flat_map(|folder| fs::read_dir(folder).into_iter().flatten().flatten())
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()))
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(&start))
            .map(|entry| entry.path());
        let path = self
            .folder
            .join(format!("{start}{}.safetensors", self.token));
        TensorWriter::create_or_share(&path, tensors, earlier)
    }
}
