//! What the command line runs to examine a machine. Training needs none of it.

mod stress;
mod survey;

pub use stress::run as stress;
pub use survey::MachineSurvey;
