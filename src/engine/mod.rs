//! The engine moves bytes from an origin to a target, and knows nothing else about either.
//!
//! [`origin`] and [`target`] are its two ports. A [`source`] reads origins and sends frames. A [`sink`]
//! receives them and hands them to a target. Each end has one coordinator, on the thread of the control
//! connection, that holds all progress. Pinned threads move the data and report to their coordinator.

pub mod blocks;
mod decoders;
mod limits;
pub mod origin;
mod placement;
pub mod sink;
pub mod source;
mod streams;
mod switchboard;
pub mod target;

pub use limits::{LEAST_WINDOW, PROGRESS_EVERY, window_for};
pub use placement::{Placement, Receivers};
pub use source::{Pipeline, StreamPlan, one_shot_config};
pub use streams::{hold_streams, hold_streams_beside_tunnel, keep_streams};
pub use switchboard::{End, Switchboard};
