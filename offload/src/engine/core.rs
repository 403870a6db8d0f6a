//! What the caller's thread and the workers share.

use std::sync::{Arc, OnceLock};

use offramp_gpu::{Device, DeviceBuffer};
use offramp_simd::Kernels;
use parking_lot::Mutex;
use rayon::ThreadPool;

use super::peer::Peer;
use super::progress::Progress;
use crate::disk::SwapFile;
use crate::error::{Error, Result};
use crate::machine;
use crate::meters::Meters;
use crate::plan::{BLOCK_ELEMENTS, Plan};
use crate::remainders::Overwritten;
use crate::settings::{Settings, SwapFolder};
use crate::store::Store;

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

/// The swap files, one for each layout. That of the weights may be on another drive.
#[derive(Default)]
pub(crate) struct Swap {
    pub state: Option<Arc<SwapFile>>,
    pub gradients: Option<Arc<SwapFile>>,
    pub weights: Option<Arc<SwapFile>>,
}

impl Swap {
    pub fn create(plan: &Plan, settings: &Settings) -> Result<Self> {
        let (for_state, for_weights) = (&settings.swap_folder, &settings.weights_folder);
        let create = |own: &Option<SwapFolder>, other: &Option<SwapFolder>, bytes| {
            // A bad folder is refused even by a job that would not need it.
            let folder = own.as_ref().or(other.as_ref().filter(|_| bytes > 0));
            let file = folder.map(|folder| SwapFile::create(folder, bytes));
            let file = file.transpose().map_err(|mut error| {
                if let Error::SwapFolder { cause, .. } = &mut error
                    && plan.disk_bytes() > bytes
                {
                    let all_gib = plan.disk_bytes() as f64 / f64::from(1 << 30);
                    *cause += &format!(". All of the job's swap takes {all_gib:.1} GiB");
                }
                error
            })?;
            Ok::<_, Error>(file.filter(|_| bytes > 0).map(Arc::new))
        };
        let spill_folder = settings.folder_for_state().cloned();
        Ok(Self {
            state: create(for_state, for_weights, plan.state.disk_bytes())?,
            gradients: create(&None, &spill_folder, plan.gradients.disk_bytes())?,
            weights: create(for_weights, for_state, plan.weights.disk_bytes())?,
        })
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<SwapFile>> {
        self.state
            .iter()
            .chain(&self.gradients)
            .chain(&self.weights)
    }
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
