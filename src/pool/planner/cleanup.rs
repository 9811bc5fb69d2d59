//! Finishes intents that their owners are done with: aborts the open ones, and retires what the
//! aborted and the committed ones leave behind.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use crate::pool::catalogue::{MOST_OPS, Txn, keys};
use crate::pool::records::{Id, Intent, Phase, Reader, Receipt, Retirement, Segment, SegmentId};
use crate::pool::view::{Overview, View};
use crate::pool::witness::witness;
use crate::pool::world::World;

/// With their holders' retirements, so many fit one transaction.
const SEGMENTS_AT_ONCE: usize = 40;
const WORKERS_AT_ONCE: usize = 40;

enum Step {
    /// Write this phase, and no more.
    Enter(Phase),
    Witness,
    /// Delete the intent, and no more.
    Forget,
    /// Retire what is left, and delete the intent.
    Finish(Vec<(SegmentId, Segment)>),
}

pub struct Cleanup {
    id: Id,
    intent: Intent,
    overview: Overview,
    step: Step,
}

/// A witness that missed a commit is waited for as long as it holds some of the table.
fn hearing_step(view: &View, intent: &Intent, receipt: &Receipt) -> Option<Step> {
    let Some(missed) = &receipt.missed else { return Some(Step::Witness) };
    let holds = |worker: &&Id| {
        let parts = view.heads.get(&receipt.name).into_iter().flat_map(|head| head.parts.iter().rev());
        parts
            .flat_map(|part| view.segments_of(part.id))
            .flat_map(|(_, segment)| &segment.holders)
            .any(|holder| holder.worker == **worker)
    };
    let awaited: Vec<_> = missed.iter().filter(holds).copied().collect();
    if awaited.len() < missed.len() {
        return Some(Step::Enter(Phase::Committed(Receipt { missed: Some(awaited), ..receipt.clone() })));
    }
    // With another roster, those that stood in may be leaving.
    let is_due = intent.roster_version != view.overview.roster.version
        || missed.iter().any(|worker| view.overview.is_up(*worker));
    is_due.then_some(Step::Witness)
}

impl Cleanup {
    /// `None` while its owner, a witness or a reader still needs it.
    pub fn due(view: &View, id: Id, intent: &Intent) -> Option<Self> {
        // Whatever an intent says, no part that a table lists is retired.
        let listed =
            || -> BTreeSet<_> { view.heads.values().flat_map(|head| &head.parts).map(|part| part.id).collect() };
        let finish = |parts: &[Id]| {
            let listed = if parts.is_empty() { BTreeSet::new() } else { listed() };
            let segments = parts.iter().filter(|part| !listed.contains(part)).flat_map(|part| view.segments_of(*part));
            Step::Finish(segments.map(|(id, segment)| (*id, segment.clone())).collect())
        };
        let is_read = |old: &Reader| {
            view.overview.readers.iter().any(|reader| reader.table == old.table && reader.version <= old.version)
        };
        let step = match &intent.phase {
            _ if view.overview.owned_intents.contains(&id) => return None,
            Phase::Open => Step::Enter(Phase::Aborted),
            Phase::Aborted if listed().contains(&id) => Step::Forget,
            Phase::Aborted => finish(&[id]),
            Phase::Committed(receipt) if intent.unheard().is_some() => hearing_step(view, intent, receipt)?,
            Phase::Committed(receipt) if receipt.previous.as_ref().is_some_and(is_read) => return None,
            Phase::Committed(receipt) => finish(&receipt.obsolete_parts),
        };
        Some(Self { id, intent: intent.clone(), overview: view.overview.clone(), step })
    }

    fn txn(&self) -> Txn {
        Txn::unless_frozen().expect(&keys::intent(self.id), Some(&self.intent))
    }

    async fn apply(&self, world: &impl World, txn: Txn) -> Result<()> {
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
        self.apply(
            world,
            retirements
                .into_iter()
                .fold(txn, |txn, (worker, retirement)| txn.put(&keys::retirement(worker, key), &retirement)),
        )
        .await
    }

    pub async fn run(self, world: &impl World) -> Result<()> {
        let key = keys::intent(self.id);
        let rest = match (&self.step, &self.intent.phase) {
            (Step::Witness, _) => {
                ensure!(witness(world, &self.overview, self.id, &self.intent).await?, "a witness is out of reach");
                return Ok(());
            }
            (Step::Forget, _) => None,
            (Step::Enter(phase), _) => Some(Intent { phase: phase.clone(), ..self.intent.clone() }),
            (Step::Finish(segments), Phase::Committed(receipt)) => {
                self.retire_obsolete(world, receipt, segments).await.map(|()| None)?
            }
            (Step::Finish(segments), _) => self.undo(world, segments).await.map(|()| None)?,
        };
        self.apply(world, self.txn().write(&key, rest.as_ref())).await
    }

    async fn undo(&self, world: &impl World, segments: &[(SegmentId, Segment)]) -> Result<()> {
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
        for some in segments.chunks(MOST_OPS) {
            self.apply(world, some.iter().fold(self.txn(), |txn, (id, _)| txn.write(&keys::segment(*id), None)))
                .await?;
        }
        Ok(())
    }

    async fn retire_obsolete(
        &self,
        world: &impl World,
        receipt: &Receipt,
        mut rest: &[(SegmentId, Segment)],
    ) -> Result<()> {
        for some in receipt.strays.chunks(MOST_OPS) {
            let mut retired: BTreeMap<Id, Retirement> = BTreeMap::new();
            some.iter().for_each(|(worker, copy)| retired.entry(*worker).or_default().copies.push(*copy));
            self.retire(world, self.txn(), retired).await?;
        }

        while !rest.is_empty() {
            let (mut txn, mut retired, mut count) = (self.txn(), BTreeMap::<Id, Retirement>::new(), 0);
            while count < SEGMENTS_AT_ONCE
                && retired.len() < WORKERS_AT_ONCE
                && let Some((id, segment)) = rest.split_off_first()
            {
                (txn, count) = (txn.swap(&keys::segment(*id), Some(segment), None), count + 1);
                for holder in &segment.holders {
                    let retirement = retired.entry(holder.worker).or_insert_with(|| Retirement {
                        tombstones: Vec::from_iter(receipt.dropped_table),
                        ..Retirement::default()
                    });
                    retirement.copies.push(segment.copy(*id, holder));
                    retirement
                        .tombstones
                        .extend(Some(id.part).filter(|part| retirement.tombstones.last() != Some(part)));
                }
            }
            self.retire(world, txn, retired).await?;
        }
        Ok(())
    }
}
