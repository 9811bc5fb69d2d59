//! Lists the writes that turn the catalogue as it is into the recovered one. This file touches nothing outside.
//!
//! Where the catalogue and the workers disagree, data is kept. [`Rebuild::may_retire`] has the only exceptions.

use std::collections::{BTreeMap, BTreeSet};

use super::evidence::Evidence;
use super::tables::{RecoveredTables, RenamedTable, choose_tables};
use crate::pool::catalogue::{Txn, Write, keys};
use crate::pool::records::{
    CopyName, Head, Holder, Id, Intent, Phase, Receipt, Retirement, Segment, SegmentId, WorkerCopy,
};
use crate::wire::printable;

const COPIES_PER_RETIREMENT: usize = 500;

/// The recovered catalogue.
pub struct Rebuild<'a> {
    evidence: &'a Evidence<'a>,
    fresh_id: &'a dyn Fn() -> Id,
    tables: RecoveredTables,
    /// The records of the recovered tables' segments.
    segments: BTreeMap<SegmentId, Segment>,
    /// The parts of the recovered tables, each with the number of holders that its table wants.
    live_parts: BTreeMap<Id, usize>,
    /// The intents that wrote a live part, or a copy of one.
    live_intents: BTreeSet<Id>,
    /// The parts that some holder does not list as unconfirmed.
    confirmed_parts: BTreeSet<Id>,
    /// The names of the workers that did not answer, and may yet come back.
    silent_workers: Vec<String>,
}

/// A worker remembers a head of this table that lists this part.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RememberedPart {
    worker: Id,
    table: Id,
    part: Id,
}

impl<'a> Rebuild<'a> {
    pub fn new(evidence: &'a Evidence<'a>, fresh_id: &'a dyn Fn() -> Id) -> Self {
        let tables = choose_tables(evidence, fresh_id);
        let mut segments = BTreeMap::new();
        let mut live_parts = BTreeMap::new();
        for head in tables.heads.values() {
            for part in head.part_ids() {
                let earlier = live_parts.insert(part, head.holders_wanted());
                assert!(earlier.is_none(), "no part is in two tables");
            }
            segments.extend(head.segment_ids().filter_map(|id| Some((id, evidence.segment_record(id)?))));
        }
        let holders = segments.values().flat_map(|segment| &segment.holders);
        let live_intents = holders.map(|holder| holder.intent).chain(live_parts.keys().copied()).collect();
        Self {
            evidence,
            fresh_id,
            tables,
            segments,
            live_parts,
            live_intents,
            confirmed_parts: evidence.confirmed_parts(),
            silent_workers: evidence.silent_workers().iter().map(|member| printable(&member.name)).collect(),
        }
    }

    /// Returns the writes in an order that is safe to cut short: after any prefix, the recovery can be run again.
    ///
    /// Retirements from another history must be amended before a restored epoch lets their worker act again.
    pub fn writes(&self) -> Vec<Write> {
        let mut txn = Txn::default();
        txn = self.amend_retirements(txn);
        txn = self.restore_segments(txn);
        txn = self.restore_heads(txn);
        txn = self.retire_unneeded_copies(txn);
        txn = self.delete_unused_segments(txn);
        txn = self.close_intents(txn);
        txn = self.file_receipts(txn);
        txn = self.restore_epochs(txn);
        txn.writes
    }

    fn is_live(&self, part: Id) -> bool {
        self.live_parts.contains_key(&part)
    }

    fn holders_of(&self, segment: SegmentId) -> &[Holder] {
        self.segments.get(&segment).map_or(&[], |segment| &segment.holders)
    }

    /// Returns whether the recovered catalogue counts on this very copy.
    fn is_listed(&self, copy: WorkerCopy) -> bool {
        let id = copy.name.segment;
        self.segments.get(&id).is_some_and(|segment| segment.worker_copies(id).any(|listed| listed == copy))
    }

    /// Returns whether the catalogue lacks this head, or has another under its name.
    fn is_restored(&self, head: &Head) -> bool {
        self.evidence.view.heads.get(&head.name) != Some(head)
    }

    /// Returns the catalogue's segment records that belong to no recovered table.
    fn unused_segments(&self) -> impl Iterator<Item = (&SegmentId, &Segment)> {
        self.evidence.view.segments.iter().filter(|(id, _)| !self.is_live(id.part))
    }

    /// Takes out of the pending retirements whatever the recovered tables count on.
    fn amend_retirements(&self, mut txn: Txn) -> Txn {
        for (key, old) in &self.evidence.view.retirements {
            let mut new = old.clone();
            new.copies.retain(|&name| !self.is_listed(WorkerCopy { worker: key.worker, name }));
            new.aborted = old.aborted.filter(|intent| !self.live_intents.contains(intent));
            if new != *old {
                txn = txn.put(&keys::retirement(key.worker, key.id), &new);
            }
        }
        txn
    }

    fn restore_segments(&self, mut txn: Txn) -> Txn {
        for (id, segment) in &self.segments {
            if self.evidence.view.segments.get(id) != Some(segment) {
                txn = txn.put(&keys::segment(*id), segment);
            }
        }
        txn
    }

    fn restore_heads(&self, mut txn: Txn) -> Txn {
        for head in self.tables.heads.values().filter(|head| self.is_restored(head)) {
            txn = txn.put(&keys::head(&head.name), head);
        }
        for name in self.evidence.view.heads.keys().filter(|name| !self.tables.heads.contains_key(name)) {
            txn = txn.write(&keys::head(name), None);
        }
        txn
    }

    /// Decides whether a recovery has a copy unlinked.
    fn may_retire(&self, copy: WorkerCopy) -> bool {
        let segment = copy.name.segment;
        if self.is_listed(copy) {
            return false;
        }
        if let Some(&holders_wanted) = self.live_parts.get(&segment.part) {
            // The copy differs from the listed ones, and is not needed if there are enough of those.
            return self.holders_of(segment).len() >= holders_wanted;
        }
        // A part that no table lists may still have been committed, with its head on a shelf that is lost or silent. So
        // the part must be known to be dropped, or all who hold it must say that they never heard of its commit.
        let was_never_committed = self.silent_workers.is_empty() && !self.confirmed_parts.contains(&segment.part);
        self.tables.tombstones.contains(&segment.part) || was_never_committed
    }

    /// Returns the copies to retire, by worker. For a worker that did not answer, the catalogue's word is taken.
    fn unneeded_copies(&self) -> BTreeMap<Id, Vec<CopyName>> {
        let listed_unused = self.unused_segments().flat_map(|(id, segment)| segment.worker_copies(*id));
        let unseen = listed_unused.filter(|copy| !self.evidence.has_answered(copy.worker));
        let mut unneeded: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for copy in self.evidence.found_copies().chain(unseen) {
            if self.may_retire(copy) {
                unneeded.entry(copy.worker).or_default().push(copy.name);
            }
        }
        unneeded
    }

    /// Each retirement carries the tombstones that justify it. A worker that unlinks a copy must know why, in case the
    /// catalogue goes back again.
    fn retire_unneeded_copies(&self, mut txn: Txn) -> Txn {
        let mut dropped_table_by_part = BTreeMap::new();
        for head in self.evidence.heads().filter(|head| self.tables.tombstones.contains(&head.table)) {
            dropped_table_by_part.extend(head.part_ids().map(|part| (part, head.table)));
        }
        for (worker, copies) in self.unneeded_copies() {
            for chunk in copies.chunks(COPIES_PER_RETIREMENT) {
                let mut tombstones = BTreeSet::new();
                for part in chunk.iter().map(|copy| copy.segment.part) {
                    if self.tables.tombstones.contains(&part) && !self.is_live(part) {
                        tombstones.insert(part);
                        tombstones.extend(dropped_table_by_part.get(&part));
                    }
                }
                let retirement =
                    Retirement { copies: chunk.into(), aborted: None, tombstones: Vec::from_iter(tombstones) };
                txn = txn.put(&keys::retirement(worker, (self.fresh_id)()), &retirement);
            }
        }
        txn
    }

    fn delete_unused_segments(&self, mut txn: Txn) -> Txn {
        for (id, _) in self.unused_segments() {
            txn = txn.write(&keys::segment(*id), None);
        }
        txn
    }

    /// Leaves no intent open, and none that would have the planner retire what the recovered tables count on.
    fn close_intents(&self, mut txn: Txn) -> Txn {
        for (id, intent) in &self.evidence.view.intents {
            let phase = match intent.phase.clone() {
                Phase::Committed(mut receipt) => {
                    receipt.obsolete_parts.retain(|part| !self.is_live(*part));
                    receipt.abandoned_copies.retain(|copy| !self.is_listed(*copy));
                    Some(Phase::Committed(receipt))
                }
                // The intent may have been committed in the history that the catalogue lost, so it is only deleted.
                Phase::Open | Phase::Aborted if self.live_intents.contains(id) => None,
                Phase::Open | Phase::Aborted => Some(Phase::Aborted),
            };
            let closed = phase.map(|phase| Intent { phase, ..intent.clone() });
            txn = txn.write(&keys::intent(*id), closed.as_ref());
        }
        txn
    }

    /// Files receipts that make the planner tell holders of the heads which they lack. A copy whose holder has no head
    /// for it would belong to no table after the next loss of the catalogue.
    fn file_receipts(&self, mut txn: Txn) -> Txn {
        let remembered = self.remembered_parts();
        for head in self.tables.heads.values() {
            let witnesses = self.uninformed_holders(head, &remembered);
            if witnesses.is_empty() {
                continue;
            }
            let receipt = Receipt {
                name: head.name.clone(),
                previous: None,
                witnesses: Vec::from_iter(witnesses),
                missed: None,
                quorum: 1,
                has_new_data: false,
                dropped_table: None,
                obsolete_parts: Vec::new(),
                abandoned_copies: Vec::new(),
            };
            let intent =
                Intent { roster_version: self.evidence.roster.version, target: None, phase: Phase::Committed(receipt) };
            txn = txn.put(&keys::intent((self.fresh_id)()), &intent);
        }
        txn
    }

    fn remembered_parts(&self) -> BTreeSet<RememberedPart> {
        let mut remembered = BTreeSet::new();
        for (&worker, inventory) in self.evidence.inventories {
            for head in &inventory.heads {
                remembered.extend(head.part_ids().map(|part| RememberedPart { worker, table: head.table, part }));
            }
        }
        remembered
    }

    /// Returns the table's holders that may have no head for the part which they hold. If the table was renamed, the
    /// holders of its witness segment are added, so that the new name is remembered too.
    fn uninformed_holders(&self, head: &Head, remembered: &BTreeSet<RememberedPart>) -> BTreeSet<Id> {
        let is_restored = self.is_restored(head);
        let mut uninformed = BTreeSet::new();
        for id in head.segment_ids() {
            for &Holder { worker, .. } in self.holders_of(id) {
                let may_lack_head = if self.evidence.has_answered(worker) {
                    !remembered.contains(&RememberedPart { worker, table: head.table, part: id.part })
                } else {
                    is_restored
                };
                if may_lack_head {
                    uninformed.insert(worker);
                }
            }
        }
        if self.tables.renamed.iter().any(|renamed| renamed.new_name == head.name) {
            uninformed.extend(self.holders_of(head.witness_segment()).iter().map(|holder| holder.worker));
        }
        uninformed
    }

    /// Sets each worker's epoch in the catalogue to the one on its shelf, so that the worker trusts the
    /// catalogue again.
    fn restore_epochs(&self, mut txn: Txn) -> Txn {
        for (worker, inventory) in self.evidence.inventories {
            let stored_epoch = (inventory.epoch > 0).then_some(&inventory.epoch);
            txn = txn.write(&keys::epoch(*worker), stored_epoch);
        }
        txn
    }

    /// Tells the operator, a line at a time, what was found and what is left to do.
    pub fn report(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for RenamedTable { old_name, new_name } in &self.tables.renamed {
            lines.push(format!("{old_name} has two histories; the other one's data is now the table {new_name}"));
        }
        let is_orphan = |part: &&Id| !self.is_live(**part) && !self.tables.tombstones.contains(part);
        let orphans: Vec<_> = self.confirmed_parts.iter().filter(is_orphan).collect();
        if let Some(first) = orphans.first() {
            lines.push(format!(
                "{} part(s) belong to no table that any worker remembers, and are kept: see POOL_DIR/segments/{first}-*",
                orphans.len()
            ));
        }
        if !self.silent_workers.is_empty() {
            let names = self.silent_workers.join(", ");
            lines.push(format!("no answer from {names}; run this again once they are back or removed"));
        }
        for head in self.tables.heads.values() {
            if head.segment_ids().any(|id| self.holders_of(id).is_empty()) {
                lines.push(format!("{} has segments that no worker is known to hold", head.name));
            }
        }
        let restored = self.tables.heads.values().filter(|head| self.is_restored(head)).count();
        lines.push(format!(
            "{} table(s) on {} worker(s), of which {restored} had to be restored; the pool is not frozen",
            self.tables.heads.len(),
            self.evidence.inventories.len()
        ));
        lines
    }
}
