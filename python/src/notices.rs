//! Holds the engine's log lines until Python collects them, so that no worker needs the GIL.

use std::cell::RefCell;

use pyo3::prelude::*;

thread_local! {
    // Notices come from start-up, which runs on the caller's thread.
    static NOTICES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Collector;

impl log::Log for Collector {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let _ = NOTICES.try_with(|notices| notices.borrow_mut().push(record.args().to_string()));
    }

    fn flush(&self) {}
}

pub fn install() {
    if log::set_logger(&Collector).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

#[pyfunction]
pub fn take_notices() -> Vec<String> {
    NOTICES.take()
}
