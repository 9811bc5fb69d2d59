//! The parameters that decide what is sent, and in which lane. This module touches nothing.

use std::time::Duration;

use crate::config::{Config, Patterns};
use crate::wire::control::Lane;
use crate::wire::{Kind, RelPath};

pub struct Rules {
    pub priority: Patterns,
    pub exclude: Patterns,
    pub append_only: Patterns,
    pub propagate_deletes: bool,
    pub scrub_every: Option<Duration>,
}

impl From<&Config> for Rules {
    fn from(config: &Config) -> Self {
        let Config { priority, exclude, append_only, propagate_deletes, scrub_every, .. } = config.clone();
        Self { priority, exclude, append_only, propagate_deletes, scrub_every }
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

    pub fn excludes(&self, path: &RelPath, kind: Kind) -> bool {
        path.is_reserved()
            || path.names().any(is_guests_staging)
            || self.exclude.matches(path.as_path(), kind == Kind::Dir)
    }
}
