//! The one elected worker that moves data and cleans up. Two at once would waste effort and harm
//! nothing, because every change is guarded by the records that it rests on.

mod board;
mod chores;
mod cleanup;
mod gauge;
pub mod jobs;
mod merge;
mod mover;
mod roll;
pub mod scrub;
mod steering;

use std::time::Duration;

use anyhow::Result;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use chores::Chores;
use gauge::Gauge;
use steering::Steering;

use super::catalogue::{Lease, Txn, keys, requests::Compact};
use super::records::Id;
use super::view::{Overview, View};
use super::world::{RENEW_EVERY, World, leased};

const TICK: Duration = Duration::from_millis(200);
pub const STALLED_AFTER: Duration = Duration::from_secs(30);
/// etcd keeps every revision until it is compacted. An idle pool leaves it alone.
const COMPACT_EVERY: Duration = Duration::from_secs(120);
const FEWEST_COMPACTED_REVISIONS: u64 = 1000;

/// Stands for election until `stop` resolves, and plans while elected. `news` saves the wait for the next tick.
pub async fn campaign<W: World + Clone + 'static>(world: W, me: Id, news: &Notify, stop: impl Future<Output = ()>) {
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
                    ended = planner.serve(holder, news) => ended.map(|()| false),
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

struct Planner<W> {
    world: W,
    me: Id,
    lease: Lease,
    view: View,
    steering: Steering,
    chores: Chores<W>,
    gauge: Gauge,
    last_roll: Instant,
    /// When the history was last compacted, and the revision then.
    compacted: (Instant, i64),
}

impl<W: World + Clone + 'static> Planner<W> {
    fn new(world: W, me: Id, lease: Lease) -> Self {
        Self {
            chores: Chores::new(world.clone()),
            world,
            me,
            lease,
            view: View::default(),
            steering: Steering::new(),
            gauge: Gauge::new(),
            last_roll: Instant::now(),
            compacted: (Instant::now(), 0),
        }
    }

    fn is_eligible(&self, overview: &Overview) -> bool {
        overview.roster.members.get(&self.me).is_some_and(|member| !member.is_removed())
    }

    /// Returns when the post is lost.
    async fn serve(&mut self, holder: Option<Id>, news: &Notify) -> Result<()> {
        let claim =
            Txn::default().expect(&keys::planner(), holder.as_ref()).put_leased(&keys::planner(), &self.me, self.lease);
        if !self.is_eligible(&Overview::read(&self.world).await?) || !self.world.attempt(claim).await? {
            return Ok(());
        }
        loop {
            let next = Instant::now() + TICK;
            // Whatever ends after this may be missing from the view.
            self.steering.board.borrow_mut().finished.clear();
            if let Ok(has_changed) = self.view.refresh(&self.world).await {
                if self.view.overview.planner != Some(self.me) || !self.is_eligible(&self.view.overview) {
                    return Ok(());
                }
                self.steering.steer(&self.world, &self.view, has_changed, self.gauge.progress.stall.is_some());
                // Each of these is tried again at the next tick.
                let _ = self.keep_books().await;
                self.compact().await;
            }
            tokio::select! {
                biased;
                () = sleep_until(next) => {}
                () = news.notified() => {}
                () = self.steering.moves_end() => {}
            }
        }
    }

    async fn keep_books(&mut self) -> Result<()> {
        let (elapsed, Self { world, view, steering, chores, gauge, .. }) = (self.last_roll.elapsed(), &mut *self);
        let overview = &view.overview;
        if overview.freeze.is_none() {
            chores.start_cleanups(view, |intent| steering.board.borrow().running.contains_key(intent));
            if steering.planned_at.elapsed() < TICK && !overview.settings.is_paused {
                chores.start_merge(view);
            }
            for txn in
                [roll::promotions(view, steering.is_balanced(overview)), roll::dead_letters(view)].into_iter().flatten()
            {
                world.attempt(txn).await?;
            }
        }
        if elapsed < RENEW_EVERY {
            return Ok(());
        }
        chores.start_scrubs(view);
        gauge.measure(view, steering);
        self.last_roll = Instant::now();
        self.report(elapsed).await
    }

    async fn report(&self, elapsed: Duration) -> Result<()> {
        let (overview, progress) = (&self.view.overview, &self.gauge.progress);
        // Time in which the catalogue was out of reach counts against nobody.
        let downtimes = roll::downtimes(overview, elapsed.min(2 * RENEW_EVERY));
        if downtimes != overview.downtimes || overview.progress.as_ref() != Some(progress) {
            let txn =
                Txn::default().put(&keys::downtimes(), &downtimes).put_leased(&keys::progress(), progress, self.lease);
            self.world.attempt(txn.expect(&keys::planner(), Some(&self.me))).await?;
        }
        Ok(())
    }

    /// Only up to the revision of the last time, so that whoever follows the changes can catch up.
    async fn compact(&mut self) {
        let (compacted_at, old_revision) = self.compacted;
        let revision = self.view.overview.revision;
        if compacted_at.elapsed() <= COMPACT_EVERY || revision.abs_diff(old_revision) <= FEWEST_COMPACTED_REVISIONS {
            return;
        }
        self.compacted = (Instant::now(), revision);
        if !(1..revision).contains(&old_revision) {
            return;
        }
        let key = keys::compaction_refusal();
        let report = match self.world.catalogue(&Compact(old_revision)).await {
            Ok(_) if self.view.overview.compaction_refusal.is_none() => return,
            Ok(_) => Txn::default().write(&key, None),
            Err(error) => {
                let refusal = format!(
                    "etcd's history cannot be compacted, and will fill it unless etcd runs with \
                     --auto-compaction-retention: {error:#}"
                );
                tracing::warn!("pool: {refusal}");
                Txn::default().put_leased(&key, &refusal, self.lease)
            }
        };
        // The next compaction reports again.
        let _ = self.world.attempt(report).await;
    }
}
