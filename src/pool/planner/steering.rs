//! Decides when to plan again, and keeps enough lanes at work on the plan.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::STALLED_AFTER;
use super::board::{Board, lane};
use super::jobs::{Hints, jobs};
use crate::pool::plan::Standing;
use crate::pool::records::Id;
use crate::pool::settings::{Mode, Settings};
use crate::pool::view::{Overview, View};
use crate::pool::world::{RENEW_EVERY, World};

/// Workers are often started together. Balancing after each would move the same bytes twice.
const SETTLE_FOR: Duration = Duration::from_millis(1500);
const MOST_LANES: usize = 256;

/// What a plan rests on, besides the records.
#[derive(Default, PartialEq)]
struct Basis {
    workers: Vec<(Id, Standing)>,
    /// 0 if the plan is void.
    roster_version: u64,
    settings: Settings,
    shunned: BTreeSet<Id>,
    is_unsettled: bool,
}

pub struct Steering {
    pub board: Rc<RefCell<Board>>,
    lanes: JoinSet<()>,
    basis: Basis,
    /// The records have changed since the plan.
    has_news: bool,
    pub planned_at: Instant,
    /// Planning takes at most a tenth of the time.
    next_plan: Instant,
    last_join: Instant,
    /// As of the plan.
    pub tables_short_of_copies: u64,
    pub tables_unreadable: u64,
}

impl Steering {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            board: Rc::default(),
            lanes: JoinSet::new(),
            basis: Basis::default(),
            has_news: true,
            planned_at: now,
            next_plan: now,
            last_join: now,
            tables_short_of_copies: 0,
            tables_unreadable: 0,
        }
    }

    /// Whether something is to be moved, or would be if its target had not just failed.
    pub fn has_work(&self) -> bool {
        !self.board.borrow().is_idle() || !self.basis.shunned.is_empty()
    }

    /// Whether every worker of this roster has been given its share.
    pub fn is_balanced(&self, overview: &Overview) -> bool {
        let Basis { roster_version, settings, is_unsettled, .. } = &self.basis;
        !self.has_work()
            && !is_unsettled
            && *roster_version == overview.roster.version
            && settings.scale_up != Mode::Off
    }

    /// Resolves when the last move of the plan has ended, and never if none is under way.
    pub async fn moves_end(&mut self) {
        let had_moves = !self.board.borrow().running.is_empty();
        while self.lanes.join_next().await.is_some() {}
        if !had_moves || !self.board.borrow().is_idle() {
            std::future::pending().await
        }
    }

    pub fn steer(&mut self, world: &(impl World + Clone + 'static), view: &View, has_changed: bool, is_stalled: bool) {
        let overview = &view.overview;
        let is_halted = overview.freeze.is_some() || overview.settings.is_paused;
        let limit = overview.settings.rebalance_limit.filter(|_| overview.suspending_move().is_none() || is_stalled);
        if is_halted || limit != self.board.borrow().limit {
            self.stop_moves();
        }
        self.board.borrow_mut().overview.clone_from(overview);
        self.board.borrow_mut().limit = limit;

        self.has_news |= has_changed;
        let basis = self.survey(overview);
        if self.is_plan_due(&basis) {
            self.plan(view, basis);
        }
        while self.lanes.try_join_next().is_some() {}
        let wanted = if is_halted { 0 } else { self.board.borrow().lanes_wanted().min(MOST_LANES) };
        while self.lanes.len() < wanted {
            self.lanes.spawn_local(lane(world.clone(), self.board.clone()));
        }
    }

    fn stop_moves(&mut self) {
        self.lanes = JoinSet::new();
        if !std::mem::take(&mut self.board.borrow_mut().running).is_empty() {
            self.basis.roster_version = 0;
        }
    }

    fn survey(&mut self, overview: &Overview) -> Basis {
        let workers: Vec<_> = overview.roster.members.keys().map(|id| (*id, overview.standing(*id))).collect();
        let is_new = |id: &Id| self.basis.workers.binary_search_by_key(id, |known| known.0).is_err();
        if workers.iter().any(|(id, standing)| *standing == Standing::Active && is_new(id)) {
            self.last_join = Instant::now();
        }
        Basis {
            workers,
            roster_version: overview.roster.version,
            settings: overview.settings.clone(),
            shunned: self.board.borrow().shunned(),
            is_unsettled: self.last_join.elapsed() < SETTLE_FOR,
        }
    }

    fn is_plan_due(&self, basis: &Basis) -> bool {
        // Free space changes without notice, and damage must not wait behind a long balance.
        let life = if self.has_news || self.tables_short_of_copies > 0 { 2 * RENEW_EVERY } else { STALLED_AFTER };
        let is_outdated = *basis != self.basis || self.planned_at.elapsed() > life;
        (is_outdated || (self.has_news && self.board.borrow().is_idle())) && Instant::now() >= self.next_plan
    }

    fn plan(&mut self, view: &View, basis: Basis) {
        let (began, board) = (Instant::now(), &mut *self.board.borrow_mut());
        let under_way = board.running.values().map(|(jobs, _)| jobs).chain(&board.finished).flat_map(|jobs| &**jobs);
        let hints =
            Hints { under_way: under_way.collect(), shunned: basis.shunned.clone(), is_unsettled: basis.is_unsettled };
        let planned = jobs(view, &view.overview, &hints);
        board.post(planned);

        (self.tables_short_of_copies, self.tables_unreadable) = (0, 0);
        for head in view.heads.values() {
            let failures = view.failures_survivable(head);
            self.tables_short_of_copies += u64::from(failures < head.copies.into());
            self.tables_unreadable += u64::from(failures < 0);
        }
        (self.basis, self.has_news) = (basis, !board.finished.is_empty());
        (self.planned_at, self.next_plan) = (Instant::now(), began + 10 * began.elapsed());
    }
}
