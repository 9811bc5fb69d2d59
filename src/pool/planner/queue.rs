//! The moves that are waiting and under way, shared by the scheduler and the movers. This file uses only the clock.
//!
//! Moves are taken in batches that have one target. A batch of trims copies nothing, so its target is `None`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::batch::MOST_BATCH_MOVES;
use super::moves::PlannedMove;
use crate::pool::plan::MoveReason;
use crate::pool::records::Id;
use crate::pool::settings::MOST_COPIES;
use crate::pool::view::Overview;

/// A target stays busy with three batches: one being opened, one being fetched and one being committed.
const BATCHES_PER_TARGET: usize = 3;
/// Each batch costs etcd about eight requests, so on a fast link batches grow until one takes this long.
const BATCH_TIME: Duration = Duration::from_secs(2);
const FEWEST_BATCH_BYTES: u64 = 32 << 20;
const MOST_BATCH_BYTES: u64 = 256 << 20;
/// A batch is closed once its tables' heads list so many parts, because one transaction must compare those heads.
const FULL_BATCH_PARTS: usize = 10_000;
/// A segment may be fetched once from each of its holders, until one has a sound copy.
const MOST_FETCHES_PER_SEGMENT: u64 = MOST_COPIES as u64 + 1;
/// A target whose batch failed gets no other for this long.
const FAILED_TARGET_PAUSE: Duration = Duration::from_secs(3);

/// What the moves of a batch have in common. Kinds sort by urgency.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BatchKind {
    reason: MoveReason,
    target: Option<Id>,
}

#[derive(Clone)]
pub struct TakenBatch {
    pub target: Option<Id>,
    pub moves: Rc<[PlannedMove]>,
}

impl TakenBatch {
    fn bytes(&self) -> u64 {
        self.moves.iter().map(|planned| planned.bytes).sum()
    }
}

struct RunningBatch {
    batch: TakenBatch,
    fetched_bytes: u64,
}

#[derive(Default)]
pub struct MoveQueue {
    /// The pool as of the planner's latest tick.
    pub overview: Overview,
    /// The limit that is in force for all moves together.
    pub bytes_per_second: Option<u64>,
    /// Batches commit one at a time, or they would overwrite each other's count of bytes moved.
    pub commit_lock: Rc<Mutex<()>>,
    /// Why the latest batch to fail did so.
    pub last_failure: Option<String>,
    /// The bytes that all batches have fetched, as a sign of progress.
    pub fetched_bytes: u64,
    waiting: BTreeMap<BatchKind, VecDeque<PlannedMove>>,
    /// The running batches, by their intents.
    running: BTreeMap<Id, RunningBatch>,
    /// The batches that have ended, and that the view may not show yet.
    finished: Vec<TakenBatch>,
    /// When each target's latest batch ended, if it failed.
    failed_at: BTreeMap<Option<Id>, Instant>,
    /// The bytes that each target would fetch in [`BATCH_TIME`], at the rate of its latest batch.
    bytes_per_batch_time: BTreeMap<Option<Id>, u64>,
}

impl MoveQueue {
    pub fn replace_waiting(&mut self, moves: Vec<PlannedMove>) {
        self.waiting.clear();
        for planned in moves {
            let kind = BatchKind { reason: planned.reason, target: planned.to };
            self.waiting.entry(kind).or_default().push_back(planned);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn is_running(&self, intent: Id) -> bool {
        self.running.contains_key(&intent)
    }

    pub fn has_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn forget_running(&mut self) {
        self.running.clear();
    }

    pub fn has_finished(&self) -> bool {
        !self.finished.is_empty()
    }

    pub fn forget_finished(&mut self) {
        self.finished.clear();
    }

    /// Returns the moves that were taken, and that the view may not show yet.
    pub fn moves_under_way(&self) -> impl Iterator<Item = &PlannedMove> {
        let batches = self.running.values().map(|running| &running.batch).chain(&self.finished);
        batches.flat_map(|batch| batch.moves.iter())
    }

    pub fn bytes_left(&self) -> u64 {
        let waiting = self.waiting.values().flatten().map(|planned| planned.bytes);
        let running = self.running.values().map(|running| running.batch.bytes().saturating_sub(running.fetched_bytes));
        waiting.chain(running).sum()
    }

    /// Under a limit there is one mover, because each mover would use the whole limit.
    pub fn movers_wanted(&self) -> usize {
        match self.bytes_per_second {
            Some(_) => self.waiting.len().min(1),
            None => BATCHES_PER_TARGET * self.waiting.len() + self.running.len(),
        }
    }

    fn has_just_failed(&self, target: Option<Id>) -> bool {
        self.failed_at.get(&target).is_some_and(|failed_at| failed_at.elapsed() < FAILED_TARGET_PAUSE)
    }

    /// Returns the workers that get no batch for now.
    pub fn failed_targets(&self) -> BTreeSet<Id> {
        self.failed_at.keys().flatten().copied().filter(|worker| self.has_just_failed(Some(*worker))).collect()
    }

    fn running_batches_for(&self, target: Option<Id>) -> usize {
        self.running.values().filter(|running| running.batch.target == target).count()
    }

    /// Chooses the least busy target, and then the longest queue.
    ///
    /// The most urgent reason has the network to itself. Trims do not use the network, and so need not wait.
    fn next_kind(&self) -> Option<BatchKind> {
        let open: Vec<_> = self.waiting.keys().copied().filter(|kind| !self.has_just_failed(kind.target)).collect();
        let most_urgent = open.iter().map(|kind| kind.reason).find(|reason| *reason != MoveReason::Trim);
        open.into_iter()
            .filter(|kind| Some(kind.reason) == most_urgent || kind.reason == MoveReason::Trim)
            .filter(|kind| self.running_batches_for(kind.target) < BATCHES_PER_TARGET)
            .min_by_key(|kind| (self.running_batches_for(kind.target), Reverse(self.waiting[kind].len())))
    }

    /// Returns the bytes at which a batch is closed. Under a limit, that is at most one second's worth.
    fn full_batch_bytes(&self, target: Option<Id>) -> u64 {
        let measured = self.bytes_per_batch_time.get(&target).copied().unwrap_or(0);
        let unlimited = measured.clamp(FEWEST_BATCH_BYTES, MOST_BATCH_BYTES);
        self.bytes_per_second.map_or(unlimited, |limit| limit.clamp(1, unlimited))
    }

    /// Takes the next batch off the waiting moves. The caller must [`Self::start`] it at once.
    pub fn take_batch(&mut self) -> Option<TakenBatch> {
        let kind = self.next_kind()?;
        let full_bytes = self.full_batch_bytes(kind.target);
        let waiting = self.waiting.get_mut(&kind)?;
        let mut moves = Vec::<PlannedMove>::new();
        let mut bytes = 0;
        let mut parts = 0;
        while moves.len() < MOST_BATCH_MOVES && bytes < full_bytes && parts < FULL_BATCH_PARTS {
            // One transaction can change a segment's record only once.
            let Some(next) = waiting.pop_front_if(|next| moves.iter().all(|taken| taken.segment != next.segment))
            else {
                break;
            };
            bytes += next.bytes;
            if moves.iter().all(|taken| taken.table != next.table) {
                parts += next.table_parts;
            }
            moves.push(next);
        }
        if waiting.is_empty() {
            self.waiting.remove(&kind);
        }
        Some(TakenBatch { target: kind.target, moves: moves.into() })
    }

    pub fn start(&mut self, intent: Id, batch: TakenBatch) {
        self.running.insert(intent, RunningBatch { batch, fetched_bytes: 0 });
    }

    pub fn note_fetched(&mut self, intent: Id, target: Option<Id>, bytes: u64) {
        // Bytes that keep arriving at a failing target, and keep being thrown away, are no progress.
        if !self.failed_at.contains_key(&target) {
            self.fetched_bytes = self.fetched_bytes.saturating_add(bytes);
        }
        if let Some(running) = self.running.get_mut(&intent) {
            running.fetched_bytes = running.fetched_bytes.saturating_add(bytes);
        }
    }

    /// Records how a batch ended, and returns the bytes that it fetched.
    pub fn finish(&mut self, intent: Id, batch: TakenBatch, outcome: Result<()>, elapsed: Duration) -> u64 {
        match outcome {
            Ok(()) => {
                self.failed_at.remove(&batch.target);
            }
            Err(error) => self.note_failure(batch.target, format!("{error:#}")),
        }
        // The count is only the target's word, and the mover's pause for it must stay finite.
        let reported_bytes = self.running.remove(&intent).map_or(0, |running| running.fetched_bytes);
        let fetched_bytes = reported_bytes.min(batch.bytes() * MOST_FETCHES_PER_SEGMENT);
        let bytes_per_batch_time = fetched_bytes as f64 * BATCH_TIME.div_duration_f64(elapsed);
        self.bytes_per_batch_time.insert(batch.target, bytes_per_batch_time as u64);
        self.finished.push(batch);
        fetched_bytes
    }

    fn note_failure(&mut self, target: Option<Id>, failure: String) {
        self.failed_at.insert(target, Instant::now());
        if self.last_failure.as_ref() != Some(&failure) {
            tracing::warn!("pool: a move failed, and will be planned again: {failure}");
        }
        self.last_failure = Some(failure);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::records::SegmentId;

    #[test]
    fn a_batch_has_a_move_even_if_the_catalogue_gives_a_limit_of_zero() {
        let mut queue = MoveQueue { bytes_per_second: Some(0), ..MoveQueue::default() };
        queue.replace_waiting(vec![PlannedMove {
            reason: MoveReason::Repair,
            segment: SegmentId::default(),
            table: "a.b".parse().unwrap(),
            table_parts: 1,
            bytes: 10,
            to: Some(Id::default()),
            from: None,
        }]);
        assert_eq!(queue.take_batch().unwrap().moves.len(), 1);
        assert!(queue.is_idle());
    }
}
