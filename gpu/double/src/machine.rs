//! The one simulated machine, and the way every call enters it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::memory::Memory;
use crate::nccl::Communicator;
use crate::races::Races;
use crate::schedule::{Mark, Queue};
use crate::timing::Timing;
use crate::{WaitSite, process};

/// Only turns a deadlock into a report. No passing test waits this out.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// How often a rank looks whether the others have come.
pub const POLL: Duration = Duration::from_micros(200);

/// Far above the host's addresses, so that reading device memory through one crashes.
const FIRST_NUMBER: usize = 1 << 56;
/// The alignment that PyTorch's allocator expects.
const NUMBER_ALIGN: usize = 512;

const NOT_INITIALIZED: u32 = 3;

static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| process::first_machine().into());

thread_local! {
    /// This thread's stack of contexts, as device ordinals.
    pub static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub struct Machine {
    /// Whether it serves a whole process under `on-card`, and not one Rust test.
    pub is_preloaded: bool,
    pub is_initialized: bool,
    pub is_capturing: bool,
    pub seed: u64,
    pub draws: u64,
    pub devices: Vec<Device>,
    pub memory: Memory,
    pub streams: BTreeMap<usize, Queue>,
    pub events: BTreeMap<usize, Event>,
    pub communicators: BTreeMap<usize, Communicator>,
    /// Whether a thread is running the collectives.
    pub has_proxy: bool,
    pub races: Races,
    pub timing: Timing,
    /// Kept only for a Rust test.
    pub calls: Vec<&'static str>,
    /// Indices into `calls`.
    pub failing_calls: Range<usize>,
    pub failure_status: Option<u32>,
    pub wait_sites: BTreeSet<WaitSite>,
    pub ignored_waits: BTreeSet<WaitSite>,
    pub violations: Vec<String>,
}

#[derive(Default)]
pub struct Device {
    /// Its number among all cards, of which a process may see only some.
    pub card: usize,
    /// Those to its context that were taken through the driver.
    pub references: usize,
    /// Whether the runtime has started its context.
    pub has_runtime: bool,
    pub default_stream: Option<usize>,
    pub blocking_streams: Vec<usize>,
}

impl Device {
    pub fn new(card: usize) -> Self {
        Self {
            card,
            ..Self::default()
        }
    }
}

pub struct Event {
    pub device: usize,
    pub recorded: Option<Mark>,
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
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST_NUMBER);
    NEXT.fetch_add(
        (count + 1).next_multiple_of(NUMBER_ALIGN),
        Ordering::Relaxed,
    )
}

pub fn is_fresh_number(number: usize) -> bool {
    number >= FIRST_NUMBER
}

impl Machine {
    pub fn report(&mut self, violation: String) {
        if self.is_preloaded {
            process::show(&violation);
        }
        self.violations.push(violation);
    }

    pub fn create_event(&mut self, device: usize) -> usize {
        let handle = fresh_numbers(1);
        self.events.insert(
            handle,
            Event {
                device,
                recorded: None,
            },
        );
        handle
    }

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

/// The machine, locked.
pub struct Locked(Option<MutexGuard<'static, Machine>>);

pub fn lock() -> Locked {
    Locked(Some(MACHINE.lock().unwrap_or_else(PoisonError::into_inner)))
}

impl Locked {
    /// Lets other threads in during `work`.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.0 = None;
        let result = work();
        *self = lock();
        result
    }

    pub fn sleep(&mut self, duration: Duration) {
        self.unlocked(|| thread::sleep(duration));
    }

    /// Lets other threads in until `is_done`, which may itself make progress, says so.
    pub fn block_until(&mut self, mut is_done: impl FnMut(&mut Machine) -> bool) -> Outcome {
        let start = Instant::now();
        while !is_done(self) {
            require(
                start.elapsed() < PATIENCE,
                "deadlock: another rank never made its call",
            )?;
            self.sleep(POLL);
        }
        Ok(())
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

/// Runs one API call, unless it is due to fail, and returns its status.
pub fn enter(call: &'static str, body: impl FnOnce(&mut Locked) -> Outcome) -> u32 {
    // CUDA_ERROR_INVALID_VALUE and CUDA_ERROR_UNKNOWN, or their nearest kin in NCCL.
    let (invalid, injected) = if call.starts_with("nccl") {
        (4, 2)
    } else {
        (1, 999)
    };
    if process::is_fork() {
        return NOT_INITIALIZED;
    }
    let mut machine = lock();
    let is_failing = machine.failing_calls.contains(&machine.calls.len());
    if !machine.is_preloaded {
        machine.calls.push(call);
    }
    if is_failing {
        return machine.failure_status.unwrap_or(injected);
    }
    machine.run_some_work();
    match body(&mut machine) {
        Ok(()) => 0,
        Err(Refusal::Status(status)) => status,
        Err(Refusal::Violation(what)) => {
            machine.report(format!("{call}: {what}"));
            invalid
        }
    }
}
