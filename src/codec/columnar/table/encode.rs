//! Chooses a table's recipes from left to right, and writes its columns. Touches only memory.

use super::split::{Grid, RowShape};
use crate::codec::columnar::column::ColumnEncoder;
use crate::codec::columnar::format::{ChunkHeader, Form, PayloadKind, Predictor, Recipe};
use crate::codec::columnar::plan::{Cheapest, likely_forms, sample_of};
use crate::codec::columnar::scan::absent_byte;
use crate::codec::columnar::streams::PayloadWriter;

/// A column may be predicted from so many of the row's first columns, and from so many of the nearest.
const LEADING_REFERENCES: usize = 2;
const NEAREST_REFERENCES: usize = 5;
/// A shorter field is a code or a name, and no message with variables.
const LONG_FIELD_BYTES: usize = 16;

/// The predictors to try on the column that follows the `earlier` ones.
fn likely_predictors(form: &Form, earlier: &[Recipe]) -> Vec<Predictor> {
    let mut predictors = vec![Predictor::Previous];
    for (index, other) in earlier.iter().enumerate() {
        if index >= LEADING_REFERENCES && index + NEAREST_REFERENCES < earlier.len() {
            continue;
        }
        if *form != Form::Dictionary && std::mem::discriminant(&other.form) == std::mem::discriminant(form) {
            predictors.push(Predictor::Column(index as u16));
        }
        if !other.form.is_text() {
            predictors.push(Predictor::Keyed(index as u16));
        }
    }
    predictors
}

fn write_odd_runs(raw: &[u8], grid: &Grid, writer: &mut PayloadWriter) {
    let rows_before: Vec<_> = grid.odd_runs.iter().map(|odd| odd.rows_before as i64).collect();
    let lengths: Vec<_> = grid.odd_runs.iter().map(|odd| odd.range.len() as i64).collect();
    let text: Vec<_> = grid.odd_runs.iter().flat_map(|odd| &raw[odd.range.clone()]).copied().collect();
    writer.numbers(&rows_before);
    writer.numbers(&lengths);
    writer.text(&text);
}

/// What a search found.
pub struct TablePlan {
    pub recipes: Vec<Recipe>,
    /// How many digits are left in long fields that are stored as text.
    pub digits_in_text: usize,
}

#[derive(Default)]
pub struct TableEncoder {
    grid: Grid,
    column: ColumnEncoder,
}

impl TableEncoder {
    pub fn detect_shape(&mut self, raw: &[u8]) -> Option<RowShape> {
        self.grid.detect_shape(raw)
    }

    /// Whether nearly all rows of a sample have this shape.
    pub fn is_regular(&mut self, sample: &[u8], shape: RowShape) -> bool {
        self.grid.split(sample, shape);
        // The sample's two edges cut rows, and so make two odd runs in any case.
        self.grid.odd_runs.len() <= 2 + self.grid.rows() / 8
    }

    /// Returns `None` if the sample cannot be encoded by column. `writer` serves as scratch space.
    pub fn search(
        &mut self,
        sample: &[u8],
        shape: RowShape,
        level: u8,
        writer: &mut PayloadWriter,
    ) -> Option<TablePlan> {
        let Self { grid, column } = self;
        grid.split(sample, shape);
        writer.begin(PayloadKind::Columns, level);
        let terminator = absent_byte(sample).filter(|_| grid.rows() > 0)?;
        let mut plan = TablePlan { recipes: Vec::new(), digits_in_text: 0 };
        column.begin(grid.rows());
        for index in 0..shape.columns {
            let mut cheapest = Cheapest::NONE;
            for form in likely_forms(sample, &sample_of(grid.fields(index))) {
                if cheapest.may_be_beaten_in(&form, grid.rows()) {
                    column.read(sample, grid.fields(index), &form, terminator);
                    cheapest.try_recipes(column, &form, &likely_predictors(&form, &plan.recipes), writer);
                }
            }
            let fallback = Recipe { form: Form::Dictionary, predictor: Predictor::Zero, flags_hits: false };
            let recipe = cheapest.recipe.unwrap_or(fallback);
            // Later columns are predicted from the numbers of the form that won.
            column.read(sample, grid.fields(index), &recipe.form, terminator);
            column.keep_numbers();
            let stored_fields = if recipe.form.is_text() { grid.rows() } else { column.literal_count() };
            if column.text.len() > LONG_FIELD_BYTES * stored_fields {
                plan.digits_in_text += column.text.iter().filter(|byte| byte.is_ascii_digit()).count();
            }
            plan.recipes.push(recipe);
        }
        Some(plan)
    }

    /// Returns how many columns' worth of fields were stored as literals, or `None` if no byte value is free to be the
    /// terminator. The caller finishes the payload.
    pub fn write(
        &mut self,
        raw: &[u8],
        shape: RowShape,
        recipes: &[Recipe],
        level: u8,
        writer: &mut PayloadWriter,
    ) -> Option<f32> {
        let Self { grid, column } = self;
        assert_eq!(recipes.len(), shape.columns, "a column without a recipe would be left out");
        let terminator = absent_byte(raw)?;
        grid.split(raw, shape);
        writer.begin(PayloadKind::Columns, level);
        writer.description(&ChunkHeader {
            delimiter: shape.delimiter,
            terminator,
            columns: shape.columns as u32,
            rows: grid.rows() as u32,
            odd_runs: grid.odd_runs.len() as u32,
        });
        write_odd_runs(raw, grid, writer);

        let mut is_reference = vec![false; shape.columns];
        for index in recipes.iter().filter_map(|recipe| recipe.predictor.reference()) {
            is_reference[index] = true;
        }
        let mut literal_columns = 0.0;
        column.begin(grid.rows());
        for (index, recipe) in recipes.iter().enumerate() {
            column.read(raw, grid.fields(index), &recipe.form, terminator);
            literal_columns += column.literal_count() as f32 / grid.rows().max(1) as f32;
            column.write(recipe, is_reference[index], writer);
            if is_reference[index] { column.keep_numbers() } else { column.forget_numbers() }
        }
        Some(literal_columns)
    }
}
