//! The master's threads and its dialling task. Each sleeps, reads the clock and does I/O, and leaves the
//! choices to `decisions/`.

mod ahead;
mod check;
pub mod dial;
mod feed;
mod poll;
pub mod scrub;
mod spawn;
pub mod watch;

pub use spawn::spawn;
