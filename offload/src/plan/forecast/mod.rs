//! What a job would hold and how long its steps would take, on a machine that is only described.
//!
//! The engine's own plans place the pages and size the rounds. Figures are floats here, since a job
//! that is asked about may be of any size.

mod engines;
mod job;
mod on_card;
mod places;
mod speed;

pub(crate) use engines::Engines;
pub(crate) use job::{Batch, Job, Machine, Setup, Workload};
pub use on_card::{ACTIVATION_WINDOW_SHARE, SUM_SHARE};
pub(crate) use places::{Placement, in_mebibytes};
pub(crate) use speed::Speed;
