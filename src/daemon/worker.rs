//! Starts, restarts and stops the daemon's role as a worker of a pool. Keeps the record of the volume of `POOL_DIR`.

use std::rc::Rc;

use anyhow::{Result, ensure};

use super::state::Daemon;
use crate::config::{CatalogueChoice, Config};
use crate::pool::worker::WorkerRole;
use crate::store::{KnownVolumes, Refilled};
use crate::wire::RelPath;

pub struct WorkerSupervisor {
    daemon: Rc<Daemon>,
    /// The parameters that were last applied in full, whether or not they called for a worker.
    applied: Option<Rc<Config>>,
}

impl WorkerSupervisor {
    pub fn new(daemon: Rc<Daemon>) -> Self {
        Self { daemon, applied: None }
    }

    pub fn check_change(&self, new: &Config) -> Result<()> {
        ensure!(
            !self.applied.as_ref().is_some_and(|old| is_another_pool(old, new)),
            "a switch between embedded and etcd, or to another POOL_NAME or POOL_DIR, takes a restart of ptsd"
        );
        Ok(())
    }

    /// Restarts the role if a parameter that it was started with has changed.
    pub async fn apply(&mut self) -> Result<()> {
        let config = self.daemon.config();
        if self.applied.as_ref().is_some_and(|old| is_same_for_worker(old, &config)) {
            return Ok(());
        }
        self.stop().await;
        let volumes = match self.mounted_volumes(&config) {
            Ok(volumes) => volumes,
            Err(error) => {
                // Replication carries on meanwhile, and `supervise` tries again.
                self.report(&error);
                return Ok(());
            }
        };
        let daemon = &self.daemon;
        let role = WorkerRole::start(&daemon.home, &config, daemon.placement(), daemon.keys.subscribe()).await?;
        if role.is_some()
            && let Some(volumes) = volumes
            && let Err(error) = volumes.observe(&RelPath::ROOT)
        {
            self.report(&error.into());
        } else {
            daemon.worker_problem.replace(None);
        }
        self.applied = Some(config);
        if let Some(role) = role {
            let role = Rc::new(role);
            daemon.worker.replace(Some(role.clone()));
            role.joined().await;
        }
        Ok(())
    }

    /// Fails if `POOL_DIR` is not on the volume that it was on. A node outside any pool has no volumes to check.
    fn mounted_volumes(&self, config: &Config) -> Result<Option<KnownVolumes>> {
        if config.pool.catalogue.is_none() {
            return Ok(None);
        }
        let home = &self.daemon.home;
        let volumes = KnownVolumes::load(home, Refilled::PoolDir, &home.pool_dir(config))?;
        volumes.check()?;
        Ok(Some(volumes))
    }

    /// Shows the problem in the status, and logs it if it is new.
    fn report(&self, error: &anyhow::Error) {
        let problem = format!("pool: {error:#}");
        let previous = self.daemon.worker_problem.replace(Some(problem.clone()));
        if previous.as_ref() != Some(&problem) {
            tracing::warn!("{problem}");
        }
    }

    pub async fn stop(&mut self) {
        self.applied = None;
        if let Some(role) = self.daemon.worker.take() {
            role.stop().await;
        }
    }

    /// A `POOL_DIR` that was wiped under a running daemon joins as a new worker.
    pub async fn supervise(&mut self) {
        let mut is_healthy = true;
        if let Some(role) = &*self.daemon.worker.borrow() {
            role.sample_rates();
            is_healthy = role.is_healthy();
        }
        if !is_healthy {
            tracing::warn!("pool: POOL_DIR was wiped or replaced");
            self.stop().await;
        }
        if self.applied.is_none()
            && let Err(error) = self.apply().await
        {
            self.report(&error);
        }
    }
}

/// Joining a pool and leaving one are no switch to another, and neither is a change of etcd's URLs.
fn is_another_pool(old: &Config, new: &Config) -> bool {
    let Some(old_catalogue) = &old.pool.catalogue else { return false };
    let Some(new_catalogue) = &new.pool.catalogue else { return false };
    let was_embedded = *old_catalogue == CatalogueChoice::Embedded;
    let is_embedded = *new_catalogue == CatalogueChoice::Embedded;
    was_embedded != is_embedded || old.pool.name != new.pool.name || old.pool.dir != new.pool.dir
}

/// Compares every parameter that a worker reads when it starts.
fn is_same_for_worker(old: &Config, new: &Config) -> bool {
    old.pool == new.pool
        && old.advertised() == new.advertised()
        && old.node_name == new.node_name
        && old.scrub_every == new.scrub_every
        && old.io_backend == new.io_backend
        && old.cpu_affinity == new.cpu_affinity
}
