//! Rebuilds a chunk: each column is printed into cells, and the cells are then laid out in rows.
//!
//! The input comes from the network. Every count is checked against the chunk's stated size before
//! anything is allocated for it.

use std::ops::Range;

use super::column::MOST_AFFIX_BYTES;
use super::decimal::PRINT_BYTES;
use super::format::{Affixes, Form, Header, Layout, Recipe};
use super::split::{MOST_COLUMNS, find_either};
use super::streams::{Reader, Scratch};

const BLOCK_BYTES: usize = MOST_AFFIX_BYTES + 1;
const SHORT_BYTES: usize = 16;
const CELL_ROOM_BYTES: usize = 2 * BLOCK_BYTES + PRINT_BYTES;

/// Copies a whole block if that covers `length`. What follows will overwrite the excess.
#[inline(always)]
fn copy<const BLOCK: usize>(from: &[u8], to: &mut [u8], length: usize) -> Option<()> {
    match (to.first_chunk_mut::<BLOCK>(), from.first_chunk()) {
        (Some(to), Some(block)) if length <= BLOCK => *to = *block,
        _ => copy_exactly(from, to, length)?,
    }
    Some(())
}

/// Apart, or the compiler joins both ways of copying into one call of variable length.
#[inline(never)]
fn copy_exactly(from: &[u8], to: &mut [u8], length: usize) -> Option<()> {
    to.get_mut(..length)?.copy_from_slice(from.get(..length)?);
    Some(())
}

/// A field and the separator after it, in the arena.
#[derive(Clone, Copy, Default)]
struct Cell {
    start: u32,
    length: u32,
}

/// Affixes as blocks. The suffix includes the separator.
struct Wrapping {
    prefix: ([u8; BLOCK_BYTES], usize),
    suffix: ([u8; BLOCK_BYTES], usize),
}

impl Wrapping {
    fn new(affixes: &Affixes, separator: u8) -> Option<Self> {
        let block = |bytes: &[u8]| {
            let mut block = [0; BLOCK_BYTES];
            block.get_mut(..bytes.len())?.copy_from_slice(bytes);
            Some((block, bytes.len()))
        };
        Some(Self { prefix: block(&affixes.prefix)?, suffix: block(&[&affixes.suffix[..], &[separator]].concat())? })
    }
}

/// The text of all cells. Equal cells may share theirs, so it is never longer than the chunk.
#[derive(Default)]
struct Arena {
    bytes: Vec<u8>,
    used: usize,
}

impl Arena {
    /// Adds a cell whose body `write` puts at the start of `room` bytes.
    #[inline(always)]
    fn add(&mut self, wrapping: &Wrapping, room: usize, write: impl FnOnce(&mut [u8]) -> usize) -> Option<Cell> {
        let out = self.bytes.get_mut(self.used..self.used + 2 * BLOCK_BYTES + room)?;
        if wrapping.prefix.1 > 0 {
            out[..BLOCK_BYTES].copy_from_slice(&wrapping.prefix.0);
        }
        let body_end = wrapping.prefix.1 + write(&mut out[wrapping.prefix.1..]);
        if wrapping.suffix.1 == 1 {
            out[body_end] = wrapping.suffix.0[0]
        } else {
            out[body_end..][..BLOCK_BYTES].copy_from_slice(&wrapping.suffix.0)
        }
        let cell = Cell { start: self.used as u32, length: (body_end + wrapping.suffix.1) as u32 };
        self.used += cell.length as usize;
        Some(cell)
    }
}

/// The values of a column's text stream.
struct Texts<'a> {
    text: &'a [u8],
    ends: std::slice::Iter<'a, u32>,
    start: usize,
}

impl Texts<'_> {
    #[inline(always)]
    fn next_cell(&mut self, wrapping: &Wrapping, arena: &mut Arena) -> Option<Cell> {
        let end = *self.ends.next()? as usize;
        let start = std::mem::replace(&mut self.start, end + 1);
        let (rest, length) = (&self.text[start..], end - start);
        arena
            .add(wrapping, length.max(PRINT_BYTES), |out| copy::<PRINT_BYTES>(rest, out, length).map_or(0, |()| length))
    }
}

/// What is needed for one column at a time.
#[derive(Default)]
struct Column {
    is_literal: Vec<u8>,
    text: Vec<u8>,
    text_ends: Vec<u32>,
    hits: Vec<u8>,
    errors: Vec<i64>,
    memory: Vec<i64>,
    /// The cell of each dictionary entry, or of each number in a narrow range.
    known: Vec<Cell>,
    /// The form, separator and first number that `known` is for. Neighbouring dates often share it.
    known_for: Option<(Form, u8, i64)>,
}

impl Column {
    /// Reads the numbers of the column that follows `earlier` into `own`.
    #[inline(never)]
    fn read_numbers(
        &mut self,
        reader: &mut Reader<'_>,
        recipe: &Recipe,
        earlier: &[Vec<i64>],
        own: &mut [i64],
    ) -> Option<()> {
        let Self { is_literal, hits, errors, memory, .. } = self;
        let count = is_literal.iter().filter(|&&flag| flag == 0).count();
        reader.digits(if recipe.marks_hits { count } else { 0 }, 2, hits)?;
        reader.numbers(count - hits.iter().filter(|&&hit| hit != 0).count(), errors)?;
        if count == own.len() && !recipe.marks_hits {
            let errors = &errors[..count];
            return recipe.predictor.run(
                count,
                earlier,
                memory,
                #[inline(always)]
                |row, guess| {
                    own[row] = errors[row].wrapping_add(guess);
                    own[row]
                },
            );
        }
        // So that the last hit can still look at an error, and ignore it.
        errors.push(0);
        hits.resize(count, 0);
        let (is_dictionary, keeps_guess) = (recipe.form == Form::Dictionary, i64::from(recipe.misses_are_errors()));
        let (mut numbers, mut misses, mut entries, mut above) = (0, 0, 0, 0);
        let (is_literal, hits, errors) = (&is_literal[..], &hits[..], &errors[..]);
        recipe.predictor.run(
            own.len(),
            earlier,
            memory,
            #[inline(always)]
            |row, guess| {
                if is_literal[row] == 0 {
                    let is_hit = hits[numbers] != 0;
                    above = std::hint::select_unpredictable(
                        is_hit,
                        guess,
                        errors[misses].wrapping_add(guess * keeps_guess),
                    );
                    (numbers, misses) = (numbers + 1, misses + usize::from(!is_hit));
                } else if is_dictionary {
                    (above, entries) = (entries, entries + 1);
                }
                own[row] = above;
                above
            },
        )
    }

    #[inline(never)]
    fn print(
        &mut self,
        form: &Form,
        numbers: &[i64],
        separator: u8,
        arena: &mut Arena,
        cells: &mut [Cell],
    ) -> Option<()> {
        let mut texts = Texts { text: &self.text, ends: self.text_ends.iter(), start: 0 };
        let (bare, known) = (Wrapping::new(&Affixes::default(), separator)?, &mut self.known);
        let rows = cells.iter_mut().zip(numbers.iter().zip(&self.is_literal));
        let earlier_range = self.known_for.take();
        macro_rules! print_numbers {
            ($affixes:expr, $spelling:expr) => {{
                let wrapping = Wrapping::new($affixes, separator).filter(|_| $spelling.is_sane())?;
                // In a narrow range, each number is printed once.
                let span = |(least, most): (i64, i64), &number: &i64| (least.min(number), most.max(number));
                let (least, most) = numbers.iter().fold((i64::MAX, i64::MIN), span);
                let covers = |from: i64| from <= least && most.abs_diff(from) < known.len() as u64;
                let least = match earlier_range {
                    Some((same, mark, from)) if same == *form && mark == separator && covers(from) => from,
                    _ => {
                        let range = Some(most.abs_diff(least) as usize).filter(|&range| range < numbers.len());
                        known.clear();
                        known.resize(range.map_or(0, |range| range + range / 4 + 1), Cell::default());
                        least.wrapping_sub(range.unwrap_or(0) as i64 / 8)
                    }
                };
                self.known_for = Some((form.clone(), separator, least));
                for (cell, (&number, &is_literal)) in rows {
                    *cell = match known.get_mut(number.wrapping_sub(least) as usize) {
                        _ if is_literal != 0 => texts.next_cell(&bare, arena)?,
                        Some(printed) if printed.length > 0 => *printed,
                        place => {
                            let print =
                                |out: &mut [u8]| out.first_chunk_mut().map_or(0, |out| $spelling.print(number, out));
                            let printed = arena.add(&wrapping, PRINT_BYTES, print)?;
                            place.into_iter().for_each(|place| *place = printed);
                            printed
                        }
                    };
                }
            }};
        }
        match form {
            Form::Decimal(affixes, decimal) => print_numbers!(affixes, decimal),
            Form::Pattern(affixes, pattern) => print_numbers!(affixes, pattern),
            Form::Text(affixes) => {
                let wrapping = Wrapping::new(affixes, separator)?;
                for (cell, (_, &is_literal)) in rows {
                    *cell = texts.next_cell(if is_literal == 0 { &wrapping } else { &bare }, arena)?;
                }
            }
            Form::Dictionary => {
                known.clear();
                for (cell, (&number, &is_literal)) in rows {
                    if is_literal != 0 {
                        known.push(texts.next_cell(&bare, arena)?);
                    }
                    *cell = *known.get(number as usize)?;
                }
            }
        }
        Some(())
    }
}

pub(super) struct Field {
    /// In the decoded chunk, with the separator after it.
    pub range: Range<usize>,
    pub is_literal: bool,
}

pub(super) struct LocatedColumn {
    index: usize,
    pub form: Form,
    pub fields: Vec<Field>,
}

#[derive(Default)]
pub struct Decoder {
    scratch: Scratch,
    column: Column,
    arena: Arena,
    numbers: Vec<i64>,
    /// Column after column.
    cells: Vec<Cell>,
    /// For each column, judged by its first cells.
    has_long_cells: Vec<bool>,
    odd_rows: Vec<i64>,
    odd_lengths: Vec<i64>,
    odd_text: Vec<u8>,
}

impl Decoder {
    /// Returns how much of `raw` was filled, or `None` for input that no encoder made.
    pub fn decode(&mut self, payload: &[u8], raw: &mut [u8]) -> Option<usize> {
        match Layout::of(payload)? {
            Layout::PlainZstd => self.scratch.zstd.decompress(raw, &payload[1..]).ok(),
            Layout::Columns => {
                self.read_columns(payload, raw.len(), &mut |_, _, _| {}).and_then(|rows| self.lay_out(rows, raw))
            }
        }
    }

    /// Like `decode`, and also finds the fields of the columns whose form `is_wanted`.
    pub(super) fn decode_and_locate(
        &mut self,
        payload: &[u8],
        raw: &mut [u8],
        is_wanted: fn(&Form) -> bool,
    ) -> Option<(usize, Vec<LocatedColumn>)> {
        Layout::of(payload).filter(|layout| *layout == Layout::Columns)?;
        let mut located = Vec::new();
        let rows = self.read_columns(payload, raw.len(), &mut |index, form, is_literal| {
            if is_wanted(form) {
                let fields = is_literal.iter().map(|&flag| Field { range: 0..0, is_literal: flag != 0 }).collect();
                located.push(LocatedColumn { index, form: form.clone(), fields });
            }
        })?;
        let length = self.lay_out(rows, raw)?;
        // `lay_out` has checked the odd runs.
        let mut offset = 0;
        let mut next_row = 0;
        for (&before_row, &odd_bytes) in self.odd_rows.iter().zip(&self.odd_lengths) {
            for row in next_row..before_row as usize {
                let mut wanted = located.iter_mut().peekable();
                for (index, cell) in self.cells[row..].iter().step_by(rows).enumerate() {
                    let end = offset + cell.length as usize;
                    if let Some(column) = wanted.next_if(|column| column.index == index) {
                        column.fields[row].range = offset..end;
                    }
                    offset = end;
                }
            }
            offset += odd_bytes as usize;
            next_row = before_row as usize;
        }
        Some((length, located))
    }

    /// Returns the number of rows. `on_column` sees each column's index, form, and flags for its literals.
    fn read_columns(
        &mut self,
        payload: &[u8],
        raw_bytes: usize,
        on_column: &mut dyn FnMut(usize, &Form, &[u8]),
    ) -> Option<usize> {
        let Self { scratch, column, arena, numbers, cells, has_long_cells, odd_rows, odd_lengths, odd_text } = self;
        let mut reader = Reader::new(scratch, payload, raw_bytes)?;
        let Header { delimiter, terminator, columns, rows, odd_runs } = reader.value()?;
        let (columns, rows, odd_runs) = (columns as usize, rows as usize, odd_runs as usize);
        if !(1..=MOST_COLUMNS).contains(&columns)
            || rows.checked_mul(columns)?.saturating_add(odd_runs) > raw_bytes + 1
            || odd_runs > rows + 1
        {
            return None;
        }
        reader.numbers(odd_runs, odd_rows)?;
        reader.numbers(odd_runs, odd_lengths)?;
        reader.text(odd_text)?;
        numbers.resize(rows, 0);
        has_long_cells.clear();
        let mut earlier = Vec::with_capacity(columns);
        cells.resize(rows * columns, Cell::default());
        arena.bytes.resize(raw_bytes + CELL_ROOM_BYTES, 0);
        (arena.used, column.known_for) = (0, None);
        for index in 0..columns {
            let (recipe, is_source, has_literals): (Recipe, bool, bool) = reader.value()?;
            reader.digits(if has_literals { rows } else { 0 }, 2, &mut column.is_literal)?;
            column.is_literal.resize(rows, 0);
            reader.text(&mut column.text)?;
            find_either(&column.text, terminator, terminator, &mut column.text_ends);

            match recipe.form {
                Form::Text(_) => numbers.fill(0),
                _ => column.read_numbers(&mut reader, &recipe, &earlier, numbers)?,
            }
            on_column(index, &recipe.form, &column.is_literal);
            let separator = if index + 1 == columns { b'\n' } else { delimiter };
            column.print(&recipe.form, numbers, separator, arena, &mut cells[index * rows..][..rows])?;
            has_long_cells
                .push(cells[index * rows..][..rows].iter().take(64).any(|cell| cell.length as usize > SHORT_BYTES));
            earlier.push(if is_source { numbers.clone() } else { Vec::new() });
        }
        Some(rows)
    }

    #[inline(never)]
    fn lay_out(&self, rows: usize, raw: &mut [u8]) -> Option<usize> {
        let (arena, mut odd_text, mut filled, mut next_row) = (&self.arena.bytes[..], &self.odd_text[..], 0, 0);
        for (&before_row, &length) in self.odd_rows.iter().zip(&self.odd_lengths) {
            let before_row = usize::try_from(before_row).ok().filter(|row| (next_row..=rows).contains(row))?;
            for row in next_row..before_row {
                for (cell, &is_long) in self.cells[row..].iter().step_by(rows).zip(&self.has_long_cells) {
                    let (from, length) = (arena.get(cell.start as usize..)?, cell.length as usize);
                    let to = raw.get_mut(filled..)?;
                    if is_long {
                        copy::<PRINT_BYTES>(from, to, length)?
                    } else {
                        copy::<SHORT_BYTES>(from, to, length)?
                    }
                    filled += length;
                }
            }
            let odd = odd_text.split_off(..usize::try_from(length).ok()?)?;
            raw.get_mut(filled..filled + odd.len())?.copy_from_slice(odd);
            (filled, next_row) = (filled + odd.len(), before_row);
        }
        Some(filled)
    }
}
