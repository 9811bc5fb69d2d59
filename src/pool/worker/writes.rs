//! A worker's share in a write: it admits copies, and records the heads that list them.
//!
//! Whenever a copy is on the shelf, so is a reason for it: a head, a tombstone, or a note that its part is unconfirmed.
//! A recovery decides by those. This file touches the catalogue and the shelf.

use anyhow::{Result, bail, ensure};

use super::epoch::EpochStep;
use super::state::{ShelfState, Worker};
use crate::pool::catalogue::{Found, Txn, keys};
use crate::pool::format::worker::MergeRecord;
use crate::pool::records::{CopyName, Freeze, Head, Id, Intent, Phase};
use crate::pool::settings::TableName;
use crate::pool::worker::shelf::{Memo, Shelf};
use crate::pool::world::persistently;

fn is_part_listed(heads: &[Head], part: Id) -> bool {
    heads.iter().any(|head| head.has_part(part))
}

fn read_heads(txn: Txn, tables: &[TableName]) -> Txn {
    tables.iter().fold(txn, |txn, name| txn.read(&keys::head(name)))
}

fn found_heads(found: &Found, tables: &[TableName]) -> Result<Vec<Head>> {
    tables.iter().filter_map(|name| found.get(&keys::head(name)).transpose()).collect()
}

impl<S: Shelf> Worker<S> {
    /// Gives staged bytes their names on the shelf, if the intent is still open.
    ///
    /// An abort that comes later waits for the state's lock, and so finds these copies. `tables` names the tables of
    /// copies that are being moved, and is empty for a new part.
    pub async fn admit(
        &self,
        world: &S::World,
        intent: Id,
        staged: Vec<(S::Staged, CopyName)>,
        tables: &[TableName],
        merge: Option<MergeRecord>,
    ) -> Result<()> {
        let copies: Vec<_> = staged.iter().map(|(_, copy)| *copy).collect();
        assert!(copies.iter().all(|copy| copy.intent == intent), "an abort would not find these copies");
        let state = &mut *self.state.lock().await;

        // A new part has the id of the intent that writes it.
        let begins_part = copies.iter().any(|copy| copy.segment.part == intent) && !state.unconfirmed.contains(&intent);
        let step = if begins_part || !tables.is_empty() { EpochStep::Raise } else { EpochStep::Keep };
        let reads = read_heads(Txn::default().read(&keys::intent(intent)).read(&keys::generation()), tables);
        let found = self.consult_persistently(world, state, reads, step).await?;
        let is_open = found.get(&keys::intent(intent))?.is_some_and(|intent| intent.phase == Phase::Open);
        ensure!(is_open, "the pool has given this write up");

        // A recovery must know of every worker that may have witnessed this write's commit.
        if found.get(&keys::generation())? != state.generation {
            self.learn_roster_and_settings(world, state).await?;
        }

        let mut memo = Memo { heads: found_heads(&found, tables)?, merge, ..Memo::default() };
        for part in copies.iter().map(|copy| copy.segment.part) {
            // A moved part that its table no longer lists was dropped or merged during the move.
            if part != intent && !is_part_listed(&memo.heads, part) {
                memo.tombstones.push(part);
            }
        }
        if begins_part {
            memo.unconfirmed_parts.push(intent);
        }
        self.remember(state, memo).await?;

        // The copies are listed first, so that an abort finds them even if only some of the renames succeed.
        state.copies.extend(copies);
        self.shelf.shelve(staged).await
    }

    /// Retries any failure but a freeze, so that a long put outlasts a restart of etcd.
    async fn consult_persistently(
        &self,
        world: &S::World,
        state: &mut ShelfState,
        reads: Txn,
        step: EpochStep,
    ) -> Result<Found> {
        let attempt = async || match self.consult(world, state, reads.clone(), step).await {
            Err(transient) if !transient.is::<Freeze>() => Err(transient),
            final_outcome => Ok(final_outcome),
        };
        persistently(attempt).await?
    }

    /// Records a commit: the table's present head, and tombstones for what the commit did away with.
    pub(super) async fn witness(&self, world: &S::World, intent: Id, table: &TableName) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let reads = Txn::default().read(&keys::intent(intent)).read(&keys::head(table));
        let found = self.consult(world, state, reads, EpochStep::Raise).await?;
        let Some(Intent { phase: Phase::Committed(receipt), .. }) = found.get(&keys::intent(intent))? else {
            bail!("the catalogue does not know of that commit");
        };
        let heads = Vec::from_iter(found.get(&keys::head(table))?);
        let mut tombstones = receipt.obsolete_parts;
        tombstones.extend(receipt.dropped_table);
        // A later commit may already have done away with the part that this one added.
        if state.has_copy_of(intent) && !is_part_listed(&heads, intent) {
            tombstones.push(intent);
        }
        self.remember(state, Memo { heads, tombstones, settled_parts: vec![intent], ..Memo::default() }).await
    }

    /// Fails if the pool is frozen, or the catalogue has lost something that this worker knows.
    pub(super) async fn check_catalogue(&self, world: &S::World) -> Result<()> {
        self.account_for(world, &[], &[]).await
    }

    /// Checks the catalogue, and records the heads of `tables` if this worker has missed the commit of any of `copies`.
    pub(super) async fn account_for(&self, world: &S::World, copies: &[CopyName], tables: &[TableName]) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let has_missed_commit = copies.iter().any(|copy| state.unconfirmed.contains(&copy.segment.part));
        if tables.is_empty() || !has_missed_commit {
            self.consult(world, state, Txn::default(), EpochStep::Keep).await?;
            return Ok(());
        }
        let found = self.consult(world, state, read_heads(Txn::default(), tables), EpochStep::Raise).await?;
        self.remember(state, Memo { heads: found_heads(&found, tables)?, ..Memo::default() }).await
    }
}
