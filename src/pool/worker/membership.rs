//! A worker's place in the pool: it joins, shows that it is alive, and does its chores.

use std::cell::Cell;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Shelf, Worker};
use crate::pool::catalogue::{Lease, MOST_TXN_BYTES, OutOfSpace, Txn, keys};
use crate::pool::format::encode;
use crate::pool::records::{Alive, CATALOGUE_FORMAT, Id, Member, Progress, Service};
use crate::pool::view::Overview;
use crate::pool::world::{RENEW_EVERY, World, leased};
use crate::wire::printable;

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
    pub keeper: &'a Worker<S>,
    pub world: &'a S::World,
    pub profile: &'a Member,
    pub presence: &'a watch::Sender<Presence>,
}

impl<S: Shelf> Membership<'_, S> {
    /// Makes the roster say what this worker is now.
    async fn enrol(&self) -> Result<Service> {
        let id = self.keeper.id;
        loop {
            let overview = Overview::read(self.world).await?;
            let listed = overview.roster.members.get(&id);
            let service = match listed {
                Some(listed) => listed.service,
                None => {
                    overview.check_key(self.world, Some(&self.profile.address)).await.context("cannot join")?;
                    ensure!(
                        2 * encode(&overview.roster).len() < MOST_TXN_BYTES - 4096,
                        "cannot join: the pool has as many workers as it can list"
                    );
                    self.keeper.remembered_roster().await.members.get(&id).map_or(Service::New, |member| member.service)
                }
            };
            // The lease of a disk that was wiped outlives it, and would make this one look like the one replaced.
            for (other, alive) in
                overview.alive.iter().filter(|(other, alive)| **other != id && alive.address == self.profile.address)
            {
                self.world.attempt(Txn::default().swap(&keys::alive(*other), Some(alive), None)).await?;
            }
            let member = Member { service, ..self.profile.clone() };
            let txn = || {
                overview.roster.change(Txn::default().put(&keys::format(), &CATALOGUE_FORMAT), |roster| {
                    drop(roster.members.insert(id, member.clone()))
                })
            };
            if listed == Some(&member) || self.world.attempt(txn()).await? {
                return Ok(service);
            }
            tokio::time::sleep(RENEW_EVERY * self.world.fresh_id().0[0].into() / 4096).await;
        }
    }

    /// Returns whether the lease is still good. `generation` is the one at which this lease last enrolled.
    async fn beat(&self, lease: Lease, generation: &Cell<Option<Id>>) -> Result<bool> {
        let key = keys::alive(self.keeper.id);
        let reads = Txn::default()
            .read(&key)
            .read(&keys::generation())
            .read(&keys::progress())
            .read(&keys::planner())
            .read(&keys::freeze());
        let found = self.world.transact(reads).await?;
        let (listed, alive) = (
            found.get(&key)?,
            Alive { address: self.profile.address.clone(), free_bytes: self.keeper.shelf.free_bytes() },
        );
        if let Some(twin) = listed.as_ref().filter(|listed| listed.address != alive.address) {
            bail!(
                "the worker at {} has this POOL_DIR's identity; if this is a copy of it, empty POOL_DIR",
                printable(&twin.address)
            );
        }
        let (is_first, mut state) = (generation.get().is_none(), self.presence.borrow().state.clone());
        if is_first || generation.get() != found.get(&keys::generation())? {
            state = match self.enrol().await? {
                Service::New | Service::Settled => "up",
                Service::Draining(_) => "draining",
                Service::Removed(_) => "removed",
            }
            .into();
            if state == "removed" && self.presence.borrow().state != state {
                tracing::warn!("pool: this worker was removed, and stays out until its POOL_DIR is emptied");
            }
            generation.set(Some(found.get(&keys::generation())?.unwrap_or_default()));
        }
        let is_news = listed.is_none_or(|listed| listed.free_bytes.abs_diff(alive.free_bytes) > alive.free_bytes / 16);
        if is_first || is_news {
            match self.world.attempt(Txn::default().put_leased(&key, &alive, lease)).await {
                Ok(_) => {}
                // A full etcd renews this lease, but would grant no other.
                Err(error) if error.is::<OutOfSpace>() => return Err(error),
                Err(_) => return Ok(false),
            }
        }
        let (is_frozen, is_planner) =
            (found.entry(&keys::freeze()).is_some(), found.get(&keys::planner())? == Some(self.keeper.id));
        let progress = found.get(&keys::progress())?;
        self.presence.send_modify(|presence| {
            *presence = Presence {
                state,
                problem: presence.problem.take(),
                is_frozen,
                is_planner,
                free_bytes: alive.free_bytes,
                progress,
            }
        });
        Ok(true)
    }

    /// Runs until `stop` resolves, and then lets the pool know at once.
    pub async fn attend(&self, stop: impl Future<Output = ()>) {
        let (mut stop, trouble) = (std::pin::pin!(stop), watch::Sender::new(None));
        let note = |error: Option<anyhow::Error>| drop(trouble.send_replace(error.map(|error| format!("{error:#}"))));
        let beating = async {
            loop {
                let term = leased(self.world, async |lease| {
                    let generation = Cell::new(None);
                    let beats = async {
                        while self
                            .beat(lease, &generation)
                            .await
                            .inspect(|_| note(None))
                            .map_err(|error| note(Some(error)))
                            .unwrap_or(true)
                        {
                            tokio::time::sleep(RENEW_EVERY).await;
                        }
                    };
                    tokio::select! {
                     biased;
                     () = &mut stop => Ok(true),
                     () = beats => Ok(false),
                    }
                });
                if term.await.map_err(|error| note(Some(error))).unwrap_or(false) {
                    return;
                }
                tokio::select! {
                 biased;
                 () = &mut stop => return,
                 () = tokio::time::sleep(RENEW_EVERY / 2) => {}
                }
            }
        };
        // Apart from the heartbeat, which a slow disk must not delay.
        let chores = async {
            let mut beats = trouble.subscribe();
            loop {
                let _ = beats.changed().await;
                let problem = beats.borrow_and_update().clone();
                let problem = match problem {
                    None => self.keeper.tidy(self.world).await.err().map(|error| format!("{error:#}")),
                    problem => problem,
                };
                if problem != self.presence.borrow().problem {
                    tracing::warn!("pool: {}", problem.as_deref().unwrap_or("all is well again"));
                    self.presence.send_modify(|presence| presence.problem = problem);
                }
            }
        };
        tokio::select! {
         biased;
         () = beating => {}
         never = chores => never,
        }
    }
}
