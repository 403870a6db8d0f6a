//! What a trainer hands to the service, and gets back when it attaches again.

use serde::{Deserialize, Serialize};

use crate::base::{Error, Result};
use crate::checkpoint::{Model, Outline, Shard, Tensor};
use crate::config::check_job_name;
use crate::plan::{Parameter, Settings};

/// One rank of a job.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Opening {
    /// The job's name.
    pub job: String,
    /// This rank.
    pub rank: usize,
    /// All of them.
    pub ranks: usize,
    /// What must stay the same for a client to attach: a line for each tensor and setting.
    pub outline: Vec<String>,
    /// This rank's shards.
    pub parameters: Vec<Parameter>,
    /// The engine's. On attaching, only the clipping and the loss scale are taken.
    pub settings: Settings,
}

impl Opening {
    pub(super) fn check(&self) -> Result<()> {
        const MAX_RANKS: usize = 1024;
        let name = &self.job;
        check_job_name(name)
            .map_err(|rule| Error::Invalid(format!("{:?} is not {rule}", format!("{name:.80}"))))?;
        if self.rank < self.ranks
            && self.ranks <= MAX_RANKS
            && self.settings.peers == self.ranks - 1
        {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "rank {} of {} cannot be served: all ranks of a job must be on the service's machine",
            self.rank, self.ranks
        )))
    }
}

/// What the trainer keeps outside the engine, as of a step.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Memo {
    /// The steps so far.
    pub step: u64,
    /// As in a checkpoint: JSON of the counters, groups and scheduler.
    pub state: String,
    /// Buffers and the state's tensors, whose bytes lie back to back in a loan.
    pub tensors: Vec<Outline>,
    /// Those of them that are the model's. Training may add some, or change their sizes.
    pub buffers: Vec<Tensor>,
    /// Set by the service: whether the client went on to write weights or state.
    #[serde(default)]
    pub written_since: bool,
}

/// What the service needs to checkpoint a rank by itself, beside its memo.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Description {
    pub(super) model: Model,
    pub(super) shards: Vec<Shard>,
}
