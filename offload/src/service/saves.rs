//! Where the service saves its jobs when it stops: a folder that the user named, or its own.
//!
//! The user's folder is never cleared. The service's own holds just the jobs that have not been
//! dropped, each as it last was, so that nothing else is ever resumed from it.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use twox_hash::XxHash3_64;

use super::note;
use crate::base::{Error, Result};
use crate::checkpoint::{Checkpoint, LATEST, Save};
use crate::config::check_job_name;

/// Each save in the service's own folder replaces the last.
const OWN_TAG: &str = "stopped";

/// A folder with a checkpoint folder for each job.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Saves {
    /// Its absolute path.
    pub folder: PathBuf,
    /// Whether the service chose it.
    pub is_default: bool,
}

impl Saves {
    /// The `named` folder, or else one that no service on another socket or machine has.
    pub(super) fn choose(named: Option<PathBuf>, socket: &Path) -> Result<Self> {
        let is_default = named.is_none();
        let folder = match named {
            Some(folder) => std::path::absolute(&folder).map_err(Error::writing(&folder))?,
            None => state_home()?.join("offramp").join(name_of_service(socket)?),
        };
        Ok(Self { folder, is_default })
    }

    /// Makes sure of the folder now, and not when it is all that stands between the jobs and their
    /// loss. No other service can have a default one while the result lives.
    pub(super) fn claim(&self) -> Result<File> {
        let claim = || {
            if self.folder.to_str().is_none() {
                return Err(io::Error::other(
                    "clients cannot be told a name that is not UTF-8",
                ));
            }
            let mode = if self.is_default { 0o700 } else { 0o777 };
            (DirBuilder::new().recursive(true).mode(mode)).create(&self.folder)?;
            tempfile::tempfile_in(&self.folder)?;
            let held = File::open(&self.folder)?;
            match self.is_default.then(|| held.try_lock()) {
                Some(Err(TryLockError::WouldBlock)) => {
                    Err(io::Error::other("another service saves there"))
                }
                _ => Ok(held),
            }
        };
        claim().map_err(|cause| {
            Error::ServiceStorage(format!(
                "cannot save jobs in {}: {cause}. Choose another folder with --checkpoint-dir",
                self.folder.display()
            ))
        })
    }

    /// Begins the save from which `job`, now at `step`, will go on.
    pub(super) fn begin(&self, job: &str, step: u64) -> Result<Save> {
        match self.is_default {
            true => Save::begin(&self.folder.join(job), OWN_TAG, true),
            false => begin_beside_later_work(&self.folder.join(job), job, step),
        }
    }

    /// The jobs in the service's own folder, in order.
    pub(super) fn kept(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let mut jobs: Vec<_> = names.filter(|job| self.keeps(job)).collect();
        jobs.sort();
        jobs
    }

    pub(super) fn keeps(&self, job: &str) -> bool {
        self.is_default
            && check_job_name(job).is_ok()
            && self.folder.join(job).join(LATEST).exists()
    }

    pub(super) fn step_of(&self, job: &str) -> Option<u64> {
        latest_step(&self.folder.join(job))
    }

    /// Deletes what the service's own folder has of `job`, and nothing that anyone else put there.
    pub(super) fn discard(&self, job: &str) -> Result<()> {
        if !self.keeps(job) {
            return Ok(());
        }
        let root = self.folder.join(job);
        fs::remove_file(root.join(LATEST))
            .and_then(|()| File::open(&root)?.sync_all())
            .map_err(Error::writing(&root))?;
        // It can no longer be resumed, so only room is at stake.
        let _ = fs::remove_dir_all(root.join(OWN_TAG)).and_then(|()| fs::remove_dir(&root));
        Ok(())
    }
}

/// Any later work that `root` holds stays the latest, and keeps all its tags.
pub(super) fn begin_beside_later_work(root: &Path, job: &str, step: u64) -> Result<Save> {
    let tag = format!("global_step{step}");
    let Some(later) = latest_step(root).filter(|&saved| saved > step) else {
        return Save::begin(root, &tag, true);
    };
    note(format_args!(
        "job '{job}' is at step {step}, and {} holds step {later}, which stays the latest",
        root.display()
    ));
    let mut tags = std::iter::once(tag.clone()).chain((2..).map(|n| format!("{tag}-{n}")));
    let free = tags.find(|tag| !root.join(tag).exists());
    Save::begin(root, &free.unwrap_or(tag), false)
}

/// None if there is no checkpoint that can be read.
fn latest_step(root: &Path) -> Option<u64> {
    let latest = Checkpoint::open(root, None, 0, 1).ok()??;
    let state: Value = serde_json::from_str(latest.state()).ok()?;
    // The package stores a dict as its pairs.
    let counters = state["counters"]["dict"].as_array()?;
    let steps = counters.iter().find(|pair| pair[0] == "global_steps")?;
    steps[1].as_u64()
}

fn state_home() -> Result<PathBuf> {
    let given = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let usual = std::env::home_dir().map(|home| home.join(".local/state"));
    let mut homes = given.into_iter().chain(usual);
    homes.find(|home| home.is_absolute()).ok_or_else(|| {
        Error::Invalid("there is no home folder to save jobs in; give --checkpoint-dir".to_owned())
    })
}

/// It holds the machine's name, since several may share a home folder.
fn name_of_service(socket: &Path) -> Result<String> {
    let socket = socket.canonicalize().map_err(Error::reading(socket))?;
    let machine = rustix::system::uname();
    let machine = OsStr::from_bytes(machine.nodename().to_bytes()).to_string_lossy();
    let hash = XxHash3_64::oneshot(socket.as_os_str().as_bytes());
    Ok(format!("{}-{hash:016x}", machine.replace('/', "-")))
}
