//! The messages, and their frames: a little-endian `u32` length, then that much JSON.
//!
//! They are the crate's own types, so both ends must be the same build. Only a hello and its
//! refusal are ever read by another.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::handover::{Description, Memo, Opening};
use crate::base::Error;
use crate::session::{Call, Step};

pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("OFFRAMP_SOURCES"));
pub(super) const HOW_TO_UPGRADE: &str =
    "Stop the service, which saves its jobs, and start the new one";
pub(super) const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// From a client. Each gets one [`Response::Done`] or [`Response::Failed`].
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Comes first. The reply says where the service saves its jobs.
    Hello {
        /// The client's, which must be the service's.
        version: Value,
    },
    /// Lists the jobs.
    List,
    /// Saves a detached job, by default under the service's `--checkpoint-dir`.
    Checkpoint {
        /// Its name.
        job: String,
        /// The `save_dir`.
        folder: Option<PathBuf>,
    },
    /// Frees a detached job.
    Drop(String),
    /// Starts or attaches to a rank of a job. The reply is the job's [`Memo`] if it was there
    /// before, and descriptors follow it.
    Open(Box<Opening>),
    /// Calls the engine, with a tensor if the call takes one.
    Call(Call, Option<Loan>),
    /// Takes a step once all ranks have asked for it, and commits the staged memo with it.
    Step(Step),
    /// Hands over a memo and its tensors, for the next step or `Commit` to commit.
    Stage(Memo, Loan),
    /// Commits the staged memo without a step. Until then a job, or a load, dies with its client.
    Commit(Box<Description>),
    /// Gets the tensors of the committed memo.
    Recall(Loan),
    /// Answers [`Response::Progress`]: whether to go on.
    Continue(bool),
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Response {
    /// The result, and the loans that the service has let go of since the last.
    Done(Value, Vec<u64>),
    Failed(Failure, String),
    Progress(u64),
}

/// What kind of exception a failure becomes.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Failure {
    Invalid,
    Storage,
    Other,
}

/// A tensor of the client's, which the service may copy from and to until it lets go of it.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Loan {
    pub(super) id: u64,
    pub(super) len_bytes: usize,
    pub(super) on_device: bool,
}

impl Response {
    pub fn failed(error: &Error) -> Self {
        let failure = match error {
            Error::Invalid(_) | Error::Checkpoint { .. } => Failure::Invalid,
            Error::SwapFolder { .. } | Error::Disk { .. } | Error::File { .. } => Failure::Storage,
            _ => Failure::Other,
        };
        Self::Failed(failure, error.to_string())
    }
}

impl Failure {
    pub fn error(self, message: String) -> Error {
        match self {
            Self::Invalid => Error::Invalid(message),
            Self::Storage => Error::ServiceStorage(message),
            Self::Other => Error::Service(message),
        }
    }
}

pub(super) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; size_of::<u32>()];
    serde_json::to_writer(&mut frame, message)?;
    let len_bytes = checked_length(frame.len() - size_of::<u32>())?;
    frame[..size_of::<u32>()].copy_from_slice(&(len_bytes as u32).to_le_bytes());
    Ok(frame)
}

pub(super) fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(&encode(message)?)
}

pub(super) fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut prefix = [0; size_of::<u32>()];
    from.read_exact(&mut prefix)?;
    let len_bytes = checked_length(u32::from_le_bytes(prefix) as usize)?;
    // A length costs its sender nothing, so memory is only taken as the bytes arrive.
    let mut body = Vec::with_capacity(len_bytes.min(4096));
    if from.take(len_bytes as u64).read_to_end(&mut body)? < len_bytes {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    serde_json::from_slice(&body).map_err(|cause| malformed(cause.to_string()))
}

fn checked_length(len_bytes: usize) -> io::Result<usize> {
    match len_bytes <= MAX_MESSAGE_BYTES {
        true => Ok(len_bytes),
        false => Err(malformed(format!(
            "{len_bytes} bytes are over the limit of {MAX_MESSAGE_BYTES}"
        ))),
    }
}

fn malformed(cause: String) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("malformed message: {cause:.200}"),
    )
}
