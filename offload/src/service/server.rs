//! Accepts clients, and at the end saves the jobs.

use std::net::Shutdown;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::registry::Registry;
use super::{connection, note, socket};
use crate::base::{Bytes, Error, OnProgress, Result, machine};

const MAX_CONNECTIONS: usize = 256;

/// How a service is set up.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The RAM that all jobs share; by default, the machine's.
    pub host_memory_bytes: Option<u64>,
    /// The threads that all jobs share; by default, one for each core.
    pub threads: Option<usize>,
    /// Where each job is saved, under its name, when the service is stopped.
    pub checkpoint_folder: Option<PathBuf>,
}

/// The jobs, and where they are saved. Every connection has it.
pub(super) struct JobKeeper {
    pub registry: Registry,
    pub checkpoint_folder: Option<PathBuf>,
}

impl JobKeeper {
    pub fn checkpoint(
        &self,
        job: &str,
        folder: Option<PathBuf>,
        progress: OnProgress<'_>,
    ) -> Result<PathBuf> {
        let folder = folder.or_else(|| Some(self.checkpoint_folder.as_ref()?.join(job)));
        let folder = folder.ok_or_else(|| {
            Error::Invalid("name a folder, since the service has no --checkpoint-dir".to_owned())
        })?;
        let saved = self.registry.checkpoint(job, &folder, progress)?;
        note(format_args!("job '{job}' is saved in {}", saved.display()));
        Ok(saved)
    }
}

/// A listening service.
pub struct Server {
    path: PathBuf,
    inode: u64,
    listener: UnixListener,
    keeper: Arc<JobKeeper>,
    connections: Vec<(Arc<UnixStream>, JoinHandle<()>)>,
}

impl Server {
    /// Claims the socket.
    pub fn bind(path: &Path, options: Options) -> Result<Self> {
        // Found out now, and not when it is all that stands between the jobs and their loss.
        if let Some(folder) = &options.checkpoint_folder {
            let tried =
                std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
            tried.map_err(Error::writing(folder))?;
        }
        let budget_bytes = options
            .host_memory_bytes
            .unwrap_or_else(machine::memory_limit_bytes);
        let registry = Registry::new(budget_bytes, machine::thread_pool(options.threads)?);
        let listen = || {
            let path = std::path::absolute(path)?;
            let listener = socket::listen(&path)?;
            listener.set_nonblocking(true)?;
            std::io::Result::Ok((std::fs::metadata(&path)?.ino(), listener, path))
        };
        let (inode, listener, path) = listen().map_err(|cause| {
            Error::Service(format!("cannot listen at {}: {cause}", path.display()))
        })?;
        note(format_args!(
            "listening at {}, with {} for jobs",
            path.display(),
            Bytes(budget_bytes)
        ));
        let keeper = Arc::new(JobKeeper {
            registry,
            checkpoint_folder: options.checkpoint_folder,
        });
        Ok(Self {
            path,
            inode,
            listener,
            keeper,
            connections: Vec::new(),
        })
    }

    /// Waits up to `timeout` for a client, and starts serving it.
    pub fn accept(&mut self, timeout: Duration) {
        let patience = Timespec::try_from(timeout).ok();
        let is_ready = poll(
            &mut [PollFd::new(&self.listener, PollFlags::IN)],
            patience.as_ref(),
        );
        self.connections.retain(|(_, thread)| !thread.is_finished());
        if !is_ready.is_ok_and(|count| count > 0) {
            return;
        }
        let Ok((stream, _)) = self.listener.accept() else {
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

    /// Detaches every client, and saves the jobs if there is a folder for that. One that cannot be
    /// saved does not keep the others from it, and all are still there to be served.
    pub fn stop(&mut self) -> Result<()> {
        for (stream, _) in &self.connections {
            let _ = stream.shutdown(Shutdown::Both);
        }
        for (_, thread) in self.connections.drain(..) {
            let _ = thread.join();
        }
        let mut result = Ok(());
        for job in self.keeper.registry.jobs() {
            if self.keeper.checkpoint_folder.is_none() {
                note(format_args!(
                    "job '{}' ends unsaved: there is no --checkpoint-dir",
                    job.name
                ));
            } else if let Err(cause) = self.keeper.checkpoint(&job.name, None, &mut |_| Ok(())) {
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

impl Drop for Server {
    fn drop(&mut self) {
        if std::fs::metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
