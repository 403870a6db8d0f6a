//! Which of the engine's fast paths work on this machine, and what a folder's drive can take.

use std::io::ErrorKind;
use std::path::Path;

use offramp_simd::Kernels;
use serde::Serialize;

use crate::base::machine::{cores, kernels, memory_limit_bytes};
use crate::store::{Backing, DRIVE_VARIABLE, Volume, disk};

/// What works here, and for what does not, why.
#[derive(Debug, Serialize)]
pub struct MachineSurvey {
    instruction_set: Result<&'static str, String>,
    cores: usize,
    memory_bytes: u64,
    o_direct: Result<(), String>,
    io_uring: Result<(), String>,
}

impl MachineSurvey {
    /// Tries the disk's fast paths in `folder`.
    pub fn take(folder: &Path) -> Self {
        let [o_direct, io_uring] = disk::try_fast_paths(folder);
        Self {
            instruction_set: kernels()
                .map(Kernels::name)
                .map_err(|cause| cause.to_string()),
            cores: cores(),
            memory_bytes: memory_limit_bytes(),
            o_direct,
            io_uring,
        }
    }
}

/// The file system of a folder, as a place for swap.
#[derive(Debug, Serialize)]
pub struct DriveSurvey {
    file_system: String,
    /// The same for all folders that share their free space.
    pool: String,
    is_in_ram: bool,
    free_bytes: Option<u64>,
    /// It continues a sentence such as "3 GiB are free".
    remark: String,
    /// The remedy, if the free space is that of a virtual disk whose real drive is not seen.
    doubt: Option<String>,
    /// Whether a swap file's room is really set aside; None if no file could be made.
    reserves: Option<bool>,
    /// Why no swap can be kept there, however much room it has and whoever may write to it.
    refusal: Option<String>,
}

impl DriveSurvey {
    /// Tries a small swap file in `folder`, or in the nearest of its ancestors that exists.
    pub fn take(folder: &Path) -> Self {
        const TRIED_BYTES: u64 = 1 << 20;
        let volume = Volume::of(&Volume::of(folder).existing);
        let tried = (volume.reserve(TRIED_BYTES, 1)).map(|(_, claim)| claim.is_none());
        let (reserves, room) = (tried.as_ref().ok().copied(), volume.room());
        let unsupported = tried
            .err()
            .filter(|one| one.kind() == ErrorKind::Unsupported);
        let refusal = volume.backing.check().err().or(unsupported);
        Self {
            is_in_ram: volume.is_in_ram(),
            free_bytes: room.as_ref().map(|room| room.free_bytes),
            remark: room.map(|room| room.remark).unwrap_or_default(),
            doubt: matches!(volume.backing, Backing::Unseen).then(|| {
                format!(
                    "that is the room of WSL2's virtual disk, and its Windows drive may have less; \
                     set {DRIVE_VARIABLE} to a folder on that drive"
                )
            }),
            reserves,
            refusal: refusal.map(|cause| cause.to_string()),
            file_system: volume.kind,
            pool: volume.pool,
        }
    }
}
