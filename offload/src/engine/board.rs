//! What other processes see of an engine's progress, without asking it.
//!
//! Only the engine writes. It posts with `Release` after the weights are in their arena or on
//! disk, so whoever reads a post with `Acquire` may read those weights.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::base::{Arena, Counters, Result};

// The cells. A service's clients map them, so their order is part of its protocol.
const FAILED: usize = 0;
const STARTED: usize = 1;
/// The first of one for each parameter.
const FINISHED: usize = 2;

/// Whether an engine has failed, the updates that it has started, and the last one that each of its
/// parameters has finished.
pub(crate) struct Board(Counters);

impl Board {
    pub fn new(parameters: usize, shared: bool) -> Result<Self> {
        Counters::new(FINISHED + parameters, shared).map(Self)
    }

    /// The board of an engine in another process.
    pub fn view(arena: Arena) -> Self {
        Self(Counters(arena))
    }

    pub fn arena(&self) -> &Arena {
        &self.0.0
    }

    pub fn post_failure(&self) {
        self.0.at(FAILED).store(1, Release);
    }

    pub fn post_started(&self, pass: u64) {
        self.0.at(STARTED).store(pass, Release);
    }

    /// Whether a wait for the parameter's weights would succeed at once.
    pub fn has_weights(&self, parameter: usize) -> bool {
        !self.has_failed() && self.has_finished(parameter, self.0.at(STARTED).load(Acquire))
    }

    pub fn post_finished(&self, parameter: usize, pass: u64) {
        self.0.at(FINISHED + parameter).store(pass, Release);
    }

    pub fn has_failed(&self) -> bool {
        self.0.at(FAILED).load(Acquire) != 0
    }

    pub fn has_finished(&self, parameter: usize, pass: u64) -> bool {
        self.0.at(FINISHED + parameter).load(Acquire) >= pass
    }
}
