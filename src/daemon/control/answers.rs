//! The daemon's answer to each request of `requests.rs`. Touches whatever the request asks for.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::{mpsc, oneshot};

use super::requests::{
    AsJson, AwaitPaths, AwaitReload, FollowMaster, PrunePaths, ReadDataDir, ReadLatencies, ReadStatus, ReadyForSignal,
    VerifyPaths,
};
use crate::daemon::state::Daemon;
use crate::daemon::status::read_status;
use crate::replication::master::{Client, Finding, Master};
use crate::replication::subordinate::Following;
use crate::telemetry::latency::Latencies;
use crate::wire::request::{Answer, Call, Request, Responder, Update, route};

const MASTER_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) async fn answer(daemon: &Daemon, call: &Call, updates: mpsc::Sender<Update>) -> Result<Answer> {
    route!(call, {
        ReadStatus => AsJson(read_status(daemon).await),
        ReadLatencies => Latencies::now(),
        ReadDataDir => daemon.data_dir().into_os_string(),
        AwaitPaths { paths }, responder => {
            let client = UpdateSender { responder, updates };
            on_master(daemon, move |master| master.wait(&paths, &client)).await?
        },
        VerifyPaths { paths, repair }, responder => {
            let client = UpdateSender { responder, updates };
            on_master(daemon, move |master| master.verify(&paths, repair, &client)).await?
        },
        PrunePaths { paths, terms }, responder => {
            let client = UpdateSender { responder, updates };
            on_master(daemon, move |master| master.prune(&paths, terms, &client)).await?
        },
        FollowMaster { name } => follow(daemon, &name).await?,
        AwaitReload, responder => await_reload(daemon, UpdateSender { responder, updates }).await?,
    })
}

/// Sends the updates of one request to the command that made it.
struct UpdateSender<R> {
    responder: Responder<R>,
    updates: mpsc::Sender<Update>,
}

impl<R: Request<Update = Finding>> Client for UpdateSender<R> {
    fn report(&self, finding: Finding) {
        // The send fails only if the command has left, which `has_left` tells the work.
        let _ = self.updates.blocking_send(self.responder.update(&finding));
    }

    fn has_left(&self) -> bool {
        self.updates.is_closed()
    }
}

async fn follow(daemon: &Daemon, name: &str) -> Result<()> {
    Following::choose(&daemon.home, name)?;
    daemon.subordinate.dismiss().await;
    Ok(())
}

async fn await_reload(daemon: &Daemon, sender: UpdateSender<AwaitReload>) -> Result<String> {
    let mut reloads = daemon.reloads.subscribe();
    sender.updates.send(sender.responder.update(&ReadyForSignal)).await?;
    reloads.changed().await?;
    if let Err(cause) = &*reloads.borrow() {
        bail!("{cause}");
    }
    Ok(daemon.summary())
}

/// Runs long work on a thread of its own, so that any number of commands can wait.
async fn on_master(daemon: &Daemon, work: impl FnOnce(&Master) -> Result<String> + Send + 'static) -> Result<String> {
    let master = await_master(daemon).await?;
    let (done, outcome) = oneshot::channel();
    std::thread::Builder::new().name("pts-command".into()).spawn(move || done.send(work(&master)))?;
    outcome.await?
}

/// Waits out the moment in which the master is being started again.
async fn await_master(daemon: &Daemon) -> Result<Arc<Master>> {
    loop {
        if !daemon.is_master() {
            bail!("this node has no subordinates; run this on the master, or set SUBORDINATES and reload");
        }
        if let Some(role) = &*daemon.master.borrow()
            && role.is_healthy()
        {
            return Ok(role.master.clone());
        }
        if let Some(problem) = &*daemon.master_problem.borrow() {
            bail!("{problem}");
        }
        tokio::time::sleep(MASTER_POLL_INTERVAL).await;
    }
}
