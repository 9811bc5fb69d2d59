//! Questions that a master asks about a replica, outside the order of operations.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::control::Lane;
use super::{Attributes, Hash, Outline, RelPath, Stat};

/// The most paths in one question or answer. With the longest paths it still fits a message.
pub const PAGE_ENTRIES: usize = 256;
/// The most that may be unanswered.
pub const MOST_QUESTIONS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    /// Compare the ledger with the disk under this path, and record doubts.
    Audit(RelPath),
    /// The next page of doubts under `top`.
    Doubts { top: RelPath, after: Option<RelPath> },
    /// These files were reread and found equal. Drop their doubts if they have not changed since.
    Clear(Vec<(RelPath, Stat)>),
    /// Read these ranges now. With `sync`, also make sure that the files are on disk.
    Digest { ranges: Vec<(RelPath, Range<u64>)>, sync: bool },
    /// The next page of names. A path starts a new listing, with the given id.
    List { id: u64, start: Option<RelPath> },
    /// The master has nothing left to send, so partial files that were not touched for this long
    /// are abandoned.
    Reclaim { idle: std::time::Duration },
    /// Whether the lane that halted at this path is worth another try. If not, the answer is an error.
    Ready { lane: Lane, path: RelPath, needed_bytes: u64 },
    /// The master's `DATA_DIR` has these attributes. Let nobody into the replica whom they keep out.
    Restrict(Attributes),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Doubts(Vec<Doubt>),
    /// One for each range asked about; `None` where there is no such file.
    Digests(Vec<Result<Option<Digest>, String>>),
    /// Empty at the end of the listing.
    Names(Vec<RelPath>),
}

/// A file that the subordinate cannot vouch for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Doubt {
    pub path: RelPath,
    pub lineage: u64,
    /// Present if the file is as it was written, and only needs comparing with the master's.
    pub unchecked: Option<Stat>,
    /// The file should have left this path, and could not be deleted or renamed.
    pub is_doomed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    pub stat: Stat,
    pub outline: Outline,
    /// Of the range, or of a link's target. `None` if the file ends before the range does.
    pub hash: Option<Hash>,
}
