//! Reads one column's streams, and restores its numbers from their errors. Touches only memory.

use super::format::{ColumnHeader, Form, Recipe};
use super::phrases::Phrases;
use super::print::DecodedColumn;
use super::scan::find_either;
use super::streams::PayloadReader;

/// The streams of one column at a time, as `ColumnEncoder` describes them.
#[derive(Default)]
pub struct ColumnStreams {
    pub first_guess: i64,
    is_literal: Vec<u8>,
    text: Vec<u8>,
    text_ends: Vec<u32>,
    phrases: Phrases,
    hits: Vec<u8>,
    errors: Vec<i64>,
    last_by_key: Vec<i64>,
}

impl ColumnStreams {
    /// Reads the streams of the column that follows the `earlier` ones, and fills `numbers`, one for each row.
    pub fn read(
        &mut self,
        reader: &mut PayloadReader<'_>,
        header: &ColumnHeader<'_>,
        terminator: u8,
        earlier: &[Vec<i64>],
        numbers: &mut [i64],
    ) -> Option<()> {
        let rows = numbers.len();
        reader.digits(if header.has_literals { rows } else { 0 }, 2, &mut self.is_literal)?;
        self.is_literal.resize(rows, 0);
        match header.recipe.form {
            Form::Phrases(_) => self.phrases.read(reader, terminator, &mut self.text)?,
            _ => reader.text(&mut self.text)?,
        }
        if header.recipe.form != Form::Blob {
            find_either(&self.text, terminator, terminator, &mut self.text_ends);
        }
        match header.recipe.form {
            Form::Text(_) | Form::Phrases(_) => numbers.fill(0),
            _ => self.read_numbers(reader, &header.recipe, earlier, numbers)?,
        }
        Some(())
    }

    /// Passes over a column's streams, and expands only those that say how long the others are.
    pub fn skip(
        &mut self,
        reader: &mut PayloadReader<'_>,
        header: &ColumnHeader<'_>,
        terminator: u8,
        rows: usize,
    ) -> Option<()> {
        reader.digits(if header.has_literals { rows } else { 0 }, 2, &mut self.is_literal)?;
        match header.recipe.form {
            Form::Phrases(_) => return self.phrases.read(reader, terminator, &mut self.text),
            Form::Text(_) => return reader.skip_text(),
            _ => reader.skip_text()?,
        }
        let count_set = |flags: &[u8]| flags.iter().filter(|&&flag| flag != 0).count();
        let guessed_rows = rows - count_set(&self.is_literal);
        reader.digits(if header.recipe.flags_hits { guessed_rows } else { 0 }, 2, &mut self.hits)?;
        reader.skip_numbers(guessed_rows - count_set(&self.hits))
    }

    /// The column that was read last, whose `numbers` those are.
    pub fn decoded<'a>(&'a self, form: &'a Form, separator: u8, numbers: &'a [i64]) -> DecodedColumn<'a> {
        let Self { is_literal, text, text_ends, .. } = self;
        DecodedColumn { form, separator, numbers, is_literal, text, text_ends }
    }

    #[inline(never)]
    fn read_numbers(
        &mut self,
        reader: &mut PayloadReader<'_>,
        recipe: &Recipe,
        earlier: &[Vec<i64>],
        numbers: &mut [i64],
    ) -> Option<()> {
        let guessed_rows = self.is_literal.iter().filter(|&&flag| flag == 0).count();
        reader.digits(if recipe.flags_hits { guessed_rows } else { 0 }, 2, &mut self.hits)?;
        let hit_count = self.hits.iter().filter(|&&hit| hit != 0).count();
        reader.numbers(guessed_rows - hit_count, &mut self.errors)?;
        if guessed_rows == numbers.len() && !recipe.flags_hits {
            return self.restore_every_row(recipe, earlier, numbers);
        }
        // A spare error lets the last hit look at one too, and ignore it.
        self.errors.push(0);
        self.hits.resize(guessed_rows, 0);
        self.restore_with_gaps(recipe, earlier, numbers)
    }

    /// Handles the common case, in which every row has an error.
    #[inline(always)]
    fn restore_every_row(&mut self, recipe: &Recipe, earlier: &[Vec<i64>], numbers: &mut [i64]) -> Option<()> {
        let errors = &self.errors[..numbers.len()];
        recipe.predictor.guess_rows(
            numbers.len(),
            self.first_guess,
            earlier,
            &mut self.last_by_key,
            #[inline(always)]
            |row, guess| {
                numbers[row] = errors[row].wrapping_add(guess);
                numbers[row]
            },
        )
    }

    /// Handles a column in which literals, or flagged hits, have no error.
    #[inline(always)]
    fn restore_with_gaps(&mut self, recipe: &Recipe, earlier: &[Vec<i64>], numbers: &mut [i64]) -> Option<()> {
        let is_literal = &self.is_literal[..];
        let hits = &self.hits[..];
        let errors = &self.errors[..];
        let is_dictionary = recipe.form == Form::Dictionary;
        let guess_factor = i64::from(recipe.subtracts_guess());
        let mut next_hit = 0;
        let mut next_error = 0;
        let mut dictionary_size = 0;
        // Outside a dictionary, a literal's row keeps the number above it.
        let mut number = 0;
        recipe.predictor.guess_rows(
            numbers.len(),
            self.first_guess,
            earlier,
            &mut self.last_by_key,
            #[inline(always)]
            |row, guess| {
                if is_literal[row] == 0 {
                    let is_hit = hits[next_hit] != 0;
                    let corrected = errors[next_error].wrapping_add(guess * guess_factor);
                    number = std::hint::select_unpredictable(is_hit, guess, corrected);
                    next_hit += 1;
                    next_error += usize::from(!is_hit);
                } else if is_dictionary {
                    number = dictionary_size;
                    dictionary_size += 1;
                }
                numbers[row] = number;
                number
            },
        )
    }
}
