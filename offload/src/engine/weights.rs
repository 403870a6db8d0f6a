//! How weights get into the engine, and how a user's writes to them are told.

use offramp_gpu::{Device, DeviceBuffer};
use offramp_simd::Dtype;

use super::Engine;
use crate::base::{Arena, Result};
use crate::plan::in_bytes;

impl Engine {
    /// Keeps `mirror`, which already holds the parameter's weights, up to date after each step.
    pub fn attach_mirror(&self, parameter: usize, mirror: DeviceBuffer) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            self.check_whole(parameter, mirror.len_bytes(), dtype)?;
            *self.core.mirrors[parameter].lock() = Some(mirror);
            Ok(())
        })
    }

    /// Takes the weights in `source`, on the device, as the parameter's. Masters keep their extra
    /// precision wherever the weight stays the same.
    pub fn pull_weights(&self, parameter: usize, source: DeviceBuffer) -> Result<()> {
        self.pull_weights_from(&*self.core.device, parameter, source)
    }

    pub(crate) fn pull_weights_from(
        &self,
        device: &dyn Device,
        parameter: usize,
        source: DeviceBuffer,
    ) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            self.check_whole(parameter, source.len_bytes(), dtype)?;
            let has_remainders = self.has_remainders(parameter);
            let mut stored = Ok(());
            device.download(vec![source], &mut |chunk| {
                let start = chunk.offset_bytes / dtype.size_bytes();
                stored = stored.clone().and_then(|()| {
                    self.store_weights(parameter, start, chunk.bytes, has_remainders)
                });
            })?;
            stored
        })
    }

    /// [`pull_weights`](Self::pull_weights) from host memory. A mirror is left as it is.
    pub fn write_weights(&self, parameter: usize, weights: &[u8]) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            self.check_whole(parameter, weights.len(), dtype)?;
            self.store_weights(parameter, 0, weights, self.has_remainders(parameter))
        })
    }

    /// The address of a parameter's weights in RAM, where the update writes them in place; None if
    /// any are on disk. It is valid for the engine's life.
    ///
    /// Touch them only between [`Milestone::Weights`] and the next step, and report a write with
    /// [`note_overwrite`](Self::note_overwrite).
    pub fn weights_address(&self, parameter: usize) -> Result<Option<*mut u8>> {
        self.parameter(parameter)?;
        let (segments, store) = (self.plan().segments_of(parameter), &self.core.weights);
        let offset_bytes = segments.first().map_or(0, |s| {
            self.plan().weights.extents[s.page].start + s.weights.start
        });
        let is_resident = segments
            .iter()
            .all(|segment| store.is_resident(segment.page));
        Ok(is_resident.then(|| store.arena().as_ptr().wrapping_add(offset_bytes)))
    }

    pub(crate) fn weights_arena(&self) -> &Arena {
        self.core.weights.arena()
    }

    /// Reports a write through [`weights_address`](Self::weights_address), with the bytes that
    /// were there `before`. Without them, every weight counts as changed.
    pub fn note_overwrite(&self, parameter: usize, before: Option<&[u8]>) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            before.map_or(Ok(()), |before| {
                self.check_whole(parameter, before.len(), dtype)
            })?;
            if !self.has_remainders(parameter) {
                return Ok(());
            }
            for piece in self
                .plan()
                .pieces(parameter, 0, self.parameter(parameter)?.elements)
            {
                let page = self.core.weights.lock(piece.segment.page)?;
                let before =
                    before.map(|before| &before[in_bytes(&piece.in_range, dtype.size_bytes())]);
                self.core.overwritten[piece.index].lock().note(
                    0,
                    before,
                    &page[piece.segment.weights.clone()],
                );
            }
            Ok(())
        })
    }

    fn has_remainders(&self, parameter: usize) -> bool {
        self.plan().parameters[parameter].dtype == Dtype::Bf16
            && self.ledger.lock().has_master[parameter]
    }

    pub(super) fn store_weights(
        &self,
        parameter: usize,
        start: usize,
        bytes: &[u8],
        has_remainders: bool,
    ) -> Result<()> {
        let element_bytes = self.plan().parameters[parameter].dtype.size_bytes();
        for piece in self
            .plan()
            .pieces(parameter, start, bytes.len() / element_bytes)
        {
            let mut page = self.core.weights.lock(piece.segment.page)?;
            let new = &bytes[in_bytes(&piece.in_range, element_bytes)];
            if page[piece.narrow(&piece.segment.weights)] == *new {
                continue; // Writing it would only wear the drive.
            }
            let old = &mut page[piece.narrow(&piece.segment.weights)];
            if has_remainders {
                self.core.overwritten[piece.index].lock().note(
                    piece.in_segment.start,
                    Some(old),
                    new,
                );
            }
            old.copy_from_slice(new);
            page.write_back()?; // Other ranks read the disk, not this ring.
        }
        Ok(())
    }
}
