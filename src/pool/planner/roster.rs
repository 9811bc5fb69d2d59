//! The planner's account of the workers: who has been down for how long, and who has settled or left.
//!
//! This file touches nothing outside. The planner writes what these functions return.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::pool::catalogue::{MOST_OPS, Txn, keys};
use crate::pool::records::{Downtime, Id, Member, Phase, Roster, Service};
use crate::pool::view::{Overview, View};

/// Downtime is forgiven so many times more slowly than it is earned.
const FORGIVENESS_SLOWDOWN: u32 = 10;
/// A worker counts as flapping only after so many outages, because one long outage does not make it unreliable.
const FLAPPING_OUTAGES: u32 = 3;
/// The roster keeps the latest removed workers, so that they stay out if they are started again.
const REMEMBERED_REMOVALS: usize = 1000;

/// Returns the downtimes after `elapsed` more. A worker that is up and wholly forgiven has none.
pub fn advance_downtimes(overview: &Overview, elapsed: Duration) -> BTreeMap<Id, Downtime> {
    let mut downtimes = BTreeMap::new();
    for (&worker, _) in overview.roster.members.iter().filter(|(_, member)| member.is_serving()) {
        let downtime = advance_downtime(overview, worker, elapsed);
        if downtime.is_down || !downtime.total.is_zero() {
            downtimes.insert(worker, downtime);
        }
    }
    downtimes
}

fn advance_downtime(overview: &Overview, worker: Id, elapsed: Duration) -> Downtime {
    let before = overview.downtimes.get(&worker).copied().unwrap_or_default();
    let is_down = !overview.is_up(worker);
    let limit = overview.settings.repair_after;
    let unlimited_total = match (before.is_down, is_down) {
        (true, true) => before.total.saturating_add(elapsed),
        (false, false) => before.total.saturating_sub(elapsed / FORGIVENESS_SLOWDOWN),
        // Nothing tells when in the interval the worker came or went.
        _ => before.total,
    };
    let total = unlimited_total.min(limit);
    let outages = before.outages.saturating_add(u32::from(is_down && !before.is_down));
    // Flapping begins at the limit, and ends only when half of that is forgiven.
    let is_over_limit = total >= limit || (before.is_flapping && total > limit / 2);
    let is_flapping = outages >= FLAPPING_OUTAGES && !total.is_zero() && is_over_limit;
    Downtime { total, outages, is_down, is_flapping }
}

/// Returns the transaction that takes workers to their next [`Service`], if any is due.
pub fn advance_services(view: &View, is_balanced: bool) -> Option<Txn> {
    let roster = &view.overview.roster;
    let next_version = roster.version.saturating_add(1);
    let emptied = emptied_leavers(view);
    let oldest_needed_version = oldest_needed_roster_version(view);
    let mut changes = BTreeMap::new();
    for (&id, member) in &roster.members {
        let next_service = match member.service {
            // An intent from before the drain may still be writing to the worker, or count on it as a witness.
            Service::Draining(since) if oldest_needed_version.is_some_and(|oldest| oldest < since) => continue,
            Service::Draining(_) if emptied.contains(&id) => Service::Removed(next_version),
            // A superseded worker leaves by the same steps as one that an operator removes.
            Service::New | Service::Settled if emptied.contains(&id) => Service::Draining(next_version),
            Service::New if is_balanced && view.overview.is_up(id) => Service::Settled,
            _ => continue,
        };
        changes.insert(id, next_service);
    }
    if changes.is_empty() {
        return None;
    }
    Some(roster.change(Txn::unless_frozen(), |next| {
        for (id, service) in changes {
            next.members.entry(id).and_modify(|member| member.service = service);
        }
        forget_oldest_removals(next);
    }))
}

/// Returns the workers that are draining or superseded, and that no segment lists as a holder.
fn emptied_leavers(view: &View) -> BTreeSet<Id> {
    let mut leavers = BTreeSet::new();
    for (&id, member) in &view.overview.roster.members {
        if member.is_draining() || (member.is_serving() && view.overview.superseded.contains(&id)) {
            leavers.insert(id);
        }
    }
    for holder in view.segments.values().flat_map(|segment| &segment.holders) {
        // There is seldom a leaver, and there may be millions of holders.
        if leavers.is_empty() {
            break;
        }
        leavers.remove(&holder.worker);
    }
    leavers
}

/// Returns the oldest roster from which some intent may still have copies on a worker, or need it as a witness.
fn oldest_needed_roster_version(view: &View) -> Option<u64> {
    let intents = view.intents.values();
    let unfinished =
        intents.filter(|intent| !matches!(intent.phase, Phase::Committed(_)) || intent.unheard_receipt().is_some());
    unfinished.map(|intent| intent.roster_version).min()
}

fn forget_oldest_removals(roster: &mut Roster) {
    let mut removed: Vec<_> = roster.members.keys().copied().filter(|id| roster.members[id].is_removed()).collect();
    // A removed worker's service holds the version of the roster that removed it.
    removed.sort_by_key(|id| roster.members[id].service);
    for id in removed.iter().rev().skip(REMEMBERED_REMOVALS) {
        roster.members.remove(id);
    }
}

/// Returns the transaction that deletes retirements which no worker will ever carry out, if there are any.
pub fn delete_retirements_of_departed(view: &View) -> Option<Txn> {
    let overview = &view.overview;
    let has_departed =
        |worker: Id| !overview.is_up(worker) && overview.roster.members.get(&worker).is_none_or(Member::is_removed);
    let mut txn = Txn::unless_frozen();
    for key in view.retirements.keys().filter(|key| has_departed(key.worker)).take(MOST_OPS) {
        txn = txn.write(&keys::retirement(key.worker, key.id), None);
    }
    (!txn.writes.is_empty()).then_some(txn)
}
