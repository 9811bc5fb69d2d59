//! A put's files as origins: each block of a segment is read and compressed once, for all its holders.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use tokio::sync::OwnedSemaphorePermit;

use super::local::{Local, Stretch};
use crate::engine::origin::{FrameCell, Origin, OriginPiece, Permission, Sharing, Spoil};
use crate::pool::rows::RowTally;
use crate::wire::{CHUNK_BYTES, Hash};

/// The bytes that go into one segment.
#[derive(Clone)]
pub struct SegmentSpan {
    /// Goes before the range.
    pub lead: &'static [u8],
    pub section: TableSection,
    pub range: Range<u64>,
}

/// Bytes in memory: a listing, or what a pipe gave.
pub struct HeldBytes {
    pub bytes: Vec<u8>,
    /// For a pipe, their share of the memory that it may take.
    pub room: Option<OwnedSemaphorePermit>,
}

#[derive(Clone)]
pub enum TableSection {
    Held(Arc<HeldBytes>),
    Files(Arc<Local>),
}

impl TableSection {
    pub fn holding(bytes: Vec<u8>) -> Self {
        Self::Held(HeldBytes { bytes, room: None }.into())
    }
}

impl SegmentSpan {
    pub fn is_from_pipe(&self) -> bool {
        matches!(&self.section, TableSection::Held(held) if held.room.is_some())
    }

    /// The span's frames and holes, in order. It may block.
    pub fn blocks(&self) -> Result<Vec<TableBlock>> {
        let frame = |range| Stretch { range, is_hole: false };
        let stretches = match &self.section {
            TableSection::Files(local) => local.stretches(self.range.clone())?,
            TableSection::Held(_) => {
                let starts = self.range.clone().step_by(CHUNK_BYTES as usize);
                starts.map(|start| frame(start..self.range.end.min(start + CHUNK_BYTES))).collect()
            }
        };
        let lead = (!self.lead.is_empty())
            .then(|| TableBlock::new(TableSection::holding(self.lead.into()), frame(0..self.lead.len() as u64)));
        Ok(lead
            .into_iter()
            .chain(stretches.into_iter().map(|stretch| TableBlock::new(self.section.clone(), stretch)))
            .collect())
    }
}

/// One frame or hole of a segment.
pub struct TableBlock {
    section: TableSection,
    pub stretch: Stretch,
    cell: FrameCell,
    /// The hash of the bytes, once they have been read.
    pub hash: OnceLock<Hash>,
    tally: OnceLock<RowTally>,
    /// Why the bytes could not be read. No other holder would fare better, so this fails the put.
    pub fault: OnceLock<String>,
}

impl TableBlock {
    pub fn new(section: TableSection, stretch: Stretch) -> Self {
        Self {
            section,
            stretch,
            cell: FrameCell::default(),
            hash: OnceLock::new(),
            tally: OnceLock::new(),
            fault: OnceLock::new(),
        }
    }

    /// `None` until the bytes have been read.
    pub fn tally(&self) -> Option<RowTally> {
        if self.stretch.is_hole { Some(RowTally::of(&[0])) } else { self.tally.get().copied() }
    }
}

impl Origin for TableBlock {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        let start = self.stretch.range.start + offset;
        match &self.section {
            TableSection::Held(held) => held.bytes.read(start, bytes)?,
            TableSection::Files(local) => local
                .read(start, bytes)
                .map_err(|error| Spoil::lasting(self.fault.get_or_init(|| format!("{error:#}"))))?,
        }
        if bytes.len() as u64 == self.stretch.range.end - self.stretch.range.start {
            self.tally.get_or_init(|| RowTally::of(bytes));
        }
        Ok(())
    }

    fn data_after(&self, _offset: u64) -> Option<Range<u64>> {
        (!self.stretch.is_hole).then_some(0..u64::MAX)
    }

    fn sharing(&self) -> Sharing<'_> {
        Sharing::Kept(&self.cell)
    }

    fn note_packed(&self, _piece: &OriginPiece, hash: Option<Hash>) -> Permission {
        if let Some(hash) = hash {
            self.hash.get_or_init(|| hash);
        }
        Permission::Granted
    }
}
