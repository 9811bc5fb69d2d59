//! The arguments that choose part of a table, and those of an append. Touches nothing.

use std::ffi::OsString;
use std::ops::Range;

use crate::pool::table::{AppendTerms, Choice, Joining};

/// Bytes are counted from 0. `FROM..TO` ends before TO, and `FROM-TO` includes it, as in HTTP.
fn parse_bytes(text: &str) -> Result<Range<u64>, String> {
    let size = |text: &str, default: u64| {
        let (number, unit) = text.split_at(text.find(|letter: char| letter.is_alphabetic()).unwrap_or(text.len()));
        let units =
            [("", 1), ("B", 1), ("kB", 1000), ("MB", 1000u64.pow(2)), ("GB", 1000u64.pow(3)), ("TB", 1000u64.pow(4))];
        let mut units =
            units.into_iter().chain([("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30), ("TiB", 1 << 40)]);
        let (_, factor) = units.find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()))?;
        if text.trim().is_empty() { Some(default) } else { number.trim().parse::<u64>().ok()?.checked_mul(factor) }
    };
    let range = || match text.split_once("..") {
        Some((from, to)) => Some(size(from, 0)?..size(to, u64::MAX)?),
        None => {
            let (from, to) = text.split_once('-').filter(|(from, _)| !from.is_empty())?;
            Some(size(from, 0)?..size(to, u64::MAX)?.saturating_add(1))
        }
    };
    range().filter(|range| range.start <= range.end).ok_or("write FROM..TO, such as 0..1000 or 1GiB..".into())
}

fn parse_rows(text: &str) -> Result<Range<u64>, String> {
    let (from, to) = text.split_once("..").or(text.split_once('-')).unwrap_or((text, text));
    let number =
        |text: &str, default: u64| if text.trim().is_empty() { Some(default) } else { text.trim().parse().ok() };
    match number(from, 1).zip(number(to, u64::MAX)) {
        Some((from, to)) if 0 < from && from <= to && !text.starts_with('-') && !text.is_empty() => Ok(from - 1..to),
        _ => Err("write FROM..TO, such as 1..1000; the first row is 1, and TO is included".into()),
    }
}

fn parse_delimiter(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\n\r\"".contains(byte) => Ok(*byte),
        _ => Err("give one character, or tab".into()),
    }
}

#[derive(clap::Args)]
pub struct ChoiceArguments {
    /// Only these bytes, counted from 0. FROM..TO ends before TO, and either may be left out
    #[arg(long, value_name = "FROM..TO", value_parser = parse_bytes, conflicts_with_all = ["rows", "columns"])]
    range: Option<Range<u64>>,
    /// Only these rows. The first is 1, even if it is a header, and TO is included
    #[arg(long, value_name = "FROM..TO", value_parser = parse_rows)]
    rows: Option<Range<u64>>,
    /// Only these columns, in this order: numbers from 1, ranges such as 2-4, or names in the first row
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    columns: Vec<String>,
    /// What separates the columns [default: the one on which the first rows agree]
    #[arg(long, value_name = "CHARACTER", value_parser = parse_delimiter)]
    delimiter: Option<u8>,
    /// Only the files of a directory that match, as for `pts copy --include`
    #[arg(long, value_name = "PATTERN")]
    path: Vec<OsString>,
}

pub fn as_patterns(typed: &[OsString]) -> Vec<Vec<u8>> {
    let pattern =
        |typed: &[u8]| typed.strip_prefix(b".").filter(|rest| rest.starts_with(b"/")).unwrap_or(typed).to_vec();
    typed.iter().map(|typed| pattern(typed.as_encoded_bytes())).collect()
}

impl ChoiceArguments {
    pub fn choice(&self) -> Choice {
        Choice {
            paths: as_patterns(&self.path),
            bytes: self.range.clone(),
            rows: self.rows.clone(),
            columns: self.columns.clone(),
            delimiter: self.delimiter,
        }
    }
}

#[derive(clap::Args)]
pub struct AppendArguments {
    /// Names this batch. If the table has it already, nothing is appended, so a retry is harmless
    #[arg(long, value_name = "BATCH", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Append the bytes exactly: end no unfinished row, and drop no header
    #[arg(long, conflicts_with_all = ["header", "no_header"])]
    raw: bool,
    /// The first row is a header, and is dropped unless the table is empty
    #[arg(long, conflicts_with = "no_header")]
    header: bool,
    /// The first row is data, even if it is the same as the table's
    #[arg(long)]
    no_header: bool,
}

impl AppendArguments {
    pub fn terms(&self) -> AppendTerms<'_> {
        let said =
            [(self.raw, Joining::Raw), (self.header, Joining::WithHeader), (self.no_header, Joining::WithoutHeader)];
        let joining = said.into_iter().find(|(is_given, _)| *is_given).map_or(Joining::Judged, |(_, joining)| joining);
        AppendTerms { joining, id: self.id.as_deref() }
    }
}
