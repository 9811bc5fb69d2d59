//! The commands that the master answers. Each runs on its caller's thread, and may read the tree and
//! the index, and ask the watcher and the subordinates.

mod archive;
mod finding;
mod prune;
mod quorum;
mod reach;
mod status;
mod verify;
mod wait;

pub use finding::{Client, Finding};
pub use quorum::Quorum;
pub use reach::{OnTrouble, Reached};
pub use status::{FileError, SubordinateStatus};
pub use verify::{OnDifference, Verification};
