//! The one simulated machine, and the way every call enters it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::WaitSite;
use crate::memory::Memory;
use crate::nccl::{Communicator, Group};
use crate::schedule::{Point, Queue};

pub const DEVICES: usize = 8;

/// Only turns a deadlock into a report. No passing test waits this out.
const PATIENCE: Duration = Duration::from_secs(60);

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();

thread_local! {
    /// This thread's stack of contexts, as device ordinals.
    pub static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Machine {
    pub seed: u64,
    pub draws: u64,
    pub devices: [Device; DEVICES],
    pub memory: Memory,
    pub streams: BTreeMap<usize, Queue>,
    pub events: BTreeMap<usize, Event>,
    pub groups: BTreeMap<usize, Group>,
    pub communicators: BTreeMap<usize, Communicator>,
    pub calls: Vec<&'static str>,
    /// Indices into `calls`.
    pub failing_calls: Range<usize>,
    pub failure_status: Option<u32>,
    pub wait_sites: BTreeSet<WaitSite>,
    pub ignored_wait: Option<WaitSite>,
    pub violations: Vec<String>,
}

#[derive(Default)]
pub struct Device {
    pub references: usize,
    pub streams_created: usize,
}

pub struct Event {
    pub device: usize,
    pub recorded: Option<Point>,
}

/// Why a call does not succeed.
pub enum Refusal {
    /// A status that a correct program can get too.
    Status(u32),
    /// The program broke a rule.
    Violation(String),
}

pub type Outcome<T = ()> = Result<T, Refusal>;

pub fn require(condition: bool, otherwise: &str) -> Outcome {
    condition.then_some(()).ok_or_else(|| violation(otherwise))
}

pub fn violation(what: &str) -> Refusal {
    Refusal::Violation(what.into())
}

/// Reserves `count` numbers. None is ever reused, so a stale handle or address is always caught.
pub fn fresh_numbers(count: usize) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 56);
    NEXT.fetch_add((count + 1).next_multiple_of(256), Ordering::Relaxed)
}

impl Machine {
    /// The device whose context is current on this thread.
    pub fn current(&self) -> Outcome<usize> {
        let top = CONTEXTS.with_borrow(|stack| stack.last().copied());
        let device = top.ok_or_else(|| violation("no context is current"))?;
        require(
            self.devices[device].references > 0,
            "the current context is not retained",
        )?;
        Ok(device)
    }

    /// The next number of the seed's sequence (SplitMix64).
    pub fn draw(&mut self) -> usize {
        self.draws += 1;
        let mut bits = self
            .seed
            .wrapping_add(self.draws.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits ^ (bits >> 31)) as usize
    }
}

/// The machine, locked. Unlocking wakes the threads that wait for another rank.
pub struct Locked(Option<MutexGuard<'static, Machine>>);

pub fn lock() -> Locked {
    Locked(Some(MACHINE.lock().unwrap_or_else(PoisonError::into_inner)))
}

impl Locked {
    /// Lets other threads in until `is_done`, which may itself make progress, says so.
    pub fn block_until(&mut self, mut is_done: impl FnMut(&mut Machine) -> bool) -> Outcome {
        CHANGED.notify_all();
        let guard = self.0.take().expect("locked");
        let (guard, wait) = CHANGED
            .wait_timeout_while(guard, PATIENCE, |machine| !is_done(machine))
            .unwrap_or_else(PoisonError::into_inner);
        self.0 = Some(guard);
        require(
            !wait.timed_out(),
            "deadlock: another rank never made its call",
        )
    }
}

impl Deref for Locked {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        self.0.as_ref().expect("locked")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Machine {
        self.0.as_mut().expect("locked")
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        CHANGED.notify_all();
    }
}

/// Runs one API call, unless it is due to fail, and returns its status.
pub fn enter(call: &'static str, body: impl FnOnce(&mut Locked) -> Outcome) -> u32 {
    // CUDA_ERROR_INVALID_VALUE and CUDA_ERROR_UNKNOWN, or their nearest kin in NCCL.
    let (invalid, injected) = if call.starts_with("nccl") {
        (4, 2)
    } else {
        (1, 999)
    };
    let mut machine = lock();
    let is_failing = machine.failing_calls.contains(&machine.calls.len());
    machine.calls.push(call);
    if is_failing {
        return machine.failure_status.unwrap_or(injected);
    }
    machine.run_some_work();
    match body(&mut machine) {
        Ok(()) => 0,
        Err(Refusal::Status(status)) => status,
        Err(Refusal::Violation(what)) => {
            machine.violations.push(format!("{call}: {what}"));
            invalid
        }
    }
}
