//! What the user asks of a copy besides its paths. Both ends get all of it. Touches nothing.

use serde::{Deserialize, Serialize};

use super::alteration::Alteration;
use crate::config::wildcards::{Filter, FilterRule};
use crate::config::{Config, Invalid, Patterns};
use crate::wire::RelPath;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Options {
    /// The parameters travel as text, because each end applies them to defaults that fit its own machine.
    pub params: String,
    /// Both ends are in one process.
    pub is_local: bool,
    pub trust_mtime: bool,
    pub rules: Vec<FilterRule>,
    pub naming: Naming,
    pub follows_links: bool,
    pub stays_on_file_system: bool,
    pub removes_sources: bool,
    pub deletes: bool,
    pub most_deletions: Option<u64>,
    pub allows_empty_source: bool,
    pub existing: Existing,
    pub link_dests: Vec<Vec<u8>>,
    pub backup_dir: Option<Vec<u8>>,
    pub alteration: Alteration,
    /// The user hears of each file that is sent or deleted.
    pub names_files: bool,
}

/// What the sources are called at the destination.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Naming {
    /// Each by its last name.
    #[default]
    Plain,
    /// Each by its whole path, or by what follows a `/./` in it.
    Relative,
    /// Like `Relative`, for a list of paths under the only source.
    Listed { recurses: bool },
}

/// What becomes of a file that is at the destination already.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Existing {
    #[default]
    IsReplaced,
    StaysIfNewer,
    Stays,
}

impl Options {
    pub fn config(&self) -> Result<Config, Invalid> {
        let config = super::params::config(&self.params)?;
        if self.is_local { super::params::for_one_host(config) } else { Ok(config) }
    }

    pub(super) fn exclusions(&self) -> Result<Exclusions, Invalid> {
        Ok(Exclusions { filter: Filter::new(&self.rules)?, param: self.config()?.exclude })
    }

    /// Whether the sink has work left when all operations are done.
    pub(super) fn needs_conclusion(&self) -> bool {
        self.deletes || !self.link_dests.is_empty()
    }
}

/// The paths that a copy neither sends nor deletes.
#[derive(Default)]
pub(super) struct Exclusions {
    filter: Filter,
    param: Patterns,
}

impl Exclusions {
    /// `name` is the path from the top of the copy.
    pub fn contain(&self, name: &RelPath, is_dir: bool) -> bool {
        !name.is_root()
            && (self.filter.verdict(name, is_dir) == Some(false) || self.param.matches(name.as_path(), is_dir))
    }
}
