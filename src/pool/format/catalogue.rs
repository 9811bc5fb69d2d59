//! The catalogue's values, as plain data. `catalogue/keys.rs` says under which key each is kept.
//!
//! A guard compares a value's bytes with those of the value as it was read and encoded again. So
//! whoever adds a format here must write what the old one can hold in the old one, as [`Head`] does. The other way is
//! to rewrite the stored values, and raise [`CATALOGUE_FORMAT`].

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings::Policy;
use super::table_name::TableName;
use super::{Checksum, Stored, StoredMeta, first_format};

/// The catalogue as a whole states its format, so that a release refuses a later format before it acts.
pub const CATALOGUE_FORMAT: u32 = 1;
/// A part's segments are limited because a reader makes a list of them. The largest put has a quarter as many.
const MOST_SEGMENTS_IN_PART: u32 = 1 << 20;

first_format!(bool, u32, u64, String, Id, Segment, Roster, Alive, BTreeMap<Id, Downtime>);
first_format!(Intent, Reader, Retirement, Freeze, Progress);

fn are_possible(parts: &[Part]) -> bool {
    parts.iter().all(|part| part.listing_segments < part.segments && part.segments <= MOST_SEGMENTS_IN_PART)
}

impl Stored for Head {
    const FORMAT: u8 = 2;
    type Previous = FirstHead;

    fn is_possible(&self) -> bool {
        are_possible(&self.parts) && !self.batches.is_empty()
    }

    fn as_previous(&self) -> Option<FirstHead> {
        let Self { name, table, version, is_dir, meta, copies, policy, parts, batches } = self.clone();
        batches.is_empty().then_some(FirstHead { name, table, version, is_dir, meta, copies, policy, parts })
    }
}

/// Format 1 has no batches.
#[derive(Serialize, Deserialize)]
pub struct FirstHead {
    name: TableName,
    table: Id,
    version: u64,
    is_dir: bool,
    meta: StoredMeta,
    copies: u8,
    policy: Policy,
    parts: Vec<Part>,
}

impl Stored for FirstHead {
    const FORMAT: u8 = 1;
    type Previous = Self;

    fn is_possible(&self) -> bool {
        are_possible(&self.parts)
    }
}

impl From<FirstHead> for Head {
    fn from(FirstHead { name, table, version, is_dir, meta, copies, policy, parts }: FirstHead) -> Self {
        Self { name, table, version, is_dir, meta, copies, policy, parts, batches: Vec::new() }
    }
}

/// An append that had an `--id`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// The checksum of the id.
    pub id: Checksum,
    /// The checksum of the bytes that the append was given.
    pub input: Checksum,
}

/// Names a worker, a table, an intent or a part. An id is random, and is never used twice.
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
    /// The checksum of the stored bytes.
    pub hash: Checksum,
}

/// Names a copy of a segment. Spelled out, the fields are the name of the copy's file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CopyName {
    pub segment: SegmentId,
    /// The intent under which the copy was written. No intent writes a segment twice to one worker.
    pub intent: Id,
    pub contents: Contents,
}

/// One file on one worker's shelf.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkerCopy {
    pub worker: Id,
    pub name: CopyName,
}

/// A worker that has a copy of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub worker: Id,
    /// The intent under which the copy was written.
    pub intent: Id,
    /// Whether the worker has found the copy missing, rotten or impossible to decode.
    pub is_damaged: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub contents: Contents,
    pub holders: Vec<Holder>,
}

/// What one put, append or merge stored.
///
/// A table is two sections: the listing of its files, and their data in that order. Each section is the concatenation of
/// the table's parts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// A part has the id of the intent that wrote it.
    pub id: Id,
    /// How many of the segments belong to the listing. The listing's segments come first.
    pub listing_segments: u32,
    /// The number of segments in both sections. The data has at least one, even if it is empty.
    pub segments: u32,
    /// The table has the last so many bytes of the part's data. Only a recovery makes that less than all, when it finds
    /// the beginning of a merged part elsewhere too.
    pub data_bytes: u64,
}

/// A table's current version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub name: TableName,
    /// The table's identity. A table that replaces this one under the same name has another id.
    pub table: Id,
    pub version: u64,
    pub is_dir: bool,
    /// The metadata of the table's top. If the top has an ACL, the mode here is one that is safe without the ACL, and
    /// the listing has the true mode.
    pub meta: StoredMeta,
    /// The value of `COPIES`: how many copies each segment has besides the first.
    pub copies: u8,
    pub policy: Policy,
    pub parts: Vec<Part>,
    /// The latest batches, oldest first.
    pub batches: Vec<Batch>,
}

/// A worker's stage of life in the pool. A worker only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Service {
    /// Data has not been spread to the worker yet.
    New,
    Settled,
    /// The worker has been giving up its copies since this version of the roster.
    Draining(u64),
    /// The worker has been empty and out of the pool since this version of the roster.
    Removed(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub address: String,
    /// A worker without a zone is a zone of its own.
    pub zone: Option<String>,
    pub weight: f64,
    pub scrub_every: Option<Duration>,
    pub service: Service,
}

/// The pool's workers. The roster is one record, so that one comparison guards a decision about the whole membership.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    pub version: u64,
    pub members: BTreeMap<Id, Member>,
}

/// Shows that a worker is up. The record is kept under the worker's lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alive {
    pub address: String,
    pub free_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Downtime {
    /// The total grows while the worker is down, and shrinks slowly while it is up.
    pub total: Duration,
    pub outages: u32,
    pub is_down: bool,
    /// Whether the worker has been down so often that it is kept empty.
    pub is_flapping: bool,
}

/// Every copy is written under an intent, so that a write which does not finish can be undone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    /// The version of the roster from which the writer chooses its workers, and later its witnesses.
    pub roster_version: u64,
    /// The only worker that is written to, if that is known.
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
    /// The table's version before the commit. Readers of that version or an earlier one need the obsolete parts.
    pub previous: Option<Reader>,
    /// The workers that should record the commit.
    pub witnesses: Vec<Id>,
    /// The witnesses that were out of reach when last called, so that others stood in. `None` until enough have heard.
    pub missed: Option<Vec<Id>>,
    /// How many workers must record the commit, so that their records survive as many failures as the table does.
    pub quorum: usize,
    /// Only a commit with new data needs its full quorum even while workers are down.
    pub has_new_data: bool,
    pub dropped_table: Option<Id>,
    /// The parts that the old head listed, and the new one does not.
    pub obsolete_parts: Vec<Id>,
    /// Copies that the writer gave up on, but that a worker whose answer never came may have stored.
    pub abandoned_copies: Vec<WorkerCopy>,
}

/// Pins a version of a table, and all later ones. The record is kept under the reader's lease.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reader {
    pub table: Id,
    pub version: u64,
}

/// An order to one worker to unlink copies. A worker unlinks no copy without one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Retirement {
    pub copies: Vec<CopyName>,
    /// An aborted intent, all of whose copies are to be unlinked.
    pub aborted: Option<Id>,
    /// The tables and parts whose end is the reason for the retirement.
    pub tombstones: Vec<Id>,
}

/// While a freeze exists, nothing is committed, moved or unlinked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Freeze {
    pub cause: String,
    /// The worker that froze the pool, or a recovery's own random id.
    pub by: Id,
}

/// The planner's report, which is kept under the planner's lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub workers_up: u64,
    pub workers_down: u64,
    pub tables: u64,
    /// The tables with fewer copies within reach than they should have.
    pub tables_short_of_copies: u64,
    /// The tables with no copy of some segment within reach.
    pub tables_unreadable: u64,
    pub bytes_moved: u64,
    pub bytes_left: u64,
    /// The rate of the latest moves.
    pub bytes_per_second: u64,
    /// Why nothing has moved for a while, although something should.
    pub stall: Option<String>,
}
