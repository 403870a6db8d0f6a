//! Storage over io_uring: one call keeps all the blocks of a page in flight together.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::{IoUring, opcode, squeue, types::Fd};
use parking_lot::Mutex;

use super::Storage;

/// Smaller requests were slower than one `pread` of the whole page.
const BLOCK_BYTES: usize = 4 << 20;
const QUEUE_DEPTH: usize = 16;

pub(super) struct Uring {
    file: File,
    /// A call borrows a whole ring, so it never sees another call's completions.
    idle_rings: Mutex<Vec<IoUring>>,
}

impl Uring {
    /// Fails where the kernel or a sandbox refuses either the ring or a read through it.
    pub fn open(file: &File, sector: &mut [u8]) -> io::Result<Self> {
        let uring = Self {
            file: file.try_clone()?,
            idle_rings: Mutex::new(vec![new_ring()?]),
        };
        uring.read(sector, 0)?;
        Ok(uring)
    }

    fn take_ring(&self) -> Option<IoUring> {
        let idle = self.idle_rings.lock().pop();
        idle.or_else(|| new_ring().ok())
    }

    /// Runs `request(start, len)` for the first blocks of a buffer, and returns the length of the
    /// prefix that was moved. No request is in flight when it returns.
    ///
    /// # Safety
    /// The memory that the requests name must be valid for them throughout the call.
    unsafe fn run(
        &self,
        mut ring: IoUring,
        len_bytes: usize,
        request: impl Fn(usize, u32) -> squeue::Entry,
    ) -> io::Result<usize> {
        let blocks = len_bytes.div_ceil(BLOCK_BYTES).min(QUEUE_DEPTH);
        let block_len = |block: usize| BLOCK_BYTES.min(len_bytes - block * BLOCK_BYTES);
        for block in 0..blocks {
            let entry =
                request(block * BLOCK_BYTES, block_len(block) as u32).user_data(block as u64);
            // SAFETY: the caller keeps the memory valid, and we wait for the completion below.
            unsafe { ring.submission().push(&entry) }.expect("an idle ring has room");
        }
        let mut results = [0; QUEUE_DEPTH];
        let mut completed = 0;
        while completed < blocks {
            if let Err(cause) = ring.submit_and_wait(blocks - completed) {
                let in_flight = blocks - completed - ring.submission().len();
                if in_flight == 0 {
                    return Err(cause); // The ring goes, with the requests that it never took.
                }
                // The kernel still owns the buffer, so there is nothing to do but wait.
                std::thread::sleep(Duration::from_micros(100));
            }
            for completion in ring.completion() {
                results[completion.user_data() as usize] = completion.result();
                completed += 1;
            }
        }
        self.idle_rings.lock().push(ring);
        moved_prefix(&results[..blocks])
    }
}

/// The bytes that consecutive blocks moved without a gap. An error counts only in the first, so that
/// a kernel with room for a few requests makes progress. The next call meets one that lasts.
fn moved_prefix(results: &[i32]) -> io::Result<usize> {
    let mut moved = 0;
    for &result in results {
        match usize::try_from(result) {
            Ok(BLOCK_BYTES) => moved += BLOCK_BYTES,
            Ok(bytes) => return Ok(moved + bytes),
            Err(_) if moved > 0 => break,
            Err(_) => return Err(io::Error::from_raw_os_error(-result)),
        }
    }
    Ok(moved)
}

fn new_ring() -> io::Result<IoUring> {
    IoUring::builder().dontfork().build(QUEUE_DEPTH as u32)
}

impl Storage for Uring {
    fn read(&self, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        // A limit on locked memory or descriptors can refuse one ring more.
        let Some(ring) = self.take_ring() else {
            return self.file.read(buffer, offset_bytes);
        };
        let (file, base) = (Fd(self.file.as_raw_fd()), buffer.as_mut_ptr());
        let request = |start: usize, len| {
            opcode::Read::new(file, base.wrapping_add(start), len)
                .offset(offset_bytes + start as u64)
                .build()
        };
        // SAFETY: each request lies within `buffer`, which is borrowed exclusively for this call.
        unsafe { self.run(ring, buffer.len(), request) }
    }

    fn write(&self, buffer: &[u8], offset_bytes: u64) -> io::Result<usize> {
        let Some(ring) = self.take_ring() else {
            return self.file.write(buffer, offset_bytes);
        };
        let file = Fd(self.file.as_raw_fd());
        let request = |start: usize, len| {
            opcode::Write::new(file, buffer[start..].as_ptr(), len)
                .offset(offset_bytes + start as u64)
                .build()
        };
        // SAFETY: each request only reads from `buffer`, which is borrowed for this call.
        unsafe { self.run(ring, buffer.len(), request) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_blocks_before_a_refusal_count() {
        let (whole, again) = (BLOCK_BYTES as i32, -rustix::io::Errno::AGAIN.raw_os_error());
        assert_eq!(moved_prefix(&[whole, again, whole]).unwrap(), BLOCK_BYTES);
        assert_eq!(moved_prefix(&[whole, 5, whole]).unwrap(), BLOCK_BYTES + 5);
        let refusal = moved_prefix(&[again, whole]).unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::WouldBlock);
    }
}
