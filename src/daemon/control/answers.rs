//! The daemon's answer to each request of `requests.rs`. Touches whatever the request asks for.

use anyhow::{Context, Result, bail};
use tokio::sync::mpsc;

use super::requests::{
    AwaitPaths, AwaitReload, EqualizeReplica, FollowMaster, ListEvents, Promote, PrunePaths, ReadDataDir,
    ReadLatencies, ReadStatus, ReadyForSignal, ReloadKeys, SetPaused, VerifyPaths,
};
use crate::config::CollectedDir;
use crate::daemon::commands::on_master;
use crate::daemon::state::Daemon;
use crate::daemon::status::read_status;
use crate::daemon::{arrivals, replicas, switchover};
use crate::link::Keys;
use crate::replication::master::{Client, Finding};
use crate::replication::subordinate::Following;
use crate::telemetry::latency::Latencies;
use crate::wire::request::{Answer, AsJson, Call, Request, Responder, Update, route};

pub(super) async fn answer(daemon: &Daemon, call: &Call, updates: mpsc::Sender<Update>) -> Result<Answer> {
    route!(call, {
        ReadStatus => AsJson(read_status(daemon).await),
        ReadLatencies => Latencies::now(),
        ReadDataDir => daemon.data_dir().into_os_string(),
        AwaitPaths { paths, quorum }, responder => {
            let client = UpdateSender { responder, updates };
            on_master(daemon, move |master| master.wait(&paths, &quorum, &client)).await?
        },
        VerifyPaths { paths, repair, quorum }, responder => {
            let client = UpdateSender { responder, updates };
            on_master(daemon, move |master| master.verify(&paths, repair, &quorum, &client)).await?
        },
        PrunePaths { paths, terms, quorum }, responder => {
            let client = UpdateSender { responder, updates };
            replicas::prune(daemon, paths, terms, quorum, client).await?
        },
        FollowMaster { name, dir } => follow(daemon, &name, dir).await?,
        SetPaused { node, is_paused } => replicas::pause(daemon, node, is_paused).await?,
        ListEvents { since, follows }, responder => {
            let take = async |event| Ok(updates.send(responder.update(&event)).await?);
            arrivals::list_events(daemon, since, follows, take, updates.closed()).await?
        },
        ReloadKeys => drop(daemon.keys.send_replace(Keys::of_home(&daemon.home)?.into())),
        EqualizeReplica => switchover::equalize_with_survivors(daemon).await?,
        Promote { is_forced }, responder => {
            // A promotion has only a few lines to tell, and goes on even if the command has left.
            switchover::promote(daemon, is_forced, &|line| _ = updates.try_send(responder.update(&line))).await?
        },
        AwaitReload, responder => await_reload(daemon, UpdateSender { responder, updates }).await?,
    })
}

/// Sends the updates of one request to the command that made it.
pub(super) struct UpdateSender<R> {
    pub responder: Responder<R>,
    pub updates: mpsc::Sender<Update>,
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

async fn follow(daemon: &Daemon, name: &str, dir: Option<CollectedDir>) -> Result<()> {
    let replica = daemon.replica_at(dir.as_ref()).context("no master has replicated into that directory")?;
    Following::choose(&replica.home, name)?;
    replica.dismiss().await;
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
