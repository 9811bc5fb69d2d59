//! What the daemon's tasks share: the parameters in force, and the running roles. Reads or makes the node's id.
//!
//! The tasks take turns on one thread, so no borrow of a `RefCell` here may be held across an `await`.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::sync::watch;

use super::preflight::CheckedConfig;
use crate::config::{Config, Home};
use crate::engine::{Placement, Receivers};
use crate::link::Keys;
use crate::pool::worker::WorkerRole;
use crate::replication::master::MasterRole;
use crate::replication::subordinate::{Following, Subordinate};
use crate::wire::hello::Node;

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
    pub subordinate: Subordinate,
    pub master: RefCell<Option<MasterRole>>,
    /// Why the master last failed. A new master can fail the same way, so the cause stays until one has saved its
    /// first scan.
    pub master_problem: RefCell<Option<String>>,
    pub worker: RefCell<Option<Rc<WorkerRole>>>,
    /// Why the node is not the worker that it should be.
    pub worker_problem: RefCell<Option<String>>,
}

impl Daemon {
    pub fn new(home: &Home, checked: &CheckedConfig) -> Result<Self> {
        Ok(Self {
            home: home.clone(),
            started: Instant::now(),
            config: checked.config.clone().into(),
            placement: checked.placement.clone().into(),
            receivers: Arc::new(Receivers::new(&checked.placement)).into(),
            node: watch::Sender::new(Node { id: home.node_id()?, name: checked.config.node_name.clone(), term: 0 }),
            keys: watch::Sender::new(checked.keys.clone()),
            reloads: watch::Sender::new(Ok(())),
            subordinate: Subordinate::new(home),
            master: RefCell::default(),
            master_problem: RefCell::default(),
            worker: RefCell::default(),
            worker_problem: RefCell::default(),
        })
    }

    /// Makes these the parameters in force. The roles that are running are left to the caller.
    pub fn adopt(&self, checked: &CheckedConfig) {
        self.config.replace(checked.config.clone());
        self.keys.send_replace(checked.keys.clone());
        self.node.send_modify(|node| {
            node.name.clone_from(&checked.config.node_name);
            node.term = Following::load(&self.home).unwrap_or_default().term_as_master();
        });
        if self.placement() != checked.placement {
            self.placement.replace(checked.placement.clone());
            self.receivers.replace(Arc::new(Receivers::new(&checked.placement)));
        }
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
        if !config.is_master() {
            return format!("subordinate {common}");
        }
        format!("master {common}, compression level {}, {} sender(s)", config.compression_level, config.sender_threads)
    }
}
