//! Brings gradients from the device to the host, adding them up and squaring them as they land.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use offramp_gpu::{CHUNK_ALIGN_BYTES, Chunk, DeviceBuffer};

use super::bus::Bus;
use super::gradients::{Arrival, Gradients};
use super::tracker::Tracker;
use super::worker::Worker;
use crate::base::Result;
use crate::plan::BLOCK_ELEMENTS;

const _: () = assert!(
    CHUNK_ALIGN_BYTES.is_multiple_of(BLOCK_ELEMENTS * size_of::<f32>()),
    "a chunk must start on a block of the norm"
);

/// Lands gradients in the order that they were pushed.
///
/// One thread waits for the device to finish each, and another downloads those that are finished.
/// So no gradient is held up by a later one, and the device's own time is not the download's.
pub(super) struct LandingQueue {
    unfinished: Worker<(Arrival, DeviceBuffer)>,
    /// While any are with the first thread, a finished gradient follows them, or it would overtake.
    unfinished_count: Arc<AtomicUsize>,
    finished: Arc<Worker<(Arrival, DeviceBuffer)>>,
    tracker: Arc<Tracker>,
}

impl LandingQueue {
    pub fn start(gradients: &Arc<Gradients>, bus: &Bus, tracker: &Arc<Tracker>) -> Result<Self> {
        let lander = Lander {
            gradients: gradients.clone(),
            bus: bus.clone(),
            tracker: tracker.clone(),
        };
        let finished = Arc::new(Worker::start("landing", move |queue| {
            while let Ok(first) = queue.recv() {
                // Whatever has piled up travels together, so small gradients share a bucket.
                let (arrivals, sources) = std::iter::once(first).chain(queue.try_iter()).unzip();
                lander.land_batch(arrivals, sources);
            }
        })?);
        let unfinished_count = Arc::new(AtomicUsize::new(0));
        let (next, count) = (finished.clone(), unfinished_count.clone());
        let (bus, told) = (bus.clone(), tracker.clone());
        let unfinished = Worker::<(Arrival, DeviceBuffer)>::start("backward", move |queue| {
            for (arrival, source) in queue {
                // A failure is latched, and the next thread drops the gradient.
                let _ = told.guard(|| bus.await_device(source.ready()));
                next.send((arrival, source));
                count.fetch_sub(1, SeqCst);
            }
        })?;
        Ok(Self {
            unfinished,
            unfinished_count,
            finished,
            tracker: tracker.clone(),
        })
    }

    /// One caller at a time, which holding the ledger ensures.
    pub fn push(&self, arrival: Arrival, source: DeviceBuffer) {
        self.tracker.gradient_pushed(source.len_bytes());
        if source.ready().may_be_pending() || self.unfinished_count.load(SeqCst) > 0 {
            self.unfinished_count.fetch_add(1, SeqCst);
            self.unfinished.send((arrival, source));
        } else {
            self.finished.send((arrival, source));
        }
    }
}

/// What the downloading thread works with.
struct Lander {
    gradients: Arc<Gradients>,
    bus: Bus,
    tracker: Arc<Tracker>,
}

impl Lander {
    fn land_batch(&self, arrivals: Vec<Arrival>, sources: Vec<DeviceBuffer>) {
        let mut land_chunk = |chunk: Chunk<'_>| {
            let arrival = arrivals[chunk.source];
            let start = chunk.offset_bytes / arrival.dtype.size_bytes();
            // A failure is latched for the caller's next call, and the rest is dropped.
            let _ = (self.tracker).guard(|| self.gradients.land(arrival, start, chunk.bytes));
            self.tracker.chunk_landed(chunk.bytes.len());
        };
        let _ = self
            .tracker
            .guard(|| self.bus.download(sources, &mut land_chunk));
        self.tracker.gradients_landed(arrivals.len());
    }
}
