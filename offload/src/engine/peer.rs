//! Reads the weights of another rank on this machine, straight from its memory and its swap file.
//!
//! Both are nameless files, opened through `/proc`, so nothing outlives the ranks however they
//! end. A reader waits on the owner's board for the update that it needs. Callers keep an owner
//! from writing under a reader: a rank goes idle before the collective that begins a step.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::board::Board;
use super::weights::{HostWeights, Run};
use crate::base::{Arena, Counters, Error, Result};
use crate::plan::{DiskPage, Plan};
use crate::store::disk::SwapFile;
use crate::store::{Listing, Origins};

const FIRST_POLL: Duration = Duration::from_micros(50);
const LONGEST_POLL: Duration = Duration::from_millis(2);

/// All that a peer needs to find an engine's weights.
#[derive(Deserialize, Serialize)]
struct Invitation {
    pid: u32,
    board: PathBuf,
    arena: PathBuf,
    /// Where each resident page starts in the arena.
    resident_pages: Vec<usize>,
    disk: Option<DiskInvitation>,
    runs: Vec<Vec<Run>>,
}

#[derive(Deserialize, Serialize)]
struct DiskInvitation {
    /// Each with its folder, which errors name.
    files: Vec<(PathBuf, String)>,
    checksums: PathBuf,
    pages: Vec<DiskPage>,
    origins: Listing,
}

/// What the other ranks on this machine pass to [`Peer::open`].
pub(super) fn invitation(
    plan: &Plan,
    weights: &HostWeights,
    origins: Option<&Origins>,
    board: &Board,
) -> Result<String> {
    let (store, pid) = (weights.store(), std::process::id());
    let path = |file: Option<&File>| {
        let file = file.ok_or_else(|| Error::Invalid("this engine has no peers".to_owned()))?;
        Ok::<_, Error>(PathBuf::from(format!(
            "/proc/{pid}/fd/{}",
            file.as_raw_fd()
        )))
    };
    let disk = store.pager.as_ref().map(|pager| {
        let files = (pager.files.iter()).map(|swap| {
            Ok((
                path(swap.file.as_deref())?,
                swap.folder.display().to_string(),
            ))
        });
        Ok::<_, Error>(DiskInvitation {
            files: files.collect::<Result<_>>()?,
            checksums: path(pager.checksums.0.file())?,
            pages: pager.pages.clone(),
            origins: origins.map(Origins::listing).cloned().unwrap_or_default(),
        })
    });
    let layout = &plan.weights;
    let invitation = Invitation {
        pid,
        board: path(board.arena().file())?,
        arena: path(store.arena().file())?,
        resident_pages: layout.extents[..layout.resident_pages]
            .iter()
            .map(|page| page.start)
            .collect(),
        disk: disk.transpose()?,
        runs: (0..plan.parameters.len())
            .map(|p| weights.runs_of(p))
            .collect::<Result<_>>()?,
    };
    serde_json::to_string(&invitation).map_err(|cause| Error::Internal(cause.to_string()))
}

pub(super) struct Peer {
    rank: usize,
    timeout: Duration,
    invitation: Invitation,
    board: Board,
    arena: Arena,
    disk: Option<(Vec<SwapFile>, Counters, Origins)>,
    idle_buffers: Mutex<Vec<Arena>>,
}

impl Peer {
    /// A read fails if the rank dies, or takes longer than `timeout` over an update.
    pub fn open(rank: usize, invitation: &str, timeout: Duration) -> Result<Self> {
        Self::map(rank, invitation, timeout).map_err(|cause| {
            Error::Rank(format!(
                "cannot open the weights of rank {rank} on this machine: {cause}"
            ))
        })
    }

    fn map(rank: usize, text: &str, timeout: Duration) -> io::Result<Self> {
        let invitation: Invitation = serde_json::from_str(text)?;
        let map = |path| Arena::view(&File::options().read(true).write(true).open(path)?);
        let disk = invitation.disk.as_ref().map(|disk| {
            let files = disk.files.iter().map(|(file, folder)| {
                SwapFile::view(File::open(file)?, folder.into()).map_err(io::Error::other)
            });
            io::Result::Ok((
                files.collect::<io::Result<_>>()?,
                Counters(map(&disk.checksums)?),
                Origins::open(disk.origins.clone()).map_err(io::Error::other)?,
            ))
        });
        Ok(Self {
            rank,
            timeout,
            board: Board::view(map(&invitation.board)?),
            arena: map(&invitation.arena)?,
            disk: disk.transpose()?,
            idle_buffers: Mutex::default(),
            invitation,
        })
    }

    pub fn runs_of(&self, parameter: usize) -> Result<Vec<Run>> {
        let runs = self.invitation.runs.get(parameter).cloned();
        runs.ok_or_else(|| {
            Error::Invalid(format!("rank {} has no parameter {parameter}", self.rank))
        })
    }

    /// Hands `visit` one run of a parameter, once it has had update number `pass`.
    pub fn read(
        &self,
        parameter: usize,
        run: &Run,
        pass: u64,
        visit: impl FnOnce(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.wait(parameter, pass)?;
        let resident = &self.invitation.resident_pages;
        if let Some(start) = resident.get(run.page) {
            assert!(start + run.bytes.end <= self.arena.len_bytes());
            // SAFETY: the run lies within the mapping, and its owner has finished writing it and
            // does not write it again before this rank is idle.
            return visit(unsafe {
                std::slice::from_raw_parts(
                    self.arena.as_ptr().add(start + run.bytes.start),
                    run.bytes.len(),
                )
            });
        }
        let ((files, checksums, origins), disk) = self
            .disk
            .as_ref()
            .zip(self.invitation.disk.as_ref())
            .expect("the page is on disk");
        let DiskPage {
            drive,
            offset_bytes,
            len_bytes,
            ..
        } = disk.pages[run.page];
        let idle = self
            .idle_buffers
            .lock()
            .pop()
            .filter(|buffer| buffer.len_bytes() >= len_bytes);
        let mut buffer = idle.map_or_else(|| Arena::new(len_bytes), Ok)?;
        let page = &mut buffer.bytes_mut()[..len_bytes];
        match checksums.at(run.page).load(Acquire) {
            0 if origins.of(parameter).is_some() => {
                origins.read(parameter, run.start, &mut page[run.bytes.clone()])?;
            }
            checksum => files[drive].read(page, offset_bytes, checksum)?,
        }
        visit(&page[run.bytes.clone()])?;
        self.idle_buffers.lock().push(buffer);
        Ok(())
    }

    fn wait(&self, parameter: usize, pass: u64) -> Result<()> {
        let (start, mut pause) = (Instant::now(), FIRST_POLL);
        let mut trouble = None;
        // Checked again after trouble is seen: a rank may finish its update and then exit.
        while !self.board.has_finished(parameter, pass) {
            if let Some(trouble) = trouble {
                return Err(Error::Rank(format!(
                    "rank {} {trouble} before it finished its update",
                    self.rank
                )));
            }
            std::thread::sleep(pause);
            pause = LONGEST_POLL.min(pause * 2);
            if self.board.has_failed() {
                trouble = Some("failed");
            } else if pause == LONGEST_POLL && !self.is_alive() {
                trouble = Some("died");
            } else if start.elapsed() > self.timeout {
                trouble = Some("timed out");
            }
        }
        Ok(())
    }

    fn is_alive(&self) -> bool {
        // Unlike a signal, this tells a process that has exited but is not yet reaped.
        std::fs::read_link(format!("/proc/{}/exe", self.invitation.pid)).is_ok()
    }
}
