//! Threads that may block.
//!
//! These are not a rayon pool: a rayon thread that waits for another pool starts its next task
//! meanwhile, and that task could wait for a page that the first one holds.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use crate::base::{Error, Result};

/// A thread with a queue. Dropping it lets the thread finish the queue.
pub(super) struct Worker<T>(Option<(mpsc::Sender<T>, JoinHandle<()>)>);

impl<T: Send + 'static> Worker<T> {
    /// Runs `work`, which must catch its own panics, until the queue ends.
    pub fn start(
        name: &str,
        work: impl FnOnce(mpsc::Receiver<T>) + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name(format!("offramp-{name}"))
            .spawn(move || work(receiver));
        let thread = thread
            .map_err(|cause| Error::Internal(format!("cannot start a {name} thread: {cause}")))?;
        Ok(Self(Some((sender, thread))))
    }

    pub fn send(&self, item: T) {
        let (sender, _) = self.0.as_ref().expect("held until drop");
        sender
            .send(item)
            .expect("the thread runs until its queue ends");
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

type Task = Arc<dyn Fn(usize) + Send + Sync>;

/// Threads that each carry one page at a time, and do its waiting for the disk and the device.
pub(super) struct Lanes(Vec<Worker<Task>>);

impl Lanes {
    pub fn start(count: usize) -> Result<Self> {
        let start = |lane| {
            Worker::start("lane", move |tasks| {
                tasks.into_iter().for_each(|task: Task| task(lane))
            })
        };
        (0..count).map(start).collect::<Result<_>>().map(Self)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Queues `task` on every lane, which calls it with its index.
    pub fn broadcast(&self, task: impl Fn(usize) + Send + Sync + 'static) {
        let task: Task = Arc::new(task);
        self.0.iter().for_each(|lane| lane.send(task.clone()));
    }
}
