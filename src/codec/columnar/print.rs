//! Turns one decoded column back into text. Touches only memory.
//!
//! A *cell* is a field with the separator after it. Cells are printed into one buffer, where equal ones may share their
//! bytes, and a format's decoder then copies them into place.

use super::decimal::PRINT_BYTES;
use super::format::{Affixes, Form, MOST_AFFIX_BYTES};

/// Holds an affix and a separator.
const AFFIX_BLOCK_BYTES: usize = MOST_AFFIX_BYTES + 1;
/// Printing a cell may overwrite this much, however short the cell is.
const CELL_ROOM_BYTES: usize = 2 * AFFIX_BLOCK_BYTES + PRINT_BYTES;

/// Copies `length` bytes, as one whole block if that covers them. What is copied next overwrites the excess.
#[inline(always)]
pub fn copy_block<const BLOCK_BYTES: usize>(from: &[u8], to: &mut [u8], length: usize) -> Option<()> {
    match (to.first_chunk_mut::<BLOCK_BYTES>(), from.first_chunk()) {
        (Some(to), Some(block)) if length <= BLOCK_BYTES => *to = *block,
        _ => copy_exactly(from, to, length)?,
    }
    Some(())
}

/// If this function were inlined, the compiler would join both ways of copying into one call of variable length.
#[inline(never)]
fn copy_exactly(from: &[u8], to: &mut [u8], length: usize) -> Option<()> {
    to.get_mut(..length)?.copy_from_slice(from.get(..length)?);
    Some(())
}

/// Where a cell lies in the [`CellText`]. A cell that has been printed is never empty.
#[derive(Clone, Copy, Default)]
pub struct Cell {
    pub start: u32,
    pub length: u32,
}

/// An affix, padded so that it can be copied as one block.
struct AffixBlock {
    bytes: [u8; AFFIX_BLOCK_BYTES],
    length: usize,
}

impl AffixBlock {
    fn new(affix: &[u8]) -> Option<Self> {
        let mut bytes = [0; AFFIX_BLOCK_BYTES];
        bytes.get_mut(..affix.len())?.copy_from_slice(affix);
        Some(Self { bytes, length: affix.len() })
    }
}

/// What is printed around the body of each cell. The suffix includes the separator.
struct Wrapping {
    prefix: AffixBlock,
    suffix: AffixBlock,
}

impl Wrapping {
    fn new(affixes: &Affixes, separator: u8) -> Option<Self> {
        let suffix = [&affixes.suffix[..], &[separator]].concat();
        Some(Self { prefix: AffixBlock::new(&affixes.prefix)?, suffix: AffixBlock::new(&suffix)? })
    }
}

/// The text of all cells of a chunk.
#[derive(Default)]
pub struct CellText {
    pub bytes: Vec<u8>,
    pub used_bytes: usize,
}

impl CellText {
    /// Adds a cell. `write_body` is given at least `room_bytes`, and returns how many of them it has filled.
    #[inline(always)]
    fn add(
        &mut self,
        wrapping: &Wrapping,
        room_bytes: usize,
        write_body: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Cell> {
        let Wrapping { prefix, suffix } = wrapping;
        let out = self.bytes.get_mut(self.used_bytes..self.used_bytes + 2 * AFFIX_BLOCK_BYTES + room_bytes)?;
        if prefix.length > 0 {
            out[..AFFIX_BLOCK_BYTES].copy_from_slice(&prefix.bytes);
        }
        let body_end = prefix.length + write_body(&mut out[prefix.length..]);
        if suffix.length == 1 {
            out[body_end] = suffix.bytes[0]
        } else {
            out[body_end..][..AFFIX_BLOCK_BYTES].copy_from_slice(&suffix.bytes)
        }
        let cell = Cell { start: self.used_bytes as u32, length: (body_end + suffix.length) as u32 };
        self.used_bytes += cell.length as usize;
        Some(cell)
    }
}

/// A column as its streams give it.
pub struct DecodedColumn<'a> {
    pub form: &'a Form,
    pub separator: u8,
    /// A number for each row.
    pub numbers: &'a [i64],
    /// A flag for each row.
    pub is_literal: &'a [u8],
    /// The fields that were stored as text.
    pub text: &'a [u8],
    /// The offset of each terminator in `text`.
    pub text_ends: &'a [u32],
}

/// The fields of a column's text that are still to be printed.
struct StoredFields<'a> {
    text: &'a [u8],
    ends: std::slice::Iter<'a, u32>,
    start: usize,
}

impl StoredFields<'_> {
    #[inline(always)]
    fn print_next(&mut self, wrapping: &Wrapping, cell_text: &mut CellText) -> Option<Cell> {
        let end = *self.ends.next()? as usize;
        let start = std::mem::replace(&mut self.start, end + 1);
        let rest = &self.text[start..];
        let length = end - start;
        let write_body = |out: &mut [u8]| copy_block::<PRINT_BYTES>(rest, out, length).map_or(0, |()| length);
        cell_text.add(wrapping, length.max(PRINT_BYTES), write_body)
    }
}

/// Which numbers the printer's cache stands for.
struct CachedNumbers {
    form: Form,
    separator: u8,
    /// The number whose cell comes first.
    first: i64,
}

#[derive(Default)]
pub struct ColumnPrinter {
    /// The cell of each dictionary value, or of each number in a narrow range, so that each is printed once.
    cache: Vec<Cell>,
    /// Set if the previous column cached numbers. Neighbouring columns of dates can often share the cache.
    cached_numbers: Option<CachedNumbers>,
}

/// Makes `cache` fit a column of numbers, and returns the number that its first cell stands for. The cache is left
/// empty if the numbers lie too far apart to repeat often.
#[inline(always)]
fn prepare_cache(cache: &mut Vec<Cell>, previous: Option<CachedNumbers>, column: &DecodedColumn<'_>) -> i64 {
    let mut least = i64::MAX;
    let mut most = i64::MIN;
    for &number in column.numbers {
        least = least.min(number);
        most = most.max(number);
    }
    if let Some(previous) = previous
        && previous.form == *column.form
        && previous.separator == column.separator
        && previous.first <= least
        && most.abs_diff(previous.first) < cache.len() as u64
    {
        return previous.first;
    }
    cache.clear();
    let span = most.abs_diff(least) as usize;
    if span >= column.numbers.len() {
        return least;
    }
    // An eighth to spare at each end lets the next column use the cache too.
    cache.resize(span + span / 4 + 1, Cell::default());
    least.wrapping_sub(span as i64 / 8)
}

impl ColumnPrinter {
    /// Forgets the cells of the previous chunk, and makes room for `most_bytes` of new ones.
    pub fn begin(&mut self, cell_text: &mut CellText, most_bytes: usize) {
        cell_text.bytes.resize(most_bytes + CELL_ROOM_BYTES, 0);
        cell_text.used_bytes = 0;
        self.cached_numbers = None;
    }

    /// Fills `cells`, one for each row. Returns `None` for a column that no encoder made.
    #[inline(never)]
    pub fn print(&mut self, column: &DecodedColumn<'_>, cell_text: &mut CellText, cells: &mut [Cell]) -> Option<()> {
        let &DecodedColumn { form, separator, .. } = column;
        let mut stored = StoredFields { text: column.text, ends: column.text_ends.iter(), start: 0 };
        let bare = Wrapping::new(&Affixes::default(), separator)?;
        let rows = cells.iter_mut().zip(column.numbers.iter().zip(column.is_literal));
        let cache = &mut self.cache;
        let previous = self.cached_numbers.take();
        // A macro gives each form a loop of its own, with the printer inlined.
        macro_rules! print_numbers {
            ($affixes:expr, $spelling:expr) => {{
                if !$spelling.is_sane() {
                    return None;
                }
                let wrapping = Wrapping::new($affixes, separator)?;
                let first = prepare_cache(cache, previous, column);
                self.cached_numbers = Some(CachedNumbers { form: form.clone(), separator, first });
                for (cell, (&number, &is_literal)) in rows {
                    *cell = match cache.get_mut(number.wrapping_sub(first) as usize) {
                        _ if is_literal != 0 => stored.print_next(&bare, cell_text)?,
                        Some(cached) if cached.length > 0 => *cached,
                        vacancy => {
                            let write_body =
                                |out: &mut [u8]| out.first_chunk_mut().map_or(0, |out| $spelling.print(number, out));
                            let printed = cell_text.add(&wrapping, PRINT_BYTES, write_body)?;
                            if let Some(vacancy) = vacancy {
                                *vacancy = printed;
                            }
                            printed
                        }
                    };
                }
            }};
        }
        match form {
            Form::Decimal(affixes, decimal) => print_numbers!(affixes, decimal),
            Form::Pattern(affixes, pattern) => print_numbers!(affixes, pattern),
            Form::Hex(affixes, hex) => print_numbers!(affixes, hex),
            &Form::Binary(width @ 1..=8) => {
                for (cell, (number, _)) in rows {
                    *cell = cell_text.add(&bare, 8, |out| {
                        out[..8].copy_from_slice(&number.to_le_bytes());
                        width.into()
                    })?;
                }
            }
            Form::Blob => {
                let mut text = column.text;
                for (cell, (&length, _)) in rows {
                    let field = text.split_off(..usize::try_from(length).ok()?)?;
                    *cell = cell_text.add(&bare, field.len(), |out| {
                        out[..field.len()].copy_from_slice(field);
                        field.len()
                    })?;
                }
            }
            Form::Binary(_) | Form::Templates => return None,
            Form::Text(affixes) | Form::Phrases(affixes) => {
                let wrapping = Wrapping::new(affixes, separator)?;
                for (cell, (_, &is_literal)) in rows {
                    *cell = stored.print_next(if is_literal == 0 { &wrapping } else { &bare }, cell_text)?;
                }
            }
            Form::Dictionary => {
                cache.clear();
                for (cell, (&number, &is_literal)) in rows {
                    if is_literal != 0 {
                        cache.push(stored.print_next(&bare, cell_text)?);
                    }
                    *cell = *cache.get(number as usize)?;
                }
            }
        }
        Some(())
    }
}
