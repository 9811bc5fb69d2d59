//! Starts, restarts and stops the daemon's role as a master or a relay. Opens `DATA_DIR`, and starts the engine's threads.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;

use super::preflight::open_data_dir;
use super::state::Daemon;
use crate::config::{Config, Recipient};
use crate::engine::source::Totals;
use crate::engine::{Pipeline, Placement};
use crate::replication::master::{Dialling, MasterRole};
use crate::replication::set::SetRecord;
use crate::store::{Ledger, Tree};

pub struct MasterSupervisor {
    daemon: Rc<Daemon>,
    /// Sessions watch this channel for a new pipeline. Only a node that sends has one.
    pipelines: Option<watch::Sender<Arc<Pipeline>>>,
    /// The counters outlive the role, so that a restart of the role does not reset the metrics.
    totals: HashMap<Recipient, Arc<Totals>>,
}

impl MasterSupervisor {
    pub fn new(daemon: Rc<Daemon>) -> Self {
        Self { daemon, pipelines: None, totals: HashMap::new() }
    }

    /// The parameters with which the role runs.
    fn sending_config(&self, own: &Config) -> Result<Config> {
        if own.is_relay() { self.daemon.subordinate.masters_params.borrow().for_relay(own) } else { Ok(own.clone()) }
    }

    /// Builds the pipeline that the new parameters call for, if they call for one. No session uses it yet.
    pub fn build_pipeline(&self, new: &Config, placement: &Placement) -> Result<Option<Arc<Pipeline>>> {
        if !new.sends() {
            return Ok(None);
        }
        let previous = self.pipelines.as_ref().map(|pipelines| pipelines.borrow().clone());
        Ok(Some(Arc::new(Pipeline::new(&self.sending_config(new)?, placement, previous.as_deref())?)))
    }

    /// Call when this node's master has told it other parameters.
    pub async fn follow_masters_params(&mut self) -> Result<()> {
        let config = self.daemon.config();
        if !config.is_relay() {
            return Ok(());
        }
        let pipeline = self.build_pipeline(&config, &self.daemon.placement())?;
        self.apply(pipeline, open_data_dir(&self.daemon.home, &config)?).await
    }

    /// Switches to what [`Self::build_pipeline`] returned, and to the parameters in force.
    pub async fn apply(&mut self, pipeline: Option<Arc<Pipeline>>, data_dir: Tree) -> Result<()> {
        self.daemon.master_problem.replace(None);
        let Some(pipeline) = pipeline else {
            self.pipelines = None;
            return Ok(());
        };
        match &self.pipelines {
            Some(pipelines) => pipelines.send_modify(|current| *current = pipeline),
            None => self.pipelines = Some(watch::Sender::new(pipeline)),
        }
        self.start_and_configure(data_dir).await
    }

    /// Starts the role unless it runs already, and gives it the parameters in force.
    async fn start_and_configure(&mut self, data_dir: Tree) -> Result<()> {
        let Some(pipelines) = &self.pipelines else { return Ok(()) };
        let daemon = &self.daemon;
        let config = self.sending_config(&daemon.config())?;
        if config.is_relay() {
            let params = daemon.subordinate.masters_params.borrow().clone();
            daemon.sets.send_replace(SetRecord::of_master(&config, daemon.node.borrow().term, params));
        }
        if daemon.master.borrow().is_none() {
            let dialling = Dialling {
                node: daemon.node.subscribe(),
                keys: daemon.keys.subscribe(),
                pipelines: pipelines.subscribe(),
                sets: daemon.sets.subscribe(),
                above: daemon.subordinate.above.subscribe(),
            };
            let ledger = if config.is_relay() { Some(self.relays_ledger(&data_dir).await?) } else { None };
            let role =
                MasterRole::start(&daemon.home, data_dir, &config, dialling, daemon.pauses.clone(), ledger).await?;
            daemon.master.replace(Some(role));
        }
        if let Some(role) = &mut *daemon.master.borrow_mut() {
            role.configure(&config, &mut self.totals);
        }
        Ok(())
    }

    /// The first scan must know of the files that the last session published and did not record.
    async fn relays_ledger(&self, data_dir: &Tree) -> Result<Arc<Ledger>> {
        let subordinate = &self.daemon.subordinate;
        if subordinate.has_followed() {
            return Ok(subordinate.recovered(data_dir.location()).await?.1);
        }
        subordinate.ledger().await
    }

    pub async fn stop(&self) {
        let Some(role) = self.daemon.master.take() else { return };
        if let Err(error) = role.stop().await {
            tracing::error!("{error:#}");
            self.daemon.master_problem.replace(Some(format!("{error:#}")));
        }
    }

    /// Stops a master whose `DATA_DIR` was swapped or whose index failed. The next call starts it again.
    pub async fn supervise(&mut self) {
        let is_healthy = self.daemon.master.borrow().as_ref().map(|role| self.look_at(role));
        match is_healthy {
            Some(false) => self.stop().await,
            None if self.daemon.config().sends() => self.restart().await,
            _ => {}
        }
    }

    /// Samples the role's rates, notes a recovery, and returns whether the role is healthy.
    fn look_at(&self, role: &MasterRole) -> bool {
        if role.master.has_saved_first_scan() && self.daemon.master_problem.take().is_some() {
            tracing::warn!("replication has started again");
        }
        role.master.sample_rates();
        if role.master.is_relay() {
            let relay = role.master.clone();
            drop(crate::io::blocking(move || relay.close_removed_partials()));
        }
        role.is_healthy()
    }

    async fn restart(&mut self) {
        let outcome = match open_data_dir(&self.daemon.home, &self.daemon.config()) {
            Ok(data_dir) => self.start_and_configure(data_dir).await,
            Err(error) => Err(error),
        };
        if let Err(error) = outcome {
            let problem = format!("{error:#}");
            let previous = self.daemon.master_problem.replace(Some(problem.clone()));
            if previous.as_ref() != Some(&problem) {
                tracing::warn!("{problem}");
            }
        }
    }
}
