//! The planner's report: how fast data moves, and whether it has stalled.

use tokio::time::Instant;

use super::STALLED_AFTER;
use super::steering::Steering;
use crate::pool::records::{Progress, Service};
use crate::pool::view::View;
use crate::telemetry::Rate;

pub struct Gauge {
    pub progress: Progress,
    rate: Rate,
    /// When bytes last moved or none had to, and how many had been fetched then.
    last_flow: (Instant, u64),
}

impl Gauge {
    pub fn new() -> Self {
        Self { progress: Progress::default(), rate: Rate::default(), last_flow: (Instant::now(), 0) }
    }

    pub fn measure(&mut self, view: &View, steering: &Steering) {
        let (overview, now) = (&view.overview, Instant::now());
        let is_draining = overview.roster.members.values().any(|member| matches!(member.service, Service::Draining(_)));
        let is_pending = (steering.has_work() || is_draining) && !overview.settings.is_paused;
        let board = &mut *steering.board.borrow_mut();
        if board.fetched_bytes != self.last_flow.1 || !is_pending {
            self.last_flow = (now, board.fetched_bytes);
            board.last_fault.take_if(|_| !is_pending);
        }
        let rate = self.rate.per_second(now.into_std(), board.fetched_bytes);
        self.rate.sample(now.into_std(), board.fetched_bytes);

        let staying = overview.roster.members.iter().filter(|(_, member)| !member.is_removed());
        let (up, down): (Vec<_>, Vec<_>) = staying.partition(|(id, _)| overview.is_up(**id));
        let waiting = "it waits for a command that is still running, a worker that is down, or free space";
        self.progress = Progress {
            workers_up: up.len() as u64,
            workers_down: down.len() as u64,
            tables: view.heads.len() as u64,
            tables_short_of_copies: steering.tables_short_of_copies,
            tables_unreadable: steering.tables_unreadable,
            bytes_moved: overview.bytes_moved,
            bytes_left: board.bytes_left(),
            bytes_per_second: if is_pending && rate > 0 { rate } else { self.progress.bytes_per_second },
            stall: (now - self.last_flow.0 >= STALLED_AFTER)
                .then(|| board.last_fault.clone().unwrap_or(waiting.into())),
        };
    }
}
