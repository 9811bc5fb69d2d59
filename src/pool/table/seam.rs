//! Decides how appended rows meet a delimited table's last one. Touches only memory.

use anyhow::{Context, Result, bail, ensure};

use crate::pool::rows::{
    BYTE_ORDER_MARK, RowScanner, check_row_ends, fields_of, find_delimiter, first_rows, plain_field, split_ending,
};

/// What the user says of an append's bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum Joining {
    /// They are rows if the table is delimited, and may begin with its header.
    Judged,
    /// They are rows, of which the first is a header.
    WithHeader,
    WithoutHeader,
    Raw,
}

/// How an append's bytes are changed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Seam {
    /// Ends the table's last row.
    pub lead: &'static [u8],
    /// A byte order mark, and a repeated header.
    pub skipped_bytes: u64,
}

/// The beginning of a table or of an input.
struct Opening<'a> {
    first_row: &'a [u8],
    names: Vec<String>,
    /// A later row has a number, a date or the like.
    has_numbers_below: bool,
}

/// Dates and times count too.
fn is_number(field: &str) -> bool {
    let is_in_number = |letter: char| !letter.is_alphabetic() || "etz".contains(letter);
    field.trim_start_matches(['-', '+', '.', '$']).starts_with(|letter: char| letter.is_ascii_digit())
        && field.chars().all(is_in_number)
}

/// Columns are often named after years or months.
fn begins_with_year(field: &str) -> bool {
    let digits = field.split(|letter: char| !letter.is_ascii_digit()).next().unwrap_or_default();
    matches!(digits.parse(), Ok(1900..2100))
}

impl<'a> Opening<'a> {
    fn of(sample: &'a [u8], delimiter: u8) -> Self {
        let rows = first_rows(sample, delimiter);
        let fields =
            |row: &'a [u8]| fields_of(split_ending(row).0, delimiter).map(|field| plain_field(field).to_lowercase());
        let first_row = rows.first().copied().unwrap_or_default();
        let has_numbers_below = rows.iter().skip(1).any(|row| fields(row).any(|field| is_number(&field)));
        Self { first_row, names: fields(first_row).collect(), has_numbers_below }
    }

    fn may_be_header(&self) -> bool {
        let is_name = |(index, name): (usize, &String)| !is_number(name) || (index > 0 && begins_with_year(name));
        self.names.iter().enumerate().all(is_name)
    }

    fn sorted_names(&self) -> Vec<&String> {
        let mut names: Vec<_> = self.names.iter().collect();
        names.sort();
        names
    }
}

fn repeats_header(table: &Opening<'_>, input: &Opening<'_>) -> Result<bool> {
    if !table.may_be_header() || table.sorted_names() != input.sorted_names() {
        return Ok(false);
    }
    let is_surely_header =
        (table.has_numbers_below || input.has_numbers_below) && !table.names.iter().any(|name| is_number(name));
    match (table.names == input.names, is_surely_header) {
        (true, true) => Ok(true),
        (true, false) => bail!(
            "the first row is the same as the table's, and may be a header or data; add --header to drop it, or --no-header to keep it"
        ),
        (false, true) => bail!(
            "the header has the table's columns in another order; reorder them, or add --header to append them as they are"
        ),
        (false, false) => Ok(false),
    }
}

impl Seam {
    /// `table` and `input` are their beginnings. With `is_named_as_table`, one column is enough to be a table.
    pub fn between(
        table: &[u8],
        last_byte: u8,
        input: &[u8],
        joining: Joining,
        is_named_as_table: bool,
    ) -> Result<Self> {
        let delimiter = match find_delimiter(table) {
            _ if joining == Joining::Raw || table.is_empty() || input.is_empty() => return Ok(Self::default()),
            Some(delimiter) => delimiter,
            None if joining != Joining::Judged || is_named_as_table => find_delimiter(input).unwrap_or(b','),
            None => return Ok(Self::default()),
        };
        for (sample, whose) in [(table, "the table"), (input, "the input")] {
            check_row_ends(sample).with_context(|| format!("{whose} can be joined only with --raw"))?;
        }
        let [table, opening] = [table, input].map(|sample| Opening::of(sample, delimiter));
        let has_header = match joining {
            Joining::Judged => repeats_header(&table, &opening)?,
            _ => joining == Joining::WithHeader,
        };
        let is_one_line = opening.first_row == input && !input.contains(&b'\n');
        let has_end = is_one_line || RowScanner::new(Some(delimiter)).next_end(input).is_some();
        ensure!(!has_header || has_end, "the header has no end in its first 256 KiB; a quote may lack its closing one");
        let mark_bytes = if input.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        let skipped_bytes = if has_header { opening.first_row.len() } else { mark_bytes };
        let uses_returns = [table.first_row, opening.first_row].into_iter().find(|row| row.ends_with(b"\n"));
        let lead: &[u8] = match (last_byte, &input[skipped_bytes..]) {
            (b'\n', _) | (_, [] | [b'\n', ..] | [b'\r', b'\n', ..]) => b"",
            (b'\r', _) => b"\n",
            _ if uses_returns.is_some_and(|row| row.ends_with(b"\r\n")) => b"\r\n",
            _ => b"\n",
        };
        Ok(Self { lead, skipped_bytes: skipped_bytes as u64 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(table: &str, input: &str, joining: Joining) -> Result<String> {
        let seam = Seam::between(table.as_bytes(), table.bytes().last().unwrap(), input.as_bytes(), joining, false)?;
        Ok(format!("{table}{}{}", str::from_utf8(seam.lead)?, &input[seam.skipped_bytes as usize..]))
    }

    #[test]
    fn rows_are_never_glued_and_only_a_sure_header_is_dropped() {
        for (table, input, expected) in [
            ("1,2", "3,4", "1,2\n3,4"),
            ("1,2\n", "1,2\n", "1,2\n1,2\n"),
            ("1,2", "\n3,4", "1,2\n3,4"),
            ("id,n\r\n1,2", "\u{feff}\"ID\", n\r\n3,4\r\n", "id,n\r\n1,2\r\n3,4\r\n"),
            ("id,n\n1,2", "id,n\n", "id,n\n1,2"),
            ("a,b\n1,2", "3\n", "a,b\n1,2\n3\n"),
            ("id,2fa\n1,2\n", "id,2fa\n3,4\n", "id,2fa\n1,2\n3,4\n"),
            ("a log li", "ne\n", "a log line\n"),
        ] {
            assert_eq!(joined(table, input, Joining::Judged).unwrap(), expected);
        }
        assert_eq!(joined("1,2", "3,4", Joining::Raw).unwrap(), "1,23,4");
        assert!(joined("id,n\n1,2\n", "n,id\n3,4\n", Joining::Judged).is_err());
        assert!(joined("a,b\nc,d\n", "a,b\ne,f\n", Joining::Judged).is_err());
        assert!(joined("land,2020\nfr,1\n", "land,2020\nde,2\n", Joining::Judged).is_err());
        for input in ["a,b\r3,4\r", "\"a,b\n3,4\n"] {
            assert!(joined("a,b\n1,2\n", input, Joining::WithHeader).is_err());
        }
        assert_eq!(joined("a,b\n", "a,b\ne,f\n", Joining::WithHeader).unwrap(), "a,b\ne,f\n");
        assert_eq!(joined("a,b\n", "a,b\n", Joining::WithoutHeader).unwrap(), "a,b\na,b\n");
    }
}
