//! A grammar of the shapes that values have, and the properties that must hold for all of them. Touches only
//! memory.
//!
//! ```text
//! value  = text, sign, body, text
//! body   = number | number separator body | date | date separator body
//! date   = three numbers in a calendar's ranges, in any order and with any separators
//! number = a range, a style, and a way of going from row to row
//! ```

use std::ops::RangeInclusive;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::decimal::PRINT_BYTES;
use super::format::{Decimal, Group, Pattern};
use super::scan::SLACK_BYTES;
use super::streams::PayloadWriter;
use super::table::{TableDecoder, TableEncoder};

const YEARS: [RangeInclusive<u64>; 3] = [1000..=9999, 1990..=2030, 0..=99];
const MONTHS: [RangeInclusive<u64>; 2] = [1..=12, 0..=12];
const DAYS: [RangeInclusive<u64>; 3] = [1..=31, 1..=4, 0..=31];
const OTHER_RANGES: [RangeInclusive<u64>; 9] =
    [0..=1, 0..=9, 0..=23, 0..=60, 0..=255, 0..=999_999, 0..=999_999_999, 99_999_990..=100_000_010, 0..=u64::MAX];

#[derive(Clone, Copy, Debug)]
enum DigitStyle {
    Shortest,
    /// Padded with zeros to the width of the range's end.
    Padded,
    /// Padded, and then without its last zeros.
    Fraction,
    /// Any of the other styles, changing from row to row.
    Mixed,
}

#[derive(Clone, Debug)]
struct Number {
    /// The byte before the number, which a value's first number leaves out.
    separator: char,
    range: RangeInclusive<u64>,
    style: DigitStyle,
    /// The number counts up after so many rows. With 0 it is random.
    rows_per_step: u64,
}

impl Number {
    fn text(&self, row: u64, random: &mut fastrand::Rng) -> String {
        let count = (self.range.end() - self.range.start()).saturating_add(1);
        let value = match row.checked_div(self.rows_per_step) {
            Some(steps) => self.range.start() + steps % count,
            None => random.u64(self.range.clone()),
        };
        let padded = format!("{value:0width$}", width = self.range.end().to_string().len());
        let style = match self.style {
            DigitStyle::Mixed => [DigitStyle::Shortest, DigitStyle::Padded, DigitStyle::Fraction][random.usize(..3)],
            fixed => fixed,
        };
        match style {
            DigitStyle::Shortest | DigitStyle::Mixed => value.to_string(),
            DigitStyle::Padded => padded,
            DigitStyle::Fraction => padded[..padded.trim_end_matches('0').len().max(1)].into(),
        }
    }
}

#[derive(Clone, Debug)]
struct ValueShape {
    prefix: &'static str,
    is_signed: bool,
    numbers: Vec<Number>,
    suffix: &'static str,
}

impl ValueShape {
    fn body(&self, row: u64, random: &mut fastrand::Rng) -> String {
        let mut text = String::from(if self.is_signed && random.bool() { "-" } else { "" });
        for (index, number) in self.numbers.iter().enumerate() {
            if index > 0 {
                text.push(number.separator);
            }
            text += &number.text(row, random);
        }
        text
    }

    fn value(&self, row: u64, random: &mut fastrand::Rng) -> String {
        [self.prefix, &self.body(row, random), self.suffix].concat()
    }
}

fn number_in(ranges: Vec<RangeInclusive<u64>>) -> impl Strategy<Value = Number> {
    let separators = prop_oneof![2 => select(&[':', '.'][..]), 1 => select(&['-', '/', ',', ' ', 'T', '\0'][..])];
    let styles = select(&[DigitStyle::Shortest, DigitStyle::Padded, DigitStyle::Fraction, DigitStyle::Mixed][..]);
    (separators, select(ranges), styles, select(&[0, 0, 1, 7, 100][..]))
        .prop_map(|(separator, range, style, rows_per_step)| Number { separator, range, style, rows_per_step })
}

fn shapes() -> impl Strategy<Value = ValueShape> {
    let any_number = || number_in([&YEARS[..], &MONTHS, &DAYS, &OTHER_RANGES].concat());
    let calendar = || vec![number_in(YEARS.into()), number_in(MONTHS.into()), number_in(DAYS.into())];
    let date = prop_oneof![calendar(), calendar().prop_shuffle()];
    let body = prop_oneof![
        vec(any_number(), 1..=2),
        vec(any_number(), 3..=10),
        (date, vec(any_number(), 0..=4)).prop_map(|(date, rest)| [date, rest].concat()),
    ];
    let prefixes = select(&["", "", "", "\"", "v", "Clerk#", "+", "."][..]);
    let suffixes = select(&["", "", "", "\"", "Z", "+00", " -0800", "%", "\r", "."][..]);
    (prefixes, prop::bool::weighted(0.15), body, suffixes).prop_map(|(prefix, is_signed, numbers, suffix)| ValueShape {
        prefix,
        is_signed,
        numbers,
        suffix,
    })
}

/// Values of the shape, and as many that miss it by one byte.
fn bodies_and_near_misses(shape: &ValueShape, random: &mut fastrand::Rng) -> [Vec<Vec<u8>>; 2] {
    let bodies: Vec<_> = (0..40).map(|row| shape.body(row, random).into_bytes()).collect();
    let mut misses = bodies.clone();
    for miss in &mut misses {
        let place = random.usize(..miss.len());
        let byte = b"0019-.:\0"[random.usize(..8)];
        match random.u8(..4) {
            0 => miss[place] = byte,
            1 => miss.insert(place, byte),
            2 => miss.push(byte),
            _ => {
                miss.remove(place);
            }
        }
    }
    [bodies, misses]
}

/// Fails if `parse` takes the text for a number that `print` spells otherwise.
fn check_exact(
    text: &[u8],
    parse: impl Fn(&[u8], std::ops::Range<usize>) -> Option<i64>,
    print: impl Fn(i64, &mut [u8; PRINT_BYTES]) -> usize,
) -> Result<(), TestCaseError> {
    // Digits follow, so that a parser which looks past its field is caught.
    if let Some(number) = parse(&[text, &[b'1'; SLACK_BYTES]].concat(), 0..text.len()) {
        let mut printed = [0; PRINT_BYTES];
        let length = print(number, &mut printed);
        prop_assert_eq!(String::from_utf8_lossy(&printed[..length]), String::from_utf8_lossy(text));
    }
    Ok(())
}

fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(cases(4000))]

    #[test]
    fn whatever_a_guessed_form_reads_it_prints_again(shape in shapes(), seed: u64) {
        let [bodies, misses] = bodies_and_near_misses(&shape, &mut fastrand::Rng::with_seed(seed));
        let sample: Vec<_> = bodies.iter().map(Vec::as_slice).collect();
        let pattern = Pattern::guess(&sample);
        let decimals = Decimal::guesses(&sample);
        for text in bodies.iter().chain(&misses) {
            if let Some(pattern) = &pattern {
                check_exact(text, |raw, field| pattern.parse(raw, field), |number, out| pattern.print(number, out))?;
            }
            for decimal in &decimals {
                check_exact(text, |raw, field| decimal.parse(raw, field), |number, out| decimal.print(number, out))?;
            }
        }
    }

    /// The property must hold for any bounds that a later guess may choose, not only for today's guesses.
    #[test]
    fn whatever_any_sane_group_reads_it_prints_again(
        (least_digits, most_digits) in (1..=3u8, 1..=3u8),
        is_trimmed: bool,
        least in 0..20u16,
        radix in 1..100u32,
        text in vec(b'0'..=b'3', 1..=3),
    ) {
        let group = Group { least_digits, most_digits, is_trimmed, least, radix, weight: 1, separator: 0 };
        let pattern = Pattern { groups: vec![group] };
        if pattern.is_sane() {
            check_exact(&text, |raw, field| pattern.parse(raw, field), |number, out| pattern.print(number, out))?;
        }
    }
}

/// The first table's recipes take a second table too, so that they meet values that they were not made for.
#[test]
fn tables_of_any_shapes_come_back_exactly() {
    let pairs = (vec((shapes(), shapes()), 1..6), any::<u64>());
    let outcome = proptest::test_runner::TestRunner::new(cases(400)).run(&pairs, |(columns, seed)| {
        let mut random = fastrand::Rng::with_seed(seed);
        let (first, second): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let tables = [first, second].map(|shapes| {
            let line = |row| {
                let values: Vec<_> = shapes.iter().map(|shape| shape.value(row, &mut random)).collect();
                format!("{row}|{}|AIR|n\n", values.join("|"))
            };
            (0..400).map(line).collect::<String>().into_bytes()
        });
        let mut encoder = TableEncoder::default();
        let mut writer = PayloadWriter::default();
        let shape =
            encoder.detect_shape(&tables[0]).ok_or_else(|| TestCaseError::reject("stray quotes join its rows"))?;
        let recipes = encoder.search(&tables[0], shape, 1, &mut writer).unwrap().recipes;
        for raw in tables {
            encoder.write(&raw, shape, &recipes, 1, &mut writer).unwrap();
            let mut back = vec![0; raw.len()];
            prop_assert_eq!(TableDecoder::default().decode(writer.finish().unwrap(), &mut back), Some(raw.len()));
            prop_assert!(back == raw);
        }
        Ok(())
    });
    outcome.unwrap();
}
