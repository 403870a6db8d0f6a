//! Reading and writing a parameter's gradient and optimizer state between steps.

use std::ops::Range;

use offramp_gpu::{DeviceBuffer, Event};
use offramp_simd::{Dtype, Floats, Moment, Weights, read_masters};

use super::{Engine, Milestone};
use crate::base::{Error, Result};
use crate::optim::Field;
use crate::plan::{Piece, Segment, in_bytes};
use crate::store::Page;

/// Which moment `field` is, if any, and its bytes in the segment's page of state.
fn moment_in(field: Field, segment: &Segment) -> Option<(Moment, Range<usize>)> {
    match field {
        Field::Master => None,
        Field::ExpAvg => Some((Moment::First, segment.exp_avg.clone())),
        Field::ExpAvgSq => Some((Moment::Second, segment.exp_avg_sq.clone())),
    }
}

impl Engine {
    /// Copies the parameter's summed gradient to the device, in the plan's type for it and with
    /// the loss scale still in it. A cleared or consumed one stays readable until the next arrives.
    pub fn fetch_gradient(&self, parameter: usize, target: &DeviceBuffer) -> Result<()> {
        self.core.progress.guard(|| {
            self.check_trainable(parameter)?;
            let dtype = self.plan().gradient_dtype(parameter);
            self.check_whole(parameter, target.len_bytes(), dtype)?;
            self.core.progress.wait(Milestone::GradientsLanded)?;
            for segment in self.plan().segments_of(parameter) {
                let page = self.core.gradients.lock(segment.page)?;
                let target = target.slice(in_bytes(&segment.elements, dtype.size_bytes()));
                self.core
                    .device
                    .upload(&[(target, &page[segment.gradients.clone()])])?;
            }
            Ok(())
        })
    }

    /// Reads `field` of the elements from `start` on.
    pub fn read(
        &self,
        parameter: usize,
        field: Field,
        start: usize,
        out: &mut [f32],
    ) -> Result<()> {
        self.check_kept(field)?;
        self.for_state(parameter, start, out.len(), |piece, state, dtype| {
            let (segment, out) = (piece.segment, &mut out[piece.in_range.clone()]);
            match moment_in(field, segment) {
                Some((moment, bytes)) => self.core.kernels.read_moment(
                    self.plan().moment_format,
                    moment,
                    &state[bytes],
                    piece.in_segment.start,
                    out,
                ),
                None => {
                    let page = self.core.weights.lock(segment.page)?;
                    let weights = Floats::from_bytes(dtype, &page[piece.narrow(&segment.weights)]);
                    read_masters(weights, &state[piece.narrow(&segment.master_extra)], out);
                }
            }
            Ok(())
        })
    }

    /// Sets `field` of the elements from `start` on. Setting masters sets the weights too, also in
    /// a mirror, which the device must not be using. Compact moments are rounded to nearest, so
    /// writing what was read restores them exactly.
    pub fn write(
        &self,
        parameter: usize,
        field: Field,
        start: usize,
        values: &[f32],
    ) -> Result<()> {
        self.check_kept(field)?;
        self.for_state(parameter, start, values.len(), |piece, state, dtype| {
            let (segment, values) = (piece.segment, &values[piece.in_range.clone()]);
            match moment_in(field, segment) {
                Some((moment, bytes)) => self.core.kernels.write_moment(
                    self.plan().moment_format,
                    moment,
                    &mut state[bytes],
                    piece.in_segment.start,
                    values,
                ),
                None => {
                    let mut page = self.core.weights.lock(segment.page)?;
                    let extra = &mut state[piece.narrow(&segment.master_extra)];
                    Weights::from_bytes(dtype, &mut page[piece.narrow(&segment.weights)], extra)
                        .write_masters(values);
                    self.core
                        .refresh_mirrors(std::iter::once(segment), &page, &Event::done())?;
                    page.write_back()?;
                }
            }
            Ok(())
        })?;
        self.ledger.lock().has_master[parameter] |= field == Field::Master;
        Ok(())
    }

    /// The updates that a parameter has had, which set its bias correction.
    pub fn step_count(&self, parameter: usize) -> Result<u64> {
        self.parameter(parameter)?;
        Ok(self.ledger.lock().step_counts[parameter])
    }

    /// Restores a [`step_count`](Self::step_count).
    pub fn set_step_count(&self, parameter: usize, count: u64) -> Result<()> {
        self.parameter(parameter)?;
        self.ledger.lock().step_counts[parameter] = count;
        Ok(())
    }

    /// Runs `work`, with the parameter's type, once its update is finished.
    pub(super) fn with_finished<T>(
        &self,
        parameter: usize,
        work: impl FnOnce(Dtype) -> Result<T>,
    ) -> Result<T> {
        self.core.progress.guard(|| {
            let dtype = self.parameter(parameter)?.dtype;
            self.core.progress.wait(Milestone::Weights(parameter))?;
            work(dtype)
        })
    }

    /// Gives Adagrad's sums their first value. Pages start as zeros, which suits the other moments.
    pub(super) fn fill_fresh_sums(&self) -> Result<()> {
        let plan = self.plan();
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

    fn check_kept(&self, field: Field) -> Result<()> {
        if field == Field::Master || self.plan().moments().contains(&field) {
            return Ok(());
        }
        let optimizer = self.plan().optimizer;
        Err(Error::Invalid(format!("{optimizer} keeps no {field:?}")))
    }

    /// Visits the state pages of a range of elements, with stale remainders cleared.
    fn for_state(
        &self,
        parameter: usize,
        start: usize,
        len: usize,
        mut visit: impl FnMut(&Piece<'_>, &mut Page<'_>, Dtype) -> Result<()>,
    ) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            self.check_trainable(parameter)?;
            let spec = self.parameter(parameter)?;
            if start.checked_add(len).is_none_or(|end| end > spec.elements) {
                let (name, elements) = (&spec.name, spec.elements);
                return Err(Error::Invalid(format!(
                    "'{name}' has {elements} elements, not {len} from {start} on"
                )));
            }
            for piece in self.plan().pieces(parameter, start, len) {
                let mut state = self.core.state.lock(piece.segment.page)?;
                let mut overwritten =
                    std::mem::take(&mut *self.core.overwritten[piece.index].lock());
                if !overwritten.is_empty() {
                    overwritten.clear_in(&mut state[piece.segment.master_extra.clone()]);
                }
                visit(&piece, &mut state, dtype)?;
            }
            Ok(())
        })
    }
}
