//! The protocol's decisions, as state machines without I/O or clocks, so that a seeded simulation
//! can drive them.

mod auto;
mod flights;
mod inbox;
mod outbox;
mod plan;
#[cfg(test)]
mod simulation;

pub use auto::Auto;
pub use flights::{Flights, Planned};
pub use inbox::{Inbox, Offered};
pub use outbox::{Finished, Outbox, Proposed, Suspended};
pub use plan::{Layout, Piece, Treatment};
