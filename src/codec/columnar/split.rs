//! Finds the delimiter, and cuts a chunk into rows and fields.

use std::ops::Range;

use wide::u8x16;

pub const MOST_COLUMNS: usize = 4096;
/// A field is followed by at least this much of the chunk, so that it can be read in whole words.
pub const SLACK_BYTES: usize = 32;
const DETECTION_BYTES: usize = 16 << 10;
const FEWEST_ROWS: usize = 8;
/// A quote that is not closed within this many bytes was not an opening one.
const LONGEST_QUOTED_BYTES: usize = 8 << 10;
/// How many separators may be looked at in vain for closing quotes, for each real one.
const WASTE_MULTIPLE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub delimiter: u8,
    pub columns: usize,
    /// Whether a backslash escapes what follows, or is only part of a path.
    escapes: bool,
}

/// A sample that a title or a header does not reach.
pub fn middle(raw: &[u8], bytes: usize) -> &[u8] {
    &raw[raw.len().saturating_sub(bytes) / 2..][..bytes.min(raw.len())]
}

/// Replaces `found` with the offset of every byte that is one of the two, 64 bytes at a time.
pub fn find_either(bytes: &[u8], one: u8, other: u8, found: &mut Vec<u32>) {
    let mut count = 0;
    let (ones, others) = (u8x16::splat(one), u8x16::splat(other));
    let (blocks, rest) = bytes.as_chunks::<64>();
    for (block, start) in blocks.iter().zip((0u32..).step_by(64)) {
        let mut hits = 0;
        for (lane, shift) in block.as_chunks::<16>().0.iter().zip([0, 16, 32, 48]) {
            let lane = u8x16::from(*lane);
            hits |= u64::from((lane.simd_eq(ones) | lane.simd_eq(others)).to_bitmask()) << shift;
        }
        if found.len() < count + 64 {
            found.resize(count + 4096, 0);
        }
        // Offsets are written four at a time, needed or not, so that the loop's end is easier to foresee.
        let (room, wanted) = (found[count..count + 64].as_chunks_mut::<4>().0, hits.count_ones() as usize);
        for group in &mut room[..wanted.div_ceil(4)] {
            for offset in group {
                *offset = start + hits.trailing_zeros();
                hits &= hits.wrapping_sub(1);
            }
        }
        count += wanted;
    }
    found.truncate(count);
    let tail = rest.iter().zip((bytes.len() - rest.len()) as u32..);
    found.extend(tail.filter(|(byte, _)| **byte == one || **byte == other).map(|(_, offset)| offset));
}

/// Whether a field that starts with a quote ends with its closing one.
fn is_closed(field: &[u8], escapes: bool) -> bool {
    let inside = field.strip_suffix(b"\r").unwrap_or(field).get(1..).unwrap_or_default();
    // A doubled quote stands for itself.
    let quotes = inside.iter().rev().take(64).take_while(|&&byte| byte == b'"').count();
    quotes > 0 && (quotes + usize::from(escapes && ends_in_escape(&inside[..inside.len() - quotes]))) % 2 == 1
}

fn ends_in_escape(bytes: &[u8]) -> bool {
    bytes.last() == Some(&b'\\') && !bytes.ends_with(b"\\\\")
}

/// Takes out the separators that are quoted or escaped. Each field is judged alone, so a chunk that
/// begins inside quotes falls into step by itself.
fn drop_quoted(raw: &[u8], separators: &mut Vec<u32>, escapes: bool) {
    let (mut kept, mut next, mut start, mut patience) = (0, 0, 0, WASTE_MULTIPLE * separators.len());
    while let Some(&end) = separators.get(next) {
        let field = &raw[start..end as usize];
        if field.first() == Some(&b'"') && !is_closed(field, escapes) {
            let near = separators[next..]
                .iter()
                .take(patience)
                .take_while(|&&end| end as usize - start < LONGEST_QUOTED_BYTES);
            next += near
                .inspect(|_| patience -= 1)
                .position(|&end| is_closed(&raw[start..end as usize], escapes))
                .unwrap_or(0);
        } else if escapes && ends_in_escape(field) {
            next += 1;
            continue;
        }
        (separators[kept], start) = (separators[next], separators[next] as usize + 1);
        (kept, next) = (kept + 1, next + 1);
    }
    separators.truncate(kept);
}

#[derive(Default)]
pub struct Table {
    separators: Vec<u32>,
    /// For each regular row, the index of the separator before it.
    row_starts: Vec<u32>,
    /// Runs of other bytes, each with the number of regular rows before it.
    pub odd: Vec<(usize, Range<usize>)>,
}

impl Table {
    fn find_separators(&mut self, raw: &[u8], delimiter: u8, escapes: bool) {
        let usable = &raw[..raw.len().saturating_sub(SLACK_BYTES)];

        find_either(usable, delimiter, b'\n', &mut self.separators);
        if escapes || memchr::memchr(b'"', usable).is_some() {
            drop_quoted(raw, &mut self.separators, escapes);
        }
    }

    /// For each whole line, the indices of the newlines before it and at its end.
    fn lines<'a>(raw: &'a [u8], separators: &'a [u32]) -> impl Iterator<Item = (usize, usize)> + 'a {
        let mut newlines =
            separators.iter().enumerate().filter(|(_, at)| raw[**at as usize] == b'\n').map(|(index, _)| index);
        let first = newlines.next().unwrap_or(0);
        newlines.scan(first, |before, end| Some((std::mem::replace(before, end), end)))
    }

    /// The delimiter that cuts most lines of a sample into the same, large, number of fields.
    pub fn detect(&mut self, raw: &[u8]) -> Option<Shape> {
        let has_lines = |sample: &&[u8]| memchr::memchr_iter(b'\n', sample).nth(2 * FEWEST_ROWS).is_some();
        let sample =
            [DETECTION_BYTES, 8 * DETECTION_BYTES].map(|bytes| middle(raw, bytes)).into_iter().find(has_lines)?;
        let mut counts = [0usize; 256];
        sample.iter().take(DETECTION_BYTES).for_each(|&byte| counts[usize::from(byte)] += 1);
        let is_likely =
            |&byte: &u8| !b"\n\r".contains(&byte) && counts[usize::from(byte)] * 2 > counts[usize::from(b'\n')];
        let mut candidates: Vec<u8> = (0..32).chain(*b"|,;").filter(is_likely).collect();
        candidates.sort_by_key(|&byte| std::cmp::Reverse(counts[usize::from(byte)]));
        candidates.truncate(3);
        // The last of equals wins, so escapes are assumed only where they help.
        let readings: &[bool] = if memchr::memchr(b'\\', sample).is_some() { &[true, false] } else { &[false] };
        let scored = readings
            .iter()
            .flat_map(|&escapes| candidates.iter().map(move |&delimiter| (delimiter, escapes)))
            .filter_map(|(delimiter, escapes)| self.score(sample, delimiter, escapes));
        let best = scored.max_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, shape)| shape);
        // A list of short values is a table of one column.
        best.or((counts[usize::from(b'\n')] * 24 > sample.len()).then_some(Shape {
            delimiter: b'\n',
            columns: 1,
            escapes: false,
        }))
    }

    fn score(&mut self, sample: &[u8], delimiter: u8, escapes: bool) -> Option<(f32, Shape)> {
        self.find_separators(sample, delimiter, escapes);
        let mut widths: Vec<_> = Self::lines(sample, &self.separators).map(|(before, end)| end - before).collect();
        widths.sort_unstable();
        let commonest = widths.chunk_by(|one, other| one == other).max_by_key(|run| run.len())?;
        let (columns, share) = (commonest[0], commonest.len() as f32 / widths.len() as f32);
        // Beside semicolons, commas are likely to be decimal points.
        let weight = if delimiter == b',' { 0.5 } else { 1.0 };
        let is_table = commonest.len() >= FEWEST_ROWS && share >= 0.5 && (2..=MOST_COLUMNS).contains(&columns);
        is_table.then_some((weight * columns as f32 * share * share, Shape { delimiter, columns, escapes }))
    }

    pub fn split(&mut self, raw: &[u8], shape: Shape) {
        self.find_separators(raw, shape.delimiter, shape.escapes);
        self.row_starts.clear();
        self.odd.clear();
        let mut covered = 0;
        for (before, end) in Self::lines(raw, &self.separators).filter(|(before, end)| end - before == shape.columns) {
            let start = self.separators[before] as usize + 1;
            if covered < start {
                self.odd.push((self.row_starts.len(), covered..start));
            }
            self.row_starts.push(before as u32);
            covered = self.separators[end] as usize + 1;
        }
        self.odd.push((self.row_starts.len(), covered..raw.len()));
    }

    pub fn rows(&self) -> usize {
        self.row_starts.len()
    }

    /// Where one column's fields are, row by row.
    pub fn column(&self, column: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        self.row_starts.iter().map(move |&start| {
            let around = &self.separators[start as usize + column..][..2];
            around[0] as usize + 1..around[1] as usize
        })
    }
}
