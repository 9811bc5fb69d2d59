//! Carries out one batch of moves. This file calls the catalogue and the workers.
//!
//! 1. The target fetches its new copies, under an intent.
//! 2. The holders that are to stay confirm their copies.
//! 3. One transaction lists the new copies and retires the others, as far as `settlement` allows.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use tokio::sync::Mutex;

use super::moves::PlannedMove;
use super::settlement::{Settlement, should_stay};
use crate::pool::catalogue::{Found, Txn, keys};
use crate::pool::commit::Draft;
use crate::pool::records::{CopyName, Id, Segment, SegmentId, WorkerCopy};
use crate::pool::requests::{CheckDepth, Condition, Fetch, Wanted};
use crate::pool::settings::TableName;
use crate::pool::view::Overview;
use crate::pool::world::World;
use crate::wire::one_line;

/// So many moves fit one transaction, with a segment and a head for each, and their retirements.
pub const MOST_BATCH_MOVES: usize = 48;
const MOST_COMMIT_TRIES: usize = 50;

type SegmentRecords = BTreeMap<SegmentId, Segment>;

#[derive(Default)]
struct FetchOutcome {
    new_copies: BTreeSet<WorkerCopy>,
    /// Why some other copy could not be made.
    failure: Option<String>,
}

/// What the holders have said of their copies.
struct Confirmations {
    asked: BTreeSet<WorkerCopy>,
    sound: BTreeSet<WorkerCopy>,
    /// Why some holder gave no answer.
    failure: Option<String>,
}

pub struct MoveBatch<'a, W> {
    pub world: &'a W,
    pub moves: &'a [PlannedMove],
    /// The worker to which all the moves go, or `None` if they are trims.
    pub target: Option<Id>,
    pub bytes_per_second: Option<u64>,
    pub on_progress: &'a dyn Fn(u64),
    /// Batches commit one at a time, or they would overwrite each other's count of bytes moved.
    pub commit_lock: &'a Mutex<()>,
}

impl<W: World> MoveBatch<'_, W> {
    /// After an error some moves may have been done. An intent that is still open then is left for the
    /// planner to abort.
    pub async fn carry_out(&self, overview: Overview, intent: Id) -> Result<()> {
        let Some(draft) = Draft::open_for_planner(self.world, overview, intent, self.target).await? else {
            return Ok(());
        };
        let segments = self.world.segments(self.moves.iter().map(|planned| planned.segment)).await?;
        let fetched = match self.target {
            Some(target) => self.fetch(&draft, target, &segments).await?,
            None => FetchOutcome::default(),
        };
        let confirmations = self.confirm_and_commit(&draft, &segments, &fetched.new_copies).await?;
        let failure = match self.target {
            // A move has made its copy even if a holder was silent. The trim that follows will report the silence.
            Some(_) => fetched.failure,
            None => confirmations.failure,
        };
        match failure {
            Some(failure) => bail!(failure),
            None => Ok(()),
        }
    }

    fn tables(&self) -> Vec<TableName> {
        let tables: BTreeSet<_> = self.moves.iter().map(|planned| planned.table.clone()).collect();
        Vec::from_iter(tables)
    }

    /// Has the target fetch each segment of which it has no sound copy.
    async fn fetch(&self, draft: &Draft, target: Id, segments: &SegmentRecords) -> Result<FetchOutcome> {
        let mut wanted = Vec::new();
        for planned in self.moves {
            let Some(segment) = segments.get(&planned.segment) else { continue };
            if segment.holders.iter().any(|holder| holder.worker == target && !holder.is_damaged) {
                continue;
            }
            let mut sources = draft.overview.sources(planned.segment, segment, planned.segment.index as usize);
            // The worker that gives its copy up is read first, because a balance takes evenly from the fullest workers.
            sources.sort_by_key(|(contact, _)| Some(contact.id) != planned.from);
            wanted.push(Wanted { segment: planned.segment, inputs: vec![sources] });
        }
        let contact = draft.overview.roster.contact(target).context("the target has left the pool")?;
        let request = Fetch {
            intent: draft.id,
            wanted,
            tables: self.tables(),
            bytes_per_second: self.bytes_per_second,
            merge: None,
        };
        let replies = self.world.ask_with_updates(&contact, &request, self.on_progress).await?;

        let first_cause = replies.iter().find_map(|reply| reply.as_ref().err());
        let failure = first_cause.map(|cause| format!("{contact}: {}", one_line(cause)));
        let mut new_copies = BTreeSet::new();
        for (wanted, reply) in request.wanted.iter().zip(replies) {
            if let Ok(contents) = reply {
                let name = CopyName { segment: wanted.segment, intent: draft.id, contents };
                new_copies.insert(WorkerCopy { worker: target, name });
            }
        }
        Ok(FetchOutcome { new_copies, failure })
    }

    /// Tries until a transaction finds the records as they were read, with every staying holder asked.
    async fn confirm_and_commit(
        &self,
        draft: &Draft,
        segments: &SegmentRecords,
        new_copies: &BTreeSet<WorkerCopy>,
    ) -> Result<Confirmations> {
        // The target has just verified the new copies.
        let mut confirmations = Confirmations { asked: new_copies.clone(), sound: new_copies.clone(), failure: None };
        let mut unasked = self.unasked_copies(&draft.overview, segments, &confirmations);
        for _ in 0..MOST_COMMIT_TRIES {
            self.confirm(&draft.overview, unasked, &mut confirmations).await;
            let _committing = self.commit_lock.lock().await;
            let found = self.read_records().await?;
            let segments = found.segments()?;
            // Another batch may have moved a segment's other copy meanwhile. Without a word from the new holder this
            // batch could retire nothing, and a later trim would have to reread both copies.
            unasked = self.unasked_copies(&draft.overview, &segments, &confirmations);
            if !unasked.is_empty() {
                continue;
            }
            let settlement = Settlement::new(draft, new_copies.clone(), &confirmations.sound);
            if self.world.attempt(self.commit_txn(draft, &found, &segments, settlement)?).await? {
                return Ok(confirmations);
            }
        }
        bail!("its tables change faster than a move can be committed")
    }

    /// Returns the copies that should stay and whose workers are up, but have not been asked about them.
    fn unasked_copies(
        &self,
        overview: &Overview,
        segments: &SegmentRecords,
        confirmations: &Confirmations,
    ) -> BTreeSet<WorkerCopy> {
        let mut unasked = BTreeSet::new();
        for planned in self.moves {
            let Some(segment) = segments.get(&planned.segment) else { continue };
            for holder in &segment.holders {
                let copy = segment.worker_copy(planned.segment, holder);
                let can_confirm = should_stay(overview, planned, holder) && overview.is_up(holder.worker);
                if can_confirm && !confirmations.asked.contains(&copy) {
                    unasked.insert(copy);
                }
            }
        }
        unasked
    }

    async fn confirm(&self, overview: &Overview, copies: BTreeSet<WorkerCopy>, confirmations: &mut Confirmations) {
        let mut by_worker: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for copy in &copies {
            by_worker.entry(copy.worker).or_default().push(copy.name);
        }
        confirmations.asked.extend(copies);
        let calls = by_worker.iter().map(|(worker, copies)| self.sound_copies_on(overview, *worker, copies));
        for reply in join_all(calls).await {
            match reply {
                Ok(sound) => confirmations.sound.extend(sound),
                Err(error) => confirmations.failure = Some(format!("{error:#}")),
            }
        }
    }

    async fn sound_copies_on(&self, overview: &Overview, worker: Id, copies: &[CopyName]) -> Result<Vec<WorkerCopy>> {
        let contact = overview.roster.contact(worker).context("a holder has left the pool")?;
        // A move adds a verified copy for the one that it retires. A trim does not, so those that stay are reread.
        let depth = if self.target.is_none() { CheckDepth::Reread } else { CheckDepth::Exists };
        let conditions = self.world.check(&contact, copies, self.tables(), depth).await?;
        let sound = copies.iter().zip(conditions).filter(|(_, condition)| *condition == Condition::Sound);
        Ok(sound.map(|(&name, _)| WorkerCopy { worker, name }).collect())
    }

    /// Reads, at one moment, all that the batch's transaction rests on.
    async fn read_records(&self) -> Result<Found> {
        let mut reads = Txn::default().read(&keys::bytes_moved());
        for table in self.tables() {
            reads = reads.read(&keys::head(&table));
        }
        for planned in self.moves {
            reads = reads.read(&keys::segment(planned.segment));
        }
        self.world.transact(reads).await
    }

    /// Builds the transaction that ends the intent. It is guarded by every head, and by each segment that it changes.
    fn commit_txn(
        &self,
        draft: &Draft,
        found: &Found,
        segments: &SegmentRecords,
        mut settlement: Settlement<'_>,
    ) -> Result<Txn> {
        let mut txn = draft.while_open().write(&keys::intent(draft.id), None);
        for planned in self.moves {
            let Some(head) = found.get(&keys::head(&planned.table))? else { continue };
            let Some(old) = segments.get(&planned.segment) else { continue };
            if !head.has_part(planned.segment.part) {
                continue;
            }
            let new = settlement.settle(planned, old, head.holders_wanted());
            if new != *old {
                txn = txn.swap(&keys::segment(planned.segment), Some(old), Some(&new));
            }
        }
        let bytes_moved = found.get(&keys::bytes_moved())?.unwrap_or(0).saturating_add(settlement.moved_bytes);
        txn = txn.put(&keys::bytes_moved(), &bytes_moved);
        for (worker, retirement) in settlement.into_retirements() {
            txn = txn.put(&keys::retirement(worker, draft.id), &retirement);
        }
        for table in self.tables() {
            let key = keys::head(&table);
            txn = txn.expect(&key, found.get(&key)?.as_ref());
        }
        Ok(txn)
    }
}
