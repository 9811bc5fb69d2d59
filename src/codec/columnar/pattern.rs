//! Values that are groups of digits between fixed text: dates, times, addresses, phone numbers.
//!
//! The groups are the digits of one mixed-radix number, so that neighbouring moments are
//! neighbouring numbers. Every month has 31 days, which needs no calendar and admits February 30.

use std::ops::Range;

use super::decimal::{POWERS, PRINT_BYTES, digits, print_digits};
use super::format::{Group, Pattern};

const MOST_GROUPS: usize = 9;
const MOST_GROUP_DIGITS: usize = 9;
/// The longest value. A group is written in whole words, which need room after it.
const MOST_BYTES: usize = PRINT_BYTES - 24;

/// The runs of digits in a value, and the single bytes between them.
fn dissect(value: &[u8]) -> Option<(Vec<&[u8]>, Vec<u8>)> {
    let runs: Vec<_> = value.split(|byte| !byte.is_ascii_digit()).collect();
    let fits =
        (2..=MOST_GROUPS).contains(&runs.len()) && runs.iter().all(|run| (1..=MOST_GROUP_DIGITS).contains(&run.len()));
    fits.then(|| (runs, value.iter().copied().filter(|byte| !byte.is_ascii_digit()).collect()))
}

impl Pattern {
    pub fn is_sane(&self) -> bool {
        let is_sane = |group: &Group| {
            let (least_digits, most_digits) = (usize::from(group.widths.0), usize::from(group.widths.1));
            (1..=most_digits).contains(&least_digits)
                && most_digits <= MOST_GROUP_DIGITS
                && group.weight > 0
                && group.radix > 0
                && u64::from(group.radix) + u64::from(group.least) <= POWERS[most_digits]
        };
        let longest: usize = self.groups.iter().map(|group| usize::from(group.widths.1) + 1).sum();
        (1..=MOST_BYTES).contains(&longest) && self.groups.iter().all(is_sane)
    }

    /// Only pts 0.1.0 made such a pattern, and `salvage` says what it did wrong with it.
    pub fn has_trimmed_day(&self) -> bool {
        matches!(&self.groups[..], [_, month, day, ..] if month.mark == b'.' && day.is_trimmed && day.least == 1)
    }

    pub fn guess(values: &[&[u8]]) -> Option<Self> {
        let mut samples: Vec<_> = values.iter().filter_map(|value| dissect(value)).collect();
        samples.sort_by(|one, other| one.1.cmp(&other.1));
        let samples = samples.chunk_by(|one, other| one.1 == other.1).max_by_key(|same| same.len())?;
        let (marks, mut groups, mut largest) = (&samples[0].1, Vec::new(), Vec::new());
        for index in 0..=marks.len() {
            let runs = || samples.iter().map(|(runs, _)| runs[index]);
            let (shortest, longest) = (runs().map(<[u8]>::len).min()?, runs().map(<[u8]>::len).max()?);
            // A sample of single digits does not promise that there will never be two.
            let longest = longest.max(2);
            largest
                .push(runs().map(|run| run.iter().fold(0, |value, digit| value * 10 + u32::from(digit - b'0'))).max()?);
            let is_trimmed = shortest < longest && marks[..index].ends_with(b":.");
            let shortest = if is_trimmed { 1 } else { shortest };
            let mark = marks.get(index).copied().unwrap_or(0);
            groups.push(Group {
                widths: (shortest as u8, longest as u8),
                is_trimmed,
                least: 0,
                radix: POWERS[longest] as u32,
                weight: 0,
                mark,
            });
        }
        let mut order: Vec<_> = (0..groups.len()).collect();
        let is_small = |index: usize, most: u32| {
            groups.get(index).is_some_and(|group| group.widths.1 == 2 && largest[index] <= most)
        };
        let is_year = |index: usize| {
            groups
                .get(index)
                .is_some_and(|group| group.widths == (4, 4) || (index == 2 && group.mark != b':' && marks[0] == b'/'))
        };
        let is_date = |&[year, month, day]: &[usize; 3]| is_year(year) && is_small(month, 12) && is_small(day, 31);
        let day_first = marks[0] == b'.';
        let date = [[0, 1, 2], if day_first { [2, 1, 0] } else { [2, 0, 1] }, [2, 1, 0]].into_iter().find(is_date);
        let clock: Vec<_> =
            (1..groups.len()).filter(|&index| marks[index - 1] == b':' && is_small(index, 59)).collect();
        let hour =
            clock.first().map(|minute| minute - 1).filter(|&hour| date.is_some() && hour == 3 && is_small(hour, 23));
        let has_nanoseconds = groups.iter().any(|group| group.widths.1 > 6);
        let mut bound = |index: usize, least, radix| (groups[index].least, groups[index].radix) = (least, radix);
        clock.into_iter().for_each(|index| bound(index, 0, 60));
        hour.into_iter().for_each(|index| bound(index, 0, 24));
        if let Some([year, month, day]) = date {
            if has_nanoseconds {
                // Only so many years fit 64 bits.
                bound(year, 1700, 500);
            }
            bound(month, 1, 12);
            bound(day, 1, 31);
            order[..3].copy_from_slice(&[year, month, day]);
            // In `2024:3.1` the marks are those of a time, but the last group is no fraction.
            groups[day].is_trimmed = false;
        }
        let mut weight = 1u64;
        for index in order.into_iter().rev() {
            groups[index].weight = weight;
            weight = weight.checked_mul(groups[index].radix.into())?;
        }
        Some(Self { groups }).filter(Self::is_sane)
    }

    #[inline(always)]
    pub fn parse(&self, raw: &[u8], field: Range<usize>) -> Option<i64> {
        let (mut start, mut value) = (field.start, 0u64);
        for group in &self.groups {
            let mut end = start + usize::from(group.widths.0);
            if group.widths.0 != group.widths.1 && (group.is_trimmed || raw.get(start) != Some(&b'0')) {
                while end < field.end.min(start + usize::from(group.widths.1)) && raw[end].is_ascii_digit() {
                    end += 1;
                }
            }
            let mut shown = digits(raw, start..end)?;
            if group.is_trimmed {
                // `print` would drop a last zero, and keeps only the first digit whatever it is.
                if (end > start + 1) & (raw[end - 1] == b'0') {
                    return None;
                }
                shown *= POWERS[usize::from(group.widths.1) - (end - start)];
            }
            let digit = shown.wrapping_sub(group.least.into());
            if end > field.end || digit >= group.radix.into() || (end < field.end && raw[end] != group.mark) {
                return None;
            }
            (start, value) = (end + 1, value + digit * group.weight);
        }
        (start == field.end + 1).then_some(value as i64)
    }

    /// Returns the length. The pattern must be sane.
    pub fn print(&self, value: i64, out: &mut [u8; PRINT_BYTES]) -> usize {
        let mut length = 0;
        for group in &self.groups {
            // Dates fit 32 bits, where division is quicker.
            let digit = match (u32::try_from(value), u32::try_from(group.weight)) {
                (Ok(value), Ok(weight)) => u64::from(value / weight % group.radix),
                _ => value as u64 / group.weight % u64::from(group.radix),
            } + u64::from(group.least);
            let start = length;
            length += print_digits(
                digit,
                if group.is_trimmed { group.widths.1 } else { group.widths.0 }.into(),
                &mut out[length..],
            );
            while group.is_trimmed && length > start + 1 && out[length - 1] == b'0' {
                length -= 1;
            }
            out[length] = group.mark;
            length += 1;
        }
        length - 1
    }
}
