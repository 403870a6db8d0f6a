//! Lets the device's own work decide whether an upload may overwrite a buffer.
//!
//! The uploading thread reads the flag once that work is over. A copy that the caller queued behind
//! the work would hold up the gradients, with which it shares a copy engine, or be held up by them.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};

use super::in_flight::InFlight;
use super::ring::Lane;
use super::stream::OwnStream;
use crate::{DeviceBuffer, Error};

const UNREAD: u8 = 0;
const CLEAR: u8 = 1;
const SET: u8 = 2;

/// See [`DeviceBuffer::unless`].
pub(crate) struct Veto {
    pub flag: DeviceBuffer,
    /// The address of the report. The lock lets one of a buffer's uploads read for all.
    pub report: Mutex<usize>,
}

impl Veto {
    /// Borrows a slot of `lane`, whose own stream goes on meanwhile.
    pub(super) fn is_set(&self, lane: &Lane, stream: &Arc<OwnStream>) -> Result<bool, Error> {
        let address = self.report.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: by the contract of `unless`, the flag's owner keeps the report alive.
        let report = unsafe { AtomicU8::from_ptr(std::ptr::with_exposed_provenance_mut(*address)) };
        if report.load(SeqCst) == UNREAD {
            self.flag.ready().wait()?;
            let slot = lane.take(true)?.expect("it has waited for one");
            let place = slot.at(0);
            let mut copy = InFlight::new(stream, (slot, self.flag.clone()));
            // SAFETY: `copy` holds the flag and the slot.
            let queued = unsafe { stream.copy_to_host(&self.flag, place) };
            (queued.and_then(|()| copy.seal()).and_then(|_| copy.wait())).inspect_err(|_| {
                copy.settle().unwrap_or_else(|error| lane.close(error));
            })?;
            // SAFETY: the copy has filled this byte, and the slot is still ours.
            let is_set = unsafe { place.read() } != 0;
            report.store(if is_set { SET } else { CLEAR }, SeqCst);
        }
        Ok(report.load(SeqCst) == SET)
    }
}
