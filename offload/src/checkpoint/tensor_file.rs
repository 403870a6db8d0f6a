//! One safetensors file, written and read a block at a time. Each block has a checksum.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};

use super::StoredType;
use super::folder::{Unfinished, open_regular};
use super::manifest::checksum_of;
use crate::base::{Error, Result};
use crate::store::Volume;

const BLOCK_BYTES: usize = 1 << 20;
/// The limit of every other safetensors reader.
pub(super) const MAX_HEADER_BYTES: u64 = 100_000_000;
const PREFIX_BYTES: u64 = size_of::<u64>() as u64;

/// What the manifest knows of a file.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FileRecord {
    pub(super) name: String,
    pub(super) bytes: u64,
    pub(super) checksums: Vec<String>,
}

/// A tensor's name, type and shape within a file.
pub type Outline = (String, StoredType, Vec<usize>);

/// A file on its way to its name. If it is dropped unfinished, nothing is left.
pub struct TensorWriter {
    target: Unfinished,
    /// The target is a link to an earlier file, which has had the same bytes so far.
    is_shared: bool,
    record: FileRecord,
    block: Vec<u8>,
    missing_bytes: u64,
}

impl TensorWriter {
    /// Starts a file of `tensors`. The widest types must come first, since readers need each
    /// tensor aligned.
    pub fn create(path: &Path, tensors: Vec<Outline>) -> Result<Self> {
        Self::create_or_share(path, tensors, std::iter::empty())
    }

    /// The same, but it writes nothing if the file turns out to be the same as the first of
    /// `earlier` that has its size. Bytes are compared, not checksums, so that a new checkpoint
    /// never inherits an old one's damage.
    pub(super) fn create_or_share(
        path: &Path,
        tensors: Vec<Outline>,
        mut earlier: impl Iterator<Item = PathBuf>,
    ) -> Result<Self> {
        let invalid = |cause: String| Error::Invalid(format!("{}: {cause}", path.display()));
        if !tensors.is_sorted_by(|a, b| a.1.bitsize() >= b.1.bitsize()) {
            return Err(invalid("its widest types must come first".to_owned()));
        }
        let mut end = 0;
        let infos = tensors.into_iter().map(|(name, dtype, shape)| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            let info = TensorInfo {
                dtype,
                shape,
                data_offsets: (start, end),
            };
            (name, info)
        });
        let label = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let metadata = Metadata::new(Some(label), infos.collect());
        let metadata = metadata.map_err(|cause| invalid(cause.to_string()))?;
        let mut header = serde_json::to_vec(&metadata).map_err(|c| invalid(c.to_string()))?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let bytes = PREFIX_BYTES + (header.len() + end) as u64;
        let link = earlier.find_map(|file| Unfinished::link(&file, path, bytes));
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut writer = Self {
            is_shared: link.is_some(),
            target: link.map_or_else(|| create_with_room(path, bytes), Ok)?,
            record: FileRecord {
                name: name.into_owned(),
                bytes,
                checksums: Vec::new(),
            },
            block: Vec::new(),
            missing_bytes: bytes,
        };
        writer.append(&(header.len() as u64).to_le_bytes())?;
        writer.append(&header).map(|()| writer)
    }

    /// Adds the next bytes of the tensors.
    pub fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        let left = self.missing_bytes.checked_sub(bytes.len() as u64);
        self.missing_bytes = left.ok_or_else(|| self.wrong_length())?;
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.block.len()));
            self.block.extend_from_slice(now);
            bytes = later;
            if self.block.len() == BLOCK_BYTES {
                self.write_block()?;
            }
        }
        Ok(())
    }

    /// Makes the file durable, and gives it its name.
    pub fn finish(mut self) -> Result<FileRecord> {
        if self.missing_bytes > 0 {
            return Err(self.wrong_length());
        }
        if !self.block.is_empty() {
            self.write_block()?;
        }
        self.target.finish().map(|()| self.record)
    }

    fn write_block(&mut self) -> Result<()> {
        if self.is_shared && !self.is_block_there() {
            self.stop_sharing()?;
        }
        if !self.is_shared {
            let written = self.target.file.write_all(&self.block);
            written.map_err(Error::writing(&self.target.path))?;
        }
        self.record.checksums.push(checksum_of(&self.block));
        self.block.clear();
        Ok(())
    }

    fn is_block_there(&self) -> bool {
        let start = (self.record.checksums.len() * BLOCK_BYTES) as u64;
        let mut there = vec![0; self.block.len()];
        self.target.file.read_exact_at(&mut there, start).is_ok() && there == self.block
    }

    /// Goes on in a file of its own, which gets a copy of the blocks so far.
    fn stop_sharing(&mut self) -> Result<()> {
        let mut own = create_with_room(&self.target.path, self.record.bytes)?;
        let mut block = vec![0; BLOCK_BYTES];
        let mut blocks = self.record.checksums.iter().enumerate();
        let copied = blocks.try_for_each(|(index, checksum)| {
            (self.target.file).read_exact_at(&mut block, (index * BLOCK_BYTES) as u64)?;
            match checksum_of(&block) == *checksum {
                true => own.file.write_all(&block),
                false => Err(io::Error::other("an earlier checkpoint changed meanwhile")),
            }
        });
        copied.map_err(Error::writing(&own.path))?;
        (self.target, self.is_shared) = (own, false);
        Ok(())
    }

    fn wrong_length(&self) -> Error {
        let name = &self.record.name;
        Error::Invalid(format!("the bytes for {name} do not match its tensors"))
    }
}

fn create_with_room(path: &Path, len_bytes: u64) -> Result<Unfinished> {
    let target = Unfinished::create(path)?;
    let volume = Volume::of(path.parent().unwrap_or(path));
    volume.check_room(len_bytes).map_err(Error::writing(path))?;
    Ok(target)
}

/// A file of a checkpoint. Every byte that it gives out has been held to its checksum.
pub(super) struct TensorReader {
    blocks: Blocks,
    pub metadata: Metadata,
    data_start: u64,
}

struct Blocks {
    path: PathBuf,
    file: File,
    record: FileRecord,
    held: Option<usize>,
    bytes: Vec<u8>,
}

impl TensorReader {
    pub fn open(folder: &Path, record: &FileRecord) -> Result<Self> {
        let path = folder.join(&record.name);
        let refuse = |cause: String| Error::refusing(&path, cause);
        let (file, bytes) = open_regular(&path).map_err(Error::reading(&path))?;
        if bytes != record.bytes {
            let expected = record.bytes;
            return Err(refuse(format!(
                "it is truncated or damaged: it has {bytes} bytes, not {expected}"
            )));
        }
        if bytes.div_ceil(BLOCK_BYTES as u64) != record.checksums.len() as u64 {
            return Err(refuse(
                "the manifest's checksums do not cover it".to_owned(),
            ));
        }
        let mut blocks = Blocks {
            path: path.clone(),
            file,
            record: record.clone(),
            held: None,
            bytes: Vec::new(),
        };
        let (metadata, data_start) =
            read_header(&path, bytes, &mut |at, out| blocks.read(at, out))?;
        Ok(Self {
            blocks,
            metadata,
            data_start,
        })
    }

    /// Reads from an offset such as those in `metadata`.
    pub fn read(&mut self, offset_bytes: usize, out: &mut [u8]) -> Result<()> {
        self.blocks.read(self.data_start + offset_bytes as u64, out)
    }

    /// Frees the buffer until the next read.
    pub fn rest(&mut self) {
        (self.blocks.held, self.blocks.bytes) = (None, Vec::new());
    }
}

/// The header of a file of `bytes`, checked against that size, and where the tensors start.
pub(super) fn read_header(
    path: &Path,
    bytes: u64,
    read: &mut dyn FnMut(u64, &mut [u8]) -> Result<()>,
) -> Result<(Metadata, u64)> {
    let refuse = |cause: String| Error::refusing(path, cause);
    if bytes < PREFIX_BYTES {
        return Err(refuse("it is truncated".to_owned()));
    }
    let mut prefix = [0; PREFIX_BYTES as usize];
    read(0, &mut prefix)?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > MAX_HEADER_BYTES.min(bytes - PREFIX_BYTES) {
        return Err(refuse(format!(
            "it is truncated or no safetensors file: its header claims {header_bytes} bytes"
        )));
    }
    let mut header = vec![0; header_bytes as usize];
    read(PREFIX_BYTES, &mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| refuse(format!("its header is damaged: {cause}")))?;
    let data_start = PREFIX_BYTES + header_bytes;
    if metadata.data_len() as u64 != bytes - data_start {
        return Err(refuse(
            "it is truncated or damaged: its header does not match its size".to_owned(),
        ));
    }
    Ok((metadata, data_start))
}

impl Blocks {
    fn read(&mut self, mut offset_bytes: u64, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            self.load((offset_bytes / BLOCK_BYTES as u64) as usize)?;
            let held = &self.bytes[offset_bytes as usize % BLOCK_BYTES..];
            let len = held.len().min(out.len());
            assert!(len > 0, "the header keeps every tensor within the file");
            out[..len].copy_from_slice(&held[..len]);
            (offset_bytes, out) = (offset_bytes + len as u64, &mut out[len..]);
        }
        Ok(())
    }

    fn load(&mut self, block: usize) -> Result<()> {
        if self.held == Some(block) {
            return Ok(());
        }
        self.held = None;
        let start = (block * BLOCK_BYTES) as u64;
        let len = (self.record.bytes - start).min(BLOCK_BYTES as u64);
        self.bytes.resize(len as usize, 0);
        let read = self.file.read_exact_at(&mut self.bytes, start);
        read.map_err(Error::reading(&self.path))?;
        if checksum_of(&self.bytes) != self.record.checksums[block] {
            let cause = format!("it is damaged: checksum mismatch in the {len} bytes from {start}");
            return Err(Error::refusing(&self.path, cause));
        }
        self.held = Some(block);
        Ok(())
    }
}
