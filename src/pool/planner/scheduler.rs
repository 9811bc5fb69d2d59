//! Decides when to plan again, and keeps enough movers at work on the plan. This file uses the clock and starts tasks.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::mover::run_mover;
use super::moves::{PlanHints, plan_moves};
use super::queue::MoveQueue;
use crate::pool::plan::Standing;
use crate::pool::records::{Id, Progress};
use crate::pool::settings::{Mode, Settings};
use crate::pool::view::{Overview, View};
use crate::pool::world::World;

/// Balancing waits this long after a worker joins. Workers are often started together, and a balance after each would
/// move the same bytes twice.
const JOIN_GRACE: Duration = Duration::from_millis(1500);
/// A plan is renewed at least this often, because free space changes without notice.
const PLAN_LIFE: Duration = Duration::from_secs(30);
/// A plan is renewed sooner while records change or copies are missing, so that no repair waits behind a long balance.
const URGENT_PLAN_LIFE: Duration = Duration::from_secs(2);
/// Planning takes at most one part in so many of the planner's time.
const PLANNING_SHARE: u32 = 10;
const MOST_MOVERS: usize = 256;

/// What a plan rests on, besides the records.
#[derive(Default, PartialEq)]
struct PlanInputs {
    standings: BTreeMap<Id, Standing>,
    /// The version is set to 0, which no roster has, to make a plan void.
    roster_version: u64,
    settings: Settings,
    failed_targets: BTreeSet<Id>,
    expects_more_workers: bool,
}

/// The tables that lack copies, as of the latest plan.
#[derive(Clone, Copy, Default)]
pub struct TableHealth {
    pub short_of_copies: u64,
    pub unreadable: u64,
}

impl TableHealth {
    fn count(view: &View) -> Self {
        let mut health = Self::default();
        for head in view.heads.values() {
            let failures_survivable = view.failures_survivable(head);
            health.short_of_copies += u64::from(failures_survivable < head.copies.into());
            health.unreadable += u64::from(failures_survivable < 0);
        }
        health
    }
}

pub struct MoveScheduler {
    pub queue: Rc<RefCell<MoveQueue>>,
    pub table_health: TableHealth,
    movers: JoinSet<()>,
    /// The inputs of the latest plan.
    inputs: PlanInputs,
    /// Whether the records have changed since the latest plan.
    have_records_changed: bool,
    planned_at: Instant,
    earliest_next_plan: Instant,
    last_join_at: Instant,
}

impl MoveScheduler {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            queue: Rc::default(),
            table_health: TableHealth::default(),
            movers: JoinSet::new(),
            inputs: PlanInputs::default(),
            have_records_changed: true,
            planned_at: now,
            earliest_next_plan: now,
            last_join_at: now,
        }
    }

    pub fn plan_age(&self) -> Duration {
        self.planned_at.elapsed()
    }

    /// Returns whether a mover is at work under this intent.
    pub fn is_running(&self, intent: Id) -> bool {
        self.queue.borrow().is_running(intent)
    }

    /// Returns whether something is to be moved, or would be if its target had not just failed.
    pub fn has_work(&self) -> bool {
        let queue = self.queue.borrow();
        // The queue knows of a failure at once, and the inputs only from the next plan on.
        !queue.is_idle() || !queue.failed_targets().is_empty() || !self.inputs.failed_targets.is_empty()
    }

    /// Returns whether every worker of this roster has been given its share.
    pub fn is_balanced(&self, overview: &Overview) -> bool {
        !self.has_work()
            && !self.inputs.expects_more_workers
            && self.inputs.roster_version == overview.roster.version
            && self.inputs.settings.scale_up != Mode::Off
    }

    /// Resolves when the last move of the plan has ended, and never if none is under way.
    pub async fn last_move_ends(&mut self) {
        let had_moves = self.queue.borrow().has_running();
        while self.movers.join_next().await.is_some() {}
        if !had_moves || !self.queue.borrow().is_idle() {
            std::future::pending().await
        }
    }

    /// The view is about to show every batch that has ended so far. Only a batch that ends later may be
    /// missing from it.
    pub fn begin_refresh(&mut self) {
        self.queue.borrow_mut().forget_finished();
    }

    pub fn note_changed_records(&mut self) {
        self.have_records_changed = true;
    }

    /// Plans again if that is due, and starts or stops movers.
    pub fn schedule(&mut self, world: &(impl World + Clone + 'static), view: &View, progress: &Progress) {
        let overview = &view.overview;
        let is_halted = overview.freeze.is_some() || overview.settings.is_paused;
        // While table commands wait for a move, the move has no limit. A stall ends that wait.
        let are_commands_waiting = overview.suspending_move().is_some() && progress.stall.is_none();
        let bytes_per_second = if are_commands_waiting { None } else { overview.settings.rebalance_limit };
        if is_halted || bytes_per_second != self.queue.borrow().bytes_per_second {
            self.stop_movers();
        }
        self.queue.borrow_mut().overview.clone_from(overview);
        self.queue.borrow_mut().bytes_per_second = bytes_per_second;

        let inputs = self.present_inputs(overview);
        if self.is_plan_due(&inputs) {
            self.plan(view, inputs);
        }

        while self.movers.try_join_next().is_some() {}
        let movers_wanted = if is_halted { 0 } else { self.queue.borrow().movers_wanted().min(MOST_MOVERS) };
        while self.movers.len() < movers_wanted {
            self.movers.spawn_local(run_mover(world.clone(), self.queue.clone()));
        }
    }

    fn stop_movers(&mut self) {
        // Dropping the old set aborts its tasks.
        self.movers = JoinSet::new();
        let mut queue = self.queue.borrow_mut();
        if queue.has_running() {
            queue.forget_running();
            // The plan counted on those batches.
            self.inputs.roster_version = 0;
        }
    }

    fn present_inputs(&mut self, overview: &Overview) -> PlanInputs {
        let standings: BTreeMap<_, _> = overview.roster.members.keys().map(|&id| (id, overview.standing(id))).collect();
        let is_new = |id| !self.inputs.standings.contains_key(id);
        if standings.iter().any(|(id, standing)| *standing == Standing::Active && is_new(id)) {
            self.last_join_at = Instant::now();
        }
        PlanInputs {
            standings,
            roster_version: overview.roster.version,
            settings: overview.settings.clone(),
            failed_targets: self.queue.borrow().failed_targets(),
            expects_more_workers: self.last_join_at.elapsed() < JOIN_GRACE,
        }
    }

    fn is_plan_due(&self, inputs: &PlanInputs) -> bool {
        if Instant::now() < self.earliest_next_plan {
            return false;
        }
        let is_urgent = self.have_records_changed || self.table_health.short_of_copies > 0;
        let life = if is_urgent { URGENT_PLAN_LIFE } else { PLAN_LIFE };
        let may_have_new_work = self.have_records_changed && self.queue.borrow().is_idle();
        *inputs != self.inputs || self.plan_age() > life || may_have_new_work
    }

    fn plan(&mut self, view: &View, inputs: PlanInputs) {
        let began = Instant::now();
        let mut queue = self.queue.borrow_mut();
        let hints = PlanHints {
            under_way: queue.moves_under_way().collect(),
            failed_targets: inputs.failed_targets.clone(),
            expects_more_workers: inputs.expects_more_workers,
        };
        let moves = plan_moves(view, &view.overview, &hints);
        queue.replace_waiting(moves);

        self.table_health = TableHealth::count(view);
        self.inputs = inputs;
        // The plan only assumed that the finished batches had succeeded.
        self.have_records_changed = queue.has_finished();
        self.planned_at = Instant::now();
        self.earliest_next_plan = began + PLANNING_SHARE * began.elapsed();
    }
}
