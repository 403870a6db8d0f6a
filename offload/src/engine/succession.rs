//! Moves all that an engine holds into a new one, which trains more parameters.
//!
//! The old engine's RAM goes back page by page, so the two never need room for both. It is of no
//! use afterwards, except for weights that it was told to keep.

use offramp_simd::{Dtype, Landing};

use super::gradients::{Arrival, Gradients};
use super::state::OptimizerState;
use super::weights::HostWeights;
use crate::base::Result;
use crate::optim::Field;
use crate::plan::Plan;

/// An idle engine's parts.
pub(super) struct Stores<'a> {
    pub plan: &'a Plan,
    pub state: &'a OptimizerState,
    pub gradients: &'a Gradients,
    pub weights: &'a HostWeights,
}

/// Where one of the old engine's parameters goes, and what it has.
pub(super) struct Move {
    pub parameter: usize,
    pub has_gradient: bool,
    pub has_remainders: bool,
}

/// `moves` has an entry for each of the old engine's parameters.
pub(super) fn move_pages(
    old: &Stores<'_>,
    new: &Stores<'_>,
    moves: &[Move],
    keeps_weights: bool,
) -> Result<()> {
    for (page, segments) in old.plan.pages.iter().enumerate() {
        for segment in segments.clone() {
            move_segment(
                old,
                new,
                segment,
                &moves[old.plan.segments[segment].parameter],
            )?;
        }
        old.state.store().discard(page);
        old.gradients.store().discard(page);
        if !keeps_weights {
            old.weights.store().discard(page);
        }
    }
    Ok(())
}

fn move_segment(old: &Stores<'_>, new: &Stores<'_>, index: usize, to: &Move) -> Result<()> {
    let segment = &old.plan.segments[index];
    let (from, start) = (segment.parameter, segment.elements.start);
    let mut values = vec![0.0; segment.elements.len()];
    if old.plan.parameters[from].trainable {
        // A script that has swapped its weights out gets its masters back with them.
        old.state.read_masters_before_writes(index, &mut values)?;
        new.state
            .write(to.parameter, Field::Master, start, &values)?;
        for &field in old.plan.moments_of(&old.plan.parameters[from]) {
            old.state.read(from, field, start, &mut values)?;
            new.state.write(to.parameter, field, start, &values)?;
        }
    }
    if to.has_gradient {
        old.gradients.read(from, start, &mut values)?;
        let arrival = Arrival {
            parameter: to.parameter,
            dtype: Dtype::F32,
            scale: 1.0,
            landing: Landing::Overwrite,
        };
        new.gradients
            .land(arrival, start, bytemuck::cast_slice(&values))?;
    }
    let weights = &mut bytemuck::cast_slice_mut(&mut values)[..segment.weights.len()];
    old.weights.read(from, start, weights)?;
    new.weights
        .write(to.parameter, start, weights, to.has_remainders)
}
