//! Finishes the intents that their owners are done with. This file calls the catalogue, and witnesses.
//!
//! An open intent is aborted, and then all that it wrote is retired. A committed intent waits for its witnesses and for
//! the readers of the old version, and then what it made obsolete is retired. Either intent is deleted last.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use crate::pool::catalogue::{MOST_OPS, Txn, keys};
use crate::pool::records::{Head, Id, Intent, Phase, Receipt, Retirement, Segment, SegmentId, WorkerCopy};
use crate::pool::view::{Overview, View};
use crate::pool::witness::tell_witnesses;
use crate::pool::world::World;

/// So many segments fit one transaction, with the retirements for so many of their holders.
const SEGMENTS_AT_ONCE: usize = 40;
const WORKERS_AT_ONCE: usize = 40;

enum CleanupStep {
    SetPhase(Phase),
    TellWitnesses,
    /// Only the intent is deleted, and nothing is retired.
    DeleteIntent,
    /// Retires all that an aborted intent wrote, deletes these records of it, and deletes the intent.
    Undo(Vec<UnlistedSegment>),
    /// Retires what a commit left behind, and deletes the intent.
    RetireObsolete {
        segments: Vec<UnlistedSegment>,
        abandoned_copies: Vec<WorkerCopy>,
        dropped_table: Option<Id>,
    },
}

/// A segment of a part that no table lists.
struct UnlistedSegment {
    id: SegmentId,
    record: Segment,
}

/// The next step for one intent.
pub struct Cleanup {
    id: Id,
    intent: Intent,
    overview: Overview,
    step: CleanupStep,
}

/// Returns the segments of those `parts` that no table lists. Whatever an intent says, a listed part is never retired.
fn unlisted_segments(view: &View, parts: &[Id]) -> Vec<UnlistedSegment> {
    if parts.is_empty() {
        return Vec::new();
    }
    let listed: BTreeSet<_> = view.heads.values().flat_map(Head::part_ids).collect();
    let segments = parts.iter().filter(|part| !listed.contains(part)).flat_map(|part| view.segments_of(*part));
    segments.map(|(&id, record)| UnlistedSegment { id, record: record.clone() }).collect()
}

/// The search starts at the latest part, because a witness that missed a commit most likely holds that one.
fn is_holder_of_table(view: &View, worker: Id, head: &Head) -> bool {
    let segments = head.parts.iter().rev().flat_map(|part| view.segments_of(part.id));
    segments.flat_map(|(_, segment)| &segment.holders).any(|holder| holder.worker == worker)
}

/// A witness that missed a commit is waited for as long as it holds some of the table.
fn step_for_unheard_commit(view: &View, intent: &Intent, receipt: &Receipt) -> Option<CleanupStep> {
    let Some(missed) = &receipt.missed else { return Some(CleanupStep::TellWitnesses) };
    let head = view.heads.get(&receipt.name);
    let mut awaited = missed.clone();
    awaited.retain(|worker| head.is_some_and(|head| is_holder_of_table(view, *worker, head)));
    if awaited.len() < missed.len() {
        return Some(CleanupStep::SetPhase(Phase::Committed(Receipt { missed: Some(awaited), ..receipt.clone() })));
    }
    // If the roster has changed, the workers that stood in may be leaving.
    let has_roster_changed = intent.roster_version != view.overview.roster.version;
    let is_witness_back = missed.iter().any(|worker| view.overview.is_up(*worker));
    (has_roster_changed || is_witness_back).then_some(CleanupStep::TellWitnesses)
}

/// Returns whether a reader has pinned a version of the table from before the commit.
fn is_old_version_read(view: &View, receipt: &Receipt) -> bool {
    let Some(previous) = receipt.previous else { return false };
    view.overview.readers.iter().any(|reader| reader.table == previous.table && reader.version <= previous.version)
}

impl Cleanup {
    /// Returns `None` while the intent's owner, a witness or a reader still needs it.
    pub fn due(view: &View, id: Id, intent: &Intent) -> Option<Self> {
        if view.overview.owned_intents.contains(&id) {
            return None;
        }
        let step = match &intent.phase {
            Phase::Open => CleanupStep::SetPhase(Phase::Aborted),
            Phase::Aborted if view.heads.values().any(|head| head.has_part(id)) => CleanupStep::DeleteIntent,
            Phase::Aborted => CleanupStep::Undo(unlisted_segments(view, &[id])),
            Phase::Committed(receipt) if receipt.is_unheard() => step_for_unheard_commit(view, intent, receipt)?,
            Phase::Committed(receipt) if is_old_version_read(view, receipt) => return None,
            Phase::Committed(receipt) => CleanupStep::RetireObsolete {
                segments: unlisted_segments(view, &receipt.obsolete_parts),
                abandoned_copies: receipt.abandoned_copies.clone(),
                dropped_table: receipt.dropped_table,
            },
        };
        Some(Self { id, intent: intent.clone(), overview: view.overview.clone(), step })
    }

    pub async fn run(self, world: &impl World) -> Result<()> {
        let key = keys::intent(self.id);
        match &self.step {
            CleanupStep::SetPhase(phase) => {
                let updated = Intent { phase: phase.clone(), ..self.intent.clone() };
                return apply(world, self.while_unchanged().put(&key, &updated)).await;
            }
            CleanupStep::TellWitnesses => {
                let have_all_heard = tell_witnesses(world, &self.overview, self.id, &self.intent).await?;
                ensure!(have_all_heard, "a witness is out of reach");
                return Ok(());
            }
            CleanupStep::DeleteIntent => {}
            CleanupStep::Undo(segments) => self.undo(world, segments).await?,
            CleanupStep::RetireObsolete { segments, abandoned_copies, dropped_table } => {
                self.retire_abandoned_copies(world, abandoned_copies).await?;
                self.retire_segments(world, segments, *dropped_table).await?;
            }
        }
        apply(world, self.while_unchanged().write(&key, None)).await
    }

    /// Begins a transaction that takes effect only while the intent is as it was read, and the pool is not frozen.
    fn while_unchanged(&self) -> Txn {
        Txn::unless_frozen().expect(&keys::intent(self.id), Some(&self.intent))
    }

    /// An intent without a target may have written to any worker, so every worker gets a retirement.
    async fn undo(&self, world: &impl World, segments: &[UnlistedSegment]) -> Result<()> {
        let workers = match self.intent.target {
            Some(target) => vec![target],
            None => self.overview.roster.members.keys().copied().collect(),
        };
        let retirement = Retirement { aborted: Some(self.id), ..Retirement::default() };
        for chunk in workers.chunks(MOST_OPS) {
            let retirements = chunk.iter().map(|worker| (*worker, retirement.clone())).collect();
            apply_with_retirements(world, self.while_unchanged(), retirements).await?;
        }
        for chunk in segments.chunks(MOST_OPS) {
            let mut txn = self.while_unchanged();
            for segment in chunk {
                txn = txn.write(&keys::segment(segment.id), None);
            }
            apply(world, txn).await?;
        }
        Ok(())
    }

    async fn retire_abandoned_copies(&self, world: &impl World, copies: &[WorkerCopy]) -> Result<()> {
        for chunk in copies.chunks(MOST_OPS) {
            let mut retirements: BTreeMap<Id, Retirement> = BTreeMap::new();
            for copy in chunk {
                retirements.entry(copy.worker).or_default().copies.push(copy.name);
            }
            apply_with_retirements(world, self.while_unchanged(), retirements).await?;
        }
        Ok(())
    }

    /// Each segment's record is deleted in the transaction that retires its copies, so that no copy is forgotten.
    async fn retire_segments(
        &self,
        world: &impl World,
        mut segments: &[UnlistedSegment],
        dropped_table: Option<Id>,
    ) -> Result<()> {
        while !segments.is_empty() {
            let mut txn = self.while_unchanged();
            let mut retirements = BTreeMap::new();
            while txn.writes.len() < SEGMENTS_AT_ONCE
                && retirements.len() < WORKERS_AT_ONCE
                && let Some(UnlistedSegment { id, record }) = segments.split_off_first()
            {
                txn = txn.swap(&keys::segment(*id), Some(record), None);
                for copy in record.worker_copies(*id) {
                    let retirement = retirements.entry(copy.worker).or_insert_with(|| Retirement {
                        tombstones: Vec::from_iter(dropped_table),
                        ..Retirement::default()
                    });
                    retirement.copies.push(copy.name);
                    // A part's segments are adjacent, so a look at the last tombstone is enough to avoid a repeat.
                    if retirement.tombstones.last() != Some(&id.part) {
                        retirement.tombstones.push(id.part);
                    }
                }
            }
            apply_with_retirements(world, txn, retirements).await?;
        }
        Ok(())
    }
}

async fn apply(world: &impl World, txn: Txn) -> Result<()> {
    ensure!(world.attempt(txn).await?, "the catalogue has changed meanwhile");
    Ok(())
}

async fn apply_with_retirements(world: &impl World, mut txn: Txn, by_worker: BTreeMap<Id, Retirement>) -> Result<()> {
    let id = world.fresh_id();
    for (worker, retirement) in by_worker {
        txn = txn.put(&keys::retirement(worker, id), &retirement);
    }
    apply(world, txn).await
}
