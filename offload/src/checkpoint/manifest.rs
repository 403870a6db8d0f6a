//! What a checkpoint holds, and the checks that its description must pass before it is used.

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path};

use offramp_simd::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use twox_hash::XxHash3_64;

use super::StoredType;
use super::origin::{Merging, Origin};
use super::tensor_file::FileRecord;
use crate::optim::{Field, PolicyState};

const FORMAT: &str = "offramp-checkpoint";
const VERSION: u64 = 2;
/// Far beyond any tensor, and small enough that no size in bytes overflows.
const MAX_ELEMENTS: usize = 1 << 48;

/// The tensors of a model.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Model {
    /// Each once, however many names it has.
    pub tensors: Vec<Tensor>,
    /// Whether frozen parameters were left out.
    pub without_frozen: bool,
    /// A Hugging Face model's `config.json`.
    pub config: Option<serde_json::Map<String, serde_json::Value>>,
    /// A PEFT model's active adapter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<Adapter>,
    /// The files that a Hugging Face model came from, or that an adapter is merged into.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

/// What PEFT needs to load an adapter, beside its weights.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Adapter {
    /// It is a part of its tensors' keys.
    pub name: String,
    /// Its `adapter_config.json`.
    pub config: serde_json::Map<String, serde_json::Value>,
    /// Version 1 and DeepSpeed do not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merging: Option<Merging>,
}

/// A parameter or a buffer.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Tensor {
    /// Its name in the files.
    pub name: String,
    /// Its keys in the model's `state_dict()`: several if it is tied, none if only the optimizer
    /// has it.
    pub keys: Vec<String>,
    /// Where its values are.
    pub kind: Kind,
    /// Its type in the model.
    pub dtype: StoredType,
    /// Its shape in the model.
    pub shape: Vec<usize>,
    /// Its dimensions in memory, outermost first; empty if it is row-major.
    pub order: Vec<usize>,
}

/// How a tensor is stored.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// As fp32 masters and moments, sharded over the ranks.
    Trained,
    /// As weights, sharded over the ranks.
    Frozen,
    /// A parameter that no engine holds: whole, in the first rank's local file.
    Unmanaged,
    /// Whole, in each rank's local file.
    Buffer,
}

/// What one of a rank's files is for.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Shards of masters, and in version 1 of frozen weights too.
    Weights,
    /// Shards of the first moment.
    ExpAvg,
    /// Shards of the second moment.
    ExpAvgSq,
    /// Shards of the gradients of an unfinished accumulation window.
    Gradients,
    /// Whole tensors that no engine holds.
    Local,
    /// Shards of frozen weights.
    Frozen,
    /// Whole frozen weights that no engine holds, and the scales of quantized ones.
    FrozenLocal,
}

/// What one rank saved.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Share {
    /// Its files.
    pub files: BTreeMap<Role, FileRecord>,
    /// The caller's own: groups, scheduler, counters and the like.
    pub state: Box<RawValue>,
    /// The same on every rank, so only the first keeps it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) optimizer: Option<Optimizer>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Optimizer {
    pub name: String,
    pub step_counts: BTreeMap<String, u64>,
    /// The parameters that the gradient files hold.
    pub gradients: Vec<String>,
    pub policy: PolicyState,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Contents {
    pub model: Model,
    pub ranks: Vec<Share>,
}

/// The part that every version will share.
#[derive(Deserialize)]
struct Label {
    format: String,
    version: u64,
}

#[derive(Deserialize, Serialize)]
struct Envelope<'a> {
    format: &'a str,
    version: u64,
    checksum: String,
    #[serde(borrow)]
    contents: &'a RawValue,
}

impl Contents {
    pub fn to_text(&self) -> serde_json::Result<String> {
        let contents = serde_json::value::to_raw_value(self)?;
        serde_json::to_string_pretty(&Envelope {
            format: FORMAT,
            version: VERSION,
            checksum: checksum_of(contents.get().as_bytes()),
            contents: &contents,
        })
    }

    pub fn from_text(text: &[u8]) -> Result<Self, String> {
        let damaged = |cause: serde_json::Error| format!("it is truncated or damaged: {cause}");
        let Label { format, version } = serde_json::from_slice(text).map_err(damaged)?;
        if format != FORMAT || version == 0 {
            return Err("it is damaged, or not Offramp's".to_owned());
        }
        if version > VERSION {
            return Err(format!(
                "its format is version {version}, which is newer than the version {VERSION} that \
                 this Offramp reads. Upgrade Offramp"
            ));
        }
        let envelope: Envelope<'_> = serde_json::from_slice(text).map_err(damaged)?;
        if envelope.checksum != checksum_of(envelope.contents.get().as_bytes()) {
            return Err("it is damaged: checksum mismatch".to_owned());
        }
        let contents: Self = serde_json::from_str(envelope.contents.get()).map_err(damaged)?;
        contents.check().map(|()| contents)
    }

    /// A checksum shows that nothing was damaged, not that a sound program wrote it.
    pub fn check(&self) -> Result<(), String> {
        if self.ranks.first().is_none_or(|r| r.optimizer.is_none()) {
            return Err("it lists no optimizer".to_owned());
        }
        self.optimizer().policy.check()?;
        if self.optimizer().step_counts.values().any(|&n| n >> 62 > 0) {
            return Err("a step count is out of range".to_owned());
        }
        for FileRecord { name, .. } in self.files() {
            let mut parts = Path::new(name).components();
            if !matches!(
                (parts.next(), parts.next()),
                (Some(Component::Normal(_)), None)
            ) {
                return Err(format!("the file {name:?} is outside the checkpoint"));
            }
        }
        let (mut names, mut keys) = (HashSet::new(), HashSet::new());
        for tensor in &self.model.tensors {
            tensor.check()?;
            if !names.insert(&tensor.name) || !tensor.keys.iter().all(|key| keys.insert(key)) {
                return Err(format!("'{}' is listed twice", tensor.name));
            }
        }
        Ok(())
    }

    pub fn optimizer(&self) -> &Optimizer {
        self.ranks[0].optimizer.as_ref().expect("checked")
    }

    pub fn files(&self) -> impl Iterator<Item = &FileRecord> {
        self.ranks.iter().flat_map(|rank| rank.files.values())
    }
}

impl Tensor {
    pub(super) fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// A copy that costs the same however many names it has.
    pub(super) fn without_keys(&self) -> Self {
        Self {
            name: self.name.clone(),
            keys: Vec::new(),
            shape: self.shape.clone(),
            order: self.order.clone(),
            ..*self
        }
    }

    /// For each dimension, how far apart its elements are in memory.
    pub(super) fn strides(&self) -> Vec<usize> {
        let (mut strides, mut stride) = (vec![0; self.shape.len()], 1);
        for dimension in self.dimensions().into_iter().rev() {
            strides[dimension] = stride;
            stride *= self.shape[dimension];
        }
        strides
    }

    pub(super) fn dimensions(&self) -> Vec<usize> {
        match self.order.is_empty() {
            true => (0..self.shape.len()).collect(),
            false => self.order.clone(),
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let mut lengths = self.shape.iter().map(|&len| len.max(1));
        let bound = lengths.try_fold(1, usize::checked_mul);
        let mut dimensions = self.dimensions();
        dimensions.sort_unstable();
        let is_sharded = matches!(self.kind, Kind::Trained | Kind::Frozen);
        let is_packed = (self.kind, self.dtype) == (Kind::Frozen, StoredType::U8);
        let is_sound = bound.is_some_and(|elements| elements <= MAX_ELEMENTS)
            && dimensions.into_iter().eq(0..self.shape.len())
            && self.dtype.bitsize().is_multiple_of(8)
            && (!is_sharded || is_packed || float_type(self.dtype).is_some());
        match is_sound {
            true => Ok(()),
            false => Err(format!("'{}' has an impossible shape or type", self.name)),
        }
    }
}

impl From<Field> for Role {
    fn from(field: Field) -> Self {
        match field {
            Field::Master => Role::Weights,
            Field::ExpAvg => Role::ExpAvg,
            Field::ExpAvgSq => Role::ExpAvgSq,
        }
    }
}

impl Role {
    /// The file's name, up to the token of its save.
    pub(super) fn start_of_name(self, rank: usize) -> String {
        let role = match self {
            Role::Weights => "weights",
            Role::ExpAvg => "exp_avg",
            Role::ExpAvgSq => "exp_avg_sq",
            Role::Gradients => "gradients",
            Role::Local => "local",
            Role::Frozen => "frozen",
            Role::FrozenLocal => "frozen_local",
        };
        format!("{role}-rank{rank}-")
    }
}

pub(super) fn checksum_of(bytes: &[u8]) -> String {
    format!("{:016x}", XxHash3_64::oneshot(bytes))
}

/// The type as the kernels know it, if they do.
pub(super) fn float_type(stored: StoredType) -> Option<Dtype> {
    [Dtype::F32, Dtype::Bf16, Dtype::F16]
        .into_iter()
        .find(|&dtype| stored_type(dtype) == stored)
}

pub(super) fn stored_type(dtype: Dtype) -> StoredType {
    match dtype {
        Dtype::F32 => StoredType::F32,
        Dtype::Bf16 => StoredType::BF16,
        Dtype::F16 => StoredType::F16,
    }
}
