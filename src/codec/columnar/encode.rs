//! Decides for each chunk between a table, templates and plain zstd, and when to decide anew. Touches only memory.
//!
//! A search takes about as long as encoding three chunks. So the encoder remembers what worked for each layout, and
//! rests from searching where that was in vain. The decoder needs none of this: every payload describes itself.

use super::format::{PayloadKind, Recipe};
use super::front::{self, FrontEnd};
use super::scan::middle;
use super::streams::{PayloadWriter, text_level};
use super::table::{RowShape, TableEncoder};
use super::templates::TemplateEncoder;

/// In a smaller chunk, describing the columns costs more than they save.
const SMALLEST_CHUNK_BYTES: usize = 4096;
/// Up to [`HIGHEST_SAMPLED_LEVEL`], a table's recipes are chosen on this much of a chunk.
const SAMPLE_BYTES: usize = 256 << 10;
const HIGHEST_SAMPLED_LEVEL: u8 = 3;
/// Text that may have no columns at all is tried on this much before it is searched.
const TRIAL_BYTES: usize = 12 << 10;
/// Lines of source code, prose or indented JSON often split into so many fields by chance.
const MOST_CHANCE_COLUMNS: usize = 3;
/// A table that leaves a digit in its text for every so many bytes may be a log, for which templates do better.
const BYTES_PER_STRAY_DIGIT: usize = 64;

/// Columns must beat zstd by this factor to be worth their time.
const LEAST_GAIN: f32 = 1.05;
/// With less gain than this, the next chunk may differ enough to lose it, so zstd is tried on every chunk.
const SAFE_GAIN: f32 = 1.15;
/// With a safe gain, zstd is tried beside the columns once in this many chunks.
const RACE_INTERVAL_CHUNKS: u32 = 32;
/// A ratio that moves by this factor means that the data has changed.
const RATIO_DRIFT: f32 = 1.2;
/// So many more columns' worth of literals mean the same.
const LITERAL_DRIFT_COLUMNS: f32 = 0.8;

const REMEMBERED_LAYOUTS: usize = 16;
/// A search serves at least this many chunks of its layout, even if the data has changed.
const SHORTEST_SERVICE_CHUNKS: u32 = 4;
/// After this many chunks there is a new search, even if nothing seems to have changed.
const LONGEST_SERVICE_CHUNKS: u32 = 256;
/// After a search in vain, so many chunks of that layout go to zstd. Each further loss doubles the rest.
const FIRST_REST_CHUNKS: u32 = 8;
const MOST_COUNTED_LOSSES: u32 = 5;

/// What a glance at a chunk shows.
#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Rows(RowShape),
    Records(FrontEnd),
}

enum Scheme {
    Table(RowShape, Vec<Recipe>),
    Templates(FrontEnd),
}

/// How well one chunk compressed.
#[derive(Clone, Copy)]
struct Yield {
    ratio: f32,
    /// How many of a table's columns' worth of fields were stored as literals.
    literal_columns: f32,
}

/// What worked for the last chunks of one layout.
struct LayoutHistory {
    layout: Layout,
    /// `None` if zstd did as well.
    scheme: Option<Scheme>,
    /// The size by zstd over the size by column, when both were last tried.
    gain: f32,
    /// The yield of the chunk that was searched, with which later chunks are compared.
    baseline: Yield,
    /// The size of the chunk that was searched. A small chunk says little about a large one.
    searched_bytes: usize,
    chunks_since_search: u32,
    has_drifted: bool,
    /// How many searches in a row were in vain.
    losses: u32,
}

impl LayoutHistory {
    fn needs_search(&self, chunk_bytes: usize) -> bool {
        let service_chunks = match self.losses {
            0 if self.has_drifted => SHORTEST_SERVICE_CHUNKS,
            0 => LONGEST_SERVICE_CHUNKS,
            losses => FIRST_REST_CHUNKS << (losses - 1),
        };
        chunk_bytes > 3 * self.searched_bytes || self.chunks_since_search >= service_chunks
    }

    fn is_usual(&self, latest: Yield) -> bool {
        (1.0 / RATIO_DRIFT..RATIO_DRIFT).contains(&(latest.ratio / self.baseline.ratio))
            && latest.literal_columns < self.baseline.literal_columns + LITERAL_DRIFT_COLUMNS
    }

    /// Whether columns that gave this yield can be taken without trying zstd.
    fn is_sure_to_win(&self, by_column: Yield) -> bool {
        self.gain >= SAFE_GAIN
            && !self.chunks_since_search.is_multiple_of(RACE_INTERVAL_CHUNKS)
            && self.is_usual(by_column)
    }

    fn has_lost(&self) -> bool {
        let may_be_chance = matches!(self.layout, Layout::Rows(shape) if shape.columns <= MOST_CHANCE_COLUMNS);
        self.gain < if may_be_chance { SAFE_GAIN } else { LEAST_GAIN }
    }

    /// Takes note of a chunk. The chunk that was searched judges the search.
    fn note(&mut self, latest: Yield) {
        let has_lost = self.has_lost();
        if self.chunks_since_search == 0 {
            self.baseline = latest;
            self.losses = if has_lost { (self.losses + 1).min(MOST_COUNTED_LOSSES) } else { 0 };
            self.scheme.take_if(|_| has_lost);
        }
        self.has_drifted = has_lost || !self.is_usual(latest);
        self.chunks_since_search += 1;
    }
}

/// The measures of a payload that lies finished in the encoder's writer.
#[derive(Clone, Copy)]
struct ColumnPayload {
    bytes: usize,
    literal_columns: f32,
}

#[derive(Default)]
pub struct ColumnarEncoder {
    /// The most recently used layout comes first.
    histories: Vec<LayoutHistory>,
    table: TableEncoder,
    templates: TemplateEncoder,
    writer: PayloadWriter,
}

impl ColumnarEncoder {
    /// Returns the length written to `out`, or `None` if the result does not fit.
    pub fn encode(&mut self, raw: &[u8], level: u8, out: &mut [u8]) -> Option<usize> {
        let Some(mut history) = self.take_history(raw, level) else { return self.encode_plain(raw, level, out) };

        let payload = history.scheme.as_ref().and_then(|scheme| self.encode_columns(raw, scheme, level));
        let column_bytes = payload.map(|payload| payload.bytes);
        let yield_of = |length: Option<usize>| Yield {
            ratio: raw.len() as f32 / length.unwrap_or(raw.len()) as f32,
            literal_columns: payload.map_or(0.0, |payload| payload.literal_columns),
        };
        let is_sure = history.is_sure_to_win(yield_of(column_bytes));
        let plain_bytes = if is_sure && payload.is_some() { None } else { self.encode_plain(raw, level, out) };
        if !is_sure {
            history.gain = plain_bytes.unwrap_or(raw.len()) as f32 / column_bytes.unwrap_or(usize::MAX) as f32;
        }

        let length = match column_bytes {
            Some(length) if length <= out.len() && plain_bytes.is_none_or(|plain| length < plain) => {
                out[..length].copy_from_slice(self.writer.finished());
                Some(length)
            }
            _ => plain_bytes,
        };
        history.note(yield_of(length));
        self.histories.truncate(REMEMBERED_LAYOUTS - 1);
        self.histories.insert(0, history);
        length
    }

    fn layout_of(&mut self, raw: &[u8]) -> Option<Layout> {
        if raw.len() < SMALLEST_CHUNK_BYTES {
            return None;
        }
        if let Some(front_end) = front::recognise(raw) {
            return Some(Layout::Records(front_end));
        }
        let shape = self.table.detect_shape(raw);
        shape
            .map(Layout::Rows)
            .or_else(|| self.templates.looks_like_log(raw).then_some(Layout::Records(FrontEnd::Lines)))
    }

    /// Takes out the history of this chunk's layout, after a search if one is due. `None` sends the chunk to zstd.
    fn take_history(&mut self, raw: &[u8], level: u8) -> Option<LayoutHistory> {
        let layout = self.layout_of(raw)?;
        let index = self.histories.iter().position(|history| history.layout == layout);
        let known = index.map(|index| self.histories.remove(index));
        if known.as_ref().is_some_and(|history| !history.needs_search(raw.len())) {
            return known;
        }
        let scheme = match layout {
            Layout::Records(front_end) => Some(Scheme::Templates(front_end)),
            Layout::Rows(shape) => {
                let was_table = known.as_ref().is_some_and(|known| matches!(known.scheme, Some(Scheme::Table(..))));
                self.search_rows(raw, shape, was_table, level)
            }
        };
        Some(LayoutHistory {
            layout,
            scheme,
            gain: 0.0,
            baseline: Yield { ratio: 1.0, literal_columns: 0.0 },
            searched_bytes: raw.len(),
            chunks_since_search: 0,
            has_drifted: false,
            losses: known.map_or(0, |known| known.losses),
        })
    }

    /// Lines that split evenly may be a table, or a log whose lines happen to.
    fn search_rows(&mut self, raw: &[u8], shape: RowShape, was_table: bool, level: u8) -> Option<Scheme> {
        let sample = if level <= HIGHEST_SAMPLED_LEVEL { middle(raw, SAMPLE_BYTES) } else { raw };
        let may_be_table = was_table || self.is_promising(raw, shape);
        let plan = may_be_table.then(|| self.table.search(sample, shape, level, &mut self.writer)).flatten();
        let may_be_log = plan.as_ref().is_none_or(|plan| plan.digits_in_text * BYTES_PER_STRAY_DIGIT > sample.len());
        let table = plan.map(|plan| Scheme::Table(shape, plan.recipes));
        let log = (may_be_log && self.templates.looks_like_log(raw)).then_some(Scheme::Templates(FrontEnd::Lines));
        let (Some(as_table), Some(as_log)) = (&table, &log) else { return table.or(log) };
        let [table_bytes, log_bytes] = [as_table, as_log].map(|scheme| {
            self.encode_columns(raw, scheme, level).map_or(f32::INFINITY, |payload| payload.bytes as f32)
        });
        // Templates take twice the time of a table, so a small gain is not worth it.
        if log_bytes * SAFE_GAIN < table_bytes { log } else { table }
    }

    /// Whether the chunk plainly is a table, or a small trial says that a table may win.
    fn is_promising(&mut self, raw: &[u8], shape: RowShape) -> bool {
        let sample = middle(raw, TRIAL_BYTES);
        if shape.columns > MOST_CHANCE_COLUMNS && self.table.is_regular(sample, shape) {
            return true;
        }
        let Some(plan) = self.table.search(sample, shape, 1, &mut self.writer) else { return false };
        let Some(payload) = self.encode_columns(sample, &Scheme::Table(shape, plan.recipes), 1) else { return false };
        // Columns win if zstd's result does not fit this room.
        let mut room = vec![0; (payload.bytes as f32 * LEAST_GAIN) as usize];
        self.encode_plain(sample, 1, &mut room).is_none()
    }

    fn encode_plain(&mut self, raw: &[u8], level: u8, out: &mut [u8]) -> Option<usize> {
        let (kind, rest) = out.split_first_mut()?;
        *kind = PayloadKind::PlainZstd as u8;
        self.writer.zstd.compress(rest, raw, text_level(level).into()).ok().map(|length| length + 1)
    }

    /// Leaves the payload in the writer. Returns `None` if the format cannot hold this chunk.
    fn encode_columns(&mut self, raw: &[u8], scheme: &Scheme, level: u8) -> Option<ColumnPayload> {
        let literal_columns = match scheme {
            Scheme::Table(shape, recipes) => self.table.write(raw, *shape, recipes, level, &mut self.writer)?,
            Scheme::Templates(front_end) => {
                self.templates.write(raw, *front_end, level, &mut self.writer).map(|()| 0.0)?
            }
        };
        Some(ColumnPayload { bytes: self.writer.finish()?.len(), literal_columns })
    }
}
