//! What follows from the catalogue's records, whose fields are in `format/catalogue.rs`.
//!
//! This file touches nothing outside.

use std::fmt;
use std::str::FromStr;

pub use super::format::StoredMeta;
pub use super::format::catalogue::*;
use crate::wire::one_line;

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

impl fmt::Display for CopyName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let SegmentId { part, index } = self.segment;
        let Contents { raw_bytes, stored_bytes, hash } = self.contents;
        write!(out, "{part}-{index}-{}-{raw_bytes}-{stored_bytes}-{}", self.intent, Id(hash))
    }
}

impl CopyName {
    /// Reads the name of a copy's file.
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

impl Holder {
    pub fn new(worker: Id, intent: Id) -> Self {
        Self { worker, intent, is_damaged: false }
    }

    /// Returns whether two holders of one segment stand for the same file.
    pub fn is_same_copy(&self, other: &Self) -> bool {
        self.worker == other.worker && self.intent == other.intent
    }
}

impl Segment {
    /// Returns the name of a holder's copy. A record does not know its own id, so `segment` gives that.
    pub fn copy(&self, segment: SegmentId, holder: &Holder) -> CopyName {
        CopyName { segment, intent: holder.intent, contents: self.contents }
    }

    pub fn worker_copy(&self, segment: SegmentId, holder: &Holder) -> WorkerCopy {
        WorkerCopy { worker: holder.worker, name: self.copy(segment, holder) }
    }

    /// Returns the copy of every holder, damaged or not.
    pub fn worker_copies(&self, segment: SegmentId) -> impl Iterator<Item = WorkerCopy> {
        self.holders.iter().map(move |holder| self.worker_copy(segment, holder))
    }
}

impl Part {
    pub fn segment_ids(&self) -> impl Iterator<Item = SegmentId> + use<> {
        let part = self.id;
        (0..self.segments).map(move |index| SegmentId { part, index })
    }

    pub fn listing_ids(&self) -> impl Iterator<Item = SegmentId> + use<> {
        self.segment_ids().take(self.listing_segments as usize)
    }

    pub fn data_ids(&self) -> impl Iterator<Item = SegmentId> + use<> {
        self.segment_ids().skip(self.listing_segments as usize)
    }
}

impl Head {
    pub fn holders_wanted(&self) -> usize {
        usize::from(self.copies) + 1
    }

    pub fn data_bytes(&self) -> u64 {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.data_bytes))
    }

    pub fn part_ids(&self) -> impl Iterator<Item = Id> {
        self.parts.iter().map(|part| part.id)
    }

    pub fn has_part(&self, id: Id) -> bool {
        self.parts.iter().any(|part| part.id == id)
    }

    pub fn segment_ids(&self) -> impl Iterator<Item = SegmentId> {
        self.parts.iter().flat_map(Part::segment_ids)
    }

    /// Returns the table's witness segment, which is the first of its last part.
    ///
    /// The holders of that segment are told of the table's next commit, wherever the commit's data goes. So whoever has
    /// this head knows which workers to ask whether there was a later one.
    pub fn witness_segment(&self) -> SegmentId {
        SegmentId { part: self.parts.last().map(|part| part.id).unwrap_or_default(), index: 0 }
    }
}

impl Member {
    /// Returns whether the worker is neither draining nor removed.
    pub fn is_serving(&self) -> bool {
        self.service <= Service::Settled
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.service, Service::Draining(_))
    }

    pub fn is_removed(&self) -> bool {
        matches!(self.service, Service::Removed(_))
    }
}

impl Receipt {
    /// Returns whether some witness has yet to hear of the commit.
    pub fn is_unheard(&self) -> bool {
        self.missed.as_ref().is_none_or(|missed| !missed.is_empty())
    }
}

impl Intent {
    /// Returns the receipt, if the intent is committed and some witness has yet to hear of that.
    pub fn unheard_receipt(&self) -> Option<&Receipt> {
        match &self.phase {
            Phase::Committed(receipt) if receipt.is_unheard() => Some(receipt),
            _ => None,
        }
    }
}

impl fmt::Display for Freeze {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the pool is frozen, because {}; run `pts pool recover`", one_line(&self.cause))
    }
}

impl std::error::Error for Freeze {}
