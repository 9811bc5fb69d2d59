//! `pts.conf`, read as people type it and rewritten with their comments in place. Reads and writes that file.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::atomic_write::write_atomically;
use super::effective::Config;
use super::invalid::Invalid;
use super::params::Param;
use super::values::{QUOTES, lines, unquoted};

pub struct ConfigFile {
    path: PathBuf,
    lines: Vec<String>,
    line_end: &'static str,
}

/// A line that sets a parameter.
struct ParsedLine<'a> {
    param: &'static Param,
    value: &'a str,
    comment: &'a str,
}

/// Splits off a comment: a `#` after white space and outside quotes.
fn split_comment(text: &str) -> Result<(&str, &str), Invalid> {
    let mut closing_quote = None;
    let mut previous = '=';
    let mut is_item_start = true;
    for (at, letter) in text.char_indices() {
        match closing_quote {
            Some(close) if letter == close => closing_quote = None,
            Some(_) => {}
            None if letter == '#' && previous.is_whitespace() => return Ok(text.split_at(text[..at].trim_end().len())),
            None if is_item_start => {
                closing_quote = QUOTES.iter().find(|(open, _)| *open == letter).map(|(_, close)| *close)
            }
            None => {}
        }
        is_item_start = letter == ',' || (is_item_start && letter.is_whitespace());
        previous = letter;
    }
    match closing_quote {
        Some(close) => Err(Invalid(format!("a quote is not closed; add {close} after the value"))),
        None => Ok((text, "")),
    }
}

fn parse_line(line: &str) -> Result<Option<ParsedLine<'_>>, Invalid> {
    let line = line.trim();
    if line.is_empty() || line.starts_with(['#', ';']) {
        return Ok(None);
    }
    let Some((name, rest)) = line.split_once('=') else {
        return Err(Invalid(format!("{line:?} is not a setting; write KEY=VALUE, or start a comment with #")));
    };
    let param = Param::named(name)?;
    let (value, comment) = split_comment(rest)?;
    let value = unquoted(value.trim());
    // In a path or a pattern, a second setting would otherwise pass as part of the first.
    let mut later_pieces = value.split([',', ';', ' ']).skip(1).filter_map(|piece| piece.split_once('='));
    if let Some(other) = later_pieces.find_map(|(name, _)| Param::named(name).ok()).filter(|_| !param.is_command()) {
        return Err(Invalid(format!("two settings share the line; give {} a line of its own", other.name)));
    }
    Ok(Some(ParsedLine { param, value, comment }))
}

/// Writes a setting with the plainest quoting that reads back as `value`.
fn format_line(param: &Param, value: &str) -> Result<String, Invalid> {
    for quote in ["", "\"", "'"] {
        let line = format!("{}={quote}{value}{quote}", param.name);
        if matches!(parse_line(&line), Ok(Some(setting)) if setting.value == value) {
            return Ok(line);
        }
    }
    Err(Invalid(format!("{} cannot be {value:?}: put commas between settings", param.name)))
}

/// Looks only at the name, so that a line with a broken value can be replaced.
fn is_line_of(param: &Param, line: &str) -> bool {
    let Some((name, _)) = line.split_once('=') else { return false };
    Param::named(name).is_ok_and(|named| named.name == param.name)
}

impl ConfigFile {
    /// A missing file counts as an empty one.
    pub fn load(path: &Path) -> Result<Self> {
        let text = match std::fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                return Err(Invalid(format!("{} is not UTF-8 text; save it as UTF-8", path.display())).into());
            }
            other => other.with_context(|| format!("cannot read {}", path.display()))?,
        };
        Ok(Self::parse(path, &text))
    }

    fn parse(path: &Path, text: &str) -> Self {
        let line_end = if text.contains("\r\n") { "\r\n" } else { "\n" };
        Self { path: path.into(), lines: lines(text).map(String::from).collect(), line_end }
    }

    /// The defaults, with the file's settings applied.
    pub fn config(&self) -> Result<Config, Invalid> {
        let mut config = Config::default();
        let mut first_lines: HashMap<&str, (usize, &str)> = HashMap::new();
        for (number, line) in (1..).zip(&self.lines) {
            let located = |error: Invalid| Invalid(format!("{} line {number}: {error}", self.path.display()));
            let Some(ParsedLine { param, value, .. }) = parse_line(line).map_err(located)? else { continue };
            let (first_number, first_value) = *first_lines.entry(param.name).or_insert((number, value));
            if first_value != value {
                let cause = format!("{} has a different value on line {first_number}; keep one of the two", param.name);
                return Err(located(Invalid(cause)));
            }
            param.apply(&mut config, value).map_err(located)?;
        }
        Ok(config)
    }

    /// The value as it is written, if the file sets one.
    pub fn value(&self, param: &Param) -> Option<&str> {
        let mut settings = self.lines.iter().filter_map(|line| parse_line(line).ok().flatten());
        let value = settings.find(|setting| setting.param.name == param.name)?.value;
        if value.is_empty() { None } else { Some(value) }
    }

    /// Rewrites the parameter's first line, and leaves only the comments of its others.
    /// An empty value removes them all.
    pub fn set(&mut self, param: &Param, value: &str) -> Result<(), Invalid> {
        let mut unplaced = if value.is_empty() { None } else { Some(format_line(param, value)?) };
        for old in std::mem::take(&mut self.lines) {
            if !is_line_of(param, &old) {
                self.lines.push(old);
                continue;
            }
            let comment = parse_line(&old).ok().flatten().map_or("", |setting| setting.comment);
            if let Some(line) = unplaced.take() {
                self.lines.push(line + comment);
            } else if !comment.is_empty() {
                self.lines.push(comment.trim().into());
            }
        }
        self.lines.extend(unplaced);
        Ok(())
    }

    pub fn save(&self) -> Result<()> {
        let text: String = self.lines.iter().flat_map(|line| [line, self.line_end]).collect();
        write_atomically(&self.path, text.as_bytes(), 0o644)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(text: &str) -> ConfigFile {
        ConfigFile::parse(Path::new("pts.conf"), text)
    }

    #[test]
    fn typed_files_mean_the_same_as_clean_ones() {
        let clean = file("COMPRESSION_LEVEL=3\nSUBORDINATES=a,b\nDATA_DIR=\"/srv/it's #1\"\n");
        for typed in [
            "\u{feff}# ours\r\ncompression_level = 3 # fast\r\n\r\n Subordinates = a, b\r\nDATA_DIR = \"/srv/it's #1\" # here",
            "COMPRESSION_LEVEL='3'\rSUBORDINATES=\"a\", \"b\"\rDATA_DIR=“/srv/it's #1”\r",
            "; old\nCOMPRESSION_LEVEL\t=\u{a0}3\nCOMPRESSION_LEVEL=3\nSUBORDINATES=\"a,b,\"\nPORT=\nDATA_DIR=\"/srv/it's #1\"",
        ] {
            assert_eq!(file(typed).config().unwrap(), clean.config().unwrap(), "{typed}");
        }
        assert_eq!(clean.config().unwrap().data_dir, Path::new("/srv/it's #1"));
    }

    #[test]
    fn mistakes_name_their_line() {
        for (text, expected) in [
            ("\nSENDER_THREAD=4", "line 2: unknown parameter \"SENDER_THREAD\"; did you mean SENDER_THREADS?"),
            ("PORT=1\nport=2", "line 2: PORT has a different value on line 1"),
            ("PORT 1", "line 1: \"PORT 1\" is not a setting"),
            ("DATA_DIR=\"/srv", "line 1: a quote is not closed"),
            ("EXCLUDE=*.tmp,PORT=1", "line 1: two settings share the line"),
        ] {
            let error = file(text).config().unwrap_err().0;
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn setting_keeps_comments() {
        let mut file = file("# ours\nport = 1  # firewall\nSENDER_THREADS=99 # too many\n");
        for (name, value) in [("PORT", "2"), ("SENDER_THREADS", ""), ("EXCLUDE", "a #b")] {
            file.set(Param::named(name).unwrap(), value).unwrap();
        }
        assert_eq!(file.lines, ["# ours", "PORT=2  # firewall", "# too many", "EXCLUDE=\"a #b\""]);
    }
}
