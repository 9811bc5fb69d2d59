//! The commands that the master answers. Each runs on its caller's thread, and may read the tree and
//! the index, and ask the watcher and the subordinates.

mod archive;
mod finding;
mod pause;
mod prune;
mod quorum;
mod reach;
mod relay;
mod status;
mod verify;
mod wait;

pub use finding::{Client, FailureCollector, Finding};
pub use prune::PruneTally;
pub use quorum::Quorum;
pub use verify::{OnDifference, Verification};
