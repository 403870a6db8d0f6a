//! The caller's own memory, pinned where it is, so that uploads from it need no ring.

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use super::context::Context;
use super::in_flight::InFlight;
use super::ring::Lane;
use super::spare::{self, Counted};
use super::transfer;
use crate::{DeviceBuffer, Error};

/// The addresses that are pinned. An upload holds the lock, so that they stay so under its copies.
#[derive(Clone, Default)]
pub(super) struct PinnedRanges(Arc<RwLock<Vec<Range<usize>>>>);

/// Keeps memory pinned. Dropping it waits for the uploads that are under way.
pub struct PinnedInPlace {
    context: Arc<Context>,
    ranges: PinnedRanges,
    addresses: Range<usize>,
    _counted: Counted,
}

impl PinnedRanges {
    /// # Safety
    ///
    /// That of [`Device::pin_in_place`](crate::Device::pin_in_place).
    pub unsafe fn pin(&self, context: &Arc<Context>, bytes: *const [u8]) -> Option<PinnedInPlace> {
        let (register, _) = context.library.registration?;
        let pinned = spare::hold(context, bytes.len()).and_then(|_spare| {
            // SAFETY: the caller keeps the memory mapped.
            let status = context.bound(|| unsafe { register(bytes as *mut _, bytes.len(), 0) })?;
            context.library.check("cuMemHostRegister_v2", status)
        });
        if let Err(refusal) = pinned {
            log::info!("weights are uploaded through the pinned ring: {refusal}");
            return None;
        }
        let start = bytes.cast::<u8>().expose_provenance();
        let addresses = start..start + bytes.len();
        (self.0.write().unwrap_or_else(PoisonError::into_inner)).push(addresses.clone());
        Some(PinnedInPlace {
            context: context.clone(),
            ranges: self.clone(),
            addresses,
            _counted: Counted::new(bytes.len()),
        })
    }

    /// Copies straight from the pieces if all of them are pinned, and else through the lane's slots.
    pub fn upload(&self, lane: &Lane, pieces: &[(DeviceBuffer, &[u8])]) -> Result<(), Error> {
        let ranges = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let is_pinned = |bytes: &[u8]| {
            let Range { start, end } = bytes.as_ptr_range();
            let holds =
                |range: &Range<usize>| range.start <= start.addr() && end.addr() <= range.end;
            !bytes.is_empty() && ranges.iter().any(holds)
        };
        if !pieces.iter().all(|(_, bytes)| is_pinned(bytes)) {
            drop(ranges);
            return transfer::upload(lane, pieces);
        }
        let targets: Vec<_> = pieces.iter().map(|(target, _)| target.clone()).collect();
        let mut copies = InFlight::new(&lane.stream, targets);
        for (target, bytes) in pieces {
            lane.stream.wait_for(target)?;
            // SAFETY: `copies` holds the target, and ends before the bytes' borrow and the lock do.
            unsafe { lane.stream.copy_from_host(bytes.as_ptr(), target) }?;
        }
        copies.seal()?;
        copies.wait()
    }
}

impl Drop for PinnedInPlace {
    fn drop(&mut self) {
        let mut ranges = (self.ranges.0.write()).unwrap_or_else(PoisonError::into_inner);
        ranges.retain(|range| *range != self.addresses);
        if let Some((_, unregister)) = self.context.library.registration {
            // SAFETY: `pin` registered this address, and the lock shows that no copy reads it.
            let _ = (self.context).bound(|| unsafe { unregister(self.addresses.start as *mut _) });
        }
    }
}
