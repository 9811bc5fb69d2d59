//! Puts parameters in force, at the start and at each reload. Moves the listeners, and starts and stops the roles.

use std::rc::Rc;

use anyhow::Result;

use super::arrivals;
use super::listener::MovableListener;
use super::master::MasterSupervisor;
use super::metrics;
use super::preflight::CheckedConfig;
use super::server::PeerServer;
use super::state::Daemon;
use super::worker::WorkerSupervisor;
use crate::config::Config;

/// The part of the daemon that only the main loop touches.
pub struct Supervisor {
    daemon: Rc<Daemon>,
    peer_listener: MovableListener,
    metrics_listener: MovableListener,
    pub master: MasterSupervisor,
    worker: WorkerSupervisor,
}

impl Supervisor {
    /// Nothing listens or runs until the first [`Self::apply`].
    pub fn new(daemon: &Rc<Daemon>) -> Result<Self> {
        let server = PeerServer::new(daemon.clone())?;
        Ok(Self {
            daemon: daemon.clone(),
            peer_listener: MovableListener::new(server.on_connection(), "LISTEN", "PORT"),
            metrics_listener: MovableListener::new(
                metrics::on_connection(daemon.clone()),
                "METRICS_LISTEN",
                "METRICS_LISTEN",
            ),
            master: MasterSupervisor::new(daemon.clone()),
            worker: WorkerSupervisor::new(daemon.clone()),
        })
    }

    pub async fn apply(&mut self, new: CheckedConfig) -> Result<()> {
        // What can be refused comes first, so that a refusal changes nothing.
        anyhow::ensure!(
            !new.config.is_relay() || self.daemon.collector.count() == 0,
            "this node is a collector, which cannot relay; clear RELAY_TO"
        );
        self.worker.check_change(&new.config)?;
        let pipeline = self.master.build_pipeline(&new.config, &new.placement)?;
        self.move_listeners(&new.config).await?;

        let must_end_session = self.outdates_masters_session(&new);
        let old = self.daemon.config();
        let must_stop_master =
            !new.config.sends() || new.config.is_relay() != old.is_relay() || new.config.data_dir != old.data_dir;
        self.daemon.adopt(&new);
        if must_end_session {
            self.daemon.dismiss_masters().await;
        }
        if must_stop_master {
            self.master.stop().await;
        }
        self.master.apply(pipeline, new.data_dir).await?;
        self.worker.apply().await
    }

    /// Moves both listeners, or neither.
    async fn move_listeners(&mut self, new: &Config) -> Result<()> {
        self.metrics_listener.move_to(new.metrics_listen).await?;
        if let Err(refusal) = self.peer_listener.move_to(Some(new.listen_address())).await {
            // The first refusal is the one that the user has to mend.
            let _ = self.metrics_listener.move_to(self.daemon.config().metrics_listen).await;
            return Err(refusal);
        }
        Ok(())
    }

    /// Whether a master that is replicating to this node has to call again, because its session began on other terms.
    fn outdates_masters_session(&self, new: &CheckedConfig) -> bool {
        let old = self.daemon.config();
        new.config.is_master()
            || new.config.is_relay() != old.is_relay()
            || new.placement != self.daemon.placement()
            || new.config.data_dir != old.data_dir
            || new.config.encryption != old.encryption
            || new.config.listen_address() != old.listen_address()
    }

    /// Samples the rates, and starts again a role that has failed. Call this once a second.
    pub async fn supervise(&mut self) {
        self.worker.supervise().await;
        self.master.supervise().await;
    }

    pub async fn stop(&mut self) {
        self.peer_listener.close();
        self.worker.stop().await;
        self.daemon.is_stopping.set(true);
        self.daemon.dismiss_masters().await;
        self.master.stop().await;
        arrivals::await_running_hooks(&self.daemon).await;
        // A relay and a hook held the ledger until now. One that is closed opens faster.
        self.daemon.dismiss_masters().await;
    }
}
