//! The subordinate: takes one session at a time, from the one master that it follows. A collector has one for each directory.

mod answers;
mod collector;
mod following;
mod mending;
mod opening;
mod prune;
mod replica;
mod session;
mod troubles;

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{Mutex, MutexGuard, watch};

pub use collector::Collector;
pub use following::Following;
pub use mending::Mending;
pub use opening::open_volumes;
use opening::{OpenReplica, open_replica};
pub use prune::Pruner;
use replica::Replica;
pub use session::Terms;
use troubles::ReplicaTroubles;

use super::master::Master;
use super::set::{MasterParams, SetRecord};
use crate::config::{CollectedDir, Home};
use crate::engine::sink::Sink;
use crate::files::target::Destination;
use crate::history::History;
use crate::io::blocking;
use crate::store::{Ledger, Owner, Spelling, Staging, Tree, redo};
use crate::telemetry::TransferLog;
use crate::wire::hello::Node;
use crate::wire::{RelPath, Standing};

const LEDGER: &str = "ledger.redb";
/// A master that has paused this node says so every two seconds.
const PAUSE_LASTS: Duration = Duration::from_secs(6);

/// The session that is open.
#[derive(Clone)]
struct CurrentSession {
    /// The address by which the master dialled.
    via: String,
    sink: Sink,
    replica: Arc<Replica>,
}

pub struct Subordinate {
    /// For a collector's directory, the home has that directory's state.
    pub home: Home,
    pub dir: Option<CollectedDir>,
    pub log: Arc<TransferLog>,
    pub troubles: Arc<ReplicaTroubles>,
    pub history: Arc<History>,
    /// The lag that the master last told of, and when it did.
    lag: Cell<Option<(Duration, Instant)>>,
    paused_by_master_at: Cell<Option<Instant>>,
    /// The ids of the nodes above this one.
    pub above: watch::Sender<Vec<String>>,
    /// The master's parameters, by which a relay goes.
    pub masters_params: watch::Sender<MasterParams>,
    /// While there is a hook: the event position at which it came into force.
    pub hook_since: Cell<Option<u64>>,
    /// Opened when first needed.
    ledger: Mutex<Option<Arc<Ledger>>>,
    /// Held while a caller is judged, so that two that call at once are told apart.
    door: Mutex<()>,
    /// Whoever holds this has the session.
    turn: Mutex<()>,
    /// Changes whenever the present session must end.
    dismissals: watch::Sender<()>,
    connection: RefCell<Option<CurrentSession>>,
}

impl Subordinate {
    pub fn new(home: Home, dir: Option<CollectedDir>, log: Arc<TransferLog>) -> Self {
        // A file that cannot be read is reported when a master calls.
        let set = SetRecord::load(&home).ok().flatten();
        Self {
            above: watch::Sender::new(Following::load(&home).unwrap_or_default().above),
            masters_params: watch::Sender::new(set.map(|set| set.params).unwrap_or_default()),
            home,
            dir,
            log,
            paused_by_master_at: Cell::default(),
            hook_since: Cell::default(),
            troubles: Arc::default(),
            history: Arc::default(),
            lag: Cell::default(),
            ledger: Mutex::default(),
            door: Mutex::default(),
            turn: Mutex::default(),
            dismissals: watch::Sender::new(()),
            connection: RefCell::new(None),
        }
    }

    /// Where the replica is, on a node with this `DATA_DIR`.
    pub fn location_in(&self, data_dir: &Path) -> PathBuf {
        self.dir.as_ref().map_or(data_dir.into(), |dir| data_dir.join(dir.as_str()))
    }

    /// Where the replica is in `DATA_DIR`.
    pub fn top(&self) -> Result<RelPath> {
        Ok(RelPath::new(self.pause_name().unwrap_or_default())?)
    }

    /// The name under which it is paused. `None` for the node itself.
    pub fn pause_name(&self) -> Option<&str> {
        self.dir.as_ref().map(CollectedDir::as_str)
    }

    pub fn note_paused_by(&self, master: &Node) {
        if Following::load(&self.home).is_ok_and(|following| following.master_id() == Some(&master.id)) {
            self.paused_by_master_at.set(Some(Instant::now()));
        }
    }

    pub fn is_paused_by_master(&self) -> bool {
        !self.is_connected() && self.paused_by_master_at.get().is_some_and(|at| at.elapsed() < PAUSE_LASTS)
    }

    /// Whether this node has ever had a master.
    pub fn has_followed(&self) -> bool {
        !Following::load(&self.home).is_ok_and(|following| following == Following::default())
    }

    pub fn is_connected(&self) -> bool {
        self.connection.borrow().is_some()
    }

    /// The age of the oldest change that this node lacks. `None` while no master is connected.
    pub fn lag(&self) -> Option<Duration> {
        let aged = |(lag, told_at): (Duration, Instant)| {
            if lag.is_zero() { lag } else { lag.saturating_add(told_at.elapsed()) }
        };
        self.is_connected().then(|| self.lag.get().map_or(Duration::ZERO, aged))
    }

    /// All that keeps files from arriving here.
    pub fn faults(&self) -> Vec<(RelPath, String)> {
        let mut faults = self.troubles.list(self.is_connected());
        faults.extend(self.connection.borrow().iter().flat_map(|open| open.replica.failing()));
        faults
    }

    /// Ends the present session. The receiver changes when the caller's own must end.
    async fn take_turn(&self) -> (MutexGuard<'_, ()>, watch::Receiver<()>) {
        self.dismissals.send_replace(());
        let dismissed = self.dismissals.subscribe();
        (self.turn.lock().await, dismissed)
    }

    /// Ends the session, and returns once all that it published is durable.
    pub async fn dismiss(&self) {
        let _turn = self.take_turn().await;
        self.troubles.clear();
        self.ledger.lock().await.take_if(|ledger| Arc::strong_count(ledger) == 1);
    }

    pub async fn ledger(&self) -> Result<Arc<Ledger>> {
        let mut open = self.ledger.lock().await;
        let path = self.home.state(LEDGER);
        let has_hook = self.hook_since.get().is_some();
        let open_ledger = move || {
            let ledger = Ledger::open(&path)?;
            // A hook may have outlived the last daemon, and have moved its file.
            if has_hook
                && let position @ 1.. = ledger.hook_position()
                && let Some(event) = ledger.events_after(position, 1)?.first()
            {
                ledger.lend(&event.path);
            }
            anyhow::Ok(ledger)
        };
        let ledger = match open.take() {
            Some(ledger) => ledger,
            None => Arc::new(blocking(open_ledger).await?),
        };
        let ledger = open.insert(ledger).clone();
        if let Some(since) = self.hook_since.get().filter(|_| ledger.hook_position() == 0) {
            let ledger = ledger.clone();
            blocking(move || ledger.begin_hook(since)).await?;
        }
        Ok(ledger)
    }

    /// Like `ledger`, but makes none.
    pub async fn existing_ledger(&self) -> Result<Option<Arc<Ledger>>> {
        let exists = self.ledger.lock().await.is_some() || self.home.state(LEDGER).exists();
        if exists { self.ledger().await.map(Some) } else { Ok(None) }
    }

    /// Finishes the patches that a crash cut short. Call it at the start in either role, because a master may have
    /// been a subordinate then.
    pub async fn finish_patches(&self, tree: Tree) -> Result<()> {
        if !redo::is_unfinished(&tree) {
            return Ok(());
        }
        let ledger = self.ledger().await?;
        let home = self.home.clone();
        blocking(move || {
            // A file on a volume that is not mounted would be taken for gone.
            open_volumes(&home, tree.location())?;
            ledger.finish_patches(&tree, &Staging::open(&tree, Owner::Replication)?)
        })
        .await
    }

    /// `None` if this node has never had a master.
    async fn read_ledger<T: Send + 'static>(&self, read: fn(&Ledger) -> Result<T>) -> Result<Option<T>> {
        if !self.has_followed() {
            return Ok(None);
        }
        let ledger = self.ledger().await?;
        blocking(move || read(&ledger).map(Some)).await
    }

    /// The files here that are not known to be consistent.
    pub async fn torn_files(&self) -> Result<Vec<RelPath>> {
        Ok(self.read_ledger(Ledger::torn_files).await?.unwrap_or_default())
    }

    pub async fn standing(&self) -> Result<Option<Standing>> {
        self.read_ledger(Ledger::standing).await
    }

    /// Call with the turn. `peer` names the source in the log.
    async fn open_destination(
        &self,
        data_dir: &Path,
        peer: String,
        relay: Option<Arc<Master>>,
    ) -> Result<(Arc<Destination>, Arc<Replica>)> {
        let ledger = self.ledger().await?;
        let opening = {
            let home = self.home.clone();
            let data_dir = data_dir.to_owned();
            let ledger = ledger.clone();
            let history = self.history.clone();
            blocking(move || open_replica(&home, &data_dir, ledger, history))
        };
        let OpenReplica { tree, staging, mut replica } = match opening.await {
            Ok(opened) => opened,
            Err(error) => {
                self.reopen_if_failed(ledger).await;
                return Err(error);
            }
        };
        replica.relay = relay;
        let replica = Arc::new(replica);
        let destination = Destination {
            tree,
            staging,
            spelling: Spelling::default(),
            twins: Default::default(),
            ahead: Default::default(),
            guard: replica.clone(),
            history: self.history.clone(),
            log: self.log.clone(),
            peer,
        };
        Ok((Arc::new(destination), replica))
    }

    pub async fn reopen_if_failed(&self, ledger: Arc<Ledger>) {
        if !blocking(move || ledger.is_usable()).await {
            self.ledger.lock().await.take();
        }
    }
}
