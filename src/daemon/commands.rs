//! Runs a command's work on the master. Starts a thread for each.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::oneshot;

use super::state::Daemon;
use crate::replication::master::Master;

const MASTER_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs long work on a thread of its own, so that any number of commands can wait.
pub async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    std::thread::Builder::new().name("pts-command".into()).spawn(move || done.send(work()).is_ok())?;
    outcome.await?
}

pub async fn on_master(
    daemon: &Daemon,
    work: impl FnOnce(&Arc<Master>) -> Result<String> + Send + 'static,
) -> Result<String> {
    let master = await_master(daemon).await?;
    on_own_thread(move || work(&master)).await
}

/// What passes this node's replica on. `None` unless the node is a relay.
///
/// It waits for the first scan, because a change during that scan would be taken for one that nobody had watched.
pub async fn await_relay(daemon: &Daemon) -> Result<Option<Arc<Master>>> {
    while daemon.config().is_relay() {
        let relay = await_master(daemon).await?;
        if relay.is_relay() && !relay.is_cold() {
            return Ok(Some(relay));
        }
        tokio::time::sleep(MASTER_POLL_INTERVAL).await;
    }
    Ok(None)
}

/// Waits out the moment in which the master is being started again.
async fn await_master(daemon: &Daemon) -> Result<Arc<Master>> {
    loop {
        if !daemon.config().sends() {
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
