//! Has the history save what a replica's operation is about to displace.

use super::ledger_batch::LedgerBatch;
use crate::history::{Displaced, LEAST_LINKED_BYTES, Mover, SharedRanges, Successor};
use crate::store::{IntentRecord, Record, Result, Trust};
use crate::wire::{Attributes, Kind, RelPath, Stat};

/// A file's first `size` bytes, in their places.
pub fn all_of(size: u64) -> SharedRanges {
    (size > 0).then_some((0..size, 0)).into_iter().collect()
}

/// The file that was `found`, once it has this size and these attributes, and has lost no byte.
pub fn grown(found: &Stat, size: u64, attributes: &Attributes) -> Successor {
    let shared = all_of(found.size);
    Successor { inode: found.inode, size, mtime: attributes.meta.mtime, shared, keeps_xattrs: size > found.size }
}

impl LedgerBatch<'_, '_> {
    /// Runs `note`, which hands the history the entry at `path`.
    fn displacing<T>(
        &mut self,
        path: &RelPath,
        found: &Stat,
        successor: Option<Successor>,
        note: impl FnOnce(&mut Self, &Displaced<'_>) -> Result<T>,
    ) -> Result<T> {
        let record = self.record(path)?.filter(|record| record.describes(found));
        let is_torn = record.is_some_and(|record| record.trust == Trust::Torn);
        let leaves = successor.as_ref().is_none_or(|next| next.inode != found.inode);
        let displaced = Displaced { path, found: *found, is_vouched: record.is_some(), is_torn, successor };
        // A hard link changes the ctime, and the file must stay known as ours if its operation then stops short.
        let may_be_linked = leaves && found.kind == Kind::File && found.size > LEAST_LINKED_BYTES;
        let Some(record) = record.filter(|_| may_be_linked) else { return note(self, &displaced) };
        self.intend(IntentRecord::change(path, record.lineage, record.as_of, found, found.size))?;
        let outcome = note(self, &displaced);
        if let Some(now) = self.tree().stat(path)?.filter(|now| *now == Stat { ctime: now.ctime, ..*found }) {
            self.set(path, Some(Record { stat: Some(now), ..record }));
        }
        outcome
    }

    /// Call before the entry is changed or replaced by `successor`, or deleted if there is none.
    pub fn save(&mut self, path: &RelPath, found: &Stat, successor: Option<Successor>) -> Result<()> {
        self.displacing(path, found, successor, |batch, displaced| {
            batch.publisher.destination.history.note_displaced(batch.tree(), displaced);
            Ok(())
        })
    }

    pub fn note_created(&self, path: &RelPath) {
        self.publisher.destination.history.note_created(self.tree(), &[path]);
    }

    pub fn save_and_unlink(&mut self, path: &RelPath, found: &Stat) -> Result<()> {
        if found.kind != Kind::Dir {
            self.save(path, found, None)?;
        }
        self.publisher.unlink(path, found.kind).map(drop)
    }

    /// Runs `rename`, which moves an entry over `victim` if there is one.
    pub fn moving(
        &mut self,
        paths @ [from, to]: [&RelPath; 2],
        victim: Option<Stat>,
        rename: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let tree = self.tree();
        let history = &self.publisher.destination.history;
        let Some(found) = tree.stat(from)? else { return rename(self) };
        let mover =
            Mover { stat: found.into(), is_vouched: self.record(from)?.is_some_and(|record| record.describes(&found)) };
        match victim {
            Some(victim) => self.displacing(to, &victim, None, |batch, displaced| {
                history.note_move(tree, paths, mover, Some(displaced), || rename(batch))
            }),
            None => history.note_move(tree, paths, mover, None, || rename(self)),
        }
    }
}
