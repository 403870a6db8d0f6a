//! What checkpoints and the service need beyond masters and moments. Ranges are the caller's to check.

use offramp_gpu::Event;
use offramp_simd::{Dtype, Floats, FloatsMut, Landing};

use super::landing::Arrival;
use super::{Engine, Milestone};
use crate::base::Result;
use crate::optim::{Policy, PolicyState};
use crate::plan::{Settings, in_bytes};

impl Engine {
    pub(crate) fn policy_state(&self) -> PolicyState {
        self.ledger.lock().policy.state()
    }

    pub(crate) fn restore_policy(&self, state: &PolicyState) {
        self.ledger.lock().policy.restore(state);
    }

    /// Takes the clipping and the loss scale of `settings`, and keeps what the scale has learnt.
    pub(crate) fn adopt_policy(&self, settings: &Settings) {
        let mut policy = Policy::new(settings.gradient_clipping, settings.loss_scale.as_ref());
        policy.restore(&self.policy_state());
        self.ledger.lock().policy = policy;
    }

    /// Finishes the update, and lets go of the gradients since and of all the caller's memory.
    pub(crate) fn forget_client(&self) -> Result<()> {
        self.synchronize()?;
        self.ledger.lock().has_gradient.fill(false);
        self.core
            .mirrors
            .iter()
            .for_each(|mirror| *mirror.lock() = None);
        Ok(())
    }

    pub(crate) fn read_weights(
        &self,
        parameter: usize,
        start: usize,
        out: &mut [u8],
    ) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            let element_bytes = dtype.size_bytes();
            for piece in self
                .plan()
                .pieces(parameter, start, out.len() / element_bytes)
            {
                let page = self.core.weights.lock(piece.segment.page)?;
                out[in_bytes(&piece.in_range, element_bytes)]
                    .copy_from_slice(&page[piece.narrow(&piece.segment.weights)]);
            }
            Ok(())
        })
    }

    /// For a frozen parameter, which has no masters to set them through.
    pub(crate) fn restore_weights(
        &self,
        parameter: usize,
        start: usize,
        bytes: &[u8],
    ) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            self.store_weights(parameter, start, bytes, false)?;
            for piece in self
                .plan()
                .pieces(parameter, start, bytes.len() / dtype.size_bytes())
            {
                let page = self.core.weights.lock(piece.segment.page)?;
                self.core
                    .refresh_mirrors(std::iter::once(piece.segment), &page, &Event::done())?;
            }
            Ok(())
        })
    }

    pub(crate) fn read_gradient(
        &self,
        parameter: usize,
        start: usize,
        out: &mut [f32],
    ) -> Result<()> {
        self.core.progress.guard(|| {
            self.core.progress.wait(Milestone::GradientsLanded)?;
            let dtype = self.plan().gradient_dtype(parameter);
            for piece in self.plan().pieces(parameter, start, out.len()) {
                let page = self.core.gradients.lock(piece.segment.page)?;
                let held = Floats::from_bytes(dtype, &page[piece.narrow(&piece.segment.gradients)]);
                let out = FloatsMut::F32(&mut out[piece.in_range.clone()]);
                self.core
                    .kernels
                    .accumulate(out, held, 1.0, Landing::Overwrite);
            }
            Ok(())
        })
    }

    /// Sets a run of whole blocks of the gradient. All of its runs must be set, in order.
    pub(crate) fn restore_gradient(
        &self,
        parameter: usize,
        start: usize,
        values: &[f32],
        scale: f32,
    ) -> Result<()> {
        self.core.progress.guard(|| {
            self.ledger.lock().has_gradient[parameter] = true;
            let arrival = Arrival {
                parameter,
                dtype: Dtype::F32,
                scale,
                landing: Landing::Overwrite,
            };
            self.core.land(arrival, start, Floats::F32(values))
        })
    }
}
