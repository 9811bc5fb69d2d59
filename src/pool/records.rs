//! What follows from the catalogue's records. `format/catalogue.rs` has their fields.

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

impl Holder {
    pub fn new(worker: Id, intent: Id) -> Self {
        Self { worker, intent, is_damaged: false }
    }
}

impl Segment {
    pub fn copy(&self, segment: SegmentId, holder: &Holder) -> CopyName {
        CopyName { segment, intent: holder.intent, contents: self.contents }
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

    pub fn segment_ids(&self) -> impl Iterator<Item = SegmentId> {
        self.parts.iter().flat_map(Part::segment_ids)
    }

    /// The segment whose holders hear of the table's next commit, wherever its data goes.
    pub fn anchor(&self) -> SegmentId {
        SegmentId { part: self.parts.last().map(|part| part.id).unwrap_or_default(), index: 0 }
    }
}

impl Member {
    pub fn is_serving(&self) -> bool {
        self.service <= Service::Settled
    }

    pub fn is_removed(&self) -> bool {
        matches!(self.service, Service::Removed(_))
    }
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

impl fmt::Display for Freeze {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the pool is frozen, because {}; run `pts pool recover`", one_line(&self.cause))
    }
}

impl std::error::Error for Freeze {}
