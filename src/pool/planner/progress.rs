//! Measures how fast data moves and whether it has stalled, for the planner's report. This file uses only the clock.

use std::time::Duration;

use tokio::time::Instant;

use super::scheduler::MoveScheduler;
use crate::pool::records::{Member, Progress};
use crate::pool::view::View;
use crate::telemetry::Rate;

/// Moves have stalled if no byte has been fetched for this long, although some should be.
pub const STALLED_AFTER: Duration = Duration::from_secs(30);
const UNEXPLAINED_STALL: &str = "it waits for a command that is still running, a worker that is down, or free space";

pub struct ProgressMeter {
    progress: Progress,
    rate: Rate,
    /// The latest measurement at which bytes had moved, or none had to.
    advanced_at: Instant,
    /// The queue's count of fetched bytes at that measurement.
    fetched_bytes: u64,
}

impl ProgressMeter {
    pub fn new() -> Self {
        Self { progress: Progress::default(), rate: Rate::default(), advanced_at: Instant::now(), fetched_bytes: 0 }
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn measure(&mut self, view: &View, scheduler: &MoveScheduler) {
        let overview = &view.overview;
        let now = Instant::now();
        let is_draining = overview.roster.members.values().any(Member::is_draining);
        let should_move = (scheduler.has_work() || is_draining) && !overview.settings.is_paused;

        let mut queue = scheduler.queue.borrow_mut();
        if queue.fetched_bytes != self.fetched_bytes || !should_move {
            self.advanced_at = now;
            self.fetched_bytes = queue.fetched_bytes;
        }
        if !should_move {
            queue.last_failure = None;
        }
        let has_stalled = now - self.advanced_at >= STALLED_AFTER;
        let rate = self.rate.per_second(now.into_std(), queue.fetched_bytes);
        self.rate.sample(now.into_std(), queue.fetched_bytes);

        let workers = overview.roster.members.iter().filter(|(_, member)| !member.is_removed());
        let workers_up = workers.clone().filter(|(id, _)| overview.is_up(**id)).count();
        self.progress = Progress {
            workers_up: workers_up as u64,
            workers_down: (workers.count() - workers_up) as u64,
            tables: view.heads.len() as u64,
            tables_short_of_copies: scheduler.table_health.short_of_copies,
            tables_unreadable: scheduler.table_health.unreadable,
            bytes_moved: overview.bytes_moved,
            bytes_left: queue.bytes_left(),
            // The last rate is kept when the moves end, because a removal estimates its time from it.
            bytes_per_second: if should_move && rate > 0 { rate } else { self.progress.bytes_per_second },
            stall: has_stalled.then(|| queue.last_failure.as_deref().unwrap_or(UNEXPLAINED_STALL).into()),
        };
    }
}
