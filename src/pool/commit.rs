//! The one way in which a command or a merge changes a table. This module calls the catalogue and the workers.
//!
//! 1. [`Draft::open`] records an intent, so that whatever is stored next can be found and undone.
//! 2. The caller stores segments on workers, under that intent.
//! 3. [`Draft::commit`] records the segments, and then swaps the table's head and turns the intent into a receipt in
//!    one transaction. The table changes at that moment.
//! 4. Witnesses record the new head on their shelves, and only then does the commit return.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, ensure};

use super::catalogue::{Found, Lease, MOST_OPS, Txn, keys};
use super::records::{Head, Id, Intent, Phase, Reader, Receipt, Segment, SegmentId, WorkerCopy};
use super::settings::TableName;
use super::view::Overview;
use super::witness::{tell_witnesses, vouch};
use super::world::{World, persistently};

/// A table's parts are limited because its head is compared and written in one request to etcd.
const MOST_PARTS: usize = 10_000;
/// A commit gives up after so many of its transactions have gone unanswered.
const MOST_UNKNOWN_OUTCOMES: u32 = 40;

/// An open intent.
pub struct Draft {
    pub id: Id,
    pub intent: Intent,
    /// The pool as it was when the intent was opened.
    pub overview: Overview,
}

/// What was stored under a draft.
#[derive(Default)]
pub struct Upload {
    /// The segments of the part that has the draft's id.
    pub segments: Vec<Segment>,
    /// Copies that the writer gave up on, each with the worker that may have stored it all the same.
    pub abandoned_copies: Vec<WorkerCopy>,
}

/// A table's head before and after a commit. `None` means that there is no table of that name.
struct HeadChange<'a> {
    name: &'a TableName,
    old: Option<&'a Head>,
    new: Option<Head>,
}

/// A commit that is ready to be sent.
struct PreparedCommit {
    txn: Txn,
    /// The intent as `txn` leaves it, with its receipt.
    committed: Intent,
}

impl Draft {
    /// Opens an intent for a command. The planner aborts the intent if `lease` ends first.
    pub async fn open(world: &impl World, lease: Lease) -> Result<Self> {
        Self::open_from(world, lease, Overview::read(world).await?).await
    }

    /// Works like `open`, and saves a round trip if the roster is still that of `overview`.
    pub async fn open_from(world: &impl World, lease: Lease, mut overview: Overview) -> Result<Self> {
        loop {
            overview.check_unfrozen()?;
            // Each attempt has a new id, because a late arrival of an earlier one could open the intent a second time.
            if let Some(draft) = Self::try_open(world, overview, world.fresh_id(), None, Some(lease)).await? {
                return Ok(draft);
            }
            overview = Overview::read(world).await?;
        }
    }

    /// Opens an intent without a lease, which the planner can do because it knows which of its own are still at work.
    ///
    /// Returns `None` if the pool is frozen, or the roster is no longer that of `overview`.
    pub async fn open_for_planner(
        world: &impl World,
        overview: Overview,
        id: Id,
        target: Option<Id>,
    ) -> Result<Option<Self>> {
        Self::try_open(world, overview, id, target, None).await
    }

    async fn try_open(
        world: &impl World,
        overview: Overview,
        id: Id,
        target: Option<Id>,
        lease: Option<Lease>,
    ) -> Result<Option<Self>> {
        let intent = Intent { roster_version: overview.roster.version, target, phase: Phase::Open };
        let mut txn =
            Txn::unless_frozen().expect(&keys::roster(), overview.roster.stored()).put(&keys::intent(id), &intent);
        if let Some(lease) = lease {
            txn = txn.put_leased(&keys::owner(id), &true, lease);
        }
        let is_open = world.attempt(txn).await?;
        Ok(is_open.then_some(Self { id, intent, overview }))
    }

    /// Begins a transaction that takes effect only while the intent is open and the pool is not frozen.
    pub fn while_open(&self) -> Txn {
        Txn::unless_frozen().expect(&keys::intent(self.id), Some(&self.intent))
    }

    /// Makes the table what `edit` makes of its present head. `edit` is called again whenever a try fails.
    ///
    /// Returns once workers have the change on their shelves.
    pub async fn commit(
        &self,
        world: &impl World,
        name: &TableName,
        upload: Upload,
        mut edit: impl AsyncFnMut(Option<&Head>) -> Result<Option<Head>>,
    ) -> Result<()> {
        let reading = self.record_segments(world, name, &upload.segments).await?;
        let (committed, overview) = self.swap_head(world, name, reading, &upload, &mut edit).await?;
        let mut at_commit = Some(overview);
        let announce = async || self.announce(world, at_commit.take(), &committed, &upload).await;
        persistently(announce).await.map_err(|error| {
            anyhow!("{name} has changed in the catalogue, but too few workers have confirmed it: {error:#}")
        })
    }

    /// Segment records go in ahead of the head, because a part may have more of them than one transaction takes.
    ///
    /// Returns what the last transaction read for the commit, if there was one.
    async fn record_segments(
        &self,
        world: &impl World,
        name: &TableName,
        segments: &[Segment],
    ) -> Result<Option<Found>> {
        let reads = self.reads_for_commit(name).reads;
        let mut index = 0;
        let mut reading = None;
        for chunk in segments.chunks(MOST_OPS - reads.len()) {
            let mut txn = self.while_open();
            for segment in chunk {
                txn = txn.put(&keys::segment(SegmentId { part: self.id, index }), segment);
                index += 1;
            }
            if index as usize == segments.len() {
                txn.reads.clone_from(&reads);
            }
            let found = persistently(async || world.transact(txn.clone()).await).await?;
            if !found.succeeded {
                return Err(explain_abort(world).await);
            }
            reading = Some(found);
        }
        Ok(reading)
    }

    /// Tries until the commit is in the catalogue, and returns the committed intent and an overview that is no older.
    ///
    /// A transaction that gets no answer may have happened, or may still happen. So each try begins by reading the
    /// intent, and after such a transaction no error may claim that the table is unchanged unless the intent is closed.
    async fn swap_head(
        &self,
        world: &impl World,
        name: &TableName,
        mut first_reading: Option<Found>,
        upload: &Upload,
        edit: &mut impl AsyncFnMut(Option<&Head>) -> Result<Option<Head>>,
    ) -> Result<(Intent, Overview)> {
        let mut unknown_outcomes = 0;
        loop {
            let is_in_doubt = unknown_outcomes > 0;
            let read = async || {
                let found = match first_reading.take() {
                    Some(found) => found,
                    None => world.transact(self.reads_for_commit(name)).await?,
                };
                Ok((Overview::from_found(&found)?, found))
            };
            let (overview, found) = match persistently(read).await {
                Ok(reading) => reading,
                Err(error) if is_in_doubt => return Err(explain_unknown_outcome(name, error)),
                Err(error) => return Err(error),
            };
            let old = found.get(&keys::head(name))?;
            match found.get(&keys::intent(self.id))? {
                Some(intent @ Intent { phase: Phase::Committed(_), .. }) => return Ok((intent, overview)),
                Some(Intent { phase: Phase::Open, .. }) if overview.freeze.is_none() => {}
                // The planner deletes a finished intent, whether it was committed or aborted.
                None if is_in_doubt => {
                    return Err(explain_unknown_outcome(name, anyhow!("the catalogue was out of reach for too long")));
                }
                _ => return Err(explain_abort(world).await),
            }
            let prepared = match self.prepare(world, &overview, name, old.as_ref(), upload, edit).await {
                Ok(prepared) => prepared,
                Err(error) if !is_in_doubt => return Err(error),
                // An earlier try may still arrive, unless the intent is aborted first.
                Err(error) => match self.abort(world).await {
                    Ok(true) => return Err(error),
                    Ok(false) => continue,
                    Err(cause) => return Err(explain_unknown_outcome(name, cause)),
                },
            };
            match world.transact(Txn { reads: Overview::reads().reads, ..prepared.txn }).await {
                Ok(found) if found.succeeded => return Ok((prepared.committed, Overview::from_found(&found)?)),
                Ok(_) => {}
                Err(error) if unknown_outcomes == MOST_UNKNOWN_OUTCOMES => {
                    return Err(explain_unknown_outcome(name, error));
                }
                Err(_) => unknown_outcomes += 1,
            }
            // A random pause keeps two commits to one table from colliding again.
            let pause = Duration::from_millis((world.fresh_id().0[0] / 8).into());
            tokio::time::sleep(pause * (1 + unknown_outcomes)).await;
        }
    }

    /// Reads the table's head, this intent and the overview at one moment.
    fn reads_for_commit(&self, name: &TableName) -> Txn {
        Overview::reads().read(&keys::head(name)).read(&keys::intent(self.id))
    }

    /// Returns false if the intent was no longer open, or the pool is frozen.
    async fn abort(&self, world: &impl World) -> Result<bool> {
        let aborted = Intent { phase: Phase::Aborted, ..self.intent.clone() };
        let txn = self.while_open().put(&keys::intent(self.id), &aborted);
        persistently(async || world.attempt(txn.clone()).await).await
    }

    async fn prepare(
        &self,
        world: &impl World,
        overview: &Overview,
        name: &TableName,
        old: Option<&Head>,
        upload: &Upload,
        edit: &mut impl AsyncFnMut(Option<&Head>) -> Result<Option<Head>>,
    ) -> Result<PreparedCommit> {
        let change = HeadChange::new(name, old, edit(old).await?)?;
        let added_part = change.new.iter().flat_map(|new| &new.parts).find(|part| part.id == self.id);
        let added_segments = added_part.map_or(0, |part| part.segments as usize);
        assert_eq!(added_segments, upload.segments.len(), "a head lists what was stored");
        assert!(upload.segments.iter().all(|segment| !segment.holders.is_empty()), "every stored segment has a holder");

        let found = persistently(async || world.segments(old.map(Head::witness_segment)).await).await?;
        let witness_segment = found.values().next();
        if let Some(witness_segment) = witness_segment {
            vouch(world, overview, witness_segment).await?;
        }

        let mut txn = self.while_open().swap(&keys::head(name), old, change.new.as_ref());
        if let Some(new) = &change.new
            && change.continued().is_none_or(|old| new.copies > old.copies)
        {
            txn = self.guard_against_removals(txn, overview, new)?;
        }
        let receipt = change.receipt(upload, witness_segment);
        let committed = Intent { phase: Phase::Committed(receipt), ..self.intent.clone() };
        Ok(PreparedCommit { txn: txn.put(&keys::intent(self.id), &committed), committed })
    }

    /// A removal of workers that runs meanwhile does not know that this table needs so many. So the commit fails if the
    /// removal changes the roster first, and the removal fails if the commit changes the demand first.
    fn guard_against_removals(&self, mut txn: Txn, overview: &Overview, head: &Head) -> Result<Txn> {
        let staying =
            overview.roster.members.values().filter(|member| member.is_serving() && member.weight > 0.0).count();
        ensure!(
            staying >= head.holders_wanted(),
            "COPIES={} needs {} workers, and only {staying} are staying; add workers, or lower COPIES",
            head.copies,
            head.holders_wanted()
        );
        txn = txn.expect(&keys::roster(), overview.roster.stored());
        if head.copies > 0 {
            txn = txn.put(&keys::demand(), &self.id);
        }
        Ok(txn)
    }

    /// Has enough workers record the commit.
    async fn announce(
        &self,
        world: &impl World,
        at_commit: Option<Overview>,
        committed: &Intent,
        upload: &Upload,
    ) -> Result<()> {
        let mut overview = match at_commit {
            Some(overview) => overview,
            None => Overview::read(world).await?,
        };
        if !upload.segments.is_empty() {
            // A recovery finds workers through the holders' rosters, so a stand-in must be one that they know of.
            overview.alive.retain(|worker, _| self.overview.roster.members.contains_key(worker));
        }
        tell_witnesses(world, &overview, self.id, committed).await?;
        Ok(())
    }
}

impl<'a> HeadChange<'a> {
    /// Gives the new head its version, and refuses one that cannot be stored.
    fn new(name: &'a TableName, old: Option<&'a Head>, new: Option<Head>) -> Result<Self> {
        let mut change = Self { name, old, new };
        let old_version = change.continued().map_or(0, |old| old.version);
        if let Some(new) = &mut change.new {
            new.version = old_version.saturating_add(1);
            ensure!(
                new.parts.len() <= MOST_PARTS,
                "{name} has {MOST_PARTS} parts that are too large to merge; get it and put it again with --replace"
            );
            // A part that is listed twice would be read twice.
            ensure!(BTreeSet::from_iter(new.part_ids()).len() == new.parts.len(), "{name} lists a part twice");
        }
        Ok(change)
    }

    /// Returns the old head if the new one is a later version of the same table, and not a replacement or a drop.
    fn continued(&self) -> Option<&'a Head> {
        let new = self.new.as_ref()?;
        self.old.filter(|old| old.table == new.table)
    }

    /// The witnesses are the holders of the new segments, and the holders of the old head's witness segment.
    fn receipt(&self, upload: &Upload, witness_segment: Option<&Segment>) -> Receipt {
        let holders = upload.segments.iter().chain(witness_segment).flat_map(|segment| &segment.holders);
        let witnesses: BTreeSet<_> = holders.map(|holder| holder.worker).collect();
        let quorum = match upload.segments.first() {
            Some(segment) => segment.holders.len(),
            None => self.old.map_or(1, Head::holders_wanted),
        };
        let dropped = if self.continued().is_some() { None } else { self.old };
        let kept_parts: BTreeSet<_> = self.new.iter().flat_map(Head::part_ids).collect();
        let old_parts = self.old.into_iter().flat_map(Head::part_ids);
        Receipt {
            name: self.name.clone(),
            previous: self.old.map(|old| Reader { table: old.table, version: old.version }),
            witnesses: Vec::from_iter(witnesses),
            missed: None,
            quorum,
            has_new_data: !upload.segments.is_empty(),
            dropped_table: dropped.map(|old| old.table),
            obsolete_parts: old_parts.filter(|part| !kept_parts.contains(part)).collect(),
            abandoned_copies: upload.abandoned_copies.clone(),
        }
    }
}

/// Says why a transaction found its intent closed, or the pool frozen.
async fn explain_abort(world: &impl World) -> Error {
    match world.get(&keys::freeze()).await {
        Ok(Some(freeze)) => freeze.into(),
        _ => anyhow!(
            "the pool gave this command up, after a silence or a recovery, and nothing was changed; run it again"
        ),
    }
}

fn explain_unknown_outcome(name: &TableName, cause: Error) -> Error {
    anyhow!("{name} may or may not have changed, so look at `pts table list` before trying again: {cause:#}")
}
