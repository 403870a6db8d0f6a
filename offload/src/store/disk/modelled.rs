//! Makes a folder as slow as a drive that the machine lacks, for benchmarks.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Storage;

static DRIVES: Mutex<Vec<(PathBuf, Arc<Drive>)>> = Mutex::new(Vec::new());

/// It serves one transfer at a time, in the order that they come, whichever file they are for.
struct Drive {
    read_bytes_per_second: f64,
    written_bytes_per_second: f64,
    free_at: Mutex<Instant>,
}

/// Gives these rates to the swap files that this process makes in `folder` from now on.
pub fn model_drive(folder: PathBuf, read_bytes_per_second: f64, written_bytes_per_second: f64) {
    let drive = Drive {
        read_bytes_per_second,
        written_bytes_per_second,
        free_at: Mutex::new(Instant::now()),
    };
    DRIVES.lock().push((folder, Arc::new(drive)));
}

/// `storage` itself, unless its folder is modelled.
pub(super) fn at_modelled_rates(storage: Box<dyn Storage>, folder: &Path) -> Box<dyn Storage> {
    match DRIVES.lock().iter().rfind(|(path, _)| path == folder) {
        Some((_, drive)) => Box::new(Modelled(storage, drive.clone())),
        None => storage,
    }
}

struct Modelled(Box<dyn Storage>, Arc<Drive>);

impl Drive {
    /// The real transfer runs within the modelled time.
    fn serve<T>(&self, seconds: f64, transfer: impl FnOnce() -> T) -> T {
        let mut free_at = self.free_at.lock();
        let end = Instant::now().max(*free_at) + Duration::from_secs_f64(seconds);
        *free_at = end;
        drop(free_at);
        let moved = transfer();
        std::thread::sleep(end.saturating_duration_since(Instant::now()));
        moved
    }
}

impl Storage for Modelled {
    fn read(&self, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        let seconds = buffer.len() as f64 / self.1.read_bytes_per_second;
        self.1.serve(seconds, || self.0.read(buffer, offset_bytes))
    }

    fn write(&self, buffer: &[u8], offset_bytes: u64) -> io::Result<usize> {
        let seconds = buffer.len() as f64 / self.1.written_bytes_per_second;
        self.1.serve(seconds, || self.0.write(buffer, offset_bytes))
    }
}
