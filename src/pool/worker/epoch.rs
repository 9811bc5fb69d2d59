//! How a worker reads the catalogue, and notices that it has gone back. This file touches the catalogue and the shelf.
//!
//! Before a worker changes its shelf on the catalogue's word, it adds one to its epoch in the catalogue, and then on
//! its shelf. A catalogue with a lower epoch than the shelf has therefore lost something that the worker knows. Its
//! retirements may name copies that tables need, so the worker freezes the pool instead of acting.

use anyhow::{Context, Result, bail};

use super::state::{ShelfState, Worker};
use crate::pool::catalogue::{Found, Txn, keys};
use crate::pool::format::worker::PoolDescription;
use crate::pool::records::{Freeze, Member};
use crate::pool::worker::shelf::{Memo, Shelf};
use crate::pool::world::World;

#[derive(Clone, Copy, PartialEq)]
pub enum EpochStep {
    /// The worker only looks, which takes no write.
    Keep,
    /// The worker will act on what it reads, and must notice if the catalogue ever goes back to before the reading.
    Raise,
}

impl<S: Shelf> Worker<S> {
    /// Runs `txn`, but only on a catalogue that is not frozen and has lost nothing that this worker knows.
    ///
    /// Otherwise the error is a [`Freeze`], unless this worker was removed.
    pub(super) async fn consult(
        &self,
        world: &S::World,
        state: &mut ShelfState,
        txn: Txn,
        step: EpochStep,
    ) -> Result<Found> {
        let epoch_key = keys::epoch(self.id);
        let freeze_key = keys::freeze();
        loop {
            let next_epoch =
                state.epoch.checked_add(1).context("this worker's epoch in the catalogue is impossible")?;
            let stored_epoch = (state.epoch > 0).then_some(&state.epoch);
            let reading = txn.clone().read(&epoch_key).read(&freeze_key);
            let mut guarded = reading.expect(&freeze_key, None).expect(&epoch_key, stored_epoch);
            if step == EpochStep::Raise {
                guarded = guarded.put(&epoch_key, &next_epoch);
            }
            let found = world.transact(guarded).await?;
            if !found.succeeded {
                self.handle_refusal(world, state, &found).await?;
                continue;
            }
            if step == EpochStep::Raise {
                state.epoch = next_epoch;
                self.shelf.save_epoch(state.epoch).await?;
            }
            return Ok(found);
        }
    }

    /// Finds out which guard of a consultation failed. Returns `Ok` if the consultation should be tried again.
    async fn handle_refusal(&self, world: &S::World, state: &mut ShelfState, found: &Found) -> Result<()> {
        let freeze = found.get(&keys::freeze())?;
        let listed_epoch = found.get(&keys::epoch(self.id))?;
        if let Some(freeze) = freeze {
            bail!(freeze);
        }
        if let Some(listed_epoch) = listed_epoch
            && listed_epoch > state.epoch
        {
            // An earlier raise went through, although its answer was lost.
            state.epoch = listed_epoch;
            return Ok(());
        }
        let member = state.roster.members.get(&self.id);
        if member.is_some_and(Member::is_removed) {
            // A worker is emptied before it is removed, so it has nothing to add to a recovery.
            bail!("this worker was removed");
        }
        let name = member.map_or("a worker", |member| &member.name);
        let freeze = Freeze { cause: format!("the catalogue lacks changes that {name} knows of"), by: self.id };
        let txn =
            Txn::unless_frozen().expect(&keys::epoch(self.id), listed_epoch.as_ref()).put(&keys::freeze(), &freeze);
        // The freeze is also the error's context, because a reader must learn of the loss even if the catalogue has no
        // room to record it.
        world.attempt(txn).await.context(freeze)?;
        Ok(())
    }

    /// Copies the catalogue's roster and settings to the shelf, from where a recovery can restore them.
    pub(super) async fn learn_roster_and_settings(&self, world: &S::World, state: &mut ShelfState) -> Result<()> {
        self.wake_planner.notify_one();
        let reads = Txn::default().read(&keys::generation()).read(&keys::roster()).read(&keys::settings());
        let found = self.consult(world, state, reads, EpochStep::Raise).await?;
        let description = PoolDescription {
            roster: found.get(&keys::roster())?.unwrap_or_default(),
            settings: found.get(&keys::settings())?.unwrap_or_default(),
        };
        self.remember(state, Memo { description: Some(description), ..Memo::default() }).await?;
        state.generation = found.get(&keys::generation())?;
        Ok(())
    }
}
