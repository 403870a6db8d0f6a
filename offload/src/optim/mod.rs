//! What a step means: hyperparameters, clipping, the loss scale, and the remainders of masters.
//!
//! The arithmetic is `offramp_simd`'s. Nothing here knows where a value is kept, so the optimizer
//! that works on its caller's own tensors belongs here too.

mod group;
mod in_place;
mod policy;
mod remainders;

pub(crate) use group::Bound;
pub use group::{Field, Group, Optimizer, check_hyperparameter};
pub use in_place::{InPlaceOptimizer, InPlaceTensor};
pub use policy::LossScale;
pub(crate) use policy::{Policy, PolicyState};
pub(crate) use remainders::Overwritten;
