//! Paths that cannot leave the tree they are relative to.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub const MOST_NAME_BYTES: usize = 255;
const MAX_PATH_BYTES: usize = 4095;
/// Names that start with this belong to pts at the top of a tree.
const RESERVED_PREFIX: &[u8] = b".nzpts";
/// Names that start with this belong to pts at any depth.
pub const OWN_NAME_PREFIX: &str = ".nzptsown-";

/// Names joined by `/`, none of them empty, `.` or `..`. The empty path is the tree's root.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>")]
pub struct RelPath(Vec<u8>);

impl TryFrom<Vec<u8>> for RelPath {
    type Error = std::io::Error;

    fn try_from(bytes: Vec<u8>) -> Result<Self, Self::Error> {
        let legal =
            |name: &[u8]| !matches!(name, b"" | b"." | b"..") && name.len() <= MOST_NAME_BYTES && !name.contains(&0);
        let cause = if bytes.len() > MAX_PATH_BYTES {
            "the path is longer than 4095 bytes"
        } else if !bytes.is_empty() && !bytes.split(|&byte| byte == b'/').all(legal) {
            "the path is absolute, or has a name that is empty, too long, `.` or `..`"
        } else {
            return Ok(Self(bytes));
        };
        Err(std::io::Error::new(std::io::ErrorKind::InvalidFilename, cause))
    }
}

impl RelPath {
    pub const ROOT: Self = Self(Vec::new());

    pub fn new(bytes: impl AsRef<[u8]>) -> std::io::Result<Self> {
        bytes.as_ref().to_vec().try_into()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether this is, or lies under, a name that pts keeps for itself.
    pub fn is_reserved(&self) -> bool {
        self.0.starts_with(RESERVED_PREFIX) || self.names().any(|name| name.starts_with(OWN_NAME_PREFIX.as_bytes()))
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }

    pub fn name(&self) -> &[u8] {
        self.0.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    /// The root is its own parent.
    pub fn parent(&self) -> Self {
        Self(self.0[..self.0.iter().rposition(|&byte| byte == b'/').unwrap_or(0)].to_vec())
    }

    /// This path and those above it, longest first, without the root.
    pub fn ancestry(&self) -> impl Iterator<Item = Self> + use<> {
        std::iter::successors(Some(self.clone()), |path| Some(path.parent())).take_while(|path| !path.is_root())
    }

    pub fn join(&self, tail: &[u8]) -> std::io::Result<Self> {
        let separator: &[u8] = if self.is_root() || tail.is_empty() { b"" } else { b"/" };
        [&self.0, separator, tail].concat().try_into()
    }

    fn below(&self, top: &Self) -> Option<&[u8]> {
        match self.0.strip_prefix(top.as_bytes())? {
            rest if top.is_root() || rest.is_empty() => Some(rest),
            rest => rest.strip_prefix(b"/"),
        }
    }

    /// Whether this is `top` or lies under it.
    pub fn is_within(&self, top: &Self) -> bool {
        self.below(top).is_some()
    }

    /// Where this path is after `from` was renamed to `to`, if that moved it.
    pub fn rebased(&self, from: &Self, to: &Self) -> Option<Self> {
        to.join(self.below(from)?).ok()
    }

    /// The byte strings between which everything under this path sorts.
    pub fn descendant_keys(&self) -> std::ops::Range<Vec<u8>> {
        if self.is_root() {
            return vec![1]..vec![u8::MAX; MOST_NAME_BYTES + 1];
        }
        [&self.0[..], b"/"].concat()..[&self.0[..], b"0"].concat()
    }
}

/// Makes any bytes safe for a log or a terminal. Different inputs stay different.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for piece in bytes.as_ref().utf8_chunks() {
        for letter in piece.valid().chars() {
            let reorders_text = matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if letter.is_control() || letter == '\\' || reorders_text {
                text.extend(letter.escape_default());
            } else {
                text.push(letter);
            }
        }
        for byte in piece.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// Makes a peer's message safe to show. Any names in it were escaped by the peer.
pub fn one_line(message: &str) -> String {
    message.split('\\').map(printable).collect::<Vec<_>>().join("\\")
}

impl fmt::Display for RelPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_root() { out.pad(".") } else { out.pad(&printable(&self.0)) }
    }
}

impl fmt::Debug for RelPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{decode, encode};

    fn path(text: &str) -> RelPath {
        RelPath::new(text).unwrap()
    }

    #[test]
    fn paths_that_could_escape_do_not_decode() {
        for bad in ["/etc", "..", "a/../b", "a//b", "a/", "./a", "a\0b", &"x".repeat(256), &"x/".repeat(2048)] {
            assert!(decode::<RelPath>(&encode(&bad.as_bytes())).is_err(), "{bad}");
        }
        assert_eq!(decode::<RelPath>(&encode(&path("...a/-b"))).unwrap(), path("...a/-b"));
    }

    #[test]
    fn containment_goes_by_whole_names() {
        assert!(path("a/b").is_within(&path("a")) && path("a").is_within(&RelPath::ROOT));
        assert!(!path("ab").is_within(&path("a")));
        assert_eq!(path("a/b/c").rebased(&path("a/b"), &path("z")), Some(path("z/c")));
        assert!(path("a").descendant_keys().contains(&b"a/\xff".to_vec()));
        assert!(!path("a").descendant_keys().contains(&b"a.b".to_vec()));
    }

    #[test]
    fn names_stay_text() {
        assert_eq!(printable(b"a\n\x1b[2J\xff\\x\xc3\xa9"), "a\\n\\u{1b}[2J\\xff\\\\xé");
    }
}
