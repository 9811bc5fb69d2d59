//! Cuts the rows of an SQL dump into their fields: those of `INSERT` lists, and those of `COPY` blocks. Touches only memory.

use memchr::{memchr, memchr_iter, memmem};

use super::cuts::{Role, Value};
use super::marks::Marks;
use super::words;

const BETWEEN_ROWS: &[u8] = b"),(";
const FEWEST_ROWS: usize = 8;

/// The offset of the first field of a line that is a row in brackets.
fn first_field(line: &[u8]) -> Option<usize> {
    match line {
        [b'(', ..] => Some(1),
        [b'\t', b'(', ..] => Some(2),
        _ if line.starts_with(b"INSERT ") || line.starts_with(b"REPLACE ") => {
            const OPENING: &[u8] = b"VALUES (";
            memchr_iter(b'(', line).map(|bracket| bracket + 1).find(|&after| line[..after].ends_with(OPENING))
        }
        _ => None,
    }
}

pub fn is_row(line: &[u8]) -> bool {
    first_field(line).is_some() && matches!(line.trim_ascii_end(), [.., b')', b',' | b';'])
}

/// mysqldump puts thousands of rows on one line.
pub fn row_ends_within_lines(raw: &[u8]) -> impl Iterator<Item = usize> {
    memmem::find_iter(raw, BETWEEN_ROWS).map(|offset| offset + BETWEEN_ROWS.len() - 1)
}

pub fn has_rows_within_lines(sample: &[u8]) -> bool {
    row_ends_within_lines(sample).count() >= FEWEST_ROWS.max(memchr_iter(b'\n', sample).count())
}

/// Whether a `COPY` block begins or ends in the chunk. The middle of one is a table like any other.
pub fn has_copy_border(raw: &[u8], sample: &[u8]) -> bool {
    memchr(b'\t', sample).is_some()
        && [&b"\n\\.\n"[..], b" FROM stdin;\n"].iter().any(|border| memmem::find(raw, border).is_some())
}

/// Each field is judged alone, so a quote that is misread spoils only its own row.
#[inline(always)]
fn field_end(marks: &Marks, raw: &[u8], start: usize, end: usize) -> usize {
    let ends_field = |byte: u8| byte == b',' || byte == b')';
    if raw[start] != b'\'' {
        return start + raw[start..end].iter().take_while(|byte| !ends_field(**byte)).count();
    }
    let mut at = start + 1;
    while let quote = marks.next_quote(at, end)
        && quote < end
    {
        at = quote + 1;
        if raw[quote] == b'\'' && ends_field(raw[at]) && raw[quote - 1] != b'\\' {
            return at;
        }
    }
    end
}

/// `table` counts the tables that have begun in this chunk.
#[inline(always)]
pub fn cut(marks: &Marks, table: &mut u16, value: &mut Value<'_>) {
    let &mut Value { raw, start, end, .. } = value;
    let line = value.rest();
    let role = Role::in_table(*table);
    if let Some(offset) = first_field(line) {
        let mut at = start + offset;
        while at < end {
            let after = field_end(marks, raw, at, end);
            value.variable(at..after, role);
            if raw[after] != b',' {
                break;
            }
            at = after + 1 + usize::from(raw[after + 1] == b' ');
        }
    } else if memchr(b'\t', line).is_some() {
        let mut at = start;
        for separator in
            memchr_iter(b'\t', line).map(|tab| start + tab).chain((raw[end - 1] == b'\n').then_some(end - 1))
        {
            value.variable(at..separator, role);
            at = separator + 1;
        }
    } else {
        if line.starts_with(b"--") || line.starts_with(b"COPY ") {
            *table = table.wrapping_add(1);
        }
        words::cut(marks, value);
    }
}
