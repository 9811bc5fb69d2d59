//! Compresses delimited text column by column. docs/columnar.md describes the format.
//!
//! Nothing here has to understand a file to return its exact bytes. A row that does not split like
//! the others, or a value that would not print the same again, is simply stored as text.

mod column;
mod decimal;
mod decode;
mod dictionary;
mod format;
#[cfg(test)]
mod grammar;
mod pattern;
mod plan;
mod predict;
mod salvage;
mod split;
mod streams;
#[cfg(test)]
mod tests;

use column::Workspace;
pub use decode::Decoder;
use format::{Header, Layout, Recipe};
use split::{Shape, Table, middle};
use streams::Writer;

/// Below this, describing the columns costs more than they save.
const SMALLEST_BYTES: usize = 4096;
/// At the lower levels, recipes are chosen on this much of a chunk.
const SAMPLE_BYTES: usize = 256 << 10;
/// Columns must beat zstd by this much to be worth their time.
const LEAST_GAIN: f32 = 1.05;
/// With less gain than this, one chunk may differ enough from the next to lose it.
const SAFE_GAIN: f32 = 1.15;
/// Otherwise zstd is tried beside the columns once in this many chunks.
const RACE_EVERY: u32 = 32;
/// A ratio that moves by this factor means that the data has changed.
const DRIFT: f32 = 1.2;
/// Chunks of one shape between two searches: at least, and at most.
const SEARCH_GAP: (u32, u32) = (4, 256);
/// After a search in vain, there is none for this many chunks. It doubles twice.
const FIRST_REST: u32 = 32;
/// After a chunk that is no table, the next is looked for this many chunks later.
const BLIND_CHUNKS: usize = 6;
const REMEMBERED_SHAPES: usize = 8;
/// Text that may be no table at all is tried on this much before it is searched.
const TRIAL_BYTES: usize = 12 << 10;
/// Lines of source code, prose or indented JSON often split into so many fields by chance.
const MOST_CHANCE_COLUMNS: usize = 3;

/// What worked for the last chunks of one shape.
struct Memory {
    shape: Shape,
    /// `None` if zstd did as well.
    recipes: Option<Vec<Recipe>>,
    gain: f32,
    ratio: f32,
    misfits: f32,
    /// The size of the chunk that was searched. A small one says little about a large one.
    searched_bytes: usize,
    age: u32,
    drifted: bool,
    /// No chunk without a table has come since.
    is_current: bool,
}

impl Memory {
    fn is_stale(&self, bytes: usize) -> bool {
        bytes > 3 * self.searched_bytes || self.age >= SEARCH_GAP.1 || (self.drifted && self.age >= SEARCH_GAP.0)
    }
}

#[derive(Default)]
pub struct Encoder {
    memories: Vec<Memory>,
    /// Searches in vain in a row, and what must be encoded before the next.
    losses: u32,
    rest_bytes: usize,
    /// How many columns' worth of fields did not fit their form in the last chunk.
    misfits: f32,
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
        self.rest_bytes = self.rest_bytes.saturating_sub(raw.len());
        let Some(mut memory) = self.recall(raw, level) else { return self.plain(raw, level, out) };
        let ratio_of = |length: Option<usize>| raw.len() as f32 / length.unwrap_or(raw.len()) as f32;
        self.misfits = 0.0;
        let by_column = memory.recipes.as_ref().and_then(|recipes| self.by_column(raw, memory.shape, recipes, level));
        let misfits = self.misfits;
        let is_usual = |length, memory: &Memory| {
            (1.0 / DRIFT..DRIFT).contains(&(ratio_of(length) / memory.ratio)) && misfits < memory.misfits + 0.8
        };
        let is_sure =
            memory.gain >= SAFE_GAIN && !memory.age.is_multiple_of(RACE_EVERY) && is_usual(by_column, &memory);
        let plain = if is_sure && by_column.is_some() { None } else { self.plain(raw, level, out) };
        let length = match by_column.filter(|&length| length <= out.len() && plain.is_none_or(|plain| length < plain)) {
            Some(length) => {
                out[..length].copy_from_slice(self.writer.finished());
                Some(length)
            }
            None => plain,
        };
        if !is_sure {
            memory.gain = plain.unwrap_or(raw.len()) as f32 / by_column.unwrap_or(usize::MAX) as f32;
        }
        let has_lost = memory.gain < if memory.shape.columns > MOST_CHANCE_COLUMNS { LEAST_GAIN } else { SAFE_GAIN };
        if memory.age == 0 {
            (memory.ratio, memory.misfits) = (ratio_of(length), misfits);
            memory.recipes.take_if(|_| has_lost);
            self.losses = if has_lost { (self.losses + 1).min(3) } else { 0 };
            self.rest_bytes = if has_lost { (FIRST_REST << (self.losses - 1)) as usize * raw.len() } else { 0 };
        }
        memory.drifted = !is_usual(length, &memory) || (has_lost && memory.recipes.is_some());
        (memory.age, memory.is_current) = (memory.age + 1, true);
        self.memories.truncate(REMEMBERED_SHAPES - 1);
        self.memories.insert(0, memory);
        length
    }

    /// What worked for this kind of table, after a search if one is due. `None` means zstd.
    fn recall(&mut self, raw: &[u8], level: u8) -> Option<Memory> {
        let has_recipes = self.memories.first().is_some_and(|latest| latest.is_current && latest.recipes.is_some());
        if raw.len() < SMALLEST_BYTES || (self.rest_bytes > 0 && !has_recipes) {
            return None;
        }
        let Some(shape) = self.table.detect(raw) else {
            // Even looking costs a tenth of what zstd does.
            return self.look_away(BLIND_CHUNKS * raw.len());
        };
        let known = self.memories.iter().position(|memory| memory.shape == shape).map(|at| self.memories.remove(at));
        if self.rest_bytes > 0 || known.as_ref().is_some_and(|memory| !memory.is_stale(raw.len())) {
            return known;
        }
        if known.is_none_or(|memory| memory.recipes.is_none()) && !self.is_promising(raw, shape) {
            return self.look_away(3 * BLIND_CHUNKS * raw.len());
        }
        Some(self.search(raw, shape, level))
    }

    fn look_away(&mut self, bytes: usize) -> Option<Memory> {
        self.rest_bytes = self.rest_bytes.max(bytes);
        self.memories.first_mut().into_iter().for_each(|latest| latest.is_current = false);
        None
    }

    /// Whether it is plainly a table, or a small trial says that columns may win.
    fn is_promising(&mut self, raw: &[u8], shape: Shape) -> bool {
        let sample = middle(raw, TRIAL_BYTES);
        self.table.split(sample, shape);
        // The sample's two edges cut rows.
        if shape.columns > MOST_CHANCE_COLUMNS && self.table.odd.len() <= 2 + self.table.rows() / 8 {
            return true;
        }
        let by_column =
            self.search(sample, shape, 1).recipes.and_then(|recipes| self.by_column(sample, shape, &recipes, 1));
        let to_beat = by_column.map(|length| (length as f32 * LEAST_GAIN) as usize);
        to_beat.is_some_and(|length| self.plain(sample, 1, &mut vec![0; length]).is_none())
    }

    fn plain(&mut self, raw: &[u8], level: u8, out: &mut [u8]) -> Option<usize> {
        let (tag, rest) = out.split_first_mut()?;
        *tag = Layout::PlainZstd as u8;
        self.writer.zstd.compress(rest, raw, level.into()).ok().map(|length| length + 1)
    }

    fn search(&mut self, raw: &[u8], shape: Shape, level: u8) -> Memory {
        let sample = if level <= 3 { middle(raw, SAMPLE_BYTES) } else { raw };
        self.table.split(sample, shape);
        self.writer.begin(level);
        let terminator = absent_byte(sample).filter(|_| self.table.rows() > 0);
        let recipes = terminator.map(|terminator| {
            plan::search(sample, &self.table, shape.columns, terminator, &mut self.workspace, &mut self.writer)
        });
        Memory {
            shape,
            recipes,
            gain: 0.0,
            ratio: 1.0,
            misfits: 0.0,
            searched_bytes: raw.len(),
            age: 0,
            drifted: false,
            is_current: true,
        }
    }

    fn by_column(&mut self, raw: &[u8], shape: Shape, recipes: &[Recipe], level: u8) -> Option<usize> {
        let Self { table, workspace, writer, misfits, .. } = self;
        assert_eq!(recipes.len(), shape.columns, "a column without a recipe would be left out");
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
            *misfits += workspace.literals() as f32 / table.rows().max(1) as f32;
            workspace.write(recipe, is_source[column], writer);
            workspace.next_column(is_source[column]);
        }
        writer.finish().map(<[u8]>::len)
    }
}
