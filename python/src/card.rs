//! The device's budget, and the schedule of its cache.

use std::sync::{Mutex, PoisonError};

use offramp::Error;
use offramp::binding::{self, Batch, DeviceRequest, Gauge, Move, Needs, Share, Visit};
use pyo3::prelude::*;

use crate::calls::{exception, from_json, to_json};

#[pyfunction]
pub fn plan_device(request: &str) -> PyResult<String> {
    let plan = |request: DeviceRequest| to_json(&request.plan(binding::LIVE_PARAMETERS as usize));
    from_json(request).and_then(plan).map_err(exception)
}

#[pyfunction]
pub fn fit_activations(request: &str) -> PyResult<String> {
    let choose = |(needs, batch): (Needs, Batch)| to_json(&needs.choose(&batch));
    from_json(request).and_then(choose).map_err(exception)
}

/// The block that is fetched, the one that gives up its slot, and whether a new slot lies apart.
/// With neither block, the allocator is trimmed.
type Step = (Option<usize>, Option<usize>, bool);

/// Its calls are short, and keep the GIL. A lock, since PyO3 would keep a borrow while it builds the
/// result, when the collector may free a block and call again.
#[pyclass(frozen, module = "offramp._native")]
#[derive(Default)]
pub struct Schedule(Mutex<binding::Schedule>);

impl Schedule {
    fn run<T>(&self, work: impl FnOnce(&mut binding::Schedule) -> T) -> PyResult<T> {
        let mut schedule = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let result = Error::catching(|| Ok(work(&mut schedule)));
        drop(schedule);
        result.map_err(exception)
    }
}

#[pymethods]
impl Schedule {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn set_share(
        &self,
        number: usize,
        bound_bytes: usize,
        floor_bytes: usize,
        ahead_bytes: usize,
    ) -> PyResult<()> {
        let share = Share {
            bound_bytes,
            floor_bytes,
            ahead_bytes,
        };
        self.run(|schedule| schedule.set_share(number, share))
    }

    fn add(&self, share: usize, size_bytes: usize, shape: usize) -> PyResult<usize> {
        self.run(|schedule| schedule.add(share, size_bytes, shape))
    }

    fn set_on_disk(&self, block: usize, is_on_disk: bool) -> PyResult<()> {
        self.run(|schedule| schedule.set_on_disk(block, is_on_disk))
    }

    fn remove(&self, block: usize) -> PyResult<()> {
        self.run(|schedule| schedule.remove(block))
    }

    fn note_absent(&self, block: usize) -> PyResult<()> {
        self.run(|schedule| schedule.note_absent(block))
    }

    fn note_stale(&self, block: usize, is_worthless: bool) -> PyResult<()> {
        self.run(|schedule| schedule.note_stale(block, is_worthless))
    }

    fn restart(&self) -> PyResult<()> {
        self.run(binding::Schedule::restart)
    }

    fn forget_passes(&self) -> PyResult<()> {
        self.run(binding::Schedule::forget_passes)
    }

    fn held_bytes(&self, share: Option<usize>) -> PyResult<usize> {
        self.run(|schedule| schedule.held_bytes(share))
    }

    /// `gauge` has the fields of [`Gauge`].
    fn enter(
        &self,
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

    fn leave(&self, blocks: Vec<usize>) -> PyResult<Vec<usize>> {
        self.run(|schedule| schedule.leave(&blocks))
    }

    fn empty(&self) -> PyResult<Vec<usize>> {
        self.run(binding::Schedule::empty)
    }
}
