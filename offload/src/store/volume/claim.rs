//! The room that this process's files were promised, and that no drive has set aside for them.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{SeekFrom, seek};

use super::Volume;

static CLAIMS: Mutex<Vec<Weak<Claim>>> = Mutex::new(Vec::new());

/// Counts against a pool's free space for as long as it lives.
pub(crate) struct Claim {
    pool: String,
    len_bytes: u64,
    /// The processes that each keep such a file.
    ranks: u64,
    /// Once it is closed, as a mapped file is, all of it counts.
    file: Weak<File>,
    /// How much of the file the pool holds already.
    held_bytes: fn(&File) -> u64,
}

impl Claim {
    /// None if the file's room is really set aside.
    pub(super) fn of(
        file: &Arc<File>,
        len_bytes: u64,
        ranks: u64,
        volume: &Volume,
    ) -> Option<Arc<Self>> {
        let (pool, held_bytes): (_, fn(&File) -> u64) = match volume.backing.drive() {
            Some(drive) => (&drive.pool, written_bytes),
            None => (&volume.pool, allocated_bytes),
        };
        if held_bytes(file) >= len_bytes {
            return None;
        }
        let claim = Arc::new(Self {
            pool: pool.clone(),
            len_bytes,
            ranks,
            file: Arc::downgrade(file),
            held_bytes,
        });
        let mut claims = CLAIMS.lock();
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claim));
        Some(claim)
    }

    fn open_bytes(&self) -> u64 {
        let file = self.file.upgrade();
        let held_bytes = file.map_or(0, |file| (self.held_bytes)(&file));
        (self.len_bytes.saturating_sub(held_bytes)).saturating_mul(self.ranks)
    }
}

/// What the living claims will still take of `pool`.
pub(super) fn bytes_on(pool: &str) -> u64 {
    let claims: Vec<_> = CLAIMS.lock().iter().filter_map(Weak::upgrade).collect();
    let on_pool = claims.iter().filter(|claim| claim.pool == pool);
    on_pool.fold(0, |sum, claim| sum.saturating_add(claim.open_bytes()))
}

fn allocated_bytes(file: &File) -> u64 {
    file.metadata().map_or(0, |found| found.blocks() * 512)
}

/// ext4 reports the blocks that were only allocated as holes. Nobody uses the file's position.
fn written_bytes(file: &File) -> u64 {
    let (mut sum_bytes, mut end) = (0, 0);
    while let Ok(start) = seek(file, SeekFrom::Data(end))
        && let Ok(hole) = seek(file, SeekFrom::Hole(start))
        && hole > start
    {
        sum_bytes += hole - start;
        end = hole;
    }
    sum_bytes
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::path::Path;

    use super::super::Backing;
    use super::*;

    const MIB: u64 = 1 << 20;

    /// The checkout's drive, in a pool that no other test has claims on.
    fn volume(pool: &str) -> Volume {
        Volume {
            pool: pool.to_owned(),
            ..Volume::among(&[], Path::new(env!("CARGO_MANIFEST_DIR")))
        }
    }

    #[test]
    fn a_sparse_file_counts_for_each_rank_until_it_is_written() {
        let volume = volume("sparse");
        let file = Arc::new(tempfile::tempfile_in(&volume.folder).unwrap());
        file.set_len(8 * MIB).unwrap();
        let claim = Claim::of(&file, 8 * MIB, 2, &volume);
        assert_eq!(bytes_on("sparse"), 16 * MIB);
        let refusal = volume.check_room(u64::MAX).unwrap_err().to_string();
        assert!(refusal.ends_with("other files will still take 16.0 MiB"));

        file.write_all_at(&vec![1; 8 << 20], 0).unwrap();
        assert_eq!(bytes_on("sparse"), 0);
        drop(file);
        assert_eq!(bytes_on("sparse"), 16 * MIB);
        drop(claim);
        assert_eq!(bytes_on("sparse"), 0);
    }

    #[test]
    fn a_virtual_disk_owes_the_windows_drive_what_is_allocated_and_not_written() {
        let disk = Volume {
            backing: Backing::Known(Box::new(volume("windows"))),
            ..volume("virtual")
        };
        let (file, _claim) = disk.reserve(8 * MIB, 1).unwrap();
        assert_eq!((bytes_on("windows"), bytes_on("virtual")), (8 * MIB, 0));
        for offset_bytes in [MIB, MIB, 5 * MIB] {
            file.write_all_at(&vec![1; 1 << 20], offset_bytes).unwrap();
        }
        assert_eq!(bytes_on("windows"), 6 * MIB);
        let refusal = disk.check_room(u64::MAX).unwrap_err().to_string();
        assert!(
            refusal.contains("virtual disk, less 2.0 GiB for Windows"),
            "{refusal}"
        );
    }
}
