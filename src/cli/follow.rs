//! `pts follow`. Changes whom the home follows, through the daemon if it runs. On a master, also dials the
//! subordinates, edits `pts.conf` and reloads.

use anyhow::{Result, bail};

use super::output::say;
use crate::config::{CollectedDir, Config, Home, Invalid, Param};
use crate::daemon::control::requests::FollowMaster;
use crate::daemon::control::{STATUS_PATIENCE, ask, fetch_status, reload};
use crate::daemon::running_pid;
use crate::doctor::names_of_subordinates;
use crate::replication::subordinate::Following;
use crate::wire::printable;

#[derive(clap::Args)]
pub(super) struct FollowArguments {
    /// The master's NODE_NAME
    node_name: String,
    /// Step down as master even if no subordinate has that name
    #[arg(long)]
    force: bool,
    /// On a collector: the directory that is to follow that master
    #[arg(long, value_name = "DIR")]
    dir: Option<CollectedDir>,
}

pub(super) async fn run(home: &Home, arguments: &FollowArguments) -> Result<()> {
    let name = &arguments.node_name;
    if name.is_empty() {
        bail!(Invalid("give the NODE_NAME of the master to follow".into()));
    }
    Param::named("NODE_NAME")?.check(name)?;
    let config = home.config()?;
    let dir = arguments.dir.clone();
    let collected = home.collected_dirs();
    match &dir {
        Some(dir) if !collected.contains(dir) => bail!(Invalid(format!("no master has replicated into {dir}"))),
        None if !collected.is_empty() => {
            bail!(Invalid("this node is a collector; name the directory with --dir".into()))
        }
        _ => {}
    }
    let follower = dir.as_ref().map_or("this node".into(), ToString::to_string);
    let followers_home = dir.as_ref().map_or(home.clone(), |dir| home.for_collected(dir));
    if config.is_master() && config.node_name == *name {
        bail!(Invalid(format!(
            "{name} is this master itself; run this on the node that should follow it, or give the two different NODE_NAMEs"
        )));
    }
    let is_running = running_pid(home).is_some();
    if config.is_master() && !arguments.force {
        check_successor(home, &config, name, is_running).await?;
    }
    let previous = Following::load(&followers_home).ok().and_then(|following| following.master);
    if is_running {
        ask(home, &FollowMaster { name: name.clone(), dir }, None).await?;
    } else {
        home.make_dirs()?;
        Following::choose(&followers_home, name)?;
    }
    if config.is_master() {
        home.edit_config(|file| {
            ["SUBORDINATES", "AWAITED"].iter().try_for_each(|name| Ok(file.set(Param::named(name)?, "")?))
        })?;
    }
    // The daemon is asked for its role, because `pts.conf` may have changed since the daemon read it.
    if is_running && fetch_status(home, STATUS_PATIENCE).await?.role == "master" {
        reload(home).await?;
    }
    match previous {
        _ if config.is_master() => say(format_args!("this node has stepped down, and follows {name}")),
        Some(previous) if previous.name != *name => {
            say(format_args!("{follower} now follows {name}, and takes nothing more from {}", printable(previous.name)))
        }
        _ => say(format_args!("{follower} now follows {name}")),
    }
}

/// A master steps down only for one of its subordinates, so that a typing error cannot stop replication.
async fn check_successor(home: &Home, config: &Config, name: &str, is_running: bool) -> Result<()> {
    let mut names = Vec::new();
    if is_running {
        let status = fetch_status(home, STATUS_PATIENCE).await?;
        names.extend(status.subordinates.into_iter().filter_map(|subordinate| subordinate.name));
    }
    let is_listed_host = config.subordinates.iter().any(|subordinate| subordinate.address.host == name);
    if is_listed_host || names.iter().any(|known| known == name) {
        return Ok(());
    }
    let answers = names_of_subordinates(home, config).await?;
    // Without a daemon that remembers its name, a subordinate that does not answer may be the one that is meant.
    let is_unknowable = !is_running && answers.contains(&None);
    names.extend(answers.into_iter().flatten());
    if is_unknowable || names.iter().any(|known| known == name) {
        return Ok(());
    }
    names.sort();
    names.dedup();
    let known =
        if names.is_empty() { "none of which answers".into() } else { format!("which are {}", names.join(", ")) };
    bail!(Invalid(format!(
        "{name} is not among this master's subordinates, {known}; correct the name, or add --force to step down all the same"
    )))
}
