//! Cuts a line of a log. Its variables are the words that have a digit, and what stands in quotes. Touches only memory.

use super::cuts::{Role, Value};
use super::marks::Marks;

#[inline(always)]
fn is_time(word: &[u8]) -> bool {
    // As in `13:47:16`, `2027:13:47:16` and `2027-01-02T13:47:16`.
    let has_colons = |first: usize| word.get(first) == Some(&b':') && word.get(first + 3) == Some(&b':');
    word.len() >= 8 && (has_colons(2) || has_colons(4) || has_colons(13))
}

#[inline(always)]
pub fn cut(marks: &Marks, value: &mut Value<'_>) {
    let &mut Value { raw, start, end, .. } = value;
    let mut at = start;
    while let stop = marks.next_digit_or_quote(at, end)
        && stop < end
    {
        if raw[stop].is_ascii_digit() {
            let word = marks.word_start(stop, at)..marks.word_end(stop, end);
            at = word.end;
            let role = if is_time(&raw[word.clone()]) { Role::TIME } else { Role::WORD };
            value.variable(word, role);
            continue;
        }
        at = stop + 1;
        // An apostrophe or an escaped quote opens nothing.
        let opens = stop == start || !(raw[stop - 1].is_ascii_alphanumeric() || raw[stop - 1] == b'\\');
        if opens && let Some(closing) = marks.closing_quote(raw, stop, end) {
            let is_key = raw[closing + 1] == b':';
            if !is_key {
                value.variable(at..closing, Role::QUOTED);
            }
            at = closing + 1;
        }
    }
}
