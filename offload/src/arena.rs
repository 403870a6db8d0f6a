//! Large zeroed allocations.

use std::mem::ManuallyDrop;

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::error::{Bytes, Error, Result};

/// Zeroed, page-aligned memory on huge pages, which forked children do not inherit.
///
/// A child that did would make every later update copy each page that it writes.
#[derive(Debug)]
pub struct Arena {
    map: ManuallyDrop<MmapRaw>,
    creator_pid: u32,
}

impl Arena {
    /// Maps `len_bytes`. The kernel backs them as they are first touched.
    pub fn new(len_bytes: usize) -> Result<Self> {
        let map = MmapOptions::new()
            .len(len_bytes.max(1))
            .map_anon()
            .map_err(|cause| {
                Error::Invalid(format!(
                    "cannot reserve {} of RAM: {cause}",
                    Bytes(len_bytes as u64)
                ))
            })?;
        let arena = Self {
            map: ManuallyDrop::new(map.into()),
            creator_pid: std::process::id(),
        };
        // Advice only changes speed, so a kernel may refuse it.
        let _ = arena.map.advise(Advice::HugePage);
        arena.set_inherited(false);
        Ok(arena)
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// Says whether children forked from now on get a copy.
    pub fn set_inherited(&self, inherited: bool) {
        let _ = self.map.advise(if inherited {
            Advice::DoFork
        } else {
            Advice::DontFork
        });
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is initialized and lives as long as `self`. Arenas that are written
        // through `as_ptr` are never read through this.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.map.len()) }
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
            // SAFETY: the map is dropped here only, and not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.map) }
        }
    }
}
