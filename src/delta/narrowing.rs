//! Narrows one piece of a new file down to the bytes that the base lacks, from large blocks to small ones.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::base::Base;
use super::marks::{MarkedBlock, OUTLINE_HEAD_BITS};
use super::patch::{self, CONTEXT_BYTES};
use super::search::{BlockTable, Found, Shift, Stretch};
use crate::codec::Encoder;
use crate::wire::delta::{FINEST_BLOCK_BYTES, Wish};

/// Each round's blocks are this many times smaller than the last round's.
const FAN_OUT: u64 = 16;
/// Blocks of this size end the narrowing.
const LAST_BLOCK_BYTES: u64 = 2 * FINEST_BLOCK_BYTES;
const LEAST_GAP_BYTES: u64 = 3 * FINEST_BLOCK_BYTES;
/// A gap of so few blocks is taken for a change in place, unless the shifts beside it disagree.
const SHORT_GAP_BLOCKS: u64 = 3;
/// A longer gap is narrowed further only if some of its blocks began as they should.
const LONG_GAP_BLOCKS: u64 = 32;

/// A wish, and the gap that its answer is for.
struct Question {
    gap: Range<u64>,
    wish: Wish,
}

/// What travels for a piece.
pub enum Narrowed {
    Patch(Vec<u8>),
    /// The base has none of these bytes.
    Whole(Vec<u8>),
}

/// Call `wishes` and `hear` in turn until there is no wish, and then `finish`.
pub struct Narrowing {
    base: Arc<Base>,
    range: Range<u64>,
    found: Found,
    /// The gaps that the landmarks left, each with the bytes just before it, by offset. The rest is not needed again.
    kept: Vec<(u64, Vec<u8>)>,
    /// The likely shift, for as long as nothing is found.
    guess: Shift,
    /// Sending is about as quick as searching, so only landmarks close by are sought.
    is_link_fast: bool,
    questions: Vec<Question>,
}

/// The shifts on the left and the right of a gap.
fn shifts_beside(found: &Found, gap: &Range<u64>) -> [Option<Shift>; 2] {
    [gap.start.checked_sub(1).and_then(|before| found.get(&before)), found.get(&gap.end)].map(Option::<&_>::copied)
}

fn gaps_in<'a>(found: &Found, stretch: Stretch<'a>) -> Vec<Stretch<'a>> {
    found.gaps(&stretch.range()).filter_map(|gap| stretch.part(gap)).collect()
}

fn find_at_shifts(table: &BlockTable, stretch: Stretch<'_>, mut shifts: Vec<Shift>, found: &mut Found) {
    shifts.dedup();
    for shift in shifts {
        for gap in gaps_in(found, stretch) {
            table.find_at_shift(gap, shift, found);
        }
    }
}

/// Scans the gaps in which bytes may have moved. Returns the near misses.
fn find_moved(table: &BlockTable, stretch: Stretch<'_>, patience_bytes: u64, found: &mut Found) -> Vec<Shift> {
    let mut near_misses = Vec::new();
    for gap in gaps_in(found, stretch) {
        let is_in_place = match shifts_beside(found, &gap.range()) {
            [None, None] => false,
            [Some(left), Some(right)] => left == right,
            _ => true,
        };
        let is_short = gap.bytes.len() as u64 <= SHORT_GAP_BLOCKS * table.block_bytes;
        if !(is_in_place && is_short && table.block_bytes > LAST_BLOCK_BYTES) {
            near_misses.extend(table.find_anywhere(gap, patience_bytes, found));
        }
    }
    near_misses
}

fn kept_part(kept: &[(u64, Vec<u8>)], range: Range<u64>) -> Option<Stretch<'_>> {
    let (offset, bytes) = kept[..kept.partition_point(|(offset, _)| *offset <= range.start)].last()?;
    Stretch { offset: *offset, bytes }.part(range)
}

impl Narrowing {
    /// Looks for the landmarks in a piece. `None` if the piece may as well go whole.
    pub fn begin(base: &Arc<Base>, offset: u64, bytes: &[u8], is_link_fast: bool) -> Option<Self> {
        let piece = Stretch { offset, bytes };
        let mut narrowing = Self {
            base: base.clone(),
            range: piece.range(),
            found: Found::new(),
            kept: Vec::new(),
            guess: base.latest_shift.load(Relaxed),
            is_link_fast,
            questions: Vec::new(),
        };
        find_at_shifts(&base.landmarks.read(), piece, vec![narrowing.guess, 0], &mut narrowing.found);
        if narrowing.found.is_empty() && !base.is_worth_searching_at(offset) {
            return None;
        }
        narrowing.search_landmarks(piece);
        if narrowing.found.is_empty() && narrowing.questions.is_empty() && !narrowing.awaits_survey() {
            base.note_piece(None);
            return None;
        }
        narrowing.keep_gaps(piece);
        Some(narrowing)
    }

    fn search_landmarks(&mut self, piece: Stretch<'_>) {
        let table = self.base.landmarks.read();
        let block_bytes = table.block_bytes;
        let patience_bytes = if self.is_link_fast { SHORT_GAP_BLOCKS * block_bytes } else { u64::MAX };
        let mut near_misses = Vec::new();
        if table.len() > 0 {
            near_misses = find_moved(&table, piece, patience_bytes, &mut self.found);
        }
        drop(table);
        near_misses.sort_unstable();
        self.guess = near_misses.get(near_misses.len() / 2).copied().unwrap_or(self.guess);
        if let Some(shift) = self.last_shift() {
            self.base.note_piece(Some(shift));
        }
        self.questions.clear();
        if !self.is_link_fast {
            gaps_in(&self.found, piece).iter().for_each(|gap| self.ask_about(gap.range(), block_bytes));
        }
    }

    fn last_shift(&self) -> Option<Shift> {
        self.found.last_range_value().map(|(_, shift)| *shift)
    }

    fn keep_gaps(&mut self, piece: Stretch<'_>) {
        let with_context = |gap: Range<u64>| gap.start.saturating_sub(CONTEXT_BYTES).max(piece.offset)..gap.end;
        let ranges: rangemap::RangeSet<_> = self.found.gaps(&self.range).map(with_context).collect();
        let parts = ranges.into_iter().filter_map(|range| piece.part(range));
        self.kept = parts.map(|part| (part.offset, part.bytes.to_vec())).collect();
    }

    /// Whether nothing was found, and the landmarks that are still to come may change that.
    pub fn awaits_survey(&self) -> bool {
        self.found.is_empty() && !self.is_link_fast && !self.base.is_surveyed()
    }

    pub fn base(&self) -> &Base {
        &self.base
    }

    /// Looks for the landmarks once more, if none was found.
    pub fn search_again(&mut self) {
        if self.found.is_empty()
            && self.base.is_worth_searching_at(self.range.start)
            && let Some((offset, bytes)) = self.kept.pop()
        {
            self.search_landmarks(Stretch { offset, bytes: &bytes });
            self.kept.push((offset, bytes));
        }
    }

    /// The places in the base where a gap's bytes are likely to be, going by its neighbours.
    fn likely_places(&self, gap: &Range<u64>, block_bytes: u64) -> Vec<Range<u64>> {
        let length = gap.end - gap.start;
        let shifted = |left, right| gap.start.saturating_add_signed(left)..gap.end.saturating_add_signed(right);
        match shifts_beside(&self.found, gap) {
            [Some(left), Some(right)] if left.abs_diff(right) <= length => Vec::from([shifted(left, right)]),
            [None, None] => {
                let slack = (length / 4).next_multiple_of(block_bytes) as Shift;
                Vec::from([shifted(self.guess.saturating_sub(slack), self.guess.saturating_add(slack))])
            }
            beside => beside.into_iter().flatten().map(|shift| shifted(shift, shift)).collect(),
        }
    }

    fn ask_about(&mut self, gap: Range<u64>, last_block_bytes: u64) {
        let length = gap.end - gap.start;
        if length < LEAST_GAP_BYTES || last_block_bytes <= LAST_BLOCK_BYTES {
            return;
        }
        let block_bytes = (length.next_power_of_two().min(last_block_bytes) / FAN_OUT).max(FINEST_BLOCK_BYTES);
        for place in self.likely_places(&gap, block_bytes) {
            let range = place.start..place.end.min(self.base.size);
            if range.start.saturating_add(FINEST_BLOCK_BYTES) <= range.end {
                let wish = Wish { transfer: self.base.transfer, range, block_bytes: block_bytes as u32 };
                self.questions.push(Question { gap: gap.clone(), wish });
            }
        }
    }

    /// What to ask of the sink in the next round.
    pub fn wishes(&self) -> impl ExactSizeIterator<Item = &Wish> {
        self.questions.iter().map(|question| &question.wish)
    }

    /// The most that the next round could save.
    pub fn doubted_bytes(&self) -> u64 {
        self.questions.iter().map(|question| question.gap.end - question.gap.start).sum()
    }

    pub fn kept_bytes(&self) -> u64 {
        self.kept.iter().map(|(_, bytes)| bytes.len() as u64).sum()
    }

    /// Takes one outline for each wish.
    pub fn hear(&mut self, outlines: &mut impl Iterator<Item = Vec<u8>>) {
        let mut searched = rangemap::RangeMap::new();
        for (Question { gap, wish }, outline) in std::mem::take(&mut self.questions).into_iter().zip(outlines) {
            let Some(stretch) = kept_part(&self.kept, gap.clone()) else { continue };
            let block_bytes = u64::from(wish.block_bytes);
            let mut table =
                BlockTable::new(block_bytes, OUTLINE_HEAD_BITS, wish.transfer, wish.read_bytes() / block_bytes);
            MarkedBlock::of_outline(&wish, &outline).for_each(|block| table.push(block));
            let beside = shifts_beside(&self.found, &gap).into_iter().flatten();
            let shifts = if self.found.is_empty() { vec![self.guess] } else { beside.collect() };
            find_at_shifts(&table, stretch, shifts, &mut self.found);
            let mut near_misses = find_moved(&table, stretch, u64::MAX, &mut self.found);
            let is_alike = near_misses.len() * 8 > table.len();
            if is_alike {
                near_misses.sort_unstable();
                self.guess = near_misses[near_misses.len() / 2];
            }
            searched.insert(gap.clone(), (gap.start, block_bytes, is_alike));
        }
        for (range, (_, block_bytes, is_alike)) in searched {
            for gap in self.found.gaps(&range).collect::<Vec<_>>() {
                if is_alike || (!self.found.is_empty() && gap.end - gap.start <= LONG_GAP_BLOCKS * block_bytes) {
                    self.ask_about(gap, block_bytes);
                }
            }
        }
    }

    /// With an encoder, a patch's new bytes are compressed against the old ones beside them.
    pub fn finish(mut self, encoder: Option<&mut Encoder>) -> Narrowed {
        self.base.note_piece(self.last_shift());
        if self.found.is_empty() {
            return Narrowed::Whole(self.kept.pop().map(|(_, bytes)| bytes).unwrap_or_default());
        }
        let bytes_at = |range| kept_part(&self.kept, range).map_or(&[][..], |stretch| stretch.bytes);
        Narrowed::Patch(patch::encode(&self.range, &self.found, bytes_at, encoder))
    }
}
