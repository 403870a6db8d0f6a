//! Brings gradients from the device to the host, adding them up and squaring them as they land.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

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

/// The gradients that lie back to back in one buffer, each with its length in bytes.
pub(super) type Contents = Vec<(Arrival, usize)>;
type Pushed = (Contents, DeviceBuffer);

/// Lands gradients in the order that they were pushed.
///
/// One thread waits for the device to finish each, and another downloads those that are finished.
/// So no gradient is held up by a later one, and the device's own time is not the download's.
pub(super) struct LandingQueue {
    unfinished: Worker<Pushed>,
    /// While any are with the first thread, a finished gradient follows them, or it would overtake.
    unfinished_count: Arc<AtomicUsize>,
    finished: Arc<Worker<Pushed>>,
    tracker: Arc<Tracker>,
}

impl LandingQueue {
    pub fn start(gradients: &Arc<Gradients>, bus: &Bus, tracker: &Arc<Tracker>) -> Result<Self> {
        let lander = Lander {
            gradients: gradients.clone(),
            bus: bus.clone(),
            tracker: tracker.clone(),
        };
        let finished = Arc::new(Worker::start("landing", move |mut queue| {
            while let Ok(first) = queue.recv() {
                let (lander, queue) = (&lander, &mut queue);
                (lander.gradients).among_adders(move || lander.land_all(first, queue));
            }
        })?);
        let unfinished_count = Arc::new(AtomicUsize::new(0));
        let (next, count) = (finished.clone(), unfinished_count.clone());
        let (bus, told) = (bus.clone(), tracker.clone());
        let unfinished = Worker::<Pushed>::start("backward", move |queue| {
            for (contents, source) in queue {
                // A failure is latched, and the next thread drops the gradient.
                let _ = told.guard(|| bus.await_device(source.ready()));
                next.send((contents, source));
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
    pub fn push(&self, contents: Contents, source: DeviceBuffer) {
        self.tracker.gradient_pushed(source.len_bytes());
        if source.ready().may_be_pending() || self.unfinished_count.load(SeqCst) > 0 {
            self.unfinished_count.fetch_add(1, SeqCst);
            self.unfinished.send((contents, source));
        } else {
            self.finished.send((contents, source));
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
    /// Lands `first`, and all that comes before the bus runs dry.
    fn land_all(&self, first: Pushed, queue: &mpsc::Receiver<Pushed>) {
        let (open, mut first) = (RefCell::new(VecDeque::from([first.0])), Some(first.1));
        let more = || {
            let later = queue.try_iter().map(|(contents, source)| {
                open.borrow_mut().push_back(contents);
                source
            });
            first.take().into_iter().chain(later).collect()
        };
        let (mut closed, mut cursor) = (0, Cursor::default());
        let mut land_chunk = |chunk: Chunk<'_>| {
            let mut open = open.borrow_mut();
            if chunk.source > closed {
                open.drain(..chunk.source - closed);
                self.tracker.gradients_landed(chunk.source - closed);
                (closed, cursor) = (chunk.source, Cursor::default());
            }
            // A failure is latched for the caller's next call, and the rest is dropped.
            let _ = (self.tracker).guard(|| self.land(&open[0], &mut cursor, &chunk));
            self.tracker.chunk_landed(chunk.bytes.len());
        };
        let _ = (self.tracker).guard(|| self.bus.download(more, &mut land_chunk));
        // Only now, so that whoever waits for the last one finds the download in the meters.
        self.tracker.gradients_landed(open.borrow().len());
    }

    fn land(&self, contents: &Contents, cursor: &mut Cursor, chunk: &Chunk<'_>) -> Result<()> {
        if let &[(arrival, _)] = &contents[..] {
            let start = chunk.offset_bytes / arrival.dtype.size_bytes();
            return self.gradients.land(arrival, start, chunk.bytes);
        }
        let mut rest = chunk.bytes;
        while !rest.is_empty() {
            let (arrival, len_bytes) = contents[cursor.gradient];
            let missing_bytes = len_bytes - cursor.gathered_bytes;
            let (own, others) = rest.split_at(missing_bytes.min(rest.len()));
            rest = others;
            let whole = match own.len() == len_bytes {
                true => own,
                false => cursor.gather(own, len_bytes),
            };
            if own.len() == missing_bytes {
                self.gradients.land(arrival, 0, whole)?;
                (cursor.gradient, cursor.gathered_bytes) = (cursor.gradient + 1, 0);
            }
        }
        Ok(())
    }
}

/// How far a buffer of several gradients has come. A chunk may end within a block of the norm of
/// one of them, so that one is put together before it lands.
#[derive(Default)]
struct Cursor {
    gradient: usize,
    gathered_bytes: usize,
    /// In words, so that values of any type are aligned.
    words: Vec<u32>,
}

impl Cursor {
    /// Appends `piece` to a gradient of `len_bytes`, and returns what there is of it.
    fn gather(&mut self, piece: &[u8], len_bytes: usize) -> &[u8] {
        self.words.resize(len_bytes.div_ceil(size_of::<u32>()), 0);
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        bytes[self.gathered_bytes..][..piece.len()].copy_from_slice(piece);
        self.gathered_bytes += piece.len();
        &bytes[..self.gathered_bytes]
    }
}
