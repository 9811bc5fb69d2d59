//! The engine: a source turns files into frames, and a sink turns frames into durable files.
//!
//! Each end has one coordinator, on the thread of the control connection, that holds all progress.
//! Pinned workers move the data and report to it. Neither end needs a home or an index.

mod pipeline;
pub mod sink;
pub mod source;
mod streams;
mod switchboard;

pub use pipeline::{Pipeline, Placement, Receivers, StreamPlan, fixed_method};
pub use streams::{hold_streams, keep_streams};
pub use switchboard::{End, Switchboard};

use std::time::Duration;

/// How often a long file gets a line in the transfer logs.
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// How many operations a lane may have outstanding, when this many sessions share the process.
/// Each operation holds a file open at both ends.
pub fn window_for(sessions: usize) -> usize {
    const KEPT_FOR_SOCKETS: u64 = 700;
    let spare = crate::io::sys::raise_open_file_limit().saturating_sub(KEPT_FOR_SOCKETS);
    (spare / (3 * sessions.max(1) as u64)).clamp(16, 8192) as usize
}
