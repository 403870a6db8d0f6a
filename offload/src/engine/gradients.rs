//! The summed gradients on the host, and their squares.
//!
//! Blocks are independent, so those in RAM are added on all cores. Values for a page on disk are
//! copied, and go as a *parcel* to that page's lane. Many lanes keep the drive reading and writing,
//! and each page still gets its values in the order that they came.

use std::ops::Range;
use std::sync::Arc;

use offramp_gpu::{Device, DeviceBuffer};
use offramp_simd::{Dtype, Floats, FloatsMut, Kernels, Landing};
use parking_lot::Mutex;
use rayon::ThreadPool;
use rayon::iter::{IndexedParallelIterator, ParallelIterator};
use rayon::slice::{ParallelSlice, ParallelSliceMut};

use super::journal::Journal;
use super::tracker::{Milestone, Tracker};
use super::worker::Worker;
use crate::base::{Result, machine};
use crate::plan::{BLOCK_ELEMENTS, Plan, in_bytes};
use crate::store::{Page, Store};

/// Fewer are added sooner than another thread wakes up.
const SHARED_BLOCKS: usize = 8;

/// Where a gradient goes, and how.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub parameter: usize,
    pub dtype: Dtype,
    pub scale: f32,
    pub landing: Landing,
}

/// Values for some `elements` of a parameter, which lie in one page on disk.
struct Parcel {
    arrival: Arrival,
    elements: Range<usize>,
    /// In words, so that values of any type are aligned.
    words: Vec<u32>,
}

pub(super) struct Gradients {
    lanes: Vec<Worker<Parcel>>,
    /// What all parcels together may take.
    staging_bytes: usize,
    /// Not the update's pool, behind whose whole pass a gradient would wait.
    adders: ThreadPool,
    sums: Arc<Sums>,
    tracker: Arc<Tracker>,
}

/// What the lanes share with their owner.
struct Sums {
    plan: Arc<Plan>,
    kernels: Kernels,
    store: Arc<Store>,
    journal: Option<Arc<Journal>>,
    /// For each parameter, the sum of squares of each block of its gradient.
    squares: Vec<Mutex<Vec<f64>>>,
}

impl Gradients {
    pub fn new(
        plan: Arc<Plan>,
        kernels: Kernels,
        store: Arc<Store>,
        journal: Option<Arc<Journal>>,
        tracker: Arc<Tracker>,
        threads: usize,
    ) -> Result<Self> {
        let blocks = (plan.parameters.iter()).map(|p| p.elements.div_ceil(BLOCK_ELEMENTS));
        let sums = Arc::new(Sums {
            squares: blocks.map(|blocks| Mutex::new(vec![0.0; blocks])).collect(),
            plan,
            kernels,
            store,
            journal,
        });
        let start_lane = |_| {
            let (sums, tracker) = (sums.clone(), tracker.clone());
            Worker::<Parcel>::start("spill", move |parcels| {
                for parcel in parcels {
                    // A failure is latched for the caller's next call.
                    let _ = tracker.guard(|| sums.land_parcel(&parcel));
                    tracker.parcel_landed(size_of_val(&*parcel.words));
                }
            })
        };
        let lanes = (0..sums.plan.gradients.ring_slots).map(start_lane);
        Ok(Self {
            lanes: lanes.collect::<Result<_>>()?,
            staging_bytes: sums.plan.gradients.staging_bytes(),
            adders: machine::named_pool("adder", threads)?,
            sums,
            tracker,
        })
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.sums.store
    }

    /// Takes the squares of `earlier`, whose pages this has.
    pub fn go_on_from(&self, earlier: &Self) {
        for (own, theirs) in self.sums.squares.iter().zip(&earlier.sums.squares) {
            own.lock().clone_from(&theirs.lock());
        }
    }

    pub fn lock(&self, page: usize) -> Result<Page<'_>> {
        self.store().lock(page)
    }

    /// Runs `work`, which lands many values, on one of the threads that add. It then adds its share
    /// of each chunk itself, where another thread would sleep and be woken for each.
    pub fn among_adders(&self, work: impl FnOnce() + Send) {
        self.adders.install(work);
    }

    /// Lands `values` at element `start`, which is on a block boundary. Those that belong on disk
    /// are there by [`Milestone::GradientsLanded`].
    pub fn land(&self, arrival: Arrival, start: usize, values: &[u8]) -> Result<()> {
        // The last update owns the gradient buffer until it is done with it.
        self.tracker.wait(Milestone::Weights(arrival.parameter))?;
        let (plan, element_bytes) = (&self.sums.plan, arrival.dtype.size_bytes());
        let pieces = plan.pieces(arrival.parameter, start, values.len() / element_bytes);
        let (in_ram, on_disk): (Vec<_>, Vec<_>) =
            pieces.partition(|piece| self.store().is_resident(piece.segment.page));
        (in_ram.iter()).try_for_each(|piece| self.sums.make_way(piece.segment.page))?;
        if let Some((first, last)) = in_ram.first().zip(in_ram.last()) {
            let [from, to] = [first, last]
                .map(|piece| (piece.segment.page, piece.narrow(&piece.segment.gradients)));
            let values = &values[..last.in_range.end * element_bytes];
            self.store().write_across(from, to, |totals| {
                self.land_in_ram(arrival, start, totals, values);
            });
        }
        for piece in on_disk {
            let bytes = &values[in_bytes(&piece.in_range, element_bytes)];
            let words = to_words(bytes);
            self.tracker
                .admit_parcel(size_of_val(&*words), self.staging_bytes)?;
            self.lanes[piece.segment.page % self.lanes.len()].send(Parcel {
                arrival,
                elements: start + piece.in_range.start..start + piece.in_range.end,
                words,
            });
        }
        Ok(())
    }

    fn land_in_ram(&self, arrival: Arrival, start: usize, totals: &mut [u8], values: &[u8]) {
        let dtype = self.sums.plan.gradient_dtype(arrival.parameter);
        let share = SHARED_BLOCKS * BLOCK_ELEMENTS;
        let add = |(index, (totals, values))| {
            self.sums
                .add(arrival, start + index * share, totals, values);
        };
        if totals.len() <= share * dtype.size_bytes() {
            return add((0, (totals, values)));
        }
        let totals = totals.par_chunks_mut(share * dtype.size_bytes());
        let values = values.par_chunks(share * arrival.dtype.size_bytes());
        self.adders
            .install(|| totals.zip(values).enumerate().for_each(add));
    }

    /// Of what has landed. Blocks add up in their own order, whichever came first.
    pub fn sum_of_squares(&self, parameter: usize) -> f64 {
        self.sums.squares[parameter].lock().iter().sum()
    }

    /// Copies the whole gradient to `target`, once all of it has landed.
    pub fn upload(
        &self,
        parameter: usize,
        device: &dyn Device,
        target: &DeviceBuffer,
    ) -> Result<()> {
        self.tracker.wait(Milestone::GradientsLanded)?;
        let element_bytes = self.sums.plan.gradient_dtype(parameter).size_bytes();
        for segment in self.sums.plan.segments_of(parameter) {
            let page = self.lock(segment.page)?;
            let target = target.slice(in_bytes(&segment.elements, element_bytes));
            device.upload(&[(target, &page[segment.gradients.clone()])])?;
        }
        Ok(())
    }

    /// Reads the elements from `start` on as fp32, once all of them have landed.
    pub fn read(&self, parameter: usize, start: usize, out: &mut [f32]) -> Result<()> {
        self.tracker.wait(Milestone::GradientsLanded)?;
        let Sums { plan, kernels, .. } = &*self.sums;
        let dtype = plan.gradient_dtype(parameter);
        for piece in plan.pieces(parameter, start, out.len()) {
            let page = self.lock(piece.segment.page)?;
            let held = Floats::from_bytes(dtype, &page[piece.narrow(&piece.segment.gradients)]);
            let out = FloatsMut::F32(&mut out[piece.in_range.clone()]);
            kernels.accumulate(out, held, 1.0, Landing::Overwrite);
        }
        Ok(())
    }
}

impl Sums {
    /// The page may hold a gradient that the journal has yet to log.
    fn make_way(&self, page: usize) -> Result<()> {
        (self.journal.iter()).try_for_each(|journal| journal.log_pending(page))
    }

    fn land_parcel(&self, parcel: &Parcel) -> Result<()> {
        let (arrival, elements) = (parcel.arrival, &parcel.elements);
        let values =
            &bytemuck::cast_slice(&parcel.words)[..elements.len() * arrival.dtype.size_bytes()];
        for piece in self
            .plan
            .pieces(arrival.parameter, elements.start, elements.len())
        {
            let segment = piece.segment;
            self.make_way(segment.page)?;
            let fills_page = self.plan.pages[segment.page].len() == 1;
            let starts_afresh =
                arrival.landing == Landing::Overwrite && piece.in_segment.start == 0;
            let mut page = self
                .store
                .lock_for(segment.page, !(fills_page && starts_afresh))?;
            self.add(
                arrival,
                elements.start,
                &mut page[piece.narrow(&segment.gradients)],
                values,
            );
            if fills_page && elements.end == segment.elements.end {
                page.write_back()?; // Now, while its checksum finds it in the processor's cache.
            }
        }
        Ok(())
    }

    /// Lands `values` on the `totals` of the elements from `start` on, and notes their squares.
    fn add(&self, arrival: Arrival, start: usize, totals: &mut [u8], values: &[u8]) {
        let dtype = self.plan.gradient_dtype(arrival.parameter);
        let totals = totals.chunks_mut(BLOCK_ELEMENTS * dtype.size_bytes());
        let addends = values.chunks(BLOCK_ELEMENTS * arrival.dtype.size_bytes());
        let squares = totals.zip(addends).map(|(total, addend)| {
            let total = FloatsMut::from_bytes(dtype, total);
            let addend = Floats::from_bytes(arrival.dtype, addend);
            (self.kernels).accumulate(total, addend, arrival.scale, arrival.landing)
        });
        let squares: Vec<_> = squares.collect();
        self.squares[arrival.parameter].lock()[start / BLOCK_ELEMENTS..][..squares.len()]
            .copy_from_slice(&squares);
    }
}

/// A copy that is padded to whole words.
fn to_words(bytes: &[u8]) -> Vec<u32> {
    let (whole, rest) = bytes.as_chunks();
    let mut words = Vec::with_capacity(whole.len() + 1);
    words.extend(whole.iter().map(|&word| u32::from_ne_bytes(word)));
    if let &[low, high] = rest {
        words.push(u32::from_ne_bytes([low, high, 0, 0]));
    }
    words
}
