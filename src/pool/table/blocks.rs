//! A put's files as origins: each block of a segment is read and compressed once, for all its holders.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::Result;

use super::local::{Local, Stretch};
use crate::engine::origin::{FrameCell, Origin, OriginPiece, Permission, Sharing, Spoil};
use crate::wire::{CHUNK_BYTES, Hash};

/// The bytes that go into one segment.
#[derive(Clone)]
pub struct SegmentSpan {
    pub section: TableSection,
    pub range: Range<u64>,
}

#[derive(Clone)]
pub enum TableSection {
    Listing(Arc<Vec<u8>>),
    Data(Arc<Local>),
}

impl SegmentSpan {
    /// The span's frames and holes, in order. It may block.
    pub fn stretches(&self) -> Result<Vec<Stretch>> {
        match &self.section {
            TableSection::Data(local) => local.stretches(self.range.clone()),
            TableSection::Listing(_) => {
                let frame = |start| Stretch { range: start..self.range.end.min(start + CHUNK_BYTES), is_hole: false };
                Ok(self.range.clone().step_by(CHUNK_BYTES as usize).map(frame).collect())
            }
        }
    }
}

/// One frame or hole of a segment.
pub struct TableBlock {
    section: TableSection,
    pub stretch: Stretch,
    cell: FrameCell,
    /// The hash of the bytes, once they have been read.
    pub hash: OnceLock<Hash>,
    /// Why the bytes could not be read. No other holder would fare better, so this fails the put.
    pub fault: OnceLock<String>,
}

impl TableBlock {
    pub fn new(section: TableSection, stretch: Stretch) -> Self {
        Self { section, stretch, cell: FrameCell::default(), hash: OnceLock::new(), fault: OnceLock::new() }
    }
}

impl Origin for TableBlock {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<(), Spoil> {
        let start = self.stretch.range.start + offset;
        match &self.section {
            TableSection::Listing(listing) => listing.read(start, bytes),
            TableSection::Data(local) => local
                .read(start, bytes)
                .map_err(|error| Spoil::lasting(self.fault.get_or_init(|| format!("{error:#}")))),
        }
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
