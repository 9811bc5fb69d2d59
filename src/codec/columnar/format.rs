//! The descriptions in a payload. Tables keep payloads for good, so these types never change: another
//! layout gets another first byte and types of its own, and the decoder converts the old ones.

use serde::{Deserialize, Serialize};

/// What a payload's first byte announces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// A zstd frame of the whole chunk.
    PlainZstd = 0,
    /// Columns, in format 1.
    Columns = 1,
}

impl Layout {
    pub fn of(payload: &[u8]) -> Option<Self> {
        [Self::PlainZstd, Self::Columns].into_iter().find(|layout| payload.first() == Some(&(*layout as u8)))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub delimiter: u8,
    /// A byte that the chunk does not contain. It ends each value that is stored as text.
    pub terminator: u8,
    pub columns: u32,
    pub rows: u32,
    pub odd_runs: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub form: Form,
    pub predictor: Predictor,
    /// Right guesses are marked in a stream of their own, and only the other rows have a number.
    pub marks_hits: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Form {
    /// Every field is stored as text. A literal is one that lacks the affixes.
    Text(Affixes),
    /// A literal is a value's first appearance.
    Dictionary,
    /// In these two, a literal is a field that would not print the same again.
    Decimal(Affixes, Decimal),
    Pattern(Affixes, Pattern),
}

/// What stands before and after every value, such as quotes, a label or a carriage return.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Affixes {
    pub prefix: Vec<u8>,
    pub suffix: Vec<u8>,
}

/// How a column writes its numbers. Each number has one spelling, and any other is stored as text.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decimal {
    /// The whole part is padded with zeros to this many digits.
    pub width: u8,
    pub point: u8,
    /// The most digits after the point.
    pub scale: u8,
    /// Zeros at the end are dropped until this many are left.
    pub least_scale: u8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pattern {
    pub groups: Vec<Group>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// Padded with zeros to the first, and never longer than the second.
    pub widths: (u8, u8),
    /// A fraction of a second, whose zeros are dropped at the end rather than at the start.
    pub is_trimmed: bool,
    pub least: u16,
    pub radix: u32,
    pub weight: u64,
    /// The byte after it. The last group has none.
    pub mark: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Predictor {
    Zero,
    /// The row above.
    Previous,
    /// An earlier column of the same row, as a delivery date follows a shipping date.
    Column(u16),
    /// The last row that had the same value in an earlier column, as a city has one state.
    Keyed(u16),
}

/// Numbers are stored as `(number - least) / step`, one byte plane after another.
#[derive(Serialize, Deserialize)]
pub struct Scale {
    pub least: i64,
    pub step: u64,
    pub largest: u64,
}
