//! Chooses which tables a recovered pool has, and the parts and the name of each. This file touches nothing outside.
//!
//! A catalogue that went back and was then written to leaves a table with two histories. The head with the highest
//! version stays the table. Whatever only the other history appended becomes a table of its own, called a fork here.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::evidence::Evidence;
use super::overlap::Overlap;
use crate::pool::records::{Head, Id, Part};
use crate::pool::settings::TableName;

pub struct RecoveredTables {
    pub heads: BTreeMap<TableName, Head>,
    pub renamed: Vec<RenamedTable>,
    /// The evidence's tombstones, with the parts of dropped tables and the parts whose rows are all kept elsewhere.
    pub tombstones: BTreeSet<Id>,
}

/// A table that was set aside, because it is a fork or another table has its name.
pub struct RenamedTable {
    pub old_name: TableName,
    pub new_name: TableName,
}

pub fn choose_tables(evidence: &Evidence<'_>, fresh_id: &dyn Fn() -> Id) -> RecoveredTables {
    let mut chooser = TableChooser::new(evidence, fresh_id);
    let mut latest = chooser.latest_heads();
    chooser.share_out_parts(&mut latest);
    let mut forks = chooser.forks();
    chooser.give_up_repeats(&mut latest, |head| head.name.is_set_aside());
    chooser.give_up_repeats(&mut forks, |_| true);
    let mut tables = RecoveredTables { heads: BTreeMap::new(), renamed: Vec::new(), tombstones: chooser.tombstones() };
    chooser.add_under_free_names(&mut tables, latest, forks);
    tables
}

fn set_parts(head: &mut Head, parts: Vec<Part>) {
    if parts != head.parts {
        head.parts = parts;
        head.version = head.version.saturating_add(1);
    }
}

struct TableChooser<'a> {
    evidence: &'a Evidence<'a>,
    fresh_id: &'a dyn Fn() -> Id,
    /// Every known head of each table. The catalogue's comes last, and so wins a tie.
    versions: BTreeMap<Id, Vec<&'a Head>>,
    /// The name of each table that the catalogue lists.
    listed_names: BTreeMap<Id, &'a TableName>,
    overlap: Overlap<'a>,
}

impl<'a> TableChooser<'a> {
    fn new(evidence: &'a Evidence<'a>, fresh_id: &'a dyn Fn() -> Id) -> Self {
        let mut versions: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for head in evidence.heads() {
            versions.entry(head.table).or_default().push(head);
        }
        Self {
            evidence,
            fresh_id,
            versions,
            listed_names: evidence.view.heads.values().map(|head| (head.table, &head.name)).collect(),
            overlap: Overlap::new(evidence.inventories.values().flat_map(|inventory| &inventory.merges)),
        }
    }

    /// Returns the latest head of each table that was not dropped, and that the catalogue lists or a
    /// worker has data of.
    fn latest_heads(&self) -> Vec<Head> {
        let mut latest = Vec::new();
        for (table, heads) in &self.versions {
            let Some(&head) = heads.iter().max_by_key(|head| head.version) else { continue };
            if self.evidence.tombstones.contains(table) {
                continue;
            }
            if self.listed_names.contains_key(table) || head.segment_ids().any(|id| self.evidence.is_found(id)) {
                latest.push(head.clone());
            }
        }
        latest
    }

    /// Leaves each part, and each row, in only one of the tables. Otherwise dropping one table would take a shared part
    /// from the other. A table that is left with nothing is taken out.
    fn share_out_parts(&mut self, heads: &mut Vec<Head>) {
        // Tables that an earlier recovery set aside choose last.
        heads.sort_by_key(|head| (head.name.is_set_aside(), Reverse(head.parts.len())));
        let wishes: Vec<_> = heads.iter().map(|head| self.parts_with_substitutes(head)).collect();

        // Whichever table gets a part must not skip more of it than another would have.
        let mut most_data_bytes: BTreeMap<Id, u64> = BTreeMap::new();
        for part in wishes.iter().flatten() {
            let data_bytes = most_data_bytes.entry(part.id).or_default();
            *data_bytes = part.data_bytes.max(*data_bytes);
        }

        for (head, wished) in heads.iter_mut().zip(wishes) {
            let mut parts = Vec::new();
            for part in wished {
                parts.extend(self.claim(Part { data_bytes: most_data_bytes[&part.id], ..part }));
            }
            set_parts(head, parts);
        }
        heads.retain(|head| !head.parts.is_empty());
    }

    /// Takes from the tables that `may_shrink` the rows that a later claim has too.
    fn give_up_repeats(&mut self, heads: &mut Vec<Head>, may_shrink: impl Fn(&Head) -> bool) {
        for head in heads.iter_mut().filter(|head| may_shrink(head)) {
            let parts = head.parts.iter().filter_map(|part| self.overlap.give_up_repeats(*part)).collect();
            set_parts(head, parts);
        }
        heads.retain(|head| !head.parts.is_empty());
    }

    /// Returns the head's parts, but replaces each that is not on a disk by others with the same rows, if there are
    /// any. Another history may have merged the part and unlinked it, or undone the merge that made it.
    fn parts_with_substitutes(&self, head: &Head) -> Vec<Part> {
        if head.parts.iter().all(|part| self.evidence.is_on_disk(part)) {
            return head.parts.clone();
        }
        let mut candidates: Vec<_> =
            self.versions[&head.table].iter().flat_map(|other| &other.parts).copied().collect();
        candidates.sort_by_key(|part| part.data_bytes);
        candidates.retain(|part| self.evidence.is_on_disk(part) && !head.has_part(part.id));

        let mut parts = Vec::new();
        for part in &head.parts {
            if !self.evidence.is_on_disk(part)
                && let Some(substitutes) = self.overlap.substitutes(part, &candidates)
            {
                parts.extend(substitutes);
            } else {
                parts.push(*part);
            }
        }
        parts
    }

    /// Returns as much of the part as no table has yet, and notes that a table has it now.
    fn claim(&mut self, part: Part) -> Option<Part> {
        let claimed = self.overlap.claim(part)?;
        // A part that nobody has shown may be lost, so its rows stay free to be claimed through another part.
        if self.evidence.is_on_disk(&part) {
            self.overlap.secure(&claimed);
        }
        Some(claimed)
    }

    /// Makes tables of what was appended in a history from which the latest head, or the drop, does not descend.
    fn forks(&mut self) -> Vec<Head> {
        let mut forks = Vec::new();
        let heads: Vec<_> = self.versions.values().flatten().copied().collect();
        for head in heads {
            let mut parts = Vec::new();
            for part in &head.parts {
                if !self.evidence.tombstones.contains(&part.id) && self.evidence.has_holders(part) {
                    parts.extend(self.claim(*part));
                }
            }
            if !parts.is_empty() {
                forks.push(Head { table: (self.fresh_id)(), parts, ..head.clone() });
            }
        }
        forks
    }

    /// Works out [`RecoveredTables::tombstones`], which can be done only after every claim.
    fn tombstones(&self) -> BTreeSet<Id> {
        let mut tombstones = self.evidence.tombstones.clone();
        for head in self.versions.values().flatten() {
            let is_dropped = self.evidence.tombstones.contains(&head.table);
            let unneeded = head.parts.iter().filter(|part| is_dropped || self.overlap.is_redundant(part));
            tombstones.extend(unneeded.map(|part| part.id));
        }
        tombstones
    }

    /// Gives each name to one table, and sets aside the other tables of that name and every fork.
    fn add_under_free_names(&self, tables: &mut RecoveredTables, mut latest: Vec<Head>, forks: Vec<Head>) {
        let reserved: BTreeSet<_> = latest.iter().map(|head| head.name.clone()).collect();
        // Tables that the catalogue lists go first, and keep the names that they have there.
        latest.sort_by_key(|head| !self.listed_names.contains_key(&head.table));
        for mut head in latest {
            if let Some(&listed_name) = self.listed_names.get(&head.table) {
                head.name = listed_name.clone();
            }
            if tables.heads.contains_key(&head.name) {
                self.set_aside(tables, head, &reserved);
            } else {
                tables.heads.insert(head.name.clone(), head);
            }
        }
        for fork in forks {
            self.set_aside(tables, fork, &reserved);
        }
    }

    /// Adds the table under a new name that is neither taken nor `reserved`.
    fn set_aside(&self, tables: &mut RecoveredTables, mut head: Head, reserved: &BTreeSet<TableName>) {
        let old_name = head.name.clone();
        while head.name == old_name || tables.heads.contains_key(&head.name) || reserved.contains(&head.name) {
            head.name = old_name.set_aside((self.fresh_id)());
            head.version = head.version.saturating_add(1);
        }
        tables.renamed.push(RenamedTable { old_name, new_name: head.name.clone() });
        tables.heads.insert(head.name.clone(), head);
    }
}
