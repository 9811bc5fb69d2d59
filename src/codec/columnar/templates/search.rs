//! Chooses the recipe of a column that is not cut, by trying the likely ones on a sample. Touches only memory.

use super::align::Finished;
use crate::codec::columnar::column::ColumnEncoder;
use crate::codec::columnar::format::{Form, Predictor, Recipe};
use crate::codec::columnar::front::Span;
use crate::codec::columnar::plan::{Cheapest, hex_form, likely_forms, sample_of};
use crate::codec::columnar::streams::PayloadWriter;

/// A column may be predicted from so many of the chunk's first columns, and from so many of the nearest.
const LEADING_REFERENCES: usize = 4;
const NEAREST_REFERENCES: usize = 16;
/// The references are screened on this many values.
const SCREENED_VALUES: usize = 256;
/// In a shorter column, no predictor could save the bytes that describe it.
const FEWEST_PREDICTED_VALUES: usize = 200;
/// A search ends once a column takes only its description, and a byte for so many values.
const VALUES_PER_TRIFLING_BYTE: usize = 32;
const DESCRIPTION_BYTES: usize = 64;

/// The bytes that are being encoded.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub raw: &'a [u8],
    /// `None` for bytes that are no text.
    pub terminator: Option<u8>,
}

#[derive(Clone, Copy)]
pub enum Contents<'a> {
    Fields(&'a [Span]),
    /// The numbers of templates.
    Templates(&'a [i64]),
}

/// A column, or its beginning.
#[derive(Clone, Copy)]
pub struct ColumnView<'a> {
    pub contents: Contents<'a>,
    pub records: &'a [u32],
}

impl ColumnView<'_> {
    pub fn first(self, most: usize) -> Self {
        let count = most.min(self.records.len());
        let contents = match self.contents {
            Contents::Fields(fields) => Contents::Fields(&fields[..count]),
            Contents::Templates(names) => Contents::Templates(&names[..count]),
        };
        Self { contents, records: &self.records[..count] }
    }

    /// Whether `read` may be called with this form.
    pub fn admits(self, form: &Form) -> bool {
        match (self.contents, form) {
            (Contents::Fields(fields), &Form::Binary(width)) => {
                fields.iter().all(|field| field.range().len() == usize::from(width))
            }
            (contents, form) => matches!(contents, Contents::Templates(_)) == (*form == Form::Templates),
        }
    }

    pub fn read(self, chunk: Chunk<'_>, form: &Form, column: &mut ColumnEncoder) {
        column.begin(self.records.len());
        match self.contents {
            Contents::Fields(fields) => {
                column.read(chunk.raw, fields.iter().map(Span::range), form, chunk.terminator.unwrap_or(0))
            }
            Contents::Templates(names) => column.read_template_numbers(names),
        }
        column.first_guess = column.numbers.first().copied().unwrap_or(0);
    }

    /// The forms to try, of which at least one fits any contents.
    pub fn likely_forms(self, chunk: Chunk<'_>) -> Vec<Form> {
        let Contents::Fields(fields) = self.contents else { return vec![Form::Templates] };
        if chunk.terminator.is_none() {
            let width = fields.first().map(|first| first.range().len()).filter(|width| (1..=8).contains(width));
            let binary = width.map(|width| Form::Binary(width as u8)).filter(|form| self.admits(form));
            return vec![binary.unwrap_or(Form::Blob)];
        }
        let sample = sample_of(fields.iter().map(Span::range));
        hex_form(chunk.raw, &sample).into_iter().chain(likely_forms(chunk.raw, &sample)).collect()
    }
}

pub struct Found {
    pub recipe: Recipe,
    /// The index of the earlier column that the predictor reads.
    pub reference: Option<usize>,
    pub cost_bytes: usize,
    pub literal_share: f32,
    /// Another form won, although many values repeat.
    pub dictionary_came_close: bool,
}

/// Scratch space for searches.
#[derive(Default)]
pub struct Searcher {
    pub writer: PayloadWriter,
    column: ColumnEncoder,
    last_by_key: Vec<i64>,
}

impl Searcher {
    /// Roughly how many bits a predictor's errors take, in the column that was read last.
    fn screen(&mut self, predictor: Predictor, has_names: bool, reference: &Vec<i64>) -> u64 {
        let numbers = &self.column.numbers;
        let mut bits = 0;
        predictor.guess_rows(
            reference.len(),
            numbers[0],
            std::slice::from_ref(reference),
            &mut self.last_by_key,
            |row, guess| {
                let error_bits = 64 - numbers[row].wrapping_sub(guess).unsigned_abs().leading_zeros();
                bits += if error_bits == 0 {
                    0
                } else if has_names {
                    1
                } else {
                    u64::from(2 + error_bits)
                };
                numbers[row]
            },
        );
        bits
    }

    /// Returns `None` if there are no `forms`.
    pub fn search(
        &mut self,
        chunk: Chunk<'_>,
        sample: ColumnView<'_>,
        forms: Vec<Form>,
        earlier: &[Finished],
    ) -> Option<Found> {
        let rows = sample.records.len();
        let is_near = |index: &usize| {
            rows >= FEWEST_PREDICTED_VALUES
                && (*index < LEADING_REFERENCES || index + NEAREST_REFERENCES >= earlier.len())
        };
        let screened = &sample.records[..rows.min(SCREENED_VALUES)];
        let candidates: Vec<_> =
            (0..earlier.len()).filter(is_near).map(|index| (index, earlier[index].aligned_with(screened))).collect();
        let mut cheapest = Cheapest::NONE;
        let mut found = None;
        let mut has_many_repeats = false;
        for form in forms {
            let is_trifling = cheapest.cost_bytes < DESCRIPTION_BYTES + rows / VALUES_PER_TRIFLING_BYTE;
            if is_trifling || !cheapest.may_be_beaten_in(&form, rows) {
                continue;
            }
            sample.read(chunk, &form, &mut self.column);
            has_many_repeats |= form == Form::Dictionary && self.column.literal_count() * 4 < rows * 3;
            let mut predictors = vec![Predictor::Previous];
            let mut references = Vec::new();
            let kinds: &[fn(u16) -> Predictor] = match form {
                _ if form.is_text() => &[],
                _ if form.has_names() => &[Predictor::Keyed],
                _ => &[Predictor::Keyed, Predictor::Column],
            };
            for kind in kinds {
                if let Some((index, _)) =
                    candidates.iter().min_by_key(|(_, aligned)| self.screen(kind(0), form.has_names(), aligned))
                {
                    predictors.push(kind(references.len() as u16));
                    references.push(*index);
                    self.column.earlier.push(earlier[*index].aligned_with(sample.records));
                }
            }
            cheapest.try_recipes(&mut self.column, &form, &predictors, &mut self.writer);
            if let Some(recipe) = cheapest.recipe.take() {
                found = Some(Found {
                    reference: recipe.predictor.reference().map(|index| references[index]),
                    recipe: Recipe { predictor: recipe.predictor.with_first_column(), ..recipe },
                    cost_bytes: cheapest.cost_bytes,
                    literal_share: self.column.literal_count() as f32 / rows.max(1) as f32,
                    dictionary_came_close: false,
                });
            }
        }
        found.map(|found| Found {
            dictionary_came_close: has_many_repeats
                && found.recipe.form != Form::Dictionary
                && found.cost_bytes > 2 * rows,
            ..found
        })
    }
}
