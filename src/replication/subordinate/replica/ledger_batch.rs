//! What all of a replica's operations share while a batch is published: the ledger's records, and what is in the way.

use std::fs::File;
use std::io;
use std::sync::Arc;

use crate::files::target::{Obstacle, Publisher, StaleJournal};
use crate::replication::master::Master;
use crate::store::{
    Clash, Doing, Error, IntentRecord, KnownVolumes, Ledger, LedgerChange, Record, Result, Tree, Trust, companions,
};
use crate::wire::control::{Lane, Op};
use crate::wire::{Kind, RelPath, Stat};

pub struct ExtendedFile {
    pub file: Arc<File>,
    pub old_size: u64,
}

/// What the ledger is to say once the published operations are durable.
#[derive(Default)]
pub struct LedgerNotes {
    pub changes: Vec<LedgerChange>,
    pub position: u64,
    /// The number of the latest intents that were written.
    pub last_intent: u64,
    /// `last_intent` as it stood after the latest operation that is done with.
    pub last_settled_intent: u64,
    pub extended: Vec<ExtendedFile>,
    /// On a relay, the paths that the master has deleted, and those of them that were gone already.
    pub deleted: Vec<RelPath>,
    pub deleted_unheard: Vec<RelPath>,
}

impl LedgerNotes {
    /// After a failed sync, the page cache shows appended bytes that the disk may lack. Those bytes were
    /// never acknowledged, so they are taken off again.
    pub fn roll_back(&self) {
        for ExtendedFile { file, old_size } in self.extended.iter().rev() {
            if file.metadata().is_ok_and(|now| now.len() > *old_size) {
                let _ = file.set_len(*old_size);
            }
            let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
        }
    }
}

/// The record of a file as an operation has left it.
pub(super) fn record_for(op: &Op, stat: Option<Stat>, version: u64, trust: Trust) -> Record {
    Record { as_of: op.as_of, version, stat, trust, ..Record::missing(op.lineage) }
}

pub(super) fn look_up(ledger: &Ledger, path: &RelPath) -> Result<Option<Record>> {
    reading(path, ledger.get(path))
}

pub(super) fn reading<T>(path: &RelPath, read: anyhow::Result<T>) -> Result<T> {
    read.map_err(io::Error::other).doing("read the ledger for", path).map_err(Error::generalised)
}

/// Call before the changes that the intents describe.
pub(super) fn intend(ledger: &Ledger, lane: Lane, intents: Vec<IntentRecord>, notes: &mut LedgerNotes) -> Result<()> {
    if !intents.is_empty() {
        notes.last_intent =
            ledger.intend(lane, intents).doing("write the ledger for", &RelPath::ROOT).map_err(Error::generalised)?;
    }
    Ok(())
}

pub(super) struct LedgerBatch<'a, 'p> {
    pub lane: Lane,
    pub ledger: &'a Ledger,
    pub volumes: &'a KnownVolumes,
    pub relay: Option<&'a Master>,
    pub publisher: &'a mut Publisher<'p>,
    pub notes: &'a mut LedgerNotes,
}

impl<'p> LedgerBatch<'_, 'p> {
    pub fn tree(&self) -> &'p Tree {
        &self.publisher.destination.tree
    }

    pub fn intend(&mut self, intent: IntentRecord) -> Result<()> {
        intend(self.ledger, self.lane, vec![intent], self.notes)
    }

    pub fn set(&mut self, path: &RelPath, record: Option<Record>) {
        self.ledger.set_pending(path, record);
        self.notes.changes.push(LedgerChange::Set(path.clone(), record));
    }

    /// Records a file as the operation has left it.
    pub fn vouch(&mut self, op: &Op, stat: Option<Stat>, version: u64, trust: Trust) {
        self.set_with_arrival(op, record_for(op, stat, version, trust));
    }

    /// Sets a record. If the operation brings an arrival, and the file is as the master sent it, an event comes with it.
    pub fn set_with_arrival(&mut self, op: &Op, record: Record) {
        let Some(arrival) = op.arrival.filter(|_| record.trust.is_current()) else {
            return self.set(&op.path, Some(record));
        };
        let record = Record { arrival: arrival.token, ..record };
        self.ledger.set_pending(&op.path, Some(record));
        self.notes.changes.push(LedgerChange::Arrive(op.path.clone(), record));
    }

    pub fn record(&self, path: &RelPath) -> Result<Option<Record>> {
        look_up(self.ledger, path)
    }

    pub fn record_of(&self, path: &RelPath, lineage: u64) -> Result<Option<Record>> {
        Ok(self.record(path)?.filter(|record| record.lineage == lineage))
    }

    /// The record of what was `found`, if we wrote it for this lineage and nobody has touched it.
    pub fn untouched_record(&self, path: &RelPath, lineage: u64, found: &Stat) -> Result<Option<Record>> {
        Ok(self.record_of(path, lineage)?.filter(|record| record.describes(found)))
    }

    /// Passes over an operation that would put another file under the running hook. Nobody could tell afterwards which
    /// of the two it had loaded. The doubt that stays has the file sent again.
    pub fn pass_over_if_lent(&self, path: &RelPath) -> Result<()> {
        if self.ledger.is_lent(path) {
            let cause = io::Error::other("ON_ARRIVAL is running on the version before; this one follows when it ends");
            return Err(Error::new("replace", path, cause));
        }
        Ok(())
    }

    /// Notes that the path is not as the master wants it, so that it is tried again.
    pub fn doubt(&mut self, op: &Op) -> Result<()> {
        let record = match self.record(&op.path)? {
            Some(record) if record.lineage == op.lineage => record,
            // The operation is being replayed after a crash, and a later file has the path already.
            Some(record) if op.position != 0 && record.lineage > op.position => return Ok(()),
            // A spent journal counts as an old version of the next one, and goes with it.
            Some(spent) if spent.trust == Trust::Spent && companions::may_be_journal(self.tree(), &op.path) => {
                Record { stat: spent.stat, ..Record::missing(op.lineage) }
            }
            _ => Record::missing(op.lineage),
        };
        self.set(&op.path, Some(record.doubted()));
        Ok(())
    }

    /// What is at `path`. A file that merely answers to that name is never taken for it: that file is kept
    /// if the master no longer has it, and is otherwise an error.
    pub fn look_at(&mut self, path: &RelPath) -> Result<Option<Stat>> {
        self.publisher.check_spelling_above(path)?;
        let Some(found) = self.tree().stat(path)? else { return Ok(None) };
        if self.record(path)?.is_some_and(|record| record.describes(&found)) {
            return Ok(Some(found));
        }
        match self.publisher.destination.spelling.clash_at(self.tree(), path)? {
            None => Ok(Some(found)),
            Some(Clash { stored_as: Some(other), .. }) if self.record(&other)?.is_none() => {
                self.publisher.keep(&other, &found, "was in the way").map(|()| None)
            }
            Some(clash) => Err(clash.into()),
        }
    }

    /// What becomes of the entry at `path` when something of `lineage` takes its place.
    pub fn obstacle(&self, path: &RelPath, lineage: u64, found: Option<Stat>) -> Result<Obstacle> {
        let Some(found) = found.filter(|found| found.kind != Kind::Dir) else { return Ok(Obstacle::Keep) };
        let is_expendable =
            self.untouched_record(path, lineage, &found)?.is_some_and(|record| lineage != 0 && !record.is_presumed())
                || (self.is_spent(path, &found)? && companions::may_be_journal(self.tree(), path));
        Ok(if is_expendable { Obstacle::Overwrite } else { Obstacle::Keep })
    }

    /// Like `obstacle`, for the operation's own path. A repair may overwrite nothing.
    pub fn obstacle_for(&self, op: &Op, found: Option<Stat>) -> Result<Obstacle> {
        if op.may_replace { self.obstacle(&op.path, op.lineage, found) } else { Ok(Obstacle::Keep) }
    }

    pub fn is_spent(&self, path: &RelPath, found: &Stat) -> Result<bool> {
        Ok(self.record(path)?.is_some_and(|record| record.trust == Trust::Spent && record.describes(found)))
    }

    pub fn drop_spent(&mut self, journal: &RelPath) -> Result<()> {
        if let Some(found) = self.tree().stat(journal)? {
            self.save_and_unlink(journal, &found)?;
        }
        self.set(journal, None);
        Ok(())
    }

    pub fn drop_stale_journals(&mut self, op: &Op) -> Result<()> {
        for StaleJournal { path, found, .. } in self.publisher.stale_journals(op)? {
            if self.is_spent(&path, &found)? {
                self.drop_spent(&path)?;
                continue;
            }
            // A reader makes an empty journal for itself. The master's own goes when its delete is replayed.
            let may_stay = found.size == 0 || self.record(&path)?.is_some_and(|record| record.trust != Trust::Spent);
            if !may_stay {
                self.publisher.keep_journal(&path, &found)?;
            }
        }
        Ok(())
    }
}
