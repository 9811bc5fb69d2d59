//! A worker's place in the pool: it joins the roster, shows by a heartbeat that it is up, and tidies after each one.
//!
//! This file touches the catalogue and the clock. The daemon reads the outcome as a [`Presence`].

use std::convert::Infallible;
use std::pin::pin;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::sleep;

use super::shelf::Shelf;
use super::state::Worker;
use crate::pool::catalogue::{Found, Lease, MOST_TXN_BYTES, OutOfSpace, Txn, keys};
use crate::pool::format::encode;
use crate::pool::records::{Alive, CATALOGUE_FORMAT, Id, Member, Progress, Service};
use crate::pool::view::Overview;
use crate::pool::world::{RENEW_EVERY, World, leased};
use crate::wire::printable;

/// The roster is compared and written in one transaction, which needs this much room for a new member and the rest.
const ROSTER_HEADROOM_BYTES: usize = 4096;
/// A worker reports its free space again once that has changed by one part in so many.
const FREE_SPACE_PRECISION: u64 = 16;

/// The pool's part of `pts status`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Presence {
    /// `joining`, `up`, `draining` or `removed`.
    pub state: String,
    /// Why this worker cannot reach the catalogue, or why it may not act on it.
    pub problem: Option<String>,
    pub is_frozen: bool,
    pub is_planner: bool,
    pub free_bytes: u64,
    /// The whole pool, as its planner last reported.
    #[serde(flatten)]
    pub progress: Option<Progress>,
}

pub struct Membership<'a, S: Shelf> {
    pub worker: &'a Worker<S>,
    pub world: &'a S::World,
    /// What the roster should say of this worker, apart from its service.
    pub profile: &'a Member,
    pub presence: &'a watch::Sender<Presence>,
}

/// Carries the outcome of each heartbeat: its error, or `None` for a success.
type HeartbeatErrors = watch::Sender<Option<String>>;

enum LeaseHealth {
    Good,
    /// A write under the lease failed, so the worker takes a new lease.
    Suspect,
}

impl<S: Shelf> Membership<'_, S> {
    /// Runs until `stop` resolves, and then revokes the worker's lease, so that the pool knows at once.
    pub async fn attend(&self, stop: impl Future<Output = ()>) {
        let errors = HeartbeatErrors::new(None);
        // Tidying runs beside the heartbeat, which a slow disk must not delay.
        tokio::select! {
            biased;
            () = self.beat_until(stop, &errors) => {}
            never = self.tidy_after_each_beat(&errors) => match never {},
        }
    }

    /// Keeps up the heartbeat under one lease after another.
    async fn beat_until(&self, stop: impl Future<Output = ()>, errors: &HeartbeatErrors) {
        let mut stop = pin!(stop);
        loop {
            let has_stopped = leased(self.world, async |lease| {
                tokio::select! {
                    biased;
                    () = &mut stop => Ok(true),
                    () = self.beat_while_lease_is_good(lease, errors) => Ok(false),
                }
            });
            match has_stopped.await {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => {
                    errors.send_replace(Some(format!("{error:#}")));
                }
            }
            tokio::select! {
                biased;
                () = &mut stop => return,
                () = sleep(RENEW_EVERY / 2) => {}
            }
        }
    }

    async fn beat_while_lease_is_good(&self, lease: Lease, errors: &HeartbeatErrors) {
        let mut enrolled_generation = None;
        loop {
            let outcome = self.beat(lease, &mut enrolled_generation).await;
            errors.send_replace(outcome.as_ref().err().map(|error| format!("{error:#}")));
            if let Ok(LeaseHealth::Suspect) = outcome {
                return;
            }
            sleep(RENEW_EVERY).await;
        }
    }

    /// Publishes the heartbeat's error, or else any error of the tidying, as the worker's problem.
    async fn tidy_after_each_beat(&self, errors: &HeartbeatErrors) -> Infallible {
        let mut beats = errors.subscribe();
        loop {
            // The sender is borrowed, so it cannot have been dropped.
            let _ = beats.changed().await;
            let mut problem = beats.borrow_and_update().clone();
            if problem.is_none()
                && let Err(error) = self.worker.tidy(self.world).await
            {
                problem = Some(format!("{error:#}"));
            }
            if problem != self.presence.borrow().problem {
                tracing::warn!("pool: {}", problem.as_deref().unwrap_or("all is well again"));
                self.presence.send_modify(|presence| presence.problem = problem);
            }
        }
    }

    /// Does one heartbeat, which writes only if something has changed.
    ///
    /// `enrolled_generation` is the generation at which the worker last checked the roster under this lease.
    async fn beat(&self, lease: Lease, enrolled_generation: &mut Option<Id>) -> Result<LeaseHealth> {
        let key = keys::alive(self.worker.id);
        let reads = Txn::default()
            .read(&key)
            .read(&keys::generation())
            .read(&keys::progress())
            .read(&keys::planner())
            .read(&keys::freeze());
        let found = self.world.transact(reads).await?;
        let listed = found.get(&key)?;
        let alive = Alive { address: self.profile.address.clone(), free_bytes: self.worker.shelf.free_bytes() };
        if let Some(twin) = listed.as_ref().filter(|listed| listed.address != alive.address) {
            bail!(
                "the worker at {} has this POOL_DIR's identity; if this is a copy of it, empty POOL_DIR",
                printable(&twin.address)
            );
        }

        let is_first_beat = enrolled_generation.is_none();
        let mut state = self.presence.borrow().state.clone();
        if is_first_beat || *enrolled_generation != found.get(&keys::generation())? {
            state = self.name_state(self.enrol().await?).into();
            *enrolled_generation = Some(found.get(&keys::generation())?.unwrap_or_default());
        }

        let tolerance_bytes = alive.free_bytes / FREE_SPACE_PRECISION;
        let is_outdated = listed.is_none_or(|listed| listed.free_bytes.abs_diff(alive.free_bytes) > tolerance_bytes);
        if is_first_beat || is_outdated {
            match self.world.attempt(Txn::default().put_leased(&key, &alive, lease)).await {
                Ok(_) => {}
                // A full etcd renews this lease, but would grant no other.
                Err(error) if error.is::<OutOfSpace>() => return Err(error),
                Err(_) => return Ok(LeaseHealth::Suspect),
            }
        }
        self.publish(state, alive.free_bytes, &found)?;
        Ok(LeaseHealth::Good)
    }

    /// Returns the word for [`Presence::state`], and warns if the worker has only now turned out to be removed.
    fn name_state(&self, service: Service) -> &'static str {
        match service {
            Service::New | Service::Settled => "up",
            Service::Draining(_) => "draining",
            Service::Removed(_) => {
                if self.presence.borrow().state != "removed" {
                    tracing::warn!("pool: this worker was removed, and stays out until its POOL_DIR is emptied");
                }
                "removed"
            }
        }
    }

    fn publish(&self, state: String, free_bytes: u64, found: &Found) -> Result<()> {
        let is_frozen = found.entry(&keys::freeze()).is_some();
        let is_planner = found.get(&keys::planner())? == Some(self.worker.id);
        let progress = found.get(&keys::progress())?;
        self.presence.send_modify(|presence| {
            let problem = presence.problem.take();
            *presence = Presence { state, problem, is_frozen, is_planner, free_bytes, progress };
        });
        Ok(())
    }

    /// Makes the roster list this worker with its present profile, and returns the worker's service.
    async fn enrol(&self) -> Result<Service> {
        loop {
            let overview = Overview::read(self.world).await?;
            let listed = overview.roster.members.get(&self.worker.id);
            let service = match listed {
                Some(listed) => listed.service,
                None => self.service_on_joining(&overview).await?,
            };
            self.declare_predecessors_down(&overview).await?;

            let member = Member { service, ..self.profile.clone() };
            if listed == Some(&member) {
                return Ok(service);
            }
            let txn = overview.roster.change(Txn::default().put(&keys::format(), &CATALOGUE_FORMAT), |roster| {
                roster.members.insert(self.worker.id, member);
            });
            if self.world.attempt(txn).await? {
                return Ok(service);
            }
            // A random pause keeps workers that start together from colliding again.
            sleep(RENEW_EVERY * self.world.fresh_id().0[0].into() / 4096).await;
        }
    }

    /// Checks that the worker may join. A worker that the catalogue has forgotten keeps the service that it remembers.
    async fn service_on_joining(&self, overview: &Overview) -> Result<Service> {
        overview.check_key(self.world, Some(&self.profile.address)).await.context("cannot join")?;
        ensure!(
            2 * encode(&overview.roster).len() < MOST_TXN_BYTES - ROSTER_HEADROOM_BYTES,
            "cannot join: the pool has as many workers as it can list"
        );
        let remembered = self.worker.remembered_roster().await;
        Ok(remembered.members.get(&self.worker.id).map_or(Service::New, |member| member.service))
    }

    /// The lease of a shelf that was wiped outlives the shelf, and would make this worker look like the one replaced.
    async fn declare_predecessors_down(&self, overview: &Overview) -> Result<()> {
        for (&other, alive) in &overview.alive {
            if other != self.worker.id && alive.address == self.profile.address {
                self.world.attempt(Txn::default().swap(&keys::alive(other), Some(alive), None)).await?;
            }
        }
        Ok(())
    }
}
