//! The engine in a process of its own, so that training state outlives the trainer.
//!
//! The service runs the very same [`Session`](crate::session::Session) as an embedded engine, over a
//! device whose memory is the client's. `docs/service.md` has the protocol, which is private
//! to one build. Sockets and jobs belong here; training does not.

mod client;
mod connection;
mod handover;
mod job;
mod lender;
mod protocol;
mod registry;
mod remote;
mod saves;
mod server;
mod socket;
#[cfg(test)]
mod tests;

pub use client::{Client, Control};
pub use handover::Opening;
pub use saves::Saves;
pub use server::{Options, Server};

/// For the service's own log. A closed stderr is no reason to lose a job.
fn note(message: std::fmt::Arguments<'_>) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "offramp: {message}");
}
