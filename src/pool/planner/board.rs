//! The moves that are waiting and under way, and the lanes that take them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use super::jobs::Job;
use super::mover::{Batch, MOST_JOBS};
use crate::pool::plan::Reason;
use crate::pool::records::Id;
use crate::pool::settings::MOST_COPIES;
use crate::pool::view::Overview;
use crate::pool::world::World;

/// One is opened, one fetched and one committed.
const BATCHES_PER_TARGET: usize = 3;
/// Each batch costs etcd about eight requests, so on a fast link they grow until one takes this long.
const BATCH_TIME: Duration = Duration::from_secs(2);
const BATCH_BYTES: (u64, u64) = (32 << 20, 256 << 20);
/// The heads that one transaction compares.
const BATCH_PARTS: usize = 20_000;
/// A segment is fetched again from each of its holders until one has a sound copy.
const MOST_SOURCES: u64 = MOST_COPIES as u64 + 1;
const SHUN_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Board {
    pub overview: Overview,
    /// The rate in force.
    pub limit: Option<u64>,
    waiting: BTreeMap<(Reason, Option<Id>), VecDeque<Job>>,
    /// By intent, with the bytes that each has fetched.
    pub running: BTreeMap<Id, (Rc<[Job]>, u64)>,
    /// Batches that have ended, and that the view may not show yet.
    pub finished: Vec<Rc<[Job]>>,
    /// Targets whose latest batch failed.
    failed_at: BTreeMap<Option<Id>, Instant>,
    pub last_fault: Option<String>,
    pub fetched_bytes: u64,
    /// What each target's latest batch would have fetched in [`BATCH_TIME`].
    strides: BTreeMap<Option<Id>, u64>,
    turn: Rc<tokio::sync::Mutex<()>>,
}

impl Board {
    pub fn post(&mut self, jobs: Vec<Job>) {
        self.waiting.clear();
        jobs.into_iter().for_each(|job| self.waiting.entry((job.reason, job.to)).or_default().push_back(job));
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub fn bytes_left(&self) -> u64 {
        let running = self
            .running
            .values()
            .map(|(jobs, fetched)| jobs.iter().map(|job| job.bytes).sum::<u64>().saturating_sub(*fetched));
        self.waiting.values().flatten().map(|job| job.bytes).chain(running).sum()
    }

    pub fn lanes_wanted(&self) -> usize {
        if self.limit.is_some() {
            self.waiting.len().min(1)
        } else {
            BATCHES_PER_TARGET * self.waiting.len() + self.running.len()
        }
    }

    fn has_just_failed(&self, target: Option<Id>) -> bool {
        self.failed_at.get(&target).is_some_and(|then| then.elapsed() < SHUN_FOR)
    }

    pub fn shunned(&self) -> BTreeSet<Id> {
        self.failed_at.keys().filter(|target| self.has_just_failed(**target)).flatten().copied().collect()
    }

    /// The most urgent kind of job has the network to itself. Trims do not use it.
    fn take(&mut self) -> Option<Rc<[Job]>> {
        let open: Vec<_> = self.waiting.keys().copied().filter(|(_, target)| !self.has_just_failed(*target)).collect();
        let first = open.iter().map(|(reason, _)| *reason).find(|reason| *reason != Reason::Trim);
        let busy = |target: Option<Id>| self.running.values().filter(|(jobs, _)| jobs[0].to == target).count();
        let urgent = open.into_iter().filter(|(reason, target)| {
            (Some(*reason) == first || *reason == Reason::Trim) && busy(*target) < BATCHES_PER_TARGET
        });
        let key = urgent.min_by_key(|key| (busy(key.1), std::cmp::Reverse(self.waiting[key].len())))?;
        let (queue, mut batch) = (self.waiting.get_mut(&key)?, Vec::<Job>::new());
        let stride = self.strides.get(&key.1).copied().unwrap_or(0);
        let most_bytes = stride.clamp(BATCH_BYTES.0, BATCH_BYTES.1).min(self.limit.unwrap_or(u64::MAX));
        let (mut bytes, mut parts) = (0, 0);
        while batch.len() < MOST_JOBS
            && bytes < most_bytes
            && parts < BATCH_PARTS / 2
            && let Some(job) = queue.pop_front_if(|job| batch.iter().all(|other| other.segment != job.segment))
        {
            bytes += job.bytes;
            parts += if batch.iter().any(|other| other.table == job.table) { 0 } else { job.parts };
            batch.push(job);
        }
        self.waiting.retain(|_, queue| !queue.is_empty());
        Some(batch.into())
    }
}

/// Takes batches until there is none for it.
pub async fn lane(world: impl World, board: Rc<RefCell<Board>>) {
    let turn = board.borrow().turn.clone();
    loop {
        let Some(jobs) = board.borrow_mut().take() else { return };
        let (intent, began) = (world.fresh_id(), Instant::now());
        board.borrow_mut().running.insert(intent, (jobs.clone(), 0));
        let (overview, limit) = {
            let board = board.borrow();
            (board.overview.clone(), board.limit)
        };
        let on_progress = |bytes: u64| {
            let board = &mut *board.borrow_mut();
            // Bytes that keep arriving and keep being thrown away are no progress.
            if !board.failed_at.contains_key(&jobs[0].to) {
                board.fetched_bytes = board.fetched_bytes.saturating_add(bytes);
            }
            board.running.entry(intent).and_modify(|(_, fetched)| *fetched = fetched.saturating_add(bytes));
        };
        let outcome =
            Batch { world: &world, jobs: &jobs, bytes_per_second: limit, on_progress: &on_progress, turn: &turn }
                .carry_out(overview, intent)
                .await;
        let fetched = {
            let board = &mut *board.borrow_mut();
            if let Err(error) = outcome {
                board.failed_at.insert(jobs[0].to, Instant::now());
                let fault = format!("{error:#}");
                if board.last_fault.replace(fault.clone()).is_none_or(|last| last != fault) {
                    tracing::warn!("pool: a move failed, and will be planned again: {fault}");
                }
            } else {
                board.failed_at.remove(&jobs[0].to);
            }
            // The count is the target's word, and the pause below must stay finite.
            let believable_bytes = jobs.iter().map(|job| job.bytes).sum::<u64>() * MOST_SOURCES;
            let fetched = board.running.remove(&intent).map_or(0, |(_, fetched)| fetched).min(believable_bytes);
            board.strides.insert(jobs[0].to, (fetched as f64 * BATCH_TIME.div_duration_f64(began.elapsed())) as u64);
            board.finished.push(jobs);
            fetched
        };
        // Each segment's pacing starts with a little credit, which many small ones would add up.
        if let Some(limit) = limit {
            tokio::time::sleep_until(began + Duration::from_secs_f64(fetched as f64 / limit.max(1) as f64)).await;
        }
    }
}
