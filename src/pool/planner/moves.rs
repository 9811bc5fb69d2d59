//! Turns the catalogue into the numbers that `pool::plan` works on, and its moves back into names.
//!
//! This file touches nothing outside, so commands use it too, to see what is left to move.

use std::collections::{BTreeMap, BTreeSet};

use crate::pool::plan::{Move, MoveReason, SegmentLoad, Standing, WorkerLoad, plan};
use crate::pool::records::{Id, SegmentId};
use crate::pool::settings::{Mode, Policy, TableName};
use crate::pool::view::{LiveSegment, Overview, View};

/// A [`Move`] in the catalogue's terms.
#[derive(Clone, Debug)]
pub struct PlannedMove {
    pub reason: MoveReason,
    pub segment: SegmentId,
    pub table: TableName,
    /// How many parts the table's head lists, as a measure of the head's size.
    pub table_parts: usize,
    /// The bytes to copy, which are 0 for a trim.
    pub bytes: u64,
    pub to: Option<Id>,
    pub from: Option<Id>,
}

/// What only the running planner knows.
#[derive(Default)]
pub struct PlanHints<'a> {
    /// Moves that count as done, whether or not the view shows them yet.
    pub under_way: Vec<&'a PlannedMove>,
    /// Workers that have just failed to take a batch, and so count as full.
    pub failed_targets: BTreeSet<Id>,
    /// Whether more workers may be about to join, so that balancing should wait.
    pub expects_more_workers: bool,
}

/// Numbers the workers in the roster's order. One more number stands for all holders that the roster no longer lists.
struct WorkerNumbers {
    ids: Vec<Id>,
}

impl WorkerNumbers {
    fn number(&self, worker: Id) -> usize {
        self.ids.binary_search(&worker).unwrap_or(self.ids.len())
    }
}

/// Returns the moves that the pool needs, the most urgent first. `overview` is the view's own, or a supposed one.
pub fn plan_moves(view: &View, overview: &Overview, hints: &PlanHints<'_>) -> Vec<PlannedMove> {
    let numbers = WorkerNumbers { ids: overview.roster.members.keys().copied().collect() };
    let mut under_way: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for &planned in &hints.under_way {
        under_way.entry(planned.segment).or_default().push(planned);
    }
    let may_pool_balance = overview.settings.scale_up != Mode::Off && !hints.expects_more_workers;

    let live: Vec<_> = view.live_segments().collect();
    let mut loads = Vec::with_capacity(live.len());
    for live in &live {
        let moves_under_way = under_way.get(&live.id).map_or(&[][..], Vec::as_slice);
        let holders = sound_holders(live, moves_under_way, &numbers);
        loads.push(SegmentLoad {
            bytes: live.segment.contents.stored_bytes.min(u32::MAX.into()),
            holders_wanted: live.head.holders_wanted(),
            has_useless_copies: holders.len() < live.segment.holders.len(),
            holders,
            may_balance: may_pool_balance
                && moves_under_way.is_empty()
                && overview.settings.policy(&live.head.name, live.head.policy) == Policy::Rebalance,
        });
    }

    let mut moves = Vec::new();
    for Move { reason, segment, to, from } in plan(&worker_loads(overview, hints), &loads) {
        let LiveSegment { head, id, .. } = live[segment];
        // A trim waits until the segment's moves have really ended.
        if to.is_none() && under_way.contains_key(&id) {
            continue;
        }
        moves.push(PlannedMove {
            reason,
            segment: id,
            table: head.name.clone(),
            table_parts: head.parts.len(),
            bytes: if to.is_some() { loads[segment].bytes } else { 0 },
            to: to.map(|number| numbers.ids[number]),
            from: from.map(|number| numbers.ids[number]),
        });
    }
    moves
}

/// Describes the workers in the order of [`WorkerNumbers`]. A zone has the number of its first worker.
fn worker_loads(overview: &Overview, hints: &PlanHints<'_>) -> Vec<WorkerLoad> {
    let mut zone_numbers = BTreeMap::new();
    let mut workers = Vec::new();
    for (number, (id, member)) in overview.roster.members.iter().enumerate() {
        let zone = match &member.zone {
            Some(zone) => *zone_numbers.entry(zone).or_insert(number),
            None => number,
        };
        let free_bytes = match overview.alive.get(id) {
            Some(alive) if !hints.failed_targets.contains(id) => alive.free_bytes,
            _ => 0,
        };
        workers.push(WorkerLoad { zone, weight: member.weight, standing: overview.standing(*id), free_bytes });
    }
    let unlisted = WorkerLoad { zone: workers.len(), weight: 0.0, standing: Standing::Lost, free_bytes: 0 };
    workers.push(unlisted);
    workers
}

/// Returns the workers that will have a sound copy once the moves under way are done, each once.
fn sound_holders(live: &LiveSegment<'_>, under_way: &[&PlannedMove], numbers: &WorkerNumbers) -> Vec<usize> {
    let sound = live.segment.holders.iter().filter(|holder| !holder.is_damaged);
    let mut holders: Vec<_> = sound.map(|holder| numbers.number(holder.worker)).collect();
    for planned in under_way {
        if let Some(from) = planned.from {
            holders.retain(|&holder| holder != numbers.number(from));
        }
        if let Some(to) = planned.to {
            holders.push(numbers.number(to));
        }
    }
    holders.sort_unstable();
    holders.dedup();
    holders
}
