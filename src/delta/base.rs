//! What a source knows of the base of one attempt at one file. The threads that pack its pieces share this.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::RwLock;

use super::marks::{LANDMARK_HEAD_BITS, MarkedBlock, survey_block_bytes};
use super::search::{BlockTable, Shift};
use crate::wire::CHUNK_BYTES;
use crate::wire::control::TransferId;
use crate::wire::delta::Landmark;

/// After this many pieces in a row had nothing of the base, only one in [`SAMPLE_EVERY`] is searched.
const MOST_BARREN_PIECES: u32 = 4;
const SAMPLE_EVERY: u64 = 32;

pub struct Base {
    pub(super) transfer: TransferId,
    pub(super) size: u64,
    pub(super) landmarks: RwLock<BlockTable>,
    /// When the sink's survey was first heard of.
    pub heard_at: Instant,
    is_surveyed: AtomicBool,
    /// The shift at the end of the latest piece, which the next one is likely to start with.
    pub(super) latest_shift: AtomicI64,
    barren_pieces: AtomicU32,
}

impl Base {
    /// The transfer's number is the salt of its marks.
    pub fn new(transfer: TransferId, size: u64, now: Instant) -> Self {
        let block_bytes = survey_block_bytes(size);
        Self {
            transfer,
            size,
            landmarks: BlockTable::new(block_bytes, LANDMARK_HEAD_BITS, transfer, size / block_bytes).into(),
            heard_at: now,
            is_surveyed: false.into(),
            latest_shift: 0.into(),
            barren_pieces: 0.into(),
        }
    }

    pub fn learn(&self, landmarks: &[Landmark], is_last: bool) {
        if !landmarks.is_empty() {
            let mut table = self.landmarks.write();
            let blocks = landmarks.iter().filter_map(|landmark| MarkedBlock::of_landmark(landmark, self.size));
            blocks.for_each(|block| table.push(block));
        }
        self.is_surveyed.store(is_last, Relaxed);
    }

    /// Whether all landmarks have come.
    pub fn is_surveyed(&self) -> bool {
        self.is_surveyed.load(Relaxed)
    }

    pub(super) fn is_worth_searching_at(&self, offset: u64) -> bool {
        self.barren_pieces.load(Relaxed) < MOST_BARREN_PIECES || (offset / CHUNK_BYTES).is_multiple_of(SAMPLE_EVERY)
    }

    /// `last_shift` is `None` if the piece had nothing of the base.
    pub(super) fn note_piece(&self, last_shift: Option<Shift>) {
        match last_shift {
            Some(shift) => {
                self.latest_shift.store(shift, Relaxed);
                self.barren_pieces.store(0, Relaxed);
            }
            None => _ = self.barren_pieces.fetch_add(1, Relaxed),
        }
    }
}
