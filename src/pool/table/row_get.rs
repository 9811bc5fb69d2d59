//! Gets some rows or columns of a table. The workers' tallies say which frames have those rows.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::output::Output;
use super::pieces::{Piece, TableReader, TalliedFrame};
use crate::codec::ChosenColumns;
use crate::io::blocking;
use crate::pool::projector::{MOST_CHOSEN_COLUMNS, Projector, check_chosen};
use crate::pool::rows::{RowScanner, SAMPLE_BYTES, check_row_ends};
use crate::pool::rows::{fields_of, find_delimiter, first_rows, outcomes_of, plain_field, split_ending};
use crate::pool::transfer::messages::{Extract, MOST_EXTRACTED_BYTES, Projected};
use crate::wire::{CHUNK_BYTES, decode, printable};

/// Which part of a table is wanted.
#[derive(Clone, Default)]
pub struct Choice {
    pub paths: Vec<Vec<u8>>,
    pub bytes: Option<Range<u64>>,
    /// Counted from 0.
    pub rows: Option<Range<u64>>,
    /// Numbers from 1, ranges of those, and names.
    pub columns: Vec<String>,
    pub delimiter: Option<u8>,
}

impl Choice {
    pub(super) fn is_within_a_file(&self) -> bool {
        self.bytes.is_some() || self.rows.is_some() || !self.columns.is_empty()
    }

    pub fn is_all(&self) -> bool {
        self.paths.is_empty() && !self.is_within_a_file()
    }
}

fn resolve_columns(typed: &[String], sample: &[u8], delimiter: u8) -> Result<ChosenColumns> {
    let rows = first_rows(sample, delimiter);
    let names: Vec<_> =
        fields_of(split_ending(rows.first().copied().unwrap_or_default()).0, delimiter).map(plain_field).collect();
    let count = rows.iter().map(|row| fields_of(split_ending(row).0, delimiter).count()).max().unwrap_or(usize::MAX);
    let mut indices = Vec::new();
    for item in typed.iter().map(|item| item.trim()) {
        let shown = printable(item);
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let numbers = first.parse::<usize>().ok().zip(last.parse::<usize>().ok());
        let named = |is_equal: &dyn Fn(&String) -> bool| {
            Vec::from_iter((0..names.len()).filter(|index| is_equal(&names[*index])))
        };
        let mut found = named(&|name| name == item);
        if found.is_empty() {
            found = named(&|name| name.to_lowercase() == item.to_lowercase());
        }
        match (numbers, &found[..]) {
            (Some((first, last)), _) if 0 < first && first <= last && last <= count => {
                indices.extend((first - 1..last).take(MOST_CHOSEN_COLUMNS + 1));
            }
            (_, [only]) => indices.push(*only),
            (_, [_, ..]) => bail!("several columns are named {shown}; give the number of one"),
            (Some(_), []) => bail!("there is no column {shown}; they are numbered from 1 to {count}"),
            (None, []) => bail!("no column is named {shown}; the first row has {}", printable(names.join(", "))),
        }
        ensure!(indices.len() <= MOST_CHOSEN_COLUMNS, "at most 4096 columns can be chosen");
    }
    let chosen = ChosenColumns { delimiter, indices };
    check_chosen(&chosen).map(|()| chosen)
}

/// A frame, with the rows that end before it and the scanner as it is at its start.
struct CountedFrame {
    range: Range<u64>,
    rows_before: u64,
    scanner: RowScanner,
}

/// Reads a range of the table's data as rows.
struct RowReader<'a> {
    reader: &'a TableReader<'a>,
    frames: Vec<CountedFrame>,
    /// The rows in those frames, and the scanner after them.
    rows: u64,
    scanner: RowScanner,
}

impl<'a> RowReader<'a> {
    /// Adds the next frames. Those whose tallies do not serve are read.
    async fn count(&mut self, frames: Vec<TalliedFrame>) -> Result<()> {
        let delimiter = self.scanner.delimiter;
        let known = |frame: &TalliedFrame| frame.tally?.outcomes(delimiter);
        // Only a hole is longer than a chunk, and one chunk of it has as many rows as all.
        let first_chunk = |range: &Range<u64>| range.start..range.end.min(range.start + CHUNK_BYTES);
        let unknown = frames.iter().filter(|frame| known(frame).is_none());
        let pieces = unknown.flat_map(|frame| self.reader.pieces_of(first_chunk(&frame.range)));
        let recount = move |all: &mut Vec<_>, piece: Vec<u8>| {
            all.push(outcomes_of(&piece, delimiter));
            Ok(())
        };
        let mut recounted = self.reader.read(pieces, Vec::new(), recount).await?.into_iter();
        for frame in frames {
            let outcomes = known(&frame).or_else(|| recounted.next()).context("a frame was not counted")?;
            self.frames.push(CountedFrame { range: frame.range, rows_before: self.rows, scanner: self.scanner });
            self.rows += self.scanner.pass_counted(&outcomes);
        }
        Ok(())
    }

    /// Counts on in `range` until so many rows have ended. Each step goes as far as the rows so far make likely.
    async fn count_up_to(&mut self, rows: u64, range: &Range<u64>) -> Result<()> {
        while let Some(reached) = self.frames.last().map(|last| last.range.end).filter(|reached| *reached < range.end)
            && self.rows < rows
        {
            let row_bytes = (reached - range.start) as f64 / self.rows as f64;
            let likely_bytes = ((rows - self.rows) as f64 * row_bytes * 1.1) as u64;
            let end = self.reader.segment_end_at(reached.saturating_add(likely_bytes)).min(range.end);
            self.count(self.reader.survey(0..0, reached..end).await?.1).await?;
        }
        Ok(())
    }

    /// The frame in which so many rows have ended, or else the last.
    fn frame_with_end_of(&self, rows: u64) -> usize {
        self.frames.partition_point(|frame| frame.rows_before < rows).saturating_sub(1)
    }

    /// The frames that have these rows.
    fn frames_of(&self, rows: &Range<u64>) -> &[CountedFrame] {
        self.frames.get(self.frame_with_end_of(rows.start)..=self.frame_with_end_of(rows.end)).unwrap_or_default()
    }

    /// Runs of whole frames, so that each worker knows the quoting at its start.
    fn column_pieces(&self, frames: &[CountedFrame], chosen: &ChosenColumns) -> Vec<Piece> {
        let mut pieces = Vec::<Piece>::new();
        for frame in frames {
            for (segment, range) in self.reader.cut(frame.range.clone()) {
                match pieces.last_mut().filter(|last| last.segment == segment).map(|last| &mut last.extract) {
                    Some(Extract::Columns { range: run, .. }) if range.end - run.start <= MOST_EXTRACTED_BYTES => {
                        run.end = range.end
                    }
                    _ => pieces.push(Piece {
                        segment,
                        extract: Extract::Columns { range, scanner: frame.scanner, chosen: chosen.clone() },
                    }),
                }
            }
        }
        pieces
    }
}

/// Writes a number of rows, after passing over some.
pub struct RowWriter {
    pub output: Output,
    scanner: RowScanner,
    rows_to_skip: u64,
    rows_to_write: u64,
    pub written_bytes: u64,
}

impl RowWriter {
    pub fn new(output: Output, scanner: RowScanner, rows: Range<u64>) -> Self {
        Self { output, scanner, rows_to_skip: rows.start, rows_to_write: rows.end - rows.start, written_bytes: 0 }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let (skipped_rows, start) = self.scanner.pass(bytes, self.rows_to_skip);
        self.rows_to_skip -= skipped_rows;
        let mut wanted = &bytes[start..];
        // No table has that many rows, so there is no need to count them.
        if self.rows_to_write < u64::MAX / 2 {
            let (rows, length) = self.scanner.pass(wanted, self.rows_to_write);
            self.rows_to_write -= rows;
            wanted = &wanted[..length];
        }
        self.written_bytes += wanted.len() as u64;
        if wanted.is_empty() { Ok(()) } else { self.output.write(wanted) }
    }
}

pub async fn write_rows(
    reader: &TableReader<'_>,
    range: Range<u64>,
    choice: &Choice,
    output: Output,
) -> Result<RowWriter> {
    let sample = range.start..range.end.min(range.start + SAMPLE_BYTES);
    let (sample, frames) =
        reader.survey(sample, range.start..reader.segment_end_at(range.start).min(range.end)).await?;
    check_row_ends(&sample).context("cannot find the table's rows")?;
    let delimiter = choice.delimiter.or_else(|| find_delimiter(&sample));
    let scanner = RowScanner::new(delimiter);
    let rows = choice.rows.clone().unwrap_or(0..u64::MAX);
    let mut row_reader = RowReader { reader, frames: Vec::new(), rows: 0, scanner };
    row_reader.count(frames).await?;
    row_reader.count_up_to(rows.end, &range).await?;
    let frames = row_reader.frames_of(&rows);
    let Some((first, last)) = frames.first().zip(frames.last()) else {
        return Ok(RowWriter::new(output, scanner, rows));
    };
    let rows = rows.start - first.rows_before..rows.end - first.rows_before;
    if choice.columns.is_empty() {
        let pieces = reader.pieces_of(first.range.start..last.range.end);
        return reader
            .read(pieces, RowWriter::new(output, first.scanner, rows), |writer, piece| writer.write(&piece))
            .await;
    }
    let delimiter = delimiter.context("its rows do not agree on a delimiter; name one with --delimiter")?;
    let chosen = resolve_columns(&choice.columns, &sample, delimiter)?;
    let pieces = row_reader.column_pieces(frames, &chosen).into_iter();
    // The row in which the first frame begins is never wanted, so its end is passed over before it is projected.
    let starts_in_row = rows.start > 0;
    let rest = rows.start - u64::from(starts_in_row)..rows.end - u64::from(starts_in_row);
    let state = (Projector::new(chosen, first.scanner), RowWriter::new(output, scanner, rest), starts_in_row);
    let (mut projector, mut writer, _) = reader
        .read(pieces, state, |(projector, writer, is_in_first_row), piece| {
            let Projected { head, rows, tail } = decode(&piece)?;
            let (ended_rows, passed_bytes) = projector.scanner.pass(&head, (*is_in_first_row).into());
            *is_in_first_row &= ended_rows == 0;
            let mut joined = Vec::new();
            projector.push(&head[passed_bytes..], &mut joined)?;
            writer.write(&joined).and_then(|()| writer.write(&rows))?;
            projector.push(&tail, &mut joined)
        })
        .await?;
    blocking(move || {
        let mut last_row = Vec::new();
        projector.finish(&mut last_row);
        writer.write(&last_row).map(|()| writer)
    })
    .await
}
