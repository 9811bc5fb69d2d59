//! Decides for each chunk between columns and plain zstd, and when to search for new recipes. Touches only memory.
//!
//! A search takes about as long as encoding three chunks. So the encoder remembers what worked for each shape of row,
//! and rests from searching where that was in vain. The decoder needs none of this: every payload describes itself.

use super::column::ColumnEncoder;
use super::format::{ChunkHeader, PayloadKind, Recipe};
use super::plan;
use super::split::{Grid, RowShape, middle};
use super::streams::PayloadWriter;

/// In a smaller chunk, describing the columns costs more than they save.
const SMALLEST_CHUNK_BYTES: usize = 4096;
/// Up to [`HIGHEST_SAMPLED_LEVEL`], recipes are chosen on this much of a chunk.
const SAMPLE_BYTES: usize = 256 << 10;
const HIGHEST_SAMPLED_LEVEL: u8 = 3;
/// Text that may have no columns at all is tried on this much before it is searched.
const TRIAL_BYTES: usize = 12 << 10;
/// Lines of source code, prose or indented JSON often split into so many fields by chance.
const MOST_CHANCE_COLUMNS: usize = 3;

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

const REMEMBERED_SHAPES: usize = 8;
/// Recipes serve at least this many chunks of their shape, even if the data has changed.
const SHORTEST_SERVICE_CHUNKS: u32 = 4;
/// After this many chunks, recipes are searched again even if nothing seems to have changed.
const LONGEST_SERVICE_CHUNKS: u32 = 256;
/// After a search in vain there is none for this many chunks. Each further loss doubles the rest.
const FIRST_REST_CHUNKS: usize = 32;
const MOST_COUNTED_LOSSES: u32 = 3;
/// After a chunk without columns, this many go unexamined, because even looking costs a tenth of what zstd does.
const REST_AFTER_NO_SHAPE_CHUNKS: usize = 6;
const REST_AFTER_LOST_TRIAL_CHUNKS: usize = 18;

/// How well one chunk compressed.
#[derive(Clone, Copy)]
struct Yield {
    ratio: f32,
    /// How many columns' worth of fields were stored as literals.
    literal_columns: f32,
}

/// What worked for the last chunks of one shape.
struct ShapeHistory {
    shape: RowShape,
    /// `None` if zstd did as well.
    recipes: Option<Vec<Recipe>>,
    /// The size by zstd over the size by column, when both were last tried.
    gain: f32,
    /// The yield of the chunk that was searched, with which later chunks are compared.
    baseline: Yield,
    /// The size of the chunk that was searched. A small chunk says little about a large one.
    searched_bytes: usize,
    chunks_since_search: u32,
    has_drifted: bool,
    /// False once a chunk without columns has followed.
    is_current: bool,
}

impl ShapeHistory {
    fn needs_search(&self, chunk_bytes: usize) -> bool {
        chunk_bytes > 3 * self.searched_bytes
            || self.chunks_since_search >= LONGEST_SERVICE_CHUNKS
            || (self.has_drifted && self.chunks_since_search >= SHORTEST_SERVICE_CHUNKS)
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
        let needed_gain = if self.shape.columns > MOST_CHANCE_COLUMNS { LEAST_GAIN } else { SAFE_GAIN };
        self.gain < needed_gain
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
    /// The most recently used shape comes first.
    histories: Vec<ShapeHistory>,
    /// How many searches in a row were in vain.
    losses: u32,
    /// How much must be encoded before the next search.
    rest_bytes: usize,
    grid: Grid,
    column: ColumnEncoder,
    writer: PayloadWriter,
}

/// The lowest byte value that `raw` does not contain.
fn absent_byte(raw: &[u8]) -> Option<u8> {
    if memchr::memchr(0, raw).is_none() {
        return Some(0);
    }
    let mut is_present = [false; 256];
    for &byte in raw {
        is_present[usize::from(byte)] = true;
    }
    (0..=u8::MAX).find(|&byte| !is_present[usize::from(byte)])
}

fn write_odd_runs(raw: &[u8], grid: &Grid, writer: &mut PayloadWriter) {
    let rows_before: Vec<_> = grid.odd_runs.iter().map(|odd| odd.rows_before as i64).collect();
    let lengths: Vec<_> = grid.odd_runs.iter().map(|odd| odd.range.len() as i64).collect();
    let text: Vec<_> = grid.odd_runs.iter().flat_map(|odd| &raw[odd.range.clone()]).copied().collect();
    writer.numbers(&rows_before);
    writer.numbers(&lengths);
    writer.text(&text);
}

impl ColumnarEncoder {
    /// Returns the length written to `out`, or `None` if the result does not fit.
    pub fn encode(&mut self, raw: &[u8], level: u8, out: &mut [u8]) -> Option<usize> {
        self.rest_bytes = self.rest_bytes.saturating_sub(raw.len());
        let Some(mut history) = self.take_history(raw, level) else { return self.encode_plain(raw, level, out) };

        let payload =
            history.recipes.as_ref().and_then(|recipes| self.encode_columns(raw, history.shape, recipes, level));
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
        self.remember(history, yield_of(length), raw.len());
        length
    }

    /// Takes out the history of this chunk's shape, after a search if one is due. `None` sends the chunk to zstd.
    fn take_history(&mut self, raw: &[u8], level: u8) -> Option<ShapeHistory> {
        let is_resting = self.rest_bytes > 0;
        let has_recipes = self.histories.first().is_some_and(|latest| latest.is_current && latest.recipes.is_some());
        if raw.len() < SMALLEST_CHUNK_BYTES || (is_resting && !has_recipes) {
            return None;
        }
        let Some(shape) = self.grid.detect_shape(raw) else {
            self.rest(REST_AFTER_NO_SHAPE_CHUNKS * raw.len());
            return None;
        };
        let index = self.histories.iter().position(|history| history.shape == shape);
        let known = index.map(|index| self.histories.remove(index));
        if is_resting || known.as_ref().is_some_and(|history| !history.needs_search(raw.len())) {
            return known;
        }
        let has_won_before = known.is_some_and(|history| history.recipes.is_some());
        if !has_won_before && !self.is_promising(raw, shape) {
            self.rest(REST_AFTER_LOST_TRIAL_CHUNKS * raw.len());
            return None;
        }
        Some(ShapeHistory {
            shape,
            recipes: self.search(raw, shape, level),
            gain: 0.0,
            baseline: Yield { ratio: 1.0, literal_columns: 0.0 },
            searched_bytes: raw.len(),
            chunks_since_search: 0,
            has_drifted: false,
            is_current: true,
        })
    }

    /// Puts a history back, with what its latest chunk has shown. The chunk that was searched judges the search.
    fn remember(&mut self, mut history: ShapeHistory, latest: Yield, chunk_bytes: usize) {
        let has_lost = history.has_lost();
        if history.chunks_since_search == 0 {
            history.baseline = latest;
            if has_lost {
                history.recipes = None;
                self.losses = (self.losses + 1).min(MOST_COUNTED_LOSSES);
                self.rest_bytes = (FIRST_REST_CHUNKS << (self.losses - 1)) * chunk_bytes;
            } else {
                self.losses = 0;
                self.rest_bytes = 0;
            }
        }
        history.has_drifted = !history.is_usual(latest) || (has_lost && history.recipes.is_some());
        history.chunks_since_search += 1;
        history.is_current = true;
        self.histories.truncate(REMEMBERED_SHAPES - 1);
        self.histories.insert(0, history);
    }

    /// Sends at least the next `bytes` to zstd unexamined.
    fn rest(&mut self, bytes: usize) {
        self.rest_bytes = self.rest_bytes.max(bytes);
        if let Some(latest) = self.histories.first_mut() {
            latest.is_current = false;
        }
    }

    /// Whether the chunk plainly has columns, or a small trial says that columns may win.
    fn is_promising(&mut self, raw: &[u8], shape: RowShape) -> bool {
        let sample = middle(raw, TRIAL_BYTES);
        self.grid.split(sample, shape);
        // The sample's two edges cut rows, and so make two odd runs in any case.
        if shape.columns > MOST_CHANCE_COLUMNS && self.grid.odd_runs.len() <= 2 + self.grid.rows() / 8 {
            return true;
        }
        let Some(recipes) = self.search(sample, shape, 1) else { return false };
        let Some(payload) = self.encode_columns(sample, shape, &recipes, 1) else { return false };
        // Columns win if zstd's result does not fit this room.
        let mut room = vec![0; (payload.bytes as f32 * LEAST_GAIN) as usize];
        self.encode_plain(sample, 1, &mut room).is_none()
    }

    /// Returns a recipe for each column, or `None` if the chunk cannot be encoded by column.
    fn search(&mut self, raw: &[u8], shape: RowShape, level: u8) -> Option<Vec<Recipe>> {
        let sample = if level <= HIGHEST_SAMPLED_LEVEL { middle(raw, SAMPLE_BYTES) } else { raw };
        self.grid.split(sample, shape);
        self.writer.begin(level);
        let terminator = absent_byte(sample)?;
        if self.grid.rows() == 0 {
            return None;
        }
        Some(plan::choose_recipes(sample, &self.grid, shape.columns, terminator, &mut self.column, &mut self.writer))
    }

    fn encode_plain(&mut self, raw: &[u8], level: u8, out: &mut [u8]) -> Option<usize> {
        let (kind, rest) = out.split_first_mut()?;
        *kind = PayloadKind::PlainZstd as u8;
        self.writer.zstd.compress(rest, raw, level.into()).ok().map(|length| length + 1)
    }

    /// Leaves the payload in the writer. Returns `None` if no byte value is free to be the terminator.
    fn encode_columns(&mut self, raw: &[u8], shape: RowShape, recipes: &[Recipe], level: u8) -> Option<ColumnPayload> {
        let Self { grid, column, writer, .. } = self;
        assert_eq!(recipes.len(), shape.columns, "a column without a recipe would be left out");
        let terminator = absent_byte(raw)?;
        grid.split(raw, shape);
        writer.begin(level);
        writer.description(&ChunkHeader {
            delimiter: shape.delimiter,
            terminator,
            columns: shape.columns as u32,
            rows: grid.rows() as u32,
            odd_runs: grid.odd_runs.len() as u32,
        });
        write_odd_runs(raw, grid, writer);

        let mut is_reference = vec![false; shape.columns];
        for index in recipes.iter().filter_map(|recipe| recipe.predictor.reference()) {
            is_reference[index] = true;
        }
        let mut literal_columns = 0.0;
        column.begin(grid.rows());
        for (index, recipe) in recipes.iter().enumerate() {
            column.read(raw, grid, index, &recipe.form, terminator);
            literal_columns += column.literal_count() as f32 / grid.rows().max(1) as f32;
            column.write(recipe, is_reference[index], writer);
            if is_reference[index] { column.keep_numbers() } else { column.forget_numbers() }
        }
        Some(ColumnPayload { bytes: writer.finish()?.len(), literal_columns })
    }
}
