//! Where time goes: how long each resource was busy, and which of them the caller waited for.

use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// A caller that never collects the timeline must not run out of memory for it.
const MAX_SPANS: usize = 1 << 20;

/// Something that a step can be short of.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    /// Reading and writing the swap files.
    Disk,
    /// The optimizer's arithmetic.
    Update,
    /// Copying weights to the device.
    Upload,
    /// Copying gradients from the device, and adding them up.
    Download,
}

const RESOURCES: [Resource; 4] = [
    Resource::Disk,
    Resource::Update,
    Resource::Upload,
    Resource::Download,
];

/// What a resource has done so far.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    /// The time in which at least one thread was using it.
    pub busy_seconds: f64,
    /// The time in which the caller waited, and this was the busiest resource.
    pub stalled_seconds: f64,
    /// The bytes that went through it.
    pub bytes: u64,
}

/// A time of work on a resource, or of the caller waiting for it, on the system's monotonic clock.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Span {
    resource: Resource,
    is_stall: bool,
    start_seconds: f64,
    end_seconds: f64,
}

#[derive(Default)]
struct Meter {
    usage: Usage,
    users: usize,
    since: f64,
}

#[derive(Default)]
pub(crate) struct Meters {
    meters: [Mutex<Meter>; RESOURCES.len()],
    /// None until someone asks for a timeline.
    spans: Mutex<Option<Vec<Span>>>,
}

impl Meters {
    pub fn time<T>(&self, resource: Resource, bytes: usize, work: impl FnOnce() -> T) -> T {
        let meter = &self.meters[resource as usize];
        {
            let mut meter = meter.lock();
            if meter.users == 0 {
                meter.since = now();
            }
            meter.users += 1;
        }
        let result = work();
        let mut meter = meter.lock();
        meter.users -= 1;
        meter.usage.bytes += bytes as u64;
        if meter.users == 0 {
            meter.usage.busy_seconds += self.close_span(resource, false, meter.since);
        }
        result
    }

    /// Times the caller's `wait`.
    pub fn stall<T>(&self, wait: impl FnOnce() -> T) -> T {
        let (start, before) = (now(), self.usage());
        let result = wait();
        let busy = std::iter::zip(before, self.usage());
        let busy =
            busy.map(|((resource, old), (_, new))| (resource, new.busy_seconds - old.busy_seconds));
        // A copy that waits for the disk or the update is busy meanwhile, so those go first.
        let (cause, _) = busy
            .reduce(|a, b| if b.1 > 1.1 * a.1 { b } else { a })
            .expect("there are four");
        let seconds = self.close_span(cause, true, start);
        self.meters[cause as usize].lock().usage.stalled_seconds += seconds;
        result
    }

    pub fn usage(&self) -> [(Resource, Usage); RESOURCES.len()] {
        RESOURCES.map(|resource| {
            let meter = self.meters[resource as usize].lock();
            let mut usage = meter.usage;
            usage.busy_seconds += if meter.users > 0 {
                now() - meter.since
            } else {
                0.0
            };
            (resource, usage)
        })
    }

    /// The spans since the last call. The first call starts the recording.
    pub fn take_spans(&self) -> Vec<Span> {
        self.spans.lock().replace(Vec::new()).unwrap_or_default()
    }

    fn close_span(&self, resource: Resource, is_stall: bool, start_seconds: f64) -> f64 {
        let end_seconds = now();
        if let Some(spans) = self.spans.lock().as_mut().filter(|s| s.len() < MAX_SPANS) {
            spans.push(Span {
                resource,
                is_stall,
                start_seconds,
                end_seconds,
            });
        }
        end_seconds - start_seconds
    }
}

/// The clock of Python's `time.monotonic`, which `Instant` does not reveal.
fn now() -> f64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).map_or(0.0, |time| time.as_secs_f64())
}
