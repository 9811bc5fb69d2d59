//! Starts, restarts and stops the daemon's part in a pool.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::Daemon;
use crate::config::{CatalogueChoice, Config, Home};
use crate::link::Keys;
use crate::pool::Access;
use crate::pool::worker::Role;

/// What can be refused before anything is changed.
pub(super) fn check(home: &Home, config: &Config) -> Result<()> {
    if config.pool.catalogue.is_some() {
        Access::new(home, config, tokio::sync::watch::channel(Arc::new(Keys::new(&home.keys()?)?)).1, None)?;
        let (data, pool) = (home.data_dir(config).canonicalize()?, home.pool_dir(config));
        let is_inside = pool.ancestors().any(|level| level.canonicalize().is_ok_and(|level| level == data));
        ensure!(
            !is_inside,
            "POOL_DIR {} lies in DATA_DIR, where it would be replicated; choose a directory beside it",
            pool.display()
        );
    }
    Ok(())
}

#[derive(Default)]
pub(super) struct Seat {
    /// The parameters with which the role was last started.
    taken_with: Option<Config>,
    problem: Option<String>,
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
        let profile =
            |config: &Config| (config.pool.clone(), config.advertised(), config.node_name.clone(), config.scrub_every);
        if self.taken_with.as_ref().map(profile) == Some(profile(&config)) {
            return Ok(());
        }
        self.leave(daemon).await;
        let role = Role::start(&daemon.home, &config, daemon.keys.subscribe()).await?.map(Rc::new);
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
        if daemon.pool.borrow().as_ref().is_some_and(|role| !role.is_healthy()) {
            tracing::warn!("pool: POOL_DIR was wiped or replaced");
            self.leave(daemon).await;
        }
        if self.taken_with.is_none() {
            let problem = self.take(daemon).await.err().map(|error| format!("{error:#}"));
            problem
                .iter()
                .filter(|problem| self.problem.as_ref() != Some(problem))
                .for_each(|problem| tracing::warn!("pool: {problem}"));
            self.problem = problem;
        }
    }
}
