//! The one elected worker that moves data and cleans up. Two at once would waste effort and harm
//! nothing, because every change is guarded by the records that it rests on.

mod board;
mod cleanup;
pub mod jobs;
mod merge;
mod mover;
mod roll;
pub mod scrub;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use board::Board;
use cleanup::Cleanup;
use jobs::{Hints, jobs};
use merge::Merge;

use super::catalogue::{Lease, Request, Txn, keys};
use super::plan::Standing;
use super::records::{Id, Member, Progress, Service};
use super::settings::{Mode, Settings};
use super::view::View;
use super::world::{RENEW_EVERY, World, leased};
use crate::telemetry::Rate;

const TICK: Duration = Duration::from_millis(200);
/// Workers are often started together. Balancing after each would move the same bytes twice.
const SETTLE_FOR: Duration = Duration::from_millis(1500);
pub const STALLED_AFTER: Duration = Duration::from_secs(30);
const MOST_LANES: usize = 256;
const MOST_CLEANUPS: usize = 16;
/// etcd keeps every revision until it is compacted. An idle pool leaves it alone.
const COMPACT_EVERY: (Duration, i64) = (Duration::from_secs(120), 1000);

/// Stands for election until `stop` resolves, and plans while elected.
pub async fn campaign<W: World + Clone + 'static>(world: W, me: Id, stop: impl Future<Output = ()>) {
    let mut stop = std::pin::pin!(stop);
    loop {
        // The post may still be held by this worker's own last run.
        if let Ok(holder) = world.get(&keys::planner()).await
            && holder.is_none_or(|holder| holder == me)
        {
            let term = leased(&world, async |lease| {
                let mut planner = Planner::new(world.clone(), me, lease);
                tokio::select! {
                 biased;
                 () = &mut stop => Ok(true),
                 ended = planner.serve(holder) => ended.map(|()| false),
                }
            });
            if term.await.unwrap_or(false) {
                return;
            }
        }
        tokio::select! {
         biased;
         () = &mut stop => return,
         () = sleep(RENEW_EVERY) => {}
        }
    }
}

/// What a plan rests on, besides the records.
#[derive(Default, PartialEq)]
struct Basis {
    workers: Vec<(Id, Standing)>,
    roster_version: u64,
    settings: Settings,
    shunned: BTreeSet<Id>,
    is_unsettled: bool,
}

struct Planner<W> {
    world: W,
    me: Id,
    lease: Lease,
    view: View,
    board: Rc<RefCell<Board>>,
    turn: Rc<tokio::sync::Mutex<()>>,
    lanes: JoinSet<()>,
    /// Cleanups and merges by their intent, and scrubs by their worker.
    chores: (JoinSet<()>, BTreeMap<Id, AbortHandle>),
    merging: Option<Id>,
    basis: Basis,
    has_news: bool,
    /// Planning takes at most a tenth of the time.
    next_plan: Instant,
    planned_at: Instant,
    last_join: Instant,
    last_roll: Instant,
    last_flow: (Instant, u64),
    rate: Rate,
    progress: Progress,
    scrubbed: BTreeMap<Id, SystemTime>,
    compactable: (Instant, i64),
}

impl<W: World + Clone + 'static> Planner<W> {
    fn new(world: W, me: Id, lease: Lease) -> Self {
        let (now, (view, board, turn, lanes, chores, basis, rate, progress, scrubbed)) =
            (Instant::now(), Default::default());
        Self {
            world,
            me,
            lease,
            view,
            board,
            turn,
            lanes,
            chores,
            merging: None,
            basis,
            has_news: true,
            next_plan: now,
            planned_at: now,
            last_join: now,
            last_roll: now,
            last_flow: (now, 0),
            rate,
            progress,
            scrubbed,
            compactable: (now, 0),
        }
    }

    fn is_eligible(&self) -> bool {
        self.view.overview.roster.members.get(&self.me).is_some_and(|member| !member.is_removed())
    }

    /// Returns when the post is lost.
    async fn serve(&mut self, holder: Option<Id>) -> Result<()> {
        self.view.overview = super::view::Overview::read(&self.world).await?;
        let claim =
            Txn::default().expect(&keys::planner(), holder.as_ref()).put_leased(&keys::planner(), &self.me, self.lease);
        if !self.is_eligible() || !self.world.attempt(claim).await? {
            return Ok(());
        }
        loop {
            let next = Instant::now() + TICK;
            // Whatever ends after this may be missing from the view.
            self.board.borrow_mut().finished.clear();
            if let Ok(has_changed) = self.view.refresh(&self.world).await {
                if self.view.overview.planner != Some(self.me) || !self.is_eligible() {
                    return Ok(());
                }
                self.has_news |= has_changed;
                self.steer();
                // Each of these is tried again at the next tick.
                let _ = self.keep_books().await;
            }
            tokio::time::sleep_until(next).await;
        }
    }

    fn steer(&mut self) {
        let (overview, board) = (&self.view.overview, &mut *self.board.borrow_mut());
        let is_halted = overview.freeze.is_some() || overview.settings.is_paused;
        let limit = overview
            .settings
            .rebalance_limit
            .filter(|_| overview.suspending_move().is_none() || self.progress.stall.is_some());
        if is_halted || limit != board.limit {
            self.lanes = JoinSet::new();
            if !std::mem::take(&mut board.running).is_empty() {
                self.basis.roster_version = 0;
            }
        }
        (board.overview, board.limit) = (overview.clone(), limit);

        let workers: Vec<_> = overview.roster.members.keys().map(|id| (*id, overview.standing(*id))).collect();
        if workers.iter().any(|worker| {
            worker.1 == Standing::Active && self.basis.workers.binary_search_by_key(&worker.0, |known| known.0).is_err()
        }) {
            self.last_join = Instant::now();
        }
        let basis = Basis {
            workers,
            roster_version: overview.roster.version,
            settings: overview.settings.clone(),
            shunned: board.shunned(),
            is_unsettled: self.last_join.elapsed() < SETTLE_FOR,
        };
        // Free space changes without notice, and damage must not wait behind a long balance.
        let is_stale = self.planned_at.elapsed() > 2 * RENEW_EVERY
            && (self.has_news || self.progress.tables_short_of_copies > 0)
            || self.planned_at.elapsed() > STALLED_AFTER;
        if (basis != self.basis || is_stale || (self.has_news && board.is_idle())) && Instant::now() >= self.next_plan {
            let began = Instant::now();
            let under_way =
                board.running.values().map(|(jobs, _)| jobs).chain(&board.finished).flat_map(|jobs| &**jobs).collect();
            let planned = jobs(
                &self.view,
                overview,
                &Hints { under_way, shunned: basis.shunned.clone(), is_unsettled: basis.is_unsettled },
            );
            board.post(planned);
            let survivable: Vec<_> = self
                .view
                .heads
                .values()
                .map(|head| (self.view.failures_survivable(head), i64::from(head.copies)))
                .collect();
            self.progress.tables_short_of_copies =
                survivable.iter().filter(|(failures, copies)| failures < copies).count() as u64;
            self.progress.tables_unreadable = survivable.iter().filter(|(failures, _)| *failures < 0).count() as u64;
            (self.basis, self.has_news, self.planned_at, self.next_plan) =
                (basis, !board.finished.is_empty(), Instant::now(), began + 10 * began.elapsed());
        }
        while self.lanes.try_join_next().is_some() {}
        while !is_halted && self.lanes.len() < board.lanes_wanted().min(MOST_LANES) {
            self.lanes.spawn_local(board::lane(self.world.clone(), self.board.clone(), self.turn.clone()));
        }
    }

    fn start_chore(&mut self, id: Id, chore: impl AsyncFnOnce(&W) -> Result<()> + 'static) {
        let world = self.world.clone();
        let handle = self.chores.0.spawn_local(async move {
            // Its place stays taken for a while, so that what keeps failing is not tried in a tight loop.
            if chore(&world).await.is_err() {
                sleep(RENEW_EVERY).await;
            }
        });
        self.chores.1.insert(id, handle);
    }

    fn start_chores(&mut self) {
        while self.chores.0.try_join_next().is_some() {}
        self.chores.1.retain(|_, handle| !handle.is_finished());
        let is_at_work = |id: &Id| self.chores.1.contains_key(id) || self.board.borrow().running.contains_key(id);
        let idle = self.view.intents.iter().filter(|(id, _)| !is_at_work(id));
        let due: Vec<_> = idle
            .filter_map(|(id, intent)| Some((*id, Cleanup::due(&self.view, *id, intent)?)))
            .take(
                MOST_CLEANUPS
                    .saturating_sub(self.chores.1.keys().filter(|id| self.view.intents.contains_key(id)).count()),
            )
            .collect();
        due.into_iter().for_each(|(id, cleanup)| self.start_chore(id, async |world| cleanup.run(world).await));

        // One at a time, and starting from a random table, so that one which fails blocks no other.
        let id = self.world.fresh_id();
        if !self.view.overview.settings.is_paused
            && self.merging.is_none_or(|last| !self.chores.1.contains_key(&last))
            && self.planned_at.elapsed() < TICK
        {
            let heads = self.view.heads.values();
            let start = u128::from_le_bytes(id.0) as usize % heads.len().max(1);
            if let Some(merge) =
                heads.clone().skip(start).chain(heads.take(start)).find_map(|head| Merge::due(&self.view, head))
            {
                self.merging = Some(id);
                self.start_chore(id, async move |world| merge.run(world, id).await);
            }
        }
    }

    fn start_scrubs(&mut self) {
        let (now, overview) = (SystemTime::now(), &self.view.overview);
        let mut windows = BTreeMap::new();
        for (id, member) in overview.active().filter(|(id, _)| !self.chores.1.contains_key(id)) {
            let (since, Some(period)) = (self.scrubbed.entry(id).or_insert(now), member.scrub_every) else { continue };
            if now.duration_since(*since).is_ok_and(|gap| gap >= (period / 100).clamp(RENEW_EVERY, STALLED_AFTER)) {
                windows.insert(id, (period, std::mem::replace(since, now)));
            }
        }
        if windows.is_empty() {
            return;
        }
        let is_due = |worker, copy: &_| {
            windows.get(&worker).is_some_and(|(period, since)| scrub::has_its_moment(copy, *period, *since, now))
        };
        for (worker, copies) in scrub::copies(&self.view, is_due) {
            if let Some(contact) = self.view.overview.roster.contact(worker) {
                self.start_chore(worker, async move |world| scrub::reread(world, &contact, &copies).await.map(drop));
            }
        }
    }

    fn measure(&mut self) {
        let (overview, board, now) = (&self.view.overview, &mut *self.board.borrow_mut(), Instant::now());
        let is_draining = overview.roster.members.values().any(|member| matches!(member.service, Service::Draining(_)));
        let is_pending =
            (!board.is_idle() || is_draining || !self.basis.shunned.is_empty()) && !overview.settings.is_paused;
        if board.fetched_bytes != self.last_flow.1 || !is_pending || overview.settings.is_paused {
            self.last_flow = (now, board.fetched_bytes);
            board.last_fault.take_if(|_| !is_pending);
        }
        let rate = self.rate.per_second(now.into_std(), board.fetched_bytes);
        self.rate.sample(now.into_std(), board.fetched_bytes);
        let staying = overview.roster.members.iter().filter(|(_, member)| !Member::is_removed(member));
        let (up, down): (Vec<_>, Vec<_>) = staying.partition(|(id, _)| overview.is_up(**id));
        let waiting = "it waits for a command that is still running, a worker that is down, or free space";
        self.progress = Progress {
            workers_up: up.len() as u64,
            workers_down: down.len() as u64,
            tables: self.view.heads.len() as u64,
            bytes_moved: overview.bytes_moved,
            bytes_left: board.bytes_left(),
            bytes_per_second: if is_pending && rate > 0 { rate } else { self.progress.bytes_per_second },
            stall: (now - self.last_flow.0 >= STALLED_AFTER)
                .then(|| board.last_fault.clone().unwrap_or(waiting.into())),
            ..self.progress.clone()
        };
    }

    async fn keep_books(&mut self) -> Result<()> {
        let elapsed = self.last_roll.elapsed();
        if self.view.overview.freeze.is_none() {
            self.start_chores();
            let is_balanced = self.board.borrow().is_idle()
                && !self.basis.is_unsettled
                && self.basis.shunned.is_empty()
                && self.basis.roster_version == self.view.overview.roster.version
                && self.basis.settings.scale_up != Mode::Off;
            for txn in [roll::promotions(&self.view, is_balanced), roll::dead_letters(&self.view)].into_iter().flatten()
            {
                self.world.attempt(txn).await?;
            }
        }
        if elapsed < RENEW_EVERY {
            return Ok(());
        }
        self.last_roll = Instant::now();
        self.start_scrubs();
        self.measure();
        let overview = &self.view.overview;
        // Time in which the catalogue was out of reach counts against nobody.
        let downtimes = roll::downtimes(overview, elapsed.min(2 * RENEW_EVERY));
        if downtimes != overview.downtimes || overview.progress.as_ref() != Some(&self.progress) {
            let txn = Txn::default().put(&keys::downtimes(), &downtimes).put_leased(
                &keys::progress(),
                &self.progress,
                self.lease,
            );
            self.world.attempt(txn.expect(&keys::planner(), Some(&self.me))).await?;
        }
        if self.compactable.0.elapsed() > COMPACT_EVERY.0
            && (overview.revision - self.compactable.1).abs() > COMPACT_EVERY.1
        {
            let (_, revision) = std::mem::replace(&mut self.compactable, (Instant::now(), overview.revision));
            if (1..overview.revision).contains(&revision) {
                self.world.catalogue(Request::Compact(revision)).await?;
            }
        }
        Ok(())
    }
}
