//! The kinds of value that parameters and arguments take. An error says what to write instead.
//! Reads only the host's name.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};

pub const DEFAULT_PORT: u16 = 52573;
const HIGHEST_CORE: usize = 1023;

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn number<T: FromStr + PartialOrd + fmt::Display>(text: &str, range: RangeInclusive<T>) -> Result<T, String> {
    let cure = || format!("use a whole number from {} to {}", range.start(), range.end());
    text.parse().ok().filter(|value| range.contains(value)).ok_or_else(cure)
}

pub(super) fn port(text: &str) -> Result<u16, String> {
    number(text, 1..=u16::MAX)
}

pub fn choice<T: Copy>(text: &str, options: &[(&str, T)]) -> Result<T, String> {
    if let Some((_, value)) = options.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)) {
        return Ok(*value);
    }
    let names: Vec<_> = options.iter().map(|(name, _)| *name).collect();
    Err(format!("use one of {}", names.join(", ")))
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    let words = [
        ("on", true),
        ("off", false),
        ("true", true),
        ("false", false),
        ("yes", true),
        ("no", false),
        ("1", true),
        ("0", false),
    ];
    choice(text, &words).map_err(|_| "use on or off".into())
}

/// The lines of a file, however an editor has ended them, and without a byte order mark.
pub(super) fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.trim_end_matches('\r').split('\r'))
}

/// The items of a comma-separated list, each of which may be quoted.
pub(super) fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(|item| unquoted(item.trim())).filter(|item| !item.is_empty())
}

pub(super) const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];

pub fn unquoted(text: &str) -> &str {
    let inside = |&(open, close): &(char, char)| {
        text.strip_prefix(open)?.strip_suffix(close).filter(|inner| !inner.contains(close))
    };
    QUOTES.iter().find_map(inside).unwrap_or(text)
}

pub(super) fn cpu_list(text: &str) -> Result<Vec<usize>, String> {
    const CURE: &str = "use auto, off or a list of cores such as 0-3,8";
    let mut cores = Vec::new();
    for item in list(text) {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let first = number(first.trim(), 0..=HIGHEST_CORE).map_err(|_| CURE)?;
        let last = number(last.trim(), first..=HIGHEST_CORE).map_err(|_| CURE)?;
        cores.extend(first..=last);
    }
    if cores.is_empty() { Err(CURE.into()) } else { Ok(cores) }
}

/// Splits a command into its words as a shell would, and does none of a shell's other work.
pub(super) fn command(text: &str) -> Result<Vec<String>, String> {
    let words = shlex::split(text).filter(|words| !words.is_empty()).ok_or("a quote is not closed")?;
    let is_operator =
        |word: &&String| ["|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1", "{}"].contains(&word.as_str());
    match words.iter().find(is_operator) {
        Some(word) => Err(format!(
            "no shell runs it, so {word} would be an argument; name a script, which gets the path as its last argument"
        )),
        None => Ok(words),
    }
}

/// Parses `30s`, `10m`, `7d` or bare seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let bare = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    bare.or_else(|| humantime::parse_duration(text).ok()).ok_or_else(|| "use a time such as 30s, 10m or 7d".into())
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut host = text;
        let mut port = DEFAULT_PORT;
        let is_ipv6_without_port = text.ends_with(']') || text.parse::<Ipv6Addr>().is_ok();
        if !is_ipv6_without_port && let Some((before, after)) = text.rsplit_once(':') {
            host = before;
            port = self::port(after).map_err(|cure| format!("for the port of {text:?}, {cure}"))?;
        }
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let is_name =
            !host.is_empty() && host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
        if !is_name && host.parse::<Ipv6Addr>().is_err() {
            return Err(format!(
                "{text:?} is not an address; use HOST, HOST:PORT or [IPV6]:PORT, with commas between them"
            ));
        }
        Ok(Self { host: host.to_ascii_lowercase(), port })
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

/// Where a daemon listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListenAddress {
    /// `None` means every address.
    pub ip: Option<IpAddr>,
    pub port: u16,
}

impl ListenAddress {
    pub fn is_everywhere(self) -> bool {
        self.ip.is_none_or(|ip| ip.is_unspecified())
    }

    /// Whether only one of the two can be listened on at a time.
    pub fn collides_with(self, other: Self) -> bool {
        self.port == other.port && (self.ip == other.ip || self.is_everywhere() || other.is_everywhere())
    }
}

/// Gitignore-style patterns, relative to `DATA_DIR`.
#[derive(Clone, Debug)]
pub struct Patterns {
    text: String,
    matcher: Gitignore,
}

impl Patterns {
    /// The word `none` means no patterns, as it does for other parameters. `**/none` matches a file of that name.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("none") {
            return Ok(Self::default());
        }
        let mut builder = GitignoreBuilder::new(".");
        for pattern in list(text) {
            builder
                .add_line(None, pattern)
                .map_err(|error| format!("{error}; use gitignore patterns with commas between them"))?;
        }
        Ok(Self { text: text.into(), matcher: builder.build().map_err(|error| error.to_string())? })
    }

    /// For patterns where a space in place of a comma would go unnoticed until a half file was loaded.
    pub(super) fn parse_without_bare_spaces(text: &str) -> Result<Self, String> {
        match list(text).find(|pattern| pattern.replace("\\ ", "").contains(char::is_whitespace)) {
            Some(pattern) => Err(format!(
                "{pattern:?} may be one pattern or several; put commas between patterns, and a backslash before a space in one"
            )),
            None => Self::parse(text),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.matcher.is_empty()
    }

    /// As in git, a directory that matches takes everything under it along.
    pub fn matches(&self, path: &Path, is_dir: bool) -> bool {
        if self.is_empty() {
            return false;
        }
        let levels = path.ancestors().take_while(|level| !level.as_os_str().is_empty());
        levels.enumerate().any(|(height, level)| self.matcher.matched(level, is_dir || height > 0).is_ignore())
    }
}

impl Default for Patterns {
    fn default() -> Self {
        Self { text: String::new(), matcher: Gitignore::empty() }
    }
}

impl PartialEq for Patterns {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_word_none_is_no_pattern() {
        let file = Path::new("none");
        assert!(!Patterns::parse("none").unwrap().matches(file, false));
        assert!(Patterns::parse("**/none").unwrap().matches(file, false));
    }

    #[test]
    fn addresses_take_an_optional_port() {
        for (text, shown) in [
            ("Sub1", "sub1:52573"),
            ("a:1", "a:1"),
            ("::1", "[::1]:52573"),
            ("[::1]", "[::1]:52573"),
            ("[::1]:9", "[::1]:9"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
        for text in ["a:0", "a:70000", "a b", "a;b", ":1", "pts://a"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn patterns_follow_gitignore() {
        let patterns = Patterns::parse("*.tmp, !keep.tmp, /top, cache/").unwrap();
        let matches = |path: &str| patterns.matches(Path::new(path), false);
        assert!(matches("a/b.tmp") && matches("top") && matches("a/cache/keep.tmp") && matches(".x.tmp"));
        assert!(!matches("keep.tmp") && !matches("a/top") && !matches("cache"));
    }
}
