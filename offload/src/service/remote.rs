//! A client's memory as the service's device. Bytes cross through slots of shared memory.
//!
//! A client may die at any moment, and a committed update must still finish. So a copy to or from
//! one that has gone does nothing, and is no error.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use offramp_gpu::{CHUNK_ALIGN_BYTES, Chunk, Device, DeviceBuffer, Error, Event, Stream};
use parking_lot::Mutex;

use super::protocol::Loan;
use super::socket::Quiet;
use crate::base::Arena;

/// Small enough to stay in the cache between its two copies.
pub(super) const SLOT_BYTES: usize = 16 * CHUNK_ALIGN_BYTES;
const SLOTS_A_CHANNEL: usize = 4;
/// One for downloads and one for uploads, since a download may wait for an upload.
pub(super) const CHANNELS: usize = 2;
pub(super) const DOWNLOADS: usize = 0;
const UPLOADS: usize = 1;
pub(super) const RING_BYTES: usize = CHANNELS * SLOTS_A_CHANNEL * SLOT_BYTES;

/// Asks the client for one copy, as four little-endian `u64`s. It answers with one byte, 0.
pub(super) struct Copy {
    pub loan: u64,
    pub offset_bytes: usize,
    pub len_bytes: usize,
    pub ring_offset_bytes: usize,
}

impl Copy {
    fn send(&self, to: &UnixStream) -> io::Result<()> {
        let sizes = [self.offset_bytes, self.len_bytes, self.ring_offset_bytes].map(|n| n as u64);
        let words = [self.loan, sizes[0], sizes[1], sizes[2]].map(u64::to_le_bytes);
        Quiet(to).write_all(words.as_flattened())
    }

    pub fn receive(mut from: &UnixStream) -> io::Result<Self> {
        let mut words = [[0; 8]; 4];
        from.read_exact(words.as_flattened_mut())?;
        let [loan, offset, len, ring_offset] = words.map(u64::from_le_bytes);
        Ok(Self {
            loan,
            offset_bytes: offset as usize,
            len_bytes: len as usize,
            ring_offset_bytes: ring_offset as usize,
        })
    }
}

/// The service's end of the way to one client's memory.
pub(super) struct Link {
    pub ring: Arena,
    /// Whoever holds a channel's lock owns its slots.
    channels: [(UnixStream, Mutex<()>); CHANNELS],
    returned: Mutex<Vec<u64>>,
    is_closed: AtomicBool,
}

/// The owner of a buffer in a client's memory, whose address is the offset within the loan.
struct Borrowed(Arc<Link>, u64);

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.0.returned.lock().push(self.1);
    }
}

impl Link {
    /// Also returns the client's ends.
    pub fn new() -> io::Result<(Arc<Self>, [UnixStream; CHANNELS])> {
        let (down, up) = (UnixStream::pair()?, UnixStream::pair()?);
        let link = Self {
            ring: Arena::create(RING_BYTES, true).map_err(io::Error::other)?,
            channels: [down.0, up.0].map(|stream| (stream, Mutex::new(()))),
            returned: Mutex::default(),
            is_closed: AtomicBool::new(false),
        };
        Ok((Arc::new(link), [down.1, up.1]))
    }

    pub fn borrow(self: &Arc<Self>, loan: Loan) -> DeviceBuffer {
        let owner = Arc::new(Borrowed(self.clone(), loan.id));
        // SAFETY: the buffer only ever goes to `Remote`, which treats its address as an offset.
        unsafe { DeviceBuffer::new(0, loan.len_bytes, Event::done(), owner) }
    }

    pub fn take_returned(&self) -> Vec<u64> {
        std::mem::take(&mut self.returned.lock())
    }

    /// Ends every copy, now and to come.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        for (stream, _) in &self.channels {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Moves `buffers` a slot at a time, with several in flight. `before` gets a slot before the
    /// client does and `after` once it is done, each with the buffer's index and the offset there.
    fn transfer(
        &self,
        channel: usize,
        buffers: Vec<DeviceBuffer>,
        mut before: impl FnMut(usize, usize, &mut [u8]),
        mut after: impl FnMut(usize, usize, &[u8]),
    ) -> io::Result<()> {
        let (stream, lock) = &self.channels[channel];
        let _slots = lock.lock();
        let mut parts = buffers.into_iter().enumerate().flat_map(|(index, buffer)| {
            let len_bytes = buffer.len_bytes();
            let starts = (0..len_bytes).step_by(SLOT_BYTES);
            starts.map(move |at| (index, at, buffer.slice(at..len_bytes.min(at + SLOT_BYTES))))
        });
        let (mut in_flight, mut sent) = (VecDeque::new(), 0);
        loop {
            let room = SLOTS_A_CHANNEL - in_flight.len();
            for (index, at, part) in parts.by_ref().take(room) {
                let ring_offset_bytes =
                    (channel * SLOTS_A_CHANNEL + sent % SLOTS_A_CHANNEL) * SLOT_BYTES;
                // SAFETY: the slot lies within the ring, we hold its channel, and no copy in flight
                // uses it. A client that writes it out of turn can spoil only its own numbers.
                let slot = unsafe {
                    std::slice::from_raw_parts_mut(
                        self.ring.as_ptr().add(ring_offset_bytes),
                        part.len_bytes(),
                    )
                };
                before(index, at, slot);
                let copy = Copy {
                    loan: borrowed(&part).1,
                    offset_bytes: part.address(),
                    len_bytes: slot.len(),
                    ring_offset_bytes,
                };
                copy.send(stream)?;
                in_flight.push_back((index, at, part, slot));
                sent += 1;
            }
            let Some((index, at, part, slot)) = in_flight.pop_front() else {
                return Ok(());
            };
            (&*stream).read_exact(&mut [0])?;
            drop(part);
            after(index, at, slot);
        }
    }
}

fn borrowed(buffer: &DeviceBuffer) -> &Borrowed {
    buffer
        .owner()
        .expect("a job's buffers are all its client's")
}

/// The device of every engine in the service.
pub(super) struct Remote;

impl Remote {
    /// An engine lets go of one client's buffers before it gets the next's, so they share a link.
    fn transfer(
        channel: usize,
        buffers: Vec<DeviceBuffer>,
        before: impl FnMut(usize, usize, &mut [u8]),
        after: impl FnMut(usize, usize, &[u8]),
    ) {
        if let Some(link) = buffers.first().map(|first| borrowed(first).0.clone())
            && link.transfer(channel, buffers, before, after).is_err()
        {
            link.close();
        }
    }
}

impl Device for Remote {
    fn allocate(&self, _len_bytes: usize) -> Result<DeviceBuffer, Error> {
        Err(Error::Failed {
            call: "allocate",
            cause: "the service cannot allocate in a client".to_owned(),
        })
    }

    fn record(&self, _stream: Stream) -> Result<Event, Error> {
        Ok(Event::done()) // The client keeps the events, with its loans.
    }

    fn download(
        &self,
        sources: Vec<DeviceBuffer>,
        sink: &mut dyn FnMut(Chunk<'_>),
    ) -> Result<(), Error> {
        let arrived = |source, offset_bytes, bytes: &[u8]| {
            sink(Chunk {
                source,
                offset_bytes,
                bytes,
            })
        };
        Self::transfer(DOWNLOADS, sources, |_, _, _| (), arrived);
        Ok(())
    }

    fn upload(&self, pieces: &[(DeviceBuffer, &[u8])]) -> Result<(), Error> {
        let targets = pieces.iter().map(|piece| piece.0.clone()).collect();
        let fill = |index: usize, at: usize, slot: &mut [u8]| {
            slot.copy_from_slice(&pieces[index].1[at..at + slot.len()]);
        };
        Self::transfer(UPLOADS, targets, fill, |_, _, _| ());
        Ok(())
    }

    fn pinned_bytes(&self) -> usize {
        0
    }
}
