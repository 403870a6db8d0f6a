//! Where time goes: how long each resource was busy, and which of them the caller waited for.

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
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
    /// The time in which the caller waited, the device had no work, and this was the busiest.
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

/// The time in which the device was not known to have work.
#[derive(Clone, Copy, Default)]
struct Idle {
    seconds: f64,
    /// How much of it each resource was busy.
    busy_seconds: [f64; RESOURCES.len()],
}

#[derive(Default)]
struct Readings {
    /// The moment that they hold for.
    now: f64,
    meters: [Meter; RESOURCES.len()],
    /// The threads that are waiting for the device's own work.
    device_waits: usize,
    idle: Idle,
    /// None until someone asks for a timeline.
    spans: Option<Vec<Span>>,
}

#[derive(Default)]
pub(crate) struct Meters(Mutex<Readings>);

impl Meters {
    pub fn time<T>(&self, resource: Resource, bytes: usize, work: impl FnOnce() -> T) -> T {
        {
            let readings = &mut *self.read();
            let meter = &mut readings.meters[resource as usize];
            if meter.users == 0 {
                meter.since = readings.now;
            }
            meter.users += 1;
        }
        let result = work();
        let mut readings = self.read();
        let meter = &mut readings.meters[resource as usize];
        meter.users -= 1;
        meter.usage.bytes += bytes as u64;
        if meter.users == 0 {
            let since = meter.since;
            readings.close_span(resource, false, since);
        }
        result
    }

    /// For work that learns its size only while it is being [timed](Self::time).
    pub fn count_bytes(&self, resource: Resource, bytes: usize) {
        self.0.lock().meters[resource as usize].usage.bytes += bytes as u64;
    }

    /// Notes that the device has work of its own until `wait` returns.
    pub fn device_works<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.read().device_waits += 1;
        let result = wait();
        self.read().device_waits -= 1;
        result
    }

    /// Times the caller's `wait`, which costs nothing while the device has work.
    pub fn stall<T>(&self, wait: impl FnOnce() -> T) -> T {
        let before = self.read().idle;
        let result = wait();
        let mut readings = self.read();
        let after = readings.idle;
        let busy =
            |of: Resource| after.busy_seconds[of as usize] - before.busy_seconds[of as usize];
        // A copy that waits for the disk or the update is busy meanwhile, so those go first.
        let cause = RESOURCES
            .into_iter()
            .reduce(|a, b| if busy(b) > 1.1 * busy(a) { b } else { a })
            .expect("there are four");
        let seconds = after.seconds - before.seconds;
        if seconds > 0.0 {
            readings.meters[cause as usize].usage.stalled_seconds += seconds;
            // A caller that waits queues nothing, so the device is idle at the end of the wait.
            let start_seconds = readings.now - seconds;
            readings.close_span(cause, true, start_seconds);
        }
        result
    }

    pub fn usage(&self) -> [(Resource, Usage); RESOURCES.len()] {
        let readings = self.read();
        RESOURCES.map(|resource| (resource, readings.meters[resource as usize].usage))
    }

    pub fn busy_seconds(&self, resource: Resource) -> f64 {
        self.read().meters[resource as usize].usage.busy_seconds
    }

    /// The spans since the last call. The first call starts the recording.
    pub fn take_spans(&self) -> Vec<Span> {
        self.read().spans.replace(Vec::new()).unwrap_or_default()
    }

    /// The readings, brought up to this moment.
    fn read(&self) -> MutexGuard<'_, Readings> {
        let mut readings = self.0.lock();
        readings.advance_to(now());
        readings
    }
}

impl Readings {
    fn advance_to(&mut self, now: f64) {
        let seconds = now - std::mem::replace(&mut self.now, now);
        let idle_seconds = if self.device_waits == 0 { seconds } else { 0.0 };
        self.idle.seconds += idle_seconds;
        for (meter, while_idle) in self.meters.iter_mut().zip(&mut self.idle.busy_seconds) {
            if meter.users > 0 {
                meter.usage.busy_seconds += seconds;
                *while_idle += idle_seconds;
            }
        }
    }

    fn close_span(&mut self, resource: Resource, is_stall: bool, start_seconds: f64) {
        if let Some(spans) = self.spans.as_mut().filter(|s| s.len() < MAX_SPANS) {
            spans.push(Span {
                resource,
                is_stall,
                start_seconds,
                end_seconds: self.now,
            });
        }
    }
}

/// The clock of Python's `time.monotonic`, which `Instant` does not reveal.
fn now() -> f64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).map_or(0.0, |time| time.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_is_what_the_device_does_not_cover_and_blames_what_was_busy_then() {
        let meters = Meters::default();
        let work = |resource, milliseconds| {
            let sleep = || std::thread::sleep(Duration::from_millis(milliseconds));
            meters.time(resource, 0, sleep);
        };
        let start = now();
        meters.stall(|| {
            meters.device_works(|| work(Resource::Disk, 100));
            work(Resource::Download, 20);
        });
        let [disk, _, _, download] = meters.usage().map(|(_, usage)| usage);
        assert!(disk.busy_seconds >= 0.1 && disk.stalled_seconds == 0.0);
        assert!((0.02..=now() - start - 0.1).contains(&download.stalled_seconds));
    }
}
