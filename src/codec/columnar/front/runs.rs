//! Cuts values that are variables already, and still have fixed parts. Touches only memory.

use std::ops::Range;

use super::cuts::{Role, Span, Value};
use super::keys::mix;
use crate::codec::columnar::hex::MOST_HEX_DIGITS;

/// A shorter run of hexadecimal digits is likely to be part of a word.
const FEWEST_HEX_DIGITS: usize = 4;
/// Longer binary values are not taken for structures.
const LONGEST_STRUCTURE_BYTES: usize = 256;
const FEWEST_STRUCTURES: usize = 32;
const MOST_STRUCTURE_LENGTHS: usize = 8;
const WIDEST_NUMBER_BYTES: usize = 8;

/// Calls `visit` for each longest run of offsets that are `is_inside`.
#[inline(always)]
fn each_run(range: Range<usize>, is_inside: impl Fn(usize) -> bool, mut visit: impl FnMut(Range<usize>)) {
    let mut at = range.start;
    while at < range.end {
        let start = at;
        while at < range.end && is_inside(at) {
            at += 1;
        }
        if at > start {
            visit(start..at);
        }
        at += 1;
    }
}

fn pieces_of(run: Range<usize>, most_bytes: usize) -> impl Iterator<Item = Range<usize>> {
    run.clone().step_by(most_bytes).map(move |start| start..run.end.min(start + most_bytes))
}

/// The variables are runs of digits and the points between them, as in `10.0.0.7:5432` or `worker-12`.
#[inline(always)]
pub fn cut_digits(value: &mut Value<'_>) {
    let &mut Value { raw, start, end, .. } = value;
    let is_digit = |at: usize| raw[at].is_ascii_digit();
    let is_inside = |at| is_digit(at) || (raw[at] == b'.' && at > start && is_digit(at - 1) && is_digit(at + 1));
    each_run(start..end, is_inside, |run| value.variable(run, Role::in_table(0)));
}

/// The variables are runs of hexadecimal digits, in pieces that fit a number.
#[inline(always)]
pub fn cut_hex(value: &mut Value<'_>) {
    let &mut Value { raw, start, end, .. } = value;
    each_run(
        start..end,
        |at| raw[at].is_ascii_hexdigit(),
        |run| {
            if run.len() >= FEWEST_HEX_DIGITS {
                pieces_of(run, MOST_HEX_DIGITS).for_each(|piece| value.variable(piece, Role::in_table(0)));
            }
        },
    );
}

type Field = (Range<usize>, Role);

/// Finds the fields of binary structures. A number's upper bytes seldom change, so they show where it ends.
pub struct VaryingBytes {
    /// For each length that is common, where values of that length differ.
    fields: Vec<Option<Vec<Field>>>,
}

impl VaryingBytes {
    pub fn of(raw: &[u8], values: &[Span]) -> Self {
        let mut by_length = vec![Vec::new(); LONGEST_STRUCTURE_BYTES + 1];
        for value in values.iter().map(|value| &raw[value.range()]) {
            by_length.get_mut(value.len()).into_iter().for_each(|same| same.push(value));
        }
        let mut fields = vec![None; by_length.len()];
        by_length.retain(|same| same.len() >= FEWEST_STRUCTURES.max(values.len() / (2 * MOST_STRUCTURE_LENGTHS)));
        for same in by_length {
            let length = same[0].len();
            let mut differences = vec![0; length];
            for value in &same {
                for (difference, (one, other)) in differences.iter_mut().zip(value.iter().zip(same[0])) {
                    *difference |= one ^ other;
                }
            }
            let found = fields[length].insert(Vec::new());
            each_run(
                0..length,
                |at| differences[at] != 0,
                |run| {
                    found.extend(
                        pieces_of(run, WIDEST_NUMBER_BYTES)
                            .map(|piece| (piece.clone(), Role::named(mix((length, piece))))),
                    );
                },
            );
        }
        Self { fields }
    }

    #[inline(always)]
    pub fn cut(&self, value: &mut Value<'_>) {
        let &mut Value { start, end, .. } = value;
        match self.fields.get(end - start) {
            Some(Some(fields)) => {
                fields.iter().for_each(|(field, role)| value.variable(start + field.start..start + field.end, *role))
            }
            _ => value.variable(start..end, Role::named(0)),
        }
    }
}
