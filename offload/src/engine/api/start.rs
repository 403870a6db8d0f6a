//! Puts an engine together: its stores first, and then the workers over them.

use std::sync::Arc;

use offramp_gpu::Device;
use parking_lot::Mutex;
use rayon::ThreadPool;

use super::Engine;
use crate::base::{Error, OnProgress, Result, machine};
use crate::engine::arithmetic::Arithmetic;
use crate::engine::bus::{Bus, Lookout};
use crate::engine::fetch::Fetchers;
use crate::engine::gradients::Gradients;
use crate::engine::journal::Journal;
use crate::engine::landing::LandingQueue;
use crate::engine::ledger::Ledger;
use crate::engine::state::OptimizerState;
use crate::engine::tracker::Tracker;
use crate::engine::update::{PageUpdate, Updater};
use crate::engine::weights::HostWeights;
use crate::plan::{Budget, Parameter, Plan, Settings};
use crate::store::{Listing, Origins, Store, Swap};

impl Engine {
    /// Plans `parameters`, given in forward order, and reserves their disk and memory.
    pub fn new(
        parameters: Vec<Parameter>,
        settings: &Settings,
        device: Arc<dyn Device>,
    ) -> Result<Self> {
        Self::from_files(parameters, Listing::default(), settings, device)
    }

    /// [`new`](Self::new) with the weights of `listing`. Those on disk are read from there. Those in
    /// RAM come with [`load_origins`](Self::load_origins), or from an engine that this one succeeds.
    #[doc(hidden)]
    pub fn from_files(
        mut parameters: Vec<Parameter>,
        listing: Listing,
        settings: &Settings,
        device: Arc<dyn Device>,
    ) -> Result<Self> {
        let origins = Origins::open(listing)?;
        for (index, parameter) in parameters.iter_mut().enumerate() {
            parameter.is_in_files = origins.of(index).is_some();
        }
        let settings = &mut settings.clone();
        settings.ram.machine_bytes = Some(machine::memory_limit_bytes());
        let plan = Plan::new(parameters, settings, device.pinned_bytes())?;
        let mut swap = Swap::create(&plan, settings)?;
        swap.origins = Some(Arc::new(origins));
        Budget::of(settings).admit(&plan)?;
        Self::over(plan, settings, device, swap)
    }

    pub(crate) fn load_origins(&self, progress: OnProgress<'_>) -> Result<()> {
        self.swap.origins.as_ref().map_or(Ok(()), |origins| {
            (self.tracker).guard(|| self.weights.store().load(&self.plan, origins, progress))
        })
    }

    pub(crate) fn over(
        plan: Plan,
        settings: &Settings,
        device: Arc<dyn Device>,
        swap: Swap,
    ) -> Result<Self> {
        let pool = Arc::new(machine::thread_pool(settings.threads)?);
        Self::in_pool(plan, settings, device, swap, pool)
    }

    pub(crate) fn in_pool(
        plan: Plan,
        settings: &Settings,
        device: Arc<dyn Device>,
        swap: Swap,
        pool: Arc<ThreadPool>,
    ) -> Result<Self> {
        let (plan, kernels, meters) = (Arc::new(plan), machine::kernels()?, Arc::default());
        let has_peers = settings.peers > 0;
        let is_shared = has_peers || settings.shares_weights;
        let tracker = Arc::new(Tracker::new(plan.parameters.len(), is_shared)?);
        let bus = Bus::new(device, Arc::clone(&meters));

        let store = Store::new(&plan.weights, &swap.weights, is_shared, &meters)?;
        let store = store.reading_from(&plan, swap.origins.clone());
        let weights = Arc::new(HostWeights::new(plan.clone(), store, bus.clone(), settings));
        let arithmetic = Arc::new(Arithmetic {
            plan: plan.clone(),
            kernels,
            pool,
            meters: meters.clone(),
        });
        let store = Arc::new(Store::new(
            &plan.gradients,
            &swap.gradients,
            false,
            &meters,
        )?);
        let journal = (plan.journal.as_ref().zip(swap.journal.as_ref()))
            .map(|(planned, files)| {
                Journal::new(planned, files, store.clone(), arithmetic.clone(), &meters)
                    .map(Arc::new)
            })
            .transpose()?;
        let gradients = Arc::new(Gradients::new(
            plan.clone(),
            kernels,
            store,
            journal.clone(),
            tracker.clone(),
            arithmetic.pool.current_num_threads(),
        )?);
        let store = Store::new(&plan.state, &swap.state, false, &meters)?;
        let state = || OptimizerState::new(plan.clone(), kernels, store, journal, weights.clone());
        let state = Arc::new(Error::catching(state)?);

        let update = PageUpdate {
            plan: plan.clone(),
            arithmetic,
            state: state.clone(),
            gradients: gradients.clone(),
            weights: weights.clone(),
            tracker: tracker.clone(),
        };
        // In the service, the engines of all ranks update on one pool.
        let shares_pool = has_peers && settings.shares_weights;
        Ok(Self {
            updater: Updater::start(update, shares_pool || swap.files().next().is_some())?,
            landing: LandingQueue::start(&gradients, &bus, &tracker)?,
            fetchers: Fetchers::start(&plan, &weights, &bus, &tracker)?,
            lookout: Lookout::start(&bus, &tracker)?,
            ledger: Mutex::new(Ledger::new(plan.parameters.len(), settings)),
            state,
            gradients,
            weights,
            bus,
            swap,
            tracker,
            meters,
            plan,
            kernels,
        })
    }
}
