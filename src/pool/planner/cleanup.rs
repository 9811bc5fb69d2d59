//! Finishes intents that their owners are done with: aborts the open ones, and retires what the
//! aborted and the committed ones leave behind.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::pool::catalogue::{MOST_OPS, Txn, keys};
use crate::pool::commit::witness;
use crate::pool::records::{Id, Intent, Phase, Receipt, Retirement, Segment, SegmentId};
use crate::pool::view::{Overview, View};
use crate::pool::world::World;

/// With their holders' retirements, so many fit one transaction.
const SEGMENTS_AT_ONCE: usize = 40;
const WORKERS_AT_ONCE: usize = 40;

pub struct Cleanup {
    id: Id,
    intent: Intent,
    overview: Overview,
    segments: Vec<(SegmentId, Segment)>,
}

impl Cleanup {
    /// `None` while its owner or a reader still needs it.
    pub fn due(view: &View, id: Id, intent: &Intent) -> Option<Self> {
        let parts = match &intent.phase {
            _ if view.overview.owned_intents.contains(&id) => return None,
            Phase::Open => &[][..],
            Phase::Aborted => std::slice::from_ref(&id),
            Phase::Committed(receipt) if !receipt.witnesses.is_empty() => &[],
            Phase::Committed(Receipt { previous: Some(old), .. })
                if view
                    .overview
                    .readers
                    .iter()
                    .any(|reader| reader.table == old.table && reader.version <= old.version) =>
            {
                return None;
            }
            Phase::Committed(receipt) => &receipt.obsolete_parts,
        };
        let segments =
            parts.iter().flat_map(|part| view.segments_of(*part)).map(|(id, segment)| (*id, segment.clone())).collect();
        Some(Self { id, intent: intent.clone(), overview: view.overview.clone(), segments })
    }

    fn txn(&self) -> Txn {
        Txn::unless_frozen().expect(&keys::intent(self.id), Some(&self.intent))
    }

    async fn step(&self, world: &impl World, txn: Txn) -> Result<()> {
        ensure!(world.attempt(txn).await?, "the catalogue has changed meanwhile");
        Ok(())
    }

    async fn retire(
        &self,
        world: &impl World,
        txn: Txn,
        retirements: impl IntoIterator<Item = (Id, Retirement)>,
    ) -> Result<()> {
        let key = world.fresh_id();
        self.step(
            world,
            retirements
                .into_iter()
                .fold(txn, |txn, (worker, retirement)| txn.put(&keys::retirement(worker, key), &retirement)),
        )
        .await
    }

    pub async fn run(self, world: &impl World) -> Result<()> {
        let key = keys::intent(self.id);
        match &self.intent.phase {
            Phase::Open => {
                return self
                    .step(world, self.txn().put(&key, &Intent { phase: Phase::Aborted, ..self.intent.clone() }))
                    .await;
            }
            Phase::Committed(receipt) if !receipt.witnesses.is_empty() => {
                return witness(world, &self.overview, self.id, &self.intent).await;
            }
            Phase::Aborted => self.undo(world).await?,
            Phase::Committed(receipt) => self.retire_obsolete(world, receipt).await?,
        }
        self.step(world, self.txn().write(&key, None)).await
    }

    async fn undo(&self, world: &impl World) -> Result<()> {
        let workers: Vec<_> = self
            .intent
            .target
            .map_or_else(|| self.overview.roster.members.keys().copied().collect(), |target| vec![target]);
        for some in workers.chunks(MOST_OPS) {
            self.retire(
                world,
                self.txn(),
                some.iter().map(|worker| (*worker, Retirement { aborted: Some(self.id), ..Retirement::default() })),
            )
            .await?;
        }
        for some in self.segments.chunks(MOST_OPS) {
            self.step(world, some.iter().fold(self.txn(), |txn, (id, _)| txn.write(&keys::segment(*id), None))).await?;
        }
        Ok(())
    }

    async fn retire_obsolete(&self, world: &impl World, receipt: &Receipt) -> Result<()> {
        for some in receipt.strays.chunks(MOST_OPS) {
            let mut retired: BTreeMap<Id, Retirement> = BTreeMap::new();
            some.iter().for_each(|(worker, copy)| retired.entry(*worker).or_default().copies.push(*copy));
            self.retire(world, self.txn(), retired).await?;
        }
        let mut rest = &self.segments[..];
        while !rest.is_empty() {
            let (mut txn, mut retired, mut count) = (self.txn(), BTreeMap::<Id, Retirement>::new(), 0);
            while count < SEGMENTS_AT_ONCE
                && retired.len() < WORKERS_AT_ONCE
                && let Some((id, segment)) = rest.split_off_first()
            {
                (txn, count) = (txn.swap(&keys::segment(*id), Some(segment), None), count + 1);
                for holder in &segment.holders {
                    let retirement = retired.entry(holder.worker).or_insert_with(|| Retirement {
                        gone: Vec::from_iter(receipt.dropped_table),
                        ..Retirement::default()
                    });
                    retirement.copies.push(segment.copy(*id, holder));
                    retirement.gone.extend(Some(id.part).filter(|part| retirement.gone.last() != Some(part)));
                }
            }
            self.retire(world, txn, retired).await?;
        }
        Ok(())
    }
}
