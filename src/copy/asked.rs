//! What a pull has asked for. The other host may write nothing beside it. Touches nothing.

use std::collections::HashSet;

use anyhow::Result;

use super::options::Naming;
use super::places::{as_path, means_contents};
use super::sources::split_relative;
use crate::config::wildcards::{Wildcards, has_wildcard};
use crate::store::parent_and_name;
use crate::wire::RelPath;

struct PathSet {
    plain: HashSet<RelPath>,
    wildcards: Wildcards,
}

impl PathSet {
    fn new(plain: HashSet<RelPath>, has_wildcards: bool) -> Result<Self> {
        let patterns = plain.iter().map(RelPath::as_bytes).filter(|path| has_wildcards && has_wildcard(path));
        Ok(Self { wildcards: Wildcards::new(patterns)?, plain })
    }

    fn contains(&self, path: &RelPath) -> bool {
        self.plain.contains(path) || self.wildcards.matches(path.as_bytes())
    }
}

pub(super) struct AskedFor {
    tops: PathSet,
    /// The directories on the way to those.
    ways: PathSet,
    /// Whether a top may be a name that begins with a dot, and that only a wildcard matches.
    has_hidden_tops: bool,
}

impl AskedFor {
    fn new(tops: HashSet<RelPath>, has_wildcards: bool) -> Result<Self> {
        let ways = tops.iter().flat_map(|top| top.parent().ancestry()).collect();
        let has_hidden_tops = tops.iter().any(|top| top.names().any(|name| name.starts_with(b".")));
        Ok(Self { tops: PathSet::new(tops, has_wildcards)?, ways: PathSet::new(ways, has_wildcards)?, has_hidden_tops })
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

    /// `*` must not bring a `.bashrc`.
    fn may_be_named(&self, path: &RelPath) -> bool {
        self.has_hidden_tops || !path.names().any(|name| name.starts_with(b"."))
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        path.ancestry().any(|level| self.may_be_named(&level) && self.tops.contains(&level))
    }

    pub fn leads_through(&self, dir: &RelPath) -> bool {
        self.may_be_named(dir) && self.ways.contains(dir)
    }
}
