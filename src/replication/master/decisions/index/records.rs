//! The values that the index holds: nodes, journal entries and counters. This module touches nothing.

use crate::wire::control::{Arrival, Lane};
use crate::wire::{Kind, RelPath, Stat, Timestamp, Xattrs};

/// An append entry covers at most this much, so that a long one becomes visible in steps.
pub const MOST_TAIL_BYTES: u64 = 16 << 20;

/// Where an entry is in the journal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EntryKey {
    pub lane: Lane,
    pub position: u64,
}

/// A file, directory or link.
#[derive(Clone, Debug)]
pub struct IndexNode {
    /// The node's lineage, which is the position of its first entry.
    pub id: u64,
    pub path: RelPath,
    pub stat: Stat,
    /// A hash of the file handle, which follows the file through renames. Some file systems have none.
    pub identity: Option<u64>,
    pub link_target: Vec<u8>,
    /// A directory's extended attributes. A file's are read when it is sent.
    pub xattrs: Xattrs,
    /// The entry that stands for the node once earlier ones are trimmed.
    pub latest: Option<EntryKey>,
    /// The position of the node's last entry of any kind, in each lane.
    pub touched: [u64; 2],
    /// The position of the node's last `Whole` entry.
    pub rewritten: u64,
    /// The position of the entry from which the node has had its present inode.
    pub replaced: u64,
    /// The journal's last position when `stat` was recorded.
    pub seen: u64,
    /// How many events had been read when `stat` was recorded.
    pub heard: u64,
    /// The file's latest arrival at its present path.
    pub arrival: Option<Arrival>,
    /// The position of the entry with which it arrived.
    pub arrived: u64,
    /// Set once the lineage has ended. The node stays until its `Delete` entry is trimmed.
    pub ending: Option<Ending>,
}

impl IndexNode {
    pub fn lane(&self) -> Lane {
        self.latest.map_or(Lane::Ordered, |latest| latest.lane)
    }

    pub fn is_dir(&self) -> bool {
        self.stat.kind == Kind::Dir
    }

    pub fn data_bytes(&self) -> u64 {
        if self.stat.kind == Kind::File { self.stat.size } else { 0 }
    }

    pub fn is_delivered(&self, positions: [u64; 2]) -> bool {
        Lane::ALL.iter().all(|&lane| self.touched[lane] <= positions[lane])
    }

    /// Whether the file was rewritten in place since a version that a subordinate at `positions` has.
    pub fn was_written_in_place(&self, positions: [u64; 2]) -> bool {
        self.replaced < self.rewritten && self.replaced <= positions[self.lane()]
    }

    pub fn has_vanished(&self) -> bool {
        self.ending.is_some_and(|ending| ending.vanished)
    }

    /// Whether this node is a present name of the file that `other` stands for.
    pub fn is_live_name_of(&self, other: &Self) -> bool {
        self.ending.is_none()
            && self.stat.kind == Kind::File
            && self.identity.is_some()
            && self.identity == other.identity
    }

    /// Whether a file that looks like `stat` is this node's. `identity` costs a system call, so it is asked last.
    pub fn is_same_file(&self, stat: &Stat, identity: impl FnOnce() -> Option<u64>) -> bool {
        *stat == self.stat || (stat.inode == self.stat.inode && identity() == self.identity)
    }
}

/// The end of a lineage.
#[derive(Clone, Copy, Debug)]
pub struct Ending {
    /// The position of the `Delete` entry.
    pub position: u64,
    /// The file was deleted, rather than replaced, pruned or excluded.
    pub vanished: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Whole {
        size: u64,
    },
    Tail {
        from: u64,
        size: u64,
    },
    /// The node has a new path, by an earlier rename.
    Moved {
        size: u64,
    },
    /// A directory's attributes changed.
    Touch,
    /// `replaces` is the node that the rename overwrote, or 0.
    Rename {
        from: RelPath,
        is_dir: bool,
        replaces: u64,
    },
    Delete(Fate),
}

/// What becomes of a file on the replicas once the master no longer has it. `propagate` is `PROPAGATE_DELETES`.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Stays,
    Goes,
    /// The file is named like the journal of a database that is still there.
    Companion {
        was_watched: bool,
        propagate: bool,
    },
    /// The file was renamed to `to`, where it is the node `successor` in the other lane.
    Superseded {
        to: RelPath,
        successor: Option<u64>,
        propagate: bool,
    },
}

impl Change {
    /// How many bytes the change adds to a subordinate's lag.
    pub fn bytes(&self) -> u64 {
        match *self {
            Self::Whole { size } => size,
            Self::Tail { from, size } => size - from,
            _ => 0,
        }
    }

    /// The file's size, for a change that can stand for the whole node.
    pub fn size(&self) -> Option<u64> {
        match *self {
            Self::Whole { size } | Self::Tail { size, .. } | Self::Moved { size } => Some(size),
            _ => None,
        }
    }

    /// One change that does both this and `next` to the same node, if there is one.
    pub fn merged_with(&self, next: &Self) -> Option<Self> {
        match (self, next) {
            (&Self::Tail { from, .. }, &Self::Tail { size, .. }) if size >= from && size - from <= MOST_TAIL_BYTES => {
                Some(Self::Tail { from, size })
            }
            (Self::Whole { .. }, &Self::Tail { size, .. } | &Self::Whole { size }) => Some(Self::Whole { size }),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct JournalEntry {
    pub node: u64,
    /// The node's path at the time.
    pub path: RelPath,
    pub change: Change,
    pub seen_at: Timestamp,
    /// The entry's own position, or that of the first entry merged into it.
    pub since: u64,
    /// The other lane must have delivered its entries up to here first. An urgent entry overtakes
    /// everything but the history of its own path.
    pub after: u64,
    /// The entry that this one makes needless.
    pub supersedes: Option<EntryKey>,
}

impl JournalEntry {
    /// The paths that the entry renames or deletes.
    pub fn reshaped_paths(&self) -> Vec<&RelPath> {
        match &self.change {
            Change::Rename { from, .. } => vec![from, &self.path],
            Change::Delete(_) => vec![&self.path],
            _ => vec![],
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    /// The run that last opened the index.
    pub run: u64,
    /// The last position given out, in either lane.
    pub last: u64,
    /// The last position given out in each lane.
    pub heads: [u64; 2],
    /// Entries up to here are trimmed.
    pub floors: [u64; 2],
    /// The bytes of all entries ever made. The sum wraps.
    pub bytes: u64,
}

impl Counters {
    /// Whether a subordinate at `positions` has every entry. After a crash of the master, a position may be past its head.
    pub fn is_delivered(&self, positions: [u64; 2]) -> bool {
        Lane::ALL.iter().all(|&lane| self.heads[lane] <= positions[lane])
    }
}

/// One opening of the index.
#[derive(Clone, Copy)]
pub struct IndexRun {
    /// Random, and new each time.
    pub id: u64,
    /// Positions above this are of this run.
    pub start: u64,
}

impl IndexRun {
    /// Whether the node's stat was recorded in this run, so that no change since can have gone unwatched.
    pub fn has_seen(&self, node: &IndexNode) -> bool {
        node.seen > self.start
    }
}
