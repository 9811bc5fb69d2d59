//! Rows and fields of text, as RFC 4180 quotes them. Touches only memory.
//!
//! A quote opens a field only at its start, so `5" pipe` is a plain field. Rows are counted before anyone has named a
//! delimiter, so each of the usual ones starts a field for that purpose.

use anyhow::{Result, ensure};

pub use super::format::segment::{Quoting, RowTally};
use crate::codec::ChosenColumns;

/// Where several would do, the first is taken, because a comma is the likeliest to be in a field.
pub const DELIMITERS: [u8; 4] = *b"\t|;,";
pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const MOST_ROW_BYTES: usize = 64 << 20;
const SAMPLED_ROWS: usize = 50;

fn starts_field(byte: u8) -> bool {
    // The last byte of a byte order mark comes before a table's first field.
    byte == b'\n' || DELIMITERS.contains(&byte) || byte == 0xbf
}

/// Finds where rows end, in text that comes a piece at a time.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum RowScanner {
    /// Every newline ends a row.
    Lines,
    Quotes(Quoting),
}

impl RowScanner {
    /// Passes over `bytes` up to the next row's end, and returns that row's length. `None` if all were passed over.
    pub fn next_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let Self::Quotes(quoting) = self else { return Some(memchr::memchr(b'\n', bytes)? + 1) };
        let mut at = 0;
        loop {
            let found = memchr::memchr2(b'"', b'\n', &bytes[at..]).map(|found| at + found);
            let before = bytes[at..found.unwrap_or(bytes.len())].last();
            if let Some(&byte) = before.filter(|_| *quoting != Quoting::Quoted) {
                let is_inside_letter =
                    byte == 0xbf && !bytes[..found.unwrap_or(bytes.len())].ends_with(BYTE_ORDER_MARK);
                *quoting = if starts_field(byte) && !is_inside_letter { Quoting::MayOpen } else { Quoting::InField };
            }
            at = found? + 1;
            match (bytes[at - 1], *quoting) {
                (b'"', Quoting::MayOpen) => *quoting = Quoting::Quoted,
                (b'"', Quoting::Quoted) => *quoting = Quoting::MayOpen,
                (b'"', Quoting::InField) | (_, Quoting::Quoted) => {}
                _ => {
                    *quoting = Quoting::MayOpen;
                    return Some(at);
                }
            }
        }
    }

    /// Passes over at most `most` rows. Returns how many ended, and how many bytes were passed over.
    pub fn pass(&mut self, bytes: &[u8], most: u64) -> (u64, usize) {
        let mut at = 0;
        for rows in 0..most {
            match self.next_end(&bytes[at..]) {
                Some(length) => at += length,
                None => return (rows, bytes.len()),
            }
        }
        (most, at)
    }

    /// Passes over the bytes of a tally, and returns how many rows ended.
    pub fn pass_tally(&mut self, tally: &RowTally) -> u64 {
        let Self::Quotes(quoting) = self else { return tally.newlines.into() };
        let (rows, end) = tally.outcomes[*quoting as usize];
        *quoting = end;
        rows.into()
    }
}

impl RowTally {
    /// `bytes` are at most a frame's. One zero stands for any hole.
    pub fn of(bytes: &[u8]) -> Self {
        let newlines = memchr::memchr_iter(b'\n', bytes).count() as u32;
        let is_plain = memchr::memchr3(b'"', b'\\', b'\r', bytes).is_none();
        let has_quotes = !is_plain && memchr::memchr(b'"', bytes).is_some();
        let outcome = |start| {
            let mut scanner = RowScanner::Quotes(start);
            let last_bytes = &bytes[bytes.len().saturating_sub(BYTE_ORDER_MARK.len())..];
            let (rows, _) = scanner.pass(if has_quotes { bytes } else { last_bytes }, u64::MAX);
            let rows = if has_quotes || start == Quoting::Quoted { rows as u32 } else { newlines };
            (rows, if let RowScanner::Quotes(end) = scanner { end } else { start })
        };
        let open = outcome(Quoting::MayOpen);
        let in_field = if matches!(bytes, [] | [b'"', ..]) { outcome(Quoting::InField) } else { open };
        Self { newlines, outcomes: [open, in_field, outcome(Quoting::Quoted)], is_plain }
    }
}

/// A row without its end, and that end.
pub fn split_ending(row: &[u8]) -> (&[u8], &[u8]) {
    let body = row.strip_suffix(b"\r\n").or(row.strip_suffix(b"\n")).unwrap_or(row);
    row.split_at(body.len())
}

/// The fields of a row without its end, with their quotes.
pub fn fields_of(body: &[u8], delimiter: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(body);
    std::iter::from_fn(move || {
        let text = rest?;
        let mut at = if text.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        while text.get(at) == Some(&b'"') {
            at = memchr::memchr(b'"', &text[at + 1..]).map_or(text.len(), |closing| at + closing + 2);
        }
        let end = memchr::memchr(delimiter, &text[at..]).map(|end| at + end);
        rest = end.map(|end| &text[end + 1..]);
        Some(&text[..end.unwrap_or(text.len())])
    })
}

/// A field as a person means it: without quotes and surrounding space.
pub fn plain_field(field: &[u8]) -> String {
    let text = String::from_utf8_lossy(field.strip_prefix(BYTE_ORDER_MARK).unwrap_or(field).trim_ascii());
    let quoted = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    quoted.map_or_else(|| text.to_string(), |inside| inside.replace("\"\"", "\"").trim().into())
}

/// The first rows of a text, each with its end. The last one may be cut short.
pub fn first_rows(sample: &[u8]) -> Vec<&[u8]> {
    let mut scanner = RowScanner::Quotes(Quoting::MayOpen);
    let mut rest = sample;
    let next = || rest.split_off(..scanner.next_end(rest).unwrap_or(rest.len())).filter(|row| !row.is_empty());
    std::iter::from_fn(next).take(SAMPLED_ROWS).collect()
}

/// The delimiter of a text that begins so. `None` unless its rows agree on several fields.
pub fn find_delimiter(sample: &[u8]) -> Option<u8> {
    let is_json = matches!(sample.strip_prefix(BYTE_ORDER_MARK).unwrap_or(sample), [b'{' | b'[', ..]);
    let mut rows = first_rows(sample);
    if is_json || rows.iter().any(|row| row.contains(&0)) {
        return None;
    }
    if rows.len() > 2 {
        rows.pop_if(|last| !last.ends_with(b"\n"));
    }
    let bodies: Vec<_> = rows.iter().map(|row| split_ending(row).0).filter(|body| !body.is_empty()).collect();
    let agreeing = |delimiter: u8| {
        let counts: Vec<_> = bodies.iter().map(|body| fields_of(body, delimiter).count()).collect();
        let sharing = |count: &usize| counts.iter().filter(|other| *other == count).count();
        counts.iter().filter(|count| **count > 1).map(sharing).max().unwrap_or(0)
    };
    let best = DELIMITERS.into_iter().rev().max_by_key(|delimiter| agreeing(*delimiter))?;
    (agreeing(best) * 3 >= bodies.len().max(1) * 2).then_some(best)
}

/// Keeps some columns of text that comes a piece at a time. A row that lacks one gets an empty field.
pub struct Projector {
    pub chosen: ChosenColumns,
    pub scanner: RowScanner,
    /// The beginning of a row whose end has not come.
    pub unfinished: Vec<u8>,
}

impl Projector {
    pub fn new(chosen: ChosenColumns, scanner: RowScanner) -> Self {
        Self { chosen, scanner, unfinished: Vec::new() }
    }

    fn project_row(&self, row: &[u8], out: &mut Vec<u8>) {
        let (body, ending) = split_ending(row);
        let needed = self.chosen.indices.iter().max().map_or(0, |last| last + 1);
        let fields: Vec<_> = fields_of(body, self.chosen.delimiter).take(needed).collect();
        for (place, &index) in self.chosen.indices.iter().enumerate().filter(|_| !body.is_empty()) {
            out.extend((place > 0).then_some(self.chosen.delimiter));
            let field = fields.get(index).copied().unwrap_or_default();
            out.extend_from_slice(field.strip_prefix(BYTE_ORDER_MARK).filter(|_| place > 0).unwrap_or(field));
        }
        out.extend_from_slice(ending);
    }

    pub fn push(&mut self, mut bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
        while let Some(row) = self.scanner.next_end(bytes).and_then(|length| bytes.split_off(..length)) {
            if self.unfinished.is_empty() {
                self.project_row(row, out);
            } else {
                self.unfinished.extend_from_slice(row);
                self.finish(out);
            }
        }
        self.unfinished.extend_from_slice(bytes);
        ensure!(self.unfinished.len() <= MOST_ROW_BYTES, "a row is over 64 MiB long; a quote may lack its closing one");
        Ok(())
    }

    /// Takes what is unfinished for a whole row.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        let row = std::mem::take(&mut self.unfinished);
        self.project_row(&row, out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tallies_of_any_pieces_count_the_rows_of_the_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let text: Vec<_> = (0..random.usize(..40)).map(|_| *random.choice(b"a,\"\"\n\r").unwrap()).collect();
            let (first, second) = text.split_at(random.usize(..=text.len()));
            for mut scanner in [RowScanner::Lines, RowScanner::Quotes(Quoting::MayOpen)] {
                let mut whole = scanner;
                let rows = scanner.pass_tally(&RowTally::of(first)) + scanner.pass_tally(&RowTally::of(second));
                assert_eq!((rows, scanner), (whole.pass(&text, u64::MAX).0, whole), "{text:?}");
            }
        }
    }

    #[test]
    fn the_delimiter_is_the_one_on_which_the_rows_agree() {
        for (text, delimiter) in [
            ("a,b\n1,2", Some(b',')),
            ("a;b\r\n1,5;2,5\r\n", Some(b';')),
            ("\u{feff}\"a;\nb\",c\n1,2\n", Some(b',')),
            ("5\" pipe\t1\n6\" pipe\t2\n", Some(b'\t')),
            ("{\"a\":1,\"b\":2}\n", None),
            ("one, two\nthree\nfour\n", None),
        ] {
            assert_eq!(find_delimiter(text.as_bytes()), delimiter, "{text}");
        }
    }
}
