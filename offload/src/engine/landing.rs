//! Brings gradients from the device to the host, adding them up and squaring them as they land.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use offramp_gpu::{CHUNK_ALIGN_BYTES, Chunk, DeviceBuffer};
use offramp_simd::{Dtype, Floats, FloatsMut, Landing};

use super::core::Core;
use super::progress::Milestone;
use super::worker::Worker;
use crate::base::{Resource, Result};
use crate::plan::BLOCK_ELEMENTS;

const _: () = assert!(
    CHUNK_ALIGN_BYTES.is_multiple_of(BLOCK_ELEMENTS * size_of::<f32>()),
    "a chunk must start on a block of the norm"
);

/// Where a gradient goes, and how.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub parameter: usize,
    pub dtype: Dtype,
    pub scale: f32,
    pub landing: Landing,
}

/// Lands gradients in the order that they were pushed.
///
/// One thread waits for the device to finish each, and another downloads those that are finished.
/// So no gradient is held up by a later one, and the device's own time is not the download's.
pub(super) struct Queue {
    unfinished: Worker<(Arrival, DeviceBuffer)>,
    unfinished_count: Arc<AtomicUsize>,
    finished: Arc<Worker<(Arrival, DeviceBuffer)>>,
}

impl Queue {
    pub fn start(core: Arc<Core>) -> Result<Self> {
        let lander = core.clone();
        let finished = Arc::new(Worker::start("landing", move |queue| {
            while let Ok(first) = queue.recv() {
                // Whatever has piled up travels together, so small gradients share a bucket.
                let (arrivals, sources) = std::iter::once(first).chain(queue.try_iter()).unzip();
                lander.land_batch(arrivals, sources);
            }
        })?);
        let unfinished_count = Arc::new(AtomicUsize::new(0));
        let (next, count) = (finished.clone(), unfinished_count.clone());
        let unfinished = Worker::<(Arrival, DeviceBuffer)>::start("backward", move |queue| {
            for (arrival, source) in queue {
                // A failure is latched, and the next thread drops the gradient.
                let _ = core.progress.guard(|| core.await_device(source.ready()));
                next.send((arrival, source));
                count.fetch_sub(1, SeqCst);
            }
        })?;
        Ok(Self {
            unfinished,
            unfinished_count,
            finished,
        })
    }

    /// One caller at a time.
    pub fn push(&self, core: &Core, arrival: Arrival, source: DeviceBuffer) {
        core.progress.record(|counts| {
            counts.gradients_in_flight += 1;
            counts.gradient_bytes_in_flight += source.len_bytes();
            false
        });
        if source.ready().may_be_pending() || self.unfinished_count.load(SeqCst) > 0 {
            self.unfinished_count.fetch_add(1, SeqCst);
            self.unfinished.send((arrival, source));
        } else {
            self.finished.send((arrival, source));
        }
    }
}

impl Core {
    fn land_batch(&self, arrivals: Vec<Arrival>, sources: Vec<DeviceBuffer>) {
        let mut land_chunk = |chunk: Chunk<'_>| {
            let arrival = arrivals[chunk.source];
            let start = chunk.offset_bytes / arrival.dtype.size_bytes();
            // A failure is latched for the caller's next call, and the rest is dropped.
            let _ = self.progress.guard(|| {
                self.land(
                    arrival,
                    start,
                    Floats::from_bytes(arrival.dtype, chunk.bytes),
                )
            });
            self.progress.record(|counts| {
                counts.gradient_bytes_in_flight -= chunk.bytes.len();
                true
            });
        };
        let bytes = sources.iter().map(DeviceBuffer::len_bytes).sum();
        let download = || Ok(self.device.download(sources, &mut land_chunk)?);
        let _ = self
            .meters
            .time(Resource::Download, bytes, || self.progress.guard(download));
        self.progress.record(|counts| {
            counts.gradients_in_flight -= arrivals.len();
            if counts.gradients_in_flight == 0 {
                counts.gradient_bytes_in_flight = 0; // Some never come if a service's client dies.
            }
            true
        });
    }

    /// Lands `values` at element `start`, which is on a block boundary.
    pub(super) fn land(&self, arrival: Arrival, start: usize, values: Floats<'_>) -> Result<()> {
        // The last update owns the gradient buffer until it is done with it.
        self.progress.wait(Milestone::Weights(arrival.parameter))?;
        let dtype = self.plan.gradient_dtype(arrival.parameter);
        let mut squares = self.squares[arrival.parameter].lock();
        for piece in self.plan.pieces(arrival.parameter, start, values.len()) {
            let starts_afresh = arrival.landing == Landing::Overwrite
                && piece.in_segment.start == 0
                && self.plan.pages[piece.segment.page].len() == 1;
            let mut page = self
                .gradients
                .lock_for(piece.segment.page, !starts_afresh)?;
            let blocks = page[piece.narrow(&piece.segment.gradients)]
                .chunks_mut(BLOCK_ELEMENTS * dtype.size_bytes());
            for (at, total) in piece.in_range.clone().step_by(BLOCK_ELEMENTS).zip(blocks) {
                let addend = values.slice(at..piece.in_range.end.min(at + BLOCK_ELEMENTS));
                let total = FloatsMut::from_bytes(dtype, total);
                squares[(start + at) / BLOCK_ELEMENTS] =
                    self.kernels
                        .accumulate(total, addend, arrival.scale, arrival.landing);
            }
        }
        Ok(())
    }
}
