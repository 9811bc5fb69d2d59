//! Guesses, parses and prints values that are groups of digits between single separators: dates, times, addresses,
//! phone numbers. Touches only memory.
//!
//! The groups are the digits of one mixed-radix number, so that neighbouring moments are
//! neighbouring numbers. Every month has 31 days, which needs no calendar and admits February 30.

use std::ops::Range;

use super::decimal::{POWERS, PRINT_BYTES, parse_digits, print_digits};
use super::format::{Group, Pattern};

const MOST_GROUPS: usize = 9;
const MOST_GROUP_DIGITS: usize = 9;
/// A group is printed in whole words, which need room after the value.
const LONGEST_VALUE_BYTES: usize = PRINT_BYTES - 24;

/// A value, cut into its groups of digits and the single bytes between them.
struct Dissected<'a> {
    groups: Vec<&'a [u8]>,
    separators: Vec<u8>,
}

fn dissect(value: &[u8]) -> Option<Dissected<'_>> {
    let groups: Vec<_> = value.split(|byte| !byte.is_ascii_digit()).collect();
    let fits = (2..=MOST_GROUPS).contains(&groups.len())
        && groups.iter().all(|digits| (1..=MOST_GROUP_DIGITS).contains(&digits.len()));
    if !fits {
        return None;
    }
    Some(Dissected { groups, separators: value.iter().copied().filter(|byte| !byte.is_ascii_digit()).collect() })
}

/// Which groups hold the parts of a date.
#[derive(Clone, Copy)]
struct DateOrder {
    year: usize,
    month: usize,
    day: usize,
}

const YEAR_FIRST: DateOrder = DateOrder { year: 0, month: 1, day: 2 };
const MONTH_FIRST: DateOrder = DateOrder { year: 2, month: 0, day: 1 };
const DAY_FIRST: DateOrder = DateOrder { year: 2, month: 1, day: 0 };
/// The hour follows the three groups of a date.
const HOUR_GROUP: usize = 3;

/// A pattern in the making. It has at least two groups, which lack their weights.
struct PatternDraft {
    groups: Vec<Group>,
    /// For each group, the largest number that a sample shows in it.
    largest: Vec<u32>,
}

impl PatternDraft {
    /// Gives each group every number that its digits can show. The samples must all have the same separators.
    fn from_samples(samples: &[Dissected<'_>]) -> Option<Self> {
        let separators = &samples.first()?.separators;
        let number_of = |digits: &[u8]| digits.iter().fold(0, |number, digit| number * 10 + u32::from(digit - b'0'));
        let mut draft = Self { groups: Vec::new(), largest: Vec::new() };
        for index in 0..=separators.len() {
            let shown = || samples.iter().map(|sample| sample.groups[index]);
            let shortest = shown().map(<[u8]>::len).min()?;
            // A sample of single digits does not promise that there will never be two.
            let longest = shown().map(<[u8]>::len).max()?.max(2);
            let is_trimmed = shortest < longest && separators[..index].ends_with(b":.");
            draft.largest.push(shown().map(number_of).max()?);
            draft.groups.push(Group {
                least_digits: if is_trimmed { 1 } else { shortest as u8 },
                most_digits: longest as u8,
                is_trimmed,
                least: 0,
                radix: POWERS[longest] as u32,
                weight: 0,
                separator: separators.get(index).copied().unwrap_or(0),
            });
        }
        Some(draft)
    }

    fn is_two_digits_up_to(&self, index: usize, most: u32) -> bool {
        self.groups.get(index).is_some_and(|group| group.most_digits == 2 && self.largest[index] <= most)
    }

    fn may_be_year(&self, index: usize) -> bool {
        let Some(group) = self.groups.get(index) else { return false };
        let has_four_digits = group.least_digits == 4 && group.most_digits == 4;
        let ends_slashed_date = index == 2 && group.separator != b':' && self.groups[0].separator == b'/';
        has_four_digits || ends_slashed_date
    }

    fn find_date(&self) -> Option<DateOrder> {
        // Dates with points put the day first by custom.
        let orders: &[DateOrder] = match self.groups[0].separator {
            b'.' => &[YEAR_FIRST, DAY_FIRST],
            _ => &[YEAR_FIRST, MONTH_FIRST, DAY_FIRST],
        };
        orders.iter().copied().find(|date| {
            self.may_be_year(date.year)
                && self.is_two_digits_up_to(date.month, 12)
                && self.is_two_digits_up_to(date.day, 31)
        })
    }

    fn narrow(&mut self, index: usize, least: u16, radix: u32) {
        self.groups[index].least = least;
        self.groups[index].radix = radix;
    }

    /// Narrows minutes and seconds to 60 values, and an hour that follows a date to 24.
    fn narrow_clock(&mut self, date: Option<DateOrder>) {
        let is_sixtieth =
            |&index: &usize| self.groups[index - 1].separator == b':' && self.is_two_digits_up_to(index, 59);
        let sixtieths: Vec<_> = (1..self.groups.len()).filter(is_sixtieth).collect();
        if date.is_some() && sixtieths.first() == Some(&(HOUR_GROUP + 1)) && self.is_two_digits_up_to(HOUR_GROUP, 23) {
            self.narrow(HOUR_GROUP, 0, 24);
        }
        for index in sixtieths {
            self.narrow(index, 0, 60);
        }
    }

    fn narrow_date(&mut self, date: DateOrder) {
        let has_nanoseconds = self.groups.iter().any(|group| group.most_digits > 6);
        if has_nanoseconds {
            // Only so many years of nanoseconds fit 64 bits.
            self.narrow(date.year, 1700, 500);
        }
        self.narrow(date.month, 1, 12);
        self.narrow(date.day, 1, 31);
        // In `2024:3.1` the separators are those of a time, but the last group is no fraction.
        self.groups[date.day].is_trimmed = false;
    }

    /// Weighs the groups from left to right, except that a date goes from year to day. Returns `None` if the values do
    /// not fit 64 bits.
    fn weigh(mut self, date: Option<DateOrder>) -> Option<Pattern> {
        let mut heaviest_first: Vec<_> = (0..self.groups.len()).collect();
        if let Some(DateOrder { year, month, day }) = date {
            heaviest_first[..3].copy_from_slice(&[year, month, day]);
        }
        let mut weight = 1u64;
        for index in heaviest_first.into_iter().rev() {
            self.groups[index].weight = weight;
            weight = weight.checked_mul(self.groups[index].radix.into())?;
        }
        Some(Pattern { groups: self.groups })
    }
}

impl Group {
    fn is_sane(&self) -> bool {
        let most_digits = usize::from(self.most_digits);
        (1..=self.most_digits).contains(&self.least_digits)
            && most_digits <= MOST_GROUP_DIGITS
            && self.weight > 0
            && self.radix > 0
            && u64::from(self.radix) + u64::from(self.least) <= POWERS[most_digits]
    }
}

impl Pattern {
    /// Whether `print` is safe with this pattern, which may have come from the network.
    pub fn is_sane(&self) -> bool {
        let longest_bytes: usize = self.groups.iter().map(|group| usize::from(group.most_digits) + 1).sum();
        (1..=LONGEST_VALUE_BYTES).contains(&longest_bytes) && self.groups.iter().all(Group::is_sane)
    }

    /// Only pts 0.1.0 made a pattern with a trimmed day. The module `salvage` says what went wrong with it.
    pub fn has_trimmed_day(&self) -> bool {
        matches!(&self.groups[..], [_, month, day, ..] if month.separator == b'.' && day.is_trimmed && day.least == 1)
    }

    /// The pattern of those values that have the commonest separators.
    pub fn guess(values: &[&[u8]]) -> Option<Self> {
        let mut samples: Vec<_> = values.iter().filter_map(|value| dissect(value)).collect();
        samples.sort_by(|one, other| one.separators.cmp(&other.separators));
        let commonest =
            samples.chunk_by(|one, other| one.separators == other.separators).max_by_key(|same| same.len())?;
        let mut draft = PatternDraft::from_samples(commonest)?;
        let date = draft.find_date();
        draft.narrow_clock(date);
        if let Some(date) = date {
            draft.narrow_date(date);
        }
        draft.weigh(date).filter(Self::is_sane)
    }

    /// Returns `None` unless `print` would give exactly this field again.
    #[inline(always)]
    pub fn parse(&self, raw: &[u8], field: Range<usize>) -> Option<i64> {
        let mut start = field.start;
        let mut value = 0u64;
        for group in &self.groups {
            let mut end = start + usize::from(group.least_digits);
            // A leading zero is padding, so a group that has one is no longer than it must be.
            if group.least_digits != group.most_digits && (group.is_trimmed || raw.get(start) != Some(&b'0')) {
                while end < field.end.min(start + usize::from(group.most_digits)) && raw[end].is_ascii_digit() {
                    end += 1;
                }
            }
            let mut shown = parse_digits(raw, start..end)?;
            if group.is_trimmed {
                // `print` would drop a last zero, unless that is the only digit.
                if (end > start + 1) & (raw[end - 1] == b'0') {
                    return None;
                }
                shown *= POWERS[usize::from(group.most_digits) - (end - start)];
            }
            let steps = shown.wrapping_sub(group.least.into());
            if end > field.end || steps >= group.radix.into() || (end < field.end && raw[end] != group.separator) {
                return None;
            }
            value += steps * group.weight;
            start = end + 1;
        }
        (start == field.end + 1).then_some(value as i64)
    }

    /// Returns the length printed. The pattern must be sane.
    pub fn print(&self, value: i64, out: &mut [u8; PRINT_BYTES]) -> usize {
        let mut length = 0;
        for group in &self.groups {
            // Dates fit 32 bits, where division is quicker.
            let steps = match (u32::try_from(value), u32::try_from(group.weight)) {
                (Ok(value), Ok(weight)) => u64::from(value / weight % group.radix),
                _ => value as u64 / group.weight % u64::from(group.radix),
            };
            let start = length;
            let width = if group.is_trimmed { group.most_digits } else { group.least_digits };
            length += print_digits(steps + u64::from(group.least), width.into(), &mut out[length..]);
            while group.is_trimmed && length > start + 1 && out[length - 1] == b'0' {
                length -= 1;
            }
            out[length] = group.separator;
            length += 1;
        }
        length - 1
    }
}
