//! A snapshot of the daemon. `pts status --json` prints it as it is.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Daemon;
use crate::engine::sink::RECEIVED;
use crate::io::{PATHS, Paths, blocking};
use crate::pool::worker::{Presence, TransferStatus};
use crate::replication::master::{FileError, SubordinateStatus};
use crate::replication::subordinate::Following;
use crate::store::{KnownVolumes, Refilled, Tree, kept_bytes};
use crate::telemetry::latency::{Latencies, Summaries};
use crate::wire::{RelPath, printable};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub node_name: String,
    pub node_id: String,
    pub role: String,
    pub io_backend: String,
    pub data_dir: String,
    pub uptime_seconds: u64,
    /// The first scan is still running, so the lag may be understated.
    pub scanning: bool,
    /// On a subordinate, the master that it follows.
    pub master: Option<MasterStatus>,
    pub subordinates: Vec<SubordinateStatus>,
    pub errors: Vec<FileError>,
    pub kept_bytes: u64,
    pub vanished_files: u64,
    pub free_bytes: u64,
    pub received_raw_bytes: u64,
    pub received_wire_bytes: u64,
    pub latency: Summaries,
    pub zero_copy: Paths<u64>,
    /// On a worker of a pool.
    pub pool: Option<Presence>,
    /// What this worker is sending to other workers and to readers.
    pub pool_transfers: Vec<TransferStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MasterStatus {
    pub name: String,
    pub connected: bool,
}

impl Daemon {
    pub(super) async fn status(&self) -> Result<Status> {
        let (home, node, is_master) = (self.home.clone(), self.node.borrow().clone(), self.is_master());
        let data_dir = home.data_dir(&self.config.borrow());
        let master = self.master.borrow().as_ref().map(|role| role.master.clone());
        let (problem, connected) = (self.problem.borrow().clone(), self.subordinate.is_connected());
        let (io_backend, uptime_seconds) =
            (self.placement.borrow().backend.name().into(), self.started.elapsed().as_secs());
        let pool = self.pool.borrow().as_ref().map(|role| role.presence());
        let pool_transfers = self.pool.borrow().as_ref().map(|role| role.transfers()).unwrap_or_default();
        let pool_problem = self.pool_problem.borrow().clone();
        let faults = if is_master { Vec::new() } else { self.subordinate.faults() };
        blocking(move || {
            let own_error = |path: &RelPath, cause| FileError { path: path.to_string(), cause, subordinate: None };
            let (subordinates, mut errors) =
                master.as_ref().map_or(Ok(Default::default()), |master| master.status()).unwrap_or_else(|error| {
                    (Vec::new(), vec![own_error(&RelPath::ROOT, format!("cannot read the index: {error:#}"))])
                });
            errors.extend(problem.map(|cause| own_error(&RelPath::ROOT, cause)));
            errors.extend(faults.into_iter().map(|(path, cause)| own_error(&path, cause)));
            if !is_master && errors.is_empty() {
                let fallen = KnownVolumes::load(&home, Refilled::DataDir, &data_dir)
                    .and_then(|volumes| Ok(volumes.check()?))
                    .err();
                errors.extend(fallen.map(|error| own_error(&RelPath::ROOT, format!("{error:#}"))));
            }
            errors.extend(pool_problem.map(|cause| own_error(&RelPath::ROOT, cause)));
            let following = Following::load(&home).ok().filter(|_| !is_master).unwrap_or_default();
            let followed = following.master.map(|master| master.name).or(following.awaited);
            Ok(Status {
                version: env!("CARGO_PKG_VERSION").into(),
                node_name: node.name,
                node_id: node.id,
                role: if is_master { "master" } else { "subordinate" }.into(),
                io_backend,
                data_dir: printable(data_dir.as_os_str().as_encoded_bytes()),
                uptime_seconds,
                scanning: master.as_ref().is_some_and(|master| master.is_cold()),
                master: followed.map(|name| MasterStatus { name: printable(name), connected }),
                subordinates,
                errors,
                kept_bytes: Tree::open(&data_dir).map_or(0, |tree| kept_bytes(&tree)),
                vanished_files: master.map_or(0, |master| master.vanished_count()),
                free_bytes: Tree::open(&data_dir).and_then(|tree| tree.space()).map_or(0, |(free, _)| free),
                received_raw_bytes: RECEIVED.raw_bytes.load(Relaxed),
                received_wire_bytes: RECEIVED.wire_bytes.load(Relaxed),
                latency: Latencies::now().summaries(),
                zero_copy: PATHS.snapshot(),
                pool,
                pool_transfers,
            })
        })
        .await
    }
}
