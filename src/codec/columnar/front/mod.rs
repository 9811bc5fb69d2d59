//! Format 2's front ends. Each says where a chunk's records are, and which of their bytes are variables.
//!
//! A front end cannot lose a byte: what it does not call a variable stays in the template. So the decoder knows nothing
//! of them, except that it undoes `wal`'s rearrangement, and they may change without a new format.

mod cuts;
mod json;
mod keys;
mod marks;
mod runs;
mod sql;
pub mod wal;
mod wal_record;
mod words;

use memchr::{memchr, memchr_iter};

pub use cuts::{Cuts, Span, Template};
pub use keys::{column_keys, mix};
pub use marks::Marks;

use super::scan::middle;

/// A chunk is judged on this much of it.
pub const GLANCE_BYTES: usize = 16 << 10;

/// What a chunk holds.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum FrontEnd {
    Lines,
    Json,
    Sql,
    Wal,
}

/// A way to cut values into templates and variables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cutter {
    /// Words with digits, and quoted text.
    Words,
    Json,
    Sql,
    WalRecords,
    DigitRuns,
    HexRuns,
    /// In binary values of one length, the bytes that are not the same in all.
    VaryingBytes,
}

/// The whole lines of a sample.
fn lines_of(sample: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = None;
    memchr_iter(b'\n', sample).filter_map(move |end| Some(&sample[start.replace(end + 1)?..end]))
}

/// The front end that a chunk is plainly meant for. Tables and line logs take a closer look.
pub fn recognise(raw: &[u8]) -> Option<FrontEnd> {
    let sample = middle(raw, GLANCE_BYTES);
    if wal::find_pages(raw).is_some() {
        return Some(FrontEnd::Wal);
    }
    if memchr(0, sample).is_some() {
        return None;
    }
    let most_lines =
        |fits: fn(&[u8]) -> bool| lines_of(sample).map(|line| if fits(line) { 1 } else { -1 }).sum::<i32>() > 0;
    if most_lines(json::is_object) {
        return Some(FrontEnd::Json);
    }
    (most_lines(sql::is_row) || sql::has_rows_within_lines(sample) || sql::has_copy_border(raw, sample))
        .then_some(FrontEnd::Sql)
}

impl FrontEnd {
    pub fn cutter(self) -> Cutter {
        match self {
            Self::Lines => Cutter::Words,
            Self::Json => Cutter::Json,
            Self::Sql => Cutter::Sql,
            Self::Wal => Cutter::WalRecords,
        }
    }

    /// The offsets at which the records of a chunk of text end. What follows the last is no record.
    pub fn record_ends(self, raw: &[u8]) -> Vec<usize> {
        let mut ends: Vec<_> = memchr_iter(b'\n', raw).map(|newline| newline + 1).collect();
        if self == Self::Sql {
            ends.extend(sql::row_ends_within_lines(raw));
            ends.sort();
        }
        ends
    }
}

impl Cutter {
    /// The cutters to try on a column of text, of which `values` are a sample.
    pub fn likely_for_text(values: &[&[u8]]) -> Vec<Self> {
        let count = |is_counted: fn(&u8) -> bool| {
            values.iter().flat_map(|value| value.iter()).filter(|byte| is_counted(byte)).count()
        };
        let bytes = count(|_| true);
        let digits = count(u8::is_ascii_digit);
        let hex_digits = count(u8::is_ascii_hexdigit);
        if digits * 2 < values.len() || digits == bytes {
            return Vec::new();
        }
        let has_words = count(|byte| b" ,;=?&/".contains(byte)) * 2 >= values.len();
        let is_hex = hex_digits * 3 > bytes * 2 && (hex_digits - digits) * 5 > hex_digits;
        vec![if has_words {
            Self::Words
        } else if is_hex {
            Self::HexRuns
        } else {
            Self::DigitRuns
        }]
    }

    /// `marks` must be those of `raw`, unless that is WAL. Each value must be followed by `SLACK_BYTES`.
    pub fn cut(self, raw: &[u8], marks: &Marks, values: &[Span], cuts: &mut Cuts) {
        match self {
            Self::Words => cuts.cut_each(raw, values, |value| words::cut(marks, value)),
            Self::Json => cuts.cut_each(raw, values, |value| json::cut(marks, value)),
            Self::Sql => {
                let mut table = 0;
                cuts.cut_each(raw, values, |value| sql::cut(marks, &mut table, value));
            }
            Self::WalRecords => cuts.cut_each(raw, values, wal_record::cut),
            Self::DigitRuns => cuts.cut_each(raw, values, runs::cut_digits),
            Self::HexRuns => cuts.cut_each(raw, values, runs::cut_hex),
            Self::VaryingBytes => {
                let varying = runs::VaryingBytes::of(raw, values);
                cuts.cut_each(raw, values, |value| varying.cut(value));
            }
        }
    }
}
