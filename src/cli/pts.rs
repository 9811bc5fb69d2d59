//! `pts`: the list of its commands, and the function that runs each.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use super::exit::{Exit, finish};
use super::foreground::block_on;
use super::home_option::HomeOption;
use super::output::{say, say_json};
use super::ptsconfigure::ConfigureArguments;
use super::ptsd::PtsdArguments;
use super::ptsrecover::RecoverArguments;
use super::{
    accept_disk, copy, doctor, events, follow, grant, health, histograms, history, manuals, pause, pool, replicas,
    restore, status, top,
};
use crate::config::{CollectedDir, Home, SetKey, parse_duration};
use crate::daemon::control::requests::Promote;
use crate::daemon::control::{STATUS_PATIENCE, ask_with_updates, fetch_status};
use crate::wire::one_line;

/// Copies files, and watches and steers ptsd.
#[derive(Parser)]
#[command(
    name = "pts",
    version,
    after_help = "Exit codes: 0 done, 1 failed, 2 bad usage, 3 some files failed or differ, 4 timed out."
)]
struct PtsArguments {
    #[command(flatten)]
    home: HomeOption,
    #[command(subcommand)]
    command: PtsCommand,
}

#[derive(Subcommand)]
enum PtsCommand {
    /// Copy files or a pipe, once: to or from another host, or on this one
    Copy(Box<copy::CopyArguments>),
    /// Print a new key line for set.key
    Keygen,
    /// Show the role, each subordinate's rate and lag, failing files and latencies
    Status {
        /// Print it as JSON
        #[arg(long)]
        json: bool,
        /// Print one line, and exit 0 if this node is healthy and 1 if not
        #[arg(long, conflicts_with = "json")]
        check: bool,
        /// With --check: the most lag that is healthy [default: 1m]
        #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "check")]
        max_lag: Option<Duration>,
    },
    /// Watch rates, lag, latencies and the bottleneck, live
    Top,
    /// Check this host and its links, and name the cure for each finding
    Doctor(doctor::DoctorArguments),
    /// Print the latency histograms in HdrHistogram's log format
    Histograms {
        /// Go on adding an interval this often, such as 5s
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        every: Option<Duration>,
    },
    /// Return once these paths, as they are now, are verified and durable on every subordinate
    Wait(replicas::WaitArguments),
    /// Store a file under DATA_DIR, never over another, and return once a subordinate has it: an archive_command
    Archive(replicas::ArchiveArguments),
    /// Bring back a file or a tree, as it is or as it was at some moment: a restore_command
    Restore(restore::RestoreArguments),
    /// List the earlier versions that this subordinate holds, and the files in .nzptskept
    History(history::HistoryArguments),
    /// Reread both sides, compare by hash, and list the differences
    Verify(replicas::VerifyArguments),
    /// Delete old files from this node only: on a master those that every subordinate confirms, elsewhere those that the master no longer has
    Prune(replicas::PruneArguments),
    /// List the finished files that have arrived on this subordinate
    Events(events::EventsArguments),
    /// Stop replication until `pts resume`, even across a restart
    Pause(pause::PauseArguments),
    /// Go on after `pts pause`
    Resume(pause::PauseArguments),
    /// On a collector: print a key with which a master can replicate into DIR, and do nothing else
    Grant { dir: CollectedDir },
    /// On a collector: withdraw the key for DIR, and end its master's session
    Revoke { dir: CollectedDir },
    /// Make this node the master: equalize, take over the parameters, and have the others follow
    Promote {
        /// Go on even if a node that may be ahead cannot be reached
        #[arg(long)]
        force: bool,
    },
    /// Make this node that master's subordinate, and bar the previous master
    Follow(follow::FollowArguments),
    /// On a node whose disk is gone for good: refill DATA_DIR and POOL_DIR on the volumes that they are on now
    AcceptDisk,
    /// Store and fetch tables in the pool
    #[command(subcommand)]
    Table(pool::table::TableCommand),
    /// Watch and steer the pool
    #[command(subcommand)]
    Pool(pool::admin::PoolCommand),
    /// The other end of a copy over ssh
    #[command(hide = true)]
    FarEnd,
    /// Write the man pages and shell completions, for a package
    #[command(hide = true)]
    Manuals { dir: PathBuf },
}

/// Whether a command line that cannot be parsed was meant as this command.
fn is_meant_as(command: &str) -> bool {
    let matches = PtsArguments::command().ignore_errors(true).try_get_matches();
    match matches.as_ref().ok().and_then(|matches| matches.subcommand_name()) {
        Some(name) => name == command,
        None => std::env::args_os().any(|word| word == command),
    }
}

pub fn main() -> ExitCode {
    match PtsArguments::try_parse() {
        Ok(PtsArguments { command: PtsCommand::Copy(arguments), .. }) if arguments.asks_for_help() => {
            PtsArguments::try_parse_from(["pts", "copy", "--help"])
                .map_or_else(|help| help.exit(), |_| ExitCode::SUCCESS)
        }
        Ok(PtsArguments { home, command }) => {
            let is_restore = matches!(command, PtsCommand::Restore(_));
            let outcome = home.open().and_then(|home| run(&home, command));
            finish("pts", if is_restore { Ok(restore::exit_for(outcome)) } else { outcome })
        }
        Err(error) if error.use_stderr() && is_meant_as("restore") => {
            let _ = error.print();
            ExitCode::from(Exit::NotRestored as u8)
        }
        Err(error) => match copy::explain_unknown_flag(&error).filter(|_| is_meant_as("copy")) {
            Some(explanation) => finish("pts", Err(explanation.into())),
            None => error.exit(),
        },
    }
}

fn run(home: &Home, command: PtsCommand) -> Result<Exit> {
    match command {
        PtsCommand::Copy(arguments) => return block_on(copy::run(home, &arguments)),
        PtsCommand::Doctor(arguments) => return block_on(doctor::run(home, &arguments)),
        PtsCommand::Wait(arguments) => return block_on(replicas::wait(home, arguments)),
        PtsCommand::Archive(arguments) => return block_on(replicas::archive(home, arguments)),
        PtsCommand::Restore(arguments) => block_on(restore::run(home, arguments))?,
        PtsCommand::History(arguments) => history::run(home, arguments)?,
        PtsCommand::Promote { force } => {
            let on_line = |line: String| say(one_line(&line));
            say(block_on(ask_with_updates(home, &Promote { is_forced: force }, None, on_line))?)?;
        }
        PtsCommand::Verify(arguments) => return block_on(replicas::verify(home, arguments)),
        PtsCommand::Prune(arguments) => return block_on(replicas::prune(home, arguments)),
        PtsCommand::Events(arguments) => block_on(events::run(home, arguments))?,
        PtsCommand::Pause(arguments) => block_on(pause::run(home, arguments, true))?,
        PtsCommand::Resume(arguments) => block_on(pause::run(home, arguments, false))?,
        PtsCommand::Grant { dir } => block_on(grant::grant(home, dir))?,
        PtsCommand::Revoke { dir } => block_on(grant::revoke(home, dir))?,
        PtsCommand::Pool(command) => return block_on(pool::admin::run(home, command)),
        PtsCommand::Table(command) => block_on(pool::table::run(home, &command))?,
        PtsCommand::Keygen => say(SetKey::generate()?.to_line().trim_end())?,
        PtsCommand::Status { check: true, max_lag, .. } => {
            return block_on(health::check(home, max_lag.unwrap_or(health::DEFAULT_MAX_LAG)));
        }
        PtsCommand::Status { json: true, .. } => say_json(&block_on(fetch_status(home, STATUS_PATIENCE))?)?,
        PtsCommand::Status { .. } => say(status::render(&block_on(fetch_status(home, STATUS_PATIENCE))?))?,
        PtsCommand::Top => block_on(top::run(home))?,
        PtsCommand::Histograms { every } => block_on(histograms::run(home, every))?,
        PtsCommand::Follow(arguments) => block_on(follow::run(home, &arguments))?,
        PtsCommand::AcceptDisk => accept_disk::run(home)?,
        PtsCommand::FarEnd => block_on(crate::copy::far_end::run())?,
        PtsCommand::Manuals { dir } => {
            manuals::write(
                &dir,
                [
                    PtsArguments::command(),
                    PtsdArguments::command(),
                    ConfigureArguments::command(),
                    RecoverArguments::command(),
                ],
            )?;
        }
    }
    Ok(Exit::Done)
}
