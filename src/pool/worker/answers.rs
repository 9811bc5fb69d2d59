//! How a worker answers each request.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{Shelf, Worker};
use crate::pool::catalogue::{MOST_OPS, Txn, keys};
use crate::pool::records::{Contents, CopyName, Freeze};
use crate::pool::requests::{Check, Condition, DropTable, Fetch, TakeInventory, Tidy, Vouch, Witness};
use crate::pool::settings::TableName;
use crate::pool::world::World;
use crate::wire::request::{Answer, Call, Update, route};

impl<S: Shelf> Worker<S> {
    pub async fn answer(&self, world: &S::World, call: &Call, on_update: &dyn Fn(Update)) -> Result<Answer> {
        route!(call, {
            Vouch => match self.account_for(world, &[], &[]).await {
                Ok(()) => None,
                Err(error) => Some(error.downcast::<Freeze>()?),
            },
            DropTable(head) => self.begin_drop(world, head).await?,
            Tidy => self.tidy(world).await?,
            Witness { intent, table } => self.witness(world, intent, &table).await?,
            Check { copies, tables, reread }, responder => {
                self.check(world, &copies, &tables, reread, &|bytes| on_update(responder.update(&bytes))).await?
            },
            TakeInventory => self.inventory().await,
            fetch @ Fetch { .. }, responder => {
                self.fetch(world, fetch, &|bytes| on_update(responder.update(&bytes))).await?
            },
        })
    }

    async fn fetch(
        &self,
        world: &S::World,
        fetch: Fetch,
        on_progress: &dyn Fn(u64),
    ) -> Result<Vec<Result<Contents, String>>> {
        let Fetch { intent, wanted, tables, bytes_per_second, merge } = fetch;
        ensure!(wanted.len().max(tables.len()) <= MOST_OPS, "too much is wanted at once");
        let gathered = self.shelf.gather(world, &wanted, bytes_per_second, on_progress).await;
        let mut staged = Vec::new();
        let mut outcomes = Vec::new();
        for (wanted, gathered) in wanted.iter().zip(gathered) {
            match gathered {
                Ok((bytes, contents)) => {
                    staged.push((bytes, CopyName { segment: wanted.segment, intent, contents }));
                    outcomes.push(Ok(contents));
                }
                Err(error) => outcomes.push(Err(format!("{error:#}"))),
            }
        }
        if !staged.is_empty() {
            self.admit(world, intent, staged, &tables, merge).await?;
        }
        Ok(outcomes)
    }

    /// Tells the catalogue which of these copies are sound, where it thinks otherwise.
    pub async fn testify(&self, world: &S::World, verdicts: &[(CopyName, Condition)]) -> Result<()> {
        let segments = world.segments(verdicts.iter().map(|(copy, _)| copy.segment).collect::<BTreeSet<_>>()).await?;
        for (copy, verdict) in verdicts {
            let is_sound = *verdict == Condition::Sound;
            let (key, mut listed) = (keys::segment(copy.segment), segments.get(&copy.segment).cloned());
            // Another holder may be reporting on the same segment.
            while let Some(old) = listed {
                let mut new = old.clone();
                let own =
                    new.holders.iter_mut().filter(|holder| (holder.worker, holder.intent) == (self.id, copy.intent));
                own.for_each(|holder| holder.is_damaged = !is_sound);
                if new == old {
                    break;
                }
                let found = world.transact(Txn::unless_frozen().read(&key).swap(&key, Some(&old), Some(&new))).await?;
                match verdict {
                    Condition::Damaged if found.succeeded => {
                        tracing::warn!("the segment {copy} is damaged or missing, and will be replaced")
                    }
                    Condition::Miscoded if found.succeeded => {
                        tracing::warn!("the segment {copy} does not decode; `pts pool scrub` names its table")
                    }
                    _ => {}
                }
                listed = found.get(&key)?.filter(|now| *now != old);
            }
        }
        Ok(())
    }

    async fn check(
        &self,
        world: &S::World,
        copies: &[CopyName],
        tables: &[TableName],
        reread: bool,
        on_progress: &dyn Fn(u64),
    ) -> Result<Vec<Condition>> {
        let mut verdicts = Vec::new();
        for &copy in copies {
            verdicts.push((copy, self.shelf.examine(copy, reread, on_progress).await?));
            // Finding a copy is progress too, although no byte of it is read.
            on_progress(1);
        }
        // Afterwards, because a catalogue that is behind may list a copy that is about to be unlinked.
        self.account_for(world, copies, tables).await?;
        self.testify(
            world,
            &verdicts.iter().copied().filter(|(_, verdict)| reread || *verdict != Condition::Sound).collect::<Vec<_>>(),
        )
        .await?;
        Ok(verdicts.into_iter().map(|(_, verdict)| verdict).collect())
    }
}
