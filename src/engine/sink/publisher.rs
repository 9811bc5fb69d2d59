//! What all kinds of operation share while one batch is published: the editor, the ledger's
//! changes, and the rules for what is in the way.

use std::collections::HashSet;
use std::io;

use super::Destination;
use super::destination::Heritage;
use super::sync::Unacknowledged;
use crate::store::attributes::Shortfalls;
use crate::store::{Clash, Editor, Error, IntentRecord, LedgerChange, Record, Result, Trust, companions};
use crate::wire::control::{AbsentCompanion, Lane, Op};
use crate::wire::{Kind, RelPath, Stat};

pub(super) struct Publisher<'a> {
    pub destination: &'a Destination,
    pub lane: Lane,
    pub editor: Editor<'a>,
    pub heritage: Heritage<'a>,
    pub out: &'a mut Unacknowledged,
    /// The number of the latest note of intents.
    pub last_intent: u64,
    /// The directories whose spelling was checked.
    pub well_spelt: HashSet<RelPath>,
}

impl Publisher<'_> {
    /// Call before a change that the ledger is to show.
    pub fn intend(&mut self, intents: impl FnOnce() -> Vec<IntentRecord>) -> Result<()> {
        let Some(ledger) = self.destination.ledger() else { return Ok(()) };
        let intents = intents();
        if !intents.is_empty() {
            let noted = ledger.intend(self.lane, intents);
            self.last_intent =
                noted.map_err(|error| Error::new("write the ledger for", &RelPath::ROOT, error).generalised())?;
        }
        Ok(())
    }

    pub fn set(&mut self, path: &RelPath, record: Option<Record>) {
        if let Some(ledger) = self.destination.ledger() {
            ledger.note(path, record);
            self.out.changes.push(LedgerChange::Set(path.clone(), record));
        }
    }

    pub fn vouch(&mut self, op: &Op, stat: Option<Stat>, version: u64, trust: Trust) {
        self.set(&op.path, Some(Record { lineage: op.lineage, as_of: op.as_of, version, stat, trust }));
    }

    pub fn record_of(&self, path: &RelPath, lineage: u64) -> Result<Option<Record>> {
        Ok(self.destination.record(path)?.filter(|record| record.lineage == lineage))
    }

    /// Notes that the path is not as the master wants it, so that it is tried again.
    pub fn doubt(&mut self, op: &Op) -> Result<()> {
        let record = match self.destination.record(&op.path)? {
            Some(record) if record.lineage == op.lineage => record,
            // The operation is being replayed after a crash, and a later file has the path already.
            Some(record) if op.position != 0 && record.lineage > op.position => return Ok(()),
            // A spent journal counts as an old version of the next one, and goes with it.
            Some(spent)
                if spent.trust == Trust::Spent && companions::may_be_journal(&self.destination.tree, &op.path) =>
            {
                Record { stat: spent.stat, ..Record::missing(op.lineage) }
            }
            _ => Record::missing(op.lineage),
        };
        self.set(&op.path, Some(Record { trust: Trust::Stale, ..record }));
        Ok(())
    }

    pub fn note_shortfalls(&mut self, path: &RelPath, shortfalls: Shortfalls) {
        for shortfall in shortfalls {
            self.out.shortfalls.entry(shortfall).or_insert_with(|| path.clone());
        }
    }

    /// Moves an entry to `.nzptskept`.
    pub fn keep(&mut self, path: &RelPath, found: &Stat, why: &str) -> Result<()> {
        let place = self.editor.keep(path, found.kind)?;
        self.destination.spelling.forget(path);
        tracing::warn!("{path} {why}, and is kept as {place}");
        self.out.note_kept(&place, found.size);
        Ok(())
    }

    pub fn unlink(&mut self, path: &RelPath, kind: Kind) -> Result<bool> {
        self.destination.spelling.forget(path);
        self.editor.remove(path, kind)
    }

    /// Call after an operation that may have changed a directory, or failed to make one.
    pub fn forget_dirs(&mut self) {
        self.heritage.forget();
        self.well_spelt.clear();
    }

    /// Fails if a directory above `path` is stored under another spelling.
    pub fn check_spelling_above(&mut self, path: &RelPath) -> Result<()> {
        let parent = path.parent();
        if !self.well_spelt.contains(&parent) {
            self.destination.spelling.check(&self.destination.tree, &parent)?;
            self.well_spelt.insert(parent);
        }
        Ok(())
    }

    /// What is at `path`. A file that merely answers to that name is never taken for it: on a replica
    /// it is kept if the master no longer has it, and otherwise it is an error.
    pub fn look_at(&mut self, path: &RelPath) -> Result<Option<Stat>> {
        let Destination { tree, spelling, .. } = self.destination;
        self.check_spelling_above(path)?;
        let Some(found) = tree.stat(path)? else { return Ok(None) };
        if self.destination.record(path)?.is_some_and(|record| record.describes(&found)) {
            return Ok(Some(found));
        }
        match spelling.clash_at(tree, path)? {
            None => Ok(Some(found)),
            Some(Clash { stored_as: Some(other), .. })
                if self.destination.ledger().is_some() && self.destination.record(&other)?.is_none() =>
            {
                self.keep(&other, &found, "was in the way").map(|()| None)
            }
            Some(clash) => Err(clash.into()),
        }
    }

    /// Clears the way at `path`, keeping whatever is not `expendable`. Returns whether something is
    /// left there to be overwritten.
    pub fn make_way(&mut self, path: &RelPath, found: Option<Stat>, expendable: bool) -> Result<bool> {
        match found {
            None => {}
            Some(found) if found.kind != Kind::Dir && expendable => return Ok(true),
            Some(found) if found.kind == Kind::Dir && self.unlink(path, Kind::Dir)? => {}
            Some(found) if !self.destination.policy.keeps() => {
                let obstacle = if found.kind == Kind::Dir {
                    "a directory is in the way; remove it first"
                } else {
                    "a file or a link is in the way; remove it first"
                };
                return Err(Error::new("create", path, io::Error::other(obstacle)));
            }
            Some(found) => self.keep(path, &found, "was in the way")?,
        }
        Ok(false)
    }

    pub fn may_overwrite(&self, path: &RelPath, lineage: u64, found: Option<Stat>) -> Result<bool> {
        let Some(found) = found else { return Ok(false) };
        if !self.destination.policy.keeps() || self.destination.owned(path, lineage, &found)?.is_some() {
            return Ok(true);
        }
        Ok(self.is_spent(path, &found)? && companions::may_be_journal(&self.destination.tree, path))
    }

    pub fn is_spent(&self, path: &RelPath, found: &Stat) -> Result<bool> {
        Ok(self.destination.record(path)?.is_some_and(|record| record.trust == Trust::Spent && record.describes(found)))
    }

    pub fn drop_spent(&mut self, journal: &RelPath) -> Result<()> {
        self.unlink(journal, Kind::File)?;
        self.set(journal, None);
        Ok(())
    }

    /// Takes away the journals beside a database that comes without them. Call it only once the database
    /// is in place, because the old one needs them.
    pub fn drop_stale_companions(&mut self, op: &Op, is_unchanged: bool) -> Result<()> {
        for AbsentCompanion { suffix, unsent } in &op.absent_companions {
            let Some(path) = companions::with_suffix(&op.path, suffix) else { continue };
            let is_stale = |found: &Stat| Some((found.size, found.meta.mtime)) != *unsent;
            let found = self.destination.tree.stat(&path)?.filter(|found| found.kind == Kind::File && is_stale(found));
            match found {
                Some(found) if self.is_spent(&path, &found)? => self.drop_spent(&path)?,
                // A reader makes an empty one for itself.
                Some(found) if found.size == 0 => {}
                // The master's own journal goes when its delete is replayed, in its place in the order.
                Some(_) if self.destination.record(&path)?.is_some_and(|record| record.trust != Trust::Spent) => {}
                Some(found) if self.destination.policy.keeps() => {
                    self.keep(&path, &found, "would change how the database beside it is read")?
                }
                // A log beside a database that is unchanged can only hold the destination's own commits.
                Some(_) if is_unchanged && suffix.ends_with("wal") => {}
                Some(found) => drop(self.unlink(&path, found.kind)?),
                None => {}
            }
        }
        Ok(())
    }
}

/// Fails if a name could not be given, because something took it in the last moment.
pub(super) fn require(has_moved: bool, path: &RelPath) -> Result<()> {
    if has_moved { Ok(()) } else { Err(Error::new("rename into place", path, rustix::io::Errno::EXIST)) }
}
