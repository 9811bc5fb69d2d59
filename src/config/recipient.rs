//! Where a master or a relay replicates to: a node, or one directory of a collector. Touches nothing.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::values::Address;

/// The directory's state is kept under its name, which must fit a file's.
const MOST_DIR_BYTES: usize = 200;

/// A directory of a collector, relative to its `DATA_DIR`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct CollectedDir(String);

impl CollectedDir {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether the two are different, and could still share files on some file system.
    pub fn overlaps(&self, other: &Self) -> bool {
        let mut pairs = self.0.split('/').zip(other.0.split('/'));
        self != other && pairs.all(|(ours, theirs)| ours.eq_ignore_ascii_case(theirs))
    }

    /// What is left of a path under `DATA_DIR`, if it lies in this directory.
    pub fn strip_from<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        let rest = path.strip_prefix(self.0.as_bytes())?;
        if rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"/") }
    }
}

impl FromStr for CollectedDir {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let dir = text.trim_end_matches('/');
        let is_plain = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter))
        };
        if dir.len() > MOST_DIR_BYTES || !dir.split('/').all(is_plain) {
            return Err(format!(
                "{text:?} cannot be a collector's directory; use a relative path of up to {MOST_DIR_BYTES} letters, \
                 digits, dots, dashes and underscores, in which no name starts with a dot or a dash"
            ));
        }
        Ok(Self(dir.into()))
    }
}

impl TryFrom<String> for CollectedDir {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for CollectedDir {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

/// One item of `SUBORDINATES` or `RELAY_TO`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Recipient {
    pub address: Address,
    pub dir: Option<CollectedDir>,
}

impl Recipient {
    /// Whether a user who types `typed` can mean this recipient. `node_name` is what it calls itself, if that is known.
    pub fn is_called(&self, node_name: Option<&str>, typed: &str) -> bool {
        let is_meant = |other: Self| other.address == self.address && (other.dir.is_none() || other.dir == self.dir);
        node_name == Some(typed) || self.address.host.eq_ignore_ascii_case(typed) || typed.parse().is_ok_and(is_meant)
    }
}

impl From<Address> for Recipient {
    fn from(address: Address) -> Self {
        Self { address, dir: None }
    }
}

impl FromStr for Recipient {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err(format!("{text:?} is not an address; use HOST[:PORT][/DIR], with no scheme"));
        }
        match text.split_once('/') {
            Some((address, dir)) => Ok(Self { address: address.parse()?, dir: Some(dir.parse()?) }),
            None => text.parse::<Address>().map(Self::from),
        }
    }
}

impl TryFrom<String> for Recipient {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Recipient> for String {
    fn from(recipient: Recipient) -> Self {
        recipient.to_string()
    }
}

impl fmt::Display for Recipient {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(out)?;
        self.dir.iter().try_for_each(|dir| write!(out, "/{dir}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_cannot_leave_the_collector_or_be_one_of_its_own() {
        for bad in ["hub/", "hub//etc", "hub/..", "hub/a/../b", "hub/.nzptstmp", "hub/a b", "hub/-r", "pts://hub"] {
            assert!(bad.parse::<Recipient>().is_err(), "{bad}");
        }
        assert_eq!("[::1]:7/eu/web-1/".parse::<Recipient>().unwrap().to_string(), "[::1]:7/eu/web-1");
    }

    #[test]
    fn directories_overlap_by_whole_names() {
        let overlap = |one: &str, other: &str| one.parse::<CollectedDir>().unwrap().overlaps(&other.parse().unwrap());
        assert!(overlap("eu", "eu/web") && overlap("eu/web", "eu") && overlap("web", "Web"));
        assert!(!overlap("web", "web") && !overlap("web", "web1") && !overlap("eu/a", "eu/b"));
    }
}
