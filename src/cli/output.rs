//! Lines and tables for people. Writes to stdout and stderr.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Result, anyhow};

use crate::wire::one_line;

/// Prints a line to stdout. Unlike `println!`, this does not crash when the reader has left.
pub fn say(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(anyhow!("cannot write the output: {error}")),
        _ => Ok(()),
    }
}

pub fn say_json(value: &impl serde::Serialize) -> Result<()> {
    say(serde_json::to_string_pretty(value)?)
}

/// Prints a line to stderr. A failure to do so has nowhere to be reported.
pub fn warn(program: &str, line: impl Display) {
    let _ = writeln!(io::stderr(), "{program}: {}", one_line(&line.to_string()));
}

/// Lays rows out under a header, each column as wide as it needs.
pub fn columns<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let mut lines = Vec::new();
    for row in &rows {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        lines.push(line.trim_end().to_owned());
    }
    lines.join("\n")
}
