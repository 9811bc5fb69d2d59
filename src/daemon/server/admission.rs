//! Judges whether this node would take a master's replication, and changes nothing. Reads the home and `DATA_DIR`.

use anyhow::{Result, anyhow, bail};
use rustix::fs::Access;

use crate::daemon::preflight::open_data_dir;
use crate::daemon::state::Daemon;
use crate::replication::subordinate::Following;
use crate::store::{KnownVolumes, Refilled};
use crate::wire::hello::Node;

pub fn refuse_if_master(daemon: &Daemon, caller: &Node) -> Result<()> {
    if daemon.is_master() {
        let own = daemon.node.borrow();
        let advice = Following::load(&daemon.home).unwrap_or_default().advice_between_masters(&own, caller);
        bail!("{} is a master itself and takes no replication; {advice}", own.name);
    }
    Ok(())
}

/// The room for this master's files, or why the master would be refused.
pub fn free_bytes_for(daemon: &Daemon, caller: &Node) -> Result<u64> {
    refuse_if_master(daemon, caller)?;
    Following::load(&daemon.home)?.admit(caller)?;
    let tree = open_data_dir(&daemon.home, &daemon.config())?;
    KnownVolumes::load(&daemon.home, Refilled::DataDir, tree.location())?.check()?;
    let cure = "give that to ptsd's user, and under systemd add it to ReadWritePaths";
    rustix::fs::access(tree.location(), Access::WRITE_OK)
        .map_err(|error| anyhow!("it cannot write in its DATA_DIR: {error}; {cure}"))?;
    Ok(tree.capacity()?.free_bytes)
}
