//! `pts follow`.

use anyhow::{Result, bail};

use super::calls::{STATUS_PATIENCE, ask, fetch_status};
use super::{block_on, reload, say};
use crate::config::{Config, Home, Invalid, Param};
use crate::daemon::control::Request;
use crate::daemon::running_pid;
use crate::replication::subordinate::Following;

/// A master steps down only for one of its subordinates, so that a typing error cannot stop replication.
fn check_successor(home: &Home, config: &Config, name: &str, is_running: bool) -> Result<()> {
    let remembered = if is_running { fetch_status(home, STATUS_PATIENCE)?.subordinates } else { Vec::new() };
    let mut names: Vec<_> = remembered.into_iter().filter_map(|subordinate| subordinate.name).collect();
    if names.iter().chain(config.subordinates.iter().map(|address| &address.host)).any(|known| known == name) {
        return Ok(());
    }
    let asked = block_on(crate::doctor::names_of_subordinates(home, config))?;
    let is_unknowable = !is_running && asked.contains(&None);
    names.extend(asked.into_iter().flatten());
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

pub(super) fn run(home: &Home, name: &str, force: bool) -> Result<()> {
    if name.is_empty() {
        bail!(Invalid("give the NODE_NAME of the master to follow".into()));
    }
    Param::named("NODE_NAME")?.apply(&mut Config::default(), name)?;
    let config = home.config_file()?.config()?;
    let was_master = !config.subordinates.is_empty();
    if was_master && config.node_name == name {
        bail!(Invalid(format!(
            "{name} is this master itself; run this on the node that should follow it, or give the two different NODE_NAMEs"
        )));
    }
    let is_running = running_pid(home).is_some();
    if was_master && !force {
        check_successor(home, &config, name, is_running)?;
    }
    let previous = Following::load(home).ok().and_then(|following| following.master);
    if is_running {
        ask(home, &Request::Follow { name: name.into() }, None)?;
    } else {
        home.make_dirs()?;
        Following::choose(home, name)?;
    }
    if was_master {
        home.edit_config(|file| Ok(file.set(Param::named("SUBORDINATES")?, "")?))?;
    }
    if is_running && fetch_status(home, STATUS_PATIENCE)?.role == "master" {
        reload(home)?;
    }
    match previous.filter(|previous| previous.name != name) {
        _ if was_master => say(format_args!("this node has stepped down, and follows {name}")),
        Some(previous) => {
            let previous = crate::wire::printable(previous.name);
            say(format_args!("this node now follows {name}, and takes nothing more from {previous}"))
        }
        None => say(format_args!("this node now follows {name}")),
    }
}
