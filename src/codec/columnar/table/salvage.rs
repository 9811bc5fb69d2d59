//! Reads the payloads that pts 0.1.0 encoded wrongly, where a checksum can pick out the right text. Touches only
//! memory.
//!
//! In a date such as `2024:3.1`, that release took the day for a fraction of a second. It gave 1 the
//! number of 01, 2 that of 11, 3 that of 21 and 4 that of 31, and the decoder prints the longer of
//! each pair. So each such day has two readings, and the chunk's size says how many are the short one.

use std::collections::BTreeMap;

use super::decode::{LocatedCell, LocatedColumn, TableDecoder};
use crate::codec::columnar::format::Form;

/// This limit and the next bound the work for one chunk to about a second.
const MOST_CHECKED_BYTES: usize = 2 << 30;
const MOST_STEPS: usize = 1 << 20;
/// The search recurses once for each group.
const MOST_GROUPS: usize = 1024;
const DAYS_IN_MONTH: u8 = 31;

/// One row's day, in a column that was miscoded.
#[derive(Clone, Copy)]
struct Day {
    /// The offset of the day's first digit in the decoded text.
    offset: usize,
    printed: u8,
    /// The single digit that the day may have been instead, if it is in doubt.
    short: Option<u8>,
}

fn is_miscoded(form: &Form) -> bool {
    matches!(form, Form::Pattern(_, pattern) if pattern.has_trimmed_day())
}

fn days_in(column: &LocatedColumn, text: &[u8]) -> Vec<Day> {
    let prefix_bytes = if let Form::Pattern(affixes, _) = &column.form { affixes.prefix.len() } else { 0 };
    let day_in = |cell: &LocatedCell| {
        let body_offset = cell.range.start + prefix_bytes;
        let body = text.get(body_offset..cell.range.end)?;
        let start = memchr::memchr(b'.', body)? + 1;
        let digit_count = body[start..].iter().take(2).take_while(|byte| byte.is_ascii_digit()).count();
        let digits = &body[start..][..digit_count];
        let short = match digits {
            [tens @ b'0'..=b'3', b'1'] if !cell.is_literal => Some(tens - b'0' + 1),
            _ => None,
        };
        let printed = str::from_utf8(digits).ok()?.parse().ok()?;
        Some(Day { offset: body_offset + start, printed, short })
    };
    column.cells.iter().filter_map(day_in).collect()
}

/// How a column writes the first of a month. `1` and `01` are the same day, so no neighbour can tell them apart.
#[derive(Clone, Copy, PartialEq)]
enum FirstOfMonth {
    Short,
    Padded,
}

/// The days that are short if each is the reading nearer to its neighbour, as in rows sorted by date.
fn short_by_continuity(days: &[Day], first_day: FirstOfMonth) -> Vec<Day> {
    let distance = |one: u8, other: u8| {
        let apart = one.abs_diff(other) % DAYS_IN_MONTH;
        apart.min(DAYS_IN_MONTH - apart)
    };
    let Some(sure) = days.iter().position(|day| day.short.is_none()) else { return Vec::new() };
    let mut short_days = Vec::new();
    let mut sweep = |rows: &mut dyn Iterator<Item = &Day>| {
        let mut neighbour = days[sure].printed;
        for day in rows {
            let short = day.short.filter(|&short| match short {
                1 => first_day == FirstOfMonth::Short,
                _ => distance(short, neighbour) < distance(day.printed, neighbour),
            });
            if short.is_some() {
                short_days.push(*day);
            }
            neighbour = short.unwrap_or(day.printed);
        }
    };
    sweep(&mut days[sure..].iter());
    sweep(&mut days[..sure].iter().rev());
    short_days
}

struct ReadingSearch<'a> {
    /// The decoded text, which has the long reading of every day.
    text: &'a [u8],
    raw: &'a mut [u8],
    is_right: &'a dyn Fn(&[u8]) -> bool,
    checks_left: usize,
    steps_left: usize,
}

impl ReadingSearch<'_> {
    /// How many days must be short for the text to have the chunk's size.
    fn short_count(&self) -> usize {
        self.text.len() - self.raw.len()
    }

    /// Writes the text with these days short, and checks it.
    fn try_reading(&mut self, mut short_days: Vec<Day>) -> bool {
        if short_days.len() != self.short_count() {
            return false;
        }
        self.checks_left = self.checks_left.saturating_sub(1);
        short_days.sort_unstable_by_key(|day| day.offset);
        let mut copied = 0;
        for (dropped, day) in short_days.iter().enumerate() {
            self.raw[copied - dropped..day.offset - dropped].copy_from_slice(&self.text[copied..day.offset]);
            self.raw[day.offset - dropped] = self.text[day.offset] + 1;
            copied = day.offset + 2;
        }
        self.raw[copied - short_days.len()..].copy_from_slice(&self.text[copied..]);
        (self.is_right)(self.raw)
    }

    /// Tries the ways of making whole groups short. `offered` is the number of days in `groups`.
    fn choose(&mut self, groups: &[Vec<Day>], offered: usize, chosen: &mut Vec<Day>) -> bool {
        self.steps_left = self.steps_left.saturating_sub(1);
        let missing = self.short_count() - chosen.len();
        if self.checks_left == 0 || self.steps_left == 0 || offered < missing {
            return false;
        }
        let (group, others) = match groups.split_first() {
            Some(split) if missing > 0 => split,
            _ => return self.try_reading(chosen.clone()),
        };
        if group.len() <= missing {
            chosen.extend(group);
            if self.choose(others, offered - group.len(), chosen) {
                return true;
            }
            chosen.truncate(chosen.len() - group.len());
        }
        self.choose(others, offered - group.len(), chosen)
    }

    fn try_groups(&mut self, groups: &[Vec<Day>]) -> bool {
        groups.len() <= MOST_GROUPS && self.choose(groups, groups.iter().map(Vec::len).sum(), &mut Vec::new())
    }

    /// Tries the likeliest readings first, and then ever more of them.
    fn find_reading(&mut self, columns: &[Vec<Day>]) -> bool {
        let by_continuity =
            |first_day| -> Vec<_> { columns.iter().flat_map(|days| short_by_continuity(days, first_day)).collect() };
        let is_doubtful = |day: &Day| day.short.is_some();
        let mut by_value: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (column, days) in columns.iter().enumerate() {
            for day in days.iter().copied().filter(is_doubtful) {
                by_value.entry((column, day.printed)).or_default().push(day);
            }
        }
        let stretches = columns.iter().flat_map(|days| days.chunk_by(|one, other| one.short == other.short));
        let stretches: Vec<_> = stretches.filter(|same| is_doubtful(&same[0])).map(<[Day]>::to_vec).collect();
        self.try_reading(by_continuity(FirstOfMonth::Short))
            || self.try_reading(by_continuity(FirstOfMonth::Padded))
            || self.try_groups(&Vec::from_iter(by_value.into_values()))
            || self.try_groups(&stretches)
            || self.try_groups(&Vec::from_iter(stretches.iter().flatten().map(|day| vec![*day])))
    }
}

impl TableDecoder {
    /// Fills `raw` with a reading of a miscoded payload that `is_right` accepts, if it finds one.
    pub fn salvage(&mut self, payload: &[u8], raw: &mut [u8], is_right: &dyn Fn(&[u8]) -> bool) -> bool {
        let mut text = vec![0; 2 * raw.len()];
        let Some((length, columns)) = self.decode_and_locate(payload, &mut text, is_miscoded) else { return false };
        let text = &text[..length];
        if length <= raw.len() {
            return false;
        }
        let columns: Vec<_> = columns.iter().map(|column| days_in(column, text)).collect();
        let checks_left = MOST_CHECKED_BYTES / length;
        ReadingSearch { text, raw, is_right, checks_left, steps_left: MOST_STEPS }.find_reading(&columns)
    }
}
