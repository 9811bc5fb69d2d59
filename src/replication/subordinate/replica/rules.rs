//! A replica's rules, as a tree target asks for them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, RwLockReadGuard};

use super::ledger_batch::{LedgerBatch, LedgerNotes, intend, look_up, reading};
use crate::files::target::{Applied, Assembly, Destination, FileAttempt, Guard, Publisher, Ready, TreeRules};
use crate::history::History;
use crate::replication::master::Master;
use crate::store::attributes::Inheritance;
use crate::store::{Doing, Error, IntentRecord, KnownVolumes, Ledger, Record, Result, Staged, Tree, Trust, Unsynced};
use crate::wire::control::{Action, FileOffer, Lane, Offer, Op};
use crate::wire::{RelPath, Stat, Violation};

/// More paths may be failing than are listed.
const MOST_LISTED_FAILURES: usize = 1000;

/// One session's hold on the replica.
pub struct Replica {
    pub ledger: Arc<Ledger>,
    pub volumes: KnownVolumes,
    pub history: Arc<History>,
    tree: Tree,
    /// What passes this replica on, if the node is a relay.
    pub relay: Option<Arc<Master>>,
    /// Nothing is published after a sync has failed.
    has_sync_failed: AtomicBool,
    /// The paths whose latest operation failed, with the cause.
    failing: Mutex<BTreeMap<RelPath, String>>,
}

impl Replica {
    pub fn new(ledger: Arc<Ledger>, volumes: KnownVolumes, history: Arc<History>, tree: Tree) -> Self {
        Self { ledger, volumes, history, tree, relay: None, has_sync_failed: false.into(), failing: Mutex::default() }
    }

    pub fn failing(&self) -> Vec<(RelPath, String)> {
        self.failing.lock().clone().into_iter().collect()
    }

    fn note_outcome(&self, op: &Op, fault: Option<&Error>) {
        let mut failing = self.failing.lock();
        match (fault, &op.action) {
            (Some(error), _) if failing.len() < MOST_LISTED_FAILURES => {
                failing.insert(op.path.clone(), error.to_string());
            }
            (Some(_), _) | (None, Action::Expect | Action::Missed) => {}
            (None, Action::Rename { from, .. }) => failing.retain(|path, _| !path.is_within(from)),
            (None, _) => {
                failing.remove(&op.path);
            }
        }
    }

    fn batch<'a, 'p>(
        &'a self,
        lane: Lane,
        publisher: &'a mut Publisher<'p>,
        notes: &'a mut LedgerNotes,
    ) -> LedgerBatch<'a, 'p> {
        LedgerBatch {
            lane,
            ledger: &self.ledger,
            volumes: &self.volumes,
            relay: self.relay.as_deref(),
            publisher,
            notes,
        }
    }
}

impl Guard for Replica {
    fn check_volumes(&self) -> Result<()> {
        self.volumes.check()
    }

    fn holds_already(&self, op: &Op, offer: &FileOffer, found: &Stat) -> Result<bool> {
        let record = if offer.version == 0 { None } else { look_up(&self.ledger, &op.path)? };
        let Some(record) = record.filter(|record| record.describes(found)) else { return Ok(false) };
        // Hashing everything first would hold up a new master's archiving for hours. The file stays a doubt.
        if record.is_inherited() && op.position != 0 {
            return Ok(found.meta.mtime == offer.attributes.meta.mtime);
        }
        // An offer without the right to replace is a repair, which takes nothing on trust.
        Ok(op.may_replace
            && record.lineage == op.lineage
            && record.version == offer.version
            && record.trust == Trust::Sound)
    }

    /// A file that the hook took away for good is not wanted again.
    fn declines(&self, op: &Op, offer: &FileOffer, found: Option<&Stat>) -> Result<bool> {
        let is_that_file = |record: Record| {
            let looks_alike = record
                .stat
                .is_some_and(|stat| (stat.size, stat.meta.mtime) == (offer.size_now, offer.attributes.meta.mtime));
            // Another subordinate, or another master, has no token that would tell.
            let is_untold = record.arrival == 0 || (op.position == 0 && op.lineage == record.lineage);
            looks_alike && (is_untold || op.arrival.is_some_and(|arrival| arrival.token == record.arrival))
        };
        Ok(found.is_none() && reading(&op.path, self.ledger.consumed(&op.path))?.is_some_and(is_that_file))
    }

    fn spares_other_names(&self, path: &RelPath) -> Result<bool> {
        Ok(look_up(&self.ledger, path)?.is_some_and(|record| record.is_linked))
    }

    fn note_partial(&self, path: &RelPath, partial: &Staged, size: u64, version: u64) {
        self.relay.iter().for_each(|relay| relay.note_partial(path, &partial.file, size, version));
    }

    fn note_partial_ready(&self, path: &RelPath, ready_bytes: u64) {
        self.relay.iter().for_each(|relay| relay.note_partial_ready(path, ready_bytes));
    }

    fn may_change(&self, op: &Op, found: &Stat, label: Option<u64>) -> Result<bool> {
        let is_ours = |record: Record| {
            record.lineage == op.lineage
                && record.describes(found)
                && !record.is_presumed()
                && label.is_none_or(|label| label == record.version)
        };
        Ok(op.may_replace && look_up(&self.ledger, &op.path)?.is_some_and(is_ours))
    }

    fn will_stage(&self, tree: &Tree, path: &RelPath, bytes: u64) {
        self.history.make_room(tree, path, bytes);
    }

    fn extends_in_place(&self) -> bool {
        true
    }

    fn adjust_inheritance(&self, tree: &Tree, inherited: &mut Inheritance) -> Result<()> {
        // A replica that may mirror every group does so.
        if inherited.group.is_some() && rustix::process::geteuid().is_root() {
            inherited.group = None;
        }
        // Only the default ACL of `DATA_DIR` is the replica's own. Any other is the master's, which
        // may have been revoked by an operation that is still to come.
        if inherited.has_acl() {
            inherited.keep_acl_only_from(&Inheritance::of(tree.root()).doing("look at", &RelPath::ROOT)?);
        }
        Ok(())
    }
}

/// The file, directory or link that an operation is about to put in place.
fn new_name(Ready { incoming, assembly }: &Ready<'_>) -> Option<IntentRecord> {
    let Op { path, lineage, as_of, action, .. } = &incoming.offer.op;
    match (action, assembly) {
        (_, Ok(Some(Assembly::Replace(new)))) => Some(IntentRecord::place(path, *lineage, *as_of, &new.stat)),
        (Action::Dir(_), _) => Some(IntentRecord::make_dir(path, *lineage, *as_of)),
        (Action::Symlink { target, .. }, _) => Some(IntentRecord::make_link(path, *lineage, *as_of, target)),
        _ => None,
    }
}

/// Keeps audits and roll-backs out while a batch is published, and afterwards sends its intents to the disk.
pub struct OpenBatch<'a> {
    ledger: &'a Ledger,
    _publishing: RwLockReadGuard<'a, ()>,
}

impl Drop for OpenBatch<'_> {
    fn drop(&mut self) {
        self.ledger.start_writing_intents();
    }
}

impl TreeRules for Replica {
    type Notes = LedgerNotes;
    type BatchGuard<'a> = OpenBatch<'a>;

    /// A directory is private until its own attributes arrive.
    const IMPLIED_DIR_MODE: u32 = 0o700;

    fn check(&self, action: &Action) -> std::result::Result<(), Violation> {
        if matches!(action, Action::Block(_)) { Err(Violation("a replica takes no blocks")) } else { Ok(()) }
    }

    /// A replica holds its order for any fault that may pass.
    fn halts_on(&self, error: &Error) -> bool {
        error.may_pass()
    }

    fn begin_batch(&self, lane: Lane, batch: &[Ready<'_>], notes: &mut LedgerNotes) -> Result<Option<OpenBatch<'_>>> {
        let _publishing = self.ledger.publishing.read();
        if self.has_sync_failed.load(Relaxed) {
            return Ok(None);
        }
        intend(&self.ledger, lane, batch.iter().filter_map(new_name).collect(), notes)?;
        // A file is looked for only after all earlier operations on its path, so these steps may come first.
        let is_new = |ready: &&Ready<'_>| ready.incoming.basis().is_some_and(|basis| basis.old.is_none());
        let created: Vec<_> = batch.iter().filter(is_new).map(|ready| &ready.incoming.offer.op.path).collect();
        self.history.note_created(&self.tree, &created);
        Ok(Some(OpenBatch { ledger: &self.ledger, _publishing }))
    }

    fn apply(
        &self,
        publisher: &mut Publisher<'_>,
        notes: &mut LedgerNotes,
        incoming: &FileAttempt,
        assembly: Option<Assembly>,
    ) -> Result<Applied> {
        let mut batch = self.batch(incoming.offer.lane, publisher, notes);
        match (&incoming.offer.op.action, assembly) {
            (Action::File(offer), Some(assembly)) => batch.file(incoming, offer, assembly),
            (Action::File(offer), None) => batch.link(&incoming.offer.op, offer),
            (Action::Append { attributes, from, size, guard, .. }, _) => {
                batch.append(incoming, attributes, *from..*size, *guard)
            }
            _ => batch.apply_to_names(&incoming.offer.op).map(|()| Applied::Done),
        }
    }

    fn conclude(
        &self,
        publisher: &mut Publisher<'_>,
        notes: &mut LedgerNotes,
        Offer { lane, op, .. }: &Offer,
        fault: Option<&Error>,
    ) -> Result<()> {
        self.note_outcome(op, fault);
        if let (Some(relay), Action::File(_)) = (&self.relay, &op.action) {
            relay.note_published(&op.path);
        }
        if fault.is_some() {
            self.batch(*lane, publisher, notes).note_failure(op)?;
        }
        notes.position = notes.position.max(op.position);
        notes.last_settled_intent = notes.last_intent;
        Ok(())
    }

    fn warn(&self, notice: &str) -> bool {
        tracing::warn!("{notice}");
        true
    }

    fn merge(earlier: &mut LedgerNotes, later: LedgerNotes) {
        earlier.changes.extend(later.changes);
        earlier.position = earlier.position.max(later.position);
        earlier.last_settled_intent = earlier.last_settled_intent.max(later.last_settled_intent);
        earlier.extended.extend(later.extended);
        earlier.deleted.extend(later.deleted);
        earlier.deleted_unheard.extend(later.deleted_unheard);
    }

    /// The files come first, so that the ledger never vouches for bytes that a power cut could take.
    fn sync(&self, destination: &Destination, lane: Lane, files: Unsynced, notes: LedgerNotes) -> Result<()> {
        for host in destination.staging.hosts() {
            self.volumes.observe(&host)?;
        }
        destination.staging.tidy();
        self.history.sync(&destination.tree);
        if let Err(error) = files.sync() {
            let _at_rest = self.ledger.publishing.write();
            self.has_sync_failed.store(true, Relaxed);
            notes.roll_back();
            return Err(error.generalised());
        }
        if let Some(relay) = self.relay.as_ref().filter(|_| !notes.deleted.is_empty()) {
            relay.save_deletes(&notes.deleted, &notes.deleted_unheard);
        }
        let committed = self.ledger.commit(lane, notes.position, notes.last_settled_intent, &notes.changes);
        committed.map_err(io::Error::other).doing("write the ledger for", &RelPath::ROOT).map_err(Error::generalised)
    }

    fn abandon(&self, notes: LedgerNotes) {
        if self.has_sync_failed.load(Relaxed) {
            notes.roll_back();
        }
    }
}
