//! The catalogue's values. `catalogue/keys.rs` says under which key each is kept.
//!
//! A guard compares a value's bytes with those of the value as it was read and encoded again. So
//! whoever adds a format here must also rewrite the stored values, and raise [`CATALOGUE_FORMAT`].

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings::{Policy, TableName};
use super::{Checksum, Stored, StoredMeta, first_format};

/// The catalogue as a whole states this, so that a release refuses a later one before it acts.
pub const CATALOGUE_FORMAT: u32 = 1;
/// The largest put has a quarter as many. A reader makes a list of this length.
const MOST_SEGMENTS_IN_PART: u32 = 1 << 20;

first_format!(bool, u32, u64, String, Id, Segment, Roster, Alive, BTreeMap<Id, Downtime>);
first_format!(Intent, Reader, Retirement, Freeze, Progress);

impl Stored for Head {
    const FORMAT: u8 = 1;
    type Previous = Self;

    fn is_possible(&self) -> bool {
        self.parts.iter().all(|part| part.listing_segments < part.segments && part.segments <= MOST_SEGMENTS_IN_PART)
    }
}

/// Random, and never used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub [u8; 16]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SegmentId {
    pub part: Id,
    pub index: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Contents {
    pub raw_bytes: u64,
    pub stored_bytes: u64,
    /// Of the stored bytes.
    pub hash: Checksum,
}

/// One copy of a segment. Spelled out, it is the name of its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CopyName {
    pub segment: SegmentId,
    /// The intent under which it was written. No intent writes a segment twice to one worker.
    pub intent: Id,
    pub contents: Contents,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub worker: Id,
    pub intent: Id,
    /// Its worker found it missing or rotten.
    pub is_damaged: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub contents: Contents,
    pub holders: Vec<Holder>,
}

/// What one put, append or merge stored. A table is two streams, each the concatenation of its
/// parts: the listing of its files, if it is a directory, and their bytes in that order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// That of the intent which wrote it.
    pub id: Id,
    /// These come first.
    pub listing_segments: u32,
    /// Of both streams. The data has at least one, even if it is empty.
    pub segments: u32,
    /// The table has the last so many bytes of the data. That is all of it, unless a recovery found the
    /// beginning of a merged part elsewhere too.
    pub data_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub name: TableName,
    /// A replacement is another table.
    pub table: Id,
    pub version: u64,
    pub is_dir: bool,
    /// If the top has an ACL, this mode is one that is safe without it, and the listing has the true one.
    pub meta: StoredMeta,
    pub copies: u8,
    pub policy: Policy,
    pub parts: Vec<Part>,
}

/// A worker only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Service {
    /// Data has not been spread to it yet.
    New,
    Settled,
    /// Since this version of the roster.
    Draining(u64),
    Removed(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub address: String,
    /// Without one it is a zone of its own.
    pub zone: Option<String>,
    pub weight: f64,
    pub scrub_every: Option<Duration>,
    pub service: Service,
}

/// One record, so that a decision about the whole membership is one comparison.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub version: u64,
    pub members: BTreeMap<Id, Member>,
}

/// Kept under a worker's lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alive {
    pub address: String,
    pub free_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Downtime {
    /// It grows while the worker is down, and shrinks slowly while it is up.
    pub sum: Duration,
    pub outages: u32,
    pub is_down: bool,
    pub is_flapping: bool,
}

/// Every write to a worker happens under one of these, so that it can be undone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    /// The roster from which it chooses its workers, and later its witnesses.
    pub roster_version: u64,
    /// The only worker that it writes to, if that is known.
    pub target: Option<Id>,
    pub phase: Phase,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Open,
    Aborted,
    Committed(Receipt),
}

/// What is left to do after a table's head has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub name: TableName,
    /// The table as it was. Readers of this version or an earlier one need the obsolete parts.
    pub previous: Option<Reader>,
    /// The workers that should hear of it.
    pub witnesses: Vec<Id>,
    /// Those that were out of reach when last called, so that others stood in. `None` until enough have heard.
    pub missed: Option<Vec<Id>>,
    /// How many workers must know, so that word of it survives as many failures as the table.
    pub quorum: usize,
    /// Only then does the acknowledgement wait for workers that are down.
    pub has_new_data: bool,
    pub dropped_table: Option<Id>,
    pub obsolete_parts: Vec<Id>,
    /// Copies that may have been stored by a worker whose answer never came.
    pub strays: Vec<(Id, CopyName)>,
}

/// Kept under a reader's lease.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reader {
    pub table: Id,
    pub version: u64,
}

/// A worker's only licence to unlink anything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Retirement {
    pub copies: Vec<CopyName>,
    /// All that was written under this aborted intent.
    pub aborted: Option<Id>,
    /// Tables and parts that no longer exist.
    pub tombstones: Vec<Id>,
}

/// While this exists, nothing is committed, moved or unlinked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Freeze {
    pub cause: String,
    pub by: Id,
}

/// The planner's report, under its lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub workers_up: u64,
    pub workers_down: u64,
    pub tables: u64,
    /// With fewer copies within reach than they should have, or with none of some segment.
    pub tables_short_of_copies: u64,
    pub tables_unreadable: u64,
    pub bytes_moved: u64,
    pub bytes_left: u64,
    /// Of the latest moves.
    pub bytes_per_second: u64,
    /// Why nothing has moved for a while, although something should.
    pub stall: Option<String>,
}
