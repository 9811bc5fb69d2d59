//! Wildcards and filter rules, with rsync's meanings. Touches nothing.
//!
//! A path is matched as `/` and its bytes, with a NUL behind a directory's. Matching takes time in proportion to the path.

use std::collections::HashSet;
use std::fmt::Write;

use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use serde::{Deserialize, Serialize};

use super::Invalid;
use crate::wire::{RelPath, printable};

const MOST_MATCHER_BYTES: usize = 64 << 20;

pub fn has_wildcard(pattern: &[u8]) -> bool {
    pattern.iter().any(|byte| b"*?[".contains(byte))
}

/// Translates the class whose `[` was just read. Returns the rest of the pattern, or `None` if the class has no end.
fn translate_class<'a>(pattern: &'a [u8], regex: &mut String) -> Option<&'a [u8]> {
    let (mut rest, mut class) = match pattern {
        [b'!' | b'^', rest @ ..] => (rest, String::from("[^")),
        _ => (pattern, String::from("[")),
    };
    let mut is_first = true;
    loop {
        rest = match rest {
            [b']', after @ ..] if !is_first => return write!(regex, r"[{class}]&&[^/\x00]]").ok().map(|()| after),
            [b'[', b':', after @ ..] => {
                let end = memchr::memmem::find(after, b":]")?;
                let name =
                    str::from_utf8(&after[..end]).ok().filter(|name| name.bytes().all(|b| b.is_ascii_alphabetic()))?;
                write!(class, "[:{name}:]").ok()?;
                &after[end + 2..]
            }
            [low, b'-', high, after @ ..] if *high != b']' && *low != b'\\' => {
                write!(class, r"\x{low:02x}-\x{:02x}", high.max(low)).ok()?;
                after
            }
            [b'\\', byte, after @ ..] | [byte, after @ ..] => {
                write!(class, r"\x{byte:02x}").ok()?;
                after
            }
            [] => return None,
        };
        is_first = false;
    }
}

/// A backslash escapes only in a pattern that has a wildcard.
fn translate(pattern: &[u8]) -> String {
    let has_escapes = has_wildcard(pattern);
    let mut regex = String::new();
    let mut rest = pattern;
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        match (byte, after) {
            (b'*', [b'*', ..]) => {
                regex += r"[^\x00]*";
                rest = &after[after.iter().take_while(|byte| **byte == b'*').count()..];
            }
            (b'*', _) => regex += r"[^/\x00]*",
            (b'?', _) => regex += r"[^/\x00]",
            (b'[', _) if let Some(later) = translate_class(after, &mut regex) => rest = later,
            (b'\\', [escaped, later @ ..]) if has_escapes => {
                regex += &format!(r"\x{escaped:02x}");
                rest = later;
            }
            _ => regex += &format!(r"\x{byte:02x}"),
        }
    }
    regex
}

fn compile(regexes: &[String]) -> Result<Regex, Invalid> {
    Regex::builder()
        .syntax(syntax::Config::new().unicode(false).utf8(false))
        .configure(Regex::config().utf8_empty(false).nfa_size_limit(Some(MOST_MATCHER_BYTES)))
        .build_many(regexes)
        .map_err(|_| Invalid("there are too many patterns with wildcards; use fewer or shorter ones".into()))
}

/// Whole paths with wildcards, as a shell would match them name by name.
pub struct Wildcards(Regex);

impl Wildcards {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, Invalid> {
        let whole = |pattern| format!("^{}$", translate(pattern).replace(r"[^\x00]*", r"[^/\x00]*"));
        compile(&patterns.into_iter().map(whole).collect::<Vec<_>>()).map(Self)
    }

    pub fn matches(&self, path: &[u8]) -> bool {
        self.0.is_match(path)
    }
}

/// One `--include` or `--exclude`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FilterRule {
    pub includes: bool,
    pub pattern: Vec<u8>,
}

impl FilterRule {
    /// Adds a rule as it is typed. `+ ` or `- ` in front overrules `includes`, and `!` alone clears the list.
    pub fn add(rules: &mut Vec<Self>, includes: bool, typed: &[u8]) -> Result<(), Invalid> {
        let (includes, pattern) = match typed {
            b"" => return Ok(()),
            b"!" => {
                rules.clear();
                return Ok(());
            }
            [sign @ (b'+' | b'-'), b' ', pattern @ ..] => (*sign == b'+', pattern),
            _ => (includes, typed),
        };
        if pattern.is_empty() {
            return Err(Invalid(format!("the rule \"{}\" has no pattern", printable(typed))));
        }
        rules.push(Self { includes, pattern: pattern.into() });
        Ok(())
    }

    fn regex(&self) -> String {
        let (body, end) = match (self.pattern.strip_suffix(b"/***"), self.pattern.strip_suffix(b"/")) {
            (Some(body), _) => (body, r"(?:\x00|/[^\x00]*\x00?)$"),
            (_, Some(body)) => (body, r"\x00$"),
            _ => (&self.pattern[..], r"\x00?$"),
        };
        let start = match body {
            [] | [b'/', ..] => "^",
            [b'*', b'*', ..] => "",
            _ => "/",
        };
        format!("{start}{}{end}", translate(body))
    }

    /// Whether the rule is one name or one whole path, which a set finds however many there are.
    fn is_plain(&self) -> bool {
        let body = self.pattern.strip_suffix(b"/").unwrap_or(&self.pattern);
        !has_wildcard(body) && (body.starts_with(b"/") || !body.contains(&b'/'))
    }
}

/// Neighbouring rules with the same verdict.
struct RuleRun {
    includes: bool,
    plain: HashSet<Vec<u8>>,
    others: Regex,
}

/// A list of rules, of which the first that matches decides.
#[derive(Default)]
pub struct Filter(Vec<RuleRun>);

impl Filter {
    pub fn new(rules: &[FilterRule]) -> Result<Self, Invalid> {
        let run = |rules: &[FilterRule]| {
            let (plain, others): (Vec<_>, Vec<_>) = rules.iter().partition(|rule| rule.is_plain());
            Ok(RuleRun {
                includes: rules[0].includes,
                plain: plain.into_iter().map(|rule| rule.pattern.clone()).collect(),
                others: compile(&others.into_iter().map(FilterRule::regex).collect::<Vec<_>>())?,
            })
        };
        rules.chunk_by(|one, next| one.includes == next.includes).map(run).collect::<Result<_, _>>().map(Self)
    }

    /// Whether the first rule that matches includes the path. `None` if none matches.
    pub fn verdict(&self, path: &RelPath, is_dir: bool) -> Option<bool> {
        if self.0.is_empty() {
            return None;
        }
        let ending_in = |mark: &[u8]| [&b"/"[..], path.as_bytes(), &mark[..usize::from(is_dir)]].concat();
        let slashed = ending_in(b"/");
        let marked = ending_in(b"\0");
        let end = 1 + path.as_bytes().len();
        let name_start = end - path.name().len();
        let spellings = [&slashed[..], &slashed[..end], &slashed[name_start..], &slashed[name_start..end]];
        let matches = |run: &&RuleRun| {
            spellings.iter().any(|spelling| run.plain.contains(*spelling)) || run.others.is_match(&marked)
        };
        self.0.iter().find(matches).map(|run| run.includes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_to_rsync() {
        // A path that ends in a slash is a directory.
        let cases: [(&str, &[&str], &[&str]); 12] = [
            ("a", &["a", "x/a", "a/"], &["ab", "a/x", "ba"]),
            ("/a", &["a", "a/"], &["x/a"]),
            ("a/", &["a/", "x/a/"], &["a"]),
            ("a/b", &["a/b", "x/a/b"], &["xa/b"]),
            ("*.o", &[".o", "x/y.o"], &["y.o/x"]),
            ("/a/*/c", &["a/b/c"], &["a/b/b/c", "a/c"]),
            ("a/**/c", &["a/b/b/c"], &["a/c"]),
            ("**/c", &["c", "a/b/c"], &["ac"]),
            ("a/***", &["a/", "a/b", "a/b/c/"], &["a", "ab/"]),
            ("[!a-c][[:digit:]]?", &["d1x"], &["b1x", "ddx", "d1"]),
            (r"\*[]]", &["*]"], &["a]"]),
            (r"a\b", &[r"a\b"], &["ab"]),
        ];
        for (pattern, matching, others) in cases {
            let filter = Filter::new(&[FilterRule { includes: false, pattern: pattern.into() }]).unwrap();
            for path in matching.iter().chain(others) {
                let verdict = filter.verdict(&RelPath::new(path.trim_end_matches('/')).unwrap(), path.ends_with('/'));
                assert_eq!(verdict.is_some(), matching.contains(path), "{pattern} and {path}");
            }
        }
    }
}
