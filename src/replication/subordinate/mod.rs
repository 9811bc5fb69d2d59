//! The subordinate: takes one session at a time, from the one master that it follows.

mod answers;
mod following;

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::{Mutex, MutexGuard, watch};

use answers::Answers;
pub use following::Following;

use crate::config::Home;
use crate::engine::sink::{Destination, Driver, Policy, Sink};
use crate::engine::window_for;
use crate::io::blocking;
use crate::link::{GREETING_PATIENCE, Link};
use crate::store::{Ledger, Owner, Staging, Tree};
use crate::telemetry::TransferLog;
use crate::wire::hello::{MAX_GREETING_BYTES, Node, Reply, Resume, Token, Welcome};
use crate::wire::printable;

pub struct Subordinate {
    home: Home,
    pub log: Arc<TransferLog>,
    /// Opened when first needed.
    ledger: Mutex<Option<Arc<Ledger>>>,
    /// Whoever holds this has the session.
    turn: Mutex<()>,
    /// Changes whenever the present session must end.
    dismissals: watch::Sender<()>,
    /// The address by which the connected master dialled.
    connected_via: RefCell<Option<String>>,
}

/// A master that was let in, and has not been welcomed yet.
pub struct Admitted<'a> {
    subordinate: &'a Subordinate,
    _turn: MutexGuard<'a, ()>,
    dismissed: watch::Receiver<()>,
    ledger: Arc<Ledger>,
    via: String,
    answers: Arc<Answers>,
    window: usize,
    driver: Driver,
    pub sink: Sink,
}

impl Subordinate {
    pub fn new(home: &Home) -> Self {
        let log = Arc::new(TransferLog::new(home.log("receiver.log")));
        Self {
            home: home.clone(),
            log,
            ledger: Mutex::default(),
            turn: Mutex::default(),
            dismissals: watch::Sender::new(()),
            connected_via: RefCell::new(None),
        }
    }

    /// Whether this node has ever had a master.
    pub fn has_followed(&self) -> bool {
        !Following::load(&self.home).is_ok_and(|following| following == Following::default())
    }

    pub fn is_connected(&self) -> bool {
        self.connected_via.borrow().is_some()
    }

    /// Ends the session, and returns once all that it published is durable.
    pub async fn dismiss(&self) {
        self.dismissals.send_replace(());
        let _turn = self.turn.lock().await;
        self.ledger.lock().await.take_if(|ledger| Arc::strong_count(ledger) == 1);
    }

    pub async fn ledger(&self) -> Result<Arc<Ledger>> {
        let (mut open, path) = (self.ledger.lock().await, self.home.state("ledger.redb"));
        let ledger = match open.take() {
            Some(ledger) => ledger,
            None => Arc::new(blocking(move || Ledger::open(&path)).await?),
        };
        Ok(open.insert(ledger).clone())
    }

    /// Errors are worded for the master's operator, who is told them.
    pub async fn admit(&self, caller: &Node, via: String, data_dir: &Path) -> Result<Admitted<'_>> {
        let before = Following::load(&self.home)?;
        let mut following = before.clone();
        following.admit(caller)?;
        if let Some(other) = self.connected_via.borrow().as_ref().filter(|other| **other != via) {
            bail!("it is the same node as {}; list it only once in SUBORDINATES", printable(other));
        }
        if following != before {
            following.save(&self.home)?;
        }
        // The master has given up on any session that is still open here.
        self.dismissals.send_replace(());
        let dismissed = self.dismissals.subscribe();
        let (_turn, ledger) = (self.turn.lock().await, self.ledger().await?);
        let (data_dir, policy) = (data_dir.to_owned(), Policy::Replica(ledger.clone()));
        let (log, peer) = (self.log.clone(), printable(&caller.name));
        let destination = blocking(move || {
            let tree = Tree::open(&data_dir).map_err(|error| {
                anyhow!("its DATA_DIR {} cannot be opened: {error}; create or mount it", data_dir.display())
            })?;
            let staging = Staging::open(&tree, Owner::Replication).map_err(|error| {
 anyhow!("{error}; ptsd there must be able to write in {}: check its owner, its space, and ReadWritePaths under systemd", data_dir.display())
})?;
            anyhow::Ok(Arc::new(Destination { tree, staging, policy, log, peer }))
        })
        .await?;

        let (answers, window) = (Arc::new(Answers::new(destination.clone(), ledger.clone())), window_for(1));
        let answering = answers.clone();
        let (sink, driver) = Sink::new(
            destination.clone(),
            window,
            Arc::new(move |query| answering.answer(query).map_err(|error| format!("{error:#}"))),
        );
        Ok(Admitted { subordinate: self, _turn, dismissed, ledger, via, answers, window, driver, sink })
    }
}

impl Admitted<'_> {
    /// Runs the session, and returns why it ended.
    pub async fn serve(self, link: Link, node: Node, session: Token, stop: impl Future<Output = ()>) -> anyhow::Error {
        let Self { subordinate, _turn, mut dismissed, ledger, via, answers, window, driver, .. } = self;

        let begin = async {
            let (run, marks) = ledger.position()?;
            link.send_message(&Reply::Welcome(Welcome { node, session, window: window as u32, run, marks })).await?;
            let resume = tokio::time::timeout(GREETING_PATIENCE, link.recv_message::<Resume>(MAX_GREETING_BYTES));
            let Resume { run, valid_through } = resume.await.context("the master fell silent")??;
            let ledger = ledger.clone();
            blocking(move || ledger.resume(run, valid_through)).await
        };
        let ended = match begin.await {
            Err(error) => error,
            Ok(()) => {
                subordinate.connected_via.replace(Some(via));
                let stop = async {
                    tokio::select! {
                        _ = dismissed.changed() => {}
                        () = answers.displaced.notified() => {}
                        () = stop => {}
                    }
                };
                driver.run(link, stop, drop).await.into()
            }
        };
        subordinate.connected_via.take();
        answers.session_ended.store(true, Relaxed);
        // After an I/O error redb refuses everything until it is opened again.
        if !blocking(move || ledger.is_usable()).await {
            subordinate.ledger.lock().await.take();
        }
        ended
    }
}
