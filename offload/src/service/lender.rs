//! The client's end of the shared ring: copies between it and the tensors that the service borrows.

use std::collections::HashMap;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use offramp_gpu::{Device, DeviceBuffer, Event, Host};
use parking_lot::Mutex;

use super::protocol::Loan;
use super::remote::{Copy, DOWNLOADS};
use super::socket::Quiet;
use crate::base::{Arena, Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    InRam,
    OnDevice,
    /// On the device, until it has landed.
    Gradient,
    /// On the device, and written by each step behind that step's event.
    Mirror,
}

pub(super) struct Lender {
    device: Arc<dyn Device>,
    ring: Arena,
    loans: Mutex<HashMap<u64, (DeviceBuffer, Purpose)>>,
    next_id: AtomicU64,
    /// Of the gradients on loan.
    pub gradient_bytes: AtomicUsize,
}

impl Lender {
    pub fn new(device: Arc<dyn Device>, ring: Arena) -> Self {
        Self {
            device,
            ring,
            loans: Mutex::default(),
            next_id: AtomicU64::new(0),
            gradient_bytes: AtomicUsize::new(0),
        }
    }

    pub fn lend(&self, buffer: DeviceBuffer, purpose: Purpose) -> Loan {
        let loan = Loan {
            id: self.next_id.fetch_add(1, Relaxed),
            len_bytes: buffer.len_bytes(),
            on_device: purpose != Purpose::InRam,
        };
        if purpose == Purpose::Gradient {
            self.gradient_bytes.fetch_add(loan.len_bytes, Relaxed);
        }
        self.loans.lock().insert(loan.id, (buffer, purpose));
        loan
    }

    pub fn take_back(&self, ids: &[u64]) {
        for id in ids {
            if let Some((buffer, Purpose::Gradient)) = self.loans.lock().remove(id) {
                self.gradient_bytes.fetch_sub(buffer.len_bytes(), Relaxed);
            }
        }
    }

    pub fn hold_mirrors_until(&self, weights_free: &Event) {
        for (buffer, _) in self
            .loans
            .lock()
            .values_mut()
            .filter(|loan| loan.1 == Purpose::Mirror)
        {
            *buffer = buffer.clone().after(weights_free.clone());
        }
    }

    /// Makes the copies that come over one channel, until it closes.
    pub fn serve(&self, channel: usize, stream: &UnixStream) -> Result<()> {
        while let Ok(copy) = Copy::receive(stream) {
            self.copy(channel, &copy)?;
            if Quiet(stream).write_all(&[0]).is_err() {
                break;
            }
        }
        Ok(())
    }

    fn copy(&self, channel: usize, copy: &Copy) -> Result<()> {
        let fits = |start: usize, room: usize| {
            start
                .checked_add(copy.len_bytes)
                .is_some_and(|end| end <= room)
        };
        let loan = self.loans.lock().get(&copy.loan).cloned();
        let (buffer, purpose) = loan
            .filter(|(buffer, _)| fits(copy.offset_bytes, buffer.len_bytes()))
            .filter(|_| fits(copy.ring_offset_bytes, self.ring.len_bytes()))
            .ok_or_else(|| {
                Error::Service("the service asked for memory that is not on loan".to_owned())
            })?;
        let part = buffer.slice(copy.offset_bytes..copy.offset_bytes + copy.len_bytes);
        // SAFETY: the slot lies within the ring, and is ours until we answer.
        let slot = unsafe {
            std::slice::from_raw_parts_mut(
                self.ring.as_ptr().add(copy.ring_offset_bytes),
                copy.len_bytes,
            )
        };
        let device: &dyn Device = if purpose == Purpose::InRam {
            &Host
        } else {
            &*self.device
        };
        if channel != DOWNLOADS {
            return Ok(device.upload(&[(part, slot)])?);
        }
        Ok(device.download(vec![part], &mut |chunk| {
            slot[chunk.offset_bytes..][..chunk.bytes.len()].copy_from_slice(chunk.bytes);
        })?)
    }
}
