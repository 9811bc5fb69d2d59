//! The simulation's catalogue, which checks each retirement and each unlink at the moment when it happens.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use tokio::time::Instant;

use super::story::{self, Story};
use crate::pool::catalogue::requests::{Compact, GrantLease};
use crate::pool::catalogue::{Found, Memory, OutOfSpace, Txn, TxnReply, Write, keys};
use crate::pool::format::decode;
use crate::pool::records::{Head, Id, Retirement, Segment, SegmentId, WorkerCopy};
use crate::wire::request::{Answer, Call};

struct IssuedRetirement {
    worker: Id,
    retirement: Retirement,
}

#[derive(Default)]
pub struct CheckedCatalogue {
    pub memory: RefCell<Memory>,
    pub is_down: Cell<bool>,
    pub is_full: Cell<bool>,
    pub refuses_compaction: Cell<bool>,
    /// How often the catalogue has gone back. Once it has, its word proves nothing about a copy.
    pub restores: Cell<u32>,
    /// The tables that a commit or a drop has taken out of the catalogue.
    pub dropped_tables: RefCell<BTreeSet<Id>>,
    pub violations: RefCell<Vec<String>>,
    /// The copies that were synced and not unlinked, whatever a fault has done to them since.
    synced: RefCell<BTreeSet<WorkerCopy>>,
    issued: RefCell<Vec<IssuedRetirement>>,
}

impl CheckedCatalogue {
    pub fn snapshot(&self) -> Memory {
        self.memory.borrow().clone()
    }

    pub fn restore(&self, snapshot: Memory) {
        self.memory.replace(snapshot);
        self.restores.update(|count| count + 1);
    }

    /// Reads at once, and whatever the faults.
    fn peek(&self, txn: Txn) -> TxnReply {
        let mut memory = self.memory.borrow_mut();
        memory.expire_leases(Instant::now());
        memory.transact(txn, |_| Ok(())).unwrap()
    }

    pub fn heads(&self) -> Vec<Head> {
        let entries = self.peek(Txn::default().read_under(keys::HEADS, 99)).entries;
        entries.iter().flat_map(|entry| entry.decode().unwrap()).collect()
    }

    fn segment(&self, id: SegmentId) -> Option<Segment> {
        let key = keys::segment(id);
        Found::from(self.peek(Txn::default().read(&key))).get(&key).unwrap()
    }

    fn head_listing(&self, part: Id) -> Option<Head> {
        self.heads().into_iter().find(|head| head.has_part(part))
    }

    pub fn serve(&self, call: &Call, story: Story) -> Result<Answer> {
        let txn = call.open::<Txn>()?.map(|(txn, _)| txn).unwrap_or_default();
        let takes_space = call.is::<GrantLease>() || txn.writes.iter().any(|write| write.value.is_some());
        ensure!(!(takes_space && self.is_full.get()), OutOfSpace);
        ensure!(!(call.is::<Compact>() && self.refuses_compaction.get()), "permission denied");

        let writes_heads = txn.writes.iter().any(|write| write.key.starts_with(keys::HEADS));
        let heads_before = if writes_heads { self.heads() } else { Vec::new() };
        let listed_before = self.copies_listed_under(&txn.writes);
        let mut has_written = false;
        let answer = self.memory.borrow_mut().serve(call, Instant::now(), |_| {
            has_written = true;
            Ok(())
        })?;

        // A recovery works in a frozen pool. Dropping a table there excuses no lost row.
        let is_outside_recovery =
            txn.guards.iter().any(|guard| guard.key == keys::freeze().0 && guard.expected.is_none());
        if is_outside_recovery {
            self.note_dropped_tables(&heads_before);
        }
        if has_written {
            story.tell_all(|| txn.writes.iter().filter_map(story::change));
            for write in &txn.writes {
                self.note_retirement(write, &listed_before)?;
            }
        }
        Ok(answer)
    }

    /// Returns the copies that are now listed in the segment records which `writes` would change.
    fn copies_listed_under(&self, writes: &[Write]) -> Vec<WorkerCopy> {
        let mut copies = Vec::new();
        for id in writes.iter().filter_map(|write| keys::segment_id(&write.key)) {
            if let Some(segment) = self.segment(id) {
                copies.extend(segment.worker_copies(id));
            }
        }
        copies
    }

    fn note_dropped_tables(&self, heads_before: &[Head]) {
        for before in heads_before {
            if self.heads().iter().all(|head| head.table != before.table) {
                self.dropped_tables.borrow_mut().insert(before.table);
            }
        }
    }

    fn note_retirement(&self, write: &Write, listed_before: &[WorkerCopy]) -> Result<()> {
        let Some(ids) = write.key.strip_prefix(keys::RETIRED) else { return Ok(()) };
        let Some(value) = &write.value else { return Ok(()) };
        let worker = ids[..32].parse()?;
        let retirement: Retirement = decode(value)?;
        for &name in &retirement.copies {
            let copy = WorkerCopy { worker, name };
            if self.restores.get() == 0 && listed_before.contains(&copy) {
                self.check_enough_copies_remain(copy);
            }
        }
        self.issued.borrow_mut().push(IssuedRetirement { worker, retirement });
        Ok(())
    }

    fn check_enough_copies_remain(&self, retired: WorkerCopy) {
        let WorkerCopy { worker, name } = retired;
        let Some(head) = self.head_listing(name.segment.part) else { return };
        let Some(segment) = self.segment(name.segment) else { return };
        let mut workers_left = BTreeSet::new();
        for holder in &segment.holders {
            if !holder.is_damaged && self.synced.borrow().contains(&segment.worker_copy(name.segment, holder)) {
                workers_left.insert(holder.worker);
            }
        }
        let left = workers_left.len();
        if left < head.holders_wanted() {
            self.violations
                .borrow_mut()
                .push(format!("{name} of {} was retired on {worker}, leaving {left}", head.name));
        }
    }

    pub fn note_shelved(&self, copy: WorkerCopy) {
        self.synced.borrow_mut().insert(copy);
    }

    /// Checks that the copy was retired, and that no table counts on it.
    pub fn note_unlinked(&self, copy: WorkerCopy) {
        let WorkerCopy { worker, name } = copy;
        let covers_copy =
            |retirement: &Retirement| retirement.copies.contains(&name) || retirement.aborted == Some(name.intent);
        let is_retired =
            self.issued.borrow().iter().any(|issued| issued.worker == worker && covers_copy(&issued.retirement));
        let lists_copy = |segment: Segment| segment.worker_copies(name.segment).any(|listed| listed == copy);
        let is_counted =
            self.head_listing(name.segment.part).is_some() && self.segment(name.segment).is_some_and(lists_copy);
        if !is_retired || (is_counted && self.restores.get() == 0) {
            let violation = format!("{name} was unlinked on {worker}: retired {is_retired}, counted {is_counted}");
            self.violations.borrow_mut().push(violation);
        }
        self.synced.borrow_mut().remove(&copy);
    }
}
