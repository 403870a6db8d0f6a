//! The host's RAM behind one allocation. It becomes resident a granule at a time, on first use,
//! so its share of the process's RSS is always known.

use std::ptr;

/// A huge page, where the system has them.
const GRANULE_BYTES: usize = 2 << 20;
/// No system has smaller pages.
const PAGE_BYTES: usize = 4096;

pub struct Backing {
    start: usize,
    len: usize,
    is_resident: Vec<bool>,
    resident_bytes: usize,
}

impl Backing {
    pub fn map(len: usize) -> Option<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping disturbs no other.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        let backing = Self {
            start: start.expose_provenance(),
            len,
            is_resident: vec![false; len.div_ceil(GRANULE_BYTES)],
            resident_bytes: 0,
        };
        // A huge page that straddled two granules would make more resident than is counted.
        let is_aligned = (backing.start | len).is_multiple_of(GRANULE_BYTES);
        backing.advise(if is_aligned {
            libc::MADV_HUGEPAGE
        } else {
            libc::MADV_NOHUGEPAGE
        });
        Some(backing)
    }

    /// A forked child has no part in a card's memory.
    pub fn keep_from_forks(&self) {
        self.advise(libc::MADV_DONTFORK);
    }

    /// Makes `len` bytes from `offset` resident, and points at them.
    pub fn reach(&mut self, offset: usize, len: usize) -> *mut u8 {
        for granule in offset / GRANULE_BYTES..(offset + len).div_ceil(GRANULE_BYTES) {
            if std::mem::replace(&mut self.is_resident[granule], true) {
                continue;
            }
            let bytes = granule * GRANULE_BYTES..self.len.min((granule + 1) * GRANULE_BYTES);
            self.resident_bytes += bytes.len();
            for page in bytes.step_by(PAGE_BYTES) {
                // SAFETY: the byte is in the mapping, and nobody has been pointed at it yet.
                unsafe { self.at(page).write_volatile(0) };
            }
        }
        self.at(offset)
    }

    pub fn resident_bytes(&self) -> usize {
        self.resident_bytes
    }

    fn at(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }

    fn advise(&self, advice: i32) {
        // SAFETY: `self` owns the mapping, and no advice given here changes its bytes.
        unsafe { libc::madvise(self.at(0).cast(), self.len, advice) };
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping.
        unsafe { libc::munmap(self.at(0).cast(), self.len) };
    }
}
