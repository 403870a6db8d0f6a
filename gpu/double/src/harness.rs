//! Loads the double, and lets a test steer and question it.

use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use crate::driver::*;
use crate::machine::{CONTEXTS, Device, Machine, lock};
use crate::memory::Place;
use crate::nccl::*;
use crate::schedule::Maker;
use crate::symbols::Table;

const DEVICES: usize = 8;

macro_rules! fill_table {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        static TABLE: Table = Table { $($name),* };
    };
}
with_symbols!(fill_table);

/// All the program's waits of one kind on one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaitSite {
    /// The driver function that waits.
    pub call: &'static str,
    /// The stream that waits or is waited for, by its order of creation on its device. The
    /// numbers of destroyed streams are used again. None stands for all of the caller's streams.
    pub stream: Option<usize>,
}

/// The sole use of a fresh machine with eight devices. Create it first, and drop it last.
pub struct Double {
    _turn: MutexGuard<'static, ()>,
}

impl Double {
    /// Waits for other tests in this process to finish with the double, then resets it.
    ///
    /// With seed 0, queued work runs only when something waits for it. The process must not have
    /// opened a real driver before.
    pub fn load(seed: u64) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        static CONNECTED: Once = Once::new();
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        CONNECTED.call_once(|| {
            open(concat!(env!("OUT_DIR"), "/double-libcuda.so"));
            connect(concat!(env!("OUT_DIR"), "/double-libcuda.so.1"));
            connect(concat!(env!("OUT_DIR"), "/double-libnccl.so.2"));
        });
        *lock() = Machine {
            seed,
            devices: (0..DEVICES).map(Device::new).collect(),
            ..Machine::default()
        };
        Self { _turn: turn }
    }

    /// Refuses to pin more than `bytes` in all, as WSL2 does.
    pub fn limit_pinning(&self, bytes: usize) {
        lock().memory.pin_limit_bytes = bytes;
    }

    /// Sets the size of every card. What is allocated stays, even if it no longer fits.
    pub fn resize(&self, bytes: usize) {
        lock().memory.resize_cards(bytes);
    }

    /// Switches WSL2's driver on or off. It puts in RAM what does not fit a card.
    pub fn spill(&self, enabled: bool) {
        lock().memory.spill(enabled);
    }

    /// The most that has lain beyond any one card since the last [`Self::spill`].
    pub fn spilled_bytes(&self) -> usize {
        lock().memory.spilled_bytes()
    }

    /// What the driver reports as free on `device`.
    pub fn free_bytes(&self, device: usize) -> usize {
        lock().memory.free_bytes(Place::Device(device))
    }

    /// Lets `countdown` more calls through, then fails one.
    pub fn fail_call(&self, countdown: usize) {
        let mut machine = lock();
        let index = machine.calls.len() + countdown;
        machine.failing_calls = index..index + 1;
    }

    /// Lets `countdown` more calls through, then fails all, like a lost device or a closed driver.
    pub fn fail_all_calls(&self, countdown: usize) {
        let mut machine = lock();
        machine.failing_calls = machine.calls.len() + countdown..usize::MAX;
    }

    /// Makes the calls that are told to fail return `status`.
    pub fn fail_with(&self, status: u32) {
        lock().failure_status = Some(status);
    }

    /// From now on, acts as if another thread were capturing a graph in CUDA's global mode.
    pub fn begin_capture(&self) {
        lock().is_capturing = true;
    }

    /// Cancels any failure that is still due.
    pub fn stop_failing(&self) {
        lock().failing_calls = 0..0;
    }

    /// Makes the waits of `site` do nothing, as if they had been deleted from the program.
    pub fn ignore_waits(&self, site: WaitSite) {
        lock().ignored_waits.insert(site);
    }

    /// Where the program has waited so far.
    pub fn wait_sites(&self) -> Vec<WaitSite> {
        lock().wait_sites.iter().copied().collect()
    }

    /// The name of every call so far, in order.
    pub fn calls(&self) -> Vec<&'static str> {
        lock().calls.clone()
    }

    /// The bytes now allocated on `device`, tensors included.
    pub fn device_bytes(&self, device: usize) -> usize {
        lock().memory.live_bytes(Place::Device(device))
    }

    /// The bytes now pinned.
    pub fn pinned_bytes(&self) -> usize {
        lock().memory.live_bytes(Place::Pinned)
    }

    /// Whether any context is current on this thread.
    pub fn has_current_context(&self) -> bool {
        CONTEXTS.with_borrow(|stack| !stack.is_empty())
    }

    /// The rules broken so far.
    pub fn violations(&self) -> Vec<String> {
        lock().violations.clone()
    }

    /// Panics if a rule was broken, or this thread was left with a context.
    #[track_caller]
    pub fn assert_no_violations(&self) {
        let violations = self.violations();
        assert!(violations.is_empty(), "rules were broken: {violations:#?}");
        assert!(!self.has_current_context(), "a context was left current");
    }

    /// Panics on violations, and on anything not yet released. Drop devices and buffers first.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.assert_no_violations();
        let leaks = leaks(&lock());
        assert!(leaks.is_empty(), "leaked: {leaks:?}");
    }
}

fn leaks(machine: &Machine) -> Vec<(&'static str, usize)> {
    let streams = machine
        .streams
        .values()
        .filter(|queue| matches!(queue.maker, Maker::Program { .. }) && !queue.is_destroyed);
    let device_bytes = (0..DEVICES).map(|device| machine.memory.live_bytes(Place::Device(device)));
    let counts = [
        (
            "contexts",
            machine.devices.iter().map(|device| device.references).sum(),
        ),
        ("streams", streams.count()),
        ("events", machine.events.len()),
        ("communicators", machine.communicators.len()),
        ("device bytes", device_bytes.sum()),
        ("pinned bytes", machine.memory.live_bytes(Place::Pinned)),
    ];
    counts.into_iter().filter(|&(_, count)| count > 0).collect()
}

/// Loads one of the build script's libraries for good.
fn open(path: &str) -> &'static libloading::Library {
    // SAFETY: these libraries have no initializers of their own.
    let library = unsafe { libloading::Library::new(path) };
    Box::leak(Box::new(library.expect("the build script made it")))
}

fn connect(shim_path: &str) {
    // SAFETY: the build script made this library from `shim.rs`, which has this function.
    let connect = unsafe { open(shim_path).get::<extern "C" fn(&'static Table)>("connect_double") };
    connect.expect("the shim exports it")(&TABLE);
}
