//! What the two ends say about the *base*: the file at the sink from which a new one may take bytes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::control::TransferId;
use super::{CHUNK_BYTES, MAX_FILE_BYTES};

pub const FINEST_BLOCK_BYTES: u64 = 256;
/// The most lists of wishes that a session may have unanswered.
pub const MOST_WISH_LISTS: usize = 64;
/// The most that one list may have the sink read, and send back.
pub const MOST_WISHED_BYTES: u64 = 64 << 20;
pub const MOST_OUTLINE_BYTES: u64 = 512 << 10;

/// The mark of one block of a survey.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Landmark {
    /// The block's number. Holes have no landmarks.
    pub block: u64,
    pub head: [u8; 6],
    pub check: [u8; 4],
}

/// Asks for an *outline*: the marks of the blocks in a range of the base.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wish {
    pub transfer: TransferId,
    pub range: Range<u64>,
    pub block_bytes: u32,
}

impl Wish {
    pub fn read_bytes(&self) -> u64 {
        self.range.end.saturating_sub(self.range.start)
    }

    pub fn is_sound(&self) -> bool {
        let block_bytes = u64::from(self.block_bytes);
        block_bytes.is_power_of_two()
            && (FINEST_BLOCK_BYTES..=CHUNK_BYTES).contains(&block_bytes)
            && (1..=MOST_WISHED_BYTES).contains(&self.read_bytes())
            && self.range.end <= MAX_FILE_BYTES
    }
}

/// A few numbers that files share if they begin alike.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sketch(pub [u32; 8]);
