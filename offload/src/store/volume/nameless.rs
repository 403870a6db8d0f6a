//! Makes the files of swap, journals, blobs and scratch memory.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, IFlags, fallocate, ioctl_getflags, ioctl_setflags};
use rustix::io::{Errno, retry_on_intr};

use super::{Claim, Volume};
use crate::plan::SECTOR_BYTES;

impl Volume {
    /// A file of at least `len_bytes`, for which there is room while the claim lives. It has no
    /// name, so no other job can touch it and the kernel frees it however the process ends.
    ///
    /// Each of `ranks` processes makes one like it. Where the drive sets nothing aside, they
    /// cannot see each other's.
    pub fn reserve(
        &self,
        len_bytes: u64,
        ranks: u64,
    ) -> io::Result<(Arc<File>, Option<Arc<Claim>>)> {
        if self.folder.exists() && !self.folder.is_dir() {
            return Err(io::Error::other("it is a file, not a folder"));
        }
        self.backing.check()?;
        std::fs::create_dir_all(&self.folder)?;
        let file = Arc::new(tempfile::tempfile_in(&self.folder)?);
        let room = self.room();
        let check = |bytes| room.as_ref().map_or(Ok(()), |room| room.check(bytes));
        check(len_bytes)?;
        allocate(&file, len_bytes.max(SECTOR_BYTES as u64), add_flag)?;
        let claim = Claim::of(&file, len_bytes, ranks, self);
        if claim.is_some() {
            check(len_bytes.saturating_mul(ranks)).map_err(|cause| {
                io::Error::new(cause.kind(), format!("{cause}, for {ranks} ranks"))
            })?;
        }
        Ok((file, claim))
    }
}

fn add_flag(file: &File, flag: IFlags) -> rustix::io::Result<()> {
    ioctl_setflags(file, ioctl_getflags(file)? | flag)
}

fn allocate(
    file: &File,
    len_bytes: u64,
    add_flag: impl FnOnce(&File, IFlags) -> rustix::io::Result<()>,
) -> io::Result<()> {
    // Or btrfs would put each rewrite in fresh blocks, beyond those that were reserved. It takes
    // the flag only on an empty file. Other file systems refuse it or ignore it.
    let _ = add_flag(file, IFlags::NOCOW);
    let sized = match retry_on_intr(|| fallocate(file, FallocateFlags::empty(), 0, len_bytes)) {
        Err(Errno::OPNOTSUPP) => file.set_len(len_bytes),
        other => other.map_err(io::Error::from),
    };
    // Sizing it before its name goes would only put off the failure: other ranks could not open
    // it, and nothing says that a map of it is written back.
    sized.map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => io::Error::new(
            io::ErrorKind::Unsupported,
            "this file system loses track of an open file once it has no name, as a Windows drive \
             such as /mnt/c does under WSL2. Choose a folder on Linux's own disk, such as one in \
             your home folder",
        ),
        _ => cause,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copying_on_write_is_turned_off_while_the_file_is_empty_and_may_be_refused() {
        let (file, mut asked) = (tempfile::tempfile().unwrap(), None);
        let refuse = |file: &File, flag| {
            asked = Some((flag, file.metadata().unwrap().len()));
            Err(Errno::NOTTY)
        };
        allocate(&file, 8192, refuse).unwrap();
        assert_eq!(asked, Some((IFlags::NOCOW, 0)));
        assert_eq!(file.metadata().unwrap().len(), 8192);
    }
}
