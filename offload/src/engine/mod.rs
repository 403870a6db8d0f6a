//! The engine: gradients in, one step, weights out.
//!
//! [`Engine`] decides, in its `ledger` and on the caller's thread. `state`, `gradients` and
//! `weights` each keep one store, and the state may have a `journal`.
//! The workers of `landing`, `update` and `fetch` move values
//! through them and over the `bus`, and report to the `tracker`, which is where anyone waits.
//! Nothing here knows of configs, of checkpoints' files or of the service.
//!
//! # The order of locks
//!
//! A thread takes the ledger, then a page of state, of the journal's bases, of gradients, of weights
//! and of the journal's logs, and may leave any out. It holds at most one page on disk of each
//! store, so even a ring of one slot cannot deadlock. The other locks come last, and are held only
//! for a moment: a gradient's squares, a segment's overwritten weights, a mirror, a pager's ring,
//! the meters and the tracker's counts.
//!
//! A download holds a slot of the pinned ring before all of these, and an upload takes one after
//! them. Each direction has slots of its own, so neither waits for the other.
//!
//! No worker takes the ledger, so the caller may hold it while it waits for them. Nobody waits for
//! a [`Milestone`] while holding a page, since the awaited work may need it.

mod api;
mod arithmetic;
mod board;
mod bus;
mod compactor;
mod fetch;
mod gradients;
mod journal;
mod landing;
mod ledger;
mod order;
#[cfg(test)]
mod origin_tests;
mod overwrites;
mod peer;
mod state;
mod succession;
#[cfg(test)]
mod tests;
mod tracker;
mod update;
mod weights;
mod worker;

pub use api::Engine;
pub(crate) use board::Board;
pub use fetch::{Part, Placed};
pub(crate) use ledger::as_bits;
pub use ledger::{Norm, Outcome, Terms};
pub use tracker::Milestone;
