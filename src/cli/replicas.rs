//! `pts wait`, `pts verify` and `pts prune`: the commands that have the master check paths against its replicas.
//! Asks the daemon, which does the work, and prints its findings.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::exit::Exit;
use super::output::{say, warn};
use super::paths::under_data_dir;
use super::status::reasons_for_waiting;
use crate::config::{Home, parse_duration};
use crate::daemon::control::requests::{AwaitPaths, DaemonService, PrunePaths, ReadDataDir, VerifyPaths};
use crate::daemon::control::{TimedOut, ask, ask_with_updates, fetch_status};
use crate::replication::master::{Finding, PruneTerms};
use crate::wire::RelPath;
use crate::wire::request::Request;

/// A wait that has timed out spends at most this much longer on finding out why.
const REASONS_PATIENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(super) struct WaitArguments {
    /// Files or directories under DATA_DIR [default: all of it]
    paths: Vec<PathBuf>,
    /// Give up after this long, such as 30s or 10m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub(super) struct VerifyArguments {
    /// Files or directories under DATA_DIR [default: all of it]
    paths: Vec<PathBuf>,
    /// Send what differs again. The replica's old bytes go to .nzptskept
    #[arg(long)]
    repair: bool,
}

#[derive(clap::Args)]
pub(super) struct PruneArguments {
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
}

pub(super) async fn wait(home: &Home, arguments: WaitArguments) -> Result<Exit> {
    let deadline = arguments.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let to_stderr = |finding| {
        warn("pts", finding);
        Ok(())
    };
    let waiting = async {
        let paths = resolve(home, &arguments.paths, deadline).await?;
        ask_and_show(home, &AwaitPaths { paths }, deadline, to_stderr).await
    };
    match waiting.await {
        Err(error) if error.is::<TimedOut>() => {
            explain_timeout(home).await;
            Ok(Exit::TimedOut)
        }
        outcome => outcome,
    }
}

async fn explain_timeout(home: &Home) {
    let mut clauses = vec!["timed out".to_owned()];
    if let Ok(status) = fetch_status(home, REASONS_PATIENCE).await {
        clauses.extend(reasons_for_waiting(&status));
    }
    warn("pts", clauses.join("; "));
}

pub(super) async fn verify(home: &Home, arguments: VerifyArguments) -> Result<Exit> {
    let paths = resolve(home, &arguments.paths, None).await?;
    ask_and_show(home, &VerifyPaths { paths, repair: arguments.repair }, None, say).await
}

pub(super) async fn prune(home: &Home, arguments: PruneArguments) -> Result<Exit> {
    let PruneArguments { paths, older_than, dry_run, trust_age } = arguments;
    let paths = resolve(home, &paths, None).await?;
    ask_and_show(home, &PrunePaths { paths, terms: PruneTerms { older_than, dry_run, trust_age } }, None, say).await
}

/// The daemon is asked for `DATA_DIR`, because `pts.conf` may have changed since the daemon read it.
/// No paths mean all of `DATA_DIR`.
async fn resolve(home: &Home, typed: &[PathBuf], deadline: Option<Instant>) -> Result<Vec<RelPath>> {
    if typed.is_empty() {
        return Ok(vec![RelPath::ROOT]);
    }
    let data_dir = ask(home, &ReadDataDir, deadline).await?;
    Ok(under_data_dir(data_dir.as_ref(), typed)?)
}

/// Passes each finding to `show` as it comes, and then prints the closing line.
async fn ask_and_show(
    home: &Home,
    request: &impl Request<Service = DaemonService, Update = Finding, Reply = String>,
    deadline: Option<Instant>,
    show: impl Fn(Finding) -> Result<()>,
) -> Result<Exit> {
    let mut exit = Exit::Done;
    let on_finding = |finding: Finding| {
        if finding.is_failure {
            exit = Exit::SomeFilesFailed;
        }
        show(finding)
    };
    let closing_line = ask_with_updates(home, request, deadline, on_finding).await?;
    if !closing_line.is_empty() {
        say(closing_line)?;
    }
    Ok(exit)
}
