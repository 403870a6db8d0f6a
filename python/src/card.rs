//! The device's budget, and the schedule of its cache.

use offramp::Error;
use offramp::binding::{self, DeviceRequest, Gauge, Move, Share, Visit};
use pyo3::prelude::*;

use crate::calls::{exception, from_json, to_json};

#[pyfunction]
pub fn plan_device(request: &str) -> PyResult<String> {
    let plan = |request: DeviceRequest| to_json(&request.plan(binding::LIVE_PARAMETERS as usize));
    from_json(request).and_then(plan).map_err(exception)
}

/// The block that is fetched, the one that gives up its slot, and whether a new slot lies apart.
/// With neither block, the allocator is trimmed.
type Step = (Option<usize>, Option<usize>, bool);

/// Its calls are short, and keep the GIL.
#[pyclass(module = "offramp._native")]
#[derive(Default)]
pub struct Schedule(binding::Schedule);

impl Schedule {
    fn run<T>(&mut self, work: impl FnOnce(&mut binding::Schedule) -> T) -> PyResult<T> {
        Error::catching(|| Ok(work(&mut self.0))).map_err(exception)
    }
}

#[pymethods]
impl Schedule {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn set_share(
        &mut self,
        number: usize,
        bound_bytes: usize,
        floor_bytes: usize,
        ahead_bytes: usize,
    ) {
        let share = Share {
            bound_bytes,
            floor_bytes,
            ahead_bytes,
        };
        self.0.set_share(number, share);
    }

    fn add(&mut self, share: usize, size_bytes: usize, shape: usize) -> usize {
        self.0.add(share, size_bytes, shape)
    }

    fn set_on_disk(&mut self, block: usize, is_on_disk: bool) -> PyResult<()> {
        self.run(|schedule| schedule.set_on_disk(block, is_on_disk))
    }

    fn remove(&mut self, block: usize) -> PyResult<()> {
        self.run(|schedule| schedule.remove(block))
    }

    fn note_absent(&mut self, block: usize) -> PyResult<()> {
        self.run(|schedule| schedule.note_absent(block))
    }

    fn note_stale(&mut self, block: usize, is_worthless: bool) -> PyResult<()> {
        self.run(|schedule| schedule.note_stale(block, is_worthless))
    }

    fn restart(&mut self) {
        self.0.restart();
    }

    fn forget_passes(&mut self) {
        self.0.forget_passes();
    }

    fn held_bytes(&self, share: Option<usize>) -> usize {
        self.0.held_bytes(share)
    }

    /// `gauge` has the fields of [`Gauge`].
    fn enter(
        &mut self,
        blocks: Vec<usize>,
        is_backward: bool,
        has_gradients: bool,
        input_elements: usize,
        gauge: Option<(usize, usize, usize)>,
    ) -> PyResult<Vec<Step>> {
        let visit = Visit {
            is_backward,
            has_gradients,
            input_elements,
            gauge: gauge.map(|(capacity_bytes, reserved_bytes, allocated_bytes)| Gauge {
                capacity_bytes,
                reserved_bytes,
                allocated_bytes,
            }),
        };
        let step = |one| match one {
            Move::Evict(block) => (None, Some(block), false),
            Move::Trim => (None, None, false),
            Move::Fetch {
                block,
                from,
                is_apart,
            } => (Some(block), from, is_apart),
        };
        self.run(|schedule| {
            schedule
                .enter(&blocks, visit)
                .into_iter()
                .map(step)
                .collect()
        })
    }

    fn leave(&mut self, blocks: Vec<usize>) -> PyResult<Vec<usize>> {
        self.run(|schedule| schedule.leave(&blocks))
    }

    fn empty(&mut self) -> Vec<usize> {
        self.0.empty()
    }
}
