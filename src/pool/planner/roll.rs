//! The planner's account of the workers: who has been down for how long, and who has settled or left.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::pool::catalogue::{MOST_OPS, Txn, keys};
use crate::pool::records::{Downtime, Id, Member, Phase, Service};
use crate::pool::view::{Overview, View};

/// Downtime is forgiven at this fraction of the rate at which it is earned.
const FORGIVENESS: u32 = 10;
/// One long outage does not make a worker unreliable.
const FLAPPING_OUTAGES: u32 = 3;
const REMEMBERED_REMOVALS: usize = 1000;

pub fn downtimes(overview: &Overview, elapsed: Duration) -> BTreeMap<Id, Downtime> {
    let limit = overview.settings.repair_after;
    let advance = |(id, _): (&Id, _)| {
        let (before, is_down) = (overview.downtimes.get(id).copied().unwrap_or_default(), !overview.is_up(*id));
        let sum = match (before.is_down, is_down) {
            (true, true) => before.sum.saturating_add(elapsed),
            (false, false) => before.sum.saturating_sub(elapsed / FORGIVENESS),
            _ => before.sum,
        }
        .min(limit);
        let outages = before.outages.saturating_add((is_down && !before.is_down).into());
        let is_flapping =
            outages >= FLAPPING_OUTAGES && !sum.is_zero() && (sum >= limit || (before.is_flapping && sum > limit / 2));
        (is_down || !sum.is_zero()).then_some((*id, Downtime { sum, outages, is_down, is_flapping }))
    };
    overview.roster.members.iter().filter(|(_, member)| member.is_serving()).filter_map(advance).collect()
}

/// The change to the roster that is due, if one is.
pub fn promotions(view: &View, is_balanced: bool) -> Option<Txn> {
    let (overview, roster) = (&view.overview, &view.overview.roster);
    let is_going = |id: &Id, member: &Member| {
        matches!(member.service, Service::Draining(_)) || (member.is_serving() && overview.superseded.contains(id))
    };
    let mut empty: BTreeSet<_> =
        roster.members.iter().filter(|(id, member)| is_going(id, member)).map(|(id, _)| *id).collect();
    let mut holders = view.segments.values().flat_map(|segment| &segment.holders);
    while !empty.is_empty()
        && let Some(holder) = holders.next()
    {
        empty.remove(&holder.worker);
    }
    // An intent from before the drain may still be writing there, or count on it as a witness.
    let oldest_intent = view
        .intents
        .values()
        .filter(|intent| !matches!(intent.phase, Phase::Committed(_)) || intent.unheard().is_some())
        .map(|intent| intent.roster_version)
        .min();
    let next = |(id, member): (&Id, &Member)| match member.service {
        Service::Draining(since) if empty.contains(id) && oldest_intent.is_none_or(|oldest| oldest >= since) => {
            Some((*id, Service::Removed(roster.version.saturating_add(1))))
        }
        Service::New | Service::Settled if empty.contains(id) => {
            Some((*id, Service::Draining(roster.version.saturating_add(1))))
        }
        Service::New if is_balanced && overview.is_up(*id) => Some((*id, Service::Settled)),
        _ => None,
    };
    let changes: Vec<_> = roster.members.iter().filter_map(next).collect();
    (!changes.is_empty()).then(|| {
        roster.change(Txn::unless_frozen(), |roster| {
            for (id, service) in changes {
                roster.members.entry(id).and_modify(|member| member.service = service);
            }
            let mut removed: Vec<_> = roster
                .members
                .iter()
                .filter(|(_, member)| member.is_removed())
                .map(|(id, member)| (member.service, *id))
                .collect();
            removed.sort_unstable();
            removed.iter().rev().skip(REMEMBERED_REMOVALS).for_each(|(_, id)| drop(roster.members.remove(id)));
        })
    })
}

/// Deletes retirements that nobody will collect.
pub fn dead_letters(view: &View) -> Option<Txn> {
    let is_out = |worker: &Id| {
        !view.overview.is_up(*worker) && view.overview.roster.members.get(worker).is_none_or(Member::is_removed)
    };
    let letters = view.retirements.keys().filter(|(worker, _)| is_out(worker)).take(MOST_OPS);
    Some(letters.fold(Txn::unless_frozen(), |txn, (worker, id)| txn.write(&keys::retirement(*worker, *id), None)))
        .filter(|txn| !txn.writes.is_empty())
}
