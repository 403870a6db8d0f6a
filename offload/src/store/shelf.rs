//! Keeps tensors on disk that no plan has a place for: those of a model that is being built, saved
//! activations, and the state of a script's own optimizer.

use parking_lot::Mutex;

use super::disk::{SwapFile, refusal};
use super::volume::Volume;
use crate::base::{Arena, Error, Result};
use crate::plan::{SECTOR_BYTES, Settings, SwapFolder};

const PAGE_BYTES: usize = 4 << 20;

/// A swap file that grows.
pub struct Shelf {
    file: SwapFile,
    folder: SwapFolder,
    volume: Volume,
    /// An aligned page to go through, and the end of the file.
    cursor: Mutex<(Arena, u64)>,
}

/// A tensor's place on a [`Shelf`].
pub struct Shelved {
    offset_bytes: u64,
    len_bytes: usize,
    checksums: Vec<u64>,
}

impl Shelf {
    /// A shelf in the folder where these settings would put weights; None if they stay in RAM.
    pub fn open(settings: &Settings) -> Result<Option<Self>> {
        settings.folder_for_weights().map(Self::new).transpose()
    }

    /// A shelf in `folder`.
    pub fn new(folder: &SwapFolder) -> Result<Self> {
        Ok(Self {
            file: SwapFile::create(folder, 0, 1)?,
            folder: folder.clone(),
            volume: Volume::of(&folder.path),
            cursor: Mutex::new((Arena::new(PAGE_BYTES)?, 0)),
        })
    }

    /// Sets `len_bytes` aside, which read as zeros.
    pub fn reserve(&self, len_bytes: usize) -> Shelved {
        let (_, end) = &mut *self.cursor.lock();
        let offset_bytes = *end;
        *end += len_bytes.next_multiple_of(SECTOR_BYTES) as u64;
        Shelved {
            offset_bytes,
            len_bytes,
            checksums: vec![0; len_bytes.div_ceil(PAGE_BYTES)],
        }
    }

    /// Stores `bytes` in `place`.
    pub fn write(&self, place: &mut Shelved, bytes: &[u8]) -> Result<()> {
        place.check(bytes.len())?;
        // A place takes its room as it is first written.
        if place.checksums.contains(&0) {
            let needed_bytes = bytes.len() as u64;
            let room = self.volume.check_room(needed_bytes);
            room.map_err(|cause| refusal(&self.folder, needed_bytes, &cause))?;
        }
        let (buffer, _) = &mut *self.cursor.lock();
        for (index, chunk) in bytes.chunks(PAGE_BYTES).enumerate() {
            let page = &mut buffer.bytes_mut()[..chunk.len().next_multiple_of(SECTOR_BYTES)];
            page[..chunk.len()].copy_from_slice(chunk);
            place.checksums[index] = self.file.write(page, place.page_offset(index))?;
        }
        Ok(())
    }

    /// Reads `place` into `bytes`.
    pub fn read(&self, place: &Shelved, bytes: &mut [u8]) -> Result<()> {
        place.check(bytes.len())?;
        let (buffer, _) = &mut *self.cursor.lock();
        for (index, chunk) in bytes.chunks_mut(PAGE_BYTES).enumerate() {
            let page = &mut buffer.bytes_mut()[..chunk.len().next_multiple_of(SECTOR_BYTES)];
            self.file
                .read(page, place.page_offset(index), place.checksums[index])?;
            chunk.copy_from_slice(&page[..chunk.len()]);
        }
        Ok(())
    }
}

impl Shelved {
    fn page_offset(&self, index: usize) -> u64 {
        self.offset_bytes + (index * PAGE_BYTES) as u64
    }

    fn check(&self, len_bytes: usize) -> Result<()> {
        match len_bytes == self.len_bytes {
            true => Ok(()),
            false => Err(Error::Invalid(format!(
                "{len_bytes} bytes for a place of {}",
                self.len_bytes
            ))),
        }
    }
}
