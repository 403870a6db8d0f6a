//! When work would start and end at the modelled rates, and the trace of it.
//!
//! Time is the wall clock's, in seconds. It never decides which bytes a piece of work sees, only
//! how long the host sleeps when it waits.

use std::ffi::CStr;
use std::ops::Range;

use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Kernel,
    Upload,
    Download,
    DeviceCopy,
    Collective,
    Wait,
}

/// A piece of work, as far as its cost and its name go.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub kind: Kind,
    pub what: &'a str,
    pub bytes: usize,
    /// Floating-point operations.
    pub operations: f64,
}

impl<'a> Task<'a> {
    pub fn new(kind: Kind, what: &'a str, bytes: usize) -> Self {
        Self {
            kind,
            what,
            bytes,
            operations: 0.0,
        }
    }

    /// What to call it in the report of a race.
    pub fn name(&self) -> &'a str {
        match self.kind {
            Kind::Upload => "an upload",
            Kind::Download => "a download",
            _ => self.what,
        }
    }
}

/// In both of these a rate of zero means no limit.
#[derive(Default)]
pub struct Bus {
    pub bytes_per_second: f64,
    pub latency_seconds: f64,
}

#[derive(Default)]
pub struct Compute {
    pub launch_seconds: f64,
    pub operations_per_second: f64,
    pub bytes_per_second: f64,
    pub skips_matmuls: bool,
}

#[derive(Default)]
pub struct Timing {
    pub bus: Bus,
    pub compute: Compute,
    /// Each direction has one copy engine, which all streams share.
    uploads_end: f64,
    downloads_end: f64,
    /// The fields of `simulated_card.Row`.
    pub trace: Option<Vec<Value>>,
}

impl Timing {
    /// When `task` ends, if it is queued now on a stream that is busy until `stream_end`.
    pub fn book(&mut self, task: Task<'_>, stream: usize, stream_end: f64) -> f64 {
        let (queued, seconds) = (now(), self.seconds(task));
        let engine_end = match task.kind {
            Kind::Upload => &mut self.uploads_end,
            Kind::Download => &mut self.downloads_end,
            _ => &mut 0.0,
        };
        let start = queued.max(stream_end).max(*engine_end);
        *engine_end = start + seconds;
        self.note(task, stream, queued, start..start + seconds);
        start + seconds
    }

    fn seconds(&self, task: Task<'_>) -> f64 {
        let at = |amount: f64, rate: f64| if rate > 0.0 { amount / rate } else { 0.0 };
        let (Self { bus, compute, .. }, bytes) = (self, task.bytes as f64);
        match task.kind {
            Kind::Kernel | Kind::DeviceCopy => {
                compute.launch_seconds
                    + at(task.operations, compute.operations_per_second)
                    + at(bytes, compute.bytes_per_second)
            }
            _ => bus.latency_seconds + at(bytes, bus.bytes_per_second),
        }
    }

    pub fn note(&mut self, task: Task<'_>, stream: usize, queued: f64, running: Range<f64>) {
        let Some(trace) = &mut self.trace else {
            return;
        };
        let kind = match task.kind {
            Kind::Kernel => "kernel",
            Kind::Upload => "h2d",
            Kind::Download => "d2h",
            Kind::DeviceCopy => "d2d",
            Kind::Collective => "collective",
            Kind::Wait => "wait",
        };
        trace.push(json!({
            "kind": kind, "what": task.what, "stream": stream, "thread": thread_name(),
            "queued": queued, "start": running.start, "end": running.end, "bytes": task.bytes,
        }));
    }
}

/// The clock of Python's `time.monotonic`.
pub fn now() -> f64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the output is a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}

/// The system's name for this thread, since Rust knows only those that it started itself.
fn thread_name() -> String {
    let mut name = [0_u8; 16];
    // SAFETY: a name takes at most 16 bytes, its terminator included. The other calls only ask.
    let is_main = unsafe {
        libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr());
        libc::gettid() == libc::getpid()
    };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    if is_main {
        "main".into()
    } else {
        name.to_string_lossy().into()
    }
}
