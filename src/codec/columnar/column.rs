//! Encodes one column: each field becomes a number, or else a literal that is stored as text. Touches only memory.

use std::borrow::Cow;
use std::ops::Range;

use super::dictionary::Dictionary;
use super::format::{Affixes, ColumnHeader, Form, Recipe};
use super::phrases::Phrases;
use super::quick::{FixedPattern, ShortDecimal};
use super::streams::PayloadWriter;

/// If this did not hold, the errors of an earlier column would be written in place of the current one's.
const REFERENCE_IS_KEPT: &str = "a column is predicted from an earlier one whose numbers were kept";

const TEXT_BLOCK_BYTES: usize = 64;

impl Affixes {
    fn is_empty(&self) -> bool {
        self.prefix.is_empty() && self.suffix.is_empty()
    }

    /// The part of `field` between the affixes, or `None` if the field lacks them.
    #[inline(always)]
    pub fn strip(&self, raw: &[u8], field: Range<usize>) -> Option<Range<usize>> {
        let Self { prefix, suffix } = self;
        if self.is_empty() {
            return Some(field);
        }
        let bytes = &raw[field.clone()];
        let fits = bytes.len() >= prefix.len() + suffix.len()
            && bytes.iter().zip(prefix).all(|(one, other)| one == other)
            && bytes.iter().rev().zip(suffix.iter().rev()).all(|(one, other)| one == other);
        fits.then(|| field.start + prefix.len()..field.end - suffix.len())
    }
}

/// Encodes a chunk's columns from left to right, in buffers that last from chunk to chunk.
///
/// Call `begin` before columns that have the same rows. For each column call `read`, then `predict` or `write` as often as needed, and then
/// `keep_numbers` or `forget_numbers`.
#[derive(Default)]
pub struct ColumnEncoder {
    rows: usize,
    /// The numbers of each earlier column, or nothing for a column from which none is predicted.
    pub earlier: Vec<Vec<i64>>,
    pub first_guess: i64,
    /// A number for each row. A literal's row has its dictionary number, or else the number above it.
    pub numbers: Vec<i64>,
    /// A flag for each row.
    is_literal: Vec<u8>,
    literal_count: usize,
    /// The fields that are stored as text, each ended by the terminator.
    pub text: Vec<u8>,
    terminator: u8,
    dictionary: Dictionary,
    phrases: Phrases,
    last_by_key: Vec<i64>,
    /// A flag for each row that is no literal, if the recipe flags hits.
    pub hits: Vec<u8>,
    /// A number for each row that is neither a literal nor a flagged hit.
    pub errors: Vec<i64>,
}

impl ColumnEncoder {
    pub fn begin(&mut self, rows: usize) {
        self.rows = rows;
        self.earlier.clear();
        self.first_guess = 0;
        self.numbers.resize(rows, 0);
    }

    /// Ends a column from which later ones may be predicted.
    pub fn keep_numbers(&mut self) {
        self.earlier.push(self.numbers.clone());
    }

    /// Ends a column from which no later one is predicted.
    pub fn forget_numbers(&mut self) {
        self.earlier.push(Vec::new());
    }

    pub fn literal_count(&self) -> usize {
        self.literal_count
    }

    /// Takes the numbers of a column in the form `Templates`.
    pub fn read_template_numbers(&mut self, names: &[i64]) {
        self.numbers.copy_from_slice(names);
        self.is_literal.clear();
        self.is_literal.resize(self.rows, 0);
        self.literal_count = 0;
        self.text.clear();
    }

    /// Stores a field as text.
    #[inline(never)]
    fn store_text(text: &mut Vec<u8>, field: &[u8], terminator: u8) {
        text.extend_from_slice(field);
        text.push(terminator);
    }

    /// Each spelling gets a loop of its own, with `quick` inlined. `full` sees only the fields that `quick` leaves.
    #[inline(never)]
    fn read_numbers(
        &mut self,
        raw: &[u8],
        fields: impl Iterator<Item = Range<usize>>,
        quick: impl Fn(Range<usize>) -> Option<i64>,
        full: &dyn Fn(Range<usize>) -> Option<i64>,
    ) {
        let Self { numbers, is_literal, text, terminator, .. } = self;
        let mut above = 0;
        for (row, (field, number)) in fields.zip(numbers).enumerate() {
            match quick(field.clone()).or_else(|| full(field.clone())) {
                Some(parsed) => above = parsed,
                None => {
                    Self::store_text(text, &raw[field], *terminator);
                    is_literal[row] = 1;
                }
            }
            *number = above;
        }
    }

    #[inline(never)]
    fn read_dictionary(&mut self, raw: &[u8], fields: impl Iterator<Item = Range<usize>>) {
        let Self { rows, numbers, is_literal, text, terminator, dictionary, .. } = self;
        dictionary.reset(*rows);
        for (row, (field, number)) in fields.zip(numbers).enumerate() {
            let (index, is_new) = dictionary.find_or_add(raw, field.clone());
            *number = index;
            if is_new {
                is_literal[row] = 1;
                Self::store_text(text, &raw[field], *terminator);
            }
        }
    }

    #[inline(never)]
    fn read_text(&mut self, raw: &[u8], fields: impl Iterator<Item = Range<usize>>, affixes: &Affixes) {
        let Self { numbers, is_literal, text, terminator, .. } = self;
        numbers.fill(0);
        for (field, is_literal) in fields.zip(is_literal) {
            let body = affixes.strip(raw, field.clone());
            *is_literal = body.is_none().into();
            let body = body.unwrap_or(field);
            let end = text.len() + body.len();
            // A copy of a fixed size has no branch on the field's length.
            match raw[body.start..].first_chunk::<TEXT_BLOCK_BYTES>() {
                Some(block) if body.len() <= TEXT_BLOCK_BYTES => text.extend_from_slice(block),
                _ => text.extend_from_slice(&raw[body]),
            }
            text.truncate(end);
            text.push(*terminator);
        }
    }

    /// Turns one column's fields into numbers and literals. In the form `Binary`, each field must have that width.
    pub fn read(&mut self, raw: &[u8], fields: impl Iterator<Item = Range<usize>>, form: &Form, terminator: u8) {
        self.terminator = terminator;
        self.is_literal.clear();
        self.is_literal.resize(self.rows, 0);
        self.text.clear();
        macro_rules! read_numbers {
            ($affixes:expr, $spelling:expr, $quick:expr) => {{
                let full = |field| $spelling.parse(raw, $affixes.strip(raw, field)?);
                match $quick {
                    Some(quick) if $affixes.is_empty() => {
                        self.read_numbers(raw, fields, |field| quick.parse(raw, field), &full)
                    }
                    Some(quick) => {
                        self.read_numbers(raw, fields, |field| quick.parse(raw, $affixes.strip(raw, field)?), &full)
                    }
                    None => self.read_numbers(raw, fields, |_| None, &full),
                }
            }};
        }
        match form {
            Form::Decimal(affixes, decimal) => read_numbers!(affixes, decimal, ShortDecimal::of(decimal)),
            Form::Pattern(affixes, pattern) => read_numbers!(affixes, pattern, FixedPattern::of(pattern)),
            Form::Hex(affixes, hex) => {
                self.read_numbers(raw, fields, |field| hex.parse(raw, affixes.strip(raw, field)?), &|_| None)
            }
            Form::Binary(width) => {
                for (field, number) in fields.zip(&mut self.numbers) {
                    let word = raw[field.start..].first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
                    *number = (word & u64::MAX >> (64 - 8 * width)) as i64;
                }
            }
            Form::Blob => {
                for (field, number) in fields.zip(&mut self.numbers) {
                    *number = field.len() as i64;
                    self.text.extend_from_slice(&raw[field]);
                }
            }
            Form::Templates => {
                unreachable!("templates are numbered by cutting, and come through `read_template_numbers`")
            }
            Form::Text(affixes) | Form::Phrases(affixes) => self.read_text(raw, fields, affixes),
            Form::Dictionary => self.read_dictionary(raw, fields),
        }
        self.literal_count = memchr::memchr_iter(1, &self.is_literal).count();
    }

    /// Fills `errors` and `hits` for the column that was read last.
    pub fn predict(&mut self, recipe: &Recipe) {
        self.hits.resize(self.rows, 0);
        self.errors.resize(self.rows, 0);
        if self.literal_count == 0 && !recipe.flags_hits {
            self.predict_every_row(recipe);
        } else {
            self.predict_with_gaps(recipe);
        }
    }

    /// Handles the common case, in which every row stores an error.
    #[inline(always)]
    fn predict_every_row(&mut self, recipe: &Recipe) {
        let numbers = &self.numbers[..self.rows];
        let errors = &mut self.errors[..self.rows];
        let guessed = recipe.predictor.guess_rows(
            self.rows,
            self.first_guess,
            &self.earlier,
            &mut self.last_by_key,
            #[inline(always)]
            |row, guess| {
                errors[row] = numbers[row].wrapping_sub(guess);
                numbers[row]
            },
        );
        guessed.expect(REFERENCE_IS_KEPT);
        self.hits.clear();
    }

    /// Handles a column in which literals, or flagged hits, store no error.
    #[inline(always)]
    fn predict_with_gaps(&mut self, recipe: &Recipe) {
        let numbers = &self.numbers[..self.rows];
        let is_literal = &self.is_literal[..self.rows];
        let hits = &mut self.hits[..];
        let errors = &mut self.errors[..];
        let flags_hits = recipe.flags_hits;
        let guess_factor = i64::from(recipe.subtracts_guess());
        let mut hit_count = 0;
        let mut error_count = 0;
        // Each row is written and then counted or not, which spares a branch that cannot be foreseen.
        let guessed = recipe.predictor.guess_rows(
            self.rows,
            self.first_guess,
            &self.earlier,
            &mut self.last_by_key,
            #[inline(always)]
            |row, guess| {
                let is_number = is_literal[row] == 0;
                let is_hit = flags_hits & (numbers[row] == guess);
                let error = numbers[row].wrapping_sub(guess * guess_factor);
                hits[hit_count] = is_hit.into();
                errors[error_count] = error;
                hit_count += usize::from(is_number & flags_hits);
                error_count += usize::from(is_number & !is_hit);
                numbers[row]
            },
        );
        guessed.expect(REFERENCE_IS_KEPT);
        self.hits.truncate(hit_count);
        self.errors.truncate(error_count);
    }

    /// Writes the column that was read last.
    pub fn write(&mut self, recipe: &Recipe, is_reference: bool, writer: &mut PayloadWriter) {
        let has_literals = self.literal_count > 0;
        writer.description(&ColumnHeader { recipe: Cow::Borrowed(recipe), is_reference, has_literals });
        if has_literals {
            writer.digits(&self.is_literal, 2);
        }
        match recipe.form {
            Form::Phrases(_) => self.phrases.write(&mut self.text, self.terminator, writer),
            _ => writer.text(&self.text),
        }
        if !recipe.form.is_text() {
            self.predict(recipe);
            writer.digits(&self.hits, 2);
            writer.numbers(&self.errors);
        }
    }
}
