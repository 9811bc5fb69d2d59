//! Works out the catalogue from what it says now and what the workers have. Where they disagree,
//! data is kept.

use std::collections::{BTreeMap, BTreeSet};

use super::overlap::Overlap;
use crate::pool::catalogue::{Txn, Write, keys};
use crate::pool::records::{
    CopyName, Head, Holder, Id, Intent, Member, Part, Phase, Receipt, Retirement, Roster, Segment, SegmentId,
};
use crate::pool::requests::Inventory;
use crate::pool::settings::TableName;
use crate::pool::view::View;

use crate::wire::printable;

const COPIES_PER_RETIREMENT: usize = 500;

struct Evidence<'a> {
    view: &'a View,
    roster: &'a Roster,
    inventories: &'a BTreeMap<Id, Inventory>,
    /// Every copy on a worker that answered.
    found: BTreeMap<SegmentId, Vec<(Id, CopyName)>>,
    /// Tables and parts that some commit has done away with.
    tombstones: BTreeSet<Id>,
    fresh_id: &'a dyn Fn() -> Id,
    notes: Vec<String>,
}

impl Evidence<'_> {
    /// A worker that was removed has only leftovers.
    fn exists(&self, id: SegmentId) -> bool {
        let is_member = |worker| !self.roster.members.get(worker).is_some_and(Member::is_removed);
        self.found.get(&id).is_some_and(|copies| copies.iter().any(|(worker, _)| is_member(worker)))
    }

    /// Whether each of its segments has a holder, which may be one that did not answer.
    fn is_whole(&self, part: &Part) -> bool {
        part.segment_ids().all(|id| self.segment(id).is_some_and(|segment| !segment.holders.is_empty()))
    }

    fn is_on_disk(&self, part: &Part) -> bool {
        part.segment_ids().all(|id| self.exists(id)) && self.is_whole(part)
    }

    /// The head's parts, where one that was not found gives way to others with the same rows. Another history may
    /// have merged it and unlinked it, or undone the merge that made it.
    fn mended(&self, head: &Head, versions: &[&Head], overlap: &Overlap<'_>) -> Vec<Part> {
        if head.parts.iter().all(|part| self.is_on_disk(part)) {
            return head.parts.clone();
        }
        let mut others: Vec<_> = versions.iter().flat_map(|other| &other.parts).copied().collect();
        others.sort_by_key(|part| part.data_bytes);
        others.retain(|part| self.is_on_disk(part) && !head.parts.iter().any(|own| own.id == part.id));
        let mend = |part: &Part| {
            let substitutes = if self.is_on_disk(part) { None } else { overlap.substitutes(part, &others) };
            substitutes.unwrap_or_else(|| vec![*part])
        };
        head.parts.iter().flat_map(mend).collect()
    }

    /// The tables, and the names of those that workers have yet to hear of in this form.
    fn tables(&mut self) -> (BTreeMap<TableName, Head>, Vec<TableName>) {
        let mut versions: BTreeMap<Id, Vec<&Head>> = BTreeMap::new();
        // The catalogue's come last, and so win a tie.
        for head in self.inventories.values().flat_map(|inventory| &inventory.heads).chain(self.view.heads.values()) {
            versions.entry(head.table).or_default().push(head);
        }
        let listed: BTreeMap<_, _> = self.view.heads.values().map(|head| (head.table, &head.name)).collect();
        let mut latest: Vec<_> = versions
            .values()
            .filter_map(|heads| heads.iter().copied().max_by_key(|head| head.version).cloned())
            .collect();
        latest.retain(|head| !self.tombstones.contains(&head.table));
        latest.retain(|head| listed.contains_key(&head.table) || head.segment_ids().any(|id| self.exists(id)));
        // No part may belong to two tables, or dropping one would take it from the other. Nor may any row.
        let mut overlap = Overlap::new(self.inventories.values().flat_map(|inventory| &inventory.merges));
        latest.sort_by_key(|head| (head.name.is_set_aside(), std::cmp::Reverse(head.parts.len())));
        // Whichever table gets a part must not skip more of it than another would have.
        let mut widest: BTreeMap<Id, u64> = BTreeMap::new();
        let mended: Vec<_> = latest.iter().map(|head| self.mended(head, &versions[&head.table], &overlap)).collect();
        for part in mended.iter().flatten() {
            let data_bytes = widest.entry(part.id).or_default();
            *data_bytes = part.data_bytes.max(*data_bytes);
        }
        for (head, parts) in latest.iter_mut().zip(mended) {
            let claim =
                |part: Part| overlap.claim(Part { data_bytes: widest[&part.id], ..part }, self.is_on_disk(&part));
            let parts: Vec<_> = parts.into_iter().filter_map(claim).collect();
            if parts != head.parts {
                head.parts = parts;
                head.version = head.version.saturating_add(1);
            }
        }
        latest.retain(|head| !head.parts.is_empty());
        latest.sort_by_key(|head| !listed.contains_key(&head.table));

        // What was appended in a history that the latest head, or the drop, does not descend from.
        let mut forks = Vec::new();
        for head in versions.values().flatten() {
            let kept = head.parts.iter().filter(|part| !self.tombstones.contains(&part.id) && self.is_whole(part));
            let parts: Vec<_> = kept.filter_map(|part| overlap.claim(*part, self.is_on_disk(part))).collect();
            forks.extend((!parts.is_empty()).then(|| Head { table: (self.fresh_id)(), parts, ..(*head).clone() }));
        }
        let all_parts = versions.values().flatten().flat_map(|head| &head.parts);
        self.tombstones.extend(all_parts.filter(|part| overlap.is_redundant(part)).map(|part| part.id));

        let dropped: Vec<_> = versions
            .values()
            .flatten()
            .filter(|head| self.tombstones.contains(&head.table))
            .flat_map(|head| &head.parts)
            .collect();
        self.tombstones.extend(dropped.into_iter().map(|part| part.id));

        let (mut tables, mut renamed) = (BTreeMap::new(), Vec::new());
        let (names, first_fork): (BTreeSet<_>, _) =
            (latest.iter().map(|head| head.name.clone()).collect(), latest.len());
        for (index, mut head) in latest.into_iter().chain(forks).enumerate() {
            head.name = listed.get(&head.table).map_or(head.name, |name| (*name).clone());
            let name = head.name.clone();
            while tables.contains_key(&head.name)
                || (index >= first_fork && head.name == name)
                || (head.name != name && names.contains(&head.name))
            {
                head.name = name.set_aside((self.fresh_id)());
                head.version = head.version.saturating_add(1);
            }
            if head.name != name {
                self.notes
                    .push(format!("{name} has two histories; the other one's data is now the table {}", head.name));
                renamed.push(head.name.clone());
            }
            tables.insert(head.name.clone(), head);
        }
        (tables, renamed)
    }

    /// Workers that answered hold what they said. The others hold what the catalogue says.
    fn segment(&self, id: SegmentId) -> Option<Segment> {
        let (old, found) = (self.view.segments.get(&id), self.found.get(&id).map_or(&[][..], Vec::as_slice));
        // A write that failed and was done again may have left the same data compressed differently.
        let commonest = found
            .iter()
            .map(|(_, copy)| copy.contents)
            .max_by_key(|contents| found.iter().filter(|(_, copy)| copy.contents == *contents).count());
        let contents = old.map(|old| old.contents).or(commonest)?;
        let present: Vec<_> = found
            .iter()
            .filter(|(_, copy)| copy.contents == contents)
            .map(|(worker, copy)| Holder::new(*worker, copy.intent))
            .collect();
        let is_same = |one: &Holder, other: &Holder| (one.worker, one.intent) == (other.worker, other.intent);
        let mut holders = old.map(|old| old.holders.clone()).unwrap_or_default();
        holders.retain(|holder| {
            !self.inventories.contains_key(&holder.worker) || present.iter().any(|other| is_same(holder, other))
        });
        let new: Vec<_> =
            present.into_iter().filter(|holder| !holders.iter().any(|other| is_same(holder, other))).collect();
        Some(Segment { contents, holders: [holders, new].concat() })
    }
}

/// The writes, in an order after any part of which this can be run again, and a report.
pub(super) fn rebuild(
    view: &View,
    roster: &Roster,
    inventories: &BTreeMap<Id, Inventory>,
    fresh_id: &dyn Fn() -> Id,
) -> (Vec<Write>, Vec<String>) {
    let mut evidence = Evidence {
        view,
        roster,
        inventories,
        found: BTreeMap::new(),
        tombstones: BTreeSet::new(),
        fresh_id,
        notes: Vec::new(),
    };
    for (worker, inventory) in inventories {
        evidence.tombstones.extend(&inventory.tombstones);
        inventory.copies.iter().for_each(|copy| evidence.found.entry(copy.segment).or_default().push((*worker, *copy)));
    }
    evidence.tombstones.extend(view.retirements.values().flat_map(|retirement| &retirement.tombstones));
    for intent in view.intents.values() {
        if let Phase::Committed(receipt) = &intent.phase {
            evidence.tombstones.extend(receipt.obsolete_parts.iter().chain(&receipt.dropped_table));
        }
    }
    let (tables, renamed) = evidence.tables();
    let segments: BTreeMap<_, _> =
        tables.values().flat_map(Head::segment_ids).filter_map(|id| Some((id, evidence.segment(id)?))).collect();
    let Evidence { found, tombstones, mut notes, .. } = evidence;
    let wanted: BTreeMap<_, _> =
        tables.values().flat_map(|head| head.parts.iter().map(|part| (part.id, head.holders_wanted()))).collect();
    assert_eq!(wanted.len(), tables.values().map(|head| head.parts.len()).sum::<usize>(), "no part is in two tables");
    let is_held = |worker: Id, copy: &CopyName| {
        segments.get(&copy.segment).is_some_and(|segment| {
            segment.holders.iter().any(|holder| (holder.worker, segment.copy(copy.segment, holder)) == (worker, *copy))
        })
    };
    // Where a new disk answers, the old one is not expected back.
    let answering: BTreeSet<_> = inventories.keys().filter_map(|id| Some(&roster.members.get(id)?.address)).collect();
    let silent = roster.members.values().filter(|member| !answering.contains(&member.address) && !member.is_removed());
    let silent: Vec<_> = silent.map(|member| printable(&member.name)).collect();

    let in_use: BTreeSet<_> = segments
        .values()
        .flat_map(|segment| &segment.holders)
        .map(|holder| holder.intent)
        .chain(wanted.keys().copied())
        .collect();

    // Retirements from another history must be amended before any mark lets a worker act again.
    let mut txn = Txn::default();
    for ((worker, id), old) in &view.retirements {
        let copies = old.copies.iter().copied().filter(|copy| !is_held(*worker, copy)).collect();
        let new = Retirement {
            copies,
            aborted: old.aborted.filter(|intent| !in_use.contains(intent)),
            tombstones: old.tombstones.clone(),
        };
        if new != *old {
            txn = txn.put(&keys::retirement(*worker, *id), &new);
        }
    }
    for (id, segment) in segments.iter().filter(|(id, segment)| view.segments.get(id) != Some(segment)) {
        txn = txn.put(&keys::segment(*id), segment);
    }
    let changed = tables.values().filter(|head| view.heads.get(&head.name) != Some(head));
    let restored = changed.clone().count();
    txn = changed.fold(txn, |txn, head| txn.put(&keys::head(&head.name), head));
    txn = view
        .heads
        .keys()
        .filter(|name| !tables.contains_key(name))
        .fold(txn, |txn, name| txn.write(&keys::head(name), None));

    // That no table has a part proves nothing. It must have been dropped, or all who hold it must say
    // that they never heard of its commit.
    let claims =
        found.values().flatten().filter(|(worker, copy)| !inventories[worker].unconfirmed.contains(&copy.segment.part));
    let confirmed: BTreeSet<_> = claims.map(|(_, copy)| copy.segment.part).collect();
    let is_doomed = |copy: &CopyName| match wanted.get(&copy.segment.part) {
        Some(wanted) => segments.get(&copy.segment).is_some_and(|segment| segment.holders.len() >= *wanted),
        None => {
            tombstones.contains(&copy.segment.part) || (silent.is_empty() && !confirmed.contains(&copy.segment.part))
        }
    };
    let unused: Vec<_> = view.segments.iter().filter(|(id, _)| !wanted.contains_key(&id.part)).collect();
    let unseen = unused
        .iter()
        .flat_map(|(id, segment)| segment.holders.iter().map(|holder| (holder.worker, segment.copy(**id, holder))));
    let orphans: Vec<_> =
        confirmed.iter().filter(|part| !wanted.contains_key(part) && !tombstones.contains(part)).collect();
    if let Some(first) = orphans.first() {
        notes.push(format!(
            "{} part(s) belong to no table that any worker remembers, and are kept: see POOL_DIR/segments/{first}-*",
            orphans.len()
        ));
    }
    let mut doomed: BTreeMap<Id, Vec<CopyName>> = BTreeMap::new();
    for (worker, copy) in
        found.into_values().flatten().chain(unseen.filter(|(worker, _)| !inventories.contains_key(worker)))
    {
        if !is_held(worker, &copy) && is_doomed(&copy) {
            doomed.entry(worker).or_default().push(copy);
        }
    }
    // Whoever unlinks a copy must know why, in case the catalogue goes back again.
    let heads = inventories.values().flat_map(|inventory| &inventory.heads).chain(view.heads.values());
    let owners: BTreeMap<_, _> = heads
        .filter(|head| tombstones.contains(&head.table))
        .flat_map(|head| head.parts.iter().map(|part| (part.id, head.table)))
        .collect();
    for (worker, copies) in
        doomed.iter().flat_map(|(worker, copies)| copies.chunks(COPIES_PER_RETIREMENT).map(move |some| (worker, some)))
    {
        let parts = copies
            .iter()
            .map(|copy| copy.segment.part)
            .filter(|part| tombstones.contains(part) && !wanted.contains_key(part));
        let reasons: BTreeSet<_> = parts.flat_map(|part| [Some(part), owners.get(&part).copied()]).flatten().collect();
        txn = txn.put(
            &keys::retirement(*worker, fresh_id()),
            &Retirement { copies: copies.into(), aborted: None, tombstones: reasons.into_iter().collect() },
        );
    }
    txn = unused.iter().fold(txn, |txn, (id, _)| txn.write(&keys::segment(**id), None));

    for (id, intent) in &view.intents {
        let phase = match intent.phase.clone() {
            Phase::Committed(mut receipt) => {
                receipt.obsolete_parts.retain(|part| !wanted.contains_key(part));
                receipt.strays.retain(|(worker, copy)| !is_held(*worker, copy));
                Some(Phase::Committed(receipt))
            }
            // It may have been committed in the history that the catalogue lost.
            _ => (!in_use.contains(id)).then_some(Phase::Aborted),
        };
        txn = txn.write(&keys::intent(*id), phase.map(|phase| Intent { phase, ..intent.clone() }).as_ref());
    }
    // A holder that has no head for its part would not survive the next loss of the catalogue.
    let remembered =
        inventories.iter().flat_map(|(worker, inventory)| inventory.heads.iter().map(move |head| (*worker, head)));
    let known: BTreeSet<_> = remembered
        .flat_map(|(worker, head)| head.parts.iter().map(move |part| (worker, head.table, part.id)))
        .collect();
    for (name, head) in &tables {
        let is_restored = view.heads.get(name) != Some(head);
        let must_hear = |id: SegmentId, worker: &Id| match inventories.get(worker) {
            _ if id == head.anchor() && renamed.contains(name) => true,
            Some(_) => !known.contains(&(*worker, head.table, id.part)),
            None => is_restored,
        };
        let holders = head.segment_ids().flat_map(|id| {
            segments.get(&id).into_iter().flat_map(|segment| &segment.holders).map(move |holder| (id, holder.worker))
        });
        let witnesses: BTreeSet<_> =
            holders.filter(|(id, worker)| must_hear(*id, worker)).map(|(_, worker)| worker).collect();
        if witnesses.is_empty() {
            continue;
        }
        let receipt = Receipt {
            name: name.clone(),
            previous: None,
            witnesses: witnesses.into_iter().collect(),
            missed: None,
            quorum: 1,
            has_new_data: false,
            dropped_table: None,
            obsolete_parts: Vec::new(),
            strays: Vec::new(),
        };
        txn = txn.put(
            &keys::intent(fresh_id()),
            &Intent { roster_version: roster.version, target: None, phase: Phase::Committed(receipt) },
        );
    }
    for (worker, inventory) in inventories {
        txn = txn.write(&keys::epoch(*worker), Some(&inventory.epoch).filter(|epoch| **epoch > 0));
    }

    if !silent.is_empty() {
        notes.push(format!("no answer from {}; run this again once they are back or removed", silent.join(", ")));
    }
    let unreadable = tables
        .values()
        .filter(|head| head.segment_ids().any(|id| segments.get(&id).is_none_or(|segment| segment.holders.is_empty())));
    notes.extend(unreadable.map(|head| format!("{} has segments that no worker is known to hold", head.name)));
    notes.push(format!(
        "{} table(s) on {} worker(s), of which {restored} had to be restored; the pool is not frozen",
        tables.len(),
        inventories.len()
    ));
    (txn.writes, notes)
}
