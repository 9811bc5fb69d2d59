//! What becomes of the events in the ledgers: `ON_ARRIVAL` runs for each, and `pts events` lists them.
//!
//! `hook` decides what to do about the next event, and `process` runs the command.

mod events;
mod hook;
mod process;

use std::time::Duration;

pub(super) use events::list_events;
pub(super) use hook::{await_running_hooks, keep_running_hook};
pub use process::{SUPERVISE_FLAG, supervise};

/// An event stays for this long, and for as long as the hook has not dealt with it.
pub(super) const KEEP_EVENTS: Duration = Duration::from_secs(7 * 24 * 3600);
