//! Carries out one batch of moves: copy, confirm the holders that stay, then retire the rest.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::join_all;

use super::jobs::Job;
use crate::pool::catalogue::{Found, Txn, keys};
use crate::pool::commit::Draft;
use crate::pool::plan::Standing;
use crate::pool::records::{CopyName, Holder, Id, Retirement, Segment, SegmentId};
use crate::pool::requests::{Condition, Fetch, Wanted};
use crate::pool::settings::TableName;
use crate::pool::view::Overview;
use crate::pool::world::World;

/// With a segment and a head for each, and their retirements, a batch fits one transaction.
pub const MOST_JOBS: usize = 48;
const MOST_RETIRING_WORKERS: usize = 48;
const MOST_CONFLICTS: usize = 50;

/// The worker, and its copy.
type Copies = BTreeSet<(Id, CopyName)>;
type Segments = BTreeMap<SegmentId, Segment>;

/// What the holders have said.
struct Roll {
    asked: Copies,
    sound: Copies,
    /// Why one of them gave no answer.
    silence: Option<String>,
}

/// The jobs all have the same target, or none.
pub struct Batch<'a, W> {
    pub world: &'a W,
    pub jobs: &'a [Job],
    pub bytes_per_second: Option<u64>,
    pub on_progress: &'a dyn Fn(u64),
    /// Commits take turns, or they would trip over each other's count of bytes moved.
    pub turn: &'a tokio::sync::Mutex<()>,
}

fn should_stay(overview: &Overview, job: &Job, holder: &Holder) -> bool {
    !holder.is_damaged
        && Some(holder.worker) != job.from
        && matches!(overview.standing(holder.worker), Standing::Active | Standing::Away)
}

impl<W: World> Batch<'_, W> {
    /// After an error the intent is left for the planner to abort. Some jobs may have been done.
    pub async fn carry_out(&self, overview: Overview, intent: Id) -> Result<()> {
        let target = self.jobs.first().and_then(|job| job.to);
        let Some(draft) = Draft::open_from(self.world, overview, intent, target, None).await? else { return Ok(()) };
        let segments = self.world.segments(self.jobs.iter().map(|job| job.segment)).await?;
        let (fresh, fault) = match target {
            Some(target) => self.fetch(&draft, target, &segments).await?,
            None => Default::default(),
        };
        let mut roll = Roll { asked: fresh.clone(), sound: fresh.clone(), silence: None };
        let mut unasked = self.unasked(&draft.overview, &segments, &roll);
        let tables = self.tables();
        for _ in 0..MOST_CONFLICTS {
            self.confirm(&draft.overview, unasked, target.is_none(), &mut roll).await;
            let _turn = self.turn.lock().await;
            let reads = tables
                .iter()
                .fold(Txn::default().read(&keys::bytes_moved()), |txn, table| txn.read(&keys::head(table)));
            let found = self
                .world
                .transact(self.jobs.iter().fold(reads, |txn, job| txn.read(&keys::segment(job.segment))))
                .await?;
            let segments = found.segments()?;
            // Another batch may have moved the other copy meanwhile. Without its word, a trim would have to reread both.
            unasked = self.unasked(&draft.overview, &segments, &roll);
            if !unasked.is_empty() {
                continue;
            }
            let mut txn = self.settlement(&draft, &found, &segments, &fresh, &roll.sound)?;
            for table in &tables {
                txn = txn.expect(&keys::head(table), found.get(&keys::head(table))?.as_ref());
            }
            if self.world.attempt(txn).await? {
                // A move has still made its copy, and the trim that follows it will tell of a holder's silence.
                return fault.or(roll.silence.filter(|_| target.is_none())).map_or(Ok(()), |fault| Err(anyhow!(fault)));
            }
        }
        bail!("its tables change faster than a move can be committed")
    }

    fn tables(&self) -> Vec<TableName> {
        self.jobs.iter().map(|job| job.table.clone()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Returns the new copies, and why some other could not be made.
    async fn fetch(&self, draft: &Draft, target: Id, segments: &Segments) -> Result<(Copies, Option<String>)> {
        let lacks =
            |segment: &&Segment| !segment.holders.iter().any(|holder| holder.worker == target && !holder.is_damaged);
        let want = |job: &Job| {
            let mut sources = draft.overview.sources(
                job.segment,
                segments.get(&job.segment).filter(lacks)?,
                job.segment.index as usize,
            );
            // A balance is planned to take evenly from the fullest.
            sources.sort_by_key(|(contact, _)| Some(contact.id) != job.from);
            Some(Wanted { segment: job.segment, inputs: vec![sources] })
        };
        let wanted: Vec<_> = self.jobs.iter().filter_map(want).collect();
        let ids: Vec<_> = wanted.iter().map(|wanted| wanted.segment).collect();

        let contact = draft.overview.roster.contact(target).context("the target has left the pool")?;
        let order = Fetch {
            intent: draft.id,
            wanted,
            tables: self.tables(),
            bytes_per_second: self.bytes_per_second,
            merge: None,
        };
        let outcomes = self.world.ask_with_updates(&contact, &order, self.on_progress).await?;
        let fault = outcomes
            .iter()
            .find_map(|outcome| outcome.as_ref().err())
            .map(|cause| format!("{contact}: {}", crate::wire::one_line(cause)));
        let made = ids.into_iter().zip(outcomes).filter_map(|(segment, contents)| {
            Some((target, CopyName { segment, intent: draft.id, contents: contents.ok()? }))
        });
        Ok((made.collect(), fault))
    }

    /// The copies that should stay and can be confirmed, and of which `roll` says nothing yet.
    fn unasked(&self, overview: &Overview, segments: &Segments, roll: &Roll) -> Copies {
        let listed = self.jobs.iter().filter_map(|job| Some((job, segments.get(&job.segment)?)));
        let staying = listed.flat_map(|(job, segment)| {
            let holders = segment
                .holders
                .iter()
                .filter(|holder| should_stay(overview, job, holder) && overview.is_up(holder.worker));
            holders.map(|holder| (holder.worker, segment.copy(job.segment, holder)))
        });
        staying.filter(|copy| !roll.asked.contains(copy)).collect()
    }

    /// A move adds a verified copy for the one that it retires. A trim does not, so it rereads those that stay.
    async fn confirm(&self, overview: &Overview, copies: Copies, reread: bool, roll: &mut Roll) {
        let mut by_worker: BTreeMap<_, Vec<_>> = BTreeMap::new();
        copies.iter().for_each(|(worker, copy)| by_worker.entry(*worker).or_default().push(*copy));
        roll.asked.extend(copies);
        let ask = async |(worker, copies): (Id, Vec<CopyName>)| {
            let contact = overview.roster.contact(worker).context("a holder has left the pool")?;
            let verdicts = self.world.check(&contact, &copies, self.tables(), reread).await?;
            let sound = copies.into_iter().zip(verdicts).filter(|(_, verdict)| *verdict == Condition::Sound);
            anyhow::Ok(sound.map(move |(copy, _)| (worker, copy)))
        };
        for answer in join_all(by_worker.into_iter().map(ask)).await {
            match answer {
                Ok(sound) => roll.sound.extend(sound),
                Err(error) => roll.silence = Some(format!("{error:#}")),
            }
        }
    }

    /// The transaction that adds the new holders, and retires others where enough sound ones remain.
    fn settlement(
        &self,
        draft: &Draft,
        found: &Found,
        segments: &Segments,
        fresh: &Copies,
        sound: &Copies,
    ) -> Result<Txn> {
        let (mut txn, mut unused, mut moved) = (draft.txn().write(&keys::intent(draft.id), None), fresh.clone(), 0);
        let mut retired: BTreeMap<Id, Retirement> = BTreeMap::new();
        for job in self.jobs {
            let (Some(head), Some(old)) = (found.get(&keys::head(&job.table))?, segments.get(&job.segment)) else {
                continue;
            };
            if !head.parts.iter().any(|part| part.id == job.segment.part) {
                continue;
            }
            let (mut new, copy) = (old.clone(), |holder: &Holder| (holder.worker, old.copy(job.segment, holder)));
            if let Some(added) = job.to.map(|to| Holder::new(to, draft.id)).filter(|added| unused.remove(&copy(added)))
            {
                new.holders.insert(0, added);
                moved = old.contents.stored_bytes.saturating_add(moved);
            }
            let mut confirmed = BTreeMap::new();
            for holder in new
                .holders
                .iter()
                .filter(|holder| should_stay(&draft.overview, job, holder) && sound.contains(&copy(holder)))
            {
                confirmed.entry(holder.worker).or_insert(holder.intent);
            }
            if confirmed.len() >= head.holders_wanted() && retired.len() < MOST_RETIRING_WORKERS {
                let goes = |holder: &mut Holder| {
                    !should_stay(&draft.overview, job, holder)
                        || confirmed.get(&holder.worker).is_some_and(|kept| *kept != holder.intent)
                };
                for holder in new.holders.extract_if(.., goes) {
                    retired.entry(holder.worker).or_default().copies.push(copy(&holder).1);
                }
                let left: BTreeSet<_> = new
                    .holders
                    .iter()
                    .map(copy)
                    .filter(|copy| sound.contains(copy))
                    .map(|(worker, _)| worker)
                    .collect();
                assert!(left.len() >= head.holders_wanted(), "a retirement leaves COPIES+1 confirmed holders");
            }
            if new != *old {
                txn = txn.swap(&keys::segment(job.segment), Some(old), Some(&new));
            }
        }
        unused.into_iter().for_each(|(worker, copy)| retired.entry(worker).or_default().copies.push(copy));
        let total = found.get(&keys::bytes_moved())?.unwrap_or(0).saturating_add(moved);
        Ok(retired.iter().fold(txn.put(&keys::bytes_moved(), &total), |txn, (worker, retirement)| {
            txn.put(&keys::retirement(*worker, draft.id), retirement)
        }))
    }
}
