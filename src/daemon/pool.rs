//! Starts, restarts and stops the daemon's part in a pool.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Daemon;
use crate::config::{CatalogueChoice, Config, Home};
use crate::link::Keys;
use crate::pool::Access;
use crate::pool::worker::WorkerRole;
use crate::store::{KnownVolumes, Refilled};
use crate::wire::RelPath;

/// What can be refused before anything is changed.
pub(super) fn check(home: &Home, config: &Config) -> Result<()> {
    if config.pool.catalogue.is_some() {
        Access::new(home, config, tokio::sync::watch::channel(Arc::new(Keys::new(&home.keys()?)?)).1, None)?;
        home.check_pool_dir(config)?;
    }
    Ok(())
}

fn mounted_volumes(home: &Home, config: &Config) -> Result<KnownVolumes> {
    let volumes = KnownVolumes::load(home, Refilled::PoolDir, &home.pool_dir(config))?;
    volumes.check()?;
    Ok(volumes)
}

/// Shows the problem in the status, and logs it if it is new.
fn report(daemon: &Daemon, error: Option<anyhow::Error>) {
    let problem = error.map(|error| format!("pool: {error:#}"));
    if daemon.pool_problem.replace(problem.clone()) != problem {
        problem.inspect(|problem| tracing::warn!("{problem}"));
    }
}

#[derive(Default)]
pub(super) struct Seat {
    /// The parameters with which the role was last started.
    taken_with: Option<Config>,
}

impl Seat {
    pub fn check_change(&self, new: &Config) -> Result<()> {
        let identity = |config: &Config| {
            Some((
                config.pool.catalogue.as_ref()? == &CatalogueChoice::Embedded,
                config.pool.name.clone(),
                config.pool.dir.clone(),
            ))
        };
        let changes =
            self.taken_with.as_ref().and_then(identity).zip(identity(new)).is_some_and(|(old, new)| old != new);
        ensure!(
            !changes,
            "a switch between embedded and etcd, or to another POOL_NAME or POOL_DIR, takes a restart of ptsd"
        );
        Ok(())
    }

    /// Restarts the role if anything that the pool knows of this node has changed.
    pub async fn take(&mut self, daemon: &Daemon) -> Result<()> {
        let config = daemon.config.borrow().clone();
        let profile = |config: &Config| {
            (
                config.pool.clone(),
                config.advertised(),
                config.node_name.clone(),
                config.scrub_every,
                config.io_backend,
                config.cpu_affinity.clone(),
            )
        };
        if self.taken_with.as_ref().map(profile) == Some(profile(&config)) {
            return Ok(());
        }
        self.leave(daemon).await;
        let volumes = match config.pool.catalogue.as_ref().map(|_| mounted_volumes(&daemon.home, &config)).transpose() {
            Ok(volumes) => volumes,
            // Replication carries on meanwhile, and `supervise` tries again.
            Err(error) => {
                report(daemon, Some(error));
                return Ok(());
            }
        };
        let placement = daemon.placement.borrow().clone();
        let role = WorkerRole::start(&daemon.home, &config, placement, daemon.keys.subscribe()).await?.map(Rc::new);
        let remembered = volumes.filter(|_| role.is_some()).map(|volumes| volumes.observe(&RelPath::ROOT));
        report(daemon, remembered.and_then(Result::err).map(Into::into));
        self.taken_with = Some(config);
        daemon.pool.replace(role.clone());
        if let Some(role) = role {
            role.joined().await;
        }
        Ok(())
    }

    pub async fn leave(&mut self, daemon: &Daemon) {
        self.taken_with = None;
        if let Some(role) = daemon.pool.take() {
            role.stop().await;
        }
    }

    /// A `POOL_DIR` that was wiped under a running daemon joins as a new worker.
    pub async fn supervise(&mut self, daemon: &Daemon) {
        if let Some(role) = &*daemon.pool.borrow() {
            role.sample_rates();
        }
        if daemon.pool.borrow().as_ref().is_some_and(|role| !role.is_healthy()) {
            tracing::warn!("pool: POOL_DIR was wiped or replaced");
            self.leave(daemon).await;
        }
        if self.taken_with.is_none()
            && let Err(error) = self.take(daemon).await
        {
            report(daemon, Some(error));
        }
    }
}
