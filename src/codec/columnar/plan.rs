//! Chooses one column's recipe, by trying the likely ones. Touches only memory.

use std::ops::Range;

use super::column::ColumnEncoder;
use super::format::{Affixes, Decimal, Form, Hex, MOST_AFFIX_BYTES, Pattern, Predictor, Recipe, Reduction};
use super::streams::PayloadWriter;

/// A column's spelling is guessed from this many values.
const SAMPLE_VALUES: usize = 100;
/// Simpler recipes are tried first, and a later one has to save this much to replace them.
const MARGIN_PERCENT: usize = 3;
const LONGEST_TIME_ZONE_BYTES: usize = 9;

/// The cheapest recipe so far.
pub struct Cheapest {
    pub recipe: Option<Recipe>,
    pub cost_bytes: usize,
}

impl Cheapest {
    pub const NONE: Self = Self { recipe: None, cost_bytes: usize::MAX };

    pub fn is_beaten_by(&self, cost_bytes: usize) -> bool {
        cost_bytes.saturating_mul(100 + MARGIN_PERCENT) < self.cost_bytes.saturating_mul(100)
    }

    fn consider(&mut self, recipe: Recipe, cost_bytes: usize) {
        if self.is_beaten_by(cost_bytes) {
            *self = Self { recipe: Some(recipe), cost_bytes };
        }
    }

    /// Whether a column of so many rows is worth reading in this form.
    pub fn may_be_beaten_in(&self, form: &Form, rows: usize) -> bool {
        // Text cannot beat a column that already takes under four bits a row.
        !form.is_text() || self.cost_bytes >= rows / 2
    }

    /// Tries the likely recipes on the column that was read last, in `form`.
    pub fn try_recipes(
        &mut self,
        column: &mut ColumnEncoder,
        form: &Form,
        predictors: &[Predictor],
        writer: &mut PayloadWriter,
    ) {
        // A dictionary in which nine values in ten are new is only text with an overhead.
        if *form == Form::Dictionary && column.literal_count() * 10 > column.numbers.len() * 9 {
            return;
        }
        for recipe in likely_recipes(column, form, predictors) {
            let cost_bytes = writer.trial_bytes(|writer| column.write(&recipe, false, writer));
            self.consider(recipe, cost_bytes);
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

/// Some of a column's fields, from which its spelling is guessed.
pub fn sample_of(fields: impl ExactSizeIterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let step = fields.len().div_ceil(SAMPLE_VALUES).max(1);
    fields.step_by(step).collect()
}

/// A hexadecimal spelling that reads at least half of the fields.
pub fn hex_form(raw: &[u8], fields: &[Range<usize>]) -> Option<Form> {
    let values: Vec<_> = fields.iter().map(|field| &raw[field.clone()]).collect();
    let mut affixes = common_affixes(&values, |byte| byte.is_ascii_hexdigit());
    // A label may have digits of its own, as `0x` has.
    let shared = common_affixes(&values, |_| false).prefix;
    affixes.prefix =
        shared[..shared.iter().rposition(|byte| !byte.is_ascii_hexdigit()).map_or(0, |last| last + 1)].into();
    let bodies: Vec<_> = fields.iter().filter_map(|field| affixes.strip(raw, field.clone())).collect();
    let hex = Hex::guess(&bodies.iter().map(|body| &raw[body.clone()]).collect::<Vec<_>>())?;
    let parsed = bodies.into_iter().filter_map(|body| hex.parse(raw, body)).count();
    (parsed * 2 >= fields.len()).then_some(Form::Hex(affixes, hex))
}

/// The forms of format 1 to try on a column of which `fields` are a sample, in order of preference.
pub fn likely_forms(raw: &[u8], fields: &[Range<usize>]) -> Vec<Form> {
    let values: Vec<_> = fields.iter().map(|field| &raw[field.clone()]).collect();
    let mut forms = Vec::from_iter(numeric_form(raw, fields, &values));
    let affixes = common_affixes(&values, |_| false);
    let spaces = values.iter().flat_map(|value| value.iter()).filter(|byte| **byte == b' ').count();
    // Phrases are quicker than text, so they come first and win a tie.
    forms.extend((spaces >= 2 * values.len()).then(|| Form::Phrases(affixes.clone())));
    forms.push(Form::Text(affixes));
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

/// For the column that was read last: the two plain recipes, and the other one with the lowest estimate.
fn likely_recipes(column: &mut ColumnEncoder, form: &Form, predictors: &[Predictor]) -> Vec<Recipe> {
    let plain = |predictor| Recipe { form: form.clone(), predictor, flags_hits: false };
    if form.is_text() {
        return vec![plain(Predictor::Zero)];
    }
    let mut cheapest = Cheapest::NONE;
    let mut reduced = Vec::new();
    for &predictor in predictors {
        let flagging = Recipe { flags_hits: true, ..plain(predictor) };
        column.predict(&flagging);
        // Flags are worth trying only if more than a fifth of the guesses are right.
        if column.errors.len() * 5 < column.hits.len() * 4 {
            cheapest.consider(flagging, estimated_bytes(column, &mut reduced));
        }
        if !form.has_names() {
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
