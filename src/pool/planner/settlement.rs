//! Decides which holders a batch of moves adds, and which it retires. This file touches nothing outside.
//!
//! Only here does a table's segment lose a holder whose copy is still there. The rule is that `COPIES`+1 workers which
//! stay must have confirmed their copies.

use std::collections::{BTreeMap, BTreeSet};

use super::moves::PlannedMove;
use crate::pool::commit::Draft;
use crate::pool::records::{Holder, Id, Retirement, Segment, WorkerCopy};
use crate::pool::view::Overview;

/// Each retiring worker takes one operation of the transaction. A later trim retires what does not fit.
const MOST_RETIRING_WORKERS: usize = 48;

/// Returns whether the holder is meant to keep its copy after the move.
pub fn should_stay(overview: &Overview, planned: &PlannedMove, holder: &Holder) -> bool {
    !holder.is_damaged && Some(holder.worker) != planned.from && overview.standing(holder.worker).keeps_copies()
}

pub struct Settlement<'a> {
    draft: &'a Draft,
    /// The copies that their workers have confirmed during this batch.
    sound: &'a BTreeSet<WorkerCopy>,
    /// The new copies that no segment's record has taken in so far.
    unlisted: BTreeSet<WorkerCopy>,
    retirements: BTreeMap<Id, Retirement>,
    pub moved_bytes: u64,
}

impl<'a> Settlement<'a> {
    pub fn new(draft: &'a Draft, new_copies: BTreeSet<WorkerCopy>, sound: &'a BTreeSet<WorkerCopy>) -> Self {
        Self { draft, sound, unlisted: new_copies, retirements: BTreeMap::new(), moved_bytes: 0 }
    }

    /// Returns the segment's record as the move leaves it.
    pub fn settle(&mut self, planned: &PlannedMove, old: &Segment, holders_wanted: usize) -> Segment {
        let mut segment = old.clone();
        self.add_new_holder(planned, &mut segment);
        // A move's other holders were only looked for, so a move that adds no verified copy may retire none.
        if planned.to.is_none() || segment.holders.len() > old.holders.len() {
            self.retire_surplus_holders(planned, &mut segment, holders_wanted);
        }
        segment
    }

    /// A new copy is listed only if it was fetched, and has the contents that the record states.
    fn add_new_holder(&mut self, planned: &PlannedMove, segment: &mut Segment) {
        let Some(target) = planned.to else { return };
        let holder = Holder::new(target, self.draft.id);
        if self.unlisted.remove(&segment.worker_copy(planned.segment, &holder)) {
            segment.holders.insert(0, holder);
            self.moved_bytes = self.moved_bytes.saturating_add(segment.contents.stored_bytes);
        }
    }

    /// Retires the holders that should not stay, and any second copy on one worker, if enough holders have confirmed.
    fn retire_surplus_holders(&mut self, planned: &PlannedMove, segment: &mut Segment, holders_wanted: usize) {
        let overview = &self.draft.overview;
        let mut confirmed_intent_by_worker = BTreeMap::new();
        for holder in &segment.holders {
            if should_stay(overview, planned, holder)
                && self.sound.contains(&segment.worker_copy(planned.segment, holder))
            {
                confirmed_intent_by_worker.entry(holder.worker).or_insert(holder.intent);
            }
        }
        if confirmed_intent_by_worker.len() < holders_wanted || self.retirements.len() >= MOST_RETIRING_WORKERS {
            return;
        }
        for holder in std::mem::take(&mut segment.holders) {
            let is_second_copy =
                confirmed_intent_by_worker.get(&holder.worker).is_some_and(|kept| *kept != holder.intent);
            if should_stay(overview, planned, &holder) && !is_second_copy {
                segment.holders.push(holder);
            } else {
                self.retire(segment.worker_copy(planned.segment, &holder));
            }
        }
        let sound_left = segment.worker_copies(planned.segment).filter(|copy| self.sound.contains(copy));
        let workers_left: BTreeSet<_> = sound_left.map(|copy| copy.worker).collect();
        assert!(workers_left.len() >= holders_wanted, "a retirement leaves COPIES+1 confirmed holders");
    }

    fn retire(&mut self, copy: WorkerCopy) {
        self.retirements.entry(copy.worker).or_default().copies.push(copy.name);
    }

    /// Returns each worker's retirement. New copies that no record took in are retired too, or they
    /// would stay for ever.
    pub fn into_retirements(mut self) -> BTreeMap<Id, Retirement> {
        for copy in std::mem::take(&mut self.unlisted) {
            self.retire(copy);
        }
        self.retirements
    }
}
