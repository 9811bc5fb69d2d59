//! What the catalogue holds, and under which keys. The order of fields and variants is the format.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings::{Policy, TableName};
use crate::wire::{Hash, Meta};

pub const FORMAT: u32 = 1;

/// Random, and never used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub [u8; 16]);

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&hex::encode(self.0))
    }
}

impl FromStr for Id {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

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
    pub hash: Hash,
}

/// One copy of a segment. Spelled out, it is the name of its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CopyName {
    pub segment: SegmentId,
    /// The intent under which it was written. No intent writes a segment twice to one worker.
    pub intent: Id,
    pub contents: Contents,
}

impl fmt::Display for CopyName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { segment: SegmentId { part, index }, intent, contents: Contents { raw_bytes, stored_bytes, hash } } =
            self;
        write!(out, "{part}-{index}-{intent}-{raw_bytes}-{stored_bytes}-{}", Id(*hash))
    }
}

impl CopyName {
    pub fn parse(text: &str) -> Option<Self> {
        let [part, index, intent, raw, stored, hash] = text.split('-').collect::<Vec<_>>().try_into().ok()?;
        let contents = Contents {
            raw_bytes: raw.parse().ok()?,
            stored_bytes: stored.parse().ok()?,
            hash: hash.parse::<Id>().ok()?.0,
        };
        let segment = SegmentId { part: part.parse().ok()?, index: index.parse().ok()? };
        Some(Self { segment, intent: intent.parse().ok()?, contents })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub worker: Id,
    pub intent: Id,
    /// Its worker found it missing or rotten.
    pub is_damaged: bool,
}

impl Holder {
    pub fn new(worker: Id, intent: Id) -> Self {
        Self { worker, intent, is_damaged: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub contents: Contents,
    pub holders: Vec<Holder>,
}

impl Segment {
    pub fn copy(&self, segment: SegmentId, holder: &Holder) -> CopyName {
        CopyName { segment, intent: holder.intent, contents: self.contents }
    }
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
    pub data_bytes: u64,
}

impl Part {
    pub fn segment_ids(&self) -> impl Iterator<Item = SegmentId> + use<> {
        let part = self.id;
        (0..self.segments).map(move |index| SegmentId { part, index })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub name: TableName,
    /// A replacement is another table.
    pub table: Id,
    pub version: u64,
    pub is_dir: bool,
    pub meta: Meta,
    pub copies: u8,
    pub policy: Policy,
    pub parts: Vec<Part>,
}

impl Head {
    pub fn holders_wanted(&self) -> usize {
        usize::from(self.copies) + 1
    }

    pub fn data_bytes(&self) -> u64 {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.data_bytes))
    }

    pub fn segment_ids(&self) -> impl Iterator<Item = SegmentId> {
        self.parts.iter().flat_map(Part::segment_ids)
    }

    /// The segment whose holders hear of the table's next commit, wherever its data goes.
    pub fn anchor(&self) -> SegmentId {
        SegmentId { part: self.parts.last().map(|part| part.id).unwrap_or_default(), index: 0 }
    }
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

impl Member {
    pub fn is_serving(&self) -> bool {
        self.service <= Service::Settled
    }

    pub fn is_removed(&self) -> bool {
        matches!(self.service, Service::Removed(_))
    }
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

impl Intent {
    /// The receipt of a commit that some witness has yet to hear of.
    pub fn unheard(&self) -> Option<&Receipt> {
        match &self.phase {
            Phase::Committed(receipt) if receipt.missed.as_ref().is_none_or(|missed| !missed.is_empty()) => {
                Some(receipt)
            }
            _ => None,
        }
    }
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
    pub gone: Vec<Id>,
}

/// While this exists, nothing is committed, moved or unlinked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("the pool is frozen, because {}; run `pts pool recover`", crate::wire::one_line(.cause))]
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Timestamp, encode};

    /// What a release has stored must open in every later one.
    #[test]
    fn format_1_is_spelled_as_it_was() {
        let (one, two) = (Id([1; 16]), Id([2; 16]));
        let segment = Segment {
            contents: Contents { raw_bytes: 7, stored_bytes: 5, hash: [3; 16] },
            holders: vec![Holder::new(one, two)],
        };
        assert_eq!(encode(&segment), [&[7, 5][..], &[3; 16], &[1], &one.0, &two.0, &[0]].concat());
        let name = format!("{}-9-{}-7-5-{}", "01".repeat(16), "02".repeat(16), "03".repeat(16));
        assert_eq!(CopyName::parse(&name), Some(segment.copy(SegmentId { part: one, index: 9 }, &segment.holders[0])));
        let meta = Meta { mode: 6, uid: 7, gid: 8, mtime: Timestamp { seconds: 5, nanos: 9 } };
        let parts = vec![Part { id: two, listing_segments: 1, segments: 2, data_bytes: 3 }];
        let head = Head {
            name: "a.b".parse().unwrap(),
            table: one,
            version: 4,
            is_dir: true,
            meta,
            copies: 2,
            policy: Policy::NoRedist,
            parts,
        };
        assert_eq!(
            encode(&head),
            [&b"\x03a.b"[..], &one.0, &[4, 1, 6, 7, 8, 10, 9, 2, 1, 1], &two.0, &[1, 2, 3]].concat()
        );
    }
}
