//! What a worker remembers, and the one way to change it. This file touches only the shelf.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use tokio::sync::{Mutex, Notify};

use crate::pool::format::worker::MergeRecord;
use crate::pool::records::{CopyName, Head, Id, Roster, SegmentId};
use crate::pool::requests::Inventory;
use crate::pool::settings::Settings;
use crate::pool::worker::shelf::{Memo, REMEMBERED_DROPS, REMEMBERED_MERGES, Shelf};

pub struct Worker<S> {
    pub id: Id,
    pub shelf: S,
    /// Wakes the planner when this worker finds that the roster or the settings have changed.
    pub wake_planner: Notify,
    pub table_desk: crate::pool::table_status::TableDesk,
    /// The lock is held from asking the catalogue until the shelf has been changed accordingly.
    pub(super) state: Mutex<ShelfState>,
}

/// What is on the shelf, mirrored in memory.
pub struct ShelfState {
    /// How often this worker has acted on the catalogue's word.
    pub(super) epoch: u64,
    pub roster: Roster,
    settings: Settings,
    /// The catalogue's generation when the roster and the settings were read. Only this field is not on the shelf.
    pub(super) generation: Option<Id>,
    /// The latest head that this worker has heard of, for each table.
    pub(super) heads: BTreeMap<Id, Head>,
    /// The latest tables and parts to be dropped, oldest first.
    pub tombstones: Vec<Id>,
    /// The parts of which this worker took copies, and has heard of no commit since.
    pub(super) unconfirmed: BTreeSet<Id>,
    pub(super) copies: BTreeSet<CopyName>,
    /// This worker's latest merges, oldest first.
    merges: Vec<MergeRecord>,
    /// The head of each table that this worker was told to drop, until the drop has its receipt.
    pub drops: BTreeMap<Id, Head>,
}

fn by_table(heads: impl IntoIterator<Item = Head>) -> BTreeMap<Id, Head> {
    heads.into_iter().map(|head| (head.table, head)).collect()
}

impl ShelfState {
    fn new(inventory: Inventory) -> Self {
        let Inventory { epoch, roster, settings, heads, tombstones, unconfirmed, copies, merges, drops } = inventory;
        Self {
            epoch,
            roster,
            settings,
            generation: None,
            heads: by_table(heads),
            tombstones,
            unconfirmed,
            copies: BTreeSet::from_iter(copies),
            merges,
            drops: by_table(drops),
        }
    }

    pub(super) fn has_copy_of(&self, part: Id) -> bool {
        let first_possible = CopyName { segment: SegmentId { part, index: 0 }, ..CopyName::default() };
        self.copies.range(first_possible..).next().is_some_and(|copy| copy.segment.part == part)
    }

    /// Adds to `memo` what follows from it, and takes out what is on the shelf already.
    fn complete(&self, memo: &mut Memo) {
        // A head that lists a part shows that the part was committed.
        memo.settled_parts.extend(memo.heads.iter().flat_map(Head::part_ids));
        memo.settled_parts.retain(|part| self.unconfirmed.contains(part));

        memo.heads.retain(|head| self.heads.get(&head.table) != Some(head));
        memo.forgotten_tables.extend(memo.tombstones.iter().filter(|id| self.heads.contains_key(id)));

        // A recovery keeps any copy that it cannot account for, so a part that loses its head needs a tombstone.
        let unlisted = self.parts_losing_their_head(memo);
        memo.tombstones.extend(unlisted);

        let surplus_merges = self.merges.len().saturating_sub(REMEMBERED_MERGES);
        memo.forgotten_merges = self.merges[..surplus_merges].iter().map(|merge| merge.part).collect();
    }

    /// Returns the parts with a copy here whose head `memo` replaces or forgets, and which `memo` does not account for.
    fn parts_losing_their_head(&self, memo: &Memo) -> BTreeSet<Id> {
        let still_listed: BTreeSet<_> = memo.heads.iter().flat_map(Head::part_ids).collect();
        let changed_tables = memo.heads.iter().map(|head| &head.table).chain(&memo.forgotten_tables);
        let old_parts = changed_tables.filter_map(|table| self.heads.get(table)).flat_map(Head::part_ids);
        old_parts
            .filter(|part| !still_listed.contains(part) && self.has_copy_of(*part) && !memo.tombstones.contains(part))
            .collect()
    }

    /// Mirrors a completed memo that the shelf has saved.
    fn apply(&mut self, memo: Memo) {
        self.merges.drain(..memo.forgotten_merges.len());
        self.merges.extend(memo.merge);

        self.drops.extend(by_table(memo.begun_drop));
        if let Some(table) = memo.ended_drop {
            self.drops.remove(&table);
        }

        self.heads.extend(by_table(memo.heads));
        for table in &memo.forgotten_tables {
            self.heads.remove(table);
        }

        for part in &memo.settled_parts {
            self.unconfirmed.remove(part);
        }
        self.unconfirmed.extend(memo.unconfirmed_parts);

        self.tombstones.extend(memo.tombstones);
        if self.tombstones.len() > 2 * REMEMBERED_DROPS {
            self.tombstones.drain(..self.tombstones.len() - REMEMBERED_DROPS);
        }

        if let Some(description) = memo.description {
            self.roster = description.roster;
            self.settings = description.settings;
        }
    }
}

impl<S: Shelf> Worker<S> {
    pub fn new(id: Id, shelf: S, inventory: Inventory) -> Self {
        Self {
            id,
            shelf,
            table_desk: Default::default(),
            wake_planner: Notify::new(),
            state: Mutex::new(ShelfState::new(inventory)),
        }
    }

    pub async fn remembered_roster(&self) -> Roster {
        self.state.lock().await.roster.clone()
    }

    /// Saves a change on the shelf, and only then makes it in memory.
    pub(super) async fn remember(&self, state: &mut ShelfState, mut memo: Memo) -> Result<()> {
        state.complete(&mut memo);
        self.shelf.save(&memo).await?;
        state.apply(memo);
        Ok(())
    }

    pub(super) async fn inventory(&self) -> Inventory {
        let state = self.state.lock().await;
        Inventory {
            epoch: state.epoch,
            roster: state.roster.clone(),
            settings: state.settings.clone(),
            heads: state.heads.values().cloned().collect(),
            tombstones: state.tombstones.clone(),
            unconfirmed: state.unconfirmed.clone(),
            copies: state.copies.iter().copied().collect(),
            merges: state.merges.clone(),
            drops: state.drops.values().cloned().collect(),
        }
    }
}
