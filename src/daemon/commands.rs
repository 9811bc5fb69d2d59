//! Runs a command's work on the master. Starts a thread for each.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::oneshot;

use super::state::Daemon;
use crate::replication::master::Master;

const MASTER_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs long work on a thread of its own, so that any number of commands can wait.
pub async fn on_master(
    daemon: &Daemon,
    work: impl FnOnce(&Arc<Master>) -> Result<String> + Send + 'static,
) -> Result<String> {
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
