//! Runs `ON_ARRIVAL` for one replica's events, one at a time and in order. Reads the ledger and the replica.

use std::fs::File;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::process::HookLock;
use crate::config::Home;
use crate::daemon::commands::{await_relay, on_own_thread};
use crate::daemon::state::{Daemon, HookActivity};
use crate::io::blocking;
use crate::replication::master::{FailureCollector, Quorum};
use crate::replication::subordinate::{Subordinate, open_volumes};
use crate::store::{ANY_EVENT, ArrivalEvent, ConsumedFile, Ledger, Record, Tree, Trust, content, stat_of};
use crate::telemetry::TransferLog;
use crate::wire::{Kind, Stat};

const FIRST_RETRY_AFTER: Duration = Duration::from_millis(500);
const SLOWEST_RETRY_AFTER: Duration = Duration::from_secs(30);
/// A hook that needs longer is left to its supervisor.
const STOP_PATIENCE: Duration = Duration::from_secs(3);

fn fingerprint_if_unwritten((file, before): (File, Stat)) -> Option<u64> {
    let fingerprint = content::fingerprint_of(&file, before.size).ok()?;
    stat_of(&file).ok()?.has_contents_of(&before).then_some(fingerprint)
}

/// One try at one event. It blocks.
struct HookTry {
    home: Home,
    location: PathBuf,
    ledger: Arc<Ledger>,
    command: Vec<String>,
    event: ArrivalEvent,
    log: Arc<TransferLog>,
}

impl HookTry {
    /// Returns why the event needs no hook, if it needs none. Fails while the file is not as it arrived.
    fn excuse(&self, tree: &Tree) -> Result<Option<&'static str>> {
        let Self { ledger, event: ArrivalEvent { path, token, size, mtime, .. }, .. } = self;
        let _at_rest = ledger.publishing.write();
        let found = tree.stat(path)?.filter(|found| found.kind == Kind::File);
        let known = ledger.last_known(path)?;
        if known.is_some_and(|record| ![0, *token].contains(&record.arrival)) {
            return Ok(Some("a later file has taken its place"));
        }
        let is_intact = found.is_some_and(|found| {
            known.map_or((found.size, found.meta.mtime) == (*size, *mtime), |record| !record.is_altered(&found))
        });
        if is_intact {
            return Ok(None);
        }
        let Some(record) = ledger.get(path)?.filter(|record: &Record| record.trust.is_wanted()) else {
            // If the file ever comes again, it is news.
            ledger.drop_former(std::slice::from_ref(path))?;
            return Ok(Some("the master has renamed or deleted it"));
        };
        ledger.set_trust(&[(path.clone(), record)], Trust::Stale)?;
        bail!("it is missing or was changed here, and the master has yet to send it again")
    }

    /// Returns whether the command has succeeded, now or under an earlier daemon.
    fn run_command(&self, tree: &Tree, lock: &HookLock) -> Result<bool> {
        let ArrivalEvent { path, position, .. } = &self.event;
        let file = self.location.join(path.as_path());
        let shown = crate::wire::printable(file.as_os_str().as_encoded_bytes());
        if lock.has_succeeded(*position) {
            return Ok(true);
        }
        if let Some(excuse) = self.excuse(tree)? {
            tracing::warn!("ON_ARRIVAL does not run for {shown}: {excuse}");
            self.log.write([format!("skipped position={position} path={shown}")]);
            return Ok(false);
        }
        let (output, cause) = lock.run(&self.home, &self.command, &file, *position)?;
        let verdict = format!("{} position={position} path={shown}", if cause.is_some() { "failed" } else { "ran" });
        self.log.write(output.into_iter().map(|line| format!("> {line}")).chain([verdict]));
        cause.map_or(Ok(true), |cause| bail!("{cause}"))
    }

    fn run(&self) -> Result<()> {
        // A file on a volume that is not mounted would be taken for gone.
        open_volumes(&self.home, &self.location)?;
        let tree = Tree::open(&self.location)?;
        self.ledger.lend(&self.event.path);
        // Without the lock the loan goes on, because an earlier hook may have the file.
        let lock = HookLock::take(&self.home)?;
        let ArrivalEvent { path, size, mtime, .. } = &self.event;
        let (size, mtime) =
            tree.stat(path).ok().flatten().map_or((*size, *mtime), |found| (found.size, found.meta.mtime));
        // The descriptor still reads the bytes once the hook has taken their name away.
        let held = tree.open_file(path).ok();
        let consumed =
            || ConsumedFile { size, mtime, fingerprint: held.and_then(fingerprint_if_unwritten).unwrap_or(0) };
        let outcome = self.run_command(&tree, &lock).and_then(|has_succeeded| {
            self.ledger.finish_hook(&self.event, (has_succeeded && tree.stat(path)?.is_none()).then(consumed))
        });
        self.ledger.end_loan();
        outcome
    }
}

struct HookRunner {
    daemon: Rc<Daemon>,
    replica: Rc<Subordinate>,
}

impl HookRunner {
    fn show(&self, change: impl FnOnce(&mut HookActivity)) {
        change(self.daemon.hooks.borrow_mut().entry(self.replica.dir.clone()).or_default());
    }

    /// A hook may take the file away, so on a relay it waits until the nodes behind have it.
    async fn await_nodes_behind(&self, event: &ArrivalEvent, ledger: &Ledger) -> Result<()> {
        let Some(relay) = await_relay(&self.daemon).await? else { return Ok(()) };
        let found = Tree::open(&self.daemon.data_dir()).ok().and_then(|tree| tree.stat(&event.path).ok()?);
        let Some((found, record)) = found.zip(ledger.last_known(&event.path)?) else { return Ok(()) };
        // Nobody could mend such a file, so the relay will never pass it on.
        if !record.describes(&found) && ledger.get(&event.path)?.is_none() {
            return Ok(());
        }
        self.show(|activity| activity.problem = Some("it waits until the nodes behind this relay have it".into()));
        let caller = Arc::new(());
        let client = FailureCollector::new(&caller);
        let path = event.path.clone();
        on_own_thread(move || relay.wait(&[path], &Quorum::default(), &client).and_then(|_| client.into_result()))
            .await?;
        self.show(|activity| activity.problem = None);
        Ok(())
    }

    fn may_run(&self) -> bool {
        // On a master, a file that a hook took away would be deleted everywhere.
        !self.daemon.is_master()
            && !self.daemon.is_stopping.get()
            && !self.daemon.pauses.is_paused(self.replica.pause_name())
    }

    /// Deals with the next event, once there is one.
    async fn step(&self, command: Vec<String>) -> Result<()> {
        let Self { daemon, replica } = self;
        let mut reloads = daemon.reloads.subscribe();
        let mut any_event = ANY_EVENT.subscribe();
        let Some(ledger) = replica.existing_ledger().await? else { return Ok(any_event.changed().await?) };
        let mut last_event = ledger.last_event.subscribe();
        let position = ledger.hook_position();
        let reading = ledger.clone();
        let Some(event) = blocking(move || reading.events_after(position, 1)).await?.pop() else {
            // The ledger can be closed only while nobody holds it, and that ends this wait too.
            drop(ledger);
            tokio::select! {
                _ = last_event.changed() => return Ok(()),
                _ = reloads.changed() => return Ok(()),
            }
        };
        let path = event.path.clone();
        self.await_nodes_behind(&event, &ledger).await.with_context(|| path.to_string())?;
        if !self.may_run() {
            return Ok(());
        }
        let location = replica.location_in(&daemon.data_dir());
        let attempt =
            HookTry { home: replica.home.clone(), location, ledger, command, event, log: daemon.hook_log.clone() };
        self.show(|activity| activity.running = Some(path.clone()));
        let ledger = attempt.ledger.clone();
        let outcome = on_own_thread(move || attempt.run()).await;
        self.show(|activity| activity.running = None);
        if outcome.is_err() {
            replica.reopen_if_failed(ledger).await;
        }
        outcome.with_context(|| path.to_string())
    }

    fn note_outcome(&self, outcome: &Result<()>) {
        let problem = outcome.as_ref().err().map(|error| format!("{error:#}"));
        self.show(|activity| {
            if let Some(cause) = problem.as_ref().filter(|_| problem != activity.problem) {
                tracing::warn!("ON_ARRIVAL will be tried again for {cause}");
            }
            activity.problem = problem;
        });
    }
}

pub async fn keep_running_hook(daemon: Rc<Daemon>, replica: Rc<Subordinate>) {
    let runner = HookRunner { daemon: daemon.clone(), replica: replica.clone() };
    let mut rest = FIRST_RETRY_AFTER;
    while !daemon.is_stopping.get() {
        let mut reloads = daemon.reloads.subscribe();
        daemon.pauses.until(replica.pause_name(), false).await;
        let Some(command) = daemon.config().on_arrival.clone().filter(|_| runner.may_run()) else {
            runner.note_outcome(&Ok(()));
            if daemon.config().on_arrival.is_none()
                && let Ok(Some(ledger)) = replica.existing_ledger().await
            {
                ledger.end_loan();
            }
            let _ = reloads.changed().await;
            continue;
        };
        let outcome = runner.step(command).await;
        runner.note_outcome(&outcome);
        if outcome.is_ok() {
            rest = FIRST_RETRY_AFTER;
        } else if tokio::time::timeout(rest, reloads.changed()).await.is_err() {
            rest = (rest * 2).min(SLOWEST_RETRY_AFTER);
        }
    }
}

/// Gives the hooks that are running a moment to end.
pub async fn await_running_hooks(daemon: &Daemon) {
    let waiting = async {
        while daemon.hooks.borrow().values().any(|activity| activity.running.is_some()) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let _ = tokio::time::timeout(STOP_PATIENCE, waiting).await;
}
