//! Reads weights where they lie, in the files that a model was loaded from.
//!
//! The files stay open and are never written, so deleting or replacing them does no harm. They have
//! no checksums, so the first read of a run counts only if its files' sizes and times are still
//! those of the load. Every later read is held to the checksum of the first.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use offramp_simd::{Dtype, Floats, FloatsMut, Kernels, Landing};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::disk::{Storage, checksum_of, read_at_least, storage_for_reading};
use super::transfers::{side_by_side, with_sectors};
use crate::base::{Error, Result, machine};
use crate::plan::{Plan, SECTOR_BYTES};

/// Of a read that no page bounds.
const CHUNK_ELEMENTS: usize = 512 << 10;

/// Where some tensors lie. The Python package spells it in JSON.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Listing {
    pub(crate) files: Vec<ListedFile>,
    /// For each tensor; None if it is in no file.
    pub(crate) origins: Vec<Option<Origin>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct ListedFile {
    /// What errors name. Another file may have that name by now.
    pub path: PathBuf,
    /// What opens it: a descriptor's entry in `/proc`.
    pub link: PathBuf,
    pub len_bytes: u64,
    pub modified_nanoseconds: i64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Origin {
    /// The type in the files, and the one that a read gives.
    pub stored: Dtype,
    pub dtype: Dtype,
    /// Whether its bytes only pass for floats, as the codes of a quantized weight do.
    pub is_packed: bool,
    /// Each a file's index, a start and an end. Back to back, they are the tensor.
    pub runs: Vec<(usize, u64, u64)>,
}

/// A [`Listing`] whose files are open.
pub struct Origins {
    kernels: Kernels,
    listing: Listing,
    files: Vec<(Arc<File>, Box<dyn Storage>)>,
    /// For each tensor, where each of its runs ends in it.
    ends: Vec<Vec<u64>>,
    /// By a tensor and its elements.
    checksums: Mutex<HashMap<(usize, Range<usize>), u64>>,
    pub(crate) read_bytes: AtomicU64,
}

impl Origins {
    /// Opens the files of `listing`.
    pub fn open(mut listing: Listing) -> Result<Self> {
        let files = listing.files.iter_mut().map(|listed| {
            let file = Arc::new(File::open(&listed.link).map_err(Error::reading(&listed.path))?);
            listed.link = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into();
            let folder = listed.path.parent().unwrap_or(Path::new(""));
            Ok((file.clone(), storage_for_reading(file, folder)?))
        });
        let ends = listing.origins.iter().map(|origin| {
            let runs = origin.iter().flat_map(|origin| &origin.runs);
            let ends = runs.scan(0, |end, (_, from, to)| {
                *end += to - from;
                Some(*end)
            });
            ends.collect()
        });
        Ok(Self {
            files: files.collect::<Result<_>>()?,
            ends: ends.collect(),
            kernels: machine::kernels()?,
            checksums: Mutex::default(),
            read_bytes: 0.into(),
            listing,
        })
    }

    #[cfg(test)]
    pub(crate) fn read_through(&mut self, file: usize, storage: Box<dyn Storage>) {
        self.files[file].1 = storage;
    }

    /// With which another process opens the same files, while these are open.
    pub(crate) fn listing(&self) -> &Listing {
        &self.listing
    }

    pub(crate) fn of(&self, tensor: usize) -> Option<&Origin> {
        self.listing.origins.get(tensor)?.as_ref()
    }

    /// Reads all of the first tensor, on several threads.
    pub fn read_first(&self, out: &mut [u8]) -> Result<()> {
        let element_bytes = self.of(0).map_or(1, |origin| origin.dtype.size_bytes());
        let chunks = out.chunks_mut(CHUNK_ELEMENTS * element_bytes).enumerate();
        let read = |(index, chunk)| self.read(0, index * CHUNK_ELEMENTS, chunk).map(|_| 0);
        side_by_side(chunks, read, &mut |_| Ok(()))
    }

    /// Gives a page of weights that was never written its values.
    pub(crate) fn fill(&self, plan: &Plan, page: usize, bytes: &mut [u8]) -> Result<()> {
        for segment in plan.segments_in(page) {
            let (tensor, out) = (segment.parameter, &mut bytes[segment.weights.clone()]);
            let Some(origin) = self.of(tensor) else {
                out.fill(0);
                continue;
            };
            if !self.read(tensor, segment.elements.start, out)? || origin.is_packed {
                continue;
            }
            // Not at start-up, which would cost a read of the whole model.
            if (self.kernels)
                .sum_of_squares(Floats::from_bytes(origin.dtype, out))
                .is_nan()
            {
                let name = &plan.parameters[tensor].name;
                let cause = format!("'{name}' has non-finite weights, so it is probably damaged");
                return Err(self.failure(tensor, segment.elements.start, cause));
            }
        }
        Ok(())
    }

    /// Reads a tensor's elements from `start` on. Returns whether they were read for the first time.
    pub(crate) fn read(&self, tensor: usize, start: usize, out: &mut [u8]) -> Result<bool> {
        let origin = self.of(tensor).expect("the caller has asked");
        let elements = start..start + out.len() / origin.dtype.size_bytes();
        if origin.stored == origin.dtype {
            self.read_stored(tensor, start, out)?;
        } else {
            let len_bytes = elements.len() * origin.stored.size_bytes();
            let mut words = vec![0u32; len_bytes.div_ceil(size_of::<u32>())];
            let stored = &mut bytemuck::cast_slice_mut(&mut words)[..len_bytes];
            self.read_stored(tensor, start, stored)?;
            let (cast, stored) = (
                FloatsMut::from_bytes(origin.dtype, out),
                Floats::from_bytes(origin.stored, stored),
            );
            self.kernels
                .accumulate(cast, stored, 1.0, Landing::Overwrite);
        }
        let (key, checksum) = ((tensor, elements), checksum_of(out));
        let first = self.checksums.lock().get(&key).copied();
        if first == Some(checksum) {
            return Ok(false);
        }
        // After the read, since a write changes the time before it changes a byte.
        let len_bytes = key.1.len() * origin.stored.size_bytes();
        for (file, _) in self.runs(tensor, start, len_bytes) {
            self.check_unchanged(file)?;
        }
        if first.is_some() {
            let cause = "checksum mismatch: it gave other bytes than before".to_owned();
            return Err(self.failure(tensor, start, cause));
        }
        self.checksums.lock().insert(key, checksum);
        Ok(true)
    }

    fn read_stored(&self, tensor: usize, start: usize, mut out: &mut [u8]) -> Result<()> {
        self.read_bytes.fetch_add(out.len() as u64, Relaxed);
        for (file, bytes) in self.runs(tensor, start, out.len()) {
            let (now, rest) = out.split_at_mut((bytes.end - bytes.start) as usize);
            if let Err(cause) = read_unaligned(&*self.files[file].1, bytes.start, now) {
                self.check_unchanged(file)?;
                return Err(self.failure_of(file, format!("cannot read: {cause}")));
            }
            out = rest;
        }
        assert!(out.is_empty(), "the runs end before their tensor");
        Ok(())
    }

    /// The files, and the bytes there, that hold `len_bytes` of a tensor from element `start` on.
    fn runs(
        &self,
        tensor: usize,
        start: usize,
        len_bytes: usize,
    ) -> impl Iterator<Item = (usize, Range<u64>)> {
        let (origin, ends) = (self.of(tensor).expect("it has one"), &self.ends[tensor]);
        let from = (start * origin.stored.size_bytes()) as u64;
        let to = from + len_bytes as u64;
        (ends.partition_point(|&end| end <= from)..ends.len()).map_while(move |at| {
            let (file, first, last) = origin.runs[at];
            let begin = ends[at] - (last - first);
            let bytes = || first + from.saturating_sub(begin)..last - ends[at].saturating_sub(to);
            (begin < to).then(|| (file, bytes()))
        })
    }

    fn check_unchanged(&self, file: usize) -> Result<()> {
        let listed = &self.listing.files[file];
        let cause = match self.files[file].0.metadata() {
            Err(cause) => format!("cannot read: {cause}"),
            Ok(now) => {
                let modified_nanoseconds = now.mtime() * 1_000_000_000 + now.mtime_nsec();
                if (now.len(), modified_nanoseconds)
                    == (listed.len_bytes, listed.modified_nanoseconds)
                {
                    return Ok(());
                }
                "it was overwritten or touched after the model was loaded from it. Load the model again".into()
            }
        };
        Err(self.failure_of(file, cause))
    }

    fn failure(&self, tensor: usize, element: usize, cause: String) -> Error {
        let (file, _) = self.runs(tensor, element, 1).next().expect("it was read");
        self.failure_of(file, cause)
    }

    fn failure_of(&self, file: usize, cause: String) -> Error {
        let path = self.listing.files[file].path.clone();
        Error::ModelFile { path, cause }
    }
}

/// `O_DIRECT` moves whole sectors, and a tensor starts anywhere.
fn read_unaligned(storage: &dyn Storage, offset_bytes: u64, out: &mut [u8]) -> io::Result<()> {
    let lead_bytes = offset_bytes as usize % SECTOR_BYTES;
    let needed_bytes = lead_bytes + out.len();
    let read = with_sectors(needed_bytes, |sectors| {
        read_at_least(
            storage,
            sectors,
            offset_bytes - lead_bytes as u64,
            needed_bytes,
        )?;
        out.copy_from_slice(&sectors[lead_bytes..needed_bytes]);
        Ok(())
    });
    read.map_err(io::Error::other)?
}
