//! The planner: the one elected worker that moves data and cleans up. It touches the catalogue, workers and the clock.
//!
//! Two planners at once would waste effort and harm nothing, because every change is guarded by the records on which it
//! rests. This file has the election and the planner's loop.
//!
//! | Files | Job |
//! |---|---|
//! | `moves`, `scheduler`, `queue` | Deciding which copies to move, when, and in which batches |
//! | `mover`, `batch`, `settlement` | Carrying out the moves |
//! | `maintenance`, with `cleanup`, `merge` and `scrub` | The work in the background that is not a move |
//! | `roster`, `progress`, `compaction` | Keeping the roster, the planner's report and etcd's history up to date |

mod batch;
mod cleanup;
mod compaction;
mod maintenance;
mod merge;
mod mover;
pub mod moves;
mod progress;
mod queue;
mod roster;
mod scheduler;
pub mod scrub;
mod settlement;

use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use compaction::Compactor;
use maintenance::Maintenance;
use progress::ProgressMeter;
pub use progress::STALLED_AFTER;
use scheduler::MoveScheduler;

use super::catalogue::{Lease, Txn, keys};
use super::records::Id;
use super::table_status::TableDesk;
use super::view::{Overview, View};
use super::world::{RENEW_EVERY, World, leased};

const TICK: Duration = Duration::from_millis(200);

/// Stands for election until `stop` resolves, and plans while elected. `wake` cuts the wait for the next tick short.
pub async fn campaign<W: World + Clone + 'static>(
    world: W,
    me: Id,
    wake: &Notify,
    desk: &TableDesk,
    stop: impl Future<Output = ()>,
) {
    let mut stop = pin!(stop);
    loop {
        // The post may still be held by this worker, from before a restart.
        if let Ok(incumbent) = world.get(&keys::planner()).await
            && incumbent.is_none_or(|incumbent| incumbent == me)
        {
            let has_stopped = leased(&world, async |lease| {
                let mut planner = Planner::new(world.clone(), me, lease);
                tokio::select! {
                    biased;
                    () = &mut stop => Ok(true),
                    ended = planner.serve(incumbent, wake, desk) => ended.map(|()| false),
                }
            });
            if let Ok(true) = has_stopped.await {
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

struct Planner<W> {
    world: W,
    me: Id,
    lease: Lease,
    view: View,
    scheduler: MoveScheduler,
    maintenance: Maintenance<W>,
    meter: ProgressMeter,
    compactor: Compactor,
    reported_at: Instant,
}

impl<W: World + Clone + 'static> Planner<W> {
    fn new(world: W, me: Id, lease: Lease) -> Self {
        Self {
            maintenance: Maintenance::new(world.clone()),
            world,
            me,
            lease,
            view: View::default(),
            scheduler: MoveScheduler::new(),
            meter: ProgressMeter::new(),
            compactor: Compactor::new(),
            reported_at: Instant::now(),
        }
    }

    fn is_eligible(&self, overview: &Overview) -> bool {
        overview.roster.members.get(&self.me).is_some_and(|member| !member.is_removed())
    }

    /// Returns whether this worker has become the planner.
    async fn take_post(&self, incumbent: Option<Id>) -> Result<bool> {
        if !self.is_eligible(&Overview::read(&self.world).await?) {
            return Ok(false);
        }
        let key = keys::planner();
        self.world.attempt(Txn::default().expect(&key, incumbent.as_ref()).put_leased(&key, &self.me, self.lease)).await
    }

    /// Plans until the post is lost.
    async fn serve(&mut self, incumbent: Option<Id>, wake: &Notify, desk: &TableDesk) -> Result<()> {
        if !self.take_post(incumbent).await? {
            return Ok(());
        }
        loop {
            let next_tick = Instant::now() + TICK;
            let askers = desk.take_waiting();
            self.scheduler.begin_refresh();
            if let Ok(have_records_changed) = self.view.refresh(&self.world).await {
                if self.view.overview.planner != Some(self.me) || !self.is_eligible(&self.view.overview) {
                    return Ok(());
                }
                for asker in askers {
                    let _ = asker.send(self.view.table_statuses());
                }
                if have_records_changed {
                    self.scheduler.note_changed_records();
                }
                self.scheduler.schedule(&self.world, &self.view, self.meter.progress());
                // Whatever fails here is tried again at the next tick.
                let _ = self.maintain().await;
                self.compactor.compact_if_due(&self.world, &self.view.overview, self.lease).await;
            }
            tokio::select! {
                biased;
                () = sleep_until(next_tick) => {}
                () = wake.notified() => {}
                () = self.scheduler.last_move_ends() => {}
            }
        }
    }

    /// Does a tick's work other than moves.
    async fn maintain(&mut self) -> Result<()> {
        let since_report = self.reported_at.elapsed();
        if self.view.overview.freeze.is_none() {
            self.start_cleanups_and_merge();
            if let Some(txn) = roster::advance_services(&self.view, self.scheduler.is_balanced(&self.view.overview)) {
                self.world.attempt(txn).await?;
            }
            if let Some(txn) = roster::delete_retirements_of_departed(&self.view) {
                self.world.attempt(txn).await?;
            }
        }
        if since_report < RENEW_EVERY {
            return Ok(());
        }
        self.maintenance.start_scrubs(&self.view);
        self.meter.measure(&self.view, &self.scheduler);
        self.reported_at = Instant::now();
        self.report(since_report).await
    }

    fn start_cleanups_and_merge(&mut self) {
        self.maintenance.start_cleanups(&self.view, |intent| self.scheduler.is_running(intent));
        // The search for a merge reads every table, so it is done only as often as planning.
        if self.scheduler.plan_age() < TICK && !self.view.overview.settings.is_paused {
            self.maintenance.start_merge(&self.view);
        }
    }

    /// Writes the workers' downtimes and the progress of the moves, if either has changed.
    async fn report(&self, since_report: Duration) -> Result<()> {
        let overview = &self.view.overview;
        let progress = self.meter.progress();
        // The time is capped, so that an outage of the catalogue counts against no worker.
        let downtimes = roster::advance_downtimes(overview, since_report.min(2 * RENEW_EVERY));
        if downtimes != overview.downtimes || overview.progress.as_ref() != Some(progress) {
            let txn = Txn::default()
                .expect(&keys::planner(), Some(&self.me))
                .put(&keys::downtimes(), &downtimes)
                .put_leased(&keys::progress(), progress, self.lease);
            self.world.attempt(txn).await?;
        }
        Ok(())
    }
}
