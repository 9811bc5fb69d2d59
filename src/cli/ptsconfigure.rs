//! `ptsconfigure`.

mod rehearsal;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::{ArgGroup, CommandFactory, Parser};

use rehearsal::Rehearsal;

use super::{Exit, HomeOption, columns, finish, reload, say};
use crate::config::{Home, PARAMS, Param, SetKey, parse_assignments};
use crate::daemon::running_pid;
use crate::wire::printable;

/// Creates a home, and sets and shows the parameters of ptsd. Flags combine, and take one dash or
/// two.
#[derive(Parser)]
#[command(name = "ptsconfigure", version, arg_required_else_help = true)]
#[command(group(ArgGroup::new("action").required(true).multiple(true).args(["init", "param", "list", "reload"])))]
pub(super) struct Arguments {
    #[command(flatten)]
    home: HomeOption,
    /// Create the home. An existing key is never replaced
    #[arg(long)]
    init: bool,
    /// With -init: take the set key from this file instead of making one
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

/// clap reads `-param` as five short flags, so long names get their second dash first.
fn with_two_dashes(argument: OsString) -> OsString {
    let name = argument.to_str().and_then(|text| text.strip_prefix('-')?.split('=').next());
    let is_long = |name: &str| {
        ["help", "version"].contains(&name)
            || Arguments::command().get_arguments().any(|flag| flag.get_long() == Some(name))
    };
    if name.is_some_and(is_long) { ["-".into(), argument].into_iter().collect() } else { argument }
}

pub fn main() -> ExitCode {
    finish("ptsconfigure", run(&Arguments::parse_from(std::env::args_os().map(with_two_dashes))))
}

fn run(arguments: &Arguments) -> Result<Exit> {
    let home = arguments.home.open()?;
    let assignments =
        (!arguments.param.is_empty()).then(|| parse_assignments(&arguments.param.join(","))).transpose()?;
    if arguments.init {
        let given = arguments.key.as_deref().map(SetKey::load).transpose()?;
        let key = match (given.is_some(), home.init(given)?) {
            (_, false) => "it keeps the key that it had",
            (true, true) => "it has the given key",
            (false, true) => "copy its set.key to the other nodes",
        };
        say(format_args!("{} is ready; {key}", home.path().display()))?;
    }
    if let Some(assignments) = assignments {
        save(&home, &assignments)?;
    }
    if arguments.list {
        list(&home)?;
    }
    if arguments.reload {
        home.config_file()?.config()?;
        let summary = reload(&home).map_err(|error| match running_pid(&home) {
            Some(_) => anyhow!("{error:#}; pts.conf still has the new values, and the next start will use them"),
            None => error,
        })?;
        say(format_args!("ptsd reloaded: {summary}"))?;
    }
    Ok(Exit::Done)
}

fn save(home: &Home, assignments: &[(&'static Param, String)]) -> Result<()> {
    home.edit_config(|file| {
        for (param, value) in assignments {
            file.set(param, value)?;
        }
        let assigned = assignments.iter().map(|(param, _)| *param).collect();
        Rehearsal { home, config: &file.config()?, assigned }.run().context("nothing was saved")
    })?;
    Ok(())
}

fn list(home: &Home) -> Result<()> {
    let file = home.config_file()?;
    let config = file.config()?;
    let advertised = config.advertised().to_string();
    let row = |param: &Param| {
        let value = match (param.name, file.value(param)) {
            ("COMPRESSION_THREADS", Some("0")) => param.default,
            ("NODE_NAME", _) => &config.node_name,
            ("ADVERTISE", _) => &advertised,
            (_, value) => value.unwrap_or(param.default),
        };
        [param.name, value, param.default, param.range].map(printable)
    };
    say(columns(["PARAMETER", "VALUE", "DEFAULT", "RANGE"], PARAMS.iter().map(row)))
}
