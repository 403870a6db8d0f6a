//! Runs of pages on disk that are made and freed at run time: the tensors of a model that is being
//! built, saved activations, and the state of a script's own optimizer.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};

use super::Traffic;
use super::disk::SwapFile;
use super::transfers::{side_by_side, with_sectors};
use crate::base::{Error, Meters, Resource, Result, format_bytes};
use crate::plan::{SECTOR_BYTES, Settings, SwapFolder};

const PAGE_BYTES: usize = 1 << 20;
/// A further file adds a quarter to the room, within these bounds, so that there are few.
const GROWTH_BYTES: Range<u64> = 1 << 20..4 << 30;

/// The files that hold blobs. Each is reserved whole before any of it is used.
pub struct Blobs {
    folders: Vec<SwapFolder>,
    room: Mutex<Room>,
    meters: Mutex<Arc<Meters>>,
}

#[derive(Default)]
struct Room {
    /// Each with its bytes that no blob has had yet.
    files: Vec<(Arc<SwapFile>, Range<u64>)>,
    /// By their length, the places that blobs have left.
    free: HashMap<u64, Vec<Place>>,
    /// What blobs have or have had.
    taken_bytes: u64,
    /// The part of that which the user has been told of.
    announced_bytes: u64,
}

type Place = (Arc<SwapFile>, u64);

/// Bytes on disk, which start as zeros. Its place goes to the next blob of its length.
pub struct Blob {
    blobs: Arc<Blobs>,
    place: Place,
    len_bytes: usize,
    /// Of each page. A writer has the lock to itself.
    checksums: RwLock<Vec<AtomicU64>>,
}

impl Blobs {
    /// It makes no file before one is needed. There must be a folder.
    pub fn new(folders: Vec<SwapFolder>) -> Arc<Self> {
        Arc::new(Self {
            folders,
            room: Mutex::default(),
            meters: Mutex::default(),
        })
    }

    /// In the folder where these settings would put weights, which it tries; None if they stay in RAM.
    pub fn for_weights(settings: &Settings) -> Result<Option<Arc<Self>>> {
        let folder = settings.folder_for_weights();
        let tried = folder
            .map(|folder| SwapFile::create(folder, 0, 1))
            .transpose()?;
        Ok(tried
            .and(folder)
            .map(|folder| Self::new(vec![folder.clone()])))
    }

    /// Reserves room for blobs of these lengths, dealt over the drives. Each of `ranks` processes
    /// does the same.
    pub fn set_aside(&self, lengths: &[usize], ranks: u64) -> Result<()> {
        let drives = self.folders.iter().enumerate().take(lengths.len());
        let shares = drives.map(|(drive, folder)| {
            let own = lengths[drive..].iter().step_by(self.folders.len());
            let own: Vec<_> = own.map(|&len_bytes| in_sectors(len_bytes)).collect();
            Ok((SwapFile::create(folder, own.iter().sum(), ranks)?, own))
        });
        let (shares, room) = (shares.collect::<Result<Vec<_>>>()?, &mut *self.room.lock());
        for (file, lengths) in shares {
            room.files.push((Arc::new(file), 0..lengths.iter().sum()));
            for len_bytes in lengths {
                let place = room.cut(room.files.len() - 1, len_bytes);
                room.free.entry(len_bytes).or_default().push(place);
            }
        }
        Ok(())
    }

    /// A new blob. Fails if the drive has no room for it.
    pub fn make(self: &Arc<Self>, len_bytes: usize) -> Result<Blob> {
        let (room, needed_bytes) = (&mut *self.room.lock(), in_sectors(len_bytes));
        let place = match room.free.get_mut(&needed_bytes).and_then(Vec::pop) {
            Some(place) => place,
            None => {
                let fits = |(_, rest): &(_, Range<u64>)| rest.end - rest.start >= needed_bytes;
                let file = room.files.iter().position(fits);
                let file = file.map_or_else(|| self.grow(room, needed_bytes), Ok)?;
                room.cut(file, needed_bytes)
            }
        };
        let pages = len_bytes.div_ceil(PAGE_BYTES);
        Ok(Blob {
            blobs: self.clone(),
            place,
            len_bytes,
            checksums: RwLock::new(
                std::iter::repeat_with(AtomicU64::default)
                    .take(pages)
                    .collect(),
            ),
        })
    }

    /// Returns the index of a new file.
    fn grow(&self, room: &mut Room, needed_bytes: u64) -> Result<usize> {
        let folder = &self.folders[room.files.len() % self.folders.len()];
        let ample_bytes = (room.taken_bytes / 4).clamp(GROWTH_BYTES.start, GROWTH_BYTES.end);
        let create = |len_bytes| {
            Ok((
                Arc::new(SwapFile::create(folder, len_bytes, 1)?),
                0..len_bytes,
            ))
        };
        // At least two, or the files of a few large blobs would be as many.
        let file: Result<_> = create(
            ample_bytes
                .next_multiple_of(needed_bytes.max(1))
                .max(2 * needed_bytes),
        );
        room.files.push(file.or_else(|_| create(needed_bytes))?);
        Ok(room.files.len() - 1)
    }

    /// The room that blobs have or have had, or that was set aside for them.
    pub fn taken_bytes(&self) -> u64 {
        self.room.lock().taken_bytes
    }

    /// A line on the room that `what` has taken since the last one, if it has taken any.
    pub fn announcement(&self, what: &str) -> Option<String> {
        let room = &mut *self.room.lock();
        let told_bytes = std::mem::replace(&mut room.announced_bytes, room.taken_bytes);
        (room.taken_bytes > told_bytes).then(|| {
            let folders: Vec<_> = (self.folders.iter())
                .map(|one| one.path.to_string_lossy())
                .collect();
            format!(
                "{}{} on disk in {} hold {what}",
                format_bytes((room.taken_bytes - told_bytes) as f64),
                if told_bytes > 0 { " more" } else { "" },
                folders.join(", "),
            )
        })
    }

    /// What has moved so far.
    pub fn traffic(&self) -> Traffic {
        Traffic::of(self.room.lock().files.iter().map(|(file, _)| file))
    }

    /// From now on, transfers count as the disk's time in `meters`.
    pub(crate) fn report_to(&self, meters: Arc<Meters>) {
        *self.meters.lock() = meters;
    }
}

impl Room {
    fn cut(&mut self, file: usize, len_bytes: u64) -> Place {
        let (file, rest) = &mut self.files[file];
        rest.start += len_bytes;
        self.taken_bytes += len_bytes;
        (file.clone(), rest.start - len_bytes)
    }
}

impl Blob {
    /// Stores `bytes`, several pages at a time.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        let checksums = self.checksums.write();
        self.transfer(
            bytes.len(),
            bytes.chunks(PAGE_BYTES),
            |page, chunk, sectors| {
                sectors[..chunk.len()].copy_from_slice(chunk);
                let checksum = self.place.0.write(sectors, self.offset_bytes(page))?;
                checksums[page].store(checksum, Relaxed);
                Ok(())
            },
        )
    }

    /// Fills `bytes`, several pages at a time.
    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        let checksums = self.checksums.read();
        self.transfer(
            bytes.len(),
            bytes.chunks_mut(PAGE_BYTES),
            |page, chunk, sectors| {
                let checksum = checksums[page].load(Relaxed);
                self.place
                    .0
                    .read(sectors, self.offset_bytes(page), checksum)?;
                chunk.copy_from_slice(&sectors[..chunk.len()]);
                Ok(())
            },
        )
    }

    fn transfer<T: AsRef<[u8]>>(
        &self,
        len_bytes: usize,
        chunks: impl ExactSizeIterator<Item = T> + Send,
        move_page: impl Fn(usize, T, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        if len_bytes != self.len_bytes {
            let cause = format!("{len_bytes} bytes for a place of {}", self.len_bytes);
            return Err(Error::Invalid(cause));
        }
        let through_sectors = |(page, chunk): (usize, T)| {
            with_sectors(chunk.as_ref().len(), |sectors| {
                move_page(page, chunk, sectors)
            })?
            .map(|()| 0)
        };
        let meters = self.blobs.meters.lock().clone();
        meters.time(Resource::Disk, 0, || {
            side_by_side(chunks.enumerate(), through_sectors, &mut |_| Ok(()))
        })
    }

    fn offset_bytes(&self, page: usize) -> u64 {
        self.place.1 + (page * PAGE_BYTES) as u64
    }
}

impl Drop for Blob {
    fn drop(&mut self) {
        let free = &mut self.blobs.room.lock().free;
        (free.entry(in_sectors(self.len_bytes)).or_default()).push(self.place.clone());
    }
}

fn in_sectors(len_bytes: usize) -> u64 {
    len_bytes.next_multiple_of(SECTOR_BYTES) as u64
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::store::disk::simulated::{Fault, Schedule};

    const LENGTHS: [usize; 3] = [2 * PAGE_BYTES + 5, 4097, 0];

    fn contents(len_bytes: usize, turn: u8) -> Vec<u8> {
        let period: Vec<_> = (0..251).map(|at: u8| at.wrapping_add(turn)).collect();
        period.repeat(len_bytes.div_ceil(period.len()))[..len_bytes].to_vec()
    }

    /// Whether blobs that reuse each other's places start as zeros, and give back what they got.
    fn are_faithful(blobs: &Arc<Blobs>) -> Result<bool> {
        let mut is_right = true;
        for turn in 0..2 {
            let made = LENGTHS.map(|len_bytes| blobs.make(len_bytes).unwrap());
            for blob in &made {
                let mut bytes = vec![1; blob.len_bytes];
                blob.read(&mut bytes)?;
                is_right &= bytes == vec![0; blob.len_bytes];
                blob.write(&contents(blob.len_bytes, turn))?;
            }
            for blob in &made {
                let mut bytes = vec![0; blob.len_bytes];
                blob.read(&mut bytes)?;
                is_right &= bytes == contents(blob.len_bytes, turn);
            }
        }
        Ok(is_right)
    }

    #[test]
    fn places_that_were_set_aside_or_left_are_used_again() {
        let folder = tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR")).unwrap();
        for planned in [&LENGTHS[..], &[]] {
            let blobs = Blobs::new(
                ["a", "b"]
                    .map(|name| SwapFolder::new(folder.path().join(name)))
                    .into(),
            );
            blobs.set_aside(planned, 1).unwrap();
            assert!(are_faithful(&blobs).unwrap());
            let size_bytes: u64 = LENGTHS.map(in_sectors).iter().sum();
            assert_eq!(blobs.taken_bytes(), size_bytes);
            assert_eq!(blobs.traffic().written_bytes, 2 * size_bytes);
            assert!(blobs.set_aside(&[1 << 60], 1).is_err() && blobs.make(1 << 60).is_err());
        }
    }

    #[test]
    fn a_fault_schedule_over_blobs_ends_in_the_same_bits_or_in_an_error() {
        let schedules =
            std::env::var("OFFRAMP_SCHEDULES").map_or(120, |text| text.parse().unwrap());
        let (mut clean, mut caught) = (0, HashSet::new());
        for seed in 0..schedules {
            let (schedule, fault) = Schedule::with_one_fault(seed, 12);
            let (blobs, len_bytes) = (Blobs::new(Vec::new()), 3 * PAGE_BYTES);
            let file = SwapFile::over(schedule.drive(vec![0; len_bytes]), "drive".into());
            blobs
                .room
                .lock()
                .files
                .push((Arc::new(file), 0..len_bytes as u64));
            match are_faithful(&blobs) {
                Ok(is_right) => {
                    assert!(is_right, "schedule {seed} is silently wrong");
                    clean += 1;
                }
                Err(error) => {
                    assert!(
                        error.to_string().contains(fault.cause()),
                        "schedule {seed}: {error}"
                    );
                    caught.insert(fault);
                }
            }
        }
        assert_eq!(caught.len(), Fault::OF_REAL_DRIVES.len(), "{caught:?}");
        assert!(clean > schedules / 4);
    }
}
