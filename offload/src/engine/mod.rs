//! The engine: gradients in, one step, weights out.

mod access;
mod board;
mod core;
mod device_work;
mod fetch;
mod landing;
mod order;
mod peer;
mod progress;
mod snapshot;
#[cfg(test)]
mod tests;
mod update;
mod weights;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use offramp_gpu::{Device, DeviceBuffer, Event};
use offramp_simd::{Dtype, Floats, Landing};
use parking_lot::Mutex;
use rayon::ThreadPool;
use serde::{Deserialize, Serialize};

pub(crate) use self::board::Board;
use self::core::Core;
use self::device_work::Lookout;
use self::fetch::Fetchers;
pub use self::fetch::Part;
use self::landing::{Arrival, Queue};
use self::order::UseOrder;
pub use self::progress::Milestone;
use self::update::Pass;
use self::worker::Lanes;
use crate::base::{Error, Meters, Result, machine};
use crate::optim::{Group, Policy};
use crate::plan::{Budget, Parameter, Plan, Settings};
use crate::store::{Swap, Traffic};

/// An optimizer over a fixed list of parameters, which methods name by their index.
///
/// Weights start as zeros. [`step`](Self::step) returns before the update has run; whatever reads
/// or writes a parameter through the engine waits for its part of it. Dropping the engine lets the
/// update finish.
pub struct Engine {
    core: Arc<Core>,
    landing: Queue,
    lanes: Lanes,
    fetchers: Fetchers,
    lookout: Lookout,
    ledger: Mutex<Ledger>,
}

/// What is decided on the caller's thread, in the order of its calls.
struct Ledger {
    has_gradient: Vec<bool>,
    step_counts: Vec<u64>,
    /// False until a parameter's master may differ from its weight.
    has_master: Vec<bool>,
    use_order: UseOrder,
    reading_ahead: bool,
    policy: Policy,
}

/// The gradients of one step, before the loss scale is divided out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Norm {
    /// The sum of their squares, in a fixed order.
    #[serde(with = "as_bits")]
    pub sum_of_squares: f64,
    /// The first parameter whose gradient holds an infinity or a NaN.
    pub first_non_finite: Option<usize>,
    /// Whether any parameter has a gradient.
    pub any_gradient: bool,
}

/// JSON has no infinity.
mod as_bits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &f64, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u64(value.to_bits())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
        u64::deserialize(from).map(f64::from_bits)
    }
}

/// What a step did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// The update is under way.
    Applied {
        /// The global norm of the unscaled gradients, before clipping.
        norm: f64,
    },
    /// A gradient was not finite. All were dropped, and only the loss scale may have changed.
    Skipped {
        /// The first parameter with such a gradient.
        parameter: usize,
    },
    /// No parameter had a gradient, so nothing changed.
    NoGradients,
}

impl Engine {
    /// Plans `parameters`, given in forward order, and reserves their disk and memory.
    pub fn new(
        parameters: Vec<Parameter>,
        settings: &Settings,
        device: Arc<dyn Device>,
    ) -> Result<Self> {
        let settings = &mut settings.clone();
        settings.ram.machine_bytes = Some(machine::memory_limit_bytes());
        let plan = Plan::new(parameters, settings, device.pinned_bytes())?;
        let swap = Swap::create(&plan, settings)?;
        Budget::of(settings).admit(&plan)?;
        Self::over(plan, settings, device, swap)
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
        let count = plan.parameters.len();
        let core = Arc::new(Core::new(plan, settings, device, swap, pool)?);
        let ledger = Ledger {
            has_gradient: vec![false; count],
            step_counts: vec![0; count],
            has_master: vec![false; count],
            use_order: UseOrder::new(count),
            reading_ahead: false,
            policy: Policy::new(settings.gradient_clipping, settings.loss_scale.as_ref()),
        };
        let engine = Self {
            lanes: Lanes::start(
                core.plan
                    .state
                    .ring_slots
                    .max(2 * core.compute.current_num_threads()),
            )?,
            fetchers: Fetchers::start(&core)?,
            lookout: Lookout::start(core.clone())?,
            landing: Queue::start(core.clone())?,
            core,
            ledger: Mutex::new(ledger),
        };
        engine.fill_fresh_sums().map(|()| engine)
    }

    /// Where everything lives.
    pub fn plan(&self) -> &Plan {
        &self.core.plan
    }

    /// The instruction set in use.
    pub fn instruction_set(&self) -> &'static str {
        self.core.kernels.name()
    }

    /// The threads that update.
    pub fn threads(&self) -> usize {
        self.core.compute.current_num_threads()
    }

    /// The disk traffic so far.
    pub fn traffic(&self) -> Traffic {
        self.core.swap.traffic()
    }

    /// The factor that the gradients of the next step must carry; 1 without a loss scale.
    pub fn loss_scale(&self) -> f64 {
        self.ledger.lock().policy.loss_scale()
    }

    /// Queues `scale` times a gradient on the device to be added to the parameter's, and returns.
    ///
    /// The engine drops `gradient` once it has left the device. To bound the device memory that is
    /// held meanwhile, wait for [`Milestone::GradientsBelow`].
    pub fn push_gradient(
        &self,
        parameter: usize,
        gradient: DeviceBuffer,
        dtype: Dtype,
        scale: f32,
    ) -> Result<()> {
        self.core.progress.guard(|| {
            self.check_trainable(parameter)?;
            self.check_whole(parameter, gradient.len_bytes(), dtype)?;
            let mut ledger = self.ledger.lock();
            let landing = self.open_gradient(&mut ledger, parameter);
            self.landing.push(
                &self.core,
                Arrival {
                    parameter,
                    dtype,
                    scale,
                    landing,
                },
                gradient,
            );
            Ok(())
        })
    }

    /// Adds a gradient in host memory to the parameter's.
    pub fn add_gradient(&self, parameter: usize, gradient: Floats<'_>) -> Result<()> {
        self.core.progress.guard(|| {
            let dtype = match gradient {
                Floats::F32(_) => Dtype::F32,
                Floats::Bf16(_) => Dtype::Bf16,
                Floats::F16(_) => Dtype::F16,
            };
            self.check_trainable(parameter)?;
            self.check_whole(parameter, gradient.len() * dtype.size_bytes(), dtype)?;
            let mut ledger = self.ledger.lock();
            self.core.progress.wait(Milestone::GradientsLanded)?;
            let landing = self.open_gradient(&mut ledger, parameter);
            self.core.land(
                Arrival {
                    parameter,
                    dtype,
                    scale: 1.0,
                    landing,
                },
                0,
                gradient,
            )
        })
    }

    /// Forgets a parameter's gradient. A step skips a parameter without one wholly.
    pub fn clear_gradient(&self, parameter: usize) -> Result<()> {
        self.core.progress.guard(|| {
            self.parameter(parameter)?;
            self.ledger.lock().has_gradient[parameter] = false;
            Ok(())
        })
    }

    /// Waits for the gradients to land, and measures them.
    pub fn norm(&self) -> Result<Norm> {
        let ledger = self.ledger.lock();
        self.core.progress.wait(Milestone::GradientsLanded)?;
        let mut norm = Norm::default();
        for parameter in (0..ledger.has_gradient.len()).filter(|&p| ledger.has_gradient[p]) {
            let squares: f64 = self.core.squares[parameter].lock().iter().sum();
            norm.sum_of_squares += squares;
            norm.any_gradient = true;
            if !squares.is_finite() {
                norm.first_non_finite.get_or_insert(parameter);
            }
        }
        Ok(norm)
    }

    /// Clips the gradients by their global norm, starts the update, and consumes them.
    ///
    /// `groups` has an entry for each parameter, frozen or not. No copy on the device is written before
    /// `weights_free`, which the caller records behind its last use of the old weights.
    pub fn step(&self, groups: &[Group], weights_free: Event) -> Result<Outcome> {
        self.step_with_norm(self.norm()?, groups, weights_free)
    }

    /// [`step`](Self::step) for one rank of several, with every rank's [`norm`](Self::norm) merged.
    pub fn step_with_norm(
        &self,
        norm: Norm,
        groups: &[Group],
        weights_free: Event,
    ) -> Result<Outcome> {
        self.core.progress.guard(|| {
            self.check_groups(groups)?;
            let ledger = &mut *self.ledger.lock();
            self.core.progress.wait(Milestone::Idle)?;
            if !norm.any_gradient {
                return Ok(Outcome::NoGradients);
            }
            if let Some(parameter) = norm.first_non_finite {
                return self.skip(ledger, parameter);
            }
            let norm = norm.sum_of_squares.sqrt() / ledger.policy.loss_scale();
            let gradient_scale = ledger.policy.accept(norm);
            let pages = ledger
                .use_order
                .pages(self.plan(), |p| ledger.has_gradient[p]);
            let steps = groups.iter().enumerate().map(|(p, group)| {
                std::mem::take(&mut ledger.has_gradient[p]).then(|| {
                    ledger.step_counts[p] += 1;
                    ledger.has_master[p] = true;
                    group.at(ledger.step_counts[p], gradient_scale)
                })
            });
            self.core.start_update(
                &self.lanes,
                Pass {
                    steps: steps.collect(),
                    pages,
                    weights_free,
                },
            );
            (ledger.use_order, ledger.reading_ahead) = (UseOrder::new(groups.len()), false);
            Ok(Outcome::Applied { norm })
        })
    }

    /// Waits for `milestone`, and returns false if `timeout` passes first.
    ///
    /// The next update takes parameters in the order that their weights were waited for.
    pub fn wait_for(&self, milestone: Milestone, timeout: Duration) -> Result<bool> {
        if let Milestone::Weights(parameter) | Milestone::Fetched(parameter) = milestone {
            self.parameter(parameter)?;
            self.ledger.lock().use_order.note_use(parameter);
        }
        let wait = |timeout| self.core.progress.wait_for(milestone, timeout);
        Ok(wait(Duration::ZERO)? || self.lookout.stall(&self.core, || wait(timeout))?)
    }

    pub(crate) fn meters(&self) -> &Meters {
        &self.core.meters
    }

    /// Waits until nothing is left to land, update, write or fetch.
    pub fn synchronize(&self) -> Result<()> {
        self.core.progress.wait(Milestone::Idle)
    }

    fn open_gradient(&self, ledger: &mut Ledger, parameter: usize) -> Landing {
        // The first gradient means that backward has begun, and the disk has nothing else to do.
        if !std::mem::replace(&mut ledger.reading_ahead, true) && self.plan().state.ring_slots > 0 {
            self.core.read_ahead(
                &self.lanes,
                ledger
                    .use_order
                    .pages(self.plan(), |p| ledger.has_master[p]),
            );
        }
        match std::mem::replace(&mut ledger.has_gradient[parameter], true) {
            true => Landing::Add,
            false => Landing::Overwrite,
        }
    }

    fn skip(&self, ledger: &mut Ledger, parameter: usize) -> Result<Outcome> {
        let name = self.parameter(parameter)?.name.clone();
        ledger.has_gradient.fill(false);
        if ledger.policy.skip() {
            return Ok(Outcome::Skipped { parameter });
        }
        Err(Error::Diverged {
            steps: ledger.policy.skips_in_a_row,
            parameter: name,
        })
    }

    pub(crate) fn check_groups(&self, groups: &[Group]) -> Result<()> {
        let (given, wanted) = (groups.len(), self.plan().parameters().len());
        if given != wanted {
            return Err(Error::Invalid(format!(
                "{given} groups for {wanted} parameters"
            )));
        }
        let planned = self.plan().optimizer;
        for (group, parameter) in groups.iter().zip(self.plan().parameters()) {
            if parameter.trainable && group.optimizer() != planned {
                return Err(Error::Invalid(format!(
                    "the group of '{}' is for {}, but Settings::optimizer is {planned}",
                    parameter.name,
                    group.optimizer()
                )));
            }
        }
        groups.iter().try_for_each(Group::check)
    }

    pub(crate) fn parameter(&self, index: usize) -> Result<&Parameter> {
        let all = self.plan().parameters();
        all.get(index)
            .ok_or_else(|| Error::Invalid(format!("no parameter {index}: there are {}", all.len())))
    }

    fn check_trainable(&self, parameter: usize) -> Result<()> {
        match self.parameter(parameter)? {
            Parameter {
                trainable: true, ..
            } => Ok(()),
            Parameter { name, .. } => Err(Error::Invalid(format!("'{name}' is frozen"))),
        }
    }

    pub(crate) fn check_whole(
        &self,
        parameter: usize,
        len_bytes: usize,
        dtype: Dtype,
    ) -> Result<()> {
        let Parameter { name, elements, .. } = self.parameter(parameter)?;
        if len_bytes == elements * dtype.size_bytes() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "'{name}' has {elements} elements, which are not {len_bytes} bytes of {dtype}"
        )))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Jobs run in order, so this returns when the pool has let go of the engine's memory.
        self.core.compute.broadcast(|_| ());
    }
}
