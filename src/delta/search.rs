//! Finds blocks of the base among new bytes.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use rangemap::RangeMap;

use super::marks::{HEAD_WINDOW, MarkedBlock, check, head, roll};

/// Naming a shorter block could take more bytes than sending it.
const LEAST_BLOCK_BYTES: u64 = 32;
const FILTER_BITS_PER_BLOCK: usize = 128;
/// Bytes that repeat a head all the time would make a scan slow. It ends after one lookup for so many bytes.
const BYTES_PER_LOOKUP: usize = 16;

/// What is added to an offset in the new file to get the one in the base.
pub(super) type Shift = i64;
/// The stretches of the new file that the base has.
pub type Found = RangeMap<u64, Shift>;

/// Bytes of the new file.
#[derive(Clone, Copy)]
pub(super) struct Stretch<'a> {
    pub offset: u64,
    pub bytes: &'a [u8],
}

impl<'a> Stretch<'a> {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes.len() as u64
    }

    /// `None` unless all of `range` is in this stretch.
    pub fn part(&self, range: Range<u64>) -> Option<Self> {
        let place = range.start.checked_sub(self.offset)? as usize..range.end.checked_sub(self.offset)? as usize;
        Some(Self { offset: range.start, bytes: self.bytes.get(place)? })
    }
}

/// Blocks of one size, by offset and by mark.
pub(super) struct BlockTable {
    pub block_bytes: u64,
    head_bits: u32,
    salt: u64,
    /// In the order of their offsets.
    blocks: Vec<MarkedBlock>,
    /// The index of the first block with each head and check.
    by_mark: BTreeMap<(u64, u32), usize>,
    /// One bit for the top bits of each head, which is all that most bytes of a scan look at.
    filter: Vec<u64>,
    filter_bits: u32,
}

impl BlockTable {
    pub fn new(block_bytes: u64, head_bits: u32, salt: u64, expected_count: u64) -> Self {
        let wanted_bits = expected_count.clamp(1, 1 << 17) as usize * FILTER_BITS_PER_BLOCK;
        let filter_bits = wanted_bits.next_power_of_two().ilog2();
        let filter = vec![0; 1 << (filter_bits - u64::BITS.ilog2())];
        Self { block_bytes, head_bits, salt, blocks: Vec::new(), by_mark: BTreeMap::new(), filter, filter_bits }
    }

    /// Leaves out a block that does not come after the others.
    pub fn push(&mut self, block: MarkedBlock) {
        if block.length < LEAST_BLOCK_BYTES || self.blocks.last().is_some_and(|last| last.offset >= block.offset) {
            return;
        }
        if block.length == self.block_bytes {
            self.by_mark.entry((block.head, block.check)).or_insert(self.blocks.len());
            let bit = block.head >> (self.head_bits - self.filter_bits);
            self.filter[(bit / 64) as usize] |= 1 << (bit % 64);
        }
        self.blocks.push(block);
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    /// Where the block lies in `stretch`, if it is there under this shift.
    fn place_of(&self, block: &MarkedBlock, shift: Shift, stretch: Stretch<'_>) -> Option<Range<u64>> {
        let start = block.offset.checked_add_signed(-shift)?;
        let there = stretch.part(start..start.checked_add(block.length)?)?;
        let is_there = head(there.bytes, self.head_bits) == block.head && check(there.bytes, self.salt) == block.check;
        is_there.then(|| there.range())
    }

    /// Looks for each block only where this shift would put it.
    pub fn find_at_shift(&self, stretch: Stretch<'_>, shift: Shift, found: &mut Found) {
        let range = stretch.range();
        let first = self.blocks.partition_point(|block| block.offset < range.start.saturating_add_signed(shift));
        let end = range.end.saturating_add_signed(shift);
        for block in self.blocks[first..].iter().take_while(|block| block.offset < end) {
            found.extend(self.place_of(block, shift, stretch).map(|place| (place, shift)));
        }
    }

    /// Looks for any block at any offset. After `patience_bytes` without a find, it stops.
    ///
    /// Returns the shifts at which a block began as it should, and then differed.
    pub fn find_anywhere(&self, mut stretch: Stretch<'_>, patience_bytes: u64, found: &mut Found) -> Vec<Shift> {
        let mut scan = Scan {
            table: self,
            lookups_left: stretch.bytes.len() / BYTES_PER_LOOKUP + 1,
            failed_heads: HashSet::new(),
            near_misses: Vec::new(),
        };
        while let Some((index, shift)) = scan.next_block(stretch, patience_bytes) {
            let (earlier, later) = self.blocks.split_at(index);
            let place = |block| Some((self.place_of(block, shift, stretch)?, shift));
            found.extend(earlier.iter().rev().map_while(place));
            let run: Vec<_> = later.iter().map_while(place).collect();
            let rest = run.last().and_then(|(last, _)| stretch.part(last.end..stretch.range().end));
            found.extend(run);
            let Some(rest) = rest else { break };
            stretch = rest;
        }
        scan.near_misses
    }

    /// Rolls over `bytes` until the filter lets a head pass. Returns how many bytes that took.
    fn roll_to_candidate(&self, bytes: &[u8], state: &mut u64) -> Option<usize> {
        let mut rolled = *state;
        let dropped_bits = u64::BITS - self.filter_bits;
        let position = bytes.iter().position(|byte| {
            let before = rolled;
            rolled = roll(before, *byte);
            let bit = rolled >> dropped_bits;
            // In a run of one byte, only the first head is new.
            self.filter[(bit / 64) as usize] & (1 << (bit % 64)) != 0 && rolled != before
        });
        *state = rolled;
        position.map(|position| position + 1)
    }
}

/// One pass of [`BlockTable::find_anywhere`].
struct Scan<'a> {
    table: &'a BlockTable,
    lookups_left: usize,
    /// A head that has led to nothing is likely to be common, and is not checked again.
    failed_heads: HashSet<u64>,
    near_misses: Vec<Shift>,
}

impl Scan<'_> {
    /// The index and the shift of the first whole block in `stretch`.
    fn next_block(&mut self, stretch: Stretch<'_>, patience_bytes: u64) -> Option<(usize, Shift)> {
        let table = self.table;
        let searched = &stretch.bytes[..(stretch.bytes.len() as u64).min(patience_bytes) as usize];
        let mut end = HEAD_WINDOW - 1;
        let mut state = searched.get(..end)?.iter().fold(0, |state, byte| roll(state, *byte));
        loop {
            end += table.roll_to_candidate(&searched[end..], &mut state)?;
            self.lookups_left = self.lookups_left.checked_sub(1)?;
            let head = state >> (u64::BITS - table.head_bits);
            let mut alike = table.by_mark.range((head, 0)..=(head, u32::MAX));
            let Some((_, &first)) = alike.next().filter(|_| !self.failed_heads.contains(&head)) else { continue };
            let start = end - HEAD_WINDOW;
            let shift_of =
                |index: usize| table.blocks[index].offset as Shift - (stretch.offset as Shift + start as Shift);
            let block = stretch.bytes.get(start..start + table.block_bytes as usize);
            if let Some(&index) = block.and_then(|block| table.by_mark.get(&(head, check(block, table.salt)))) {
                return Some((index, shift_of(index)));
            }
            self.failed_heads.insert(head);
            self.near_misses.extend(alike.next().is_none().then(|| shift_of(first)));
        }
    }
}
