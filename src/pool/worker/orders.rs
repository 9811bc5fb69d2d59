//! How a worker carries out each order.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{Keeper, Shelf};
use crate::pool::catalogue::{MOST_OPS, Txn, keys};
use crate::pool::records::{CopyName, Freeze};
use crate::pool::settings::TableName;
use crate::pool::world::{Order, Report, Verdict, World};

impl<S: Shelf> Keeper<S> {
    pub async fn obey(&self, world: &S::World, order: Order, on_progress: &dyn Fn(u64)) -> Result<Report> {
        Ok(match order {
            Order::Vouch => match self.account_for(world, &[], &[]).await {
                Ok(()) => Report::Done,
                Err(error) => Report::Frozen(error.downcast::<Freeze>()?),
            },
            Order::Drop(head) => Report::Dropped(self.begin_drop(world, head).await?),
            Order::Tidy => self.tidy(world).await.map(|()| Report::Done)?,
            Order::Witness { intent, table } => self.witness(world, intent, &table).await.map(|()| Report::Done)?,
            Order::Check { copies, tables, reread } => {
                Report::Checked(self.check(world, &copies, &tables, reread, on_progress).await?)
            }
            Order::Inventory => Report::Inventory(self.inventory().await.into()),
            Order::Fetch { intent, wanted, tables, bytes_per_second, lineage } => {
                ensure!(wanted.len().max(tables.len()) <= MOST_OPS, "too much is wanted at once");
                let (mut staged, mut outcomes) = (Vec::new(), Vec::new());
                for (wanted, gathered) in
                    wanted.iter().zip(self.shelf.gather(world, &wanted, bytes_per_second, on_progress).await)
                {
                    outcomes
                        .push(gathered.as_ref().map(|(_, contents)| *contents).map_err(|error| format!("{error:#}")));
                    staged.extend(
                        gathered
                            .map(|(bytes, contents)| (bytes, CopyName { segment: wanted.segment, intent, contents })),
                    );
                }
                if !staged.is_empty() {
                    self.admit(world, intent, staged, &tables, lineage).await?;
                }
                Report::Fetched(outcomes)
            }
        })
    }

    /// Tells the catalogue which of these copies are sound, where it thinks otherwise.
    pub async fn testify(&self, world: &S::World, verdicts: &[(CopyName, Verdict)]) -> Result<()> {
        let segments = world.segments(verdicts.iter().map(|(copy, _)| copy.segment).collect::<BTreeSet<_>>()).await?;
        for (copy, verdict) in verdicts {
            let is_sound = *verdict == Verdict::Sound;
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
                    Verdict::Damaged if found.succeeded => {
                        tracing::warn!("the segment {copy} is damaged or missing, and will be replaced")
                    }
                    Verdict::Miscoded if found.succeeded => {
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
    ) -> Result<Vec<Verdict>> {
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
            &verdicts.iter().copied().filter(|(_, verdict)| reread || *verdict != Verdict::Sound).collect::<Vec<_>>(),
        )
        .await?;
        Ok(verdicts.into_iter().map(|(_, verdict)| verdict).collect())
    }
}
