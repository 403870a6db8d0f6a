//! The file system that a folder lies on, and how much can really be written there.
//!
//! `statvfs` alone says too much in two cases. Where `fallocate` only makes a sparse file, as on
//! ZFS, our files have yet to take their room. And WSL2's ext4 is a file on a Windows drive, which
//! grows only as it is written. So each such file leaves a [`Claim`], which counts as taken.

mod claim;
mod nameless;
mod wsl;

use std::io;
use std::path::{Path, PathBuf};

pub(crate) use self::claim::Claim;
pub(crate) use self::wsl::{Backing, DRIVE_VARIABLE};
use crate::base::machine::mounts::{self, Mount};
use crate::base::{Bytes, format_bytes};

/// Windows needs room for its page file, and a virtual disk that cannot grow gets damaged.
const LEFT_TO_WINDOWS_BYTES: u64 = 2 << 30;

/// The file system of a folder, which need not exist yet.
pub(crate) struct Volume {
    folder: PathBuf,
    /// The folder, or the nearest of its ancestors that exists.
    pub existing: PathBuf,
    /// Its type, such as "ext4".
    pub kind: String,
    /// The same for all folders that share their free space.
    pub pool: String,
    pub backing: Backing,
}

/// What can still be written.
pub(crate) struct Room {
    pub free_bytes: u64,
    /// Why that is not what `df` shows. It continues a sentence such as "3 GiB are free".
    pub remark: String,
}

impl Volume {
    pub fn of(folder: &Path) -> Self {
        let mounts = mounts::all(Path::new("/"));
        let mut volume = Self::among(&mounts, folder);
        volume.backing = wsl::backing_of(&volume, &mounts, &wsl::Machine::this());
        volume
    }

    /// Without a look at what lies behind it.
    fn among(mounts: &[Mount], folder: &Path) -> Self {
        // The ancestors of a relative path must end at the working folder, not at "".
        let anchored = Path::new(".").join(folder);
        let existing = (anchored.ancestors().flat_map(Path::canonicalize).next())
            .unwrap_or_else(|| folder.to_owned());
        // Of equals this takes the last, which hides those mounted before it.
        let mount = (mounts.iter())
            .filter(|mount| existing.starts_with(&mount.point))
            .max_by_key(|mount| mount.point.components().count());
        let pool = mount.map_or("", |mount| match &*mount.kind {
            "zfs" => mount.source.split('/').next().unwrap_or_default(),
            _ => &mount.device,
        });
        Self {
            folder: folder.to_owned(),
            kind: mount.map_or("unknown", |mount| &mount.kind).to_owned(),
            pool: pool.to_owned(),
            backing: Backing::Itself,
            existing,
        }
    }

    pub fn is_in_ram(&self) -> bool {
        matches!(&*self.kind, "tmpfs" | "ramfs" | "devtmpfs")
    }

    /// None if the file system does not say.
    pub fn room(&self) -> Option<Room> {
        let stated = rustix::fs::statvfs(&self.existing).ok();
        let own = stated.filter(|stated| stated.f_blocks > 0).map(|stated| {
            let claimed_bytes = claim::bytes_on(&self.pool);
            let stated_bytes = stated.f_bavail.saturating_mul(stated.f_frsize);
            Room {
                free_bytes: stated_bytes.saturating_sub(claimed_bytes),
                remark: match claimed_bytes {
                    0 => String::new(),
                    _ => format!(
                        ", since the job's other files will still take {}",
                        format_bytes(claimed_bytes as f64)
                    ),
                },
            }
        });
        let behind = self.backing.drive().and_then(|drive| {
            let room = drive.room()?;
            Some(Room {
                free_bytes: room.free_bytes.saturating_sub(LEFT_TO_WINDOWS_BYTES),
                remark: format!(
                    " on {} ({}, less {} for Windows){}",
                    drive.folder.display(),
                    self.backing.role(),
                    format_bytes(LEFT_TO_WINDOWS_BYTES as f64),
                    room.remark
                ),
            })
        });
        own.into_iter()
            .chain(behind)
            .min_by_key(|room| room.free_bytes)
    }

    /// Asked first, because a write that cannot fit fills the drive for everyone while it tries.
    pub fn check_room(&self, needed_bytes: u64) -> io::Result<()> {
        (self.room()).map_or(Ok(()), |room| room.check(needed_bytes))
    }
}

impl Room {
    fn check(&self, needed_bytes: u64) -> io::Result<()> {
        if needed_bytes <= self.free_bytes {
            return Ok(());
        }
        let (free, remark) = (Bytes(self.free_bytes), &self.remark);
        let cause = format!("no space left: only {free} are free{remark}");
        Err(io::Error::new(io::ErrorKind::StorageFull, cause))
    }
}

/// The bytes that can really be written in `folder`; None if its file system does not say.
pub fn free_bytes(folder: &Path) -> Option<u64> {
    Some(Volume::of(folder).room()?.free_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_in_ram_if_its_nearest_ancestor_is() {
        let is_in_ram = |folder| Volume::of(Path::new(folder)).is_in_ram();
        assert!(is_in_ram("/dev/shm"));
        assert!(is_in_ram("/dev/shm/not/yet/made"));
        assert!(!is_in_ram("/proc/not/yet/made"));
    }

    #[test]
    fn the_datasets_of_one_zfs_pool_share_their_room() {
        let mounts = mounts::parse(
            "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
             2 1 0:50 / /usr rw - zfs tank/programs rw\n\
             3 1 0:51 / /etc rw - zfs tank/settings rw\n\
             4 1 0:52 / /proc rw - zfs fast rw",
        );
        let pools = ["/usr/bin", "/etc/not/yet/made", "/proc", "/dev"]
            .map(|folder| Volume::among(&mounts, Path::new(folder)).pool);
        assert_eq!(pools, ["tank", "tank", "fast", "8:1"]);
    }
}
