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

impl Rules {
    pub fn lane_for(&self, path: &RelPath, kind: Kind) -> Lane {
        if kind != Kind::Dir && self.priority.matches(path.as_path(), false) { Lane::Urgent } else { Lane::Ordered }
    }

    pub fn excludes(&self, path: &RelPath, kind: Kind) -> bool {
        path.is_reserved() || self.exclude.matches(path.as_path(), kind == Kind::Dir)
    }
}
