//! Files on disk: a tree that cannot be left, staging, syncs, and the record of what is ours.

pub mod cache;
pub mod content;
pub mod database;
mod digest;
mod editor;
mod error;
mod ledger;
mod staging;
mod tree;
mod walk;

pub use digest::digest;
pub use editor::{Editor, KEPT_DIR, Unsynced, apply_meta, kept_bytes};
pub use error::{Doing, Error, Result};
pub use ledger::{Change, Ledger, Record, Trust};
pub use staging::{Entry, Owner, Staged, Staging};
pub use tree::{Dir, Tree, make_dirs, parent_and_name, stat_of};
pub use walk::{Found, Walk};
