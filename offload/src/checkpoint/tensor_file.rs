//! One safetensors file, written and read a block at a time. Each block has a checksum.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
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
const MAX_HEADER_BYTES: u64 = 100_000_000;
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
    record: FileRecord,
    block: Vec<u8>,
    missing_bytes: u64,
}

impl TensorWriter {
    /// Starts a file of `tensors`. The widest types must come first, since readers need each
    /// tensor aligned.
    pub fn create(path: &Path, tensors: Vec<Outline>) -> Result<Self> {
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
        let target = Unfinished::create(path)?;
        let volume = Volume::of(path.parent().unwrap_or(path));
        volume.check_room(bytes).map_err(Error::writing(path))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut writer = Self {
            target,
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
        let written = self.target.file.write_all(&self.block);
        written.map_err(Error::writing(&self.target.path))?;
        self.record.checksums.push(checksum_of(&self.block));
        self.block.clear();
        Ok(())
    }

    fn wrong_length(&self) -> Error {
        let name = &self.record.name;
        Error::Invalid(format!("the bytes for {name} do not match its tensors"))
    }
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
        if bytes < PREFIX_BYTES
            || bytes.div_ceil(BLOCK_BYTES as u64) != record.checksums.len() as u64
        {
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
        let mut prefix = [0; PREFIX_BYTES as usize];
        blocks.read(0, &mut prefix)?;
        let header_bytes = u64::from_le_bytes(prefix);
        if header_bytes > MAX_HEADER_BYTES.min(bytes - PREFIX_BYTES) {
            return Err(refuse(format!("its header claims {header_bytes} bytes")));
        }
        let mut header = vec![0; header_bytes as usize];
        blocks.read(PREFIX_BYTES, &mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header)
            .map_err(|cause| refuse(format!("its header is damaged: {cause}")))?;
        let data_start = PREFIX_BYTES + header_bytes;
        if metadata.data_len() as u64 != bytes - data_start {
            return Err(refuse("its header does not match its size".to_owned()));
        }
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
