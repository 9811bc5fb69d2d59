//! Chooses each column's recipe, left to right, by trying the likely ones.

use std::cmp::Reverse;
use std::ops::Range;

use super::column::{MOST_AFFIX_BYTES, Workspace};
use super::format::{Affixes, Decimal, Form, Pattern, Predictor, Recipe, Scale};
use super::split::Table;
use super::streams::Writer;

/// How many values a column's spelling is guessed from.
const SAMPLE_VALUES: usize = 100;
/// How many earlier columns are tried as predictors: the nearest, and the table's first two.
const NEIGHBOURS: usize = 5;
/// A costlier predictor has to save this share, in percent.
const MARGIN_PERCENT: usize = 3;

/// The longest run that nine in ten of the values begin with, stopping where `is_body` says.
fn common_run(values: &[&[u8]], byte_at: impl Fn(&[u8], usize) -> Option<u8>, is_body: impl Fn(u8) -> bool) -> Vec<u8> {
    let (mut sharing, mut run) = (values.to_vec(), Vec::new());
    while run.len() < MOST_AFFIX_BYTES {
        let mut bytes: Vec<_> = sharing.iter().filter_map(|value| byte_at(value, run.len())).collect();
        bytes.sort_unstable();
        let Some(&byte) = bytes.get(bytes.len() / 2).filter(|byte| !is_body(**byte)) else { break };
        sharing.retain(|value| byte_at(value, run.len()) == Some(byte));
        if sharing.len() * 10 < values.len() * 9 {
            break;
        }
        run.push(byte);
    }
    run
}

fn affixes_of(values: &[&[u8]], is_body: impl Fn(u8) -> bool) -> Affixes {
    let prefix = common_run(values, |value, index| value.get(index).copied(), &is_body);
    let rest: Vec<_> = values.iter().filter_map(|value| value.strip_prefix(&prefix[..])).collect();
    let mut suffix = common_run(&rest, |value, index| value.iter().nth_back(index).copied(), &is_body);
    suffix.reverse();
    Affixes { prefix, suffix }
}

fn likely_forms(raw: &[u8], fields: &[Range<usize>]) -> Vec<Form> {
    let values: Vec<_> = fields.iter().map(|field| &raw[field.clone()]).collect();
    let mut forms = vec![Form::Dictionary, Form::Text(affixes_of(&values, |_| false))];
    // NULLs and blanks have no say in how the numbers are written.
    let numeric: Vec<_> = values.iter().copied().filter(|value| value.iter().any(u8::is_ascii_digit)).collect();
    let mut affixes = affixes_of(&numeric, |byte| byte.is_ascii_digit());
    // A time zone has digits, and is still the same in every row.
    let tail = affixes_of(&numeric, |_| false).suffix;
    if let Some(zone) = tail.iter().position(|byte| b" +-".contains(byte)).filter(|_| numeric[0].contains(&b':'))
        && tail.len() - zone <= 9
    {
        affixes.suffix = tail[zone..].into();
    }
    let bodies: Vec<_> = fields.iter().filter_map(|field| affixes.strip(raw, field.clone())).collect();
    let texts: Vec<_> = bodies.iter().map(|body| &raw[body.clone()]).collect();
    let is_common = |count: usize| count > 0 && count * 2 >= numeric.len();
    // A literal costs about as much as eight more digits of scale cost a number.
    let score = |decimal: &Decimal| {
        let parsed: Vec<_> = bodies.iter().filter_map(|body| decimal.parse(raw, body.clone())).collect();
        is_common(parsed.len()).then(|| Reverse((bodies.len() - parsed.len()) * 8 + bodies.len() * decimal.scale()))
    };
    let decimal = Decimal::guesses(&texts)
        .into_iter()
        .filter_map(|decimal| Some((score(&decimal)?, decimal)))
        .rev()
        .max_by_key(|(score, _)| *score);
    let pattern = Pattern::guess(&texts).filter(|pattern| {
        decimal.is_none() && is_common(bodies.iter().filter_map(|body| pattern.parse(raw, body.clone())).count())
    });
    forms.extend(
        decimal
            .map(|(_, decimal)| Form::Decimal(affixes.clone(), decimal))
            .or(pattern.map(|pattern| Form::Pattern(affixes, pattern))),
    );
    forms.reverse();
    forms
}

fn entropy_bytes(digits: impl Iterator<Item = u8>) -> f32 {
    let mut counts = [0u32; 256];
    digits.for_each(|digit| counts[usize::from(digit)] += 1);
    let weigh = |count: u32| if count < 2 { 0.0 } else { count as f32 * (count as f32).log2() };
    let bits = weigh(counts.iter().sum()) - counts.iter().map(|&count| weigh(count)).sum::<f32>();
    // Each symbol also takes room in the coder's table.
    bits / 8.0 + counts.iter().filter(|&&count| count > 0).count() as f32 / 4.0
}

/// What the numbers that were predicted last would take, without regard to their order.
fn estimate(workspace: &Workspace, reduced: &mut Vec<u64>) -> usize {
    let scale = Scale::of(&workspace.errors);
    scale.reduce(&workspace.errors, reduced);
    let planes = scale.planes().map(|(shift, _)| entropy_bytes(reduced.iter().map(|number| (number >> shift) as u8)));
    (planes.sum::<f32>() + entropy_bytes(workspace.hits.iter().copied())) as usize
}

/// The plain recipes, and the most promising of those that use another column.
fn likely_recipes(workspace: &mut Workspace, column: usize, form: &Form, earlier: &[Recipe]) -> Vec<Recipe> {
    let recipe = |predictor, marks_hits| Recipe { form: form.clone(), predictor, marks_hits };
    let is_dictionary = *form == Form::Dictionary;
    if matches!(form, Form::Text(_)) {
        return vec![recipe(Predictor::Zero, false)];
    }
    let mut predictors = vec![Predictor::Previous];
    for (index, other) in earlier.iter().enumerate().filter(|(index, _)| *index < 2 || index + NEIGHBOURS >= column) {
        let is_alike = !is_dictionary && std::mem::discriminant(&other.form) == std::mem::discriminant(form);
        predictors.extend(is_alike.then_some(Predictor::Column(index as u16)));
        predictors.extend((!matches!(other.form, Form::Text(_))).then_some(Predictor::Keyed(index as u16)));
    }
    let (mut best, mut reduced): (Option<(usize, Recipe)>, _) = (None, Vec::new());
    for predictor in predictors {
        for marks_hits in [true, false] {
            let candidate = recipe(predictor, marks_hits);
            workspace.predict(&candidate);
            let has_hits = workspace.errors.len() * 5 < workspace.hits.len() * 4;
            if marks_hits && !has_hits {
                if is_dictionary { break } else { continue }
            }
            let cost = estimate(workspace, &mut reduced);
            if best.as_ref().is_none_or(|(least, _)| cost * (100 + MARGIN_PERCENT) < least * 100) {
                best = Some((cost, candidate));
            }
            if is_dictionary {
                break;
            }
        }
    }
    let mut recipes = vec![recipe(Predictor::Zero, false), recipe(Predictor::Previous, false)];
    recipes.extend(best.map(|(_, best)| best).filter(|best| best.marks_hits || best.predictor != Predictor::Previous));
    recipes
}

pub fn search(
    raw: &[u8],
    table: &Table,
    columns: usize,
    terminator: u8,
    workspace: &mut Workspace,
    writer: &mut Writer,
) -> Vec<Recipe> {
    let (rows, mut chosen) = (table.rows(), Vec::new());
    workspace.begin(rows);
    for column in 0..columns {
        let fields: Vec<_> = table.column(column).step_by(rows.div_ceil(SAMPLE_VALUES)).collect();
        let mut best = (usize::MAX, Recipe { form: Form::Dictionary, predictor: Predictor::Zero, marks_hits: false });
        for form in likely_forms(raw, &fields) {
            // Text cannot beat a column that already takes under four bits a row.
            if matches!(form, Form::Text(_)) && best.0 < rows / 2 {
                continue;
            }
            workspace.read(raw, table, column, &form, terminator);
            if form == Form::Dictionary && workspace.literals() * 10 > rows * 9 {
                continue;
            }
            for recipe in likely_recipes(workspace, column, &form, &chosen) {
                let cost = writer.cost_of(|writer| workspace.write(&recipe, false, writer));
                if cost.saturating_mul(100 + MARGIN_PERCENT) < best.0.saturating_mul(100) {
                    best = (cost, recipe);
                }
            }
        }
        // Later columns are predicted from the numbers of the form that won.
        workspace.read(raw, table, column, &best.1.form, terminator);
        workspace.next_column(true);
        chosen.push(best.1);
    }
    chosen
}
