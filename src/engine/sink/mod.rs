//! The receiving end of a session: takes frames off the streams, and leads a target through its steps.

mod coordinator;
mod handle;
mod receive;
mod shared;

pub use coordinator::SinkDriver;
pub use handle::Sink;
pub use receive::RECEIVED;
