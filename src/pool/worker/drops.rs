//! Drops a table while etcd is out of space, and so takes deletes but no receipt.
//!
//! The worker notes the drop on its shelf, deletes the table's head, and files the receipt once there
//! is room. From then on the drop is like any other, and only then are copies unlinked. This file
//! touches the catalogue and the shelf.

use anyhow::{Result, bail};

use super::epoch::EpochStep;
use super::shelf::{Memo, Shelf};
use super::state::{ShelfState, Worker};
use crate::pool::catalogue::{Txn, keys};
use crate::pool::records::{Freeze, Head, Intent, Phase, Reader, Receipt};
use crate::pool::world::World;

impl<S: Shelf> Worker<S> {
    /// Returns false if the table is no longer as `head` says, and so was not dropped.
    pub(super) async fn begin_drop(&self, world: &S::World, head: Head) -> Result<bool> {
        let state = &mut *self.state.lock().await;
        self.consult(world, state, Txn::default(), EpochStep::Keep).await?;
        self.remember(state, Memo { begun_drop: Some(head.clone()), ..Memo::default() }).await?;
        self.delete_head(world, state, &head).await
    }

    /// Takes up the drops that have no receipt yet. Every head is deleted first, because a receipt may find no room.
    pub(super) async fn finish_drops(&self, world: &S::World) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let mut deleted = Vec::new();
        for head in Vec::from_iter(state.drops.values().cloned()) {
            if self.delete_head(world, state, &head).await? {
                deleted.push(head);
            }
        }
        for head in deleted {
            self.file_receipt(world, state, &head).await?;
        }
        Ok(())
    }

    /// Returns whether the table is out of the catalogue. If the table has changed instead, the drop is forgotten.
    async fn delete_head(&self, world: &S::World, state: &mut ShelfState, head: &Head) -> Result<bool> {
        let key = keys::head(&head.name);
        loop {
            let found = self.consult(world, state, Txn::default().read(&key), EpochStep::Keep).await?;
            let was_deleted = state.tombstones.contains(&head.table);
            let Some(listed) = found.get(&key)?.filter(|listed| listed.table == head.table) else {
                if !was_deleted {
                    let tombstones = head.part_ids().chain([head.table]).collect();
                    self.remember(state, Memo { tombstones, ..Memo::default() }).await?;
                }
                return Ok(true);
            };
            if was_deleted {
                // The catalogue has gone back. The epoch does not show that, because a full etcd could not raise it.
                let freeze = Freeze { cause: format!("the catalogue lacks the drop of {}", head.name), by: self.id };
                world.attempt(Txn::unless_frozen().expect(&key, Some(&listed)).put(&keys::freeze(), &freeze)).await?;
                bail!(freeze);
            }
            if listed != *head {
                self.remember(state, Memo { ended_drop: Some(head.table), ..Memo::default() }).await?;
                return Ok(false);
            }
            // `transact` would also set the clock, which takes space. Views catch up when the receipt sets the clock.
            world.catalogue(&Txn::unless_frozen().swap(&key, Some(head), None)).await?;
        }
    }

    /// Each worker that noted the drop files a receipt. The later receipts find nothing left to retire.
    async fn file_receipt(&self, world: &S::World, state: &mut ShelfState, head: &Head) -> Result<()> {
        let witness_segment = world.segments([head.witness_segment()]).await?;
        let holders = witness_segment.values().flat_map(|segment| &segment.holders);
        let receipt = Receipt {
            name: head.name.clone(),
            previous: Some(Reader { table: head.table, version: u64::MAX }),
            witnesses: holders.map(|holder| holder.worker).collect(),
            missed: None,
            quorum: head.holders_wanted(),
            has_new_data: false,
            dropped_table: Some(head.table),
            obsolete_parts: head.part_ids().collect(),
            abandoned_copies: Vec::new(),
        };
        let intent = Intent { roster_version: state.roster.version, target: None, phase: Phase::Committed(receipt) };
        let filing = Txn::default().put(&keys::intent(world.fresh_id()), &intent);
        self.consult(world, state, filing, EpochStep::Raise).await?;
        self.remember(state, Memo { ended_drop: Some(head.table), ..Memo::default() }).await
    }
}
