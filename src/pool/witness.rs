//! Has workers record commits on their shelves, and asks them whether the catalogue has lost any.
//!
//! A commit that only the catalogue knew of would vanish if etcd were restored from a snapshot. This module calls
//! workers, and updates the commit's receipt in the catalogue.

use anyhow::{Context, Error, Result, anyhow};
use futures_util::future::join_all;

use super::catalogue::{Txn, keys};
use super::records::{Id, Intent, Member, Phase, Receipt, Segment};
use super::requests::{Vouch, Witness};
use super::view::Overview;
use super::world::World;

/// Fails if a holder of the segment finds that the catalogue has lost something. A holder's silence is no failure.
///
/// The holders of a table's witness segment are told of the table's next commit, so they are the workers that would
/// know of a later head than the catalogue shows.
pub async fn vouch(world: &impl World, overview: &Overview, witness_segment: &Segment) -> Result<()> {
    let mut contacts = Vec::new();
    for holder in &witness_segment.holders {
        // A worker that starts while etcd is out of space cannot say that it is up.
        if overview.is_up(holder.worker) || overview.is_out_of_space {
            contacts.extend(overview.roster.contact(holder.worker));
        }
    }
    for reply in join_all(contacts.iter().map(|contact| world.ask(contact, &Vouch))).await {
        if let Ok(Some(freeze)) = reply {
            return Err(freeze.into());
        }
    }
    Ok(())
}

/// Has workers record the commit of an intent, and notes in its receipt which witnesses missed it.
///
/// Another worker stands in for each witness that fails, and the planner calls the witness again later. This function
/// fails if too few workers have heard. Otherwise it returns whether every witness that is up has heard.
pub async fn tell_witnesses(world: &impl World, overview: &Overview, id: Id, intent: &Intent) -> Result<bool> {
    let Phase::Committed(receipt) = &intent.phase else { return Ok(true) };
    let mut announcement = Announcement { world, overview, intent: id, receipt, heard: Vec::new(), first_error: None };
    match &receipt.missed {
        // Workers that have heard need no second call, unless the roster has changed and some of them may be leaving.
        Some(missed) if intent.roster_version == overview.roster.version => announcement.tell_all(missed).await,
        _ => {
            announcement.tell_all(&receipt.witnesses).await;
            announcement.tell_stand_ins().await;
            announcement.check_quorum()?;
        }
    }
    let mut missed = receipt.missed.as_ref().unwrap_or(&receipt.witnesses).clone();
    missed.retain(|worker| !announcement.heard.contains(worker));
    let have_all_heard = !missed.iter().any(|worker| overview.is_up(*worker));

    let has_work_left =
        !missed.is_empty() || !receipt.obsolete_parts.is_empty() || !receipt.abandoned_copies.is_empty();
    let updated = has_work_left.then(|| Intent {
        roster_version: overview.roster.version,
        target: intent.target,
        phase: Phase::Committed(Receipt { missed: Some(missed), ..receipt.clone() }),
    });
    if updated.as_ref() != Some(intent) {
        let txn =
            Txn::unless_frozen().swap(&keys::intent(id), Some(intent), updated.as_ref()).write(&keys::owner(id), None);
        // If the update fails, the planner tells the witnesses again.
        let _ = world.attempt(txn).await;
    }
    Ok(have_all_heard)
}

/// One round of telling workers about one commit.
struct Announcement<'a, W> {
    world: &'a W,
    overview: &'a Overview,
    intent: Id,
    receipt: &'a Receipt,
    /// The workers that have recorded the commit in this round.
    heard: Vec<Id>,
    first_error: Option<Error>,
}

impl<W: World> Announcement<'_, W> {
    /// Only a worker that is staying counts towards the quorum, because a leaver takes its records with it.
    fn is_staying(&self, worker: Id) -> bool {
        self.overview.roster.members.get(&worker).is_some_and(Member::is_serving)
    }

    fn heard_and_staying(&self) -> usize {
        self.heard.iter().filter(|worker| self.is_staying(**worker)).count()
    }

    async fn tell(&self, worker: Id) -> Result<Id> {
        let contact = self.overview.roster.contact(worker).context("a witness has left the pool")?;
        self.world.ask(&contact, &Witness { intent: self.intent, table: self.receipt.name.clone() }).await?;
        Ok(worker)
    }

    fn note(&mut self, outcome: Result<Id>) {
        match outcome {
            Ok(worker) => self.heard.push(worker),
            Err(error) if self.first_error.is_none() => self.first_error = Some(error),
            Err(_) => {}
        }
    }

    /// Tells those of `workers` that are up, all at once.
    async fn tell_all(&mut self, workers: &[Id]) {
        let up = workers.iter().filter(|worker| self.overview.is_up(**worker));
        let outcomes = join_all(up.map(|worker| self.tell(*worker))).await;
        for outcome in outcomes {
            self.note(outcome);
        }
    }

    /// Tells other workers, one at a time, until as many have heard as the receipt asks for.
    async fn tell_stand_ins(&mut self) {
        let wanted = self.receipt.witnesses.len().max(self.receipt.quorum);
        let most_calls = wanted.saturating_mul(2).saturating_add(1);
        let is_candidate = |worker: &Id| self.is_staying(*worker) && !self.receipt.witnesses.contains(worker);
        let candidates: Vec<_> = self.overview.alive.keys().copied().filter(is_candidate).take(most_calls).collect();
        for candidate in candidates {
            if self.heard_and_staying() >= wanted {
                break;
            }
            let outcome = self.tell(candidate).await;
            self.note(outcome);
        }
    }

    /// The quorum shrinks to the workers that are staying. Unless new data has yet to be acknowledged, it also shrinks
    /// to those that are up.
    fn check_quorum(&mut self) -> Result<()> {
        let waits_for_down_workers = self.receipt.has_new_data && self.receipt.missed.is_none();
        let is_able =
            |worker: &Id| self.is_staying(*worker) && (waits_for_down_workers || self.overview.is_up(*worker));
        let able = self.overview.roster.members.keys().copied().filter(is_able).count();
        if self.heard_and_staying() < self.receipt.quorum.min(able).max(1) {
            return Err(self.first_error.take().unwrap_or_else(|| anyhow!("too few are up")));
        }
        Ok(())
    }
}
