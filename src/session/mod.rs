//! The protocol's decisions, as state machines without I/O or clocks, so that a seeded simulation
//! can drive them.

mod auto;
mod eager;
mod flights;
mod inbox;
mod link_speed;
mod outbox;
mod plan;
#[cfg(test)]
mod simulation;
mod stream_count;
mod window;

pub use auto::Auto;
pub use eager::Eagerness;
pub use flights::{Flights, MOST_NARROWING_FRAMES, Planned};
pub use inbox::{Inbox, Offered};
pub use link_speed::LinkSpeed;
pub use outbox::{Finished, Outbox, Proposed, SharedLength, Suspended};
pub use plan::{Layout, Piece, Treatment};
pub use stream_count::{FEWEST_STREAMS, StreamCount, StreamSample, first_stream_count};
pub use window::Window;
