//! The descriptions in a payload, as they are stored. Touches nothing.
//!
//! Tables keep payloads for good, so the order and the types of these fields and variants never change. A new form goes
//! at the end. Another layout gets another first byte and types of its own.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

pub const MOST_COLUMNS: usize = 4096;
/// The longest prefix, and the longest suffix.
pub const MOST_AFFIX_BYTES: usize = 31;

/// What a payload's first byte announces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PayloadKind {
    /// The whole chunk, compressed by zstd.
    PlainZstd = 0,
    /// Columns, in format 1.
    Columns = 1,
    /// Templates and their columns, in format 2.
    Templates = 2,
}

impl PayloadKind {
    pub fn of(payload: &[u8]) -> Option<Self> {
        [Self::PlainZstd, Self::Columns, Self::Templates]
            .into_iter()
            .find(|kind| payload.first() == Some(&(*kind as u8)))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ChunkHeader {
    pub delimiter: u8,
    /// A byte that the chunk does not contain, which ends each value that is stored as text.
    pub terminator: u8,
    pub columns: u32,
    pub rows: u32,
    pub odd_runs: u32,
}

#[derive(Serialize, Deserialize)]
pub struct ColumnHeader<'a> {
    pub recipe: Cow<'a, Recipe>,
    /// Whether a later column is predicted from this one, so that the decoder must keep its numbers.
    pub is_reference: bool,
    pub has_literals: bool,
}

/// Opens a payload of format 2.
#[derive(Serialize, Deserialize)]
pub struct TemplatesHeader {
    /// A byte that ends each value that is stored as text. WAL has no such values.
    pub terminator: u8,
    pub records: u32,
    pub wal: Option<WalPages>,
}

/// Where the pages of WAL lie in a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WalPages {
    /// The offset of the first page that begins in the chunk.
    pub first: u32,
    /// That page's place in the WAL.
    pub address: u64,
}

/// Comes before each column of format 2.
#[derive(Serialize, Deserialize)]
pub struct Lineup {
    /// The earlier column from which this one is predicted. The recipe's predictor calls it column 0.
    pub reference: Option<u16>,
    /// The guess for a row that has no row above it.
    pub first_guess: i64,
}

/// What a payload of format 2 may hold. The decoder's memory and time follow from these.
pub struct TemplateLimits {
    /// In all columns together.
    pub values: usize,
    pub text_bytes: usize,
}

impl TemplateLimits {
    /// How many columns of templates may lie within each other.
    pub const MOST_DEPTH: usize = 4;

    pub fn for_chunk(raw_bytes: usize) -> Self {
        Self { values: raw_bytes, text_bytes: 2 * raw_bytes }
    }
}

/// How one column is encoded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub form: Form,
    pub predictor: Predictor,
    /// Whether right guesses are flagged in a stream of their own, so that only the other rows store a number.
    pub flags_hits: bool,
}

impl Recipe {
    /// Whether a row stores its difference from the guess, rather than its own number. Among numbers that are only
    /// names, a guess that is flagged as wrong is no nearer than none.
    pub fn subtracts_guess(&self) -> bool {
        !self.flags_hits || !self.form.has_names()
    }
}

/// How a field becomes a number. A field that does not fit its column's form is a *literal*, and is stored as text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Form {
    /// Every field is stored as text. A literal is a field that lacks the affixes.
    Text(Affixes),
    /// A literal is a value's first appearance.
    Dictionary,
    /// A literal is a field that would not print the same again.
    Decimal(Affixes, Decimal),
    /// A literal is a field that would not print the same again.
    Pattern(Affixes, Pattern),
    /// Like `Text`, with the text stored word by word. 0.1.0 has neither this form nor those below.
    Phrases(Affixes),
    /// A literal is a field that would not print the same again. Only format 2's encoder writes this form and those below.
    Hex(Affixes, Hex),
    /// Every field is a little-endian number of this many bytes.
    Binary(u8),
    /// Any bytes. The numbers are the fields' lengths, and the text has no terminators.
    Blob,
    /// The numbers say which template each field has.
    Templates,
}

impl Form {
    /// Whether every field is stored as text, so that there are no numbers.
    pub fn is_text(&self) -> bool {
        matches!(self, Self::Text(_) | Self::Phrases(_))
    }

    /// Whether the numbers only tell values apart, and say nothing by being near each other.
    pub fn has_names(&self) -> bool {
        matches!(self, Self::Dictionary | Self::Templates)
    }
}

/// How a column writes its hexadecimal numbers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hex {
    /// A number is padded with zeros to this many digits.
    pub width: u8,
    pub is_upper_case: bool,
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
    /// The byte that serves as the decimal point.
    pub point: u8,
    /// The most digits after the point.
    pub scale: u8,
    /// Zeros at the end are dropped until this many digits are left after the point.
    pub least_scale: u8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pattern {
    pub groups: Vec<Group>,
}

/// One group of digits in a pattern, such as the month of a date.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The group is padded with zeros to this many digits.
    pub least_digits: u8,
    pub most_digits: u8,
    /// Whether the group is a fraction of a second, whose zeros are dropped at the end rather than at the start.
    pub is_trimmed: bool,
    /// The group shows one of the `radix` numbers from `least` upwards.
    pub least: u16,
    pub radix: u32,
    /// What one step of this group adds to the number of the whole value.
    pub weight: u64,
    /// The byte after the group. The last group has none, and stores 0.
    pub separator: u8,
}

/// Where the guess for a row's number comes from.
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

/// A list of numbers is stored as `(number - least) / step`, one byte plane after another.
#[derive(Serialize, Deserialize)]
pub struct Reduction {
    pub least: i64,
    pub step: u64,
    /// The largest of the reduced numbers.
    pub largest: u64,
}
