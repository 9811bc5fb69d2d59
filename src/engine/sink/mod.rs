//! The receiving end of a session: takes frames off the streams, and leads a target through its steps.

mod coordinator;
mod handle;
mod receive;
mod shared;
mod steward;

pub use coordinator::SinkDriver;
pub use handle::Sink;
pub use receive::RECEIVED;
pub use steward::{Outcomes, Steward};
