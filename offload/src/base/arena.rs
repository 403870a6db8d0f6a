//! Large zeroed allocations.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use offramp_gpu::{Device, PinnedInPlace};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, SealFlags};

use super::{Bytes, Error, Result};

/// Zeroed, page-aligned memory on huge pages, which forked children do not inherit.
///
/// A child that did would make every later update copy each page that it writes.
pub struct Arena {
    map: ManuallyDrop<MmapRaw>,
    /// What other processes open to map it.
    file: Option<File>,
    creator_pid: u32,
    /// From its start. The rest is only addresses.
    used_bytes: AtomicUsize,
    pinning: ManuallyDrop<Mutex<Pinning>>,
    /// What uploads must still carry through the ring before it is pinned again.
    wait_bytes: AtomicU64,
}

/// Pinning costs about as much as this many passes through the ring. A pin that has ended waits for
/// as many, so that a script that ends it at every step loses little.
const PASSES_TO_PIN_AGAIN: u64 = 8;

enum Pinning {
    Possible,
    Pinned {
        _pin: PinnedInPlace,
    },
    /// After a fork, a write would move the parent to a new page, and leave the device the old one.
    NotWhileInherited,
    Never,
}

impl Arena {
    /// Maps `len_bytes`. The kernel backs them as they are first touched.
    pub fn new(len_bytes: usize) -> Result<Self> {
        Self::create(len_bytes, false)
    }

    /// If it is `shared`, a nameless file backs it, which goes with the last process that maps it.
    pub(crate) fn create(len_bytes: usize, shared: bool) -> Result<Self> {
        let map = || {
            if !shared {
                return Ok(Self::over(
                    MmapOptions::new().len(len_bytes.max(1)).map_anon()?.into(),
                    None,
                ));
            }
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = File::from(rustix::fs::memfd_create("offramp", flags)?);
            file.set_len(len_bytes.max(1) as u64)?;
            // A process that cut it short would crash all the others.
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
            Ok(Self::over(MmapRaw::map_raw(&file)?, Some(file)))
        };
        map().map_err(|cause: io::Error| {
            Error::Invalid(format!(
                "cannot reserve {} of RAM: {cause}",
                Bytes(len_bytes as u64)
            ))
        })
    }

    /// Maps another process's shared arena.
    pub(crate) fn view(file: &File) -> io::Result<Self> {
        Ok(Self::over(MmapRaw::map_raw(file)?, None))
    }

    fn over(map: MmapRaw, file: Option<File>) -> Self {
        let arena = Self {
            used_bytes: map.len().into(),
            map: ManuallyDrop::new(map),
            file,
            creator_pid: std::process::id(),
            pinning: ManuallyDrop::new(Mutex::new(Pinning::Possible)),
            wait_bytes: AtomicU64::new(0),
        };
        // Advice only changes speed, so a kernel may refuse it.
        let _ = arena.map.advise(Advice::HugePage);
        arena.set_inherited(false);
        arena
    }

    pub(crate) fn file(&self) -> Option<&File> {
        self.file.as_ref()
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.map.len()
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// Says whether children forked from now on get a copy.
    pub fn set_inherited(&self, inherited: bool) {
        if std::process::id() != self.creator_pid {
            return;
        }
        let pinning = &mut *self.pinning.lock();
        let is_waiting = self.wait_bytes.load(Relaxed) > 0;
        if inherited && (is_waiting || matches!(pinning, Pinning::Pinned { .. })) {
            let used_bytes = self.used_bytes.load(Relaxed) as u64;
            (self.wait_bytes).store(PASSES_TO_PIN_AGAIN * used_bytes, Relaxed);
        }
        match (&*pinning, inherited) {
            (Pinning::Possible | Pinning::Pinned { .. }, true) => {
                *pinning = Pinning::NotWhileInherited
            }
            (Pinning::NotWhileInherited, false) => *pinning = Pinning::Possible,
            _ => {}
        }
        let _ = self.map.advise(if inherited {
            Advice::DoFork
        } else {
            Advice::DontFork
        });
    }

    /// Lets `device` read it in place, if that is possible just now. All that is used becomes resident.
    pub(crate) fn pin_for(&self, device: &dyn Device) {
        let pinning = &mut *self.pinning.lock();
        if matches!(pinning, Pinning::Possible) && self.wait_bytes.load(Relaxed) == 0 {
            let bytes =
                std::ptr::slice_from_raw_parts(self.as_ptr(), self.used_bytes.load(Relaxed));
            // SAFETY: the pin ends before the memory is unmapped, discarded or inherited.
            let pin = unsafe { device.pin_in_place(bytes) };
            *pinning = pin.map_or(Pinning::Never, |_pin| Pinning::Pinned { _pin });
        }
    }

    pub(crate) fn count_upload(&self, len_bytes: usize) {
        let less = |wait_bytes: u64| Some(wait_bytes.saturating_sub(len_bytes as u64));
        let _ = self.wait_bytes.fetch_update(Relaxed, Relaxed, less);
    }

    pub(crate) fn unpin_for_good(&self) {
        *self.pinning.lock() = Pinning::Never;
    }

    /// Uses only the first `used_bytes`, and gives the kernel back the rest. The next upload pins
    /// those anew.
    ///
    /// # Safety
    ///
    /// No reference to the rest may be alive, and no device may be reading any of it.
    pub(crate) unsafe fn use_only(&self, used_bytes: usize) {
        let (pinning, used_bytes) = (&mut *self.pinning.lock(), used_bytes.max(1));
        if matches!(pinning, Pinning::Pinned { .. }) {
            *pinning = Pinning::Possible;
        }
        self.used_bytes.store(used_bytes, Relaxed);
        // SAFETY: the caller's promise, and the pin has ended.
        unsafe { self.give_back(used_bytes..self.len_bytes()) }
    }

    /// Gives the kernel back the memory that lies wholly within `bytes`, which then reads as zeros.
    ///
    /// # Safety
    ///
    /// No reference to those bytes may be alive.
    pub(crate) unsafe fn discard(&self, bytes: Range<usize>) {
        self.unpin_for_good();
        // SAFETY: the caller's promise, and the pin has ended.
        unsafe { self.give_back(bytes) }
    }

    /// # Safety
    ///
    /// Those bytes are neither pinned nor referred to.
    unsafe fn give_back(&self, bytes: Range<usize>) {
        let page_bytes = rustix::param::page_size();
        let start = bytes.start.next_multiple_of(page_bytes);
        let len_bytes = (bytes.end - bytes.end % page_bytes).saturating_sub(start);
        if len_bytes == 0 {
            return;
        }
        let advice = match self.file {
            Some(_) => UncheckedAdvice::Remove,
            None => UncheckedAdvice::DontNeed,
        };
        // SAFETY: the caller's promise. Only room is at stake if the kernel refuses.
        let _ = unsafe { self.map.unchecked_advise_range(advice, start, len_bytes) };
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is initialized and lives as long as `self`, borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.map.len()) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // In a forked child these addresses may have been given to something else.
        if std::process::id() == self.creator_pid {
            // SAFETY: both are dropped here only, and not used afterwards.
            unsafe {
                ManuallyDrop::drop(&mut self.pinning);
                ManuallyDrop::drop(&mut self.map);
            }
        }
    }
}

/// Counters that threads, and if they are shared then processes, see together. All start at 0.
pub(crate) struct Counters(pub Arena);

impl Counters {
    pub fn new(count: usize, shared: bool) -> Result<Self> {
        Arena::create(count * size_of::<u64>(), shared).map(Self)
    }

    pub fn at(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.0.len_bytes() / size_of::<u64>());
        // SAFETY: the cell is aligned and within the mapping, and only ever accessed atomically.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().cast::<u64>().add(index)) }
    }
}
