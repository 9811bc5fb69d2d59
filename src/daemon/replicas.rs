//! The commands and the upkeep of what this node receives: its own replica, or a collector's directories.
//! Touches `DATA_DIR` and the ledgers.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::task::spawn_local;

use super::arrivals::{self, KEEP_EVENTS};
use super::commands::{await_relay, on_master, on_own_thread};
use super::preflight::open_data_dir;
use super::state::Daemon;
use crate::io::blocking;
use crate::replication::master::{Client, PruneTally, Quorum};
use crate::replication::subordinate::{Following, Pruner, Subordinate, open_volumes};
use crate::replication::unlink::PruneTerms;
use crate::store::Tree;
use crate::wire::{RelPath, printable};

const TIDY_HISTORY_EVERY: Duration = Duration::from_secs(1);
const FIRST_LEDGER_TIDY_AFTER: Duration = Duration::from_secs(600);
const TIDY_LEDGER_EVERY: Duration = Duration::from_secs(24 * 3600);

pub fn start_tasks(daemon: &Rc<Daemon>, replica: &Rc<Subordinate>) {
    spawn_local(keep_tidy(daemon.clone(), replica.clone()));
    spawn_local(arrivals::keep_running_hook(daemon.clone(), replica.clone()));
}

async fn tidy_ledger(daemon: &Daemon, replica: &Subordinate) -> Result<()> {
    let Some(ledger) = replica.existing_ledger().await? else { return Ok(()) };
    let home = replica.home.clone();
    let location = replica.location_in(&daemon.data_dir());
    let has_hook = daemon.config().on_arrival.is_some();
    blocking(move || {
        ledger.trim_events(KEEP_EVENTS, has_hook)?;
        // The files on a volume that is not mounted are not gone.
        open_volumes(&home, &location)?;
        ledger.tidy_former(&Tree::open(&location)?, KEEP_EVENTS)
    })
    .await
}

/// Has a task of its own, because a disk may hang.
async fn keep_tidy(daemon: Rc<Daemon>, replica: Rc<Subordinate>) {
    let mut last_complaint = None;
    let mut ledger_due_at = Instant::now() + FIRST_LEDGER_TIDY_AFTER;
    loop {
        let history = replica.history.clone();
        let location = replica.location_in(&daemon.data_dir());
        let is_master = daemon.is_master();
        // Status tells of a `DATA_DIR` that cannot be opened.
        let tidying = blocking(move || Tree::open(&location).map_or(Ok(()), |tree| history.tidy(&tree, is_master)));
        let complaint = tidying.await.err().map(|error| error.to_string());
        if let Some(cause) = complaint.as_ref().filter(|_| complaint != last_complaint) {
            tracing::warn!("cannot tidy the history: {cause}");
        }
        last_complaint = complaint;
        if Instant::now() >= ledger_due_at && !is_master {
            ledger_due_at = Instant::now() + TIDY_LEDGER_EVERY;
            if let Err(error) = tidy_ledger(&daemon, &replica).await {
                tracing::warn!("cannot tidy the ledger: {error:#}");
            }
        }
        tokio::time::sleep(TIDY_HISTORY_EVERY).await;
    }
}

/// `pts prune`. Returns the closing line.
pub async fn prune(
    daemon: &Daemon,
    tops: Vec<RelPath>,
    terms: PruneTerms,
    quorum: Quorum,
    client: impl Client + Send + 'static,
) -> Result<String> {
    if daemon.is_master() {
        return on_master(daemon, move |master| {
            let mut tally = PruneTally::new(terms, &client);
            master.prune(&tops, &quorum, &mut tally, &|_| true).map(|()| tally.closing_line())
        })
        .await;
    }
    let relay = await_relay(daemon).await?;
    let has_quorum = quorum.count.is_some() || !quorum.nodes.is_empty();
    ensure!(relay.is_some() || !has_quorum, "this node has no subordinates, so --quorum and --on do not apply");
    let tree = open_data_dir(&daemon.home, &daemon.config())?;
    let has_hook = daemon.config().on_arrival.is_some();
    let mut pruners = Vec::new();
    for replica in daemon.replicas().iter().filter(|replica| replica.has_followed()) {
        open_volumes(&replica.home, &replica.location_in(tree.location()))?;
        pruners.push(Pruner { tree: tree.clone(), top: replica.top()?, ledger: replica.ledger().await?, has_hook });
    }
    ensure!(!pruners.is_empty(), "this node has no subordinates and has had no master, so it has nothing to prune");
    on_own_thread(move || {
        let mut tally = PruneTally::new(terms, &client);
        for top in tops.iter().filter(|top| !top.is_root()) {
            ensure!(tree.stat(top)?.is_some(), "{top}: there is no such file in DATA_DIR");
        }
        for pruner in pruners {
            match &relay {
                Some(relay) => pruner.prune_relay(relay, &tops, &quorum, &mut tally)?,
                None => pruner.prune(&tops, &mut tally, &client)?,
            }
        }
        Ok(tally.closing_line())
    })
    .await
}

/// A collector's directory, by its own name or by that of its master.
fn dir_called(daemon: &Daemon, typed: &str) -> Result<Rc<Subordinate>> {
    if let Some(replica) = typed.parse().ok().and_then(|dir| daemon.collector.get(&dir)) {
        return Ok(replica);
    }
    let has_that_master = |replica: &Rc<Subordinate>| {
        Following::load(&replica.home)
            .is_ok_and(|following| following.master.is_some_and(|master| master.name == typed))
    };
    let name = printable(typed);
    let mut called = daemon.collector.all().into_iter().filter(has_that_master);
    match (called.next(), called.next()) {
        (Some(replica), None) => Ok(replica),
        (Some(_), Some(_)) => bail!("several masters are known as {name}; name the directory"),
        _ if daemon.collector.count() > 0 => {
            bail!("{name} is none of this collector's directories; `pts status` lists them")
        }
        _ => bail!("this node has no subordinates; leave out the name to pause or resume the node itself"),
    }
}

/// `pts pause` and `pts resume`. Returns the closing line, once nothing more moves.
pub async fn pause(daemon: &Daemon, node: Option<String>, is_paused: bool) -> Result<String> {
    let state = if is_paused { "paused" } else { "resumed" };
    let pauses = daemon.pauses.clone();
    let subject = match node {
        Some(node) if daemon.config().sends() => on_master(daemon, move |master| master.pause(node, is_paused)).await?,
        Some(node) => {
            let dir = dir_called(daemon, &node)?.pause_name().context("it is no directory")?.to_owned();
            let known: Vec<_> =
                daemon.collector.all().iter().filter_map(|replica| replica.pause_name().map(Into::into)).collect();
            blocking(move || pauses.set_one(&dir, is_paused, known).map(|()| dir)).await?
        }
        None => {
            let master = daemon.master.borrow().as_ref().map(|role| role.master.clone());
            on_own_thread(move || {
                pauses.set_all(is_paused).map(|()| master.inspect(|master| master.await_paused_sessions()))
            })
            .await?;
            "this node".into()
        }
    };
    for replica in daemon.replicas().iter().filter(|replica| daemon.pauses.is_paused(replica.pause_name())) {
        replica.dismiss().await;
    }
    tracing::info!("{subject} is {state}");
    Ok(format!("{subject} is {state}"))
}
