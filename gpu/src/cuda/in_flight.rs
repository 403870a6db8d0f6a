//! Keeps memory alive under queued work, however the function that queued it is left.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::stream::OwnStream;
use crate::{Error, Event};

/// Holds what the work on a stream touches. Create it before queueing that work.
///
/// Dropped early, by an error or a panic, it drains the stream first. If that fails too, nobody
/// can tell whether the device still uses the memory, and it is leaked.
pub(crate) struct InFlight<T> {
    stream: Arc<OwnStream>,
    held: ManuallyDrop<T>,
    progress: Progress,
}

enum Progress {
    Queueing,
    Sealed(Event),
    Complete,
}

impl<T> InFlight<T> {
    pub fn new(stream: &Arc<OwnStream>, held: T) -> Self {
        Self {
            stream: stream.clone(),
            held: ManuallyDrop::new(held),
            progress: Progress::Queueing,
        }
    }

    pub fn held(&self) -> &T {
        &self.held
    }

    pub fn held_mut(&mut self) -> &mut T {
        &mut self.held
    }

    /// Marks the end of the work queued so far. Seal again after queueing more.
    pub fn seal(&mut self) -> Result<Event, Error> {
        let done = self.stream.record()?;
        self.progress = Progress::Sealed(done.clone());
        Ok(done)
    }

    /// Sleeps until the work up to the last seal has completed.
    pub fn wait(&mut self) -> Result<(), Error> {
        let Progress::Sealed(Event(Some(done))) = &self.progress else {
            return self.settle();
        };
        done.synchronize()?;
        self.progress = Progress::Complete;
        Ok(())
    }

    /// Makes sure that the work is over, even if it was never sealed.
    pub fn settle(&mut self) -> Result<(), Error> {
        if !matches!(self.progress, Progress::Complete) {
            self.stream.drain()?;
            self.progress = Progress::Complete;
        }
        Ok(())
    }
}

impl<T> Drop for InFlight<T> {
    fn drop(&mut self) {
        if self.settle().is_ok() {
            // SAFETY: `held` is not used again.
            unsafe { ManuallyDrop::drop(&mut self.held) };
        }
    }
}
