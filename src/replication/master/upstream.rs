//! What a relay knows of its replica from its own master. Reads the ledger, and waits for a batch that is being published.
//!
//! A relay passes on only what it has published. So its watcher sees a file only while the ledger describes it, and
//! passes a delete or a rename on only if the master made it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::store::{Dir, Doing, Error, Ledger, Record, Result, stat_of};
use crate::wire::{Kind, RelPath, Stat};

pub struct Upstream {
    pub ledger: Arc<Ledger>,
    /// The paths that the master has deleted, and how often, until the journal has those deletes.
    deleted: Mutex<HashMap<RelPath, u32>>,
}

impl Upstream {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, deleted: Mutex::default() }
    }

    fn last_known(&self, path: &RelPath) -> Result<Option<Record>> {
        self.ledger
            .last_known(path)
            .map_err(io::Error::other)
            .doing("read the ledger for", path)
            .map_err(Error::generalised)
    }

    /// The record that describes what was `found`.
    pub fn record_of(&self, path: &RelPath, found: &Stat) -> Result<Option<Record>> {
        // A directory changes with its entries.
        let is_dir =
            |record: &Record| found.kind == Kind::Dir && record.stat.is_some_and(|stat| stat.kind == Kind::Dir);
        Ok(self.last_known(path)?.filter(|record| is_dir(record) || record.describes(found)))
    }

    /// What is at `path`, if this node has published it so.
    pub fn published(&self, dir: &Dir, path: &RelPath) -> Result<Option<(Stat, Record)>> {
        let look = || {
            let Some(found) = dir.stat(path)? else { return Ok(None) };
            Ok(self.record_of(path, &found)?.map(|record| (found, record)))
        };
        if let Some(published) = look()? {
            return Ok(Some(published));
        }
        // The change may only have been caught in the middle of being published.
        let _at_rest = self.ledger.publishing.write();
        look()
    }

    /// Whether someone else has written to a file that was published at `path`.
    pub fn is_damaged(&self, path: &RelPath, file: &File) -> Result<bool> {
        let look = || {
            let now = stat_of(file).doing("look at", path)?;
            let is_same_file = |record: &Record| record.stat.is_some_and(|stat| stat.inode == now.inode);
            Ok(self.last_known(path)?.filter(is_same_file).is_some_and(|record| record.is_altered(&now)))
        };
        if !look()? {
            return Ok(false);
        }
        let _at_rest = self.ledger.publishing.write();
        look()
    }

    /// Whether the ledger still has this inode at `path`, which it would not if the master had renamed it.
    pub fn still_has(&self, path: &RelPath, inode: u64) -> bool {
        let has_inode = |record: Record| record.stat.is_some_and(|stat| stat.inode == inode);
        let look =
            || !self.ledger.is_leaving(path) && self.last_known(path).is_ok_and(|record| record.is_some_and(has_inode));
        look() && {
            let _at_rest = self.ledger.publishing.write();
            look()
        }
    }

    pub fn is_awaited(&self, path: &RelPath) -> bool {
        self.ledger.get(path).is_ok_and(|record| record.is_some_and(|record| record.trust.is_wanted()))
    }

    pub fn note_delete(&self, path: &RelPath) {
        *self.deleted.lock().entry(path.clone()).or_default() += 1;
    }

    pub fn was_deleted(&self, path: &RelPath) -> bool {
        self.deleted.lock().contains_key(path)
    }

    pub fn forget_delete(&self, path: &RelPath) {
        let mut deleted = self.deleted.lock();
        match deleted.get_mut(path) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = deleted.remove(path),
        }
    }
}
