//! The machine as a library that `on-card` preloads: its settings, forks, and the exit status.

use std::env;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::machine::{Device, Machine, lock};

const EXIT_WITH_FAULTS: i32 = 70;
/// One missing wait can race thousands of times.
const FAULTS_SHOWN: usize = 5;

static IS_FORK: AtomicBool = AtomicBool::new(false);

/// The machine that a process starts with. `Double::load` replaces it.
pub fn first_machine() -> Machine {
    let number = |name| env::var(name).ok()?.parse::<usize>().ok();
    let (Some(mib), Some(cards)) = (number("SIMULATED_CARD_MIB"), number("SIMULATED_CARD_COUNT"))
    else {
        return Machine::default();
    };
    let visible: Vec<usize> = match env::var("CUDA_VISIBLE_DEVICES") {
        // As in CUDA, the list ends at its first entry that names no card.
        Ok(list) => list
            .split(',')
            .map_while(|entry| entry.trim().parse().ok().filter(|&card| card < cards))
            .collect(),
        Err(_) => (0..cards).collect(),
    };
    let mut machine = Machine {
        is_preloaded: true,
        devices: visible.into_iter().map(Device::new).collect(),
        ..Machine::default()
    };
    machine.memory.resize_cards(mib << 20);
    let is_wsl = number("SIMULATED_CARD_WSL") == Some(1);
    machine.memory.spill(is_wsl);
    machine.memory.poisons = false;
    // SAFETY: both handlers are functions of a library that is never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(note_fork));
        libc::atexit(fail_on_faults);
    }
    machine
}

/// Whether this process was forked from one that had used CUDA, and so cannot use it. The
/// machine's lock may be held there by a thread that is gone.
pub fn is_fork() -> bool {
    IS_FORK.load(Ordering::Relaxed)
}

extern "C" fn note_fork() {
    IS_FORK.store(true, Ordering::Relaxed);
}

/// Says the first faults at once, since a crash or a hang may follow.
pub fn show(fault: &str) {
    static SHOWN: AtomicUsize = AtomicUsize::new(0);
    if SHOWN.fetch_add(1, Ordering::Relaxed) < FAULTS_SHOWN {
        eprintln!("simulated card: {fault}");
    }
}

extern "C" fn fail_on_faults() {
    if is_fork() {
        return;
    }
    let faults = std::mem::take(&mut lock().violations);
    if let Some(first) = faults.first() {
        eprintln!(
            "simulated card: the process ends with {} faults, from {first}",
            faults.len()
        );
        // SAFETY: the process is ending anyway, and only this can still change its status.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(EXIT_WITH_FAULTS);
        }
    }
}
