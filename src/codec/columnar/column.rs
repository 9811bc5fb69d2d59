//! Encodes one column: each field becomes a number, or else a literal that is stored as text.

use std::ops::Range;

use super::dictionary::Dictionary;
use super::format::{Affixes, Form, Recipe};
use super::split::Table;
use super::streams::Writer;

pub const MOST_AFFIX_BYTES: usize = 31;
/// Without it the errors of an earlier column would be written in place of this one's.
const SOURCE_IS_KEPT: &str = "a column is predicted from an earlier one whose numbers were kept";

impl Affixes {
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

impl Recipe {
    /// A dictionary's numbers are only names, so a wrong guess is no nearer than none.
    pub fn misses_are_errors(&self) -> bool {
        !self.marks_hits || self.form != Form::Dictionary
    }
}

#[derive(Default)]
pub struct Workspace {
    rows: usize,
    /// Empty for the columns that no other is predicted from.
    earlier: Vec<Vec<i64>>,
    /// A literal's row has its dictionary number, or the one above.
    numbers: Vec<i64>,
    is_literal: Vec<u8>,
    literals: usize,
    text: Vec<u8>,
    dictionary: Dictionary,
    memory: Vec<i64>,
    pub hits: Vec<u8>,
    pub errors: Vec<i64>,
}

impl Workspace {
    pub fn begin(&mut self, rows: usize) {
        self.rows = rows;
        self.earlier.clear();
        self.numbers.resize(rows, 0);
    }

    pub fn next_column(&mut self, is_source: bool) {
        self.earlier.push(if is_source { self.numbers.clone() } else { Vec::new() });
    }

    pub fn literals(&self) -> usize {
        self.literals
    }

    /// Turns one column's fields into numbers and literals.
    pub fn read(&mut self, raw: &[u8], table: &Table, column: usize, form: &Form, terminator: u8) {
        let Self { rows, numbers, is_literal, literals, text, dictionary, .. } = self;
        is_literal.clear();
        is_literal.resize(*rows, 0);
        text.clear();
        let cells = table.column(column).zip(numbers.iter_mut().zip(is_literal.iter_mut()));
        let mut store = |field: Range<usize>| {
            text.extend_from_slice(&raw[field]);
            text.push(terminator);
        };
        macro_rules! read_numbers {
            ($affixes:expr, $spelling:expr) => {{
                let mut above = 0;
                for (field, (number, is_literal)) in cells {
                    match $affixes.strip(raw, field.clone()).and_then(|body| $spelling.parse(raw, body)) {
                        Some(parsed) => above = parsed,
                        None => {
                            *is_literal = {
                                store(field);
                                1
                            }
                        }
                    }
                    *number = above;
                }
            }};
        }
        match form {
            Form::Decimal(affixes, decimal) => read_numbers!(affixes, decimal),
            Form::Pattern(affixes, pattern) => read_numbers!(affixes, pattern),
            Form::Text(affixes) => {
                for (field, (number, is_literal)) in cells {
                    let body = affixes.strip(raw, field.clone());
                    (*number, *is_literal) = (0, body.is_none().into());
                    store(body.unwrap_or(field));
                }
            }
            Form::Dictionary => {
                dictionary.reset(*rows);
                for (field, (number, is_literal)) in cells {
                    let is_new;
                    (*number, is_new) = dictionary.number(raw, field.clone());
                    if is_new {
                        *is_literal = 1;
                        store(field);
                    }
                }
            }
        }
        *literals = is_literal.iter().map(|&flag| usize::from(flag)).sum();
    }

    /// Fills `errors`, and `hits` if the recipe marks them, for the column that was read last.
    pub fn predict(&mut self, recipe: &Recipe) {
        let Self { rows, earlier, numbers, is_literal, literals, memory, hits, errors, .. } = self;
        let (own, is_literal) = (&numbers[..*rows], &is_literal[..*rows]);
        let (marks_hits, keeps_guess) = (recipe.marks_hits, i64::from(recipe.misses_are_errors()));
        let (mut hit_count, mut error_count) = (0, 0);
        hits.resize(*rows, 0);
        errors.resize(*rows, 0);
        if *literals == 0 && !marks_hits {
            let errors = &mut errors[..*rows];
            recipe
                .predictor
                .run(
                    *rows,
                    earlier,
                    memory,
                    #[inline(always)]
                    |row, guess| {
                        errors[row] = own[row].wrapping_sub(guess);
                        own[row]
                    },
                )
                .expect(SOURCE_IS_KEPT);
            return hits.clear();
        }
        let hit_room = &mut hits[..];
        let error_room = &mut errors[..];
        // Each row is written and then counted or not, which spares a branch that cannot be foreseen.
        recipe
            .predictor
            .run(
                *rows,
                earlier,
                memory,
                #[inline(always)]
                |row, guess| {
                    let is_number = is_literal[row] == 0;
                    let is_hit = marks_hits & (own[row] == guess);
                    (hit_room[hit_count], error_room[error_count]) =
                        (is_hit.into(), own[row].wrapping_sub(guess * keeps_guess));
                    hit_count += usize::from(is_number & marks_hits);
                    error_count += usize::from(is_number & !is_hit);
                    own[row]
                },
            )
            .expect(SOURCE_IS_KEPT);
        hits.truncate(hit_count);
        errors.truncate(error_count);
    }

    /// Writes the column that was read last.
    pub fn write(&mut self, recipe: &Recipe, is_source: bool, writer: &mut Writer) {
        writer.value(&(recipe, is_source, self.literals > 0));
        if self.literals > 0 {
            writer.digits(&self.is_literal, 2);
        }
        writer.text(&self.text);
        if !matches!(recipe.form, Form::Text(_)) {
            self.predict(recipe);
            writer.digits(&self.hits, 2);
            writer.numbers(&self.errors);
        }
    }
}
