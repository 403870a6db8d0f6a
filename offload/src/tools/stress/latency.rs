//! Times the transfers of a drive.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use serde::Serialize;

use crate::store::disk::Storage;

/// The transfers in one direction. Percentiles are rounded up, by at most 9%.
#[derive(Debug, Default, Serialize)]
pub struct Latencies {
    /// The bytes moved.
    pub bytes: u64,
    /// The median.
    pub p50_ms: f64,
    /// The 99th percentile.
    pub p99_ms: f64,
    /// The 99.9th percentile.
    pub p999_ms: f64,
    /// The slowest.
    pub max_ms: f64,
}

/// Storage that times its reads and its writes.
pub(super) struct Timed(pub Box<dyn Storage>, pub Arc<[Histogram; 2]>);

impl Storage for Timed {
    fn read(&self, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        self.1[0].time(|| self.0.read(buffer, offset_bytes))
    }

    fn write(&self, buffer: &[u8], offset_bytes: u64) -> io::Result<usize> {
        self.1[1].time(|| self.0.write(buffer, offset_bytes))
    }
}

const BUCKETS_PER_DOUBLING: f64 = 8.0;

/// Counts of transfers by the logarithm of their microseconds.
pub(super) struct Histogram {
    buckets: [AtomicU64; 256],
    pub bytes: AtomicU64,
}

impl Histogram {
    pub fn new() -> Self {
        Self {
            buckets: std::array::from_fn(|_| AtomicU64::new(0)),
            bytes: AtomicU64::new(0),
        }
    }

    fn time(&self, transfer: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
        let start = Instant::now();
        let moved = transfer()?;
        let bucket = ((start.elapsed().as_secs_f64() * 1e6).log2() * BUCKETS_PER_DOUBLING).ceil();
        self.buckets[(bucket as usize).min(self.buckets.len() - 1)].fetch_add(1, Relaxed);
        self.bytes.fetch_add(moved as u64, Relaxed);
        Ok(moved)
    }

    pub fn summary(&self) -> Latencies {
        let counts = self.buckets.iter().map(|bucket| bucket.load(Relaxed));
        let total: u64 = counts.clone().sum();
        let percentile_ms = |share: f64| {
            let (wanted, mut seen) = ((total as f64 * share).ceil() as u64, 0);
            let bucket = counts.clone().position(|count| {
                seen += count;
                seen >= wanted
            });
            (bucket.unwrap_or(0) as f64 / BUCKETS_PER_DOUBLING).exp2() / 1e3
        };
        Latencies {
            bytes: self.bytes.load(Relaxed),
            p50_ms: percentile_ms(0.5),
            p99_ms: percentile_ms(0.99),
            p999_ms: percentile_ms(0.999),
            max_ms: percentile_ms(1.0),
        }
    }
}
