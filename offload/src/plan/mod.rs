//! Where every byte goes: a pure function of the parameters and the settings.
//!
//! Parameters are cut into segments, and consecutive segments form a page. Each page has an
//! extent in three layouts: optimizer state, gradients and weights. A layout keeps its first pages
//! in RAM and the rest in the swap file, behind a ring of page-sized slots.
//!
//! Sizes and budgets belong here, and the accounts of what the process holds. Nothing here allocates them, or opens a file.

mod account;
mod budget;
mod card;
mod checks;
pub(crate) mod forecast;
mod journal;
mod layout;
mod pages;
mod placement;
mod replanning;
mod rounds;
mod settings;
#[cfg(test)]
mod tests;
mod tiers;
mod traffic;

pub use account::Account;
pub use budget::{Budget, Ram};
pub use card::{
    Batch, DevicePlan, DeviceRequest, Gauge, ModelBytes, Move, Needs, Schedule, Share, Visit,
};
pub(crate) use journal::{JOURNAL_STEPS, JournalPlan, has_idle_time};
pub(crate) use layout::{DiskPage, Layout};
pub(crate) use pages::{BLOCK_ELEMENTS, Piece, Segment, in_bytes};
pub use placement::Plan;
pub(crate) use placement::{MAX_RING_SLOTS, SECTOR_BYTES};
pub use replanning::Demand;
pub(crate) use replanning::Replanner;
pub use rounds::{MOST_MICRO_BATCHES, Window, turns_save_time};
pub use settings::{Parameter, Settings, SwapFolder};
pub(crate) use traffic::DriveBytes;
pub use traffic::Rates;
