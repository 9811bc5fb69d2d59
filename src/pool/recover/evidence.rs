//! What the catalogue and the workers say, arranged for a recovery's questions. This file touches nothing outside.

use std::collections::{BTreeMap, BTreeSet};

use super::inventories::Inventories;
use crate::pool::records::{Contents, Head, Holder, Id, Member, Part, Phase, Roster, Segment, SegmentId, WorkerCopy};
use crate::pool::view::View;

pub struct Evidence<'a> {
    /// The catalogue, which may have lost any amount of its history.
    pub view: &'a View,
    /// Every worker that the catalogue or another worker knows of.
    pub roster: &'a Roster,
    pub inventories: &'a Inventories,
    /// Every copy on a worker that answered.
    found: BTreeMap<SegmentId, Vec<WorkerCopy>>,
    /// The tables and parts that some commit is known to have done away with.
    pub tombstones: BTreeSet<Id>,
}

fn all_tombstones(view: &View, inventories: &Inventories) -> BTreeSet<Id> {
    let mut tombstones = BTreeSet::new();
    for inventory in inventories.values() {
        tombstones.extend(&inventory.tombstones);
    }
    for retirement in view.retirements.values() {
        tombstones.extend(&retirement.tombstones);
    }
    for intent in view.intents.values() {
        if let Phase::Committed(receipt) = &intent.phase {
            tombstones.extend(&receipt.obsolete_parts);
            tombstones.extend(receipt.dropped_table);
        }
    }
    tombstones
}

/// Copies of one segment can differ, because a write that failed and was done again may have compressed differently.
fn commonest_contents(copies: &[WorkerCopy]) -> Option<Contents> {
    let count = |contents: &Contents| copies.iter().filter(|copy| copy.name.contents == *contents).count();
    copies.iter().map(|copy| copy.name.contents).max_by_key(count)
}

impl<'a> Evidence<'a> {
    pub fn new(view: &'a View, roster: &'a Roster, inventories: &'a Inventories) -> Self {
        let mut found: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (&worker, inventory) in inventories {
            for &name in &inventory.copies {
                found.entry(name.segment).or_default().push(WorkerCopy { worker, name });
            }
        }
        Self { view, roster, inventories, found, tombstones: all_tombstones(view, inventories) }
    }

    pub fn has_answered(&self, worker: Id) -> bool {
        self.inventories.contains_key(&worker)
    }

    /// Returns the workers that did not answer and may yet come back. One at whose address a new shelf
    /// answers will not.
    pub fn silent_workers(&self) -> Vec<&'a Member> {
        let members = &self.roster.members;
        let answering: BTreeSet<_> = self.inventories.keys().filter_map(|id| Some(&members.get(id)?.address)).collect();
        members.values().filter(|member| !answering.contains(&member.address) && !member.is_removed()).collect()
    }

    /// Returns every head that a worker remembers, and then the catalogue's.
    pub fn heads(&self) -> impl Iterator<Item = &'a Head> + use<'a> {
        self.inventories.values().flat_map(|inventory| &inventory.heads).chain(self.view.heads.values())
    }

    /// Returns every copy on a worker that answered, in the order of their segments.
    pub fn found_copies(&self) -> impl Iterator<Item = WorkerCopy> {
        self.found.values().flatten().copied()
    }

    fn found_copies_of(&self, segment: SegmentId) -> &[WorkerCopy] {
        self.found.get(&segment).map_or(&[], Vec::as_slice)
    }

    /// Returns the parts that have a copy on some worker which does not list them as unconfirmed. Each of those parts
    /// may have been committed.
    pub fn confirmed_parts(&self) -> BTreeSet<Id> {
        let mut confirmed = BTreeSet::new();
        for inventory in self.inventories.values() {
            let parts = inventory.copies.iter().map(|copy| copy.segment.part);
            confirmed.extend(parts.filter(|part| !inventory.unconfirmed.contains(part)));
        }
        confirmed
    }

    /// Returns whether a worker has shown a copy. A worker that was removed has only leftovers, which do not count.
    pub fn is_found(&self, segment: SegmentId) -> bool {
        let is_removed = |worker| self.roster.members.get(&worker).is_some_and(Member::is_removed);
        self.found_copies_of(segment).iter().any(|copy| !is_removed(copy.worker))
    }

    /// Returns whether each of the part's segments has a holder, which may be one that did not answer.
    pub fn has_holders(&self, part: &Part) -> bool {
        part.segment_ids().all(|id| self.segment_record(id).is_some_and(|segment| !segment.holders.is_empty()))
    }

    /// Returns whether workers have shown all of the part.
    pub fn is_on_disk(&self, part: &Part) -> bool {
        part.segment_ids().all(|id| self.is_found(id)) && self.has_holders(part)
    }

    /// Works out a segment's record. Workers that answered hold what they said, and the others what the catalogue says.
    pub fn segment_record(&self, id: SegmentId) -> Option<Segment> {
        let found = self.found_copies_of(id);
        let mut segment = match self.view.segments.get(&id) {
            Some(listed) => listed.clone(),
            None => Segment { contents: commonest_contents(found)?, holders: Vec::new() },
        };
        let matching = found.iter().filter(|copy| copy.name.contents == segment.contents);
        let mut shown: Vec<_> = matching.map(|copy| Holder::new(copy.worker, copy.name.intent)).collect();
        let is_among = |holder: &Holder, others: &[Holder]| others.iter().any(|other| other.is_same_copy(holder));
        segment.holders.retain(|holder| !self.has_answered(holder.worker) || is_among(holder, &shown));
        shown.retain(|holder| !is_among(holder, &segment.holders));
        segment.holders.extend(shown);
        Some(segment)
    }
}
