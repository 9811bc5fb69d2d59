//! Starts, reconfigures and stops a master. This module opens the index and spawns threads and tasks.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::task::AbortHandle;

use super::decisions::Rules;
use super::index::Index;
use super::mailbox::WatcherHandle;
use super::peer::PeerHandle;
use super::shared::{Master, MasterParts};
use super::threads::dial::{self, Dialling};
use super::threads::{scrub, spawn, watch};
use crate::config::{Config, Home, Recipient};
use crate::engine::source::Totals;
use crate::io::blocking;
use crate::replication::pauses::Pauses;
use crate::store::{Ledger, Tree};
use crate::telemetry::TransferLog;

/// How long a stopping master waits for its threads to let go of the index.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

/// A running master, which lives on the daemon's thread.
pub struct MasterRole {
    pub master: Arc<Master>,
    dialling: Dialling,
    dial_tasks: HashMap<Recipient, AbortHandle>,
    watcher: JoinHandle<Result<()>>,
}

impl MasterRole {
    /// Starts watching. `configure` then brings in the subordinates. A relay gives its ledger.
    pub async fn start(
        home: &Home,
        tree: Tree,
        config: &Config,
        dialling: Dialling,
        pauses: Arc<Pauses>,
        ledger: Option<Arc<Ledger>>,
    ) -> Result<Self> {
        let index_path = home.state("index.redb");
        let index = blocking(move || Index::open(&index_path)).await?;
        let (handle, mailbox) = WatcherHandle::new()?;
        let log = TransferLog::new(home.log("sender.log"));
        let master = Arc::new(Master::new(
            tree,
            MasterParts { index, log, watcher: handle, rules: config.into(), pauses, ledger },
        ));
        let watcher = spawn("pts-watch", &master, move |master| watch::run(master, &mailbox))?;
        let scrub_path = home.state("scrub.json");
        spawn("pts-scrub", &master, move |master| scrub::run(master, &scrub_path))?;
        Ok(Self { master, dialling, dial_tasks: HashMap::new(), watcher })
    }

    /// Subordinates that stay in the list are not disturbed. `totals` outlives the role.
    pub fn configure(&mut self, config: &Config, totals: &mut HashMap<Recipient, Arc<Totals>>) {
        self.master.set_rules(Rules::from(config));
        for (_, task) in self.dial_tasks.extract_if(|address, _| config.recipients().all(|kept| kept != address)) {
            task.abort();
        }
        let known = self.master.peers();
        let mut peers = Vec::new();
        for address in config.recipients() {
            peers.push(match known.iter().find(|peer| peer.address == *address) {
                Some(peer) => peer.clone(),
                None => self.start_dialling(address, totals.entry(address.clone()).or_default().clone()),
            });
        }
        self.master.set_peers(peers);
    }

    fn start_dialling(&mut self, address: &Recipient, totals: Arc<Totals>) -> Arc<PeerHandle> {
        let peer = Arc::new(PeerHandle::new(address.clone(), totals));
        let dialling = dial::keep_connected(self.master.clone(), peer.clone(), self.dialling.clone());
        self.dial_tasks.insert(address.clone(), tokio::task::spawn_local(dialling).abort_handle());
        peer
    }

    /// Returns false if the role must be stopped and started again.
    pub fn is_healthy(&self) -> bool {
        let has_lost_ledger = self.master.upstream.as_ref().is_some_and(|upstream| upstream.ledger.has_failed());
        !self.watcher.is_finished() && self.master.tree.is_in_place() && !has_lost_ledger
    }

    /// Returns the error that ended the watcher, if one did.
    pub async fn stop(self) -> Result<()> {
        let Self { master, dial_tasks, watcher, .. } = self;
        master.note_stopped();
        for task in dial_tasks.values() {
            task.abort();
        }
        master.watcher.stop();
        blocking(move || {
            let ended = watcher.join().unwrap_or_else(|_| Err(anyhow!("the watcher failed")));
            let deadline = Instant::now() + STOP_PATIENCE;
            while Arc::strong_count(&master) > 1 && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
            ended
        })
        .await
    }
}
