//! The engine's methods as values, and the way that they take to an engine.

use std::path::PathBuf;
use std::sync::Arc;

use offramp_gpu::{DeviceBuffer, Event};
use offramp_simd::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::{Arena, Error, OnProgress, Result};
use crate::checkpoint::{Place, Restore, Shard};
use crate::engine::{Engine, Milestone, Norm, Placed, Terms, as_bits};
use crate::optim::{Field, Group};
use crate::plan::{Demand, Window};

/// Each is the method of [`Engine`] with the same name. A bare number is a parameter's index.
///
/// The Python package spells the rare ones in JSON.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the engine's methods have them")]
pub enum Call {
    Wait {
        milestone: Milestone,
        timeout_ms: u16,
    },
    PushGradients {
        parameters: Vec<usize>,
        dtype: Dtype,
        scale: f32,
    },
    FetchGradient(usize),
    ClearGradient(usize),
    Norm,
    /// As bits, since JSON has no infinity.
    Squares,
    LossScale,
    Fetch {
        parameter: usize,
        tensors: Vec<Placed>,
    },
    AttachMirror(usize),
    DetachMirrors,
    PullWeights(usize),
    WriteWeights(usize),
    /// Where the weights start, in [`Transport::weights`]; None if any are on disk.
    WeightsOffset(usize),
    NoteOverwrite(usize),
    Read {
        parameter: usize,
        field: Field,
    },
    Write {
        parameter: usize,
        field: Field,
    },
    StepCount(usize),
    SetStepCount {
        parameter: usize,
        count: u64,
    },
    LoadOrigins,
    Invitation,
    Join {
        invitations: Vec<(usize, String)>,
        timeout_seconds: u64,
    },
    Fail(String),
    ActivationRoom(Demand),
    NextRound {
        window: Window,
        demand: Demand,
    },
    MustReplan(Demand),
    StepWrites {
        passes: u32,
    },
    /// Gives None if nothing had to move.
    Replan(Demand),
    Stats,
    TakeSpans,
    WriteShards {
        shards: Vec<Shard>,
        place: Place,
    },
    /// Opens the checkpoint in `folder`, which must still be the one with this `identity`.
    Verify {
        shards: Vec<Shard>,
        restore: Restore,
        folder: PathBuf,
        identity: String,
    },
    /// The same for DeepSpeed's files, with the `description` that opens them.
    VerifyForeign {
        shards: Vec<Shard>,
        restore: Restore,
        folder: PathBuf,
        description: String,
    },
    /// Loads the checkpoint that was verified last.
    Restore {
        shards: Vec<Shard>,
        restore: Restore,
    },
}

/// The arguments of a step.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Step {
    /// Over all ranks.
    pub norm: Norm,
    /// What becomes of the gradients.
    pub terms: Terms,
    /// The distinct groups.
    pub groups: Vec<Group>,
    /// Each parameter's index in `groups`. Frozen ones have none, and at the end need no entry.
    pub group_of: Vec<Option<usize>>,
}

impl Step {
    /// A group for each of the engine's parameters, checked.
    pub(crate) fn groups_for(&self, engine: &Engine) -> Result<Vec<Group>> {
        let parameters = engine.plan().parameters().iter().enumerate();
        let groups = parameters.map(|(index, parameter)| {
            let group = self
                .group_of
                .get(index)
                .and_then(|at| self.groups.get((*at)?));
            match group {
                Some(group) => Ok(*group),
                None if !parameter.trainable => Ok(Group::adamw(0.0)),
                None => Err(Error::Invalid(format!("'{}' has no group", parameter.name))),
            }
        });
        let groups = groups.collect::<Result<Vec<_>>>()?;
        engine.plan().check_groups(&groups).map(|()| groups)
    }
}

/// What a step with gradients did, as a training loop wants to hear it.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct StepReport {
    /// The unscaled norm; after a skip, the sum of squares that was not finite.
    #[serde(with = "as_bits")]
    pub norm: f64,
    /// The parameter whose gradient was not finite, if the step was skipped.
    pub culprit: Option<usize>,
    /// That of the next backward.
    pub loss_scale: f64,
}

/// What a call needs that cannot be serialized.
pub enum Operand {
    /// Nothing.
    None,
    /// A tensor on the engine's device.
    Device(DeviceBuffer),
    /// A tensor in RAM.
    Host(DeviceBuffer),
}

/// The way to an engine.
pub trait Transport: Send + Sync {
    /// Returns what the method returns, as JSON.
    fn call(&self, call: Call, operand: Operand, progress: OnProgress<'_>) -> Result<Value>;

    /// Takes a step. `weights_free` completes when the device has stopped reading the old weights.
    fn take_step(&self, step: Step, weights_free: Event) -> Result<StepReport>;

    /// The weights that are in RAM, as this process sees them.
    fn weights(&self) -> &Arc<Arena>;
}
