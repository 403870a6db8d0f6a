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

use super::Engine;
use super::board::Board;
use super::fetch::Run;
use crate::base::{Arena, Counters, Error, Result};
use crate::store::DiskPage;
use crate::store::disk::SwapFile;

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
    file: PathBuf,
    folder: String,
    checksums: PathBuf,
    pages: Vec<DiskPage>,
}

pub(super) struct Peer {
    rank: usize,
    timeout: Duration,
    invitation: Invitation,
    board: Board,
    arena: Arena,
    disk: Option<(SwapFile, Counters)>,
    idle_buffers: Mutex<Vec<Arena>>,
}

impl Engine {
    pub(crate) fn board(&self) -> &Board {
        &self.core.progress.board
    }

    /// What the other ranks on this machine pass to [`join`](Self::join).
    #[doc(hidden)]
    pub fn invitation(&self) -> Result<String> {
        let (core, pid) = (&self.core, std::process::id());
        let path = |file: Option<&File>| {
            let file = file.ok_or_else(|| Error::Invalid("this engine has no peers".to_owned()))?;
            Ok::<_, Error>(PathBuf::from(format!(
                "/proc/{pid}/fd/{}",
                file.as_raw_fd()
            )))
        };
        let disk = core.weights.pager.as_ref().map(|pager| {
            Ok::<_, Error>(DiskInvitation {
                file: path(pager.swap.file.as_ref())?,
                folder: pager.swap.folder.display().to_string(),
                checksums: path(pager.checksums.0.file())?,
                pages: pager.pages.clone(),
            })
        });
        let layout = &core.plan.weights;
        let invitation = Invitation {
            pid,
            board: path(core.progress.board.arena().file())?,
            arena: path(core.weights.arena().file())?,
            resident_pages: layout.extents[..layout.resident_pages]
                .iter()
                .map(|page| page.start)
                .collect(),
            disk: disk.transpose()?,
            runs: (0..core.plan.parameters.len())
                .map(|p| core.runs_of(p))
                .collect(),
        };
        serde_json::to_string(&invitation).map_err(|cause| Error::Internal(cause.to_string()))
    }

    /// Opens the weights of other ranks, each given by its rank and its invitation. A fetch fails
    /// if one of them dies, or takes longer than `timeout` over an update.
    #[doc(hidden)]
    pub fn join(&self, invitations: &[(usize, String)], timeout: Duration) -> Result<()> {
        let open = |(rank, text): &(usize, String)| {
            Peer::open(*rank, text, timeout).map_err(|cause| {
                Error::Rank(format!(
                    "cannot open the weights of rank {rank} on this machine: {cause}"
                ))
            })
        };
        let peers = invitations.iter().map(open).collect::<Result<_>>()?;
        self.core
            .peers
            .set(peers)
            .map_err(|_| Error::Invalid("peers are joined once".to_owned()))
    }

    /// Latches a failure between the ranks, and returns the engine's first failure.
    #[doc(hidden)]
    pub fn fail(&self, message: String) -> Result<()> {
        self.core.progress.guard(|| Err(Error::Rank(message)))
    }
}

impl Peer {
    fn open(rank: usize, text: &str, timeout: Duration) -> io::Result<Self> {
        let invitation: Invitation = serde_json::from_str(text)?;
        let map = |path| Arena::view(&File::options().read(true).write(true).open(path)?);
        let disk = invitation.disk.as_ref().map(|disk| {
            let file = SwapFile::view(File::open(&disk.file)?, disk.folder.clone().into());
            io::Result::Ok((
                file.map_err(io::Error::other)?,
                Counters(map(&disk.checksums)?),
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
        let ((file, checksums), disk) = self
            .disk
            .as_ref()
            .zip(self.invitation.disk.as_ref())
            .expect("the page is on disk");
        let index = run.page - resident.len();
        let DiskPage {
            offset_bytes,
            len_bytes,
        } = disk.pages[index];
        let idle = self
            .idle_buffers
            .lock()
            .pop()
            .filter(|buffer| buffer.len_bytes() >= len_bytes);
        let mut buffer = idle.map_or_else(|| Arena::new(len_bytes), Ok)?;
        let page = &mut buffer.bytes_mut()[..len_bytes];
        file.read(page, offset_bytes, checksums.at(index).load(Acquire))?;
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
