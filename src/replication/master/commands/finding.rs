//! What a long command tells whoever ran it. This module touches nothing.

use std::fmt;
use std::sync::{Arc, Weak};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::replication::master::member::Member;
use crate::wire::RelPath;

/// Something that `wait`, `verify` or `prune` has to say about one path.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub path: String,
    pub subordinate: Option<String>,
    pub text: String,
    pub is_failure: bool,
}

impl Finding {
    pub fn note(path: &RelPath, text: impl Into<String>) -> Self {
        Self { path: path.to_string(), subordinate: None, text: text.into(), is_failure: false }
    }

    pub fn failed(path: &RelPath, text: impl Into<String>) -> Self {
        Self { is_failure: true, ..Self::note(path, text) }
    }

    pub(super) fn on(self, member: &Member) -> Self {
        Self { subordinate: Some(member.to_string()), ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.subordinate {
            Some(subordinate) => write!(out, "{}: {} (subordinate {subordinate})", self.path, self.text),
            None => write!(out, "{}: {}", self.path, self.text),
        }
    }
}

/// Whoever ran a long command.
pub trait Client: Sync {
    fn report(&self, finding: Finding);
    fn has_left(&self) -> bool;
}

/// Stands in for a command, where the daemon itself waits. It has left once the value that it was made with is dropped.
pub struct FailureCollector {
    first: Mutex<Option<Finding>>,
    caller: Weak<()>,
}

impl FailureCollector {
    pub fn new(caller: &Arc<()>) -> Self {
        Self { first: Mutex::default(), caller: Arc::downgrade(caller) }
    }

    /// Fails with the first failure, if there was one.
    pub fn into_result(self) -> Result<()> {
        self.first.into_inner().map_or(Ok(()), |failure| bail!("{failure}"))
    }
}

impl Client for FailureCollector {
    fn report(&self, finding: Finding) {
        if finding.is_failure {
            self.first.lock().get_or_insert(finding);
        }
    }

    fn has_left(&self) -> bool {
        self.caller.strong_count() == 0
    }
}
