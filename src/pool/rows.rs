//! Rows and fields of text, as RFC 4180 quotes them. Touches only memory.
//!
//! A quote opens a field only at its start, so `5" pipe` is a plain field.

use anyhow::{Result, ensure};

use super::format::segment::QuotedTally;
pub use super::format::segment::{DELIMITERS, Quoting, RowOutcomes, RowTally};
use crate::codec::standard_rows_have_returns;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// A text's delimiter and header are judged by this much of its beginning.
pub const SAMPLE_BYTES: u64 = 256 << 10;
const SAMPLED_ROWS: usize = 50;
const QUOTINGS: [Quoting; 4] = [Quoting::MayOpen, Quoting::InField, Quoting::Quoted, Quoting::InMark];

/// Cuts off the last bytes that a byte order mark has too.
fn split_mark(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.iter().rposition(|byte| !BYTE_ORDER_MARK.contains(byte)).map_or(0, |last| last + 1))
}

impl Quoting {
    /// After bytes without a quote or a newline. A quote may still open a field after a byte order mark.
    fn after(self, bytes: &[u8], delimiter: u8) -> Self {
        let (text, mark) = split_mark(bytes);
        let start = match text.last() {
            _ if self == Self::Quoted => return self,
            None => self,
            Some(last) if *last == delimiter => Self::MayOpen,
            Some(_) => Self::InField,
        };
        mark.iter().fold(start, |quoting, byte| match (quoting, byte) {
            (Self::MayOpen, 0xef) | (Self::InMark, 0xbb) => Self::InMark,
            (Self::InMark, 0xbf) => Self::MayOpen,
            _ => Self::InField,
        })
    }
}

/// Finds where rows end, in text that comes a piece at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct RowScanner {
    /// Without a delimiter, every newline ends a row.
    pub delimiter: Option<u8>,
    pub quoting: Quoting,
}

impl RowScanner {
    /// For the start of a row.
    pub fn new(delimiter: Option<u8>) -> Self {
        Self { delimiter, quoting: Quoting::MayOpen }
    }

    /// Passes over `bytes` up to the next row's end, and returns that row's length. `None` if all were passed over.
    pub fn next_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let Some(delimiter) = self.delimiter else { return Some(memchr::memchr(b'\n', bytes)? + 1) };
        let mut at = 0;
        loop {
            let found = memchr::memchr2(b'"', b'\n', &bytes[at..]).map(|found| at + found);
            self.quoting = self.quoting.after(&bytes[at..found.unwrap_or(bytes.len())], delimiter);
            at = found? + 1;
            match (bytes[at - 1], self.quoting) {
                (b'"', Quoting::MayOpen) => self.quoting = Quoting::Quoted,
                (b'"', Quoting::Quoted) => self.quoting = Quoting::MayOpen,
                (b'"', Quoting::InField | Quoting::InMark) => self.quoting = Quoting::InField,
                (_, Quoting::Quoted) => {}
                _ => {
                    self.quoting = Quoting::MayOpen;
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

    /// Passes over the bytes that have these outcomes, and returns how many rows ended.
    pub fn pass_counted(&mut self, outcomes: &RowOutcomes) -> u64 {
        let (rows, end) = outcomes[self.quoting as usize];
        self.quoting = end;
        rows.into()
    }
}

/// `bytes` are at most a frame's.
pub fn outcomes_of(bytes: &[u8], delimiter: Option<u8>) -> RowOutcomes {
    let mut open = RowScanner::new(delimiter);
    let open_ends: Vec<_> = std::iter::successors(Some(0), |at| Some(at + open.next_end(&bytes[*at..])?)).collect();
    // Whatever the quoting at the start, the rest is the same once a row ends in the same place.
    let outcome = |quoting| {
        let mut scanner = RowScanner { delimiter, quoting };
        let mut at = 0;
        let mut rows = 0;
        while let Some(length) = scanner.next_end(&bytes[at..]) {
            at += length;
            if let Ok(place) = open_ends.binary_search(&at) {
                return (rows + (open_ends.len() - place) as u32, open.quoting);
            }
            rows += 1;
        }
        (rows, scanner.quoting)
    };
    QUOTINGS.map(outcome)
}

impl RowTally {
    /// `bytes` are at most a frame's. One zero stands for any hole.
    pub fn of(bytes: &[u8]) -> Self {
        let count = |byte| memchr::memchr_iter(byte, bytes).count();
        let newlines = count(b'\n');
        let quoted = |delimiter| QuotedTally {
            outcomes: outcomes_of(bytes, Some(delimiter)),
            has_returns: standard_rows_have_returns(bytes, delimiter),
        };
        let if_likely = |delimiter| (count(delimiter) * 4 > newlines).then(|| quoted(delimiter));
        let with_quotes = memchr::memchr(b'"', bytes).map(|_| DELIMITERS.map(if_likely));
        let has_returns = if with_quotes.is_none() { standard_rows_have_returns(bytes, b'\n') } else { None };
        let may_end_in_mark = match split_mark(bytes) {
            ([.., last], mark) => last.is_ascii() && mark.starts_with(&[0xef]),
            ([], _) => true,
        };
        let last_byte = bytes.last().copied().unwrap_or(0);
        Self { newlines: newlines as u32, last_byte, may_end_in_mark, with_quotes, has_returns }
    }

    fn quoted(&self, delimiter: u8) -> Option<QuotedTally> {
        self.with_quotes?[DELIMITERS.iter().position(|usual| *usual == delimiter)?]
    }

    /// `None` if the bytes have to be counted again, as when nobody expected that delimiter.
    pub fn outcomes(&self, delimiter: Option<u8>) -> Option<RowOutcomes> {
        let Some(delimiter) = delimiter else { return Some(QUOTINGS.map(|quoting| (self.newlines, quoting))) };
        if self.with_quotes.is_some() {
            return Some(self.quoted(delimiter)?.outcomes);
        }
        let end = if [b'\n', delimiter].contains(&self.last_byte) { Quoting::MayOpen } else { Quoting::InField };
        let outcome = |start| if start == Quoting::Quoted { (0, start) } else { (self.newlines, end) };
        (!self.may_end_in_mark).then(|| QUOTINGS.map(outcome))
    }

    /// Whether the rows end in CRLF. `None` if their columns cannot be decoded alone.
    pub fn has_returns_under(&self, delimiter: u8) -> Option<bool> {
        self.has_returns.or_else(|| self.quoted(delimiter)?.has_returns)
    }
}

/// Fails for a text whose rows would be cut in the wrong places.
pub fn check_row_ends(sample: &[u8]) -> Result<()> {
    ensure!(
        !matches!(sample, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]),
        "it is UTF-16, and rows are found only in UTF-8 and the like"
    );
    let inside = sample.strip_suffix(b"\r").unwrap_or(sample);
    ensure!(
        sample.contains(&b'\n') || !inside.contains(&b'\r'),
        "its lines end in carriage returns alone, and rows need newlines"
    );
    Ok(())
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

/// The first rows of a sample, each with its end. One that the sample's size has cut short is left out.
pub fn first_rows(sample: &[u8], delimiter: u8) -> Vec<&[u8]> {
    let mut scanner = RowScanner::new(Some(delimiter));
    let is_whole = (sample.len() as u64) < SAMPLE_BYTES;
    let mut rest = sample;
    let next =
        || rest.split_off(..scanner.next_end(rest).or(is_whole.then_some(rest.len()))?).filter(|row| !row.is_empty());
    std::iter::from_fn(next).take(SAMPLED_ROWS).collect()
}

/// The delimiter of a text that begins so. `None` unless its rows agree on several fields.
pub fn find_delimiter(sample: &[u8]) -> Option<u8> {
    let is_json = matches!(sample.strip_prefix(BYTE_ORDER_MARK).unwrap_or(sample), [b'{' | b'[', ..]);
    let score = |delimiter: u8| {
        let rows = first_rows(sample, delimiter);
        let bodies: Vec<_> = rows.iter().map(|row| split_ending(row).0).filter(|body| !body.is_empty()).collect();
        let counts: Vec<_> = bodies.iter().map(|body| fields_of(body, delimiter).count()).collect();
        let sharing = |count: &usize| counts.iter().filter(|other| *other == count).count();
        let agreeing = counts.iter().filter(|count| **count > 1).map(sharing).max()?;
        // Under a wrong delimiter, quotes turn up in the middle of fields.
        let is_stray = |field: &&[u8]| field.contains(&b'"') && plain_field(field).len() + 2 > field.len();
        let stray_count = bodies.iter().flat_map(|body| fields_of(body, delimiter)).filter(is_stray).count();
        let is_table = agreeing * 3 >= bodies.len() * 2 && !bodies.iter().any(|body| body.contains(&0));
        is_table.then_some(((100 * agreeing / bodies.len(), std::cmp::Reverse(stray_count)), delimiter))
    };
    let scores = DELIMITERS.into_iter().rev().filter(|_| !is_json).filter_map(score);
    scores.max_by_key(|(score, _)| *score).map(|(_, delimiter)| delimiter)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tallies_of_any_pieces_count_the_rows_of_the_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let words = ["a", ",", ";", "\"", "\"", "\n", "\r", "\u{feff}", "ÿ", "\u{fffd}"];
            let text: Vec<_> = (0..random.usize(..40)).flat_map(|_| random.choice(words).unwrap().bytes()).collect();
            let (first, second) = text.split_at(random.usize(..=text.len()));
            for delimiter in [None, Some(b','), Some(b';'), Some(b'a')] {
                let outcomes = |piece: &[u8]| {
                    let tallied = RowTally::of(piece).outcomes(delimiter).filter(|_| !piece.is_empty());
                    tallied.unwrap_or_else(|| outcomes_of(piece, delimiter))
                };
                let [mut scanner, mut whole] = [RowScanner::new(delimiter); 2];
                let rows = scanner.pass_counted(&outcomes(first)) + scanner.pass_counted(&outcomes(second));
                assert_eq!((rows, scanner), (whole.pass(&text, u64::MAX).0, whole), "{text:?}");
            }
        }
    }

    #[test]
    fn a_quote_opens_after_a_mark_that_is_cut_anywhere() {
        let text = "1,\u{feff}\"a\nb\"\n\u{feff}\"c\nd\",2\n".as_bytes();
        for cut in 0..text.len() {
            let mut scanner = RowScanner::new(Some(b','));
            assert_eq!(scanner.pass(&text[..cut], 9).0 + scanner.pass(&text[cut..], 9).0, 2, "{cut}");
        }
    }

    #[test]
    fn only_the_tables_own_delimiter_lets_a_quote_open() {
        let text = b"1\tsaid \"hi,\" and left\n2\tx\n";
        assert_eq!(RowTally::of(text).outcomes(Some(b'\t')).unwrap()[0], (2, Quoting::MayOpen));
    }

    #[test]
    fn the_delimiter_is_the_one_on_which_the_rows_agree() {
        for (text, delimiter) in [
            ("a,b\n1,2", Some(b',')),
            ("1,\"X11; Linux\"\n2,\"X11; BSD\"\n", Some(b',')),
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
