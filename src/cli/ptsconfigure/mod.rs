//! `ptsconfigure`: its arguments and its four actions. Writes in the home, and asks the daemon to reload.

mod daemon_user;
mod port_holder;
mod rehearsal;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::{ArgGroup, Parser};

use rehearsal::Rehearsal;

use super::dashes::parse_with_single_dashes;
use super::exit::{Exit, finish};
use super::foreground::block_on;
use super::home_option::HomeOption;
use super::output::{columns, say, warn};
use crate::config::{Home, KeyFile, KeyOutcome, PARAMS, Param, parse_assignments};
use crate::daemon::{control, running_pid};
use crate::replication::subordinate::Following;
use crate::wire::printable;

/// Creates a home, and sets and shows the parameters of ptsd. Flags combine, and take one dash or
/// two.
#[derive(Parser)]
#[command(name = "ptsconfigure", version, arg_required_else_help = true)]
#[command(group(ArgGroup::new("action").required(true).multiple(true).args(["init", "param", "list", "reload"])))]
pub(super) struct ConfigureArguments {
    #[command(flatten)]
    home: HomeOption,
    /// Create the home. An existing key is never replaced
    #[arg(long)]
    init: bool,
    /// With -init: take the set key from this file instead of making one, or add a collector's key
    #[arg(long, value_name = "FILE", requires = "init")]
    key: Option<PathBuf>,
    /// Check and save parameters, all or none. KEY= restores the default
    #[arg(long, value_name = "KEY=VALUE,...")]
    param: Vec<String>,
    /// Show each parameter with its value, default and range
    #[arg(long)]
    list: bool,
    /// Send ptsd a SIGHUP and report the result
    #[arg(long)]
    reload: bool,
}

pub fn main() -> ExitCode {
    finish("ptsconfigure", run(&parse_with_single_dashes()))
}

fn run(arguments: &ConfigureArguments) -> Result<Exit> {
    let home = arguments.home.open()?;
    // The parameters are parsed first, so that a mistake in them leaves no new home behind.
    let assignments =
        if arguments.param.is_empty() { Vec::new() } else { parse_assignments(&arguments.param.join(","))? };
    if arguments.init {
        init(&home, arguments.key.as_deref())?;
    }
    if !assignments.is_empty() {
        save(&home, &assignments)?;
    }
    if let Some(name) = home.instance_name().filter(|_| arguments.init) {
        let port = home.config()?.port;
        say(format_args!(
            "it listens on port {port}; start it with `systemctl enable --now ptsd@{name}`, or `ptsd --instance {name}`"
        ))?;
    }
    if arguments.list {
        list(&home)?;
    }
    if arguments.reload {
        reload(&home)?;
    }
    Ok(Exit::Done)
}

fn init(home: &Home, key_file: Option<&Path>) -> Result<()> {
    let load = |path| {
        let keys = KeyFile::load(path)?;
        if keys.dirs.is_empty() { keys.with_set_key(path) } else { Ok(keys) }
    };
    let given = key_file.map(load).transpose()?.unwrap_or_default();
    let dirs: Vec<_> = given.dirs.iter().map(|key| key.dir.to_string()).collect();
    let with_dirs = format!("it has the key to a collector's {}", dirs.join(", "));
    let about_key = match home.init(given)? {
        _ if !dirs.is_empty() => &with_dirs,
        KeyOutcome::Inherited => "it has the set key of this host's first home",
        KeyOutcome::Kept => "it keeps the key that it had",
        KeyOutcome::Given => "it has the given key",
        KeyOutcome::Generated => "copy its set.key to the other nodes",
    };
    say(format_args!("{} is ready; {about_key}", home.path().display()))
}

fn save(home: &Home, assignments: &[(&'static Param, String)]) -> Result<()> {
    let was_master = home.config().is_ok_and(|config| config.is_master());
    home.edit_config(|file| {
        for (param, value) in assignments {
            file.set(param, value)?;
        }
        let assigned = assignments.iter().map(|(param, _)| *param).collect();
        Rehearsal { home, config: &file.config()?, assigned }.run().context("nothing was saved")
    })?;
    let config = home.config()?;
    let followed =
        Following::load(home).ok().and_then(|following| following.master).map(|master| printable(master.name));
    if let Some(master) = followed.as_ref().filter(|_| config.is_master() && !was_master) {
        let cure = "to pass its files on instead, clear SUBORDINATES and set RELAY_TO";
        warn("ptsconfigure", format_args!("this node will be a master, and take nothing more from {master}; {cure}"));
    }
    let is_assigned = |name| assignments.iter().any(|(param, value)| param.name == name && !value.is_empty());
    if is_assigned("WHOLE_FILES") && !config.is_master() && (followed.is_some() || config.on_arrival.is_some()) {
        warn("ptsconfigure", "WHOLE_FILES has no effect on a subordinate; set it on the master");
    }
    if !config.relay_to.is_empty()
        && config.exclude != Default::default()
        && (is_assigned("EXCLUDE") || is_assigned("RELAY_TO"))
    {
        warn(
            "ptsconfigure",
            "EXCLUDE has no effect on a relay, which passes on all that it gets; set it on the master",
        );
    }
    if is_assigned("ON_ARRIVAL") && config.is_master() {
        warn("ptsconfigure", "ON_ARRIVAL has no effect on a master; set it on a subordinate");
    }
    Ok(())
}

fn list(home: &Home) -> Result<()> {
    let file = home.config_file()?;
    let config = file.config()?;
    let compression_threads = config.compression_threads.to_string();
    let advertised = config.advertised().to_string();
    let row = |param: &Param| {
        // A value is shown as it is written, except where the one in force may differ from that.
        let value = match param.name {
            "COMPRESSION_THREADS" => &compression_threads,
            "NODE_NAME" => &config.node_name,
            "ADVERTISE" => &advertised,
            _ => file.value(param).unwrap_or(param.default),
        };
        [param.name, value, param.default, param.range].map(printable)
    };
    say(columns(["PARAMETER", "VALUE", "DEFAULT", "RANGE"], PARAMS.iter().map(row)))
}

fn reload(home: &Home) -> Result<()> {
    // A mistake in `pts.conf` is bad usage, which the daemon's refusal would not show in the exit code.
    home.config()?;
    match block_on(control::reload(home)) {
        Ok(summary) => say(format_args!("ptsd reloaded: {summary}")),
        Err(error) if running_pid(home).is_some() => {
            bail!("{error:#}; pts.conf still has the new values, and the next start will use them")
        }
        Err(error) => Err(error),
    }
}
