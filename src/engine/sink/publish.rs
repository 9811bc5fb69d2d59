//! Makes a batch of complete operations visible, in order: sync the staged data, then rename.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::assemble::{Assembly, assemble};
use super::sync::Unacknowledged;
use super::{Destination, Incoming, Shared};
use crate::store::{Change, Doing, Editor, Error, Record, Result, Trust, Unsynced, Walk, apply_meta, content, stat_of};
use crate::telemetry::latency::{Stage, record};
use crate::wire::control::{Action, FileOffer, Op};
use crate::wire::{Hash, Kind, Meta, RelPath, Stat};

/// What stopped a batch short.
pub(super) enum Stop {
    /// The next operation must be offered again.
    Redo,
    Halt(Error),
}

#[derive(Default)]
pub(super) struct Published {
    pub count: usize,
    pub stop: Option<Stop>,
    /// The operations that were passed over, by number.
    pub failures: Vec<(u64, Error)>,
    pub unacknowledged: Unacknowledged,
}

/// False asks for the operation to be offered again.
type Applied = Result<bool>;

pub(super) fn publish(shared: &Shared, batch: &[Arc<Incoming>]) -> Published {
    let destination = &*shared.destination;
    let halted = |error: Error| Published { stop: Some(Stop::Halt(error.generalised())), ..Published::default() };
    let assemblies = match destination.check_in_place().and_then(|()| assemble_and_sync(destination, batch)) {
        Ok(assemblies) => assemblies,
        Err(error) => return halted(error),
    };
    let _publishing = destination.ledger().map(|ledger| ledger.publishing.read());
    let mut published = Published::default();
    if shared.sync_failed.load(Relaxed) {
        return published;
    }
    // On a replica a directory is private until its own attributes arrive. In a copy none will.
    let implied_mode = if destination.ledger().is_some() { 0o700 } else { 0o777 };
    let mut publisher = Publisher {
        destination,
        editor: Editor::new(&destination.tree, implied_mode),
        out: &mut published.unacknowledged,
    };
    for (incoming, assembly) in batch.iter().zip(assemblies) {
        let op = &incoming.offer.op;
        match assembly.and_then(|assembly| publisher.apply(incoming, assembly)) {
            Ok(true) => publisher.out.note_arrival(incoming),
            Ok(false) => published.stop = Some(Stop::Redo),
            Err(error) if error.is_general() => published.stop = Some(Stop::Halt(error)),
            Err(error) => {
                published.stop = publisher.doubt(op).err().map(Stop::Halt);
                published.failures.push((incoming.offer.number, error));
            }
        }
        if published.stop.is_some() {
            break;
        }
        publisher.out.mark = publisher.out.mark.max(op.mark);
        published.count += 1;
    }
    let Publisher { editor, .. } = publisher;
    published.unacknowledged.unsynced = editor.finish();
    published
}

fn assemble_and_sync(destination: &Destination, batch: &[Arc<Incoming>]) -> Result<Vec<Result<Option<Assembly>>>> {
    let mut unsynced = Unsynced::default();
    let mut assemble_one = |incoming: &Arc<Incoming>| {
        let assembly = match (incoming.fault.get(), &incoming.offer.op.action, incoming.basis.get()) {
            (Some(fault), ..) => return Err(fault.clone()),
            (None, Action::File(offer), Some(basis)) => assemble(destination, incoming, offer, *basis)?,
            _ => return Ok(None),
        };
        if let (Assembly::Replace { .. }, Some(staged)) = (&assembly, incoming.staged()) {
            unsynced.add_file(&incoming.offer.op.path, staged.file.clone());
        }
        Ok(Some(assembly))
    };
    let assemblies = batch.iter().map(&mut assemble_one).collect();
    if !unsynced.is_empty() {
        let started = Instant::now();
        // After a failed sync the page cache shows bytes that the disk lacks, so none may be resumed.
        unsynced.sync(&destination.tree).inspect_err(|_| batch.iter().for_each(|incoming| incoming.discard()))?;
        record(Stage::Sync, started.elapsed());
    }
    Ok(assemblies)
}

struct Publisher<'a> {
    destination: &'a Destination,
    editor: Editor<'a>,
    out: &'a mut Unacknowledged,
}

impl Publisher<'_> {
    fn apply(&mut self, incoming: &Incoming, assembly: Option<Assembly>) -> Applied {
        let op = &incoming.offer.op;
        if let Err(error) = self.destination.policy.check_unprotected(&op.path) {
            // A copy may put files into a master's directory, whose attributes stay the master's.
            return if matches!(op.action, Action::Dir { .. }) && self.destination.tree.dir(&op.path).is_ok() {
                Ok(true)
            } else {
                Err(error)
            };
        }
        match (&op.action, assembly) {
            (Action::File(offer), Some(assembly)) => return self.file(incoming, offer, assembly),
            (Action::File(_), None) => return Ok(false),
            (&Action::Append { meta, from, size, guard, .. }, _) => {
                return self.append(incoming, &meta, from..size, guard);
            }
            (Action::Dir { meta }, _) => self.dir(op, meta)?,
            (Action::Symlink { meta, target }, _) => self.symlink(op, meta, target)?,
            (Action::Rename { from, is_dir, replaces }, _) => self.rename(op, from, *is_dir, *replaces)?,
            (Action::Delete | Action::Forget, _) => self.remove(op)?,
            (Action::Expect, _) if self.record_of(&op.path, op.lineage)?.is_some() => {}
            (Action::Expect | Action::Missed, _) => self.doubt(op)?,
            (Action::Nothing, _) => {}
        }
        Ok(true)
    }

    fn set(&mut self, path: &RelPath, record: Option<Record>) {
        if let Some(ledger) = self.destination.ledger() {
            ledger.note(path, record);
            self.out.changes.push(Change::Set(path.clone(), record));
        }
    }

    fn vouch(&mut self, op: &Op, stat: Option<Stat>, version: u64, trust: Trust) {
        self.set(&op.path, Some(Record { lineage: op.lineage, as_of: op.as_of, version, stat, trust }));
    }

    fn record_of(&self, path: &RelPath, lineage: u64) -> Result<Option<Record>> {
        Ok(self.destination.record(path)?.filter(|record| record.lineage == lineage))
    }

    /// Notes that the path is not as the master wants it, so that it is tried again.
    fn doubt(&mut self, op: &Op) -> Result<()> {
        let record = self.record_of(&op.path, op.lineage)?.unwrap_or(Record::missing(op.lineage));
        self.set(&op.path, Some(Record { trust: Trust::Stale, ..record }));
        Ok(())
    }

    /// Clears the way at `path`, keeping whatever is not `expendable`. Returns whether something is
    /// left there to be overwritten.
    fn make_way(&mut self, path: &RelPath, found: Option<Stat>, expendable: bool) -> Result<bool> {
        match found {
            None => {}
            Some(found) if found.kind != Kind::Dir && expendable => return Ok(true),
            Some(found) if found.kind == Kind::Dir && self.editor.remove(path, Kind::Dir)? => {}
            Some(found) if !self.destination.policy.keeps() => {
                let obstacle = if found.kind == Kind::Dir {
                    "a directory is in the way; remove it first"
                } else {
                    "a file or a link is in the way; remove it first"
                };
                return Err(Error::new("create", path, io::Error::other(obstacle)));
            }
            Some(found) => {
                let place = self.editor.keep(path, found.kind)?;
                tracing::warn!("{path} was in the way, and is kept as {place}");
                self.out.note_kept(&place, found.size);
            }
        }
        Ok(false)
    }

    fn may_overwrite(&self, path: &RelPath, lineage: u64, found: Option<Stat>) -> Result<bool> {
        found.map_or(Ok(false), |found| {
            Ok(!self.destination.policy.keeps() || self.destination.owned(path, lineage, &found)?.is_some())
        })
    }

    fn file(&mut self, incoming: &Incoming, offer: &FileOffer, assembly: Assembly) -> Applied {
        let op = &incoming.offer.op;
        let (path, Some(basis)) = (&op.path, incoming.basis.get()) else { return Ok(false) };
        let found = if basis.old.is_some() { self.destination.tree.stat(path)? } else { None };
        if found.is_some_and(|found| found.kind == Kind::File) && found != basis.old {
            return Ok(false);
        }
        let stat = match (assembly, found) {
            (Assembly::Adopt(file), Some(_)) => {
                self.out.adopted.push(incoming.offer.number);
                incoming.discard();
                // Its name may be no more durable than its bytes.
                self.editor.parent(path)?;
                self.finish_in_place(path, Arc::new(file), &offer.meta)?
            }
            (Assembly::Extend, Some(found)) => {
                self.editor.parent(path)?;
                let stat = self.extend(incoming, &found, basis.size, &offer.meta)?;
                incoming.discard();
                stat
            }
            (Assembly::Replace { old_is_prefix }, _) => {
                let expendable = (old_is_prefix && found == basis.old)
                    || (op.may_replace && self.may_overwrite(path, op.lineage, found)?);
                let overwrite = self.make_way(path, found, expendable)?;
                let staged = incoming.stage(&self.destination.staging)?;
                if !self.editor.publish(&staged.entry, path, overwrite)? {
                    return Ok(false);
                }
                stat_of(&staged.file).doing("look at", path)?
            }
            _ => return Ok(false),
        };
        self.vouch(op, Some(stat), offer.version, if offer.version == 0 { Trust::Unchecked } else { Trust::Sound });
        Ok(true)
    }

    fn finish_in_place(&mut self, path: &RelPath, file: Arc<File>, meta: &Meta) -> Result<Stat> {
        apply_meta(&file, meta).doing("set the attributes of", path)?;
        self.editor.will_sync(path, file.clone());
        stat_of(&file).doing("look at", path)
    }

    /// Adds the staged bytes past the file's end, front to back, so a reader sees a true prefix.
    fn extend(&mut self, incoming: &Incoming, found: &Stat, size: u64, meta: &Meta) -> Result<Stat> {
        let path = &incoming.offer.op.path;
        let file = Arc::new(self.editor.open_for_append(path, found)?);
        self.out.extended.push((file.clone(), found.size));
        let staged = incoming.stage(&self.destination.staging)?;
        let copied = content::copy(&staged.file, &file, found.size..size);
        // The copy leaves out a hole at the end.
        copied
            .and_then(|()| if stat_of(&file)?.size < size { file.set_len(size) } else { Ok(()) })
            .doing("append to", path)?;
        self.finish_in_place(path, file, meta)
    }

    fn append(&mut self, incoming: &Incoming, meta: &Meta, range: std::ops::Range<u64>, guard: Hash) -> Applied {
        let op = &incoming.offer.op;
        let Ok((file, found)) = self.destination.tree.open_file(&op.path) else { return Ok(false) };
        let current =
            self.destination.owned(&op.path, op.lineage, &found)?.is_some_and(|record| record.trust != Trust::Stale);
        if !current || found.size < range.start || content::guard(&file, range.start).ok() != Some(guard) {
            return Ok(false);
        }
        let overlap = range.start..range.end.min(found.size);
        if !overlap.is_empty() {
            let staged = &incoming.stage(&self.destination.staging)?.file;
            if !staged
                .set_len(range.end)
                .and_then(|()| content::equal(&file, staged, overlap))
                .doing("compare", &op.path)?
            {
                return Ok(false);
            }
        }
        let stat = match found.size < range.end {
            true => self.extend(incoming, &found, range.end, meta)?,
            false => self.finish_in_place(&op.path, Arc::new(file), meta)?,
        };
        self.vouch(op, Some(stat), 0, Trust::Unchecked);
        Ok(true)
    }

    fn dir(&mut self, op: &Op, meta: &Meta) -> Result<()> {
        let obstacle = self.destination.tree.stat(&op.path)?.filter(|found| found.kind != Kind::Dir);
        self.make_way(&op.path, obstacle, false)?;
        let stat = self.editor.set_dir(&op.path, meta)?;
        self.vouch(op, Some(stat), 0, Trust::Sound);
        Ok(())
    }

    fn symlink(&mut self, op: &Op, meta: &Meta, target: &[u8]) -> Result<()> {
        let (Destination { tree, staging, .. }, path) = (self.destination, &op.path);
        let found = tree.stat(path)?;
        if found.is_none_or(|found| found.kind != Kind::Symlink) || tree.read_link(path)? != target {
            let link = staging.symlink(path, target)?;
            let overwrite =
                self.make_way(path, found, op.may_replace && self.may_overwrite(path, op.lineage, found)?)?;
            require(self.editor.publish(&link, path, overwrite)?, path)?;
        }
        self.editor.set_link_meta(path, meta)?;
        self.vouch(op, tree.stat(path)?, 0, Trust::Sound);
        Ok(())
    }

    fn remove(&mut self, op: &Op) -> Result<()> {
        let Some(record) = self.record_of(&op.path, op.lineage)? else { return Ok(()) };
        if op.action == Action::Delete
            && let Some(found) = self.destination.tree.stat(&op.path)?
            && (found.kind == Kind::Dir && record.stat.is_some_and(|ours| ours.kind == Kind::Dir)
                || record.describes(&found))
        {
            self.editor.remove(&op.path, found.kind)?;
        }
        self.set(&op.path, None);
        Ok(())
    }

    fn rename(&mut self, op: &Op, from: &RelPath, is_dir: bool, replaces: u64) -> Result<()> {
        let (tree, to) = (&self.destination.tree, &op.path);
        let record = self.record_of(from, op.lineage)?;
        let written = record.and_then(|record| record.stat);
        let source = tree.stat(from)?.filter(|found| {
            written.is_some_and(|ours| ours.inode == found.inode) && (found.kind == Kind::Dir) == is_dir
        });
        let (Some(record), Some(source)) = (record, source) else {
            // There is nothing to move, so the file will be sent, over what the rename overwrote.
            if record.is_some() {
                self.set(from, None);
            }
            if let Some(overwritten) = self.record_of(to, replaces)? {
                self.set(to, Some(Record { lineage: op.lineage, trust: Trust::Stale, ..overwritten }));
            }
            return Ok(());
        };
        if to.is_within(from) || from.is_within(to) {
            return Err(Error::new("rename", from, io::Error::from(io::ErrorKind::InvalidInput)));
        }
        if is_dir {
            self.move_dir(from, to)?;
            self.out.changes.push(Change::MoveTree { from: from.clone(), to: to.clone() });
            return Ok(());
        }
        self.move_over(from, source.kind, to, replaces)?;
        let stat = if record.describes(&source) { tree.stat(to)? } else { record.stat };
        self.set(from, None);
        self.set(to, Some(Record { stat, as_of: record.as_of.max(op.as_of), ..record }));
        Ok(())
    }

    fn move_over(&mut self, from: &RelPath, kind: Kind, to: &RelPath, replaces: u64) -> Result<()> {
        let found = self.destination.tree.stat(to)?;
        let overwrite = self.make_way(to, found, kind != Kind::Dir && self.may_overwrite(to, replaces, found)?)?;
        require(self.editor.rename(from, to, kind, overwrite)?, to)
    }

    /// One rename, unless the replica has a directory there already. Then the two are merged.
    fn move_dir(&mut self, from: &RelPath, to: &RelPath) -> Result<()> {
        let tree = &self.destination.tree;
        if tree.stat(to)?.is_none_or(|found| found.kind != Kind::Dir) || self.editor.remove(to, Kind::Dir)? {
            return self.move_over(from, Kind::Dir, to, 0);
        }
        let mut entries = Walk::new(tree);
        entries.descend(from.clone());
        for entry in entries.collect::<Result<Vec<_>>>()? {
            let place = to.join(entry.path.name()).doing("rename", &entry.path)?;
            match entry.kind {
                Kind::Dir => self.move_dir(&entry.path, &place)?,
                kind => self.move_over(&entry.path, kind, &place, 0)?,
            }
        }
        self.editor.remove(from, Kind::Dir).map(drop)
    }
}

fn require(renamed: bool, path: &RelPath) -> Result<()> {
    if renamed { Ok(()) } else { Err(Error::new("rename into place", path, rustix::io::Errno::EXIST)) }
}
