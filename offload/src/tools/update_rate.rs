//! How fast this machine's cores update parameters.

use std::sync::Arc;
use std::time::Instant;

use offramp_gpu::{Event, Host};
use offramp_simd::{Dtype, Floats};

use crate::base::Result;
use crate::engine::Engine;
use crate::optim::Group;
use crate::plan::{Parameter, Settings};

/// Together their state is larger than a processor's caches.
const TENSORS: usize = 24;
const ELEMENTS: usize = 1 << 20;

/// The bf16 parameters that AdamW updates in a second, in the best of three steps.
pub fn update_rate() -> Result<f64> {
    let parameters = vec![Parameter::new("weight", ELEMENTS, Dtype::Bf16); TENSORS];
    let engine = Engine::new(parameters, &Settings::default(), Arc::new(Host))?;
    let (gradient, mut seconds) = (vec![1e-3; ELEMENTS], f64::INFINITY);
    for _ in 0..3 {
        (0..TENSORS).try_for_each(|at| engine.add_gradient(at, Floats::F32(&gradient)))?;
        let start = Instant::now();
        engine.step(&[Group::adamw(1e-5); TENSORS], Event::done())?;
        engine.synchronize()?;
        seconds = seconds.min(start.elapsed().as_secs_f64());
    }
    Ok((TENSORS * ELEMENTS) as f64 / seconds)
}
