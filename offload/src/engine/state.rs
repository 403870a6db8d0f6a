//! The optimizer's state between steps: masters and moments, read and written as fp32.
//!
//! A master is its weight and what the state keeps beyond it, so this reaches the weights too.
//! Callers wait for a parameter's update first.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use offramp_gpu::Event;
use offramp_simd::{Dtype, Floats, Kernels, Moment, Weights, read_masters};

use super::journal::Journal;
use super::weights::HostWeights;
use crate::base::{Error, Result};
use crate::optim::{Field, Overwritten};
use crate::plan::{Piece, Plan, Segment};
use crate::store::{Page, Store};

pub(super) struct OptimizerState {
    plan: Arc<Plan>,
    kernels: Kernels,
    store: Arc<Store>,
    journal: Option<Arc<Journal>>,
    weights: Arc<HostWeights>,
}

impl OptimizerState {
    pub fn new(
        plan: Arc<Plan>,
        kernels: Kernels,
        store: Arc<Store>,
        journal: Option<Arc<Journal>>,
        weights: Arc<HostWeights>,
    ) -> Self {
        Self {
            plan,
            kernels,
            store,
            journal,
            weights,
        }
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    /// The page as it is stored: without the steps in its journal, and with the remainders of
    /// [overwritten](HostWeights::overwrites) weights.
    pub fn lock(&self, page: usize) -> Result<Page<'_>> {
        self.store.lock(page)
    }

    pub fn journal(&self) -> Option<&Journal> {
        self.journal.as_deref()
    }

    pub fn journal_of(&self, page: usize) -> Option<&Journal> {
        self.journal().filter(|journal| journal.covers(page))
    }

    pub fn is_overdue(&self, page: usize) -> bool {
        (self.journal_of(page)).is_some_and(|journal| journal.is_overdue(page))
    }

    pub fn compact_if_overdue(&self, page: usize) -> Result<()> {
        let state = self.store.lock(page)?;
        match self.journal_of(page) {
            Some(journal) if journal.is_overdue(page) => journal.compact_ahead(page, state),
            _ => Ok(()),
        }
    }

    /// The page after its last step. Whoever looks once will look again, so it is compacted.
    pub fn lock_current(&self, page: usize) -> Result<Page<'_>> {
        let mut state = self.store.lock(page)?;
        if let Some(journal) = self.journal_of(page) {
            journal.compact(page, &mut state)?;
        }
        Ok(state)
    }

    pub fn is_resident(&self, page: usize) -> bool {
        self.store.is_resident(page)
    }

    pub fn read(
        &self,
        parameter: usize,
        field: Field,
        start: usize,
        out: &mut [f32],
    ) -> Result<()> {
        self.visit(parameter, start, out.len(), |piece, state, dtype| {
            let (segment, out) = (piece.segment, &mut out[piece.in_range.clone()]);
            match moment_in(field, segment) {
                Some((moment, bytes)) => self.kernels.read_moment(
                    self.plan.moment_format,
                    moment,
                    &state[bytes],
                    piece.in_segment.start,
                    out,
                ),
                None => {
                    let page = self.weights.lock(segment.page)?;
                    let weights = Floats::from_bytes(dtype, &page[piece.narrow(&segment.weights)]);
                    match self.weights.overwrites.get(piece.index)? {
                        Overwritten::Nothing => {
                            read_masters(weights, &state[piece.narrow(&segment.master_extra)], out);
                        }
                        // In a copy, since the weights may yet get their old bits back.
                        overwritten => {
                            let mut extra = words(&state[segment.master_extra.clone()]);
                            overwritten.clear_in(cast_slice_mut(&mut extra));
                            read_masters(
                                weights,
                                cast_slice(&extra[piece.in_segment.clone()]),
                                out,
                            );
                        }
                    }
                }
            }
            Ok(())
        })
    }

    /// A whole segment's masters, as they were before the writes since its last update.
    pub fn read_masters_before_writes(&self, index: usize, out: &mut [f32]) -> Result<()> {
        let segment = &self.plan.segments[index];
        let overwritten = self.weights.overwrites.get(index)?;
        if overwritten == Overwritten::Nothing {
            return self.read(
                segment.parameter,
                Field::Master,
                segment.elements.start,
                out,
            );
        }
        let mut extra = words(&self.lock_current(segment.page)?[segment.master_extra.clone()]);
        let mut weights = words(&self.weights.lock(segment.page)?[segment.weights.clone()]);
        overwritten.undo_in(cast_slice_mut(&mut weights), cast_slice_mut(&mut extra));
        let weights = Floats::from_bytes(Dtype::Bf16, cast_slice(&weights));
        read_masters(weights, cast_slice(&extra), out);
        Ok(())
    }

    pub fn write(
        &self,
        parameter: usize,
        field: Field,
        start: usize,
        values: &[f32],
    ) -> Result<()> {
        self.visit(parameter, start, values.len(), |piece, state, dtype| {
            let (segment, values) = (piece.segment, &values[piece.in_range.clone()]);
            match moment_in(field, segment) {
                Some((moment, bytes)) => self.kernels.write_moment(
                    self.plan.moment_format,
                    moment,
                    &mut state[bytes],
                    piece.in_segment.start,
                    values,
                ),
                None => {
                    let mut page = self.weights.lock(segment.page)?;
                    let overwritten = self.weights.overwrites.take(piece.index)?;
                    overwritten.clear_in(&mut state[segment.master_extra.clone()]);
                    let extra = &mut state[piece.narrow(&segment.master_extra)];
                    Weights::from_bytes(dtype, &mut page[piece.narrow(&segment.weights)], extra)
                        .write_masters(values);
                    self.weights.refresh_mirrors(
                        std::iter::once(segment),
                        &page,
                        &Event::done(),
                    )?;
                    self.weights.end_write(page, piece)?;
                }
            }
            Ok(())
        })
    }

    /// Gives Adagrad's sums their first value. Pages start as zeros, which suits the other moments.
    pub fn fill_fresh_sums(&self) -> Result<()> {
        let plan = &self.plan;
        if plan.fresh_moment == 0.0 {
            return Ok(());
        }
        for segment in plan.segments.iter().filter(|s| !s.exp_avg_sq.is_empty()) {
            let sums = vec![plan.fresh_moment; segment.elements.len()];
            self.write(
                segment.parameter,
                Field::ExpAvgSq,
                segment.elements.start,
                &sums,
            )?;
        }
        Ok(())
    }

    /// Visits the state pages of a range of elements.
    fn visit(
        &self,
        parameter: usize,
        start: usize,
        len: usize,
        mut visit: impl FnMut(&Piece<'_>, &mut Page<'_>, Dtype) -> Result<()>,
    ) -> Result<()> {
        self.plan.check_trainable(parameter)?;
        let spec = self.plan.parameter(parameter)?;
        if start.checked_add(len).is_none_or(|end| end > spec.elements) {
            let (name, elements) = (&spec.name, spec.elements);
            return Err(Error::Invalid(format!(
                "'{name}' has {elements} elements, not {len} from {start} on"
            )));
        }
        for piece in self.plan.pieces(parameter, start, len) {
            let mut state = self.lock_current(piece.segment.page)?;
            visit(&piece, &mut state, spec.dtype)?;
        }
        Ok(())
    }
}

/// A copy of bf16 weights or of their remainders.
fn words(bytes: &[u8]) -> Vec<u16> {
    cast_slice(bytes).to_vec()
}

/// Which moment `field` is, if any, and its bytes in the segment's page of state.
fn moment_in(field: Field, segment: &Segment) -> Option<(Moment, Range<usize>)> {
    match field {
        Field::Master => None,
        Field::ExpAvg => Some((Moment::First, segment.exp_avg.clone())),
        Field::ExpAvgSq => Some((Moment::Second, segment.exp_avg_sq.clone())),
    }
}
