//! What the daemon's tasks share: the parameters in force, and the running roles. Reads or makes the node's id.
//!
//! The tasks take turns on one thread, so no borrow of a `RefCell` here may be held across an `await`.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use tokio::sync::{Mutex, mpsc, oneshot, watch};

use super::preflight::CheckedConfig;
use crate::config::{Address, CollectedDir, Config, ConfigFile, Home};
use crate::engine::{Placement, Receivers};
use crate::io::blocking;
use crate::link::Keys;
use crate::pool::worker::WorkerRole;
use crate::replication::master::MasterRole;
use crate::replication::pauses::Pauses;
use crate::replication::set::SetRecord;
use crate::replication::subordinate::{Collector, Following, Subordinate};
use crate::store::present_event_position;
use crate::telemetry::TransferLog;
use crate::wire::RelPath;
use crate::wire::hello::Node;

/// Asks the main loop for a reload, and takes the outcome.
pub type ReloadRequest = oneshot::Sender<Result<(), String>>;

/// What the hook of one replica is doing.
#[derive(Clone, Default)]
pub struct HookActivity {
    pub running: Option<RelPath>,
    /// Why the oldest event is not dealt with yet.
    pub problem: Option<String>,
}

pub struct Daemon {
    pub home: Home,
    pub started: Instant,
    config: RefCell<Rc<Config>>,
    placement: RefCell<Placement>,
    receivers: RefCell<Arc<Receivers>>,
    pub node: watch::Sender<Node>,
    pub keys: watch::Sender<Arc<Keys>>,
    /// The outcome of the latest reload.
    pub reloads: watch::Sender<Result<(), String>>,
    reload_requests: mpsc::UnboundedSender<ReloadRequest>,
    /// What this node tells its subordinates, if it is a master.
    pub sets: watch::Sender<SetRecord>,
    /// Why each node in `AWAITED` is not a subordinate yet.
    pub summons_problems: RefCell<HashMap<Address, String>>,
    /// Held while the node promises, claims or takes over, so that it does one at a time.
    pub changing_role: Mutex<()>,
    pub equalizing: Mutex<()>,
    pub subordinate: Rc<Subordinate>,
    pub collector: Collector,
    pub pauses: Arc<Pauses>,
    /// By the collector's directory. `None` is the node's own replica.
    pub hooks: RefCell<HashMap<Option<CollectedDir>, HookActivity>>,
    pub hook_log: Arc<TransferLog>,
    pub is_stopping: Cell<bool>,
    pub master: RefCell<Option<MasterRole>>,
    /// Why the master last failed. A new master can fail the same way, so the cause stays until one has saved its
    /// first scan.
    pub master_problem: RefCell<Option<String>>,
    pub worker: RefCell<Option<Rc<WorkerRole>>>,
    /// Why the node is not the worker that it should be.
    pub worker_problem: RefCell<Option<String>>,
}

impl Daemon {
    pub fn new(
        home: &Home,
        checked: &CheckedConfig,
        reload_requests: mpsc::UnboundedSender<ReloadRequest>,
    ) -> Result<Self> {
        let log = Arc::new(TransferLog::new(home.log("receiver.log")));
        let daemon = Self {
            home: home.clone(),
            started: Instant::now(),
            config: checked.config.clone().into(),
            placement: checked.placement.clone().into(),
            receivers: Arc::new(Receivers::new(&checked.placement)).into(),
            node: watch::Sender::new(Node { id: home.node_id()?, name: checked.config.node_name.clone(), term: 0 }),
            keys: watch::Sender::new(checked.keys.clone()),
            reloads: watch::Sender::new(Ok(())),
            reload_requests,
            sets: watch::Sender::new(SetRecord::of_master(&checked.config, 0, checked.master_params.clone())),
            summons_problems: RefCell::default(),
            changing_role: Mutex::default(),
            equalizing: Mutex::default(),
            subordinate: Rc::new(Subordinate::new(home.clone(), None, log.clone())),
            collector: Collector::load(home, log),
            pauses: Arc::new(Pauses::load(home)?),
            hooks: RefCell::default(),
            hook_log: Arc::new(TransferLog::new(home.log("hook.log"))),
            is_stopping: Cell::new(false),
            master: RefCell::default(),
            master_problem: RefCell::default(),
            worker: RefCell::default(),
            worker_problem: RefCell::default(),
        };
        daemon.replicas().iter().for_each(|replica| daemon.configure_replica(replica));
        Ok(daemon)
    }

    /// The node's own replica, and a collector's directories.
    pub fn replicas(&self) -> Vec<Rc<Subordinate>> {
        [self.subordinate.clone()].into_iter().chain(self.collector.all()).collect()
    }

    /// `None` for a directory that no master has replicated into.
    pub fn replica_at(&self, dir: Option<&CollectedDir>) -> Option<Rc<Subordinate>> {
        dir.map_or(Some(self.subordinate.clone()), |dir| self.collector.get(dir))
    }

    /// Gives a replica the parameters in force.
    pub fn configure_replica(&self, replica: &Subordinate) {
        let config = self.config();
        replica.history.set_keep(config.keep_versions);
        let since = || replica.hook_since.get().unwrap_or_else(present_event_position);
        replica.hook_since.set(config.on_arrival.is_some().then(since));
    }

    /// Ends the session with every master.
    pub async fn dismiss_masters(&self) {
        futures_util::future::join_all(self.replicas().iter().map(|replica| replica.dismiss())).await;
    }

    /// Makes these the parameters in force. The roles that are running are left to the caller.
    pub fn adopt(&self, checked: &CheckedConfig) {
        self.config.replace(checked.config.clone());
        self.keys.send_replace(checked.keys.clone());
        self.node.send_modify(|node| {
            node.name.clone_from(&checked.config.node_name);
            node.term = Following::load(&self.home).unwrap_or_default().term_as_master();
        });
        self.replicas().iter().for_each(|replica| self.configure_replica(replica));
        if self.is_master() {
            let set = SetRecord::of_master(&checked.config, self.node.borrow().term, checked.master_params.clone());
            set.save(&self.home);
            self.sets.send_replace(set);
        }
        if self.placement() != checked.placement {
            self.placement.replace(checked.placement.clone());
            self.receivers.replace(Arc::new(Receivers::new(&checked.placement)));
        }
    }

    /// Changes `pts.conf`, and returns once the result is in force.
    pub async fn reconfigure(&self, edit: impl FnOnce(&mut ConfigFile) -> Result<()> + Send + 'static) -> Result<()> {
        let home = self.home.clone();
        blocking(move || home.edit_config(edit)).await?;
        let (request, outcome) = oneshot::channel();
        self.reload_requests.send(request)?;
        outcome.await?.map_err(|cause| anyhow!("pts.conf was changed, but the reload failed: {cause}"))
    }

    /// The parameters in force now. A reload replaces them, and does not change the value that was returned.
    pub fn config(&self) -> Rc<Config> {
        self.config.borrow().clone()
    }

    pub fn placement(&self) -> Placement {
        self.placement.borrow().clone()
    }

    pub fn receivers(&self) -> Arc<Receivers> {
        self.receivers.borrow().clone()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.home.data_dir(&self.config())
    }

    /// Whether the parameters call for a master. The role itself may be stopped by a fault.
    pub fn is_master(&self) -> bool {
        self.config().is_master()
    }

    /// One line on what the daemon runs as, for the log, systemd and `ptsconfigure -reload`.
    pub fn summary(&self) -> String {
        let config = self.config();
        let common = format!("{} on port {} with {}", config.node_name, config.port, self.placement().backend.name());
        if config.is_relay() {
            return format!("subordinate {common}, relaying to {} node(s)", config.relay_to.len());
        }
        if !config.is_master() {
            return format!("subordinate {common}");
        }
        format!("master {common}, compression level {}, {} sender(s)", config.compression_level, config.sender_threads)
    }
}
