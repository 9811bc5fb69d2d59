//! Encodes one column: each field becomes a number, or else a literal that is stored as text. Touches only memory.

use std::borrow::Cow;
use std::ops::Range;

use super::dictionary::Dictionary;
use super::format::{Affixes, ColumnHeader, Form, Recipe};
use super::phrases::Phrases;
use super::streams::PayloadWriter;

/// If this did not hold, the errors of an earlier column would be written in place of the current one's.
const REFERENCE_IS_KEPT: &str = "a column is predicted from an earlier one whose numbers were kept";

impl Affixes {
    /// The part of `field` between the affixes, or `None` if the field lacks them.
    #[inline(always)]
    pub fn strip(&self, raw: &[u8], field: Range<usize>) -> Option<Range<usize>> {
        let Self { prefix, suffix } = self;
        if prefix.is_empty() && suffix.is_empty() {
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

    /// Turns one column's fields into numbers and literals. In the form `Binary`, each field must have that width.
    pub fn read(&mut self, raw: &[u8], fields: impl Iterator<Item = Range<usize>>, form: &Form, terminator: u8) {
        self.terminator = terminator;
        let Self { rows, numbers, is_literal, literal_count, text, dictionary, .. } = self;
        is_literal.clear();
        is_literal.resize(*rows, 0);
        text.clear();
        let cells = fields.zip(numbers.iter_mut().zip(is_literal.iter_mut()));
        let mut store_text = |field: Range<usize>| {
            text.extend_from_slice(&raw[field]);
            text.push(terminator);
        };
        // A macro gives each form a loop of its own, with the parser inlined.
        macro_rules! read_numbers {
            ($affixes:expr, $spelling:expr) => {{
                let mut above = 0;
                for (field, (number, is_literal)) in cells {
                    match $affixes.strip(raw, field.clone()).and_then(|body| $spelling.parse(raw, body)) {
                        Some(parsed) => above = parsed,
                        None => {
                            store_text(field);
                            *is_literal = 1;
                        }
                    }
                    *number = above;
                }
            }};
        }
        match form {
            Form::Decimal(affixes, decimal) => read_numbers!(affixes, decimal),
            Form::Pattern(affixes, pattern) => read_numbers!(affixes, pattern),
            Form::Hex(affixes, hex) => read_numbers!(affixes, hex),
            Form::Binary(width) => {
                for (field, (number, _)) in cells {
                    let word = raw[field.start..].first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
                    *number = (word & u64::MAX >> (64 - 8 * width)) as i64;
                }
            }
            Form::Blob => {
                for (field, (number, _)) in cells {
                    *number = field.len() as i64;
                    text.extend_from_slice(&raw[field]);
                }
            }
            Form::Templates => {
                unreachable!("templates are numbered by cutting, and come through `read_template_numbers`")
            }
            Form::Text(affixes) | Form::Phrases(affixes) => {
                for (field, (number, is_literal)) in cells {
                    let body = affixes.strip(raw, field.clone());
                    *number = 0;
                    *is_literal = body.is_none().into();
                    store_text(body.unwrap_or(field));
                }
            }
            Form::Dictionary => {
                dictionary.reset(*rows);
                for (field, (number, is_literal)) in cells {
                    let (index, is_new) = dictionary.find_or_add(raw, field.clone());
                    *number = index;
                    if is_new {
                        *is_literal = 1;
                        store_text(field);
                    }
                }
            }
        }
        *literal_count = is_literal.iter().map(|&flag| usize::from(flag)).sum();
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
