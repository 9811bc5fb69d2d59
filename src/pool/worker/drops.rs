//! Drops a table while etcd is out of space, and so takes deletes but no receipt.
//!
//! The worker notes the drop on its disk, deletes the table's head, and files the receipt once there
//! is room. From then on it is a drop like any other, and only then are copies unlinked.

use anyhow::{Result, bail};

use super::keeper::State;
use super::{Memo, Shelf, Worker};
use crate::pool::catalogue::{Txn, keys};
use crate::pool::records::{Freeze, Head, Intent, Phase, Reader, Receipt};
use crate::pool::world::World;

impl<S: Shelf> Worker<S> {
    /// False if the table is no longer as `head` says, and so was not dropped.
    pub(super) async fn begin_drop(&self, world: &S::World, head: Head) -> Result<bool> {
        let state = &mut *self.state.lock().await;
        self.consult(world, state, Txn::default(), false).await?;
        self.remember(state, Memo { begun_drop: Some(head.clone()), ..Memo::default() }).await?;
        self.unlist(world, state, &head).await
    }

    /// Takes up the drops that have no receipt yet.
    pub(super) async fn finish_drops(&self, world: &S::World) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let mut unlisted = Vec::new();
        for head in Vec::from_iter(state.drops.values().cloned()) {
            if self.unlist(world, state, &head).await? {
                unlisted.push(head);
            }
        }
        for head in unlisted {
            self.file_receipt(world, state, &head).await?;
        }
        Ok(())
    }

    /// Returns whether the table is out of the catalogue. If it has changed instead, the drop is forgotten.
    async fn unlist(&self, world: &S::World, state: &mut State, head: &Head) -> Result<bool> {
        let key = keys::head(&head.name);
        loop {
            let found = self.consult(world, state, Txn::default().read(&key), false).await?;
            let was_unlisted = state.tombstones.contains(&head.table);
            match found.get(&key)?.filter(|listed| listed.table == head.table) {
                None if was_unlisted => return Ok(true),
                None => {
                    let tombstones = head.parts.iter().map(|part| part.id).chain([head.table]).collect();
                    return self.remember(state, Memo { tombstones, ..Memo::default() }).await.map(|()| true);
                }
                // The mark could not be raised for this drop, so it does not show the loss.
                Some(_) if was_unlisted => {
                    let freeze =
                        Freeze { cause: format!("the catalogue lacks the drop of {}", head.name), by: self.id };
                    world
                        .attempt(
                            Txn::unless_frozen().expect(&key, found.get(&key)?.as_ref()).put(&keys::freeze(), &freeze),
                        )
                        .await?;
                    bail!(freeze);
                }
                Some(listed) if listed != *head => {
                    let memo = Memo { ended_drop: Some(head.table), ..Memo::default() };
                    return self.remember(state, memo).await.map(|()| false);
                }
                // `transact` would set the clock, which takes space. Views catch up when the receipt sets it.
                Some(_) => drop(world.catalogue(&Txn::unless_frozen().swap(&key, Some(head), None)).await?),
            }
        }
    }

    async fn file_receipt(&self, world: &S::World, state: &mut State, head: &Head) -> Result<()> {
        let anchors = world.segments([head.anchor()]).await?;
        let receipt = Receipt {
            name: head.name.clone(),
            previous: Some(Reader { table: head.table, version: u64::MAX }),
            witnesses: anchors.values().flat_map(|anchor| &anchor.holders).map(|holder| holder.worker).collect(),
            missed: None,
            quorum: head.holders_wanted(),
            has_new_data: false,
            dropped_table: Some(head.table),
            obsolete_parts: head.parts.iter().map(|part| part.id).collect(),
            strays: Vec::new(),
        };
        // Each worker that noted the drop files one. The later ones find nothing left to retire.
        let intent = Intent { roster_version: state.roster.version, target: None, phase: Phase::Committed(receipt) };
        self.consult(world, state, Txn::default().put(&keys::intent(world.fresh_id()), &intent), true).await?;
        self.remember(state, Memo { ended_drop: Some(head.table), ..Memo::default() }).await
    }
}
