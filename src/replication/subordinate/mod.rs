//! The subordinate: takes one session at a time, from the one master that it follows.

mod answers;
mod following;

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::{Mutex, MutexGuard, watch};

use answers::Answers;
pub use following::Following;

use crate::config::Home;
use crate::engine::sink::{Destination, Driver, Sink};
use crate::engine::window_for;
use crate::io::blocking;
use crate::link::{GREETING_PATIENCE, Link};
use crate::store::{Ledger, Staging, Tree};
use crate::telemetry::TransferLog;
use crate::wire::hello::{MAX_GREETING_BYTES, Node, Reply, Resume, Token, Welcome};
use crate::wire::printable;

pub struct Subordinate {
    home: Home,
    log: Arc<TransferLog>,
    /// Whoever holds this has the session. The ledger is opened for the first one.
    turn: Mutex<Option<Arc<Ledger>>>,
    /// Changes whenever the present session must end.
    dismissals: watch::Sender<()>,
    /// The address by which the connected master dialled.
    connected_via: RefCell<Option<String>>,
}

/// A master that was let in, and has not been welcomed yet.
pub struct Admitted<'a> {
    subordinate: &'a Subordinate,
    turn: MutexGuard<'a, Option<Arc<Ledger>>>,
    dismissed: watch::Receiver<()>,
    destination: Arc<Destination>,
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
            turn: Mutex::new(None),
            dismissals: watch::Sender::new(()),
            connected_via: RefCell::new(None),
        }
    }

    pub fn is_connected(&self) -> bool {
        self.connected_via.borrow().is_some()
    }

    /// Ends the session, and returns once all that it published is durable.
    pub async fn dismiss(&self) {
        self.dismissals.send_replace(());
        self.turn.lock().await.take();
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
        let mut turn = self.turn.lock().await;
        let (data_dir, ledger_path, ledger) = (data_dir.to_owned(), self.home.state("ledger.redb"), turn.clone());
        let (log, peer) = (self.log.clone(), printable(&caller.name));
        let destination = blocking(move || {
            let tree = Tree::open(&data_dir).map_err(|error| {
                anyhow!("its DATA_DIR {} cannot be opened: {error}; create or mount it", data_dir.display())
            })?;
            let staging = Staging::open(&tree)?;
            staging.reclaim(Duration::MAX);
            let ledger = ledger.map_or_else(|| Ledger::open(&ledger_path).map(Arc::new), Ok)?;
            anyhow::Ok(Arc::new(Destination { tree, staging, ledger, log, peer }))
        })
        .await?;
        *turn = Some(destination.ledger.clone());
        let (answers, window) = (Arc::new(Answers::new(destination.clone())), window_for(1));
        let answering = answers.clone();
        let (sink, driver) = Sink::new(
            destination.clone(),
            window,
            Arc::new(move |query| answering.answer(query).map_err(|error| format!("{error:#}"))),
        );
        Ok(Admitted { subordinate: self, turn, dismissed, destination, via, answers, window, driver, sink })
    }
}

impl Admitted<'_> {
    /// Runs the session, and returns why it ended.
    pub async fn serve(self, link: Link, node: Node, session: Token, stop: impl Future<Output = ()>) -> anyhow::Error {
        let Self { subordinate, mut turn, mut dismissed, destination, via, answers, window, driver, .. } = self;
        let ledger = destination.ledger.clone();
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
                driver.run(link, stop).await.into()
            }
        };
        subordinate.connected_via.take();
        answers.session_ended.store(true, Relaxed);
        // After an I/O error redb refuses everything until it is opened again.
        if !blocking(move || ledger.is_usable()).await {
            turn.take();
        }
        ended
    }
}
