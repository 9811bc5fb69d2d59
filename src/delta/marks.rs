//! The short hashes by which a block of the base is recognised.
//!
//! A mark has two parts. The *head* covers the block's first bytes, and can be rolled over new bytes to find
//! candidates. The *check* covers the whole block, and is computed only for a candidate.

use twox_hash::XxHash3_64;

use crate::wire::CHUNK_BYTES;
use crate::wire::delta::{Landmark, Wish};

/// How many bytes a head covers: one for each bit that [`roll`] shifts out.
pub(super) const HEAD_WINDOW: usize = 64;
/// A landmark is sought in the whole file, and so needs a longer head than a block of an outline.
pub(super) const LANDMARK_HEAD_BITS: u32 = 48;
pub(super) const OUTLINE_HEAD_BITS: u32 = 24;
const OUTLINE_MARK_BYTES: usize = 7;
const LEAST_SURVEY_BLOCK_BYTES: u64 = 64 << 10;
/// A survey's blocks grow with the file, so that there are no more than this, until each is a chunk.
const SURVEY_BLOCKS: u64 = 8192;

/// A scrambled number for each value of a byte.
static GEAR: [u64; 256] = {
    let mut table = [0; 256];
    let mut state = 0x7074_7320_6765_6172_u64;
    let mut index = 0;
    while index < table.len() {
        state = (state ^ (state >> 29)).wrapping_mul(0xd6e8_feb8_6659_fd93).wrapping_add(1);
        table[index] = state ^ (state >> 32);
        index += 1;
    }
    table
};

/// Adds a byte to a rolling hash, whose top bits then depend on the last [`HEAD_WINDOW`] bytes.
#[inline(always)]
pub(super) fn roll(state: u64, byte: u8) -> u64 {
    (state << 1).wrapping_add(GEAR[usize::from(byte)])
}

pub(super) fn head(block: &[u8], bits: u32) -> u64 {
    block.iter().take(HEAD_WINDOW).fold(0, |state, byte| roll(state, *byte)) >> (u64::BITS - bits)
}

pub(super) fn check(block: &[u8], salt: u64) -> u32 {
    XxHash3_64::oneshot_with_seed(salt, block) as u32
}

/// A block of the base, as the source knows it.
#[derive(Clone, Copy)]
pub(super) struct MarkedBlock {
    pub offset: u64,
    pub length: u64,
    pub head: u64,
    pub check: u32,
}

impl MarkedBlock {
    pub fn of_landmark(landmark: &Landmark, base_bytes: u64) -> Option<Self> {
        let block_bytes = survey_block_bytes(base_bytes);
        let offset = landmark.block.checked_mul(block_bytes).filter(|offset| *offset < base_bytes)?;
        let [a, b, c, d, e, f] = landmark.head;
        Some(Self {
            offset,
            length: block_bytes.min(base_bytes - offset),
            head: u64::from_le_bytes([a, b, c, d, e, f, 0, 0]),
            check: u32::from_le_bytes(landmark.check),
        })
    }

    /// The blocks of an outline. One that is cut short has fewer.
    pub fn of_outline<'a>(wish: &'a Wish, outline: &'a [u8]) -> impl Iterator<Item = Self> + 'a {
        let offsets = wish.range.clone().step_by(wish.block_bytes as usize);
        offsets.zip(outline.as_chunks::<OUTLINE_MARK_BYTES>().0).map(|(offset, &[a, b, c, check @ ..])| Self {
            offset,
            length: u64::from(wish.block_bytes).min(wish.range.end - offset),
            head: u32::from_le_bytes([a, b, c, 0]).into(),
            check: u32::from_le_bytes(check),
        })
    }
}

pub fn survey_block_bytes(base_bytes: u64) -> u64 {
    base_bytes.div_ceil(SURVEY_BLOCKS).next_power_of_two().clamp(LEAST_SURVEY_BLOCK_BYTES, CHUNK_BYTES)
}

/// The marks of the survey's blocks that lie wholly in `bytes`, which the base has at `offset`.
pub fn landmarks(bytes: &[u8], offset: u64, base_bytes: u64, salt: u64) -> Vec<Landmark> {
    let block_bytes = survey_block_bytes(base_bytes);
    let mark = |block: u64| {
        let start = block * block_bytes;
        let end = (start + block_bytes).min(base_bytes);
        let bytes = bytes.get((start - offset) as usize..end.checked_sub(offset)? as usize)?;
        let [a, b, c, d, e, f, ..] = head(bytes, LANDMARK_HEAD_BITS).to_le_bytes();
        (!bytes.is_empty()).then(|| Landmark {
            block,
            head: [a, b, c, d, e, f],
            check: check(bytes, salt).to_le_bytes(),
        })
    };
    (offset.div_ceil(block_bytes)..).map_while(mark).collect()
}

/// Adds the marks of consecutive blocks to an outline. The last block may be short.
pub fn outline(bytes: &[u8], block_bytes: usize, salt: u64, marks: &mut Vec<u8>) {
    for block in bytes.chunks(block_bytes) {
        marks.extend(&head(block, OUTLINE_HEAD_BITS).to_le_bytes()[..3]);
        marks.extend(check(block, salt).to_le_bytes());
    }
}

/// The size of the outline that answers a wish.
pub fn outline_bytes(wish: &Wish) -> u64 {
    wish.read_bytes().div_ceil(wish.block_bytes.max(1).into()).saturating_mul(OUTLINE_MARK_BYTES as u64)
}
