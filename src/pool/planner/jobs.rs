//! Turns the catalogue into the pure planner's numbers, and its moves back into names.

use std::collections::{BTreeMap, BTreeSet};

use crate::pool::plan::{self, Reason, Standing};
use crate::pool::records::{Id, SegmentId};
use crate::pool::settings::{Mode, Policy, TableName};
use crate::pool::view::{Overview, View};

#[derive(Clone, Debug)]
pub struct Job {
    pub reason: Reason,
    pub segment: SegmentId,
    pub table: TableName,
    /// How many its table's head lists.
    pub parts: usize,
    /// To be copied.
    pub bytes: u64,
    pub to: Option<Id>,
    pub from: Option<Id>,
}

/// What only the running planner knows.
#[derive(Default)]
pub struct Hints<'a> {
    /// These count as done, whether or not the view shows them yet.
    pub under_way: Vec<&'a Job>,
    /// Targets that have just failed.
    pub shunned: BTreeSet<Id>,
    /// More workers may be about to join.
    pub is_unsettled: bool,
}

/// `overview` is the view's own, or a supposed one.
pub fn jobs(view: &View, overview: &Overview, hints: &Hints<'_>) -> Vec<Job> {
    // The last place is for holders that the roster no longer lists.
    let ids: Vec<_> = overview.roster.members.keys().copied().collect();
    let number = |id: Id| ids.binary_search(&id).unwrap_or(ids.len());
    let mut zones = BTreeMap::new();
    let mut workers: Vec<_> = overview
        .roster
        .members
        .iter()
        .enumerate()
        .map(|(number, (id, member))| plan::WorkerLoad {
            zone: member.zone.as_ref().map_or(number, |zone| *zones.entry(zone).or_insert(number)),
            weight: member.weight,
            standing: overview.standing(*id),
            free_bytes: overview
                .alive
                .get(id)
                .filter(|_| !hints.shunned.contains(id))
                .map_or(0, |alive| alive.free_bytes),
        })
        .collect();
    workers.push(plan::WorkerLoad { zone: ids.len(), weight: 0.0, standing: Standing::Lost, free_bytes: 0 });
    let mut under_way: BTreeMap<_, Vec<_>> = BTreeMap::new();
    hints.under_way.iter().for_each(|job| under_way.entry(job.segment).or_default().push(job));
    let may_balance = overview.settings.scale_up != Mode::Off && !hints.is_unsettled;

    let live: Vec<_> = view.live_segments().collect();
    let segments: Vec<_> = live
        .iter()
        .map(|(head, id, segment)| {
            let mut holders: Vec<_> = segment
                .holders
                .iter()
                .filter(|holder| !holder.is_damaged)
                .map(|holder| number(holder.worker))
                .collect();
            for job in under_way.get(id).into_iter().flatten() {
                holders.retain(|&holder| Some(holder) != job.from.map(number));
                holders.extend(job.to.map(number));
            }
            holders.sort_unstable();
            holders.dedup();
            plan::Segment {
                bytes: segment.contents.stored_bytes.min(u32::MAX.into()),
                holders_wanted: head.holders_wanted(),
                has_junk: holders.len() < segment.holders.len(),
                holders,
                may_balance: may_balance
                    && !under_way.contains_key(id)
                    && overview.settings.policy(&head.name, head.policy) == Policy::Rebalance,
            }
        })
        .collect();
    let job = |plan::Move { reason, segment, to, from }| {
        let ((head, id, _), bytes) = (live[segment], to.map_or(0, |_| segments[segment].bytes));
        Job {
            reason,
            segment: id,
            table: head.name.clone(),
            parts: head.parts.len(),
            bytes,
            to: to.map(|to| ids[to]),
            from: from.map(|from| ids[from]),
        }
    };
    plan::plan(&workers, &segments)
        .into_iter()
        .map(job)
        .filter(|job| job.to.is_some() || !under_way.contains_key(&job.segment))
        .collect()
}
