//! The jobs by name, and the memory and threads that they share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rayon::ThreadPool;

use super::handover::Opening;
use super::job::{Holder, Job, ReservedEngine, State};
use super::note;
use super::remote::{RING_BYTES, Remote};
use crate::base::{Bytes, Error, OnProgress, Result};
use crate::checkpoint::Save;
use crate::engine::Engine;
use crate::plan::Plan;
use crate::store::Swap;

/// A killed client is noticed well within this, so one that is still there after it is alive.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Registry {
    /// Locked before any job's state.
    jobs: Mutex<BTreeMap<String, Arc<Job>>>,
    budget_bytes: u64,
    reserved_bytes: Arc<AtomicU64>,
    pool: Arc<ThreadPool>,
}

/// A part of the budget, which goes back when it is dropped.
pub(super) struct Reservation(Arc<AtomicU64>, u64);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// A client's hold on one rank of a job.
pub(super) struct Seat {
    pub job: Arc<Job>,
    pub rank: usize,
    pub generation: u64,
    pub engine: Arc<ReservedEngine>,
}

impl Registry {
    pub fn new(budget_bytes: u64, pool: ThreadPool) -> Self {
        Self {
            jobs: Mutex::default(),
            budget_bytes,
            reserved_bytes: Arc::default(),
            pool: Arc::new(pool),
        }
    }

    pub fn jobs(&self) -> Vec<Arc<Job>> {
        self.jobs.lock().values().cloned().collect()
    }

    /// The seat must be given back through [`leave`](Self::leave).
    pub fn open(&self, opening: Opening) -> Result<Seat> {
        opening.check()?;
        let (job, generation, engine) = loop {
            let new = || {
                Arc::new(Job::new(
                    opening.job.clone(),
                    opening.outline.clone(),
                    opening.ranks,
                ))
            };
            let job = self
                .jobs
                .lock()
                .entry(opening.job.clone())
                .or_insert_with(new)
                .clone();
            if let Some((generation, engine)) = claim(&job, &opening)? {
                break (job, generation, engine);
            }
        };
        let rank = opening.rank;
        let engine = match engine {
            Some(engine) => {
                engine.session.engine().adopt_policy(&opening.settings);
                engine
            }
            None => Error::catching(|| self.start_engine(opening)).inspect_err(|_| {
                job.lose(rank, generation);
                self.remove(&job);
            })?,
        };
        job.state.lock().ranks[rank].engine = Some(engine.clone());
        Ok(Seat {
            job,
            rank,
            generation,
            engine,
        })
    }

    /// Finishes what the client committed and drops what it did not. Its link must be closed.
    pub fn leave(&self, seat: Seat) {
        let Seat {
            job,
            rank,
            generation,
            engine,
        } = seat;
        job.lose(rank, generation);
        let finished = engine.session.engine().forget_client();
        let is_committed = job.state.lock().is_committed();
        match finished {
            Ok(()) if is_committed => {
                note(format_args!("job '{}': rank {rank} has detached", job.name))
            }
            Ok(()) => note(format_args!(
                "job '{}' is dropped: its client left while setting its state",
                job.name
            )),
            Err(ref cause) => note(format_args!(
                "job '{}' is dropped, having failed: {cause}",
                job.name
            )),
        }
        if finished.is_err() || !is_committed {
            self.remove(&job);
        }
        drop(engine);
        job.state.lock().ranks[rank].holder = Holder::Nobody;
        job.changed.notify_all();
    }

    pub fn checkpoint(
        &self,
        name: &str,
        begin: impl FnOnce(u64) -> Result<Save>,
        progress: OnProgress<'_>,
    ) -> Result<PathBuf> {
        let job = self.take_detached(name)?;
        let saved = Error::catching(|| job.save(begin, progress));
        job.state.lock().is_busy = false;
        job.changed.notify_all();
        saved
    }

    pub fn drop_job(&self, name: &str) -> Result<()> {
        self.take_detached(name).map(|job| self.remove(&job))
    }

    pub fn has(&self, name: &str) -> bool {
        self.jobs.lock().contains_key(name)
    }

    /// Marks a job that nobody holds as busy.
    fn take_detached(&self, name: &str) -> Result<Arc<Job>> {
        let missing = || Error::Invalid(format!("there is no job '{name:.80}'"));
        let job = self.jobs.lock().get(name).cloned().ok_or_else(missing)?;
        let mut state = job.state.lock();
        wait_until_free(&job, &mut state, |state| state.any_held_by(Holder::Client))?;
        if state.is_dropped {
            return Err(missing());
        }
        state.is_busy = true;
        drop(state);
        Ok(job)
    }

    fn remove(&self, job: &Job) {
        let mut jobs = self.jobs.lock();
        let mut state = job.state.lock();
        if !std::mem::replace(&mut state.is_dropped, true) {
            jobs.remove(&job.name);
        }
        let engines: Vec<_> = state
            .ranks
            .iter_mut()
            .map(|rank| rank.engine.take())
            .collect();
        drop((state, jobs));
        drop(engines); // It takes a while, which must hold up no other job.
        job.changed.notify_all();
    }

    fn start_engine(&self, opening: Opening) -> Result<Arc<ReservedEngine>> {
        let Opening {
            job,
            parameters,
            mut settings,
            ranks,
            ..
        } = opening;
        settings.shares_weights = true;
        let plan = Plan::new(parameters, &settings, 0)?;
        let needed = plan.host_bytes() + RING_BYTES as u64;
        let fits = |used: u64| {
            used.checked_add(needed)
                .filter(|&sum| sum <= self.budget_bytes)
        };
        self.reserved_bytes.fetch_update(Relaxed, Relaxed, fits).map_err(|used| {
            Error::Invalid(format!(
                "job '{job}' needs {}{} of RAM, but the service may use {} and holds {} already. Drop a job, raise \
                 --host-memory, or give this one an NVMe folder and a lower offramp.host_memory",
                Bytes(needed),
                if ranks > 1 { " a rank" } else { "" },
                Bytes(self.budget_bytes),
                Bytes(used),
            ))
        })?;
        let _reservation = Reservation(self.reserved_bytes.clone(), needed);
        let swap = Swap::create(&plan, &settings)?;
        let engine = Engine::in_pool(plan, &settings, Arc::new(Remote), swap, self.pool.clone())?;
        Ok(Arc::new(ReservedEngine {
            session: engine.into(),
            _reservation,
        }))
    }
}

type Claimed = (u64, Option<Arc<ReservedEngine>>);

/// Takes a rank of `job`: its generation, and its engine if it has one. None if the job is gone.
fn claim(job: &Job, opening: &Opening) -> Result<Option<Claimed>> {
    let mut state = job.state.lock();
    let is_taken = |state: &State| {
        state
            .ranks
            .get(opening.rank)
            .is_some_and(|rank| rank.holder == Holder::Client)
    };
    wait_until_free(job, &mut state, is_taken)?;
    if state.is_dropped {
        return Ok(None);
    }
    if let Some(difference) = first_difference(job, state.ranks.len(), opening) {
        let name = &job.name;
        return Err(Error::Invalid(format!(
            "job '{name}' is another model's: {difference}. Choose another name, or drop that job"
        )));
    }
    let generation = state.generation;
    let rank = &mut state.ranks[opening.rank];
    rank.holder = Holder::Client;
    Ok(Some((generation, rank.engine.clone())))
}

/// Waits for saves and departures however long they take, and for a client only briefly.
fn wait_until_free(
    job: &Job,
    state: &mut parking_lot::MutexGuard<'_, State>,
    is_taken: impl Fn(&State) -> bool,
) -> Result<()> {
    let deadline = Instant::now() + GRACE;
    while !state.is_dropped {
        if is_taken(state) {
            if job.changed.wait_until(state, deadline).timed_out() && is_taken(state) {
                return Err(Error::Invalid(format!(
                    "job '{}' has a live client already",
                    job.name
                )));
            }
        } else if state.is_busy || state.any_held_by(Holder::Leaving) {
            job.changed.wait(state);
        } else {
            break;
        }
    }
    Ok(())
}

fn first_difference(job: &Job, ranks: usize, opening: &Opening) -> Option<String> {
    if ranks != opening.ranks {
        return Some(format!("it has {ranks} ranks, not {}", opening.ranks));
    }
    let (old, new) = (&job.outline, &opening.outline);
    let at = (0..old.len().max(new.len())).find(|&at| old.get(at) != new.get(at))?;
    let line = |lines: &[String]| {
        lines
            .get(at)
            .map_or("nothing more", String::as_str)
            .to_owned()
    };
    Some(format!(
        "it has {} where this one has {}",
        line(old),
        line(new)
    ))
}
