//! Files on disk: a tree that cannot be left, staging, syncs, and the record of what pts wrote.
//!
//! Calls here block on the disk. Some read the clock, and none touches the network.

mod acl;
mod areas;
pub mod aside;
pub mod attributes;
pub mod cache;
pub mod carry;
pub mod companions;
pub mod content;
pub mod database;
mod digest;
mod dir;
mod editor;
mod entered;
mod error;
mod known_volumes;
mod ledger;
mod patch;
pub mod pipes;
pub mod redo;
mod spelling;
mod staging;
pub mod stored;
mod trays;
mod tree;
mod unsynced;
mod volume;
mod walk;
pub mod writers;

pub use areas::{Stager, StagingAreas};
pub use digest::digest;
pub use dir::{Dir, stat_of};
pub use editor::{Editor, KEPT_DIR, kept_bytes};
pub use error::{Doing, Error, Result};
pub use known_volumes::{KnownVolumes, Refilled};
pub use ledger::{
    ANY_EVENT, ArrivalEvent, ConsumedFile, IntentRecord, Ledger, LedgerChange, PRESUMED_VERSION, Record, Trust,
    present_event_position,
};
pub use patch::patch;
pub use spelling::{Clash, Spelling};
pub use staging::{Owner, PartialDir, STAGING_DIR, Staged, StagedEntry, Staging};
pub use tree::{Capacity, Lookups, Tree, make_dirs, outlast_lease, parent_and_name, real_path};
pub use unsynced::Unsynced;
pub use volume::{FileSystem, Mount};
pub use walk::{Walk, WalkEntry};
