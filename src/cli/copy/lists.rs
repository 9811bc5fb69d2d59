//! The filter rules and the list of files that `pts copy` is given. Reads files, or stdin.

use std::ffi::{OsStr, OsString};
use std::io::Read;

use clap::{ArgMatches, FromArgMatches};

use crate::config::Invalid;
use crate::config::wildcards::FilterRule;
use crate::wire::printable;

/// The rules travel in one message.
const MOST_RULE_BYTES: usize = 1 << 20;
const MOST_PATH_BYTES: usize = 4095;

/// The entries of a list in a file. Lines may end as on any system, and those that begin with `#` or `;` are comments.
pub fn read_entries(option: &str, file: &OsStr, has_nuls: bool) -> Result<Vec<Vec<u8>>, Invalid> {
    let invalid = |why: &str| Invalid(format!("{option} {}: {why}", printable(file.as_encoded_bytes())));
    let mut bytes = Vec::new();
    let read = if file == "-" {
        std::io::stdin().read_to_end(&mut bytes)
    } else {
        std::fs::File::open(file).and_then(|mut file| file.read_to_end(&mut bytes))
    };
    read.map_err(|error| invalid(&format!("cannot read it on this host: {error}")))?;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(invalid("it is UTF-16; save it as UTF-8"));
    }
    if !has_nuls && bytes.contains(&0) {
        return Err(invalid("it has NUL bytes; add --from0 if they end its entries, or save it as UTF-8"));
    }
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let entries = text.split(|byte| if has_nuls { *byte == 0 } else { b"\r\n".contains(byte) });
    let is_blank = |line: &[u8]| matches!(line.trim_ascii(), []) || matches!(line, [b'#' | b';', ..]);
    let entries: Vec<_> =
        entries.filter(|entry| !entry.is_empty() && (has_nuls || !is_blank(entry))).map(Vec::from).collect();
    if entries.iter().any(|entry| entry.len() > MOST_PATH_BYTES) {
        return Err(invalid("it has an entry of over 4095 bytes"));
    }
    Ok(entries)
}

#[derive(clap::Args)]
#[command(next_help_heading = "Choosing files")]
struct FilterFlags {
    /// Leave out what matches, and never delete it. The first of these four options that matches decides
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    exclude: Vec<OsString>,
    /// Copy what matches, even if a later --exclude matches too
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    include: Vec<OsString>,
    /// Read --exclude patterns from a file, or from stdin for -
    #[arg(long, value_name = "FILE")]
    exclude_from: Vec<OsString>,
    /// Read --include patterns from a file
    #[arg(long, value_name = "FILE")]
    include_from: Vec<OsString>,
}

/// The filter's options by their ids, in the order of the command line. clap alone would keep each kind apart.
pub struct FilterArguments(Vec<(&'static str, OsString)>);

impl FromArgMatches for FilterArguments {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut found = Vec::new();
        for id in ["exclude", "include", "exclude_from", "include_from"] {
            let values = matches.get_many::<OsString>(id).into_iter().flatten();
            found.extend(matches.indices_of(id).into_iter().flatten().zip(values).map(|(at, value)| (at, id, value)));
        }
        found.sort();
        Ok(Self(found.into_iter().map(|(_, id, value)| (id, value.clone())).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

impl clap::Args for FilterArguments {
    fn augment_args(command: clap::Command) -> clap::Command {
        FilterFlags::augment_args(command)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        FilterFlags::augment_args_for_update(command)
    }
}

impl FilterArguments {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn stdin_count(&self) -> usize {
        self.0.iter().filter(|(id, value)| id.ends_with("from") && value == "-").count()
    }

    pub fn rules(&self, has_nuls: bool) -> Result<Vec<FilterRule>, Invalid> {
        let mut rules = Vec::new();
        for (id, value) in &self.0 {
            let includes = id.starts_with("include");
            if !id.ends_with("from") {
                FilterRule::add(&mut rules, includes, value.as_encoded_bytes())?;
                continue;
            }
            let option = format!("--{}", id.replace('_', "-"));
            for line in read_entries(&option, value, has_nuls)? {
                // A pattern that fails to match through a stray space would let --delete take what it was to protect.
                let pattern = line.strip_prefix(b"- ").or(line.strip_prefix(b"+ ")).unwrap_or(&line);
                if !has_nuls && pattern.trim_ascii() != pattern {
                    return Err(Invalid(format!(
                        "{option}: \"{}\" begins or ends with a space; remove that, or write [ ] if the name has it",
                        printable(&line)
                    )));
                }
                FilterRule::add(&mut rules, includes, &line)?;
            }
        }
        if rules.iter().map(|rule| rule.pattern.len() + 3).sum::<usize>() > MOST_RULE_BYTES {
            return Err(Invalid("the patterns take over 1 MiB; list what to copy with --files-from instead".into()));
        }
        Ok(rules)
    }
}
