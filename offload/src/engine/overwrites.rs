//! Where each segment's [`Overwritten`] waits for the next update.
//!
//! Noting a write here spares it a round trip of the state through the disk. Weights that are
//! swapped wholesale need as many bytes again, which the budget lacks, so most go to a nameless
//! file. They are seldom there for long enough to leave the page cache.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use crate::base::{Error, Result};
use crate::optim::Overwritten;
use crate::plan::{Plan, Settings};
use crate::store::Volume;

const MAX_RAM_BYTES: usize = 16 << 20;

enum Place {
    Ram(Overwritten),
    /// The bits of [`Overwritten::Many`], at the offset of the segment's weights.
    File,
}

pub(super) struct Overwrites {
    plan: Arc<Plan>,
    places: Vec<Mutex<Place>>,
    /// Of those with many changes.
    ram_bytes: AtomicUsize,
    folder: PathBuf,
    file: OnceLock<io::Result<(Arc<File>, Volume)>>,
    has_warned: OnceLock<()>,
}

/// Callers hold the segment's page of weights or of state.
impl Overwrites {
    pub fn new(plan: Arc<Plan>, settings: &Settings) -> Self {
        let folder = settings
            .folder_for_state()
            .map(|folder| folder.path.clone());
        let unwritten = |_| Mutex::new(Place::Ram(Overwritten::Nothing));
        Self {
            places: plan.segments.iter().map(unwritten).collect(),
            ram_bytes: AtomicUsize::new(0),
            // Not /tmp, which is RAM on many systems.
            folder: (folder.or_else(|| std::env::var_os("TMPDIR").map(PathBuf::from)))
                .unwrap_or_else(|| "/var/tmp".into()),
            file: OnceLock::new(),
            has_warned: OnceLock::new(),
            plan,
        }
    }

    /// Notes a write to a segment's weights from `start` on. Without `before`, all have changed.
    pub fn note(
        &self,
        segment: usize,
        start: usize,
        before: Option<&[u8]>,
        after: &[u8],
    ) -> Result<()> {
        if before == Some(after) {
            return Ok(());
        }
        let place = &mut *self.places[segment].lock();
        let (earlier, len) = (self.take_from(segment, place)?, self.len(segment));
        let now = before.map_or(Overwritten::Unknown, |before| {
            earlier.after_write(len, start, before, after)
        });
        *place = self.put(segment, now);
        Ok(())
    }

    pub fn get(&self, segment: usize) -> Result<Overwritten> {
        match &*self.places[segment].lock() {
            Place::Ram(overwritten) => Ok(overwritten.clone()),
            Place::File => self.load(segment),
        }
    }

    /// For whoever clears the remainders in the state.
    pub fn take(&self, segment: usize) -> Result<Overwritten> {
        self.take_from(segment, &mut self.places[segment].lock())
    }

    fn take_from(&self, segment: usize, place: &mut Place) -> Result<Overwritten> {
        let (offset_bytes, len_bytes) = (self.offset_bytes(segment), 2 * self.len(segment));
        match std::mem::replace(place, Place::Ram(Overwritten::Nothing)) {
            Place::Ram(overwritten) => {
                if matches!(overwritten, Overwritten::Many(_)) {
                    self.ram_bytes.fetch_sub(len_bytes, Relaxed);
                }
                Ok(overwritten)
            }
            Place::File => {
                let overwritten = self.load(segment)?;
                // It only spares the drive a write that nobody will read.
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = (self.file())
                    .map(|(file, _)| fallocate(file, hole, offset_bytes, len_bytes as u64));
                Ok(overwritten)
            }
        }
    }

    fn put(&self, segment: usize, overwritten: Overwritten) -> Place {
        let Overwritten::Many(flipped) = &overwritten else {
            return Place::Ram(overwritten);
        };
        let bytes: &[u8] = bytemuck::cast_slice(flipped);
        if self.ram_bytes.load(Relaxed) + bytes.len() > MAX_RAM_BYTES {
            let written = self.file().and_then(|(file, volume)| {
                volume.check_room(bytes.len() as u64)?;
                file.write_all_at(bytes, self.offset_bytes(segment))
            });
            match written {
                Ok(()) => return Place::File,
                Err(cause) => self.warn_once(&cause),
            }
        }
        self.ram_bytes.fetch_add(bytes.len(), Relaxed);
        Place::Ram(overwritten)
    }

    fn load(&self, segment: usize) -> Result<Overwritten> {
        let (mut flipped, offset_bytes) = (vec![0; self.len(segment)], self.offset_bytes(segment));
        let bytes = bytemuck::cast_slice_mut(&mut flipped);
        let read = (self.file()).and_then(|(file, _)| file.read_exact_at(bytes, offset_bytes));
        read.map_err(|cause| Error::Disk {
            path: self.folder.clone(),
            offset_bytes,
            cause: format!("reading which weights were overwritten: {cause}"),
        })?;
        Ok(Overwritten::Many(flipped))
    }

    fn file(&self) -> io::Result<&(Arc<File>, Volume)> {
        let file = self.file.get_or_init(|| {
            let volume = Volume::of(&self.folder);
            Ok((volume.reserve(0, 1)?.0, volume))
        });
        (file.as_ref()).map_err(|cause| io::Error::new(cause.kind(), cause.to_string()))
    }

    fn warn_once(&self, cause: &io::Error) {
        self.has_warned.get_or_init(|| {
            log::warn!(
                "the old bits of overwritten weights go to RAM, beyond the budget, since {} cannot \
                 take them: {cause}",
                self.folder.display()
            );
        });
    }

    fn len(&self, segment: usize) -> usize {
        self.plan.segments[segment].elements.len()
    }

    fn offset_bytes(&self, segment: usize) -> u64 {
        let segment = &self.plan.segments[segment];
        (self.plan.weights.extents[segment.page].start + segment.weights.start) as u64
    }
}
