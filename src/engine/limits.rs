//! Figures that both ends of a session use.

use std::time::Duration;

use crate::wire::control::MOST_OUTSTANDING;

/// How often a long file gets a line in the transfer logs.
pub const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// No sink has a smaller window, so a source may offer this many operations before it is told.
pub const LEAST_WINDOW: usize = 16;

/// How many operations a lane may have outstanding, when this many sessions share the process.
///
/// The limit on open files decides, because each operation holds a file open at both ends.
pub fn window_for(sessions: usize) -> usize {
    const KEPT_FOR_SOCKETS: u64 = 700;
    let spare = crate::io::sys::raise_open_file_limit().saturating_sub(KEPT_FOR_SOCKETS);
    (spare / (3 * sessions.max(1) as u64)).clamp(LEAST_WINDOW as u64, MOST_OUTSTANDING as u64) as usize
}
