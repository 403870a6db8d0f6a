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
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;
use twox_hash::XxHash3_64;

pub use self::modelled::model_drive;
use self::retry::{PATIENCE, repeat};
use crate::base::{Arena, Bytes, Error, Result};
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

pub(crate) struct SwapFile {
    storage: Box<dyn Storage>,
    pub folder: PathBuf,
    /// What other ranks open to read it.
    pub file: Option<File>,
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
}

impl SwapFile {
    /// Reserves `needed_bytes` in `folder`. The file has no name, so no other job can touch it and
    /// the kernel frees it however the process ends.
    pub fn create(folder: &SwapFolder, needed_bytes: u64) -> Result<Self> {
        let refuse = |cause: io::Error| Error::SwapFolder {
            key: folder.key.clone(),
            path: folder.path.clone(),
            needed_bytes,
            cause: cause.to_string(),
        };
        let file = reserve(folder, needed_bytes).map_err(refuse)?;
        let mut probe = Arena::new(SECTOR_BYTES)?;
        let mut fallbacks = Vec::new();
        let bypassed = bypass_page_cache(&file, probe.bytes_mut());
        if is_in_ram(&folder.path) {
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
            file: None,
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
        repeat(page.len(), PATIENCE, |done| {
            self.storage
                .read(&mut page[done..], offset_bytes + done as u64)
        })
        .map_err(|cause| self.failure(offset_bytes, format!("cannot read: {cause}")))?;
        if checksum_of(page) != checksum {
            let cause = "checksum mismatch: the drive returned other bytes than were written";
            return Err(self.failure(offset_bytes, cause.to_owned()));
        }
        Ok(())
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

/// Whether `folder`, or the nearest of its ancestors that exists, is on tmpfs or ramfs.
pub(crate) fn is_in_ram(folder: &Path) -> bool {
    const TMPFS_MAGIC: u32 = 0x0102_1994;
    const RAMFS_MAGIC: u32 = 0x8584_58f6;
    // The ancestors of a relative path must end at the working folder, not at "".
    let folder = Path::new(".").join(folder);
    let mut volumes = folder.ancestors().flat_map(rustix::fs::statfs);
    volumes
        .next()
        .is_some_and(|volume| matches!(volume.f_type as u32, TMPFS_MAGIC | RAMFS_MAGIC))
}

fn checksum_of(page: &[u8]) -> u64 {
    XxHash3_64::oneshot(page).max(1)
}

pub(crate) fn reserve(folder: &SwapFolder, needed_bytes: u64) -> io::Result<File> {
    if folder.path.exists() && !folder.path.is_dir() {
        return Err(io::Error::other("it is a file, not a folder"));
    }
    std::fs::create_dir_all(&folder.path)?;
    let file = tempfile::tempfile_in(&folder.path)?;
    check_free_space(&file, needed_bytes)?;
    let len_bytes = needed_bytes.max(SECTOR_BYTES as u64);
    match rustix::io::retry_on_intr(|| {
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len_bytes)
    }) {
        Err(Errno::OPNOTSUPP) => file.set_len(len_bytes)?,
        other => other?,
    }
    Ok(file)
}

/// Asked first, because a write that cannot fit fills the drive for everyone while it tries.
pub(crate) fn check_free_space(file: &File, needed_bytes: u64) -> io::Result<()> {
    let volume = rustix::fs::fstatvfs(file)?;
    let free_bytes = volume.f_bavail.saturating_mul(volume.f_frsize);
    if volume.f_blocks > 0 && free_bytes < needed_bytes {
        let cause = format!("no space left: only {} are free", Bytes(free_bytes));
        return Err(io::Error::new(io::ErrorKind::StorageFull, cause));
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_in_ram_if_its_nearest_ancestor_is() {
        assert!(is_in_ram(Path::new("/dev/shm")));
        assert!(is_in_ram(Path::new("/dev/shm/not/yet/made")));
        assert!(!is_in_ram(Path::new("/proc/not/yet/made")));
    }
}
