//! The parameters that decide what is sent, and in which lane. This module touches nothing.

use std::time::Duration;

use crate::config::{Config, Patterns};
use crate::wire::control::Lane;
use crate::wire::{Kind, RelPath};

pub struct Rules {
    pub priority: Patterns,
    pub exclude: Patterns,
    pub append_only: Patterns,
    pub whole_files: Patterns,
    pub propagate_deletes: bool,
    pub scrub_every: Option<Duration>,
    /// The tree is a replica, whose ledger says which files there are, and which of them are finished.
    pub is_relay: bool,
}

impl From<&Config> for Rules {
    fn from(config: &Config) -> Self {
        let Config { priority, exclude, append_only, whole_files, propagate_deletes, scrub_every, .. } = config.clone();
        Self {
            priority,
            exclude,
            append_only,
            whole_files,
            propagate_deletes,
            scrub_every,
            is_relay: config.is_relay(),
        }
    }
}

/// A copy or a restore into a directory under `DATA_DIR` stages its files there, in `.nzptstmp-UID`.
fn is_guests_staging(name: &[u8]) -> bool {
    name.strip_prefix(b".nzptstmp-").is_some_and(|user| user.iter().all(u8::is_ascii_digit))
}

impl Rules {
    pub fn lane_for(&self, path: &RelPath, kind: Kind) -> Lane {
        if kind != Kind::Dir && self.priority.matches(path.as_path(), false) { Lane::Urgent } else { Lane::Ordered }
    }

    pub fn is_whole_file(&self, path: &RelPath) -> bool {
        self.whole_files.matches(path.as_path(), false)
    }

    /// A relay's whole files are finished as soon as they are there.
    pub fn awaits_close_of(&self, path: &RelPath) -> bool {
        !self.is_relay && self.is_whole_file(path)
    }

    pub fn excludes(&self, path: &RelPath, kind: Kind) -> bool {
        path.is_reserved()
            || path.names().any(is_guests_staging)
            || self.exclude.matches(path.as_path(), kind == Kind::Dir)
    }
}
