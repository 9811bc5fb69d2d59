//! The paths that the watcher could not look at. This module touches nothing.

use std::collections::BTreeMap;

use crate::store::Error;
use crate::wire::RelPath;

const MOST_REMEMBERED: usize = 10_000;

/// The watcher's faults, for other threads to show.
#[derive(Default)]
pub struct FaultList {
    pub all: Vec<Error>,
    /// The fault behind which the watcher waits, if it does.
    pub holding: Option<Error>,
}

struct MetFault {
    error: Error,
    /// What `Faults::meetings` was when the fault was last met.
    meeting: u64,
}

#[derive(Default)]
pub struct Faults {
    by_path: BTreeMap<RelPath, MetFault>,
    meetings: u64,
    /// The last [`FaultList`] is out of date.
    pub has_changed: bool,
}

impl Faults {
    /// Returns whether the path had no fault before, so that the error should be logged.
    pub fn note(&mut self, error: &Error) -> bool {
        if self.by_path.len() >= MOST_REMEMBERED && !self.contains(&error.path) {
            return false;
        }
        self.meetings += 1;
        let earlier =
            self.by_path.insert(error.path.clone(), MetFault { error: error.clone(), meeting: self.meetings });
        self.has_changed |= earlier.as_ref().is_none_or(|earlier| earlier.error.to_string() != error.to_string());
        earlier.is_none()
    }

    /// How often a fault has been met so far. A scan notes this when it starts.
    pub fn meetings(&self) -> u64 {
        self.meetings
    }

    /// Forgets the faults under `top` that were not met again after the first `meetings`.
    pub fn clear_unmet(&mut self, top: &RelPath, meetings: u64) {
        let count = self.by_path.len();
        self.by_path.retain(|path, fault| fault.meeting > meetings || !path.is_within(top));
        self.has_changed |= self.by_path.len() != count;
    }

    pub fn contains(&self, path: &RelPath) -> bool {
        self.by_path.contains_key(path)
    }

    fn under<'a>(&'a self, top: &'a RelPath) -> impl Iterator<Item = &'a Error> {
        let from_top = self.by_path.range(top.clone()..).map(|(_, fault)| &fault.error);
        from_top
            .take_while(|error| error.path.as_bytes().starts_with(top.as_bytes()))
            .filter(|error| error.path.is_within(top))
    }

    /// Whether a fault that may pass was met at or under `top`.
    pub fn may_pass_under(&self, top: &RelPath) -> bool {
        self.under(top).any(Error::may_pass)
    }

    /// `held_at` is the path behind which the watcher waits.
    pub fn list(&self, held_at: Option<&RelPath>) -> FaultList {
        FaultList {
            all: self.by_path.values().map(|fault| fault.error.clone()).collect(),
            holding: held_at.and_then(|top| self.under(top).next().cloned()),
        }
    }
}
