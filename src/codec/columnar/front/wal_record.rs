//! Cuts a record of rearranged WAL. Its kind, relations and lengths are the template. Touches only memory.
//!
//! PostgreSQL's `xlogrecord.h` defines the layout: a header, a header for each block, each block's image and data, and
//! then the main data.

use std::ops::Range;

use super::cuts::{Role, Value};
use super::keys::mix;
use super::wal::{PAGE_HEADER_BYTES, PREVIOUS_RECORD, RECORD_HEADER_BYTES, number_at};

const TRANSACTION: Range<usize> = 4..8;
/// The record's resource manager, and what that has done.
const KIND: usize = 16;

const LAST_BLOCK_ID: u8 = 32;
const TOP_TRANSACTION_ID: u8 = 252;
const ORIGIN_ID: u8 = 253;
const LONG_MAIN_DATA_ID: u8 = 254;
const SHORT_MAIN_DATA_ID: u8 = 255;

const HAS_IMAGE: u8 = 0x10;
const HAS_SAME_RELATION: u8 = 0x80;
const RELATION_BYTES: usize = 12;
const IMAGE_HAS_HOLE: u8 = 0x01;
/// The flags of a compressed image from PostgreSQL 15 on, and before that.
const IMAGE_IS_COMPRESSED: [u8; 2] = [0x1c, 0x02];
/// A record with more blocks is not cut.
const MOST_BLOCKS: usize = 4;

#[derive(Clone, Copy, Hash)]
enum Part {
    Transaction,
    PreviousRecord,
    BlockNumber,
    Image,
    BlockData,
    MainData,
    PageHeader,
    Unknown,
}

impl Part {
    #[inline(always)]
    fn role(self, of: u64) -> Role {
        Role::named(mix((self as u8, of)))
    }
}

#[derive(Clone, Copy, Default)]
struct Block {
    /// Stands for the relation, and the block's place in this kind of record.
    name: u64,
    relation: u64,
    number_offset: usize,
    image_bytes: usize,
    data_bytes: usize,
}

#[derive(Default)]
struct Layout {
    blocks: [Block; MOST_BLOCKS],
    block_count: usize,
    header_bytes: usize,
    main_bytes: usize,
}

/// `None` unless the parts add up to the record's length.
#[inline(always)]
fn layout_of(record: &[u8], kind: u64, is_compressed: u8) -> Option<Layout> {
    let mut layout = Layout::default();
    let mut at = RECORD_HEADER_BYTES;
    let mut payload_bytes = 0;
    let mut relation = 0;
    while at + payload_bytes < record.len() {
        match record[at] {
            id @ ..=LAST_BLOCK_ID => {
                let flags = *record.get(at + 1)?;
                let data_bytes = number_at::<2>(record, at + 2)? as usize;
                let mut image_bytes = 0;
                at += 4;
                if flags & HAS_IMAGE != 0 {
                    image_bytes = number_at::<2>(record, at)? as usize;
                    let image_flags = *record.get(at + 4)?;
                    at += if image_flags & IMAGE_HAS_HOLE != 0 && image_flags & is_compressed != 0 { 7 } else { 5 };
                }
                if flags & HAS_SAME_RELATION == 0 {
                    relation = number_at::<8>(record, at + 4)?;
                    at += RELATION_BYTES;
                }
                let name = mix((relation, kind, id));
                *layout.blocks.get_mut(layout.block_count)? =
                    Block { name, relation, number_offset: at, image_bytes, data_bytes };
                layout.block_count += 1;
                at += 4;
                payload_bytes += image_bytes + data_bytes;
            }
            TOP_TRANSACTION_ID => at += 5,
            ORIGIN_ID => at += 3,
            id @ (LONG_MAIN_DATA_ID | SHORT_MAIN_DATA_ID) => {
                let is_long = id == LONG_MAIN_DATA_ID;
                layout.main_bytes =
                    if is_long { number_at::<4>(record, at + 1) } else { number_at::<1>(record, at + 1) }? as usize;
                at += if is_long { 5 } else { 2 };
                break;
            }
            _ => return None,
        }
    }
    layout.header_bytes = at;
    (at + payload_bytes + layout.main_bytes == record.len()).then_some(layout)
}

#[inline(always)]
fn parse(bytes: &[u8]) -> Option<(u64, Layout)> {
    let record = bytes.get(..number_at::<4>(bytes, 0)? as usize)?;
    let kind = number_at::<2>(record, KIND)?;
    Some((kind, IMAGE_IS_COMPRESSED.iter().find_map(|&is_compressed| layout_of(record, kind, is_compressed))?))
}

#[inline(always)]
pub fn cut(value: &mut Value<'_>) {
    let &mut Value { start, end, .. } = value;
    let bytes = value.rest();
    let Some((kind, layout)) = parse(bytes) else {
        let part = if bytes.len() == PAGE_HEADER_BYTES { Part::PageHeader } else { Part::Unknown };
        return value.variable(start..end, part.role(0));
    };
    let mut take = |offset: usize, length: usize, role: Role| {
        if length > 0 {
            value.variable(start + offset..start + offset + length, role);
        }
        offset + length
    };
    // A record outside any transaction has 0 here, which would spoil the guesses for the others.
    if bytes[TRANSACTION] != [0; 4] {
        take(TRANSACTION.start, TRANSACTION.len(), Part::Transaction.role(0));
    }
    if number_at::<8>(bytes, PREVIOUS_RECORD) != Some(0) {
        take(PREVIOUS_RECORD, 8, Part::PreviousRecord.role(0));
    }
    let blocks = &layout.blocks[..layout.block_count];
    for block in blocks {
        take(block.number_offset, 4, Part::BlockNumber.role(block.relation));
    }
    let mut at = layout.header_bytes;
    for block in blocks {
        at = take(at, block.image_bytes, Part::Image.role(0));
        at = take(at, block.data_bytes, Part::BlockData.role(block.name));
    }
    take(at, layout.main_bytes, Part::MainData.role(blocks.first().map_or(kind, |block| block.name)));
}
