//! Decides what to journal: events for speed, scans for truth.
//!
//! A kernel event passes through `watches` (which path), `events` (the queue), `apply` (what it means)
//! and `recorder` (what differs from the index). `scan` feeds the same recorder, and `machine` says
//! whose turn it is. This folder sees the tree only through [`WatchedDisk`].

mod apply;
mod arrivals;
mod blind_spell;
mod chores;
mod disk;
mod events;
mod faults;
mod machine;
mod open_files;
mod recorder;
mod renames;
mod scan;
mod scan_queue;
mod upkeep;
mod watches;

pub use chores::{Chore, PeerPositions, Scanned};
pub use disk::{
    DirWalk, EventRead, FoundFile, Glance, KernelEvent, KernelEventKind, ListedName, Sight, WatchId, WatchedDisk,
    Watching,
};
pub use faults::FaultList;
pub use machine::{Watcher, WatcherPorts};
