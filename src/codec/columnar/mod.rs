//! Compresses delimited text column by column. docs/columnar.md describes the format.
//!
//! Nothing here has to understand a file to return its exact bytes. A row that does not split like
//! the others, or a value that would not print the same again, is simply stored as text.

mod column;
mod decimal;
mod decode;
mod dictionary;
mod pattern;
mod plan;
mod predict;
mod split;
mod streams;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use column::{Recipe, Workspace};
pub use decode::Decoder;
use split::{Shape, Table};
use streams::Writer;

/// The first byte of a payload.
const PLAIN_ZSTD: u8 = 0;
const FORMAT: u8 = 1;

/// Below this, describing the columns costs more than they save.
const SMALLEST_BYTES: usize = 4096;
/// At the lower levels, recipes are chosen on this much of a chunk.
const SAMPLE_BYTES: usize = 256 << 10;
/// Columns must beat zstd by this much to be worth their time.
const LEAST_GAIN: f32 = 1.05;
/// With less gain than this, one chunk may differ enough from the next to lose it.
const SAFE_GAIN: f32 = 1.15;
/// A ratio that moves by this factor means that the data has changed.
const DRIFT: f32 = 1.2;
/// Chunks between two searches: at least, and at most.
const SEARCH_GAP: (u32, u32) = (8, 1024);
/// The least where zstd did as well, because searching is then pure loss.
const IDLE_SEARCH_GAP: u32 = 128;
const REMEMBERED_SHAPES: usize = 8;

#[derive(Serialize, Deserialize)]
struct Header {
    delimiter: u8,
    /// A byte that the chunk does not contain. It ends each value that is stored as text.
    terminator: u8,
    columns: u32,
    rows: u32,
    odd_runs: u32,
}

/// What worked for the last chunks of one shape.
struct Memory {
    shape: Shape,
    /// `None` if zstd did as well.
    recipes: Option<Vec<Recipe>>,
    gain: f32,
    ratio: f32,
    /// The size of the chunk that was searched. A small one says little about a large one.
    searched_bytes: usize,
    age: u32,
    drifted: bool,
}

impl Memory {
    fn is_stale(&self, bytes: usize) -> bool {
        let least = if self.recipes.is_some() { SEARCH_GAP.0 } else { IDLE_SEARCH_GAP };
        bytes > 3 * self.searched_bytes || self.age >= SEARCH_GAP.1 || (self.drifted && self.age >= least)
    }
}

#[derive(Default)]
pub struct Encoder {
    memories: Vec<Memory>,
    table: Table,
    workspace: Workspace,
    writer: Writer,
}

fn absent_byte(raw: &[u8]) -> Option<u8> {
    if memchr::memchr(0, raw).is_none() {
        return Some(0);
    }
    let mut present = [false; 256];
    raw.iter().for_each(|&byte| present[usize::from(byte)] = true);
    (0..=u8::MAX).find(|&byte| !present[usize::from(byte)])
}

impl Encoder {
    /// Returns the length written to `out`, or `None` if the result does not fit.
    pub fn encode(&mut self, raw: &[u8], level: u8, out: &mut [u8]) -> Option<usize> {
        let Some(shape) = (raw.len() >= SMALLEST_BYTES).then(|| self.table.detect(raw)).flatten() else {
            return self.plain(raw, level, out);
        };
        let known = self.memories.iter().position(|memory| memory.shape == shape).map(|at| self.memories.remove(at));
        let mut memory =
            known.filter(|memory| !memory.is_stale(raw.len())).unwrap_or_else(|| self.search(raw, shape, level));
        let mut length =
            memory.recipes.as_ref().and_then(|recipes| self.by_column(raw, shape, recipes, level)).map(<[u8]>::len);
        let ratio_of = |length: Option<usize>| raw.len() as f32 / length.unwrap_or(raw.len()) as f32;
        let fits = length
            .and_then(|length| out.get_mut(..length))
            .map(|room| room.copy_from_slice(self.writer.finished()))
            .is_some();
        length = length.filter(|_| fits);
        if length.is_none() || memory.age == 0 || memory.gain < SAFE_GAIN || ratio_of(length) * DRIFT < memory.ratio {
            length = self.race_zstd(raw, level, out, length, &mut memory);
        }
        if memory.age == 0 {
            memory.ratio = ratio_of(length);
        }
        memory.drifted = !(1.0 / DRIFT..DRIFT).contains(&(ratio_of(length) / memory.ratio));
        memory.age += 1;
        self.memories.truncate(REMEMBERED_SHAPES - 1);
        self.memories.insert(0, memory);
        length
    }

    fn plain(&mut self, raw: &[u8], level: u8, out: &mut [u8]) -> Option<usize> {
        let (tag, rest) = out.split_first_mut()?;
        *tag = PLAIN_ZSTD;
        self.writer.zstd.compress(rest, raw, level.into()).ok().map(|length| length + 1)
    }

    /// Leaves the shorter of the two encodings in `out`, and notes how much the columns gained.
    fn race_zstd(
        &mut self,
        raw: &[u8],
        level: u8,
        out: &mut [u8],
        by_column: Option<usize>,
        memory: &mut Memory,
    ) -> Option<usize> {
        let plain = self.plain(raw, level, out);
        memory.gain = plain.unwrap_or(raw.len()) as f32 / by_column.unwrap_or(usize::MAX) as f32;
        if memory.gain < LEAST_GAIN {
            memory.recipes = None;
        }
        match by_column {
            Some(length) if memory.gain > 1.0 => {
                out.get_mut(..length).map(|room| room.copy_from_slice(self.writer.finished())).map(|()| length)
            }
            _ => plain,
        }
    }

    fn search(&mut self, raw: &[u8], shape: Shape, level: u8) -> Memory {
        let sample = if level <= 3 { &raw[..raw.len().min(SAMPLE_BYTES)] } else { raw };
        self.table.split(sample, shape);
        self.writer.begin(level);
        let terminator = absent_byte(sample).filter(|_| self.table.rows() > 0);
        let recipes = terminator.map(|terminator| {
            plan::search(sample, &self.table, shape.columns, terminator, &mut self.workspace, &mut self.writer)
        });
        Memory { shape, recipes, gain: 0.0, ratio: 1.0, searched_bytes: raw.len(), age: 0, drifted: false }
    }

    fn by_column(&mut self, raw: &[u8], shape: Shape, recipes: &[Recipe], level: u8) -> Option<&[u8]> {
        let Self { table, workspace, writer, .. } = self;
        let terminator = absent_byte(raw)?;
        table.split(raw, shape);
        writer.begin(level);
        let (rows, odd_runs) = (table.rows() as u32, table.odd.len() as u32);
        writer.value(&Header { delimiter: shape.delimiter, terminator, columns: shape.columns as u32, rows, odd_runs });
        writer.numbers(&table.odd.iter().map(|(row, _)| *row as i64).collect::<Vec<_>>());
        writer.numbers(&table.odd.iter().map(|(_, bytes)| bytes.len() as i64).collect::<Vec<_>>());
        writer.text(&table.odd.iter().flat_map(|(_, bytes)| &raw[bytes.clone()]).copied().collect::<Vec<_>>());
        let mut is_source = vec![false; shape.columns];
        recipes.iter().filter_map(|recipe| recipe.predictor.source()).for_each(|column| is_source[column] = true);
        workspace.begin(table.rows());
        for (column, recipe) in recipes.iter().enumerate() {
            workspace.read(raw, table, column, &recipe.form, terminator);
            workspace.write(recipe, is_source[column], writer);
            workspace.next_column(is_source[column]);
        }
        writer.finish()
    }
}
