//! Tells the device's own work from the engine's, so that the meters charge it to no resource.
//!
//! A framework queues kernels far ahead of the device. A copy behind them has not begun, and a
//! caller that waits while they run has lost no time.

use std::sync::Arc;

use offramp_gpu::{Event, Stream};

use super::core::Core;
use super::worker::Worker;
use crate::base::Result;

/// A thread that finds out when the device runs out of work, while the caller waits.
pub(super) struct Lookout(Worker<Event>);

impl Lookout {
    pub fn start(core: Arc<Core>) -> Result<Self> {
        let worker = Worker::start("lookout", move |events| {
            for event in events {
                // A failure is latched for the caller.
                let _ = core.progress.guard(|| core.await_device(&event));
            }
        });
        worker.map(Self)
    }

    /// Times the caller's `wait`, less the part in which the device had work.
    ///
    /// It watches the default stream. Work on another shows only while a copy waits for it.
    pub fn stall<T>(&self, core: &Core, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        let record = || Ok(core.device.record(Stream::default())?);
        let queued = core.progress.guard(record)?;
        if queued.may_be_pending() {
            self.0.send(queued);
        }
        core.meters.stall(wait)
    }
}

impl Core {
    /// Sleeps until the device has done the work before `event`.
    pub(super) fn await_device(&self, event: &Event) -> Result<()> {
        if event.may_be_pending() {
            self.meters.device_works(|| event.wait())?;
        }
        Ok(())
    }
}
