//! Asks the engine's plan about one workload, and remembers the answers: a search asks thousands
//! of times, and a large model's plan takes a while.

use std::collections::HashMap;

use super::Job;
use crate::base::Result;
use crate::plan::traffic::Footprint;
use crate::plan::{Budget, Demand, Parameter, Plan, Settings};

/// Those of a large model take much RAM.
const KEPT_PLANS: usize = 3;

/// All that decides one rank's pages.
#[derive(Clone, PartialEq)]
struct Start {
    settings: Settings,
    has_card: bool,
    has_service: bool,
    holds_frozen: bool,
    is_reference: bool,
}

struct Answers {
    start: Start,
    first: Result<Footprint>,
    /// By whether the weights stay, and then by the activations' bytes and the passes.
    rooms: HashMap<bool, u64>,
    later: HashMap<(bool, u64, u32), Footprint>,
}

#[derive(Default)]
pub(crate) struct Engines {
    answers: Vec<Answers>,
    /// The newest last, each with the index of its answers.
    plans: Vec<(usize, Plan)>,
}

/// The engines of all ranks for one model of a job.
pub(super) struct Engine<'a> {
    engines: &'a mut Engines,
    job: Job<'a>,
    index: usize,
    pub at_start: Footprint,
}

impl Engines {
    /// Beside an earlier one that holds `held_bytes`. Fails as the engine would.
    pub(super) fn start<'a>(
        &'a mut self,
        job: Job<'a>,
        held_bytes: f64,
        is_reference: bool,
    ) -> Result<Engine<'a>> {
        let (setup, held_bytes) = (job.setup, (held_bytes / job.ranks()) as u64);
        let mut settings = setup.settings.clone().sharing_ram_with(job.machine.gpus);
        (settings.ram.held_bytes, settings.ram.held_under_cap_bytes) = (held_bytes, held_bytes);
        settings.ram.machine_bytes = Some(job.machine.ram_bytes);
        let has_frozen = is_reference || job.workload.weights.iter().any(|one| !one.is_trained);
        let start = Start {
            settings,
            // The service's engines see only their clients' memory.
            has_card: job.machine.has_card() && !setup.has_service,
            has_service: setup.has_service,
            holds_frozen: has_frozen && (setup.streams_weights || setup.has_service),
            is_reference,
        };
        let known = self.answers.iter().position(|one| one.start == start);
        let index = known.unwrap_or(self.answers.len());
        if known.is_none() {
            let plan = kept_plan(&mut self.plans, index, &start, job);
            self.answers.push(Answers {
                first: plan.map(|plan| Footprint::of(plan, job.machine.gpus)),
                start,
                rooms: HashMap::new(),
                later: HashMap::new(),
            });
        }
        Ok(Engine {
            at_start: self.answers[index].first.clone()?,
            engines: self,
            job,
            index,
        })
    }
}

impl Engine<'_> {
    /// The most RAM that one rank's activations could be given.
    pub fn activation_room(&mut self, weights_stay: bool) -> u64 {
        let Answers { start, rooms, .. } = &mut self.engines.answers[self.index];
        *rooms.entry(weights_stay).or_insert_with(|| {
            let demand = start.demand(0, 1, weights_stay);
            match kept_plan(&mut self.engines.plans, self.index, start, self.job) {
                Ok(plan) if !start.has_service => plan.activation_room(&start.settings, demand),
                Ok(plan) => demand.budget_bytes.saturating_sub(plan.host_bytes()),
                Err(_) => 0,
            }
        })
    }

    /// Once each rank has made room for `activation_bytes`.
    pub fn beside(&mut self, activation_bytes: u64, passes: u32, weights_stay: bool) -> Footprint {
        let Answers { start, later, .. } = &mut self.engines.answers[self.index];
        let demand = start.demand(activation_bytes, passes, weights_stay);
        let key = (
            weights_stay,
            activation_bytes.min(demand.budget_bytes),
            passes,
        );
        *later.entry(key).or_insert_with(|| {
            let plan = kept_plan(&mut self.engines.plans, self.index, start, self.job).ok();
            let movable = plan.filter(|_| !start.has_service);
            let moved = movable.and_then(|plan| plan.answering(&start.settings, demand));
            moved.map_or(self.at_start, |plan| {
                Footprint::of(&plan, self.job.machine.gpus)
            })
        })
    }
}

fn kept_plan<'a>(
    plans: &'a mut Vec<(usize, Plan)>,
    index: usize,
    start: &Start,
    job: Job<'_>,
) -> Result<&'a Plan> {
    let entry = match plans.iter().position(|&(known, _)| known == index) {
        Some(at) => plans.remove(at),
        None => (index, start.plan(job)?),
    };
    plans.drain(..plans.len().saturating_sub(KEPT_PLANS - 1));
    plans.push(entry);
    Ok(&plans[plans.len() - 1].1)
}

impl Start {
    fn plan(&self, job: Job<'_>) -> Result<Plan> {
        let shards = job.workload.weights.iter().map(|one| {
            let trainable = one.is_trained && !self.is_reference;
            let elements = one.elements.div_ceil(job.machine.gpus);
            Parameter {
                trainable,
                is_in_files: !trainable && !one.is_converted,
                ..Parameter::new(one.name.clone(), elements, job.workload.dtype)
            }
        });
        let held = shards.filter(|one| one.trainable || self.holds_frozen);
        let ring_bytes = Budget::of(&self.settings).pinned_ring_bytes();
        Plan::new(
            held.collect(),
            &self.settings,
            usize::from(self.has_card) * ring_bytes,
        )
    }

    fn demand(&self, activation_bytes: u64, passes: u32, weights_stay: bool) -> Demand {
        Demand {
            budget_bytes: Budget::of(&self.settings).left_bytes().unwrap_or(u64::MAX),
            activation_bytes,
            passes,
            weights_stay,
        }
    }
}
