//! The summed gradients on the host, and their squares.

use std::sync::Arc;

use offramp_gpu::{Device, DeviceBuffer};
use offramp_simd::{Dtype, Floats, FloatsMut, Kernels, Landing};
use parking_lot::Mutex;
use rayon::ThreadPool;
use rayon::iter::{IndexedParallelIterator, IntoParallelRefIterator, ParallelIterator};

use super::tracker::{Milestone, Tracker};
use crate::base::{Result, machine};
use crate::plan::{BLOCK_ELEMENTS, Piece, Plan, in_bytes};
use crate::store::{Page, Store};

/// Enough pages at once to keep a drive reading and writing.
const SPILLED_LANDERS: usize = 16;

/// Where a gradient goes, and how.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub parameter: usize,
    pub dtype: Dtype,
    pub scale: f32,
    pub landing: Landing,
}

pub(super) struct Gradients {
    plan: Arc<Plan>,
    kernels: Kernels,
    store: Store,
    /// For each parameter, the sum of squares of each block of its gradient.
    squares: Vec<Mutex<Vec<f64>>>,
    tracker: Arc<Tracker>,
    /// Each lands one page at a time, and may wait for the disk, so they are not the update's pool.
    landers: ThreadPool,
}

impl Gradients {
    pub fn new(
        plan: Arc<Plan>,
        kernels: Kernels,
        store: Store,
        tracker: Arc<Tracker>,
        threads: usize,
    ) -> Result<Self> {
        let landers = threads.max(plan.gradients.ring_slots.min(SPILLED_LANDERS));
        let blocks = plan
            .parameters
            .iter()
            .map(|p| p.elements.div_ceil(BLOCK_ELEMENTS));
        Ok(Self {
            landers: machine::named_pool("lander", landers)?,
            squares: blocks.map(|blocks| Mutex::new(vec![0.0; blocks])).collect(),
            plan,
            kernels,
            store,
            tracker,
        })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn lock(&self, page: usize) -> Result<Page<'_>> {
        self.store.lock(page)
    }

    /// Lands `values` at element `start`, which is on a block boundary.
    pub fn land(&self, arrival: Arrival, start: usize, values: Floats<'_>) -> Result<()> {
        // The last update owns the gradient buffer until it is done with it.
        self.tracker.wait(Milestone::Weights(arrival.parameter))?;
        let pieces: Vec<_> = self
            .plan
            .pieces(arrival.parameter, start, values.len())
            .collect();
        let mut squares = self.squares[arrival.parameter].lock();
        let land = |piece| self.land_piece(arrival, piece, values);
        let landed: Result<Vec<_>> = match pieces.len() {
            1 => pieces.iter().map(land).collect(),
            _ => self
                .landers
                .install(|| pieces.par_iter().with_max_len(1).map(land).collect()),
        };
        let landed = landed?.concat();
        squares[start / BLOCK_ELEMENTS..][..landed.len()].copy_from_slice(&landed);
        Ok(())
    }

    /// Returns the sum of squares of each of the piece's blocks.
    fn land_piece(
        &self,
        arrival: Arrival,
        piece: &Piece<'_>,
        values: Floats<'_>,
    ) -> Result<Vec<f64>> {
        let (dtype, segment) = (self.plan.gradient_dtype(arrival.parameter), piece.segment);
        let fills_page = self.plan.pages[segment.page].len() == 1;
        let starts_afresh = arrival.landing == Landing::Overwrite && piece.in_segment.start == 0;
        let mut page = self
            .store
            .lock_for(segment.page, !(fills_page && starts_afresh))?;
        let blocks =
            page[piece.narrow(&segment.gradients)].chunks_mut(BLOCK_ELEMENTS * dtype.size_bytes());
        let starts = piece.in_range.clone().step_by(BLOCK_ELEMENTS);
        let squares = starts.zip(blocks).map(|(at, total)| {
            let addend = values.slice(at..piece.in_range.end.min(at + BLOCK_ELEMENTS));
            let total = FloatsMut::from_bytes(dtype, total);
            self.kernels
                .accumulate(total, addend, arrival.scale, arrival.landing)
        });
        Ok(squares.collect())
    }

    /// Of what has landed. Blocks add up in their own order, whichever came first.
    pub fn sum_of_squares(&self, parameter: usize) -> f64 {
        self.squares[parameter].lock().iter().sum()
    }

    /// Copies the whole gradient to `target`, once all of it has landed.
    pub fn upload(
        &self,
        parameter: usize,
        device: &dyn Device,
        target: &DeviceBuffer,
    ) -> Result<()> {
        self.tracker.wait(Milestone::GradientsLanded)?;
        let element_bytes = self.plan.gradient_dtype(parameter).size_bytes();
        for segment in self.plan.segments_of(parameter) {
            let page = self.store.lock(segment.page)?;
            let target = target.slice(in_bytes(&segment.elements, element_bytes));
            device.upload(&[(target, &page[segment.gradients.clone()])])?;
        }
        Ok(())
    }

    /// Reads the elements from `start` on as fp32, once all of them have landed.
    pub fn read(&self, parameter: usize, start: usize, out: &mut [f32]) -> Result<()> {
        self.tracker.wait(Milestone::GradientsLanded)?;
        let dtype = self.plan.gradient_dtype(parameter);
        for piece in self.plan.pieces(parameter, start, out.len()) {
            let page = self.store.lock(piece.segment.page)?;
            let held = Floats::from_bytes(dtype, &page[piece.narrow(&piece.segment.gradients)]);
            let out = FloatsMut::F32(&mut out[piece.in_range.clone()]);
            self.kernels.accumulate(out, held, 1.0, Landing::Overwrite);
        }
        Ok(())
    }
}
