//! Stands between one holder and a pull's writer, so that the holder writes only what it was asked for.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, ensure};

use super::messages::sequence_name;
use crate::engine::blocks::{BlockData, BlockWriter};
use crate::wire::control::Block;
use crate::wire::{Hash, RelPath, Violation};

pub(super) struct AssignedWriter<W> {
    writer: Arc<W>,
    /// The size of each sequence that the holder may send.
    sequence_bytes: HashMap<RelPath, u64>,
    has_writer_failed: AtomicBool,
}

impl<W> AssignedWriter<W> {
    /// `sequences` gives each sequence's number and size.
    pub fn new(writer: Arc<W>, sequences: impl Iterator<Item = (usize, u64)>) -> Self {
        let sequence_bytes = sequences.map(|(sequence, bytes)| (sequence_name(sequence), bytes)).collect();
        Self { writer, sequence_bytes, has_writer_failed: false.into() }
    }

    /// Whether a write failed through no fault of the holder's, so that no other holder could do better.
    pub fn has_writer_failed(&self) -> bool {
        self.has_writer_failed.load(Relaxed)
    }

    fn is_asked_for(&self, sequence: &RelPath, block: &Block) -> bool {
        self.sequence_bytes.get(sequence).is_some_and(|bytes| block.range().end <= *bytes)
    }
}

impl<W: BlockWriter> BlockWriter for AssignedWriter<W> {
    const KEEPS_FRAMES: bool = W::KEEPS_FRAMES;

    fn held_hash(&self, sequence: &RelPath, block: &Block) -> Option<Hash> {
        if self.is_asked_for(sequence, block) { self.writer.held_hash(sequence, block) } else { None }
    }

    fn write(&self, sequence: &RelPath, block: &Block, data: BlockData<'_>) -> Result<()> {
        ensure!(self.is_asked_for(sequence, block), Violation("a block was not asked for"));
        let outcome = self.writer.write(sequence, block, data);
        if outcome.as_ref().is_err_and(|error| !error.is::<Violation>()) {
            self.has_writer_failed.store(true, Relaxed);
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes holes, and has no room for anything else.
    struct FullDisk;

    impl BlockWriter for FullDisk {
        fn write(&self, _: &RelPath, _: &Block, data: BlockData<'_>) -> Result<()> {
            ensure!(matches!(data, BlockData::Hole), "no space");
            Ok(())
        }
    }

    #[test]
    fn a_holder_is_kept_to_its_streams_and_is_not_blamed_for_the_writer() {
        let writer = AssignedWriter::new(Arc::new(FullDisk), [(3, 100)].into_iter());
        let write = |sequence, offset, data| {
            writer.write(&sequence_name(sequence), &Block { offset, bytes: 50, compare: false }, data).is_ok()
        };
        assert!(write(3, 50, BlockData::Hole));
        assert!(!write(3, 51, BlockData::Hole));
        assert!(!write(2, 0, BlockData::Hole));
        assert!(!writer.has_writer_failed());
        assert!(!write(3, 0, BlockData::Held));
        assert!(writer.has_writer_failed());
    }
}
