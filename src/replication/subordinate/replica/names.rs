//! Publishes a replica's operations that carry no bytes: directories, links, renames and deletes.

use std::io;

use super::ledger_batch::LedgerBatch;
use super::steps::{all_of, grown};
use crate::files::target::{Obstacle, require_moved};
use crate::history::Successor;
use crate::store::{
    Doing, Error, IntentRecord, LedgerChange, Record, Result, Trust, Walk, companions, content, stat_of,
};
use crate::wire::control::{Action, Op};
use crate::wire::{Attributes, Kind, Meta, RelPath, Stat};

impl LedgerBatch<'_, '_> {
    fn dir(&mut self, op: &Op, attributes: &Attributes) -> Result<()> {
        let found = self.look_at(&op.path)?;
        match found {
            None => self.note_created(&op.path),
            // A directory's mtime changes with its entries, and is not worth a step.
            Some(found) if found.kind == Kind::Dir && found.meta.permissions() != attributes.meta.permissions() => {
                let successor = Successor { shared: all_of(0), ..grown(&found, 0, attributes) };
                self.save(&op.path, &found, Some(successor))?;
            }
            Some(_) => {}
        }
        let (_, inherited) = self.publisher.make_dir(&op.path, found, Obstacle::Keep)?;
        let stat = self.publisher.set_dir(&op.path, attributes, &inherited)?;
        self.vouch(op, Some(stat), 0, Trust::Sound);
        Ok(())
    }

    /// A link on the way to the hook's file could lead the hook out of the replica. So a link, or a directory that may
    /// hold one, waits for the hook.
    fn spare_hook(&self, path: &RelPath) -> Result<()> {
        if self.ledger.has_lent_within(path) {
            return Err(Error::new(
                "replace",
                path,
                io::Error::new(io::ErrorKind::ResourceBusy, "ON_ARRIVAL is running on a file there"),
            ));
        }
        Ok(())
    }

    fn symlink(&mut self, op: &Op, meta: &Meta, target: &[u8]) -> Result<()> {
        self.spare_hook(&op.path)?;
        let found = self.look_at(&op.path)?;
        let obstacle = self.obstacle_for(op, found)?;
        match found {
            None => self.note_created(&op.path),
            Some(found) if obstacle == Obstacle::Overwrite => self.save(&op.path, &found, None)?,
            Some(_) => {}
        }
        self.publisher.make_symlink(&op.path, meta, target, found, obstacle)?;
        self.vouch(op, self.tree().stat(&op.path)?, 0, Trust::Sound);
        Ok(())
    }

    /// What is at the operation's path, if we wrote it for that lineage and nobody has touched it.
    fn own_entry(&self, op: &Op) -> Result<Option<Stat>> {
        let Some(record) = self.record_of(&op.path, op.lineage)? else { return Ok(None) };
        // A directory changes with its entries, and is only ever removed empty.
        let was_dir = record.stat.is_some_and(|ours| ours.kind == Kind::Dir);
        let is_ours = |found: &Stat| (was_dir && found.kind == Kind::Dir) || record.describes(found);
        Ok(self.tree().stat(&op.path)?.filter(is_ours))
    }

    /// The file stays, and `pts prune` may remove it.
    fn forget(&mut self, op: &Op) -> Result<()> {
        if let Some(record) = self.record_of(&op.path, op.lineage)? {
            self.ledger.set_pending(&op.path, None);
            self.notes.changes.push(LedgerChange::Leave(op.path.clone(), record));
        }
        Ok(())
    }

    fn delete(&mut self, op: &Op) -> Result<()> {
        let own = self.own_entry(op)?;
        if let Some(relay) = self.relay
            && self.record_of(&op.path, op.lineage)?.is_some()
        {
            relay.note_delete(&op.path);
            self.notes.deleted.push(op.path.clone());
            self.notes.deleted_unheard.extend(own.is_none().then(|| op.path.clone()));
        }
        let Some(found) = own else { return self.forget(op) };
        self.save_and_unlink(&op.path, &found)?;
        self.set(&op.path, None);
        Ok(())
    }

    /// See [`Action::Expect`]. It follows each rename, and so brings the arrival under the new name.
    fn expect(&mut self, op: &Op) -> Result<()> {
        let Some(mut record) = self.record_of(&op.path, op.lineage)? else { return self.doubt(op) };
        let Some(arrival) = op.arrival.filter(|arrival| arrival.token != record.arrival) else { return Ok(()) };
        if record.trust == Trust::Consumed {
            record.arrival = arrival.token;
        } else if self.relay.is_some() {
            record.stat = self.touch(&op.path, &record)?.or(record.stat);
        }
        self.set_with_arrival(op, record);
        Ok(())
    }

    /// Changes only a file's ctime. A relay's watcher then looks at the file again, and finds its new record.
    fn touch(&mut self, path: &RelPath, record: &Record) -> Result<Option<Stat>> {
        let Some((file, found)) = self.tree().open_file(path).ok().filter(|(_, found)| record.describes(found)) else {
            return Ok(None);
        };
        self.intend(IntentRecord::change(path, record.lineage, record.as_of, &found, found.size))?;
        // A file system that has no modes refuses this, and only the event is then lost to the nodes behind.
        let _ = rustix::fs::fchmod(&file, rustix::fs::Mode::from_raw_mode(found.meta.mode));
        stat_of(&file).map(Some).doing("look at", path)
    }

    /// See [`Action::Withdraw`].
    fn withdraw(&mut self, op: &Op, was_watched: bool, propagate: bool) -> Result<()> {
        let tree = self.tree();
        let own = self.own_entry(op)?;
        let is_companion = companions::is_companion(tree, &op.path);
        if propagate && (own.is_some() || !is_companion) {
            return self.delete(op);
        }
        // A database that lacks its latest change is whole only with the journal that it has now.
        let database = companions::database_of(&op.path).map(|path| self.record(&path)).transpose()?.flatten();
        let is_behind = database.is_none_or(|database| !database.trust.is_current());
        if !is_companion || (is_behind && !companions::is_shared_memory(&op.path)) {
            let Some(record) = self.record_of(&op.path, op.lineage)?.filter(|_| was_watched && own.is_some()) else {
                return self.forget(op);
            };
            self.set(&op.path, Some(Record { trust: Trust::Spent, ..record }));
            return Ok(());
        }
        if was_watched && own.is_some() {
            return self.delete(op);
        }
        let is_anothers = self.record(&op.path)?.is_some_and(|record| record.lineage != op.lineage);
        match tree.stat(&op.path)?.filter(|found| found.kind == Kind::File) {
            Some(found) if self.is_spent(&op.path, &found)? => self.drop_spent(&op.path)?,
            Some(found) if !is_anothers => self.publisher.keep_journal(&op.path, &found)?,
            _ => {}
        }
        self.forget(op)
    }

    /// Whether the file at `longer` starts with all the bytes of the one at `path`.
    fn is_prefix_of(&self, path: &RelPath, longer: &RelPath) -> bool {
        let tree = self.tree();
        let (Ok((file, stat)), Ok((other, other_stat))) = (tree.open_file(path), tree.open_file(longer)) else {
            return false;
        };
        stat.size <= other_stat.size && content::equal(&file, &other, Some(0..stat.size)).unwrap_or(false)
    }

    /// See [`Action::Supersede`].
    fn supersede(&mut self, op: &Op, by: &RelPath, lineage: u64, may_move: bool) -> Result<()> {
        let Some(found) = self.own_entry(op)? else { return self.forget(op) };
        let successor = self.record_of(by, lineage)?.map(|record| record.trust);
        // The successor may have waited for the hook, and is then sent in a moment.
        if !may_move && successor == Some(Trust::Stale) && self.ledger.hook_position() != 0 {
            return Err(Error::new("remove", &op.path, io::Error::other(format!("{by} has yet to take its place"))));
        }
        let has_arrived = successor.is_some_and(|trust| trust.is_current() || trust == Trust::Consumed);
        if has_arrived || self.is_prefix_of(&op.path, by) {
            return self.delete(op);
        }
        if may_move && self.tree().stat(by)?.is_none() {
            self.move_over(&op.path, found.kind, by, 0)?;
        } else {
            self.publisher.keep(&op.path, &found, "was renamed, but did not arrive under its new name")?;
        }
        self.set(&op.path, None);
        Ok(())
    }

    fn rename(&mut self, op: &Op, from: &RelPath, is_dir: bool, replaces: u64) -> Result<()> {
        let tree = self.tree();
        let to = &op.path;
        let record = self.record_of(from, op.lineage)?;
        if let Some(consumed) = record.filter(|record| record.trust == Trust::Consumed) {
            // Whatever the rename overwrote on the master is left to a person.
            self.set(from, None);
            self.set(to, Some(consumed));
            return Ok(());
        }
        let written = record.and_then(|record| record.stat);
        let is_ours =
            |found: &Stat| written.is_some_and(|ours| ours.inode == found.inode) && (found.kind == Kind::Dir) == is_dir;
        let Some((record, source)) = record.zip(tree.stat(from)?.filter(is_ours)) else {
            if is_dir && tree.stat(to)?.as_ref().is_some_and(is_ours) {
                // The directory was renamed just before a crash.
                return self.follow_dir(from, to);
            }
            return self.skip_rename(op, from, replaces);
        };
        if to.is_within(from) || from.is_within(to) {
            return Err(Error::new("rename", from, io::Error::from(io::ErrorKind::InvalidInput)));
        }
        if !is_dir && let Err(lent) = self.pass_over_if_lent(to) {
            return self.hand_down_overwritten(op, replaces).and(Err(lent));
        }
        let as_of = record.as_of.max(op.as_of);
        let is_intact = record.describes(&source);
        if is_intact && !is_dir {
            self.intend(IntentRecord::place(to, op.lineage, as_of, &source))?;
        }
        if self.is_respelling(from, to)? {
            self.moving([from, to], None, |batch| batch.publisher.editor.respell(from, to))?;
        } else if is_dir {
            self.move_dir(from, to)?;
        } else {
            self.move_over(from, source.kind, to, replaces)?;
        }
        self.publisher.destination.spelling.forget(from);
        if is_dir {
            self.follow_dir(from, to)?;
            let is_same_dir = tree.stat(to)?.is_some_and(|moved| moved.inode == source.inode);
            return if is_same_dir { Ok(()) } else { self.claim_moved_entries(from, to) };
        }
        let stat = if is_intact { tree.stat(to)? } else { record.stat };
        self.set(from, None);
        self.set(to, Some(Record { stat, as_of, arrival: 0, ..record }));
        Ok(())
    }

    /// There is nothing to move, so the file will be sent, over what the rename overwrote.
    fn skip_rename(&mut self, op: &Op, from: &RelPath, replaces: u64) -> Result<()> {
        if self.record_of(from, op.lineage)?.is_some() {
            self.set(from, None);
        }
        self.hand_down_overwritten(op, replaces)
    }

    /// Lets the renamed file, once it is sent, overwrite the one that it overwrote on the master.
    fn hand_down_overwritten(&mut self, op: &Op, replaces: u64) -> Result<()> {
        if let Some(overwritten) = self.record_of(&op.path, replaces)? {
            self.set(&op.path, Some(Record { lineage: op.lineage, trust: Trust::Stale, ..overwritten }));
        }
        Ok(())
    }

    /// Has all that is known of a directory move with it.
    fn follow_dir(&mut self, from: &RelPath, to: &RelPath) -> Result<()> {
        self.ledger.set_pending_move(from, to);
        self.notes.changes.push(LedgerChange::MoveTree { from: from.clone(), to: to.clone() });
        self.volumes.follow_rename(from, to)
    }

    /// For a directory that was merged, or copied to another mount: its entries have new inodes or ctimes,
    /// and are still ours.
    fn claim_moved_entries(&mut self, from: &RelPath, to: &RelPath) -> Result<()> {
        self.each_record_under(from, |batch, path, record| {
            let Some((place, old)) = path.rebased(from, to).zip(record.stat) else { return Ok(()) };
            let is_unchanged = |new: &Stat| {
                new.kind == old.kind
                    && (new.kind == Kind::Dir || (new.size == old.size && new.meta.mtime == old.meta.mtime))
            };
            if let Some(new) = batch.tree().stat(&place)?.filter(is_unchanged) {
                batch.set(&place, Some(Record { stat: Some(new), ..record }));
            }
            Ok(())
        })
    }

    /// Visits the committed records. A directory is renamed only once all before it are committed.
    fn each_record_under(
        &mut self,
        top: &RelPath,
        mut visit: impl FnMut(&mut Self, &RelPath, Record) -> Result<()>,
    ) -> Result<()> {
        let ledger = self.ledger;
        let unreadable = |error| Error::new("read the ledger for", top, io::Error::other(error)).generalised();
        let mut after = None;
        while let records = ledger.records(top, after.as_ref()).map_err(unreadable)?
            && let Some((last, _)) = records.last()
        {
            after = Some(last.clone());
            records.iter().try_for_each(|(path, record)| visit(self, path, *record))?;
        }
        Ok(())
    }

    /// Notes what a failed operation left undone, so that the master has it tried again.
    pub fn note_failure(&mut self, op: &Op) -> Result<()> {
        let doom = |batch: &mut Self, path: &RelPath, record: Record| {
            batch.set(path, Some(Record { trust: Trust::Doomed, ..record }));
            Ok(())
        };
        let left_behind = match &op.action {
            Action::Delete | Action::Withdraw { .. } | Action::Supersede { .. } => &op.path,
            Action::Rename { from, is_dir: true, .. } => {
                return self.doubt(op).and_then(|()| self.each_record_under(from, doom));
            }
            Action::Rename { from, .. } => self.doubt(op).map(|()| from)?,
            _ => return self.doubt(op),
        };
        self.record_of(left_behind, op.lineage)?.map_or(Ok(()), |record| doom(self, left_behind, record))
    }

    /// Whether the destination's file system takes the two paths for one.
    fn is_respelling(&self, from: &RelPath, to: &RelPath) -> Result<bool> {
        let tree = self.tree();
        if from.parent() != to.parent() || tree.stat(to)?.is_none() {
            return Ok(false);
        }
        Ok(self
            .publisher
            .destination
            .spelling
            .clash_at(tree, to)?
            .is_some_and(|clash| clash.stored_as.as_ref() == Some(from)))
    }

    fn move_over(&mut self, from: &RelPath, kind: Kind, to: &RelPath, replaces: u64) -> Result<()> {
        if kind != Kind::File {
            self.spare_hook(to)?;
        }
        let found = self.look_at(to)?;
        let obstacle = if kind == Kind::Dir { Obstacle::Keep } else { self.obstacle(to, replaces, found)? };
        let overwrite = self.publisher.make_way(to, found, obstacle)?;
        self.moving([from, to], found.filter(|_| overwrite), |batch| {
            require_moved(batch.publisher.editor.rename(from, to, kind, overwrite)?, to)
        })
    }

    /// One rename, unless the replica has a directory there already. Then the two are merged.
    fn move_dir(&mut self, from: &RelPath, to: &RelPath) -> Result<()> {
        if self.look_at(to)?.is_none_or(|found| found.kind != Kind::Dir) || self.publisher.unlink(to, Kind::Dir)? {
            return self.move_over(from, Kind::Dir, to, 0);
        }
        let mut entries = Walk::new(self.tree());
        entries.descend(from.clone());
        for entry in entries.collect::<Result<Vec<_>>>()? {
            let place = to.join(entry.path.name()).doing("rename", &entry.path)?;
            match entry.kind {
                Kind::Dir => self.move_dir(&entry.path, &place)?,
                kind => self.move_over(&entry.path, kind, &place, 0)?,
            }
        }
        self.publisher.unlink(from, Kind::Dir).map(drop)
    }

    pub fn apply_to_names(&mut self, op: &Op) -> Result<()> {
        match &op.action {
            Action::Dir(attributes) => self.dir(op, attributes),
            Action::Symlink { meta, target } => self.symlink(op, meta, target),
            Action::Rename { from, is_dir, replaces } => self.rename(op, from, *is_dir, *replaces),
            Action::Delete => self.delete(op),
            Action::Forget => self.forget(op),
            Action::Withdraw { was_watched, propagate } => self.withdraw(op, *was_watched, *propagate),
            Action::Supersede { by, lineage, may_move } => self.supersede(op, by, *lineage, *may_move),
            Action::Expect => self.expect(op),
            Action::Missed => self.doubt(op),
            Action::Nothing | Action::File(_) | Action::Append { .. } | Action::Block(_) | Action::Ahead(_) => Ok(()),
        }
    }
}
