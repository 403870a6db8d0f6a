//! What the command line runs to examine a machine. Training needs none of it.

mod stress;
mod survey;
mod update_rate;

pub use stress::run as stress;
pub use survey::{DriveSurvey, MachineSurvey};
pub use update_rate::update_rate;
