//! What the command line runs to examine a machine, or to plan for one. Training needs none of it.

mod planner;
mod stress;
mod survey;
mod update_rate;

pub use planner::Question;
pub use stress::run as stress;
pub use survey::{DriveSurvey, MachineSurvey};
pub use update_rate::update_rate;
