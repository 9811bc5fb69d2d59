//! Chooses each column's recipe, left to right, by trying the likely ones. Touches only memory.

use std::ops::Range;

use super::column::ColumnEncoder;
use super::format::{Affixes, Decimal, Form, MOST_AFFIX_BYTES, Pattern, Predictor, Recipe, Reduction};
use super::split::Grid;
use super::streams::PayloadWriter;

/// A column's spelling is guessed from this many values.
const SAMPLE_VALUES: usize = 100;
/// A column may be predicted from so many of the row's first columns, and from so many of the nearest.
const LEADING_REFERENCES: usize = 2;
const NEAREST_REFERENCES: usize = 5;
/// Simpler recipes are tried first, and a later one has to save this much to replace them.
const MARGIN_PERCENT: usize = 3;
const LONGEST_TIME_ZONE_BYTES: usize = 9;

/// The cheapest recipe so far.
struct Cheapest {
    recipe: Option<Recipe>,
    cost_bytes: usize,
}

impl Cheapest {
    const NONE: Self = Self { recipe: None, cost_bytes: usize::MAX };

    fn consider(&mut self, recipe: Recipe, cost_bytes: usize) {
        if cost_bytes.saturating_mul(100 + MARGIN_PERCENT) < self.cost_bytes.saturating_mul(100) {
            *self = Self { recipe: Some(recipe), cost_bytes };
        }
    }
}

/// The longest text that nine in ten of the values begin with, up to the first byte that `is_body`. `byte_at` decides
/// from which end a value is read.
fn common_affix(
    values: &[&[u8]],
    byte_at: impl Fn(&[u8], usize) -> Option<u8>,
    is_body: impl Fn(u8) -> bool,
) -> Vec<u8> {
    let mut sharing = values.to_vec();
    let mut affix = Vec::new();
    while affix.len() < MOST_AFFIX_BYTES {
        let mut bytes: Vec<_> = sharing.iter().filter_map(|value| byte_at(value, affix.len())).collect();
        bytes.sort_unstable();
        // A byte that most values have is their median.
        let Some(&byte) = bytes.get(bytes.len() / 2).filter(|byte| !is_body(**byte)) else { break };
        sharing.retain(|value| byte_at(value, affix.len()) == Some(byte));
        if sharing.len() * 10 < values.len() * 9 {
            break;
        }
        affix.push(byte);
    }
    affix
}

fn common_affixes(values: &[&[u8]], is_body: impl Fn(u8) -> bool) -> Affixes {
    let prefix = common_affix(values, |value, index| value.get(index).copied(), &is_body);
    let rest: Vec<_> = values.iter().filter_map(|value| value.strip_prefix(&prefix[..])).collect();
    let mut suffix = common_affix(&rest, |value, index| value.iter().nth_back(index).copied(), &is_body);
    suffix.reverse();
    Affixes { prefix, suffix }
}

/// The affixes of values that hold numbers. They stop at the first digit, except for a time zone, which has digits and
/// is still the same in every row.
fn affixes_around_numbers(values: &[&[u8]]) -> Affixes {
    let mut affixes = common_affixes(values, |byte| byte.is_ascii_digit());
    let tail = common_affixes(values, |_| false).suffix;
    if let Some(zone_start) = tail.iter().position(|byte| b" +-".contains(byte))
        && values[0].contains(&b':')
        && tail.len() - zone_start <= LONGEST_TIME_ZONE_BYTES
    {
        affixes.suffix = tail[zone_start..].into();
    }
    affixes
}

/// The cheapest decimal spelling, or else a pattern, that reads at least half of the fields with digits.
fn numeric_form(raw: &[u8], fields: &[Range<usize>], values: &[&[u8]]) -> Option<Form> {
    // NULLs and blanks have no say in how the numbers are written.
    let numeric: Vec<_> = values.iter().copied().filter(|value| value.iter().any(u8::is_ascii_digit)).collect();
    let is_enough = |parsed: usize| parsed > 0 && parsed * 2 >= numeric.len();
    let affixes = affixes_around_numbers(&numeric);
    let bodies: Vec<_> = fields.iter().filter_map(|field| affixes.strip(raw, field.clone())).collect();
    let texts: Vec<_> = bodies.iter().map(|body| &raw[body.clone()]).collect();

    let mut best = None;
    let mut least_cost = usize::MAX;
    for decimal in Decimal::guesses(&texts) {
        let parsed = bodies.iter().filter_map(|body| decimal.parse(raw, body.clone())).count();
        // A literal costs about as much as eight more digits of scale cost a number.
        let cost = (bodies.len() - parsed) * 8 + bodies.len() * usize::from(decimal.scale);
        if is_enough(parsed) && cost < least_cost {
            best = Some(decimal);
            least_cost = cost;
        }
    }
    if let Some(decimal) = best {
        return Some(Form::Decimal(affixes, decimal));
    }
    let pattern = Pattern::guess(&texts)?;
    let parsed = bodies.iter().filter_map(|body| pattern.parse(raw, body.clone())).count();
    is_enough(parsed).then_some(Form::Pattern(affixes, pattern))
}

/// The forms to try on a column of which `fields` are a sample, in order of preference.
fn likely_forms(raw: &[u8], fields: &[Range<usize>]) -> Vec<Form> {
    let values: Vec<_> = fields.iter().map(|field| &raw[field.clone()]).collect();
    let mut forms = Vec::from_iter(numeric_form(raw, fields, &values));
    forms.push(Form::Text(common_affixes(&values, |_| false)));
    forms.push(Form::Dictionary);
    forms
}

fn entropy_bytes(symbols: impl Iterator<Item = u8>) -> f32 {
    let mut counts = [0u32; 256];
    for symbol in symbols {
        counts[usize::from(symbol)] += 1;
    }
    let weigh = |count: u32| if count < 2 { 0.0 } else { count as f32 * (count as f32).log2() };
    let bits = weigh(counts.iter().sum()) - counts.iter().map(|&count| weigh(count)).sum::<f32>();
    // Each distinct symbol also takes room in the entropy coder's header.
    bits / 8.0 + counts.iter().filter(|&&count| count > 0).count() as f32 / 4.0
}

/// Estimates what the latest prediction would take, without regard to order, and without running zstd.
fn estimated_bytes(column: &ColumnEncoder, reduced: &mut Vec<u64>) -> usize {
    let reduction = Reduction::of(&column.errors);
    reduction.reduce(&column.errors, reduced);
    let planes =
        reduction.planes().map(|plane| entropy_bytes(reduced.iter().map(|number| (number >> plane.shift_bits) as u8)));
    (planes.sum::<f32>() + entropy_bytes(column.hits.iter().copied())) as usize
}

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
        if !matches!(other.form, Form::Text(_)) {
            predictors.push(Predictor::Keyed(index as u16));
        }
    }
    predictors
}

/// For the column that was read last: the two plain recipes, and the other one with the lowest estimate.
fn likely_recipes(column: &mut ColumnEncoder, form: &Form, earlier: &[Recipe]) -> Vec<Recipe> {
    let plain = |predictor| Recipe { form: form.clone(), predictor, flags_hits: false };
    if matches!(form, Form::Text(_)) {
        return vec![plain(Predictor::Zero)];
    }
    let mut cheapest = Cheapest::NONE;
    let mut reduced = Vec::new();
    for predictor in likely_predictors(form, earlier) {
        let flagging = Recipe { flags_hits: true, ..plain(predictor) };
        column.predict(&flagging);
        // Flags are worth trying only if more than a fifth of the guesses are right.
        if column.errors.len() * 5 < column.hits.len() * 4 {
            cheapest.consider(flagging, estimated_bytes(column, &mut reduced));
        }
        // A dictionary's numbers are only names, so a guess that is merely near is of no use.
        if *form != Form::Dictionary {
            let subtracting = plain(predictor);
            column.predict(&subtracting);
            cheapest.consider(subtracting, estimated_bytes(column, &mut reduced));
        }
    }
    let mut recipes = vec![plain(Predictor::Zero), plain(Predictor::Previous)];
    if let Some(recipe) = cheapest.recipe
        && (recipe.flags_hits || recipe.predictor != Predictor::Previous)
    {
        recipes.push(recipe);
    }
    recipes
}

/// Returns a recipe for each column of `grid`, which must have a row. `column` and `writer` serve as scratch space.
pub fn choose_recipes(
    raw: &[u8],
    grid: &Grid,
    columns: usize,
    terminator: u8,
    column: &mut ColumnEncoder,
    writer: &mut PayloadWriter,
) -> Vec<Recipe> {
    let rows = grid.rows();
    let mut chosen = Vec::new();
    column.begin(rows);
    for index in 0..columns {
        let sample: Vec<_> = grid.fields(index).step_by(rows.div_ceil(SAMPLE_VALUES)).collect();
        let mut cheapest = Cheapest::NONE;
        for form in likely_forms(raw, &sample) {
            // Text cannot beat a column that already takes under four bits a row.
            if matches!(form, Form::Text(_)) && cheapest.cost_bytes < rows / 2 {
                continue;
            }
            column.read(raw, grid, index, &form, terminator);
            // A dictionary in which nine values in ten are new is only text with an overhead.
            if form == Form::Dictionary && column.literal_count() * 10 > rows * 9 {
                continue;
            }
            for recipe in likely_recipes(column, &form, &chosen) {
                let cost_bytes = writer.trial_bytes(|writer| column.write(&recipe, false, writer));
                cheapest.consider(recipe, cost_bytes);
            }
        }
        let fallback = Recipe { form: Form::Dictionary, predictor: Predictor::Zero, flags_hits: false };
        let recipe = cheapest.recipe.unwrap_or(fallback);
        // Later columns are predicted from the numbers of the form that won.
        column.read(raw, grid, index, &recipe.form, terminator);
        column.keep_numbers();
        chosen.push(recipe);
    }
    chosen
}
