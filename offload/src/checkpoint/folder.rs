//! A folder of checkpoints: its tags, `latest`, and the order of writes that makes a save atomic.
//!
//! A save writes files under names of its own, and then renames a manifest over the tag's last
//! one. Until that rename the old checkpoint is whole, and from it on the new one is.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::OFlags;

use super::manifest::{Contents, Model, Share};
use super::place::Place;
use crate::base::{Error, Result};

pub(super) const MANIFEST: &str = "manifest.json";
pub(crate) const LATEST: &str = "latest";
const UNFINISHED: &str = ".unfinished";
const TOKEN_DIGITS: usize = 16;
const MAX_MANIFEST_BYTES: u64 = 256 << 20;
const MAX_TAG_BYTES: u64 = 4096;

/// A save under way. If it is dropped before its commit, its files are removed.
pub struct Save {
    root: PathBuf,
    tag: String,
    updates_latest: bool,
    token: String,
    lock: File,
}

impl Save {
    /// Claims `root/tag`, and clears away what killed saves have left there.
    pub fn begin(root: &Path, tag: &str, updates_latest: bool) -> Result<Self> {
        check_tag(tag)?;
        if updates_latest && Path::new(tag).starts_with(LATEST) {
            return Err(Error::Invalid(format!(
                "the tag {tag:?} would take the place of the file that names the latest tag"
            )));
        }
        let root = std::path::absolute(root).map_err(Error::writing(root))?;
        let folder = root.join(tag);
        create_folder(&folder)?;
        let lock = File::open(&folder).map_err(Error::writing(&folder))?;
        // Some network file systems cannot lock a folder, which is no reason to save nothing.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let cause = io::Error::other("another job is saving under this tag");
            return Err(Error::writing(&folder)(cause));
        }
        let save = Self {
            root,
            tag: tag.to_owned(),
            updates_latest,
            token: new_token().map_err(Error::writing(&folder))?,
            lock,
        };
        save.sweep();
        Ok(save)
    }

    /// Where every rank's files go.
    pub fn folder(&self) -> PathBuf {
        self.root.join(&self.tag)
    }

    /// What `rank` needs to write its files.
    pub fn place(&self, rank: usize) -> Place {
        let latest = find(&self.root, None).ok().flatten();
        Place {
            folder: self.folder(),
            token: self.token.clone(),
            rank,
            earlier: latest.into_iter().chain([self.folder()]).collect(),
        }
    }

    /// Makes the ranks' files the checkpoint of this tag.
    pub fn commit(self, model: Model, mut ranks: Vec<Share>) -> Result<()> {
        ranks.iter_mut().skip(1).for_each(|r| r.optimizer = None);
        let (folder, contents) = (self.folder(), Contents { model, ranks });
        contents.check().map_err(Error::Invalid)?;
        for record in contents.files() {
            let path = folder.join(&record.name);
            if !open_regular(&path).is_ok_and(|(_, bytes)| bytes == record.bytes) {
                let cause = "the first rank cannot see it; all ranks must save to a shared folder";
                return Err(Error::writing(&path)(io::Error::other(cause)));
            }
        }
        let text = contents.to_text();
        let text = text.map_err(|cause| Error::Internal(cause.to_string()))?;
        if text.len() as u64 > MAX_MANIFEST_BYTES {
            return Err(Error::Invalid(
                "the client state is too large for the manifest; keep its bulk in tensors"
                    .to_owned(),
            ));
        }
        replace_file(&folder.join(MANIFEST), text.as_bytes())?;
        if self.updates_latest {
            replace_file(&self.root.join(LATEST), self.tag.as_bytes())?;
        }
        Ok(())
    }

    /// Removes the files of saves that the manifest does not refer to. Only room is at stake.
    fn sweep(&self) {
        let folder = self.folder();
        let manifest = read_manifest(&folder);
        let is_unused = |name: &str| match &manifest {
            _ if name.ends_with(UNFINISHED) => true,
            _ if !is_named_by_a_save(name) => false,
            Ok(contents) => contents.files().all(|record| record.name != name),
            // A manifest that cannot be read may be a newer version's, which needs its files.
            Err(_) => fs::exists(folder.join(MANIFEST)).is_ok_and(|exists| !exists),
        };
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            if entry.file_name().to_str().is_some_and(is_unused) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        // The old files go only once the manifest that replaces them is known to be on the disk.
        if self.lock.sync_all().is_ok() {
            self.sweep();
        }
        let _ = fs::remove_dir(self.folder()); // Only if it is empty.
        let _ = self.lock.unlock(); // A forked child may still hold the descriptor.
    }
}

/// A file under a passing name, which is removed unless it is finished.
pub(super) struct Unfinished {
    pub path: PathBuf,
    pub file: File,
    passing: PathBuf,
}

impl Unfinished {
    pub fn create(path: &Path) -> Result<Self> {
        let passing = passing_name(path).map_err(Error::writing(path))?;
        create_folder(parent_of(path))?;
        Ok(Self {
            path: path.to_owned(),
            file: File::create_new(&passing).map_err(Error::writing(path))?,
            passing,
        })
    }

    /// Another name for `earlier`, open only for reading. None if that has another size than
    /// `len_bytes`, or if the file system cannot link the two.
    pub fn link(earlier: &Path, path: &Path, len_bytes: u64) -> Option<Self> {
        let passing = passing_name(path).ok()?;
        fs::hard_link(earlier, &passing).ok()?;
        match open_regular(&passing) {
            Ok((file, found_bytes)) if found_bytes == len_bytes => Some(Self {
                path: path.to_owned(),
                file,
                passing,
            }),
            _ => {
                let _ = fs::remove_file(&passing);
                None
            }
        }
    }

    pub fn finish(self) -> Result<()> {
        let renamed = self.file.sync_all().and_then(|()| {
            fs::rename(&self.passing, &self.path)?;
            File::open(parent_of(&self.path))?.sync_all()
        });
        renamed.map_err(Error::writing(&self.path))
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.passing);
    }
}

fn passing_name(path: &Path) -> io::Result<PathBuf> {
    let mut passing = path.as_os_str().to_owned();
    passing.push(format!(".{}{UNFINISHED}", new_token()?));
    Ok(passing.into())
}

/// Atomic and durable.
pub(super) fn replace_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut target = Unfinished::create(path)?;
    target.file.write_all(bytes).map_err(Error::writing(path))?;
    target.finish()
}

/// The folder of `tag`, or of the latest tag, or `root` if that is a tag's folder itself.
pub(super) fn find(root: &Path, tag: Option<&str>) -> Result<Option<PathBuf>> {
    if let Some(tag) = tag {
        return check_tag(tag).map(|()| Some(root.join(tag)));
    }
    let latest = root.join(LATEST);
    match read_small(&latest, MAX_TAG_BYTES) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
            let is_tag = root.join(MANIFEST).exists() || is_foreign(root);
            Ok(is_tag.then(|| root.to_owned()))
        }
        Err(cause) => Err(Error::reading(&latest)(cause)),
        Ok(bytes) => {
            let text = String::from_utf8_lossy(&bytes);
            let tag = text.trim_start_matches('\u{feff}').trim();
            check_tag(tag).map_err(|cause| Error::refusing(&latest, cause.to_string()))?;
            Ok(Some(root.join(tag)))
        }
    }
}

/// The folder that [`Checkpoint::open`](super::Checkpoint::open) would look in, if DeepSpeed
/// saved it.
pub fn find_foreign(root: &Path, tag: Option<&str>) -> Result<Option<PathBuf>> {
    Ok(find(root, tag)?.filter(|folder| is_foreign(folder)))
}

fn is_foreign(folder: &Path) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    !folder.join(MANIFEST).exists()
        && entries.any(|entry| entry.file_name().to_string_lossy().ends_with("_states.pt"))
}

pub(super) fn read_manifest(folder: &Path) -> Result<Contents> {
    let path = folder.join(MANIFEST);
    let text = read_small(&path, MAX_MANIFEST_BYTES).map_err(Error::reading(&path))?;
    Contents::from_text(&text).map_err(|cause| Error::refusing(&path, cause))
}

/// The file and its size. A pipe or a device, which could block for ever, is refused.
pub(super) fn open_regular(path: &Path) -> io::Result<(File, u64)> {
    let never_blocks = OFlags::NONBLOCK.bits().cast_signed();
    let file = File::options()
        .read(true)
        .custom_flags(never_blocks)
        .open(path)?;
    match file.metadata()? {
        metadata if metadata.is_file() => Ok((file, metadata.len())),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

pub(super) fn read_small(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let (file, len_bytes) = open_regular(path)?;
    if len_bytes > max_bytes {
        return Err(io::Error::other(format!("it has over {max_bytes} bytes")));
    }
    let mut bytes = Vec::new();
    file.take(max_bytes).read_to_end(&mut bytes).map(|_| bytes)
}

/// Like `create_dir_all`, but what it creates survives a power cut.
fn create_folder(folder: &Path) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    create_folder(parent_of(folder))?;
    let created = fs::create_dir_all(folder);
    let synced = created.and_then(|()| File::open(parent_of(folder))?.sync_all());
    synced.map_err(Error::writing(folder))
}

fn parent_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|p| !p.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

fn check_tag(tag: &str) -> Result<()> {
    let mut parts = Path::new(tag).components();
    if !tag.is_empty() && tag == tag.trim() && parts.all(|p| matches!(p, Component::Normal(_))) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the tag {tag:?} is not the name of a folder within the checkpoint folder"
    )))
}

/// From the kernel, since forks of one process would draw the same from a generator in memory.
fn new_token() -> io::Result<String> {
    Ok(format!("{:0TOKEN_DIGITS$x}", getrandom::u64()?))
}

fn is_named_by_a_save(name: &str) -> bool {
    let parts = name
        .strip_suffix(".safetensors")
        .and_then(|stem| stem.rsplit_once('-'));
    parts.is_some_and(|(start, token)| {
        start.contains("-rank")
            && token.len() == TOKEN_DIGITS
            && token.bytes().all(|digit| digit.is_ascii_hexdigit())
    })
}
