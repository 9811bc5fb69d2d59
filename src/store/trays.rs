//! Lends out *trays*: temporary directories inside a staging directory, each for one thread's run of small files.
//! Makes and removes them on disk.
//!
//! A directory has one lock for all its creates and renames, and each of those searches its names. In a tray the lock
//! is free and the names are few. A tray is lent again once it is empty, and all are removed when none is in use.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::error::Result;
use super::staging::{Staged, StagedEntry, Staging};
use crate::wire::RelPath;

struct Tray {
    inside: Staging,
    /// Dropping the entry removes the directory.
    _entry: StagedEntry,
}

type SpareTrays = Mutex<Vec<Tray>>;

/// The trays of one staging directory. Only the loans keep the spare ones alive.
#[derive(Default)]
pub(super) struct Trays(Mutex<Weak<SpareTrays>>);

/// The use of a tray. Each file in the tray has a share of it.
pub(super) struct TrayLoan {
    inside: Staging,
    /// `None` only while the loan is being dropped.
    tray: Option<Tray>,
    spare: Arc<SpareTrays>,
}

impl Trays {
    fn spare(&self) -> Arc<SpareTrays> {
        let mut known = self.0.lock();
        let spare = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&spare);
        spare
    }

    pub fn lend(&self, staging: &Staging) -> std::io::Result<Arc<TrayLoan>> {
        let spare = self.spare();
        let reused = spare.lock().pop();
        let make = || staging.temporary_staging().map(|(_entry, inside)| Tray { inside, _entry });
        let tray = reused.map_or_else(make, Ok)?;
        Ok(Arc::new(TrayLoan { inside: tray.inside.clone(), tray: Some(tray), spare }))
    }
}

impl TrayLoan {
    /// An empty file that is removed unless it is published.
    pub fn temporary(self: &Arc<Self>, destination: &RelPath, mode: u32) -> Result<Staged> {
        self.inside.temporary_in_tray(destination, mode, self.clone())
    }
}

impl Drop for TrayLoan {
    fn drop(&mut self) {
        self.spare.lock().extend(self.tray.take());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Owner, Tree};

    #[test]
    fn a_tray_is_lent_again_once_empty_and_none_outlives_the_last_file() {
        let top = tempfile::tempdir().unwrap();
        let staging = Staging::open(&Tree::open(top.path()).unwrap(), Owner::Copy).unwrap();
        let count = || std::fs::read_dir(top.path().join(".nzptstmp")).unwrap().count();
        let trays = Trays::default();
        let stage = || trays.lend(&staging).unwrap().temporary(&RelPath::ROOT, 0o600).unwrap();
        let first = stage();
        drop(stage());
        let third = stage();
        assert_eq!(count(), 2);
        drop((first, third));
        assert_eq!(count(), 0);
    }

    #[test]
    fn the_next_user_removes_the_trays_of_a_crash() {
        let top = tempfile::tempdir().unwrap();
        let tree = Tree::open(top.path()).unwrap();
        let staging_dir = top.path().join(".nzptstmp");
        let staging = Staging::open(&tree, Owner::Copy).unwrap();
        let staged = Trays::default().lend(&staging).unwrap().temporary(&RelPath::ROOT, 0o600).unwrap();
        // A crash leaves the files and takes the lock, as a copy of the directory does.
        let left = top.path().join("left");
        assert!(std::process::Command::new("cp").arg("-a").arg(&staging_dir).arg(&left).status().unwrap().success());
        drop((staged, staging));
        std::fs::rename(left, &staging_dir).unwrap();
        assert_eq!(std::fs::read_dir(&staging_dir).unwrap().count(), 1);
        Staging::open(&tree, Owner::Copy).unwrap();
        assert_eq!(std::fs::read_dir(&staging_dir).unwrap().count(), 0);
    }
}
