//! Compares a healed cluster's catalogue and shelves with what commands were promised.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use super::cluster::{Cluster, Rows, contents};
use crate::pool::records::{Head, Id, WorkerCopy};
use crate::pool::view::{LiveSegment, View};

/// What commands were told had happened.
#[derive(Default)]
pub struct Promises {
    /// The table to which each acknowledged row went.
    pub written: BTreeMap<u64, Id>,
    pub dropped: BTreeSet<Id>,
}

pub fn audit(cluster: &Cluster, view: &View, promises: &Promises) -> Result<()> {
    let mut unclaimed = BTreeMap::new();
    let mut remembered_parts: BTreeMap<Id, BTreeSet<Id>> = BTreeMap::new();
    for host in cluster.hosts.borrow().iter() {
        let disk = host.disk.borrow();
        for (&name, rows) in &disk.copies {
            unclaimed.insert(WorkerCopy { worker: disk.id, name }, rows.clone());
        }
        remembered_parts.entry(disk.id).or_default().extend(disk.inventory.heads.iter().flat_map(Head::part_ids));
    }

    let mut found_rows = BTreeSet::new();
    for live in view.live_segments() {
        let rows = claim_copies(live, &mut unclaimed)?;
        let part = live.id.part;
        let remembers_part = |worker| remembered_parts.get(&worker).is_some_and(|parts| parts.contains(&part));
        ensure!(
            live.segment.holders.iter().all(|holder| remembers_part(holder.worker)),
            "a holder of {part:.4} has no head that lists it"
        );
        for row in rows {
            ensure!(found_rows.insert(row), "{} repeats a write", live.head.name);
        }
    }

    unclaimed.retain(|copy, _| !view.overview.roster.members[&copy.worker].is_removed());
    ensure!(
        unclaimed.is_empty() && view.live_segments().count() == view.segments.len(),
        "space has leaked: {:?}",
        unclaimed.values()
    );
    let dropped_tables = cluster.catalogue.dropped_tables.borrow();
    for (row, table) in &promises.written {
        ensure!(found_rows.contains(row) || dropped_tables.contains(table), "write {row} is lost");
    }
    ensure!(view.heads.values().all(|head| !promises.dropped.contains(&head.table)), "a dropped table is back");
    Ok(())
}

/// Takes the segment's copies out of `unclaimed`, checks them, and returns the rows that its table has of it.
fn claim_copies(live: LiveSegment<'_>, unclaimed: &mut BTreeMap<WorkerCopy, Rows>) -> Result<Rows> {
    let LiveSegment { head, id, segment } = live;
    let copies: Vec<_> = segment.worker_copies(id).filter_map(|copy| unclaimed.remove(&copy)).collect();
    ensure!(
        copies.len() == head.holders_wanted() && copies.iter().all(|rows| contents(rows) == segment.contents),
        "{} has {copies:?}",
        head.name
    );
    let part = head.parts.iter().find(|part| part.id == id.part).context("a segment has no part")?;
    let skipped_rows = copies[0].len().saturating_sub(part.data_bytes as usize);
    Ok(copies[0][skipped_rows..].to_vec())
}
