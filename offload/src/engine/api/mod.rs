//! The engine's methods. Each checks its arguments, waits if it must, and hands over to a part.

mod start;
mod step;
mod tiers;

use std::sync::Arc;
use std::time::Duration;

use bytemuck::cast_slice;
use offramp_gpu::{Device, DeviceBuffer};
use offramp_simd::{Dtype, Floats, Kernels, Landing};
use parking_lot::Mutex;

use super::board::Board;
use super::bus::{Bus, Lookout};
use super::fetch::{Fetchers, Part, Placed};
use super::gradients::{Arrival, Gradients};
use super::landing::LandingQueue;
use super::ledger::Ledger;
use super::peer::{self, Peer};
use super::state::OptimizerState;
use super::succession::{Move, Stores, move_pages};
use super::tracker::{Milestone, Tracker};
use super::update::Updater;
use super::weights::HostWeights;
use crate::base::{Arena, Error, Meters, Result};
use crate::optim::{Field, PolicyState};
use crate::plan::{Parameter, Plan, Replanner, Settings};
use crate::store::{Swap, Traffic};

/// An optimizer over a fixed list of parameters, which methods name by their index.
///
/// Weights start as zeros. [`step`](Self::step) returns before the update has run; whatever reads
/// or writes a parameter through the engine waits for its part of it. Dropping the engine lets the
/// update finish.
pub struct Engine {
    // Workers come first, so that the thread which drops the engine frees its device buffers.
    updater: Updater,
    landing: LandingQueue,
    fetchers: Fetchers,
    lookout: Lookout,
    state: Arc<OptimizerState>,
    gradients: Arc<Gradients>,
    weights: Arc<HostWeights>,
    bus: Bus,
    swap: Swap,
    /// Of the files that it has had.
    closed_traffic: Traffic,
    settings: Settings,
    replanner: Mutex<Replanner>,
    ledger: Mutex<Ledger>,
    tracker: Arc<Tracker>,
    meters: Arc<Meters>,
    plan: Arc<Plan>,
    kernels: Kernels,
}

impl Engine {
    /// Where everything lives.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The instruction set in use.
    pub fn instruction_set(&self) -> &'static str {
        self.kernels.name()
    }

    /// The threads that update.
    pub fn threads(&self) -> usize {
        self.updater.threads()
    }

    /// The disk traffic so far.
    pub fn traffic(&self) -> Traffic {
        self.swap.traffic().and(self.closed_traffic)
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
        self.push_gradients(&[parameter], gradient, dtype, scale)
    }

    /// [`push_gradient`](Self::push_gradient) for several, which lie back to back in `gradients`
    /// and so cross the bus in one copy.
    pub fn push_gradients(
        &self,
        parameters: &[usize],
        gradients: DeviceBuffer,
        dtype: Dtype,
        scale: f32,
    ) -> Result<()> {
        self.tracker.guard(|| {
            let len_bytes = |p: usize| self.plan.parameters[p].elements * dtype.size_bytes();
            (parameters.iter()).try_for_each(|&p| self.plan.check_trainable(p))?;
            let Some((&last, others)) = parameters.split_last() else {
                return Err(Error::Invalid("a push names no parameter".to_owned()));
            };
            let others_bytes = others.iter().map(|&p| len_bytes(p)).sum();
            let Some(last_bytes) = gradients.len_bytes().checked_sub(others_bytes) else {
                return Err(Error::Invalid(format!(
                    "{gradients:?} lacks some gradients"
                )));
            };
            self.plan.check_whole(last, last_bytes, dtype)?;
            let mut ledger = self.ledger.lock();
            let contents = parameters.iter().map(|&parameter| {
                let arrival = Arrival {
                    parameter,
                    dtype,
                    scale,
                    landing: self.open_gradient(&mut ledger, parameter),
                };
                (arrival, len_bytes(parameter))
            });
            self.landing.push(contents.collect(), gradients);
            Ok(())
        })
    }

    /// Adds a gradient in host memory to the parameter's.
    pub fn add_gradient(&self, parameter: usize, gradient: Floats<'_>) -> Result<()> {
        self.tracker.guard(|| {
            let (dtype, bytes): (_, &[u8]) = match gradient {
                Floats::F32(values) => (Dtype::F32, cast_slice(values)),
                Floats::Bf16(values) => (Dtype::Bf16, cast_slice(values)),
                Floats::F16(values) => (Dtype::F16, cast_slice(values)),
            };
            self.plan.check_trainable(parameter)?;
            self.plan.check_whole(parameter, bytes.len(), dtype)?;
            let mut ledger = self.ledger.lock();
            self.tracker.wait(Milestone::GradientsLanded)?;
            let landing = self.open_gradient(&mut ledger, parameter);
            let arrival = Arrival {
                parameter,
                dtype,
                scale: 1.0,
                landing,
            };
            self.gradients.land(arrival, 0, bytes)?;
            self.tracker.wait(Milestone::GradientsLanded)
        })
    }

    /// Forgets a parameter's gradient. A step skips a parameter without one wholly.
    pub fn clear_gradient(&self, parameter: usize) -> Result<()> {
        self.tracker.guard(|| {
            self.plan.parameter(parameter)?;
            self.ledger.lock().has_gradient[parameter] = false;
            Ok(())
        })
    }

    /// Waits for `milestone`, and returns false if `timeout` passes first.
    ///
    /// The next update takes parameters in the order that their weights were waited for.
    pub fn wait_for(&self, milestone: Milestone, timeout: Duration) -> Result<bool> {
        if let Milestone::Weights(parameter) | Milestone::Fetched(parameter) = milestone {
            self.plan.parameter(parameter)?;
            self.ledger.lock().use_order.note_use(parameter);
        }
        let wait = |timeout| self.tracker.wait_for(milestone, timeout);
        Ok(wait(Duration::ZERO)? || self.lookout.stall(|| wait(timeout))?)
    }

    /// Waits until nothing is left to land, update, write or fetch. The journal may still be
    /// compacting.
    pub fn synchronize(&self) -> Result<()> {
        self.tracker.wait(Milestone::Idle)
    }

    /// Copies the parameter's summed gradient to the device, in the plan's type for it and with
    /// the loss scale still in it. A cleared or consumed one stays readable until the next arrives.
    pub fn fetch_gradient(&self, parameter: usize, target: &DeviceBuffer) -> Result<()> {
        self.fetch_gradient_to(self.bus.untimed(), parameter, target)
    }

    /// Reads `field` of the elements from `start` on.
    pub fn read(
        &self,
        parameter: usize,
        field: Field,
        start: usize,
        out: &mut [f32],
    ) -> Result<()> {
        self.plan.check_kept(parameter, field)?;
        self.with_finished(parameter, |_| self.state.read(parameter, field, start, out))
    }

    /// Sets `field` of the elements from `start` on. Setting masters sets the weights too, also in
    /// a mirror, which the device must not be using. Compact moments are rounded to nearest, so
    /// writing what was read restores them exactly.
    pub fn write(
        &self,
        parameter: usize,
        field: Field,
        start: usize,
        values: &[f32],
    ) -> Result<()> {
        self.plan.check_kept(parameter, field)?;
        self.with_finished(parameter, |_| {
            self.state.write(parameter, field, start, values)
        })?;
        self.ledger.lock().has_master[parameter] |= field == Field::Master;
        Ok(())
    }

    /// The updates that a parameter has had, which set its bias correction.
    pub fn step_count(&self, parameter: usize) -> Result<u64> {
        self.plan.parameter(parameter)?;
        Ok(self.ledger.lock().step_counts[parameter])
    }

    /// Restores a [`step_count`](Self::step_count).
    pub fn set_step_count(&self, parameter: usize, count: u64) -> Result<()> {
        self.plan.parameter(parameter)?;
        self.ledger.lock().step_counts[parameter] = count;
        Ok(())
    }

    /// Starts copying a parameter's weights to `target` as soon as its update is finished, and
    /// returns. Wait for [`Milestone::Fetched`] before using them.
    pub fn fetch(&self, parameter: usize, target: &DeviceBuffer) -> Result<()> {
        let (peer, bytes) = (None, 0..target.len_bytes());
        let parts = vec![Part { peer, parameter }];
        self.fetch_block(
            parameter,
            &[Placed {
                parameter,
                parts,
                bytes,
            }],
            target,
        )
    }

    /// Keeps `mirror`, which already holds the parameter's weights, up to date after each step.
    pub fn attach_mirror(&self, parameter: usize, mirror: DeviceBuffer) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            self.plan
                .check_whole(parameter, mirror.len_bytes(), dtype)?;
            self.weights.attach_mirror(parameter, mirror);
            Ok(())
        })
    }

    /// Lets go of every mirror, once the running update has reached them.
    pub(crate) fn detach_mirrors(&self) -> Result<()> {
        self.synchronize().map(|()| self.weights.detach_mirrors())
    }

    /// Takes the weights in `source`, on the device, as the parameter's. Masters keep their extra
    /// precision wherever the weight stays the same.
    pub fn pull_weights(&self, parameter: usize, source: DeviceBuffer) -> Result<()> {
        self.pull_weights_from(self.bus.untimed(), parameter, source)
    }

    /// [`pull_weights`](Self::pull_weights) from host memory. A mirror is left as it is.
    pub fn write_weights(&self, parameter: usize, weights: &[u8]) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            self.plan.check_whole(parameter, weights.len(), dtype)?;
            self.weights
                .write(parameter, 0, weights, self.has_remainders(parameter))
        })
    }

    /// The address of a parameter's weights in RAM, where the update writes them in place; None if
    /// any are on disk. It is valid for the engine's life.
    ///
    /// Touch them only between [`Milestone::Weights`] and the next step, and report a write with
    /// [`note_overwrite`](Self::note_overwrite).
    pub fn weights_address(&self, parameter: usize) -> Result<Option<*mut u8>> {
        self.plan.parameter(parameter)?;
        Ok(self.weights.address(parameter))
    }

    /// Reports a write through [`weights_address`](Self::weights_address), with the bytes that
    /// were there `before`. Without them, every weight counts as changed.
    pub fn note_overwrite(&self, parameter: usize, before: Option<&[u8]>) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            if let Some(before) = before {
                self.plan.check_whole(parameter, before.len(), dtype)?;
            }
            match self.has_remainders(parameter) {
                true => self.weights.note_overwrite(parameter, before),
                false => Ok(()),
            }
        })
    }

    fn open_gradient(&self, ledger: &mut Ledger, parameter: usize) -> Landing {
        // The first gradient means that backward has begun, and the disk has nothing else to do.
        if let Some(pages) = ledger.pages_to_read_ahead(&self.plan) {
            self.updater.read_ahead(pages);
        }
        ledger.open_gradient(parameter)
    }

    /// Runs `work`, with the parameter's type, once its update is finished.
    fn with_finished<T>(
        &self,
        parameter: usize,
        work: impl FnOnce(Dtype) -> Result<T>,
    ) -> Result<T> {
        self.tracker.guard(|| {
            let dtype = self.plan.parameter(parameter)?.dtype;
            self.tracker.wait(Milestone::Weights(parameter))?;
            work(dtype)
        })
    }

    fn has_remainders(&self, parameter: usize) -> bool {
        self.plan.parameters[parameter].dtype == Dtype::Bf16
            && self.ledger.lock().has_master[parameter]
    }
}

/// What ranks, checkpoints and the service need beyond the API. Ranges are theirs to check.
impl Engine {
    pub(crate) fn meters(&self) -> &Arc<Meters> {
        &self.meters
    }

    /// Zero if the drive had no room for the one that was planned.
    pub(crate) fn journal_bytes(&self) -> u64 {
        self.swap
            .journal
            .as_ref()
            .map_or(0, |_| self.plan.journal_bytes())
    }

    pub(crate) fn board(&self) -> &Board {
        &self.tracker.board
    }

    pub(crate) fn weights_arena(&self) -> &Arc<Arena> {
        self.weights.store().arena()
    }

    /// What the other ranks on this machine pass to [`join`](Self::join).
    pub(crate) fn invitation(&self) -> Result<String> {
        let origins = self.swap.origins.as_deref();
        peer::invitation(&self.plan, &self.weights, origins, self.board())
    }

    /// Opens the weights of other ranks, each given by its rank and its invitation. A fetch fails
    /// if one of them dies, or takes longer than `timeout` over an update.
    pub(crate) fn join(&self, invitations: &[(usize, String)], timeout: Duration) -> Result<()> {
        let peers = invitations
            .iter()
            .map(|(rank, text)| Peer::open(*rank, text, timeout));
        self.fetchers.join(peers.collect::<Result<_>>()?)
    }

    /// Latches a failure between the ranks, and returns the engine's first failure.
    pub(crate) fn fail(&self, message: String) -> Result<()> {
        self.tracker.guard(|| Err(Error::Rank(message)))
    }

    /// [`fetch`](Self::fetch) of several tensors, all of which count as fetches of `parameter`.
    pub(crate) fn fetch_block(
        &self,
        parameter: usize,
        tensors: &[Placed],
        target: &DeviceBuffer,
    ) -> Result<()> {
        self.tracker.guard(|| {
            self.plan.parameter(parameter)?;
            for tensor in tensors {
                self.plan.parameter(tensor.parameter)?;
                self.ledger.lock().use_order.note_use(tensor.parameter);
            }
            self.fetchers.fetch(&self.plan, parameter, tensors, target)
        })
    }

    pub(crate) fn fetch_gradient_to(
        &self,
        device: &dyn Device,
        parameter: usize,
        target: &DeviceBuffer,
    ) -> Result<()> {
        self.tracker.guard(|| {
            self.plan.check_trainable(parameter)?;
            let dtype = self.plan.gradient_dtype(parameter);
            self.plan
                .check_whole(parameter, target.len_bytes(), dtype)?;
            self.gradients.upload(parameter, device, target)
        })
    }

    pub(crate) fn pull_weights_from(
        &self,
        device: &dyn Device,
        parameter: usize,
        source: DeviceBuffer,
    ) -> Result<()> {
        self.with_finished(parameter, |dtype| {
            self.plan
                .check_whole(parameter, source.len_bytes(), dtype)?;
            self.weights
                .pull(parameter, device, source, self.has_remainders(parameter))
        })
    }

    pub(crate) fn read_weights(
        &self,
        parameter: usize,
        start: usize,
        out: &mut [u8],
    ) -> Result<()> {
        self.with_finished(parameter, |_| self.weights.read(parameter, start, out))
    }

    /// For a frozen parameter, which has no masters to set them through.
    pub(crate) fn restore_weights(
        &self,
        parameter: usize,
        start: usize,
        bytes: &[u8],
    ) -> Result<()> {
        self.with_finished(parameter, |_| self.weights.restore(parameter, start, bytes))
    }

    pub(crate) fn has_gradient(&self, parameter: usize) -> bool {
        self.ledger.lock().has_gradient[parameter]
    }

    pub(crate) fn read_gradient(
        &self,
        parameter: usize,
        start: usize,
        out: &mut [f32],
    ) -> Result<()> {
        self.tracker
            .guard(|| self.gradients.read(parameter, start, out))
    }

    /// Sets a run of whole blocks of the gradient. All of its runs must be set, in order.
    pub(crate) fn restore_gradient(
        &self,
        parameter: usize,
        start: usize,
        values: &[f32],
        scale: f32,
    ) -> Result<()> {
        self.tracker.guard(|| {
            self.ledger.lock().has_gradient[parameter] = true;
            let arrival = Arrival {
                parameter,
                dtype: Dtype::F32,
                scale,
                landing: Landing::Overwrite,
            };
            self.gradients.land(arrival, start, cast_slice(values))
        })
    }

    pub(crate) fn policy_state(&self) -> PolicyState {
        self.ledger.lock().policy.state()
    }

    pub(crate) fn restore_policy(&self, state: &PolicyState) {
        self.ledger.lock().policy.restore(state);
    }

    /// Takes the clipping and the loss scale of `settings`, and keeps what the scale has learnt.
    pub(crate) fn adopt_policy(&self, settings: &Settings) {
        let mut policy = settings.policy();
        policy.restore(&self.policy_state());
        self.ledger.lock().policy = policy;
    }

    /// Takes over from `old`, each of whose parameters has the index in `places` here. A failure
    /// leaves neither engine whole, so it latches.
    pub(crate) fn succeed(&self, old: &Self, places: &[usize], keeps_weights: bool) -> Result<()> {
        old.synchronize()?;
        let fits = |(was, &place): (&Parameter, &usize)| {
            self.plan.parameters.get(place).is_some_and(|is| {
                (is.elements, is.dtype) == (was.elements, was.dtype)
                    && is.trainable >= was.trainable
            })
        };
        let parameters = &old.plan.parameters;
        if places.len() != parameters.len() || !parameters.iter().zip(places).all(fits) {
            return Err(Error::Invalid(
                "the new engine lacks a parameter".to_owned(),
            ));
        }
        let (was, mut is) = (old.ledger.lock(), self.ledger.lock());
        is.policy.restore(&was.policy.state());
        let moves = places.iter().enumerate().map(|(from, &parameter)| {
            is.has_gradient[parameter] = was.has_gradient[from];
            is.has_master[parameter] = was.has_master[from];
            is.step_counts[parameter] = was.step_counts[from];
            Move {
                parameter,
                has_gradient: was.has_gradient[from],
                has_remainders: was.has_master[from] && parameters[from].dtype == Dtype::Bf16,
            }
        });
        let moves: Vec<_> = moves.collect();
        let moved = move_pages(&old.stores(), &self.stores(), &moves, keeps_weights);
        moved.or_else(|cause| {
            let message = format!("the optimizer's state is half moved to a new engine: {cause}");
            old.fail(message.clone()).and(self.fail(message))
        })
    }

    fn stores(&self) -> Stores<'_> {
        Stores {
            plan: &self.plan,
            state: &self.state,
            gradients: &self.gradients,
            weights: &self.weights,
        }
    }

    /// Finishes the update, and lets go of the gradients since and of all the caller's memory.
    pub(crate) fn forget_client(&self) -> Result<()> {
        self.synchronize()?;
        self.ledger.lock().has_gradient.fill(false);
        self.weights.detach_mirrors();
        Ok(())
    }
}
