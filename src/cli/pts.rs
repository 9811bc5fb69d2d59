//! `pts`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};

use super::calls::{STATUS_PATIENCE, ask, fetch_status};
use super::paths::under_data_dir;
use super::{Exit, HomeOption, block_on, finish, say, status, warn};
use crate::config::{Home, SetKey, parse_duration};
use crate::daemon::control::{Call, Request, Response, TimedOut};
use crate::replication::master::PruneTerms;
use crate::store::KnownVolumes;
use crate::wire::RelPath;

/// Copies files, and watches and steers ptsd.
#[derive(Parser)]
#[command(
    name = "pts",
    version,
    after_help = "Exit codes: 0 done, 1 failed, 2 bad usage, 3 some files failed or differ, 4 timed out."
)]
pub(super) struct Arguments {
    #[command(flatten)]
    home: HomeOption,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Copy files to or from another host, once
    Copy(super::copy::Arguments),
    /// Print a new key line for set.key
    Keygen,
    /// Show the role, each subordinate's rate and lag, failing files and latencies
    Status {
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// Watch rates, lag, latencies and the bottleneck, live
    Top,
    /// Check this host and its links, and name the cure for each finding
    Doctor(super::doctor::Arguments),
    /// Print the latency histograms in HdrHistogram's log format
    Histograms {
        /// Go on adding an interval this often, such as 5s
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        every: Option<Duration>,
    },
    /// Return once these paths, as they are now, are verified and durable on every subordinate
    Wait {
        /// Files or directories under DATA_DIR [default: all of it]
        paths: Vec<PathBuf>,
        /// Give up after this long, such as 30s or 10m
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// Reread both sides, compare by hash, and list the differences
    Verify {
        /// Files or directories under DATA_DIR [default: all of it]
        paths: Vec<PathBuf>,
        /// Send what differs again. The replica's old bytes go to .nzptskept
        #[arg(long)]
        repair: bool,
    },
    /// Delete old files from the master only, once every subordinate confirms their hash
    Prune {
        /// Files or directories under DATA_DIR [default: all of it]
        paths: Vec<PathBuf>,
        /// Only files last modified at least this long ago, such as 7d. A bare number is seconds
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        older_than: Duration,
        /// List what would be deleted
        #[arg(long)]
        dry_run: bool,
        /// Where it cannot be told whether a file is open for writing, as on NFS, go by its age alone
        #[arg(long)]
        trust_age: bool,
    },
    /// Make this node that master's subordinate, and bar the previous master
    Follow {
        /// The master's NODE_NAME
        node_name: String,
        /// Step down as master even if no subordinate has that name
        #[arg(long)]
        force: bool,
    },
    /// On a node whose disk is gone for good: refill DATA_DIR and POOL_DIR on the volumes that they are on now
    AcceptDisk,
    /// Store and fetch tables in the pool
    #[command(subcommand)]
    Table(super::table::Command),
    /// Watch and steer the pool
    #[command(subcommand)]
    Pool(super::pool::Command),
    /// The other end of a copy over ssh
    #[command(hide = true)]
    FarEnd,
    /// Write the man pages and shell completions, for a package
    #[command(hide = true)]
    Manuals { dir: PathBuf },
}

pub fn main() -> ExitCode {
    let Arguments { home, command } = Arguments::parse();
    finish("pts", home.open().and_then(|home| run(&home, command)))
}

fn run(home: &Home, command: Command) -> Result<Exit> {
    match command {
        Command::Copy(arguments) => return super::copy::run(home, &arguments),
        Command::Doctor(arguments) => return super::doctor::run(home, &arguments),
        Command::Table(command) => super::table::run(home, command)?,
        Command::Pool(command) => return super::pool::run(home, command),
        Command::Top => super::top::run(home)?,
        Command::Histograms { every } => super::histograms::run(home, every)?,
        Command::FarEnd => block_on(crate::copy::far_end::run())?,
        Command::Manuals { dir } => super::manuals::write(&dir)?,
        Command::Keygen => say(SetKey::generate()?.to_line().trim_end())?,
        Command::Status { json: true } => say(serde_json::to_string_pretty(&fetch_status(home, STATUS_PATIENCE)?)?)?,
        Command::Status { json: false } => say(status::render(&fetch_status(home, STATUS_PATIENCE)?))?,
        Command::Wait { paths, timeout } => return wait(home, &paths, timeout),
        Command::Verify { paths, repair } => {
            return on_paths(home, &paths, None, say, |paths| Request::Verify { paths, repair });
        }
        Command::Prune { paths, older_than, dry_run, trust_age } => {
            let terms = PruneTerms { older_than, dry_run, trust_age };
            return on_paths(home, &paths, None, say, |paths| Request::Prune { paths, terms });
        }
        Command::Follow { node_name, force } => super::follow::run(home, &node_name, force)?,
        Command::AcceptDisk => {
            let config = home.config_file()?.config()?;
            KnownVolumes::forget_all(home)?;
            let pool_dir = config.pool.catalogue.as_ref().map(|_| home.pool_dir(&config));
            for dir in [home.data_dir(&config)].into_iter().chain(pool_dir) {
                say(format_args!("{} may now be filled on the volume that it is on", dir.display()))?;
            }
        }
    }
    Ok(Exit::Done)
}

/// Runs a command over paths, and shows each of its findings.
fn on_paths(
    home: &Home,
    typed: &[PathBuf],
    deadline: Option<Instant>,
    show: impl Fn(String) -> Result<()>,
    request: impl FnOnce(Vec<RelPath>) -> Request,
) -> Result<Exit> {
    let Response::DataDir(data_dir) = ask(home, &Request::DataDir, deadline)? else {
        bail!("ptsd gave an answer that does not fit")
    };
    let mut call = Call::new(home, &request(under_data_dir(data_dir.as_ref(), typed)?), deadline)?;
    let mut exit = Exit::Done;
    loop {
        match call.next(deadline)? {
            Response::Finding(finding) => {
                exit = if finding.is_failure { Exit::SomeFilesFailed } else { exit };
                show(finding.to_string())?;
            }
            Response::Done(summary) if summary.is_empty() => return Ok(exit),
            Response::Done(summary) => return say(summary).map(|()| exit),
            _ => bail!("ptsd gave an answer that does not fit"),
        }
    }
}

fn wait(home: &Home, paths: &[PathBuf], timeout: Option<Duration>) -> Result<Exit> {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let complain = |line| {
        warn("pts", line);
        Ok(())
    };
    match on_paths(home, paths, deadline, complain, |paths| Request::Wait { paths }) {
        Err(error) if error.is::<TimedOut>() => {
            let reasons = fetch_status(home, Duration::from_secs(1)).map(|status| status::reasons_for_waiting(&status));
            let reasons: String = reasons.unwrap_or_default().iter().map(|reason| format!("; {reason}")).collect();
            warn("pts", format_args!("timed out{reasons}"));
            Ok(Exit::TimedOut)
        }
        other => other,
    }
}
