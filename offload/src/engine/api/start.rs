//! Puts an engine together: its stores first, and then the workers over them.

use std::sync::Arc;

use offramp_gpu::Device;
use parking_lot::Mutex;
use rayon::ThreadPool;

use super::Engine;
use crate::base::{Error, Meters, OnProgress, Result, machine};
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
use crate::plan::{Budget, Parameter, Plan, Replanner, Settings};
use crate::store::{Files, Listing, Origins, Store, Swap, Traffic};

/// What an engine keeps when its pages change tier.
pub(super) struct Lasting {
    pub bus: Bus,
    pub pool: Arc<ThreadPool>,
    pub tracker: Arc<Tracker>,
    pub meters: Arc<Meters>,
}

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
        let is_shared = settings.peers > 0 || settings.shares_weights;
        let tracker = Arc::new(Tracker::new(plan.parameters.len(), is_shared)?);
        let meters = Arc::default();
        let lasting = Lasting {
            bus: Bus::new(device, Arc::clone(&meters)),
            pool,
            tracker,
            meters,
        };
        let engine = Self::assemble(plan, settings, swap, lasting, None)?;
        Error::catching(|| engine.state.fill_fresh_sums()).map(|()| engine)
    }

    /// Its stores are new, or lie over those of the `earlier` engine.
    pub(super) fn assemble(
        plan: Plan,
        settings: &Settings,
        swap: Swap,
        lasting: Lasting,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let Lasting {
            bus,
            pool,
            tracker,
            meters,
        } = lasting;
        let (plan, kernels) = (Arc::new(plan), machine::kernels()?);
        let store = |layout, files: &Files, had: Option<&Arc<Store>>, are_weights: bool| {
            let is_shared = are_weights && (settings.peers > 0 || settings.shares_weights);
            let store = match had {
                None => Store::new(layout, files, is_shared, &meters)?,
                Some(had) => match had.under(layout, files, &meters)? {
                    Some(store) => store,
                    None => return Ok(had.clone()),
                },
            };
            let origins = swap.origins.clone().filter(|_| are_weights);
            Ok::<_, Error>(Arc::new(store.reading_from(&plan, origins)))
        };

        let had = earlier.map(|engine| engine.weights.store());
        let weights = store(&plan.weights, &swap.weights, had, true)?;
        let weights = Arc::new(match earlier {
            Some(engine) => engine.weights.over(weights),
            None => HostWeights::new(plan.clone(), weights, bus.clone(), settings),
        });
        let arithmetic = Arc::new(Arithmetic {
            plan: plan.clone(),
            kernels,
            pool,
            meters: meters.clone(),
        });
        let had = earlier.map(|engine| engine.gradients.store());
        let sums = store(&plan.gradients, &swap.gradients, had, false)?;
        let had = earlier.and_then(|engine| engine.state.journal().map(Journal::stores));
        let journal = (plan.journal.as_ref().zip(swap.journal.as_ref()))
            .map(|(planned, files)| {
                let stores = [
                    store(&planned.bases, &files.bases, had.map(|had| had[0]), false)?,
                    store(&planned.logs, &files.logs, had.map(|had| had[1]), false)?,
                ];
                let journal = Journal::new(planned, stores, sums.clone(), arithmetic.clone());
                Ok::<_, Error>(Arc::new(journal))
            })
            .transpose()?;
        let gradients = Arc::new(Gradients::new(
            plan.clone(),
            kernels,
            sums,
            journal.clone(),
            tracker.clone(),
            arithmetic.pool.current_num_threads(),
        )?);
        let had = earlier.map(|engine| engine.state.store());
        let state = store(&plan.state, &swap.state, had, false)?;
        let state = OptimizerState::new(plan.clone(), kernels, state, journal, weights.clone());
        let state = Arc::new(state);

        let update = PageUpdate {
            plan: plan.clone(),
            arithmetic,
            state: state.clone(),
            gradients: gradients.clone(),
            weights: weights.clone(),
            tracker: tracker.clone(),
        };
        // In the service, the engines of all ranks update on one pool.
        let shares_pool = settings.peers > 0 && settings.shares_weights;
        Ok(Self {
            updater: Updater::start(update, shares_pool || swap.files().next().is_some())?,
            landing: LandingQueue::start(&gradients, &bus, &tracker)?,
            fetchers: Fetchers::start(
                &plan,
                &weights,
                &bus,
                &tracker,
                earlier.map(|engine| &engine.fetchers),
            )?,
            lookout: Lookout::start(&bus, &tracker)?,
            ledger: Mutex::new(Ledger::new(plan.parameters.len(), settings)),
            replanner: Mutex::new(Replanner::at_start_of(&plan)),
            settings: settings.clone(),
            closed_traffic: Traffic::default(),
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
