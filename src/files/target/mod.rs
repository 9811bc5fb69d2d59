//! A tree of files as the engine's target. Each file is staged beside its place, and then renamed into it.
//!
//! This folder has the mechanics. What may be overwritten, and what is recorded, is decided by [`TreeRules`]:
//! `replication/subordinate/replica/` has a replica's, and `copy/directory.rs` a plain directory's.

mod ahead;
mod assemble;
mod base;
mod batch;
mod destination;
mod expand;
mod in_place;
mod prepare;
mod publisher;
mod state;
mod survey;
mod tail;
mod tree_target;
mod twins;
mod write;

pub use assemble::Assembly;
pub use destination::{Destination, Guard, LinkDestFile};
pub use in_place::InPlacePatch;
pub use publisher::{Applied, Obstacle, Publisher, StaleJournal, require_moved};
pub use state::FileAttempt;
pub use tail::Tail;
pub use tree_target::{Ready, TreeRules, TreeTarget};
pub use twins::{Twins, sketch_of};
