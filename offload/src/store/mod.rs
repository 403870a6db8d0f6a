//! Keeps bytes where the plan has put them: pages in RAM or behind the pager, and files on disk.
//!
//! Only `origins`, which casts weights as it reads them, knows what the bytes mean.
//!
//! # Who owns a page
//!
//! Whoever holds its [`Page`], and nobody else in this process. A resident page has a lock of its
//! own, and a run of such pages can be locked together, in ascending order. A page on disk is owned through a lease of its slot in
//! the ring, for whose end a second user waits. A dropped page stays in its slot, changes
//! and all, until it is written back or the slot is needed.
//!
//! Two users hold no `Page`. The caller reads and writes resident weights through their address,
//! and the other ranks read the arena and the swap file. The engine's milestones keep both apart
//! from the update. Since ranks cannot see the ring, every write of weights is written back at once.

mod blobs;
pub(crate) mod disk;
mod moves;
mod origins;
mod pager;
mod pages;
mod scratch;
mod swap;
mod transfers;
mod volume;

pub use blobs::{Blob, Blobs};
pub(crate) use moves::Move;
#[cfg(test)]
pub(crate) use origins::{ListedFile, Origin};
pub use origins::{Listing, Origins};
pub(crate) use pages::{Page, Store};
pub use scratch::Scratch;
pub use swap::Traffic;
pub(crate) use swap::{Files, JournalFiles, Swap};
pub use volume::free_bytes;
pub(crate) use volume::{Backing, DRIVE_VARIABLE, Volume};
