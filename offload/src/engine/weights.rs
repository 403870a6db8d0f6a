//! The weights on the host, their copies on the device, and a user's writes to them.
//!
//! Callers wait for a parameter's update first, and check its index and their lengths.

use std::ops::Range;
use std::sync::Arc;

use offramp_gpu::{Device, DeviceBuffer, Event};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::bus::Bus;
use super::overwrites::Overwrites;
use crate::base::{Arena, Result};
use crate::plan::{Piece, Plan, Segment, Settings, in_bytes};
use crate::store::{Page, Store};

/// The weights of one parameter within one page.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Run {
    pub page: usize,
    pub bytes: Range<usize>,
    /// Its first element.
    pub start: usize,
}

#[derive(Clone)]
pub(super) struct HostWeights {
    plan: Arc<Plan>,
    store: Arc<Store>,
    /// Whoever uses the remainders in a page of state must first apply these to them.
    pub overwrites: Arc<Overwrites>,
    /// For each parameter, the device's copy that is kept up to date.
    mirrors: Arc<[Mutex<Option<DeviceBuffer>>]>,
    bus: Bus,
    pin: Arc<Pin>,
}

/// Lets the device read an arena in place for as long as it lives.
struct Pin(Arc<Arena>);

impl HostWeights {
    pub fn new(plan: Arc<Plan>, store: Arc<Store>, bus: Bus, settings: &Settings) -> Self {
        Self {
            overwrites: Arc::new(Overwrites::new(plan.clone(), settings)),
            pin: Arc::new(Pin(store.arena().clone())),
            mirrors: plan.parameters.iter().map(|_| Mutex::default()).collect(),
            plan,
            store,
            bus,
        }
    }

    /// The same weights, in a store with other tiers.
    pub fn over(&self, store: Arc<Store>) -> Self {
        Self {
            store,
            ..self.clone()
        }
    }

    /// For those who map it, or open its file.
    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub fn lock(&self, page: usize) -> Result<Page<'_>> {
        self.store.lock(page)
    }

    pub fn runs_of(&self, parameter: usize) -> Result<Vec<Run>> {
        self.plan.parameter(parameter)?;
        let run = |segment: &Segment| Run {
            page: segment.page,
            bytes: segment.weights.clone(),
            start: segment.elements.start,
        };
        Ok(self.plan.segments_of(parameter).iter().map(run).collect())
    }

    /// Copies `runs`, which are one on disk or follow each other in RAM, to `target`.
    pub fn upload(&self, runs: &[Run], target: DeviceBuffer) -> Result<()> {
        self.bus.await_device(target.ready())?; // Before any page is held.
        let [from, to] = [&runs[0], &runs[runs.len() - 1]].map(|run| (run.page, run.bytes.clone()));
        if !self.store.is_resident(from.0) {
            return self.bus.upload(&[(target, &self.lock(from.0)?[from.1])]);
        }
        self.store.arena().count_upload(target.len_bytes());
        (self.store).read_across(from, to, |bytes| self.bus.upload(&[(target, bytes)]))
    }

    /// For whoever queues uploads. Before the first, the caller may hold the model's RAM too. No
    /// worker may call it: it waits for the device, which may wait for a rank that needs the worker.
    pub fn pin(&self) {
        self.pin.0.pin_for(self.bus.untimed());
    }

    /// None if any of the parameter's weights are on disk.
    pub fn address(&self, parameter: usize) -> Option<*mut u8> {
        let segments = self.plan.segments_of(parameter);
        let offset_bytes = segments.first().map_or(0, |first| {
            self.plan.weights.extents[first.page].start + first.weights.start
        });
        let is_resident = segments
            .iter()
            .all(|segment| self.store.is_resident(segment.page));
        is_resident.then(|| self.store.arena().as_ptr().wrapping_add(offset_bytes))
    }

    pub fn read(&self, parameter: usize, start: usize, out: &mut [u8]) -> Result<()> {
        let element_bytes = self.element_bytes(parameter);
        for piece in self
            .plan
            .pieces(parameter, start, out.len() / element_bytes)
        {
            let page = self.store.lock(piece.segment.page)?;
            out[in_bytes(&piece.in_range, element_bytes)]
                .copy_from_slice(&page[piece.narrow(&piece.segment.weights)]);
        }
        Ok(())
    }

    /// Sets the weights from element `start` on. A mirror is left as it is.
    pub fn write(
        &self,
        parameter: usize,
        start: usize,
        bytes: &[u8],
        has_remainders: bool,
    ) -> Result<()> {
        let element_bytes = self.element_bytes(parameter);
        for piece in self
            .plan
            .pieces(parameter, start, bytes.len() / element_bytes)
        {
            let mut page = self.store.lock(piece.segment.page)?;
            let new = &bytes[in_bytes(&piece.in_range, element_bytes)];
            // Writing the same bytes would only wear the drive.
            if page[piece.narrow(&piece.segment.weights)] != *new {
                let old = &mut page[piece.narrow(&piece.segment.weights)];
                if has_remainders {
                    self.overwrites
                        .note(piece.index, piece.in_segment.start, Some(old), new)?;
                }
                old.copy_from_slice(new);
            }
            self.end_write(page, &piece)?;
        }
        Ok(())
    }

    /// A model is written tensor after tensor, so a page waits in the ring for its last piece.
    /// Unless other processes share it: they read the disk.
    pub fn end_write(&self, page: Page<'_>, piece: &Piece<'_>) -> Result<()> {
        match self.plan.ends_page(piece) || self.store.arena().file().is_some() {
            true => page.write_back(),
            false => Ok(()),
        }
    }

    /// [`write`](Self::write) of the whole parameter, from a `source` that `device` reaches.
    pub fn pull(
        &self,
        parameter: usize,
        device: &dyn Device,
        source: DeviceBuffer,
        has_remainders: bool,
    ) -> Result<()> {
        let mut stored = Ok(());
        device.download(vec![source], &mut |chunk| {
            let start = chunk.offset_bytes / self.element_bytes(parameter);
            if stored.is_ok() {
                stored = self.write(parameter, start, chunk.bytes, has_remainders);
            }
        })?;
        stored
    }

    /// [`write`](Self::write) for a parameter without masters, which reaches its mirror too.
    pub fn restore(&self, parameter: usize, start: usize, bytes: &[u8]) -> Result<()> {
        self.write(parameter, start, bytes, false)?;
        let len = bytes.len() / self.element_bytes(parameter);
        for piece in self.plan.pieces(parameter, start, len) {
            let page = self.store.lock(piece.segment.page)?;
            self.refresh_mirrors(std::iter::once(piece.segment), &page, &Event::done())?;
        }
        Ok(())
    }

    /// Notes which weights differ from the bytes that were there `before`; without them, all.
    pub fn note_overwrite(&self, parameter: usize, before: Option<&[u8]>) -> Result<()> {
        let elements = self.plan.parameters[parameter].elements;
        for piece in self.plan.pieces(parameter, 0, elements) {
            let page = self.store.lock(piece.segment.page)?;
            let bytes = in_bytes(&piece.in_range, self.element_bytes(parameter));
            let (before, after) = (
                before.map(|all| &all[bytes]),
                &page[piece.segment.weights.clone()],
            );
            self.overwrites.note(piece.index, 0, before, after)?;
        }
        Ok(())
    }

    pub fn attach_mirror(&self, parameter: usize, mirror: DeviceBuffer) {
        *self.mirrors[parameter].lock() = Some(mirror);
    }

    pub fn detach_mirrors(&self) {
        self.mirrors.iter().for_each(|mirror| *mirror.lock() = None);
    }

    pub fn has_mirrors(&self) -> bool {
        self.mirrors.iter().any(|mirror| mirror.lock().is_some())
    }

    /// Copies segments of one page of weights to the device, where it keeps a copy of them.
    pub fn refresh_mirrors<'a>(
        &self,
        segments: impl Iterator<Item = &'a Segment>,
        page: &[u8],
        after: &Event,
    ) -> Result<()> {
        let copies = segments.filter_map(|segment| {
            let bytes = in_bytes(&segment.elements, self.element_bytes(segment.parameter));
            let target = self.mirrors[segment.parameter]
                .lock()
                .as_ref()?
                .slice(bytes);
            Some((target.after(after.clone()), &page[segment.weights.clone()]))
        });
        let copies: Vec<_> = copies.collect();
        if !copies.is_empty() {
            let len_bytes = copies.iter().map(|(_, bytes)| bytes.len()).sum();
            self.store.arena().count_upload(len_bytes);
            self.bus.upload(&copies)?;
        }
        Ok(())
    }

    fn element_bytes(&self, parameter: usize) -> usize {
        self.plan.parameters[parameter].dtype.size_bytes()
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.unpin_for_good(); // Tensors may keep it, and need no device.
    }
}
