//! Accepts clients, and at the end saves the jobs.

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::job::Summary;
use super::registry::Registry;
use super::saves::{Saves, begin_beside_later_work};
use super::{connection, note, socket};
use crate::base::{Bytes, Error, OnProgress, Result, machine};
use crate::checkpoint::Save;

const MAX_CONNECTIONS: usize = 256;

/// How a service is set up.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The RAM that all jobs share; by default, the machine's.
    pub host_memory_bytes: Option<u64>,
    /// The threads that all jobs share; by default, one for each core.
    pub threads: Option<usize>,
    /// Where each job is saved, under its name, when the service is stopped; by default, in the
    /// user's state directory.
    pub checkpoint_folder: Option<PathBuf>,
}

/// The jobs, and where they are saved. Every connection has it.
pub(super) struct JobKeeper {
    pub registry: Registry,
    pub saves: Saves,
}

impl JobKeeper {
    /// The jobs in memory, and then those that wait on disk for their trainers.
    pub fn list(&self) -> Vec<Summary> {
        let saved = (self.saves.kept().into_iter()).filter(|job| !self.registry.has(job));
        let saved = saved.map(|job| Summary {
            step: self.saves.step_of(&job),
            job,
            ..Summary::default()
        });
        let jobs = self.registry.jobs();
        jobs.iter().map(|job| job.summary()).chain(saved).collect()
    }

    pub fn drop_job(&self, job: &str) -> Result<()> {
        if !self.is_only_saved(job) {
            self.registry.drop_job(job)?;
        }
        self.saves.discard(job)?;
        note(format_args!("job '{job}' is dropped"));
        Ok(())
    }

    /// Never in the default folder, where a drop would take the user's checkpoint with it.
    pub fn checkpoint(
        &self,
        job: &str,
        folder: Option<PathBuf>,
        progress: OnProgress<'_>,
    ) -> Result<PathBuf> {
        let usual = self.saves.folder.join(job);
        if self.is_only_saved(job) {
            return Err(Error::Invalid(format!(
                "job '{job}' is not in memory; its checkpoint is {}, which you can copy",
                usual.display()
            )));
        }
        let root = folder.or((!self.saves.is_default).then_some(usual));
        let root = root.ok_or_else(|| {
            Error::Invalid("name a folder for the checkpoint with --checkpoint-dir".to_owned())
        })?;
        self.save(
            job,
            |step| begin_beside_later_work(&root, job, step),
            progress,
        )
    }

    fn save(
        &self,
        job: &str,
        begin: impl FnOnce(u64) -> Result<Save>,
        progress: OnProgress<'_>,
    ) -> Result<PathBuf> {
        let saved = self.registry.checkpoint(job, begin, progress)?;
        note(format_args!("job '{job}' is saved in {}", saved.display()));
        Ok(saved)
    }

    fn is_only_saved(&self, job: &str) -> bool {
        !self.registry.has(job) && self.saves.keeps(job)
    }
}

/// A listening service.
pub struct Server {
    // Fields drop in order: a service that finds the socket free must find the folder free too.
    _folder: File,
    socket: Socket,
    keeper: Arc<JobKeeper>,
    connections: Vec<(Arc<UnixStream>, JoinHandle<()>)>,
}

/// Its file goes with it.
struct Socket {
    path: PathBuf,
    inode: u64,
    listener: UnixListener,
}

impl Server {
    /// Claims the socket, and the folder for saves.
    pub fn bind(path: &Path, options: Options) -> Result<Self> {
        let budget_bytes = options
            .host_memory_bytes
            .unwrap_or_else(machine::memory_limit_bytes);
        let registry = Registry::new(budget_bytes, machine::thread_pool(options.threads)?);
        let listen = || {
            let path = std::path::absolute(path)?;
            let listener = socket::listen(&path)?;
            listener.set_nonblocking(true)?;
            let inode = std::fs::metadata(&path)?.ino();
            std::io::Result::Ok(Socket {
                path,
                inode,
                listener,
            })
        };
        let socket = listen().map_err(|cause| {
            Error::Service(format!("cannot listen at {}: {cause}", path.display()))
        })?;
        let saves = Saves::choose(options.checkpoint_folder, &socket.path)?;
        let _folder = saves.claim()?;
        note(format_args!(
            "a stop saves the jobs in {}",
            saves.folder.display()
        ));
        for job in saves.kept() {
            note(format_args!("job '{job}' waits there for its trainer"));
        }
        note(format_args!(
            "listening at {}, with {} for jobs",
            socket.path.display(),
            Bytes(budget_bytes)
        ));
        Ok(Self {
            _folder,
            socket,
            keeper: Arc::new(JobKeeper { registry, saves }),
            connections: Vec::new(),
        })
    }

    /// Waits up to `timeout` for a client, and starts serving it.
    pub fn accept(&mut self, timeout: Duration) {
        let patience = Timespec::try_from(timeout).ok();
        let is_ready = poll(
            &mut [PollFd::new(&self.socket.listener, PollFlags::IN)],
            patience.as_ref(),
        );
        self.connections.retain(|(_, thread)| !thread.is_finished());
        if !is_ready.is_ok_and(|count| count > 0) {
            return;
        }
        let Ok((stream, _)) = self.socket.listener.accept() else {
            return std::thread::sleep(timeout); // Out of descriptors, most likely.
        };
        if self.connections.len() >= MAX_CONNECTIONS {
            return note(format_args!(
                "a client is refused: {MAX_CONNECTIONS} are connected"
            ));
        }
        let (keeper, stream) = (self.keeper.clone(), Arc::new(stream));
        let own = stream.clone();
        let thread = std::thread::Builder::new().name("offramp-client".to_owned());
        if let Ok(thread) = thread.spawn(move || connection::serve(&keeper, &own)) {
            self.connections.push((stream, thread));
        }
    }

    /// Detaches every client, and saves the jobs. One that cannot be saved does not keep the others
    /// from it, and all are still there to be served.
    pub fn stop(&mut self) -> Result<()> {
        for (stream, _) in &self.connections {
            let _ = stream.shutdown(Shutdown::Both);
        }
        for (_, thread) in self.connections.drain(..) {
            let _ = thread.join();
        }
        let mut result = Ok(());
        for job in self.keeper.registry.jobs() {
            note(format_args!("saving job '{}'", job.name));
            let begin = |step| self.keeper.saves.begin(&job.name, step);
            if let Err(cause) = self.keeper.save(&job.name, begin, &mut |_| Ok(())) {
                note(format_args!(
                    "job '{}' could not be saved: {cause}",
                    job.name
                ));
                result = Err(cause);
            }
        }
        result
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if std::fs::metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
