//! Rebuilds a chunk: each column is read and printed into cells, and the cells are then laid out in rows. Touches only
//! memory.
//!
//! The input comes from the network. Every count is checked against the chunk's stated size before
//! anything is allocated for it.

use std::ops::Range;

use crate::codec::columnar::decimal::PRINT_BYTES;
use crate::codec::columnar::format::{ChunkHeader, ColumnHeader, Form, MOST_COLUMNS, PayloadKind};
use crate::codec::columnar::print::{Cell, CellText, ColumnPrinter, DecodedColumn, copy_block};
use crate::codec::columnar::restore::ColumnStreams;
use crate::codec::columnar::streams::{PayloadReader, ReaderBuffers};

/// A column's cells are copied in blocks of this size, unless one of its first cells is longer.
const SHORT_CELL_BYTES: usize = 16;
const SAMPLED_CELLS: usize = 64;

impl ChunkHeader {
    /// Whether a chunk of this size can hold so much. Every cell takes a byte, and so does every odd run but the last.
    fn fits_in(&self, raw_bytes: usize) -> bool {
        let columns = self.columns as usize;
        let rows = self.rows as usize;
        let odd_runs = self.odd_runs as usize;
        (1..=MOST_COLUMNS).contains(&columns)
            && rows.saturating_mul(columns).saturating_add(odd_runs) <= raw_bytes + 1
            && odd_runs <= rows + 1
    }
}

/// Some columns of a table, counted from 0, in the order in which they are wanted.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ChosenColumns {
    pub delimiter: u8,
    pub indices: Vec<usize>,
}

/// Regular rows with only the chosen columns, and then bytes that are no regular row, as they were.
pub struct ChosenPiece {
    pub rows: Vec<u8>,
    pub odd: Vec<u8>,
}

pub(super) struct LocatedCell {
    /// Where the cell lies in the decoded chunk.
    pub range: Range<usize>,
    pub is_literal: bool,
}

pub(super) struct LocatedColumn {
    index: usize,
    pub form: Form,
    pub cells: Vec<LocatedCell>,
}

#[derive(Default)]
pub struct TableDecoder {
    buffers: ReaderBuffers,
    streams: ColumnStreams,
    /// The numbers of the current column.
    numbers: Vec<i64>,
    printer: ColumnPrinter,
    cell_text: CellText,
    /// All cells of the first column, then all of the second, and so on.
    cells: Vec<Cell>,
    /// A flag for each column.
    has_long_cells: Vec<bool>,
    /// For each odd run, how many regular rows come before it.
    odd_rows_before: Vec<i64>,
    odd_lengths: Vec<i64>,
    odd_text: Vec<u8>,
}

impl TableDecoder {
    /// Returns how much of `raw` was filled, or `None` for input that no encoder made.
    pub fn decode(&mut self, payload: &[u8], raw: &mut [u8]) -> Option<usize> {
        let rows = self.read_columns(payload, raw.len(), None, &mut |_, _| {})?;
        self.lay_out(rows, raw)
    }

    /// Gives the chunk in order, with only the chosen columns of its regular rows. `None` if it lacks those.
    ///
    /// With `has_returns`, every regular row ends in CRLF, and so the last column's cells end in a carriage return.
    pub fn decode_chosen(
        &mut self,
        payload: &[u8],
        raw_bytes: usize,
        chosen: &ChosenColumns,
        has_returns: bool,
    ) -> Option<Vec<ChosenPiece>> {
        let rows = self.read_columns(payload, raw_bytes, Some(chosen), &mut |_, _| {})?;
        let mut odd_text = &self.odd_text[..];
        if has_returns {
            let last_column = self.cells.len().checked_sub(rows)?;
            self.cells[last_column..].iter_mut().for_each(|cell| cell.length = cell.length.saturating_sub(1));
        }
        let mut pieces = Vec::new();
        let mut next_row = 0;
        let mut room = raw_bytes;
        for (&rows_before, &odd_bytes) in self.odd_rows_before.iter().zip(&self.odd_lengths) {
            let rows_before = usize::try_from(rows_before).ok().filter(|row| (next_row..=rows).contains(row))?;
            let cells_of = |row| chosen.indices.iter().map(move |index| index * rows + row);
            let cell_bytes = (next_row..rows_before).flat_map(cells_of).map(|at| self.cells[at].length as usize);
            let length = cell_bytes.sum::<usize>() + usize::from(has_returns) * (rows_before - next_row);
            room = room.checked_sub(length)?;
            let mut text = vec![0; length];
            let mut filled = 0;
            for row in next_row..rows_before {
                for cell in cells_of(row).map(|at| self.cells[at]) {
                    let from = self.cell_text.bytes.get(cell.start as usize..)?;
                    copy_block::<SHORT_CELL_BYTES>(from, text.get_mut(filled..)?, cell.length as usize)?;
                    filled += cell.length as usize;
                    *text.get_mut(filled.checked_sub(1)?)? = chosen.delimiter;
                }
                if has_returns {
                    *text.get_mut(filled.checked_sub(1)?)? = b'\r';
                    filled += 1;
                }
                *text.get_mut(filled.checked_sub(1)?)? = b'\n';
            }
            let odd = odd_text.split_off(..usize::try_from(odd_bytes).ok()?)?;
            pieces.push(ChosenPiece { rows: text, odd: odd.into() });
            next_row = rows_before;
        }
        Some(pieces)
    }

    /// Works like `decode`, and also finds the cells of the columns whose form `is_wanted`.
    pub(super) fn decode_and_locate(
        &mut self,
        payload: &[u8],
        raw: &mut [u8],
        is_wanted: fn(&Form) -> bool,
    ) -> Option<(usize, Vec<LocatedColumn>)> {
        if PayloadKind::of(payload)? != PayloadKind::Columns {
            return None;
        }
        let mut located = Vec::new();
        let rows = self.read_columns(payload, raw.len(), None, &mut |index, column| {
            if is_wanted(column.form) {
                let cells = column.is_literal.iter().map(|&flag| LocatedCell { range: 0..0, is_literal: flag != 0 });
                located.push(LocatedColumn { index, form: column.form.clone(), cells: cells.collect() });
            }
        })?;
        let length = self.lay_out(rows, raw)?;
        self.locate(rows, &mut located);
        Some((length, located))
    }

    /// Fills in the range of each cell. `lay_out` must have succeeded, because that checks the odd runs.
    fn locate(&self, rows: usize, columns: &mut [LocatedColumn]) {
        let mut offset = 0;
        let mut next_row = 0;
        for (&rows_before, &odd_bytes) in self.odd_rows_before.iter().zip(&self.odd_lengths) {
            for row in next_row..rows_before as usize {
                let mut wanted = columns.iter_mut().peekable();
                for (index, cell) in self.cells[row..].iter().step_by(rows).enumerate() {
                    let end = offset + cell.length as usize;
                    if let Some(column) = wanted.next_if(|column| column.index == index) {
                        column.cells[row].range = offset..end;
                    }
                    offset = end;
                }
            }
            offset += odd_bytes as usize;
            next_row = rows_before as usize;
        }
    }

    /// Reads the odd runs, prints every cell or those that are `chosen`, and returns the number of rows. `on_column` sees each column.
    fn read_columns(
        &mut self,
        payload: &[u8],
        raw_bytes: usize,
        chosen: Option<&ChosenColumns>,
        on_column: &mut dyn FnMut(usize, &DecodedColumn<'_>),
    ) -> Option<usize> {
        let mut reader = PayloadReader::new(&mut self.buffers, payload, raw_bytes, raw_bytes)?;
        let chunk: ChunkHeader = reader.description()?;
        let has_chosen = |chosen: &ChosenColumns| {
            chosen.delimiter == chunk.delimiter && chosen.indices.iter().all(|index| *index < chunk.columns as usize)
        };
        if !chunk.fits_in(raw_bytes) || !chosen.is_none_or(has_chosen) {
            return None;
        }
        reader.numbers(chunk.odd_runs as usize, &mut self.odd_rows_before)?;
        reader.numbers(chunk.odd_runs as usize, &mut self.odd_lengths)?;
        reader.text(&mut self.odd_text)?;

        let columns = chunk.columns as usize;
        let rows = chunk.rows as usize;
        self.numbers.resize(rows, 0);
        self.has_long_cells.clear();
        self.cells.resize(rows * columns, Cell::default());
        self.printer.begin(&mut self.cell_text, raw_bytes);
        let mut earlier = Vec::with_capacity(columns);
        let needed_columns = chosen.map_or(Some(columns), |chosen| Some(chosen.indices.iter().max()? + 1))?;
        for index in 0..needed_columns {
            let header: ColumnHeader<'_> = reader.description()?;
            let is_chosen = chosen.is_none_or(|chosen| chosen.indices.contains(&index));
            if !is_chosen && !header.is_reference {
                self.streams.skip(&mut reader, &header, chunk.terminator, rows)?;
                earlier.push(Vec::new());
                continue;
            }
            self.streams.read(&mut reader, &header, chunk.terminator, &earlier, &mut self.numbers)?;
            earlier.push(if header.is_reference { self.numbers.clone() } else { Vec::new() });
            if !is_chosen {
                continue;
            }
            let separator = if index + 1 == columns { b'\n' } else { chunk.delimiter };
            let column = self.streams.decoded(&header.recipe.form, separator, &self.numbers);
            on_column(index, &column);
            let cells = &mut self.cells[index * rows..][..rows];
            self.printer.print(&column, &mut self.cell_text, cells)?;
            let is_long = |cell: &Cell| cell.length as usize > SHORT_CELL_BYTES;
            self.has_long_cells.push(cells.iter().take(SAMPLED_CELLS).any(is_long));
        }
        Some(rows)
    }

    /// Copies the cells and the odd runs into `raw`, in the chunk's order. Returns how much was filled.
    #[inline(never)]
    fn lay_out(&self, rows: usize, raw: &mut [u8]) -> Option<usize> {
        let cell_text = &self.cell_text.bytes[..];
        let mut odd_text = &self.odd_text[..];
        let mut filled = 0;
        let mut next_row = 0;
        for (&rows_before, &odd_bytes) in self.odd_rows_before.iter().zip(&self.odd_lengths) {
            let rows_before = usize::try_from(rows_before).ok().filter(|row| (next_row..=rows).contains(row))?;
            for row in next_row..rows_before {
                for (cell, &is_long) in self.cells[row..].iter().step_by(rows).zip(&self.has_long_cells) {
                    let from = cell_text.get(cell.start as usize..)?;
                    let length = cell.length as usize;
                    let to = raw.get_mut(filled..)?;
                    if is_long {
                        copy_block::<PRINT_BYTES>(from, to, length)?
                    } else {
                        copy_block::<SHORT_CELL_BYTES>(from, to, length)?
                    }
                    filled += length;
                }
            }
            let odd = odd_text.split_off(..usize::try_from(odd_bytes).ok()?)?;
            raw.get_mut(filled..filled + odd.len())?.copy_from_slice(odd);
            filled += odd.len();
            next_row = rows_before;
        }
        Some(filled)
    }
}
