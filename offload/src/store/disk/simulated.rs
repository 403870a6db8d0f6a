//! A drive in memory that misbehaves as a seed says.
//!
//! What happens to a transfer depends on the seed, its offset and how many came there before it,
//! not on which thread gets there first.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::{Storage, SwapFile};
use crate::plan::{Layout, SECTOR_BYTES};
use crate::store::Files;

/// What a drive may do beyond delays, short transfers and "try again", which must be harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fault {
    ReadError,
    WriteError,
    Full,
    TornWrite,
    /// It leaves zeros, or a stale but whole page.
    LostWrite,
    MisdirectedWrite,
    FlippedWrite,
    FlippedRead,
    Panic,
}

impl Fault {
    pub const OF_REAL_DRIVES: [Self; 8] = [
        Self::ReadError,
        Self::WriteError,
        Self::Full,
        Self::TornWrite,
        Self::LostWrite,
        Self::MisdirectedWrite,
        Self::FlippedWrite,
        Self::FlippedRead,
    ];

    /// What an error that this fault leads to must say.
    pub fn cause(self) -> &'static str {
        match self {
            Self::ReadError => "cannot read: Input/output error",
            Self::WriteError => "cannot write: Input/output error",
            Self::Full => "cannot write: No space left",
            Self::Panic => "on fire",
            _ => "checksum mismatch",
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Schedule {
    pub seed: u64,
    pub faults: Vec<Fault>,
    /// One transfer in so many suffers one of them.
    pub rarity: u32,
    pub reads: Arc<AtomicUsize>,
    pub strikes: Arc<AtomicUsize>,
}

impl Schedule {
    /// With one of a real drive's faults, which the seeds take in turn.
    pub fn with_one_fault(seed: u64, rarity: u32) -> (Self, Fault) {
        let fault = Fault::OF_REAL_DRIVES[seed as usize % Fault::OF_REAL_DRIVES.len()];
        let schedule = Self {
            seed,
            faults: vec![fault],
            rarity,
            ..Self::default()
        };
        (schedule, fault)
    }

    pub fn drive(&self, bytes: Vec<u8>) -> Box<dyn Storage> {
        Box::new(Drive {
            schedule: self.clone(),
            bytes: Mutex::new(bytes),
            visits: Mutex::default(),
        })
    }

    /// The files of `layout`, on one drive or on two.
    pub fn swap_files(&self, name: &str, layout: &Layout) -> Files {
        let file = |len_bytes| {
            let drive = self.drive(vec![0; len_bytes as usize]);
            Arc::new(SwapFile::over(drive, name.into()))
        };
        let sizes = layout.dealt_over(1 + self.seed as usize % 2).1;
        let is_needed = layout.unplaced().next().is_some();
        sizes.into_iter().filter(|_| is_needed).map(file).collect()
    }
}

struct Drive {
    schedule: Schedule,
    bytes: Mutex<Vec<u8>>,
    visits: Mutex<HashMap<(u64, bool), u64>>,
}

struct Transfer {
    len_bytes: usize,
    fault: Option<Fault>,
    random: fastrand::Rng,
}

impl Drive {
    fn admit(&self, len_bytes: usize, offset_bytes: u64, reads: bool) -> io::Result<Transfer> {
        let mut visits = self.visits.lock();
        let visit = visits
            .entry((offset_bytes, reads))
            .and_modify(|n| *n += 1)
            .or_default();
        let key = [self.schedule.seed, offset_bytes, *visit, u64::from(reads)];
        drop(visits);
        let mut random = fastrand::Rng::with_seed(super::checksum_of(bytemuck::cast_slice(&key)));
        // Transfers that started later overtake this one.
        match random.u8(..16) {
            0 => std::thread::sleep(Duration::from_micros(random.u64(..300))),
            1..6 => std::thread::yield_now(),
            _ => {}
        }
        let len_bytes = match random.u8(..8) {
            0 => return Err([Errno::INTR, Errno::AGAIN, Errno::BUSY][random.usize(..3)].into()),
            1 => random.usize(SECTOR_BYTES..=len_bytes),
            _ => len_bytes,
        };
        let Schedule { faults, rarity, .. } = &self.schedule;
        let fault = random.choice(faults).copied().filter(|fault| {
            reads == matches!(fault, Fault::ReadError | Fault::FlippedRead)
                && random.u32(..*rarity) == 0
        });
        self.schedule
            .strikes
            .fetch_add(usize::from(fault.is_some()), Relaxed);
        match fault {
            Some(Fault::ReadError | Fault::WriteError) => Err(Errno::IO.into()),
            Some(Fault::Full) => Err(Errno::NOSPC.into()),
            Some(Fault::Panic) => panic!("the drive is on fire"),
            _ => Ok(Transfer {
                len_bytes,
                fault,
                random,
            }),
        }
    }
}

impl Transfer {
    fn flip_a_bit(&mut self, bytes: &mut [u8]) {
        bytes[self.random.usize(..bytes.len())] ^= 1 << self.random.u8(..8);
    }
}

impl Storage for Drive {
    fn read(&self, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        let mut transfer = self.admit(buffer.len(), offset_bytes, true)?;
        let buffer = &mut buffer[..transfer.len_bytes];
        buffer.copy_from_slice(&self.bytes.lock()[offset_bytes as usize..][..transfer.len_bytes]);
        if transfer.fault == Some(Fault::FlippedRead) {
            transfer.flip_a_bit(buffer);
        }
        self.schedule.reads.fetch_add(1, Relaxed);
        Ok(transfer.len_bytes)
    }

    fn write(&self, buffer: &[u8], offset_bytes: u64) -> io::Result<usize> {
        let mut transfer = self.admit(buffer.len(), offset_bytes, false)?;
        let (mut bytes, len) = (self.bytes.lock(), transfer.len_bytes);
        let end = bytes.len().max(offset_bytes as usize + buffer.len());
        bytes.resize(end, 0);
        let start = match transfer.fault {
            Some(Fault::MisdirectedWrite) => {
                transfer.random.usize(..=bytes.len() - len) / SECTOR_BYTES * SECTOR_BYTES
            }
            _ => offset_bytes as usize,
        };
        let stored = &mut bytes[start..][..len];
        for (old, new) in stored
            .chunks_mut(SECTOR_BYTES)
            .zip(buffer.chunks(SECTOR_BYTES))
        {
            match transfer.fault {
                Some(Fault::LostWrite) => {}
                Some(Fault::TornWrite) if transfer.random.bool() => {}
                _ => old.copy_from_slice(&new[..old.len()]),
            }
        }
        if transfer.fault == Some(Fault::FlippedWrite) {
            transfer.flip_a_bit(stored);
        }
        Ok(len)
    }
}
