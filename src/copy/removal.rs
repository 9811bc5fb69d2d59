//! `--remove-source-files`: removes each source once the sink has it for good. Takes file leases, and unlinks.

use std::collections::HashMap;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, unlinkat};

use super::messages::Failure;
use crate::store::aside::{SetAside, Spared};
use crate::store::{Tree, stored};
use crate::wire::{Kind, RelPath, Stat, Timestamp};

/// Names one state of one file. The ctime of a file that `is_linked` is left out, because removing a name moves it.
pub(super) fn identity_of(stat: &Stat, is_linked: bool) -> u64 {
    stored::version_of(&Stat { ctime: if is_linked { Timestamp::default() } else { stat.ctime }, ..*stat })
}

pub(super) fn has_identity(stat: &Stat, identity: u64) -> bool {
    [false, true].into_iter().any(|is_linked| identity_of(stat, is_linked) == identity)
}

/// A source as it was before it was read.
pub(super) struct Removal {
    tree: Tree,
    path: RelPath,
    identity: u64,
}

/// The sources that are on their way, by the path at which each lands and their identity.
#[derive(Default)]
pub(super) struct Removals(Mutex<HashMap<(RelPath, u64), Removal>>);

impl Removals {
    pub fn expect(&self, to: &RelPath, tree: &Tree, path: &RelPath, identity: u64) {
        let removal = Removal { tree: tree.clone(), path: path.clone(), identity };
        self.0.lock().entry((to.clone(), identity)).or_insert(removal);
    }

    pub fn take(&self, to: &RelPath, identity: u64) -> Option<Removal> {
        self.0.lock().remove(&(to.clone(), identity))
    }
}

impl Removal {
    fn carry_out(&self) -> Result<(), Spared> {
        let Self { tree, path, identity } = self;
        let failed = |error: &dyn std::fmt::Display| Spared::Failed(error.to_string());
        let Some(stat) = tree.stat(path).map_err(|error| failed(&error))? else { return Ok(()) };
        if !has_identity(&stat, *identity) {
            return Err(Spared::InUse);
        }
        if stat.kind == Kind::Symlink {
            let dir = tree.dir(&path.parent()).map_err(|error| failed(&error))?;
            return unlinkat(dir, path.name(), AtFlags::empty()).map_err(|error| failed(&error));
        }
        SetAside::new(tree, path, &stat, true)?.delete_or_restore()
    }

    fn failure(&self, spared: Spared) -> Failure {
        let why = match spared {
            Spared::InUse => "it has changed since it was read, or is open for writing".into(),
            Spared::Companion => "it is the journal of a database that stays".into(),
            Spared::Failed(cause) => cause,
        };
        Failure { path: self.path.to_string(), cause: format!("{} is not removed from the source: {why}", self.path) }
    }
}

/// Removes sources until there are no more, and returns why some stay. It blocks.
pub(super) fn remove_all(removals: impl Iterator<Item = Removal>) -> Vec<Failure> {
    let mut failures = Vec::new();
    let mut journals = Vec::new();
    for removal in removals {
        match removal.carry_out() {
            Ok(()) => {}
            // A journal goes only after its database.
            Err(Spared::Companion) => journals.push(removal),
            Err(spared) => failures.push(removal.failure(spared)),
        }
    }
    failures.extend(journals.iter().filter_map(|journal| Some(journal.failure(journal.carry_out().err()?))));
    failures
}
