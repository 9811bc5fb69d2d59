//! What the watcher asks its thread to do. This module touches nothing.

use super::faults::FaultList;
use crate::store::Error;
use crate::wire::{RelPath, Stat};

/// How far one subordinate is durable in each lane.
#[derive(Clone, PartialEq)]
pub struct PeerPositions {
    pub address: String,
    pub positions: [u64; 2],
}

/// The journal before and after a scan that was asked for.
pub struct Scanned {
    pub last_before: u64,
    pub heads_after: [u64; 2],
    /// Part of the tree is where a write through a mapping may leave a file's times unchanged.
    pub has_untimed_writes: bool,
}

/// Chores must be done in their order, and only after the transaction that gave rise to them is committed.
pub enum Chore {
    /// The journal has grown.
    WakeFeeders,
    /// Write the index to disk, with these positions.
    Flush(Vec<PeerPositions>),
    /// Call `Watcher::handle_trim`.
    Trim,
    AnswerScan {
        request: u64,
        scanned: Scanned,
    },
    /// Every change from before this run is in the journal.
    AnnounceFirstScanApplied,
    /// Every change from before this run is on disk.
    AnnounceFirstScanSaved,
    ShowFaults(FaultList),
    /// One of `WHOLE_FILES` is open and looks like this, or is no longer open.
    ShowOpenFile(RelPath, Option<Stat>),
    LogFault(Error),
    LogLostEvents,
    /// A FIFO, a socket or a device was skipped.
    LogSpecial(RelPath),
    /// A file was deleted before the watcher could look at it.
    LogVanished(RelPath),
}
