//! The subordinate: takes one session at a time, from the one master that it follows.

mod answers;
mod following;
mod mending;
mod opening;
mod replica;
mod troubles;

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::{Mutex, MutexGuard, watch};

use answers::Answers;
pub use following::Following;
use following::clone_refusal;
pub use mending::Mending;
pub use opening::open_volumes;
use opening::{OpenReplica, open_replica};
use replica::Replica;
use troubles::ReplicaTroubles;

use super::requests::{MasterNote, Replicate, Resume, Welcome};
use crate::config::Home;
use crate::engine::sink::{Sink, SinkDriver};
use crate::engine::{Receivers, window_for};
use crate::files::target::{Destination, TreeTarget};
use crate::history::History;
use crate::io::blocking;
use crate::link::{Caller, GREETING_PATIENCE, HEARTBEAT};
use crate::store::{Ledger, Owner, Spelling, Staging, Tree, redo};
use crate::telemetry::TransferLog;
use crate::wire::control::{Halt, Lane, ToSource};
use crate::wire::hello::{MAX_GREETING_BYTES, Node, Token};
use crate::wire::request::Responder;
use crate::wire::{RelPath, Standing, printable};

/// The session that is open.
#[derive(Clone)]
struct CurrentSession {
    /// The address by which the master dialled.
    via: String,
    sink: Sink,
    replica: Arc<Replica>,
}

pub struct Subordinate {
    home: Home,
    pub log: Arc<TransferLog>,
    pub troubles: Arc<ReplicaTroubles>,
    pub history: Arc<History>,
    /// The lag that the master last told of, and when it did.
    lag: Cell<Option<(Duration, Instant)>>,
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

/// A master that was let in, and has not been welcomed yet.
pub struct Admitted<'a> {
    subordinate: &'a Subordinate,
    _turn: MutexGuard<'a, ()>,
    dismissed: watch::Receiver<()>,
    ledger: Arc<Ledger>,
    answers: Arc<Answers>,
    window: usize,
    driver: SinkDriver<TreeTarget<Replica>>,
    pub sink: Sink,
}

impl Subordinate {
    pub fn new(home: &Home) -> Self {
        Self {
            home: home.clone(),
            log: Arc::new(TransferLog::new(home.log("receiver.log"))),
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

    /// `master_ip` is where the master's connection came from.
    fn hear(&self, note: MasterNote, master_ip: IpAddr) {
        match note {
            MasterNote::Lag(lag) => self.lag.set(Some((lag, Instant::now()))),
            MasterNote::Set(mut set) => {
                if std::mem::take(&mut set.is_master_guessed) {
                    set.master.host = master_ip.to_string();
                }
                set.save(&self.home);
            }
        }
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
        let path = self.home.state("ledger.redb");
        let ledger = match open.take() {
            Some(ledger) => ledger,
            None => Arc::new(blocking(move || Ledger::open(&path)).await?),
        };
        Ok(open.insert(ledger).clone())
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

    /// Whether the open session's master is still speaking. A master calls again only after it has
    /// hung up, so the caller is then another one.
    async fn is_session_alive(&self) -> bool {
        const LOOK_EVERY: Duration = Duration::from_millis(20);
        // What a master sent before it hung up may still be arriving.
        const LAST_WORDS: Duration = HEARTBEAT;
        let began = tokio::time::Instant::now();
        let mut heard_before = 0;
        while began.elapsed() < LAST_WORDS + 3 * HEARTBEAT {
            let Some(heard) = self.connection.borrow().as_ref().map(|open| open.sink.messages_heard()) else { break };
            if began.elapsed() < LAST_WORDS {
                heard_before = heard;
            } else if heard > heard_before {
                return true;
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
        false
    }

    /// Decides whether the caller is the master to follow. `runs` are its own, newest first.
    async fn judge(&self, caller: &Node, via: &str, runs: &[u64]) -> Result<()> {
        let run = *runs.first().context("the master names no run")?;
        let mut following = Following::load(&self.home)?;
        following.admit(caller)?;
        if let Some(other) = self.connection.borrow().as_ref().filter(|open| open.via != via) {
            bail!("it is the same node as {}; list it only once in SUBORDINATES", printable(&other.via));
        }
        let is_clone = following.is_clone(runs) || self.is_session_alive().await;
        // `pts follow` may have run meanwhile.
        let before = Following::load(&self.home)?;
        following = before.clone();
        following.admit(caller)?;
        if is_clone {
            following.bar_run(run)
        } else {
            following.accept_runs(runs)
        }
        if following != before {
            following.save(&self.home)?;
        }
        if is_clone { Err(clone_refusal(caller)) } else { Ok(()) }
    }

    /// Errors are worded for the master's operator, who is told them.
    pub async fn admit(
        &self,
        caller: &Node,
        via: String,
        runs: &[u64],
        data_dir: &Path,
        receivers: Arc<Receivers>,
    ) -> Result<Admitted<'_>> {
        let _door = self.door.lock().await;
        self.judge(caller, &via, runs).await?;
        // The master has given up on any session that is still open here.
        let (_turn, dismissed) = self.take_turn().await;
        let (destination, replica) = self.open_destination(data_dir, printable(&caller.name)).await?;
        let ledger = replica.ledger.clone();
        self.lag.set(None);
        self.troubles.note_admitted(runs[0]);
        let answers = Arc::new(Answers::new(destination.clone(), replica.clone(), self.troubles.clone()));
        let window = window_for(1);
        let target = Arc::new(TreeTarget::new(destination, replica.clone()));
        let (sink, mut driver) = Sink::new(target, window, receivers);
        driver.takes_brief_appends = true;
        self.connection.replace(Some(CurrentSession { via, sink: sink.clone(), replica }));
        Ok(Admitted { subordinate: self, _turn, dismissed, ledger, answers, window, driver, sink })
    }

    /// Call with the turn. `peer` names the source in the log.
    async fn open_destination(&self, data_dir: &Path, peer: String) -> Result<(Arc<Destination>, Arc<Replica>)> {
        let ledger = self.ledger().await?;
        let opening = {
            let home = self.home.clone();
            let data_dir = data_dir.to_owned();
            let ledger = ledger.clone();
            let history = self.history.clone();
            blocking(move || open_replica(&home, &data_dir, ledger, history))
        };
        let OpenReplica { tree, staging, replica } = match opening.await {
            Ok(opened) => opened,
            Err(error) => {
                self.reopen_if_failed(ledger).await;
                return Err(error);
            }
        };
        let destination = Destination {
            tree,
            staging,
            spelling: Spelling::default(),
            twins: Default::default(),
            guard: replica.clone(),
            history: self.history.clone(),
            log: self.log.clone(),
            peer,
        };
        Ok((Arc::new(destination), replica))
    }

    /// After an I/O error redb refuses everything until it is opened again.
    async fn reopen_if_failed(&self, ledger: Arc<Ledger>) {
        if !blocking(move || ledger.is_usable()).await {
            self.ledger.lock().await.take();
        }
    }
}

impl Admitted<'_> {
    /// Runs the session, and returns why it ended.
    pub async fn serve(
        self,
        caller: &mut Caller,
        responder: Responder<Replicate>,
        node: Node,
        session: Token,
        master_ip: IpAddr,
        stop: impl Future<Output = ()>,
    ) -> anyhow::Error {
        let Self { subordinate, _turn, mut dismissed, ledger, answers, window, driver, .. } = self;
        let begin = async {
            let (run, positions) = ledger.position()?;
            let link =
                caller.accept(responder, &Welcome { node, session, window: window as u32, run, positions }).await?;
            let resume = tokio::time::timeout(GREETING_PATIENCE, link.recv_message::<Resume>(MAX_GREETING_BYTES));
            let Resume { run, valid_through, era } = resume.await.context("the master fell silent")??;
            let ledger = ledger.clone();
            let resumed =
                blocking(move || ledger.resume(run, valid_through, era)).await.context("cannot write the ledger");
            if let Err(error) = &resumed {
                let halt = Halt::new(Lane::Ordered, &RelPath::ROOT, format_args!("{error:#}"));
                subordinate.troubles.note_halt(halt.clone());
                link.send_message(&ToSource::Halted(halt)).await?;
                // Closing with its messages unread would reset the connection, and might lose ours.
                let drain = async { while link.recv_delimited(crate::wire::MAX_MESSAGE_BYTES).await.is_ok() {} };
                let _ = tokio::time::timeout(HEARTBEAT, drain).await;
            }
            resumed.map(|()| link)
        };
        let ended = match begin.await {
            Err(error) => error,
            Ok(link) => {
                let stop = async {
                    tokio::select! {
                        _ = dismissed.changed() => {}
                        () = answers.displaced.notified() => {}
                        () = stop => {}
                    }
                };
                let answer = async |call| {
                    let answers = answers.clone();
                    blocking(move || answers.answer(&call)).await
                };
                let ended = driver.run(link, stop, answer, |note| subordinate.hear(note, master_ip)).await;
                ended.halt.into_iter().for_each(|halt| subordinate.troubles.note_halt(halt));
                anyhow!(ended.cause)
            }
        };
        subordinate.connection.take();
        answers.session_ended.store(true, Relaxed);
        subordinate.reopen_if_failed(ledger).await;
        ended
    }
}
