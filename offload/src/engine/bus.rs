//! Copies to and from the device, timed so that its own work is charged to no resource.
//!
//! A framework queues kernels far ahead of the device. A copy behind them has not begun, and a
//! caller that waits while they run has lost no time.

use std::sync::Arc;

use offramp_gpu::{Chunk, Device, DeviceBuffer, Event, Stream};

use super::tracker::Tracker;
use super::worker::Worker;
use crate::base::{Meters, Resource, Result};

#[derive(Clone)]
pub(super) struct Bus {
    device: Arc<dyn Device>,
    meters: Arc<Meters>,
}

impl Bus {
    pub fn new(device: Arc<dyn Device>, meters: Arc<Meters>) -> Self {
        Self { device, meters }
    }

    /// For copies that the caller asks for itself, which are no part of a step's time.
    pub fn untimed(&self) -> &dyn Device {
        &*self.device
    }

    /// Sleeps until the device has done the work before `event`.
    pub fn await_device(&self, event: &Event) -> Result<()> {
        if event.may_be_pending() {
            self.meters.device_works(|| event.wait())?;
        }
        Ok(())
    }

    pub fn upload(&self, copies: &[(DeviceBuffer, &[u8])]) -> Result<()> {
        for (target, _) in copies {
            self.await_device(target.ready())?;
        }
        let bytes = copies.iter().map(|(_, bytes)| bytes.len()).sum();
        let upload = || self.device.upload(copies);
        Ok(self.meters.time(Resource::Upload, bytes, upload)?)
    }

    /// The device must have finished what `more` gives, or the wait for it counts as the download's.
    pub fn download(
        &self,
        mut more: impl FnMut() -> Vec<DeviceBuffer>,
        sink: &mut dyn FnMut(Chunk<'_>),
    ) -> Result<()> {
        let mut counted = || {
            let sources = more();
            let bytes = sources.iter().map(DeviceBuffer::len_bytes).sum();
            self.meters.count_bytes(Resource::Download, bytes);
            sources
        };
        let download = || self.device.download_all(&mut counted, sink);
        Ok(self.meters.time(Resource::Download, 0, download)?)
    }
}

/// A thread that finds out when the device runs out of work, while the caller waits.
pub(super) struct Lookout {
    worker: Worker<Event>,
    bus: Bus,
    tracker: Arc<Tracker>,
}

impl Lookout {
    pub fn start(bus: &Bus, tracker: &Arc<Tracker>) -> Result<Self> {
        let (watched, told) = (bus.clone(), tracker.clone());
        let worker = Worker::start("lookout", move |events| {
            for event in events {
                // A failure is latched for the caller.
                let _ = told.guard(|| watched.await_device(&event));
            }
        })?;
        Ok(Self {
            worker,
            bus: bus.clone(),
            tracker: tracker.clone(),
        })
    }

    /// Times the caller's `wait`, less the part in which the device had work.
    ///
    /// It watches the default stream. Work on another shows only while a copy waits for it.
    pub fn stall<T>(&self, wait: impl FnOnce() -> Result<T>) -> Result<T> {
        let record = || Ok(self.bus.device.record(Stream::default())?);
        let queued = self.tracker.guard(record)?;
        if queued.may_be_pending() {
            self.worker.send(queued);
        }
        self.bus.meters.stall(wait)
    }
}
