//! What a long command tells whoever ran it. This module touches nothing.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::replication::master::peer::PeerHandle;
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
    pub(super) fn note(path: &RelPath, text: impl Into<String>) -> Self {
        Self { path: path.to_string(), subordinate: None, text: text.into(), is_failure: false }
    }

    pub(super) fn failed(path: &RelPath, text: impl Into<String>) -> Self {
        Self { is_failure: true, ..Self::note(path, text) }
    }

    pub(super) fn on(self, peer: &PeerHandle) -> Self {
        Self { subordinate: Some(peer.address.to_string()), ..self }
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
