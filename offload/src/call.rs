//! The engine's methods as values, so that one piece of code serves this process and the service.

use std::path::PathBuf;
use std::time::Duration;

use offramp_gpu::{Device, DeviceBuffer, Event, Host};
use offramp_simd::Dtype;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, Progress, Restore, Shard, write_shards};
use crate::engine::{Engine, Field, Milestone, Norm, Outcome, Part};
use crate::error::{Error, Result};
use crate::group::Group;

const CHUNK_ELEMENTS: usize = 256 << 10;

/// Each is the method of [`Engine`] with the same name. A bare number is a parameter's index.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the engine's methods have them")]
pub enum Call {
    Wait {
        milestone: Milestone,
        timeout_ms: u16,
    },
    PushGradient {
        parameter: usize,
        dtype: Dtype,
        scale: f32,
    },
    FetchGradient(usize),
    ClearGradient(usize),
    Norm,
    Step(Step),
    LossScale,
    Fetch {
        parameter: usize,
        parts: Vec<Part>,
    },
    AttachMirror(usize),
    PullWeights(usize),
    WriteWeights(usize),
    /// Where the weights start, from [`Transport::weights_base`]; None if any are on disk.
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
    Invitation,
    Join {
        invitations: Vec<(usize, String)>,
        timeout_seconds: u64,
    },
    Fail(String),
    Stats,
    TakeSpans,
    WriteShards {
        shards: Vec<Shard>,
        folder: PathBuf,
        token: String,
        rank: usize,
    },
    /// Opens the checkpoint in `folder`, which must still be the one with this `identity`.
    Verify {
        shards: Vec<Shard>,
        restore: Restore,
        folder: PathBuf,
        identity: String,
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
    /// The distinct groups.
    pub groups: Vec<Group>,
    /// Each parameter's index in `groups`. Frozen ones have none, and at the end need no entry.
    pub group_of: Vec<Option<usize>>,
}

/// What a call needs that cannot be serialized.
pub enum Operand {
    /// Nothing.
    None,
    /// A tensor on the engine's device.
    Device(DeviceBuffer),
    /// A tensor in RAM.
    Host(DeviceBuffer),
    /// For a step: completes when the device has stopped reading the old weights.
    WeightsFree(Event),
}

/// The way to an engine.
pub trait Transport: Send + Sync {
    /// Returns what the method returns, as JSON.
    fn call(&self, call: Call, operand: Operand, progress: Progress<'_>) -> Result<Value>;

    /// Where this process sees the weights that are in RAM.
    fn weights_base(&self) -> *mut u8;

    /// Says whether children forked from now on see them too.
    fn set_weights_inherited(&self, inherited: bool);
}

/// An engine that takes calls.
pub struct Session {
    pub(crate) engine: Engine,
    verified: Mutex<Option<Checkpoint>>,
}

impl From<Engine> for Session {
    fn from(engine: Engine) -> Self {
        Self {
            engine,
            verified: Mutex::default(),
        }
    }
}

impl Transport for Session {
    fn call(&self, call: Call, operand: Operand, progress: Progress<'_>) -> Result<Value> {
        self.execute(call, operand, &Host, progress)
    }

    fn weights_base(&self) -> *mut u8 {
        self.engine.weights_arena().as_ptr()
    }

    fn set_weights_inherited(&self, inherited: bool) {
        self.engine.weights_arena().set_inherited(inherited);
    }
}

impl Session {
    /// `host` reaches the caller's RAM.
    pub(crate) fn execute(
        &self,
        call: Call,
        operand: Operand,
        host: &dyn Device,
        progress: Progress<'_>,
    ) -> Result<Value> {
        use Operand::{Device as OnDevice, Host as InRam};
        let engine = &self.engine;
        match (call, operand) {
            (
                Call::Wait {
                    milestone,
                    timeout_ms,
                },
                _,
            ) => reply(engine.wait_for(milestone, Duration::from_millis(timeout_ms.into()))),
            (
                Call::PushGradient {
                    parameter,
                    dtype,
                    scale,
                },
                OnDevice(gradient),
            ) => reply(engine.push_gradient(parameter, gradient, dtype, scale)),
            (Call::FetchGradient(p), OnDevice(target)) => reply(engine.fetch_gradient(p, &target)),
            (Call::ClearGradient(p), _) => reply(engine.clear_gradient(p)),
            (Call::Norm, _) => reply(engine.norm()),
            (Call::Step(step), Operand::WeightsFree(event)) => {
                reply(self.step(step.norm, &step.groups_for(engine)?, event))
            }
            (Call::LossScale, _) => reply(Ok(engine.loss_scale())),
            (Call::Fetch { parameter, parts }, OnDevice(target)) => {
                reply(engine.fetch_parts(parameter, &parts, &target))
            }
            (Call::AttachMirror(p), OnDevice(mirror)) => reply(engine.attach_mirror(p, mirror)),
            (Call::PullWeights(p), OnDevice(source)) => reply(engine.pull_weights(p, source)),
            (Call::WriteWeights(p), InRam(source)) => {
                reply(engine.pull_weights_from(host, p, source))
            }
            (Call::WeightsOffset(p), _) => {
                let address = engine.weights_address(p)?;
                reply(Ok(
                    address.map(|address| address.addr() - self.weights_base().addr())
                ))
            }
            (Call::NoteOverwrite(p), Operand::None) => reply(engine.note_overwrite(p, None)),
            (Call::NoteOverwrite(p), InRam(before)) => {
                engine.check_whole(p, before.len_bytes(), engine.parameter(p)?.dtype)?;
                reply(engine.note_overwrite(p, Some(&download_whole(host, before)?)))
            }
            (Call::Read { parameter, field }, InRam(out)) => {
                reply(self.read(parameter, field, &out, host))
            }
            (Call::Write { parameter, field }, InRam(values)) => {
                reply(self.write(parameter, field, values, host))
            }
            (Call::StepCount(p), _) => reply(engine.step_count(p)),
            (Call::SetStepCount { parameter, count }, _) => {
                reply(engine.set_step_count(parameter, count))
            }
            (Call::Invitation, _) => reply(engine.invitation()),
            (
                Call::Join {
                    invitations,
                    timeout_seconds,
                },
                _,
            ) => reply(engine.join(&invitations, Duration::from_secs(timeout_seconds))),
            (Call::Fail(message), _) => reply(engine.fail(message)),
            (Call::Stats, _) => Ok(self.stats()),
            (Call::TakeSpans, _) => reply(Ok(engine.meters().take_spans())),
            (
                Call::WriteShards {
                    shards,
                    folder,
                    token,
                    rank,
                },
                _,
            ) => reply(write_shards(
                engine,
                &shards,
                (&folder, &token, rank),
                progress,
            )),
            (
                Call::Verify {
                    shards,
                    restore,
                    folder,
                    identity,
                },
                _,
            ) => {
                let mut checkpoint = Checkpoint::reopen(&folder, &identity)?;
                checkpoint.verify(engine, &shards, restore, progress)?;
                *self.verified.lock() = Some(checkpoint);
                Ok(Value::Null)
            }
            (Call::Restore { shards, restore }, _) => {
                let checkpoint = self.verified.lock().take();
                let mut checkpoint = checkpoint
                    .ok_or_else(|| Error::Invalid("no checkpoint was verified".to_owned()))?;
                reply(checkpoint.restore(engine, &shards, restore, progress))
            }
            _ => Err(Error::Invalid(
                "the call came with the wrong tensor".to_owned(),
            )),
        }
    }

    /// Returns the unscaled norm, or None if nothing was updated.
    pub(crate) fn step(
        &self,
        norm: Norm,
        groups: &[Group],
        weights_free: Event,
    ) -> Result<Option<f64>> {
        Ok(
            match self.engine.step_with_norm(norm, groups, weights_free)? {
                Outcome::Applied { norm } => Some(norm),
                Outcome::Skipped { .. } | Outcome::NoGradients => None,
            },
        )
    }

    fn read(
        &self,
        parameter: usize,
        field: Field,
        out: &DeviceBuffer,
        host: &dyn Device,
    ) -> Result<()> {
        self.engine
            .check_whole(parameter, out.len_bytes(), Dtype::F32)?;
        let elements = out.len_bytes() / size_of::<f32>();
        let mut values = vec![0.0; elements.min(CHUNK_ELEMENTS)];
        for start in (0..elements).step_by(CHUNK_ELEMENTS) {
            let values = &mut values[..CHUNK_ELEMENTS.min(elements - start)];
            self.engine.read(parameter, field, start, values)?;
            let first_byte = start * size_of::<f32>();
            let target = out.slice(first_byte..first_byte + size_of_val(values));
            host.upload(&[(target, bytemuck::cast_slice(values))])?;
        }
        Ok(())
    }

    fn write(
        &self,
        parameter: usize,
        field: Field,
        values: DeviceBuffer,
        host: &dyn Device,
    ) -> Result<()> {
        self.engine
            .check_whole(parameter, values.len_bytes(), Dtype::F32)?;
        let mut written = Ok(());
        host.download(vec![values], &mut |chunk| {
            let (start, values) = (
                chunk.offset_bytes / size_of::<f32>(),
                bytemuck::cast_slice(chunk.bytes),
            );
            written = written
                .clone()
                .and_then(|()| self.engine.write(parameter, field, start, values));
        })?;
        written
    }

    fn stats(&self) -> Value {
        let (engine, traffic) = (&self.engine, self.engine.traffic());
        json!({
            "instruction_set": engine.instruction_set(),
            "threads": engine.threads(),
            "host_bytes": engine.plan().host_bytes(),
            "disk_bytes": engine.plan().disk_bytes(),
            "disk_read_bytes": traffic.read_bytes,
            "disk_written_bytes": traffic.written_bytes,
            "keeps_weights_resident": engine.plan().keeps_weights_resident(),
            "usage": engine.meters().usage(),
        })
    }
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
        engine.check_groups(&groups).map(|()| groups)
    }
}

pub(crate) fn reply(result: Result<impl Serialize>) -> Result<Value> {
    serde_json::to_value(result?).map_err(|cause| Error::Invalid(cause.to_string()))
}

pub(crate) fn download_whole(device: &dyn Device, buffer: DeviceBuffer) -> Result<Vec<u8>> {
    let (mut bytes, len_bytes) = (Vec::new(), buffer.len_bytes());
    device.download(vec![buffer], &mut |chunk| {
        bytes.extend_from_slice(chunk.bytes)
    })?;
    match bytes.len() == len_bytes {
        true => Ok(bytes),
        false => Err(Error::Invalid("the client left during a copy".to_owned())),
    }
}
