//! What the master's threads share. This module holds the tree, the index and the log, and decides nothing.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;
use parking_lot::{Condvar, Mutex};

use super::decisions::Rules;
use super::decisions::index::{IndexNode, ReadIndex};
use super::decisions::watcher::{FaultList, PeerPositions};
use super::index::Index;
use super::mailbox::WatcherHandle;
use super::peer::PeerHandle;
use super::unfinished::Unfinished;
use super::unsent::Unsent;
use super::upstream::Upstream;
use crate::replication::pauses::Pauses;
use crate::replication::requests::{FileFailure, PAGE_ENTRIES};
use crate::store::{Ledger, Tree};
use crate::telemetry::TransferLog;
use crate::wire::RelPath;

/// A wait that a relay runs for its master.
pub struct RelayedWait {
    pub asked_at: Mutex<Instant>,
    pub outcome: Mutex<Option<Result<Vec<FileFailure>, String>>>,
    pub ended: Condvar,
}

/// What a master is made of, beside its tree.
pub struct MasterParts {
    pub index: Index,
    pub log: TransferLog,
    pub watcher: WatcherHandle,
    pub rules: Rules,
    pub pauses: Arc<Pauses>,
    /// A relay's ledger.
    pub ledger: Option<Arc<Ledger>>,
}

pub struct Master {
    pub tree: Tree,
    pub(super) index: Index,
    pub(super) log: Arc<TransferLog>,
    pub(super) watcher: WatcherHandle,
    /// What the watcher could not look at, as it last said.
    pub(super) faults: Mutex<FaultList>,
    pub(super) unsent: Unsent,
    pub(super) unfinished: Unfinished,
    /// Only a relay has one.
    pub(super) upstream: Option<Arc<Upstream>>,
    pub(super) pauses: Arc<Pauses>,
    /// A relay's waits for its master, by their ids.
    pub(super) waits: Mutex<HashMap<u64, Arc<RelayedWait>>>,
    rules: Mutex<Arc<Rules>>,
    peers: Mutex<Vec<Arc<PeerHandle>>>,
    is_cold: AtomicBool,
    has_saved_first_scan: AtomicBool,
    has_stopped: AtomicBool,
}

impl Master {
    pub(super) fn new(tree: Tree, MasterParts { index, log, watcher, rules, pauses, ledger }: MasterParts) -> Self {
        let log = Arc::new(log);
        Self {
            unsent: Unsent::new(tree.clone(), log.clone()),
            tree,
            index,
            log,
            watcher,
            unfinished: Unfinished::default(),
            upstream: ledger.map(|ledger| Upstream::new(ledger).into()),
            pauses,
            waits: Mutex::default(),
            faults: Mutex::default(),
            rules: Mutex::new(Arc::new(rules)),
            peers: Mutex::default(),
            is_cold: AtomicBool::new(true),
            has_saved_first_scan: AtomicBool::new(false),
            has_stopped: AtomicBool::new(false),
        }
    }

    pub(super) fn rules(&self) -> Arc<Rules> {
        self.rules.lock().clone()
    }

    pub(super) fn set_rules(&self, rules: Rules) {
        *self.rules.lock() = Arc::new(rules);
        self.watcher.wake();
    }

    pub(super) fn peers(&self) -> Vec<Arc<PeerHandle>> {
        self.peers.lock().clone()
    }

    pub(super) fn wake_feeders(&self) {
        for peer in self.peers() {
            peer.wake_feeders();
        }
    }

    pub fn is_relay(&self) -> bool {
        self.upstream.is_some()
    }

    pub(super) fn set_peers(&self, peers: Vec<Arc<PeerHandle>>) {
        *self.peers.lock() = peers;
    }

    pub(super) fn positions(&self) -> Vec<PeerPositions> {
        let of =
            |peer: &Arc<PeerHandle>| PeerPositions { address: peer.address.to_string(), positions: peer.positions() };
        self.peers().iter().map(of).collect()
    }

    /// Whether the first scan is still running, so that a change may have happened while the master was down.
    pub fn is_cold(&self) -> bool {
        self.is_cold.load(Relaxed)
    }

    pub(super) fn note_first_scan_applied(&self) {
        self.is_cold.store(false, Relaxed);
    }

    /// Whether all that the first scan found has been written to disk.
    pub fn has_saved_first_scan(&self) -> bool {
        self.has_saved_first_scan.load(Relaxed)
    }

    pub(super) fn note_first_scan_saved(&self) {
        self.has_saved_first_scan.store(true, Relaxed);
    }

    pub fn has_stopped(&self) -> bool {
        self.has_stopped.load(Relaxed)
    }

    pub(super) fn note_stopped(&self) {
        self.has_stopped.store(true, Relaxed);
    }

    pub fn vanished_count(&self) -> u64 {
        self.unsent.vanished_count()
    }

    /// Visits the nodes at or under `top` without holding the index open between pages.
    pub(super) fn each_page(&self, top: &RelPath, mut visit: impl FnMut(Vec<IndexNode>) -> Result<()>) -> Result<()> {
        let mut after = None;
        loop {
            let nodes = self.index.read()?.nodes_under(top, after.as_ref(), PAGE_ENTRIES)?;
            let Some(last) = nodes.last() else { return Ok(()) };
            after = Some(last.path.clone());
            visit(nodes)?;
        }
    }
}
