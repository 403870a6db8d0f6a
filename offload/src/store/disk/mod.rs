//! The swap file: reserved at start-up, nameless, and read and written in whole sectors.

mod modelled;
mod retry;
#[cfg(test)]
pub(crate) mod simulated;
mod uring;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::OFlags;
use twox_hash::XxHash3_64;

pub use self::modelled::model_drive;
use self::retry::{PATIENCE, repeat};
use super::volume::{Backing, Claim, DRIVE_VARIABLE, Volume};
use crate::base::{Arena, Error, Result};
use crate::plan::{SECTOR_BYTES, SwapFolder};

/// Positioned I/O that blocks its thread. Like `pread`, a call may move only a prefix.
pub(crate) trait Storage: Send + Sync {
    fn read(&self, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize>;
    fn write(&self, buffer: &[u8], offset_bytes: u64) -> io::Result<usize>;
}

impl Storage for File {
    fn read(&self, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        self.read_at(buffer, offset_bytes)
    }

    fn write(&self, buffer: &[u8], offset_bytes: u64) -> io::Result<usize> {
        self.write_at(buffer, offset_bytes)
    }
}

impl Storage for Arc<File> {
    fn read(&self, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        self.read_at(buffer, offset_bytes)
    }

    fn write(&self, buffer: &[u8], offset_bytes: u64) -> io::Result<usize> {
        self.write_at(buffer, offset_bytes)
    }
}

/// A file in `folder` that is somebody else's, past the page cache where that works.
pub(super) fn storage_for_reading(file: Arc<File>, folder: &Path) -> Result<Box<dyn Storage>> {
    let _ = bypass_page_cache(&file, Arena::new(SECTOR_BYTES)?.bytes_mut());
    Ok(modelled::at_modelled_rates(Box::new(file), folder))
}

/// Reads into whole `sectors` until the first `needed_bytes` are there. The file may end after them.
pub(super) fn read_at_least(
    storage: &dyn Storage,
    sectors: &mut [u8],
    offset_bytes: u64,
    needed_bytes: usize,
) -> io::Result<()> {
    repeat(needed_bytes, PATIENCE, |done| {
        storage.read(&mut sectors[done..], offset_bytes + done as u64)
    })
}

pub(crate) struct SwapFile {
    storage: Box<dyn Storage>,
    /// None for a file that never grows.
    volume: Option<Volume>,
    pub folder: PathBuf,
    /// What other ranks open to read it.
    pub file: Option<Arc<File>>,
    _claim: Option<Arc<Claim>>,
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
}

impl SwapFile {
    /// Reserves `needed_bytes` in `folder`, as each of `ranks` processes does.
    pub fn create(folder: &SwapFolder, needed_bytes: u64, ranks: u64) -> Result<Self> {
        let refuse = |cause| refusal(folder, needed_bytes, &cause);
        let volume = Volume::of(&folder.path);
        let (file, claim) = volume.reserve(needed_bytes, ranks).map_err(refuse)?;
        if needed_bytes > 0 && matches!(volume.backing, Backing::Unseen) {
            log::warn!(
                "{}: {} is on WSL2's virtual disk, and the Windows drive that holds it is not \
                 mounted. Filling that drive can ruin the disk, so set {DRIVE_VARIABLE} to a \
                 folder on it",
                folder.key,
                folder.path.display()
            );
        }
        let mut probe = Arena::new(SECTOR_BYTES)?;
        let mut fallbacks = Vec::new();
        let bypassed = bypass_page_cache(&file, probe.bytes_mut());
        if volume.is_in_ram() {
            log::warn!(
                "{}: {} is on tmpfs or ramfs, so what is swapped there still takes RAM. Choose a \
                 folder on a drive",
                folder.key,
                folder.path.display()
            );
        } else if let Err(cause) = bypassed {
            fallbacks.push(format!(
                "O_DIRECT is refused ({cause}), so swap uses the page cache"
            ));
        }
        let storage: Box<dyn Storage> = match uring::Uring::open(&file, probe.bytes_mut()) {
            Ok(uring) => Box::new(uring),
            Err(cause) => {
                fallbacks.push(format!(
                    "io_uring is refused ({cause}), so swap uses plain threads"
                ));
                Box::new(file.try_clone().map_err(refuse)?)
            }
        };
        if !fallbacks.is_empty() {
            log::warn!("{}. Results are the same", fallbacks.join("; "));
        }
        let storage = modelled::at_modelled_rates(storage, &folder.path);
        Ok(Self {
            file: Some(file),
            _claim: claim,
            volume: Some(volume),
            ..Self::over(storage, folder.path.clone())
        })
    }

    /// Another rank's swap file, to read from.
    pub fn view(file: File, folder: PathBuf) -> Result<Self> {
        // Its owner has already told of a refusal.
        let _ = bypass_page_cache(&file, Arena::new(SECTOR_BYTES)?.bytes_mut());
        Ok(Self::over(Box::new(file), folder))
    }

    pub fn over(storage: Box<dyn Storage>, folder: PathBuf) -> Self {
        Self {
            storage,
            folder,
            volume: None,
            file: None,
            _claim: None,
            read_bytes: 0.into(),
            written_bytes: 0.into(),
        }
    }

    /// The same file, reached through whatever `wrap` puts around its storage.
    pub fn wrapped(self, wrap: impl FnOnce(Box<dyn Storage>) -> Box<dyn Storage>) -> Self {
        Self {
            storage: wrap(self.storage),
            ..self
        }
    }

    /// Fills `page`, and holds it to the checksum that writing it gave. A checksum of 0 stands for
    /// a page that was never written, which is all zeros.
    pub fn read(&self, page: &mut [u8], offset_bytes: u64, checksum: u64) -> Result<()> {
        if checksum == 0 {
            page.fill(0);
            return Ok(());
        }
        self.read_bytes.fetch_add(page.len() as u64, Relaxed);
        let len_bytes = page.len();
        read_at_least(&*self.storage, page, offset_bytes, len_bytes)
            .map_err(|cause| self.failure(offset_bytes, format!("cannot read: {cause}")))?;
        if checksum_of(page) != checksum {
            let cause = "checksum mismatch: the drive returned other bytes than were written";
            return Err(self.failure(offset_bytes, cause.to_owned()));
        }
        Ok(())
    }

    /// For the first write to a place that was not reserved.
    pub fn check_room(&self, len_bytes: usize, offset_bytes: u64) -> Result<()> {
        let room = (self.volume.as_ref()).map_or(Ok(()), |on| on.check_room(len_bytes as u64));
        room.map_err(|cause| self.failure(offset_bytes, format!("cannot write: {cause}")))
    }

    /// Returns the page's checksum.
    pub fn write(&self, page: &[u8], offset_bytes: u64) -> Result<u64> {
        let checksum = checksum_of(page);
        self.written_bytes.fetch_add(page.len() as u64, Relaxed);
        repeat(page.len(), PATIENCE, |done| {
            self.storage
                .write(&page[done..], offset_bytes + done as u64)
        })
        .map_err(|cause| self.failure(offset_bytes, format!("cannot write: {cause}")))?;
        Ok(checksum)
    }

    fn failure(&self, offset_bytes: u64, cause: String) -> Error {
        Error::Disk {
            path: self.folder.clone(),
            offset_bytes,
            cause,
        }
    }
}

/// Whether `O_DIRECT`, and io_uring, work for a file in `folder`.
pub(crate) fn try_fast_paths(folder: &Path) -> [std::result::Result<(), String>; 2] {
    let attempt = |use_it: fn(&File, &mut [u8]) -> io::Result<()>| {
        let file = tempfile::tempfile_in(folder)?;
        file.write_all_at(&[0; SECTOR_BYTES], 0)?;
        use_it(
            &file,
            Arena::new(SECTOR_BYTES)
                .map_err(io::Error::other)?
                .bytes_mut(),
        )
    };
    let through_uring = |file: &File, sector: &mut [u8]| uring::Uring::open(file, sector).map(drop);
    [attempt(bypass_page_cache), attempt(through_uring)]
        .map(|tried| tried.map_err(|cause| cause.to_string()))
}

fn refusal(folder: &SwapFolder, needed_bytes: u64, cause: &io::Error) -> Error {
    Error::SwapFolder {
        key: folder.key.clone(),
        path: folder.path.clone(),
        needed_bytes,
        cause: cause.to_string(),
    }
}

pub(super) fn checksum_of(page: &[u8]) -> u64 {
    XxHash3_64::oneshot(page).max(1)
}

/// Turns `O_DIRECT` on. Some file systems accept the flag and refuse the I/O, so this tries both.
fn bypass_page_cache(file: &File, sector: &mut [u8]) -> io::Result<()> {
    let flags = rustix::fs::fcntl_getfl(file)?;
    rustix::fs::fcntl_setfl(file, flags | OFlags::DIRECT)?;
    file.read_exact_at(sector, 0).or_else(|cause| {
        rustix::fs::fcntl_setfl(file, flags)?;
        Err(cause)
    })
}
