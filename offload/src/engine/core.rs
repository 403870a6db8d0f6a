//! What the caller's thread and the workers share.

use std::sync::{Arc, OnceLock};

use offramp_gpu::{Device, DeviceBuffer};
use offramp_simd::Kernels;
use parking_lot::Mutex;
use rayon::ThreadPool;

use super::peer::Peer;
use super::progress::Progress;
use crate::base::{Meters, Result, machine};
use crate::optim::Overwritten;
use crate::plan::{BLOCK_ELEMENTS, Plan, Settings};
use crate::store::{Store, Swap};

pub(super) struct Core {
    pub plan: Plan,
    pub kernels: Kernels,
    pub device: Arc<dyn Device>,
    pub swap: Swap,
    pub state: Store,
    pub gradients: Store,
    pub weights: Store,
    /// For each parameter, the sum of squares of each block of its gradient.
    pub squares: Vec<Mutex<Vec<f64>>>,
    /// For each segment, the bf16 weights whose remainders a user's write has made stale. Noting
    /// them here spares a write of the weights a round trip of the state through the disk.
    pub overwritten: Vec<Mutex<Overwritten>>,
    /// For each parameter, the device's copy that is kept up to date.
    pub mirrors: Vec<Mutex<Option<DeviceBuffer>>>,
    pub progress: Progress,
    /// The weights of the other ranks on this machine.
    pub peers: OnceLock<Vec<Peer>>,
    /// Only computes, so that it is never idle while there is a page to update.
    pub compute: Arc<ThreadPool>,
    pub meters: Arc<Meters>,
    /// Whether other ranks' engines update on the same pool, and must get their turns.
    pub shares_pool: bool,
}

impl Core {
    pub fn new(
        plan: Plan,
        settings: &Settings,
        device: Arc<dyn Device>,
        swap: Swap,
        compute: Arc<ThreadPool>,
    ) -> Result<Self> {
        let has_peers = settings.peers > 0;
        let (shared, meters) = (has_peers || settings.shares_weights, Arc::default());
        let blocks = plan
            .parameters
            .iter()
            .map(|p| p.elements.div_ceil(BLOCK_ELEMENTS));
        Ok(Self {
            kernels: machine::kernels()?,
            state: Store::new(&plan.state, swap.state.as_ref(), false, &meters)?,
            gradients: Store::new(&plan.gradients, swap.gradients.as_ref(), false, &meters)?,
            weights: Store::new(&plan.weights, swap.weights.as_ref(), shared, &meters)?,
            squares: blocks.map(|blocks| Mutex::new(vec![0.0; blocks])).collect(),
            overwritten: plan.segments.iter().map(|_| Mutex::default()).collect(),
            mirrors: plan.parameters.iter().map(|_| Mutex::default()).collect(),
            progress: Progress::new(plan.parameters.len(), shared)?,
            compute,
            meters,
            shares_pool: has_peers && settings.shares_weights,
            peers: OnceLock::new(),
            plan,
            device,
            swap,
        })
    }
}
