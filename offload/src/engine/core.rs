//! What the caller's thread and the workers share.

use std::sync::Arc;

use offramp_gpu::{Device, DeviceBuffer};
use offramp_simd::Kernels;
use parking_lot::Mutex;
use rayon::ThreadPool;

use super::progress::Progress;
use crate::disk::SwapFile;
use crate::error::Result;
use crate::machine;
use crate::plan::{BLOCK_ELEMENTS, Plan};
use crate::remainders::Overwritten;
use crate::store::Store;

pub(super) struct Core {
    pub plan: Plan,
    pub kernels: Kernels,
    pub device: Arc<dyn Device>,
    pub swap: Option<Arc<SwapFile>>,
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
    /// Only computes, so that it is never idle while there is a page to update.
    pub compute: ThreadPool,
}

impl Core {
    pub fn new(
        plan: Plan,
        threads: Option<usize>,
        device: Arc<dyn Device>,
        swap: Option<SwapFile>,
    ) -> Result<Self> {
        let kernels = machine::kernels()?;
        let swap = swap.map(Arc::new);
        let compute = machine::thread_pool(threads)?;
        let gradients_at = plan.state.disk_bytes();
        let weights_at = gradients_at + plan.gradients.disk_bytes();
        let blocks = plan
            .parameters
            .iter()
            .map(|p| p.elements.div_ceil(BLOCK_ELEMENTS));
        Ok(Self {
            state: Store::new(&plan.state, swap.as_ref(), 0)?,
            gradients: Store::new(&plan.gradients, swap.as_ref(), gradients_at)?,
            weights: Store::new(&plan.weights, swap.as_ref(), weights_at)?,
            squares: blocks.map(|blocks| Mutex::new(vec![0.0; blocks])).collect(),
            overwritten: plan.segments.iter().map(|_| Mutex::default()).collect(),
            mirrors: plan.parameters.iter().map(|_| Mutex::default()).collect(),
            progress: Progress::new(plan.parameters.len()),
            compute,
            plan,
            kernels,
            device,
            swap,
        })
    }
}
