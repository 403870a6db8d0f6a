//! One job: its ranks' engines, who holds each, and the commit that keeps them at one step.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::handover::{Description, Memo};
use super::registry::Reservation;
use crate::base::{Error, OnProgress, Result};
use crate::checkpoint::{Role, Save, write_shards};
use crate::session::Session;

pub(super) struct Job {
    pub name: String,
    pub outline: Vec<String>,
    pub state: Mutex<State>,
    pub changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub ranks: Vec<Rank>,
    /// Clients that attached since a rank was last lost. Only they can commit a step together.
    pub generation: u64,
    /// No client may attach: the job is being saved.
    pub is_busy: bool,
    /// It has left the registry.
    pub is_dropped: bool,
    proposals: usize,
    commits: u64,
}

#[derive(Default)]
pub(super) struct Rank {
    pub holder: Holder,
    pub engine: Option<Arc<ReservedEngine>>,
    /// None while the engine's state is being set, and so is not that of any step.
    pub memo: Option<Arc<Snapshot>>,
    pub description: Option<Arc<Description>>,
    pub written_since_memo: bool,
}

/// A memo, and the bytes of its tensors.
pub(super) struct Snapshot {
    pub memo: Memo,
    pub tensors: Vec<u8>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Holder {
    #[default]
    Nobody,
    Client,
    /// Its client has gone, and its last update may still be running.
    Leaving,
}

pub(super) struct ReservedEngine {
    pub session: Session,
    pub _reservation: Reservation,
}

/// A line of `offramp serve list`.
#[derive(Default, Serialize)]
pub(super) struct Summary {
    pub job: String,
    pub step: Option<u64>,
    /// None if the job is only on disk, from where it goes on with any number.
    pub ranks: Option<usize>,
    pub attached: bool,
    pub host_bytes: u64,
    pub disk_bytes: u64,
}

impl State {
    pub fn is_committed(&self) -> bool {
        self.ranks
            .iter()
            .all(|rank| rank.memo.is_some() && rank.description.is_some())
    }

    pub fn any_held_by(&self, holder: Holder) -> bool {
        self.ranks.iter().any(|rank| rank.holder == holder)
    }
}

impl Job {
    pub fn new(name: String, outline: Vec<String>, ranks: usize) -> Self {
        let state = State {
            ranks: (0..ranks).map(|_| Rank::default()).collect(),
            ..State::default()
        };
        Self {
            name,
            outline,
            state: Mutex::new(state),
            changed: Condvar::new(),
        }
    }

    /// Returns once every rank has asked for the step, from when on all must take it. Fails if one
    /// is lost first, and then none takes it.
    pub fn commit_step(&self, generation: u64) -> Result<()> {
        let mut state = self.state.lock();
        let commit = state.commits + 1;
        if state.generation == generation {
            state.proposals += 1;
            if state.proposals == state.ranks.len() {
                (state.proposals, state.commits) = (0, commit);
                self.changed.notify_all();
            }
        }
        // No later generation can commit meanwhile, since this rank is not free to attach to.
        self.changed.wait_while(&mut state, |s| {
            s.commits < commit && s.generation == generation
        });
        match state.commits >= commit {
            true => Ok(()),
            false => Err(Error::Rank(format!(
                "job '{}' lost another rank, so this step is not taken",
                self.name
            ))),
        }
    }

    /// Hears that the client of `rank` has gone.
    pub fn lose(&self, rank: usize, generation: u64) {
        let mut state = self.state.lock();
        state.ranks[rank].holder = Holder::Leaving;
        if state.generation == generation {
            (state.generation, state.proposals) = (generation + 1, 0);
        }
        self.changed.notify_all();
    }

    pub fn summary(&self) -> Summary {
        let state = self.state.lock();
        let engines = || {
            state
                .ranks
                .iter()
                .filter_map(|rank| Some(rank.engine.as_ref()?.session.engine()))
        };
        Summary {
            job: self.name.clone(),
            step: (state.ranks[0].memo.as_ref()).map(|snapshot| snapshot.memo.step),
            ranks: Some(state.ranks.len()),
            attached: state.any_held_by(Holder::Client),
            host_bytes: engines().map(|engine| engine.plan().host_bytes()).sum(),
            disk_bytes: engines().map(|engine| engine.plan().disk_bytes()).sum(),
        }
    }

    /// Writes what `save_checkpoint` would, and returns its folder. `begin` gets the step. The job
    /// must be busy.
    pub fn save(
        &self,
        begin: impl FnOnce(u64) -> Result<Save>,
        progress: OnProgress<'_>,
    ) -> Result<PathBuf> {
        let parts = |rank: &Rank| {
            Some((
                rank.engine.clone()?,
                rank.memo.clone()?,
                rank.description.clone()?,
            ))
        };
        let ranks: Option<Vec<_>> = self.state.lock().ranks.iter().map(parts).collect();
        let ranks =
            ranks.ok_or_else(|| Error::Invalid(format!("job '{}' has no state yet", self.name)))?;
        let (_, first, first_description) = &ranks[0];
        let is_written = (self.state.lock().ranks.iter()).any(|rank| rank.written_since_memo);
        let save = begin(first.memo.step)?;
        let (folder, mut shares) = (save.folder(), Vec::new());
        for (rank, (engine, snapshot, description)) in ranks.iter().enumerate() {
            let Snapshot { memo, tensors } = &**snapshot;
            let place = save.place(rank);
            let mut share = write_shards(
                &engine.session.engine(),
                &description.shards,
                &place,
                progress,
            )?;
            let mut local = place.create(Role::Local, memo.tensors.clone())?;
            local.append(tensors)?;
            share.files.insert(Role::Local, local.finish()?);
            share.state = state_to_save(memo, is_written)
                .map_err(|cause| Error::Invalid(cause.to_string()))?;
            shares.push(share);
        }
        let mut model = first_description.model.clone();
        model.tensors.extend_from_slice(&first.memo.buffers);
        save.commit(model, shares).map(|()| folder)
    }
}

/// Writes after the last step must be known to whoever goes on from the save.
fn state_to_save(memo: &Memo, is_written: bool) -> serde_json::Result<Box<RawValue>> {
    let mut state: BTreeMap<String, &RawValue> = serde_json::from_str(&memo.state)?;
    if is_written {
        state.insert("written_since".to_owned(), RawValue::TRUE);
    }
    to_raw_value(&state)
}
