//! How a worker carries out each order.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{Keeper, Shelf};
use crate::pool::catalogue::{MOST_OPS, Txn, keys};
use crate::pool::records::CopyName;
use crate::pool::settings::TableName;
use crate::pool::world::{Order, Report, World};

impl<S: Shelf> Keeper<S> {
    pub async fn obey(&self, world: &S::World, order: Order, on_progress: &dyn Fn(u64)) -> Result<Report> {
        Ok(match order {
            Order::Vouch => self.account_for(world, &[], &[]).await.map(|()| Report::Done)?,
            Order::Tidy => self.tidy(world).await.map(|()| Report::Done)?,
            Order::Witness { intent, table } => self.witness(world, intent, &table).await.map(|()| Report::Done)?,
            Order::Check { copies, tables, reread } => {
                Report::Checked(self.check(world, &copies, &tables, reread, on_progress).await?)
            }
            Order::Inventory => Report::Inventory(self.inventory().await.into()),
            Order::Fetch { intent, wanted, tables, bytes_per_second } => {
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
                    self.admit(world, intent, staged, &tables).await?;
                }
                Report::Fetched(outcomes)
            }
        })
    }

    /// Tells the catalogue which of these copies are sound, where it thinks otherwise.
    pub async fn testify(&self, world: &S::World, verdicts: &[(CopyName, bool)]) -> Result<()> {
        let segments = world.segments(verdicts.iter().map(|(copy, _)| copy.segment).collect::<BTreeSet<_>>()).await?;
        for (copy, is_sound) in verdicts {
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
                if found.succeeded && !is_sound {
                    tracing::warn!("the segment {copy} is damaged or missing, and will be replaced");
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
    ) -> Result<Vec<bool>> {
        let mut verdicts = Vec::new();
        for &copy in copies {
            verdicts.push((copy, self.shelf.is_sound(copy, reread).await?));
            on_progress(if reread { copy.contents.stored_bytes } else { 0 });
        }
        // Afterwards, because a catalogue that is behind may list a copy that is about to be unlinked.
        self.account_for(world, copies, tables).await?;
        self.testify(world, &verdicts.iter().copied().filter(|(_, is_sound)| reread || !is_sound).collect::<Vec<_>>())
            .await?;
        Ok(verdicts.into_iter().map(|(_, is_sound)| is_sound).collect())
    }
}
