//! Carries out the retirements that the catalogue has for this worker. No other code decides to unlink a copy.
//!
//! This file touches the catalogue and the shelf.

use std::collections::BTreeSet;

use anyhow::Result;

use super::epoch::EpochStep;
use super::state::{ShelfState, Worker};
use crate::pool::catalogue::{Txn, keys};
use crate::pool::records::{CopyName, Head, Id, Intent, Retirement};
use crate::pool::worker::shelf::{Memo, Shelf};
use crate::pool::world::World;

const RETIREMENTS_AT_ONCE: usize = 64;
/// A worker reads at most so many intents to learn whether it may forget a head. If there are more, it keeps the head.
const MOST_INTENTS: usize = 5000;

/// Returns the copies that the retirements name, and those on the shelf that their aborted intents wrote.
fn retired_copies<'a>(state: &ShelfState, retirements: impl Iterator<Item = &'a Retirement>) -> Vec<CopyName> {
    let mut copies = Vec::new();
    for retirement in retirements {
        copies.extend(&retirement.copies);
        if let Some(aborted) = retirement.aborted {
            copies.extend(state.copies.iter().filter(|copy| copy.intent == aborted));
        }
    }
    copies
}

impl<S: Shelf> Worker<S> {
    /// Catches up with the catalogue: finishes drops, unlinks what is retired, and learns the roster and the settings.
    pub async fn tidy(&self, world: &S::World) -> Result<()> {
        self.finish_drops(world).await?;
        let prefix = keys::retirements_of(self.id);
        loop {
            let state = &mut *self.state.lock().await;
            let reads = Txn::default().read(&keys::generation()).read_under(&prefix, 1);
            let found = self.consult(world, state, reads, EpochStep::Keep).await?;
            if !found.by_id::<Retirement>(&prefix)?.is_empty() {
                self.carry_out_retirements(world, state).await?;
            } else if found.get(&keys::generation())? != state.generation {
                self.learn_roster_and_settings(world, state).await?;
            } else {
                return Ok(());
            }
        }
    }

    /// The retirements are deleted last, so that a crash on the way only makes the worker carry them out again.
    async fn carry_out_retirements(&self, world: &S::World, state: &mut ShelfState) -> Result<()> {
        let prefix = keys::retirements_of(self.id);
        let reads = Txn::default().read_under(&prefix, RETIREMENTS_AT_ONCE);
        let found = self.consult(world, state, reads, EpochStep::Raise).await?;
        let retirements = found.by_id::<Retirement>(&prefix)?;
        let copies = retired_copies(state, retirements.values());

        // Tombstones are saved before the unlinking if possible. A full disk has room for them only afterwards.
        let tombstones: Vec<_> = retirements.values().flat_map(|retirement| &retirement.tombstones).copied().collect();
        let saved = self.remember(state, Memo { tombstones: tombstones.clone(), ..Memo::default() }).await;
        let unsaved_tombstones = if saved.is_ok() { Vec::new() } else { tombstones };

        self.shelf.unlink(copies.clone()).await?;
        for copy in &copies {
            state.copies.remove(copy);
        }

        let unlinked_parts: BTreeSet<_> = copies.iter().map(|copy| copy.segment.part).collect();
        let forgotten_tables = self.tables_to_forget(world, state, &unlinked_parts).await?;
        let aborted_parts = retirements.values().filter_map(|retirement| retirement.aborted);
        let settled_parts =
            unlinked_parts.into_iter().chain(aborted_parts).filter(|part| !state.has_copy_of(*part)).collect();
        self.remember(
            state,
            Memo { forgotten_tables, settled_parts, tombstones: unsaved_tombstones, ..Memo::default() },
        )
        .await?;

        let mut deletion = Txn::default();
        for id in retirements.keys() {
            deletion = deletion.write(&keys::retirement(self.id, *id), None);
        }
        world.attempt(deletion).await?;
        Ok(())
    }

    /// Returns the tables of which this worker has just unlinked its last copy, and whose heads it need not keep.
    async fn tables_to_forget(
        &self,
        world: &S::World,
        state: &mut ShelfState,
        unlinked_parts: &BTreeSet<Id>,
    ) -> Result<Vec<Id>> {
        let is_emptied = |head: &&Head| {
            head.part_ids().any(|part| unlinked_parts.contains(&part))
                && !head.part_ids().any(|part| state.has_copy_of(part))
        };
        let mut tables: Vec<_> = state.heads.values().filter(is_emptied).map(|head| head.table).collect();
        if tables.is_empty() {
            return Ok(tables);
        }
        // This worker may be standing in for a witness that has yet to hear of one of those heads.
        let reads = Txn::default().read_under(keys::INTENTS, MOST_INTENTS);
        let intents = self.consult(world, state, reads, EpochStep::Keep).await?.by_id::<Intent>(keys::INTENTS)?;
        if intents.len() >= MOST_INTENTS {
            return Ok(Vec::new());
        }
        let unheard: BTreeSet<_> =
            intents.values().filter_map(Intent::unheard_receipt).map(|receipt| &receipt.name).collect();
        tables.retain(|table| !unheard.contains(&state.heads[table].name));
        Ok(tables)
    }
}
