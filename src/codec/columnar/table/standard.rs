//! Tells whether the codec cuts a chunk where RFC 4180 does, so that a column can be read without the others.
//! Touches only memory.
//!
//! The codec is the more lenient: it knows backslashes, and guesses where an ill-quoted field ends.

use super::split::unescaped_separators;

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Whether a field that starts with a quote has all other quotes doubled, but for the one that ends it.
fn is_well_quoted(mut field: &[u8]) -> bool {
    while let [b'"', inside @ ..] = field {
        let Some(closing) = inside.iter().position(|byte| *byte == b'"') else { return false };
        field = &inside[closing + 1..];
    }
    field.is_empty()
}

/// Whether the chunk's regular rows end in CRLF, rather than in a newline alone.
/// `None` if they differ in that, or if RFC 4180 might cut them otherwise than the codec does.
///
/// Without quotes, the answer is the same for every delimiter. A newline as the delimiter gives it soonest.
pub fn standard_rows_have_returns(raw: &[u8], delimiter: u8) -> Option<bool> {
    let may_escape = |at: usize| raw.get(at + 1).is_some_and(|next| *next < b' ' || b"\"|,;".contains(next));
    let has_later_mark = memchr::memmem::find(raw.get(1..)?, BYTE_ORDER_MARK.as_bytes()).is_some();
    if has_later_mark || memchr::memchr_iter(b'\\', raw).any(may_escape) {
        return None;
    }
    if memchr::memchr2(b'"', b'\r', raw).is_none() {
        return Some(false);
    }
    let separators = unescaped_separators(raw, delimiter);
    let is_newline = |at: &u32| raw[*at as usize] == b'\n';
    let whole_rows = &separators[separators.iter().position(is_newline)?..=separators.iter().rposition(is_newline)?];
    let has_returns = raw[..*whole_rows.last()? as usize].ends_with(b"\r");
    let is_standard = |around: &[u32]| {
        let mut field = &raw[around[0] as usize + 1..around[1] as usize];
        if is_newline(&around[1]) {
            if field.ends_with(b"\r") != has_returns {
                return false;
            }
            field = &field[..field.len() - usize::from(has_returns)];
        }
        field.first() != Some(&b'"') || is_well_quoted(field)
    };
    whole_rows.windows(2).all(is_standard).then_some(has_returns)
}
