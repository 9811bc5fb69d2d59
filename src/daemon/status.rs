//! The daemon's status, which `pts status --json` prints as it is. Reads the daemon's state, the index and the disk.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::replica_status::{DirectoryStatus, HookStatus, MasterStatus, directory_of, hook_of, master_of};
use super::state::Daemon;
use crate::config::{Address, Home};
use crate::engine::sink::RECEIVED;
use crate::history::history_start;
use crate::io::{PATHS, Paths, blocking};
use crate::pool::worker::{Presence, TransferStatus};
use crate::replication::master::Master;
use crate::replication::report::{FileError, SubordinateStatus, TreeStatus};
use crate::store::{KnownVolumes, Refilled, Tree, kept_bytes};
use crate::telemetry::latency::{Latencies, Summaries};
use crate::wire::{RelPath, Standing, printable};

#[derive(Debug, Serialize, Deserialize)]
pub struct DaemonStatus {
    pub version: String,
    pub node_name: String,
    pub node_id: String,
    /// `master` or `subordinate`.
    pub role: String,
    /// `pts pause` has stopped all of this node's replication.
    pub paused: bool,
    pub io_backend: String,
    pub data_dir: String,
    pub uptime_seconds: u64,
    /// The first scan is still running, so the lag may be understated.
    pub scanning: bool,
    /// On a subordinate, the master that it follows.
    pub master: Option<MasterStatus>,
    /// On a subordinate that has had a master, how far it has come.
    pub position: Option<PositionStatus>,
    /// The earliest moment that `pts restore --at` can bring back from this node.
    pub history_since: Option<String>,
    /// With `ON_ARRIVAL`, once a master has connected.
    pub hook: Option<HookStatus>,
    /// On a collector.
    pub directories: Vec<DirectoryStatus>,
    /// Each relay is followed by the nodes behind it.
    pub subordinates: Vec<SubordinateStatus>,
    /// The `WHOLE_FILES` that wait for their writers.
    pub open_files: Vec<String>,
    pub awaited: Vec<AwaitedStatus>,
    pub errors: Vec<FileError>,
    /// The files that were sent while they were being written, and are not known to be consistent on a replica.
    pub inconsistent_files: Vec<String>,
    pub kept_bytes: u64,
    pub vanished_files: u64,
    pub free_bytes: u64,
    pub received_raw_bytes: u64,
    pub received_wire_bytes: u64,
    pub latency: Summaries,
    pub zero_copy: Paths<u64>,
    /// Only a worker of a pool has this part.
    pub pool: Option<Presence>,
    /// What this worker is sending to other workers and to readers.
    pub pool_transfers: Vec<TransferStatus>,
}

/// Of two subordinates, the one with the later term is further, and within a term the one with the higher position.
#[derive(Debug, Serialize, Deserialize)]
pub struct PositionStatus {
    pub term: u64,
    pub position: u64,
    /// The same for `PRIORITY` files, which have an order of their own.
    pub priority_position: u64,
    /// When a change last became durable here.
    pub last_change: Option<String>,
    pub last_change_unix_seconds: Option<f64>,
}

impl From<Standing> for PositionStatus {
    fn from(Standing { era, positions: [position, priority_position], changed_at }: Standing) -> Self {
        Self {
            term: era.term,
            position,
            priority_position,
            last_change: changed_at.map(|time| time.to_string()),
            last_change_unix_seconds: changed_at.map(|time| time.micros() as f64 / 1e6),
        }
    }
}

/// A node in `AWAITED`.
#[derive(Debug, Serialize, Deserialize)]
pub struct AwaitedStatus {
    pub address: String,
    pub problem: Option<String>,
}

/// Copies what the main thread knows, and leaves the rest to a blocking thread, because a disk may hang.
pub async fn read_status(daemon: &Daemon) -> DaemonStatus {
    let mut inputs = StatusInputs::copy_from(daemon);
    if !inputs.is_master {
        // A ledger that cannot be read shows among the errors once a master calls.
        inputs.torn_files = daemon.subordinate.torn_files().await.unwrap_or_default();
        inputs.standing = daemon.subordinate.standing().await.unwrap_or_default();
        inputs.followed = master_of(&daemon.subordinate).await;
        inputs.hook = hook_of(daemon, &daemon.subordinate).await;
        let collected = daemon.collector.all();
        inputs.directories = join_all(collected.iter().map(|replica| directory_of(daemon, replica))).await;
        for replica in collected {
            let Ok(top) = replica.top() else { continue };
            let faults = replica.faults().into_iter().map(|(path, cause)| (top.join(path.as_bytes()), cause));
            let error = |(path, cause): (std::io::Result<_>, _)| {
                own_error(&path.unwrap_or(top.clone()), format!("in {top}: {cause}"))
            };
            inputs.replication_errors.extend(faults.map(error));
        }
    }
    blocking(move || inputs.into_status()).await
}

/// What only the main thread may look at.
struct StatusInputs {
    home: Home,
    data_dir: PathBuf,
    node_name: String,
    node_id: String,
    io_backend: &'static str,
    uptime_seconds: u64,
    is_master: bool,
    master: Option<Arc<Master>>,
    is_paused: bool,
    followed: Option<MasterStatus>,
    hook: Option<HookStatus>,
    directories: Vec<DirectoryStatus>,
    standing: Option<Standing>,
    awaited: Vec<AwaitedStatus>,
    /// Why the master has stopped, or what the subordinate cannot write.
    replication_errors: Vec<FileError>,
    torn_files: Vec<RelPath>,
    worker_problem: Option<String>,
    pool: Option<Presence>,
    pool_transfers: Vec<TransferStatus>,
}

impl StatusInputs {
    fn copy_from(daemon: &Daemon) -> Self {
        let mut replication_errors = Vec::new();
        if let Some(problem) = daemon.master_problem.borrow().clone() {
            replication_errors.push(own_error(&RelPath::ROOT, problem));
        }
        if !daemon.is_master() {
            for (path, cause) in daemon.subordinate.faults() {
                replication_errors.push(own_error(&path, cause));
            }
        }
        if let Some(role) = &*daemon.master.borrow() {
            for node in daemon.config().bandwidth_limit.nodes().filter(|node| role.master.is_no_subordinate(node)) {
                let cause =
                    format!("BANDWIDTH_LIMIT names {}, which is none of this node's subordinates", printable(node));
                replication_errors.push(own_error(&RelPath::ROOT, cause));
            }
        }
        let awaited = |address: &Address| AwaitedStatus {
            address: address.to_string(),
            problem: daemon.summons_problems.borrow().get(address).cloned(),
        };
        let node = daemon.node.borrow();
        let worker = daemon.worker.borrow();
        Self {
            home: daemon.home.clone(),
            data_dir: daemon.data_dir(),
            node_name: node.name.clone(),
            node_id: node.id.clone(),
            io_backend: daemon.placement().backend.name(),
            uptime_seconds: daemon.started.elapsed().as_secs(),
            is_master: daemon.is_master(),
            master: daemon.master.borrow().as_ref().map(|role| role.master.clone()),
            is_paused: daemon.pauses.is_paused(None),
            followed: None,
            hook: None,
            directories: Vec::new(),
            standing: None,
            awaited: daemon.config().awaited.iter().map(awaited).collect(),
            replication_errors,
            torn_files: daemon.master.borrow().as_ref().map(|role| role.master.torn_files()).unwrap_or_default(),
            worker_problem: daemon.worker_problem.borrow().clone(),
            pool: worker.as_ref().map(|role| role.presence()),
            pool_transfers: worker.as_ref().map(|role| role.transfers()).unwrap_or_default(),
        }
    }

    fn into_status(mut self) -> DaemonStatus {
        let TreeStatus { subordinates, mut errors } = self.read_index();
        errors.append(&mut self.replication_errors);
        if !self.is_master
            && errors.is_empty()
            && let Err(error) = self.check_mounted()
        {
            errors.push(own_error(&RelPath::ROOT, format!("{error:#}")));
        }
        if let Some(problem) = self.worker_problem.take() {
            errors.push(own_error(&RelPath::ROOT, problem));
        }
        let tree = Tree::open(&self.data_dir).ok();
        let collected =
            self.directories.iter().filter_map(|collected| Tree::open(&self.data_dir.join(&collected.dir)).ok());
        let kept_bytes = tree.clone().into_iter().chain(collected).map(|tree| kept_bytes(&tree)).sum();
        DaemonStatus {
            master: self.followed,
            paused: self.is_paused,
            hook: self.hook,
            directories: self.directories,
            open_files: self
                .master
                .iter()
                .flat_map(|master| master.open_files())
                .map(|path| path.to_string())
                .collect(),
            version: env!("CARGO_PKG_VERSION").into(),
            node_name: self.node_name,
            node_id: self.node_id,
            role: if self.is_master { "master" } else { "subordinate" }.into(),
            io_backend: self.io_backend.into(),
            data_dir: printable(self.data_dir.as_os_str().as_encoded_bytes()),
            uptime_seconds: self.uptime_seconds,
            scanning: self.master.as_ref().is_some_and(|master| master.is_cold()),
            position: self.standing.map(Into::into),
            history_since: tree.as_ref().and_then(|tree| history_start(tree).ok()?).map(|start| start.to_string()),
            subordinates,
            awaited: self.awaited,
            errors,
            inconsistent_files: self.torn_files.iter().map(RelPath::to_string).collect(),
            kept_bytes,
            vanished_files: self.master.map_or(0, |master| master.vanished_count()),
            free_bytes: tree.and_then(|tree| tree.capacity().ok()).map_or(0, |capacity| capacity.free_bytes),
            received_raw_bytes: RECEIVED.raw_bytes.load(Relaxed),
            received_wire_bytes: RECEIVED.wire_bytes.load(Relaxed),
            latency: Latencies::now().summaries(),
            zero_copy: PATHS.snapshot(),
            pool: self.pool,
            pool_transfers: self.pool_transfers,
        }
    }

    /// A running master's subordinates, and its failing files.
    fn read_index(&self) -> TreeStatus {
        let Some(master) = &self.master else { return Default::default() };
        master.status().unwrap_or_else(|error| {
            let errors = vec![own_error(&RelPath::ROOT, format!("cannot read the index: {error:#}"))];
            TreeStatus { subordinates: Vec::new(), errors }
        })
    }

    fn check_mounted(&self) -> Result<()> {
        Ok(KnownVolumes::load(&self.home, Refilled::DataDir, &self.data_dir)?.check()?)
    }
}

/// An error of this node, as opposed to one of its subordinates.
fn own_error(path: &RelPath, cause: String) -> FileError {
    FileError { path: path.to_string(), cause, subordinate: None }
}
