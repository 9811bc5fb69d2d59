//! The master: a watcher writes the journal, and for each subordinate two feeders read it.

mod compare;
mod describe;
mod doubts;
mod events;
mod feeder;
mod hold;
mod index;
mod peer;
mod prune;
mod recorder;
mod scan;
mod scrub;
mod status;
mod troubles;
mod verify;
mod wait;
mod watcher;
mod watches;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::AbortHandle;

use index::{Index, Node, Nodes};
pub use peer::Dialling;
use peer::Peer;
pub use prune::Terms as PruneTerms;
pub use status::{FileError, SubordinateStatus};

use crate::config::{Address, Config, Home, Patterns};
use crate::engine::source::Totals;
use crate::io::blocking;
use crate::replication::requests::PAGE_ENTRIES;
use crate::store::Tree;
use crate::telemetry::TransferLog;
use crate::wire::RelPath;

/// How long a stopping master waits for its threads to let go of the index.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

/// The parameters that decide what is sent.
pub struct Rules {
    priority: Patterns,
    exclude: Patterns,
    append_only: Patterns,
    propagate_deletes: bool,
    scrub_every: Option<Duration>,
}

impl From<&Config> for Rules {
    fn from(config: &Config) -> Self {
        let Config { priority, exclude, append_only, propagate_deletes, scrub_every, .. } = config.clone();
        Self { priority, exclude, append_only, propagate_deletes, scrub_every }
    }
}

/// Something that `wait`, `verify` or `prune` has to say about one path.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub path: String,
    pub subordinate: Option<String>,
    pub text: String,
    pub is_failure: bool,
}

impl Finding {
    fn note(path: &RelPath, peer: Option<&Peer>, text: String) -> Self {
        Self { path: path.to_string(), subordinate: peer.map(|peer| peer.address.to_string()), text, is_failure: false }
    }

    fn failed(path: &RelPath, peer: Option<&Peer>, text: String) -> Self {
        Self { is_failure: true, ..Self::note(path, peer, text) }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.subordinate {
            Some(subordinate) => write!(out, "{}: {} (subordinate {subordinate})", self.path, self.text),
            None => write!(out, "{}: {}", self.path, self.text),
        }
    }
}

/// Whoever ran a long command.
pub trait Client: Sync {
    fn report(&self, finding: Finding);
    fn has_left(&self) -> bool;
}

/// What the master's threads share.
pub struct Master {
    pub tree: Tree,
    is_remote: bool,
    index: Index,
    index_path: PathBuf,
    log: Arc<TransferLog>,
    watcher: watcher::Handle,
    rules: Mutex<Arc<Rules>>,
    peers: Mutex<Vec<Arc<Peer>>>,
    troubles: Mutex<troubles::Troubles>,
    /// Until the first scan ends, a change may have happened while the master was down.
    cold: AtomicBool,
    /// All that the first scan found has been written to disk.
    has_saved_first_scan: AtomicBool,
    stopped: AtomicBool,
}

impl Master {
    fn rules(&self) -> Arc<Rules> {
        self.rules.lock().clone()
    }

    fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().clone()
    }

    fn positions(&self) -> Vec<(String, [u64; 2])> {
        self.peers().iter().map(|peer| (peer.address.to_string(), peer.state.lock().positions)).collect()
    }

    fn wake_feeders(&self) {
        self.peers().iter().for_each(|peer| peer.wake());
    }

    pub fn is_cold(&self) -> bool {
        self.cold.load(Relaxed)
    }

    pub fn has_saved_first_scan(&self) -> bool {
        self.has_saved_first_scan.load(Relaxed)
    }

    fn has_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    fn explain_index_failure(&self, error: &anyhow::Error) -> anyhow::Error {
        let path = self.index_path.display();
        anyhow::anyhow!(
            "cannot write the index {path}: {error:#}; if its disk is full, free some space, and replication resumes"
        )
    }

    /// Visits the nodes at or under `top` without holding the index open between pages.
    fn each_page(&self, top: &RelPath, mut visit: impl FnMut(Vec<Node>) -> Result<()>) -> Result<()> {
        let mut after = None;
        loop {
            let nodes = self.index.read()?.nodes_under(top, after.as_ref(), PAGE_ENTRIES)?;
            let Some(last) = nodes.last() else { return Ok(()) };
            after = Some(last.path.clone());
            visit(nodes)?;
        }
    }
}

/// A running master. It lives on the daemon's thread.
pub struct Role {
    pub master: Arc<Master>,
    dialling: Dialling,
    sessions: HashMap<Address, AbortHandle>,
    watcher: JoinHandle<Result<()>>,
}

impl Role {
    /// Starts watching. `configure` then brings in the subordinates.
    pub async fn start(home: &Home, tree: Tree, config: &Config, dialling: Dialling) -> Result<Self> {
        let index_path = home.state("index.redb");
        let scrub_position = home.state("scrub.json");
        let path = index_path.clone();
        let index = blocking(move || Index::open(&path)).await?;
        let (watcher, mailbox) = watcher::Handle::new()?;
        let master = Arc::new(Master {
            is_remote: tree.is_remote(),
            tree,
            index,
            index_path,
            log: Arc::new(TransferLog::new(home.log("sender.log"))),
            watcher,
            rules: Mutex::new(Arc::new(config.into())),
            peers: Mutex::default(),
            troubles: Mutex::default(),
            cold: AtomicBool::new(true),
            has_saved_first_scan: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        });
        let (watching, scrubbing) = (master.clone(), master.clone());
        let watcher =
            std::thread::Builder::new().name("pts-watch".into()).spawn(move || watcher::run(&watching, mailbox))?;
        std::thread::Builder::new().name("pts-scrub".into()).spawn(move || scrub::run(&scrubbing, &scrub_position))?;
        Ok(Self { master, dialling, sessions: HashMap::new(), watcher })
    }

    /// Subordinates that stay in the list are not disturbed. `totals` outlives the role.
    pub fn configure(&mut self, config: &Config, totals: &mut HashMap<Address, Arc<Totals>>) {
        *self.master.rules.lock() = Arc::new(Rules::from(config));
        self.master.watcher.rules_changed();
        self.sessions
            .extract_if(|address, _| !config.subordinates.contains(address))
            .for_each(|(_, session)| session.abort());
        let known = self.master.peers();
        let find_or_start = |address: &Address| {
            known.iter().find(|peer| peer.address == *address).cloned().unwrap_or_else(|| {
                let peer = Arc::new(Peer::new(address.clone(), totals.entry(address.clone()).or_default().clone()));
                let session =
                    tokio::task::spawn_local(peer.clone().keep_connected(self.master.clone(), self.dialling.clone()));
                self.sessions.insert(address.clone(), session.abort_handle());
                peer
            })
        };
        let peers = config.subordinates.iter().map(find_or_start).collect();
        *self.master.peers.lock() = peers;
    }

    /// False if the role must be stopped and started again.
    pub fn is_healthy(&self) -> bool {
        !self.watcher.is_finished() && self.master.tree.is_in_place()
    }

    /// Returns the error that ended the watcher, if one did.
    pub async fn stop(self) -> Result<()> {
        let Self { master, sessions, watcher, .. } = self;
        master.stopped.store(true, Relaxed);
        sessions.values().for_each(AbortHandle::abort);
        master.watcher.stop();
        blocking(move || {
            let ended = watcher.join().unwrap_or_else(|_| Err(anyhow::anyhow!("the watcher failed")));
            let deadline = Instant::now() + STOP_PATIENCE;
            while Arc::strong_count(&master) > 1 && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
            ended
        })
        .await
    }
}
