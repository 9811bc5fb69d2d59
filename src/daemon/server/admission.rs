//! Judges whether this node would take a master's replication, and changes nothing. Reads the home and `DATA_DIR`.
//!
//! Errors are worded for the master's operator, who is told them.

use anyhow::{Result, anyhow, bail, ensure};
use rustix::fs::Access;

use crate::config::CollectedDir;
use crate::daemon::preflight::open_data_dir;
use crate::daemon::state::Daemon;
use crate::link::Caller;
use crate::replication::subordinate::Following;
use crate::store::{KnownVolumes, Refilled};
use crate::wire::hello::Node;

/// The most relays between a master and any node.
const MOST_RELAYS: usize = 8;

/// The only directory that the caller's key opens. `None` for a set key.
pub fn scope_of(daemon: &Daemon, caller: &Caller) -> Result<Option<CollectedDir>> {
    let keys = daemon.keys.borrow();
    // A key that was revoked during the handshake must not pass for a set key.
    let key = caller.key.as_ref().filter(|key| keys.takes_calls_with(key));
    Ok(keys.dir_opened_by(key.ok_or(anyhow!("its key was withdrawn"))?).cloned())
}

pub fn check_scope(scope: Option<&CollectedDir>, dir: Option<&CollectedDir>) -> Result<()> {
    match scope {
        Some(opened) if scope != dir => bail!("that key opens only the directory {opened}"),
        _ => Ok(()),
    }
}

/// `above` has the ids of the nodes above a caller that is a relay.
pub fn check_layout(daemon: &Daemon, caller: &Node, above: &[String], dir: Option<&CollectedDir>) -> Result<()> {
    let own = daemon.node.borrow();
    let name = &own.name;
    let is_loop = above.contains(&own.id) || (caller.id == own.id && !above.is_empty());
    ensure!(!is_loop, "the files come through {name} already, so that would be a loop; take it out of RELAY_TO");
    ensure!(above.len() <= MOST_RELAYS, "it would be behind more than {MOST_RELAYS} relays");
    if daemon.is_master() {
        let advice = match dir {
            Some(_) => "collect with another instance there".into(),
            None => Following::load(&daemon.home).unwrap_or_default().advice_between_masters(&own, caller),
        };
        bail!("{name} is a master itself and takes no replication; {advice}");
    }
    let Some(dir) = dir else {
        ensure!(daemon.collector.count() == 0, "{name} is a collector; add a directory to its address, as in HOST/DIR");
        return Ok(());
    };
    ensure!(
        !daemon.subordinate.has_followed() && !daemon.config().is_relay(),
        "{name} is a subordinate or a relay for all of its DATA_DIR; collect with another instance there"
    );
    daemon.collector.check(dir)
}

/// Has a refusal that names `pts follow` name the directory too.
pub fn for_dir(refusal: anyhow::Error, dir: Option<&CollectedDir>) -> anyhow::Error {
    match dir {
        Some(dir) => anyhow!(format!("{refusal:#}").replace("`pts follow ", &format!("`pts follow --dir {dir} "))),
        None => refusal,
    }
}

/// The room for this master's files, or why the master would be refused.
pub fn free_bytes_for(daemon: &Daemon, caller: &Node, dir: Option<&CollectedDir>) -> Result<u64> {
    check_layout(daemon, caller, &[], dir)?;
    let home = dir.map_or(daemon.home.clone(), |dir| daemon.home.for_collected(dir));
    Following::load(&home)?.admit(caller).map_err(|refusal| for_dir(refusal, dir))?;
    let tree = open_data_dir(&daemon.home, &daemon.config())?;
    KnownVolumes::load(&daemon.home, Refilled::DataDir, tree.location())?.check()?;
    let cure = "give that to ptsd's user, and under systemd add it to ReadWritePaths";
    rustix::fs::access(tree.location(), Access::WRITE_OK)
        .map_err(|error| anyhow!("it cannot write in its DATA_DIR: {error}; {cure}"))?;
    Ok(tree.capacity()?.free_bytes)
}
