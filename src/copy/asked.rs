//! What a pull has asked for. The other host may write nothing beside it. Touches nothing.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::options::Naming;
use super::places::{as_path, means_contents};
use super::sources::split_relative;
use crate::config::wildcards::{Wildcards, has_wildcard};
use crate::store::parent_and_name;
use crate::wire::RelPath;

/// For each name of a path, whether it begins with a dot.
fn dots_of(path: &RelPath) -> Vec<bool> {
    path.names().map(|name| name.starts_with(b".")).collect()
}

struct PathSet {
    plain: HashSet<RelPath>,
    /// By their dots, because only a dot matches the dot that begins a name. `*` must not bring a `.bashrc`.
    wildcards: HashMap<Vec<bool>, Wildcards>,
}

impl PathSet {
    fn new(plain: HashSet<RelPath>, has_wildcards: bool) -> Result<Self> {
        let mut by_dots = HashMap::<_, Vec<_>>::new();
        for pattern in plain.iter().filter(|path| has_wildcards && has_wildcard(path.as_bytes())) {
            by_dots.entry(dots_of(pattern)).or_default().push(pattern.as_bytes());
        }
        let wildcards = by_dots.into_iter().map(|(dots, patterns)| Ok((dots, Wildcards::new(patterns)?)));
        Ok(Self { wildcards: wildcards.collect::<Result<_>>()?, plain })
    }

    fn contains(&self, path: &RelPath) -> bool {
        self.plain.contains(path)
            || self.wildcards.get(&dots_of(path)).is_some_and(|found| found.matches(path.as_bytes()))
    }
}

pub(super) struct AskedFor {
    tops: PathSet,
    /// The directories on the way to those.
    ways: PathSet,
}

impl AskedFor {
    fn new(tops: HashSet<RelPath>, has_wildcards: bool) -> Result<Self> {
        let ways = tops.iter().flat_map(|top| top.parent().ancestry()).collect();
        Ok(Self { tops: PathSet::new(tops, has_wildcards)?, ways: PathSet::new(ways, has_wildcards)? })
    }

    pub fn only(path: RelPath) -> Result<Self> {
        Self::new([path].into(), false)
    }

    /// `None` if one of the sources stands for whatever is in a directory.
    pub fn sources(sources: &[Vec<u8>], naming: Naming) -> Result<Option<Self>> {
        // A path that has no name at the destination is the other host's to refuse.
        let name = |typed: &Vec<u8>| match naming {
            Naming::Plain if means_contents(typed) => Some(RelPath::ROOT),
            Naming::Plain => Some(parent_and_name(as_path(typed)).ok()?.1),
            _ => Some(split_relative(typed).ok()?.1),
        };
        let tops: HashSet<_> = sources.iter().filter_map(name).collect();
        let has_wildcards = !matches!(naming, Naming::Listed { .. });
        (!tops.contains(&RelPath::ROOT)).then(|| Self::new(tops, has_wildcards)).transpose()
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        path.ancestry().any(|level| self.tops.contains(&level))
    }

    pub fn leads_through(&self, dir: &RelPath) -> bool {
        self.ways.contains(dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_no_hidden_name_whatever_else_is_asked_for() {
        let asked = AskedFor::sources(&[b"dir/*".into(), b".p*".into()], Naming::Plain).unwrap().unwrap();
        let covers = |path| asked.covers(&RelPath::new(path).unwrap());
        assert_eq!(["a", "a/.b", ".profile", ".bashrc"].map(covers), [true, true, true, false]);
    }
}
