//! Finds the delimiter, and cuts a chunk into rows and fields. Touches only memory.
//!
//! A *separator* is whatever ends a field: the delimiter, or the newline after a row's last field.

use std::cmp::Reverse;
use std::ops::Range;

use crate::codec::columnar::format::MOST_COLUMNS;
use crate::codec::columnar::scan::{SLACK_BYTES, find_either, middle};

const DETECTION_BYTES: usize = 16 << 10;
const FEWEST_ROWS: usize = 8;
const MOST_CANDIDATE_DELIMITERS: usize = 3;
/// Lines that are shorter than this on average, and have no delimiter, count as one column.
const SHORT_LINE_BYTES: usize = 24;
/// A quote that is not closed within this many bytes was not an opening one.
const LONGEST_QUOTED_BYTES: usize = 8 << 10;
/// The search for closing quotes may look at each separator this many times on average, which keeps it linear.
const LOOKS_PER_SEPARATOR: usize = 4;

/// What a backslash means in a chunk.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Backslash {
    /// A backslash takes the meaning from the separator or quote after it.
    Escapes,
    /// A backslash is a byte like any other, as in a Windows path.
    Ordinary,
}

/// How a chunk's regular rows are cut into fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowShape {
    pub delimiter: u8,
    pub columns: usize,
    backslash: Backslash,
}

struct ScoredShape {
    shape: RowShape,
    score: f32,
}

/// Bytes that are no regular row: lines with another number of fields, or the pieces of rows at the chunk's edges.
pub struct OddRun {
    /// How many regular rows come before these bytes.
    pub rows_before: usize,
    pub range: Range<usize>,
}

/// A whole line, as indices into the list of separators.
struct WholeLine {
    newline_before: usize,
    newline_after: usize,
}

impl WholeLine {
    fn field_count(&self) -> usize {
        self.newline_after - self.newline_before
    }
}

impl Backslash {
    /// Whether the byte that follows `bytes` is escaped.
    fn escapes_next(self, bytes: &[u8]) -> bool {
        self == Self::Escapes && bytes.last() == Some(&b'\\') && !bytes.ends_with(b"\\\\")
    }
}

/// Whether a field that starts with a quote ends with its closing one.
fn is_closed(field: &[u8], backslash: Backslash) -> bool {
    let inside = field.strip_suffix(b"\r").unwrap_or(field).get(1..).unwrap_or_default();
    let quotes = inside.iter().rev().take(64).take_while(|&&byte| byte == b'"').count();
    // A doubled or an escaped quote stands for itself, so only one that is left over closes the field.
    quotes > 0 && (quotes + usize::from(backslash.escapes_next(&inside[..inside.len() - quotes]))) % 2 == 1
}

/// For the quoted field at `start`, finds which of `ends` follows its closing quote. Each look uses up one of
/// `looks_left`.
#[inline(always)]
fn find_quoted_end(
    raw: &[u8],
    start: usize,
    ends: &[u32],
    backslash: Backslash,
    looks_left: &mut usize,
) -> Option<usize> {
    for (index, &end) in ends.iter().take(*looks_left).enumerate() {
        if end as usize - start >= LONGEST_QUOTED_BYTES {
            break;
        }
        *looks_left -= 1;
        if is_closed(&raw[start..end as usize], backslash) {
            return Some(index);
        }
    }
    None
}

/// Takes out the separators that are quoted or escaped. Each field is judged alone, so a chunk that
/// begins inside quotes falls into step by itself.
fn drop_quoted(raw: &[u8], separators: &mut Vec<u32>, backslash: Backslash) {
    let mut looks_left = LOOKS_PER_SEPARATOR * separators.len();
    let mut kept = 0;
    let mut next = 0;
    let mut field_start = 0;
    while let Some(&end) = separators.get(next) {
        let field = &raw[field_start..end as usize];
        if field.first() == Some(&b'"') && !is_closed(field, backslash) {
            next += find_quoted_end(raw, field_start, &separators[next..], backslash, &mut looks_left).unwrap_or(0);
        } else if backslash.escapes_next(field) {
            next += 1;
            continue;
        }
        let end = separators[next];
        separators[kept] = end;
        field_start = end as usize + 1;
        kept += 1;
        next += 1;
    }
    separators.truncate(kept);
}

fn whole_lines<'a>(raw: &'a [u8], separators: &'a [u32]) -> impl Iterator<Item = WholeLine> + 'a {
    let mut newlines =
        separators.iter().enumerate().filter(|(_, offset)| raw[**offset as usize] == b'\n').map(|(index, _)| index);
    let mut previous = newlines.next().unwrap_or(0);
    newlines.map(move |newline| WholeLine {
        newline_before: std::mem::replace(&mut previous, newline),
        newline_after: newline,
    })
}

/// The commonest of the bytes that may be a delimiter and occur in at least every second line.
fn candidate_delimiters(counts: &[usize; 256]) -> Vec<u8> {
    let count = |byte: u8| counts[usize::from(byte)];
    let is_likely = |&byte: &u8| !b"\n\r".contains(&byte) && count(byte) * 2 > count(b'\n');
    let mut candidates: Vec<u8> = (0..32).chain(*b"|,;").filter(is_likely).collect();
    candidates.sort_by_key(|&byte| Reverse(count(byte)));
    candidates.truncate(MOST_CANDIDATE_DELIMITERS);
    candidates
}

/// Where the fields of the chunk that was split last lie.
#[derive(Default)]
pub struct Grid {
    /// The offset of each separator in the chunk.
    separators: Vec<u32>,
    /// For each regular row, the index of the separator before it.
    row_starts: Vec<u32>,
    pub odd_runs: Vec<OddRun>,
}

/// The offset of each separator, for a chunk in which no backslash escapes one.
pub(super) fn unescaped_separators(raw: &[u8], delimiter: u8) -> Vec<u32> {
    let mut grid = Grid::default();
    grid.find_separators(raw, delimiter, Backslash::Ordinary);
    grid.separators
}

impl Grid {
    fn find_separators(&mut self, raw: &[u8], delimiter: u8, backslash: Backslash) {
        let usable = &raw[..raw.len().saturating_sub(SLACK_BYTES)];
        find_either(usable, delimiter, b'\n', &mut self.separators);
        if backslash == Backslash::Escapes || memchr::memchr(b'"', usable).is_some() {
            drop_quoted(raw, &mut self.separators, backslash);
        }
    }

    /// Finds the delimiter that cuts most lines of a sample into the same, large, number of fields.
    pub fn detect_shape(&mut self, raw: &[u8]) -> Option<RowShape> {
        let has_lines = |sample: &&[u8]| memchr::memchr_iter(b'\n', sample).nth(2 * FEWEST_ROWS).is_some();
        let sample = [middle(raw, DETECTION_BYTES), middle(raw, 8 * DETECTION_BYTES)].into_iter().find(has_lines)?;
        let mut counts = [0usize; 256];
        for &byte in sample.iter().take(DETECTION_BYTES) {
            counts[usize::from(byte)] += 1;
        }
        let delimiters = candidate_delimiters(&counts);
        // The last of equal scores wins, so escapes are assumed only where they help.
        let readings: &[Backslash] = match memchr::memchr(b'\\', sample) {
            Some(_) => &[Backslash::Escapes, Backslash::Ordinary],
            None => &[Backslash::Ordinary],
        };
        let mut best: Option<ScoredShape> = None;
        for &backslash in readings {
            for &delimiter in &delimiters {
                if let Some(scored) = self.score(sample, delimiter, backslash)
                    && best.as_ref().is_none_or(|best| scored.score >= best.score)
                {
                    best = Some(scored);
                }
            }
        }
        if let Some(best) = best {
            return Some(best.shape);
        }
        let is_list = counts[usize::from(b'\n')] * SHORT_LINE_BYTES > sample.len();
        is_list.then_some(RowShape { delimiter: b'\n', columns: 1, backslash: Backslash::Ordinary })
    }

    /// Returns `None` if too few lines agree on their number of fields.
    fn score(&mut self, sample: &[u8], delimiter: u8, backslash: Backslash) -> Option<ScoredShape> {
        self.find_separators(sample, delimiter, backslash);
        let mut field_counts: Vec<_> = whole_lines(sample, &self.separators).map(|line| line.field_count()).collect();
        field_counts.sort_unstable();
        let commonest = field_counts.chunk_by(|one, other| one == other).max_by_key(|same| same.len())?;
        let columns = commonest[0];
        let share = commonest.len() as f32 / field_counts.len() as f32;
        // Beside semicolons, commas are likely to be decimal points.
        let weight = if delimiter == b',' { 0.5 } else { 1.0 };
        let is_regular = commonest.len() >= FEWEST_ROWS && share >= 0.5 && (2..=MOST_COLUMNS).contains(&columns);
        let score = weight * columns as f32 * share * share;
        is_regular.then_some(ScoredShape { shape: RowShape { delimiter, columns, backslash }, score })
    }

    /// Handles the common case, in which all whole lines are regular, without looking at the delimiters.
    fn split_if_all_regular(&mut self, raw: &[u8], columns: usize) -> Option<()> {
        let is_newline = |offset: &u32| raw[*offset as usize] == b'\n';
        let first = self.separators.iter().position(is_newline)?;
        let newlines = self.separators[first..].iter().step_by(columns);
        let rows = newlines.len() - 1;
        let end = self.separators[first + rows * columns] as usize + 1;
        let is_regular =
            rows > 0 && newlines.clone().all(is_newline) && memchr::memchr_iter(b'\n', &raw[..end]).count() == rows + 1;
        is_regular.then(|| {
            self.row_starts.extend((0..rows).map(|row| (first + row * columns) as u32));
            self.odd_runs.push(OddRun { rows_before: 0, range: 0..self.separators[first] as usize + 1 });
            self.odd_runs.push(OddRun { rows_before: rows, range: end..raw.len() });
        })
    }

    pub fn split(&mut self, raw: &[u8], shape: RowShape) {
        self.find_separators(raw, shape.delimiter, shape.backslash);
        self.row_starts.clear();
        self.odd_runs.clear();
        if self.split_if_all_regular(raw, shape.columns).is_some() {
            return;
        }
        let mut covered = 0;
        for line in whole_lines(raw, &self.separators).filter(|line| line.field_count() == shape.columns) {
            let start = self.separators[line.newline_before] as usize + 1;
            if covered < start {
                self.odd_runs.push(OddRun { rows_before: self.row_starts.len(), range: covered..start });
            }
            self.row_starts.push(line.newline_before as u32);
            covered = self.separators[line.newline_after] as usize + 1;
        }
        self.odd_runs.push(OddRun { rows_before: self.row_starts.len(), range: covered..raw.len() });
    }

    /// The number of regular rows.
    pub fn rows(&self) -> usize {
        self.row_starts.len()
    }

    /// Where one column's fields are, row by row.
    pub fn fields(&self, column: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        let separators = self.separators.get(column..).unwrap_or_default();
        self.row_starts.iter().map(move |&start| {
            let around = &separators[start as usize..start as usize + 2];
            around[0] as usize + 1..around[1] as usize
        })
    }
}
