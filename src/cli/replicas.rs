//! `pts wait`, `archive`, `verify` and `prune`: the commands that have the master check paths against its replicas.
//! Asks the daemon, which does the work, and prints its findings.

use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::exit::Exit;
use super::output::{say, warn};
use super::paths::under_data_dir;
use super::status::reasons_for_waiting;
use crate::config::{Home, Invalid, parse_duration};
use crate::daemon::control::requests::{ArchiveFile, AwaitPaths, DaemonService, PrunePaths, ReadDataDir, VerifyPaths};
use crate::daemon::control::{self, TimedOut, ask, ask_with_updates, fetch_status};
use crate::replication::master::{Finding, Quorum};
use crate::replication::unlink::PruneTerms;
use crate::wire::RelPath;
use crate::wire::request::Request;

/// A wait that has timed out spends at most this much longer on finding out why.
const REASONS_PATIENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
struct QuorumArguments {
    /// This many subordinates are enough
    #[arg(long, value_name = "N")]
    quorum: Option<NonZeroUsize>,
    /// Ask only this subordinate, by its NODE_NAME or its address. Repeat it for several
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    on: Vec<String>,
}

impl From<QuorumArguments> for Quorum {
    fn from(QuorumArguments { quorum, on }: QuorumArguments) -> Self {
        Self { count: quorum.map(NonZeroUsize::get), nodes: on }
    }
}

#[derive(clap::Args)]
pub(super) struct ArchiveArguments {
    /// The file to store. It is read with this user's rights
    file: PathBuf,
    /// Its name under DATA_DIR. Missing directories are made
    path: PathBuf,
    /// Return once this many subordinates have it
    #[arg(long, value_name = "N", default_value = "1")]
    quorum: NonZeroUsize,
    /// Give up after this long, such as 30s or 10m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
pub(super) struct WaitArguments {
    /// Files or directories under DATA_DIR [default: all of it]
    paths: Vec<PathBuf>,
    /// Give up after this long, such as 30s or 10m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    quorum: QuorumArguments,
}

#[derive(clap::Args)]
pub(super) struct VerifyArguments {
    /// Files or directories under DATA_DIR [default: all of it]
    paths: Vec<PathBuf>,
    /// Send what differs again. The replica's old bytes go to .nzptskept
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    quorum: QuorumArguments,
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
    #[command(flatten)]
    quorum: QuorumArguments,
}

fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}

fn to_stderr(finding: Finding) -> Result<()> {
    warn("pts", finding);
    Ok(())
}

pub(super) async fn wait(home: &Home, arguments: WaitArguments) -> Result<Exit> {
    let deadline = deadline_after(arguments.timeout);
    let waiting = async {
        let paths = resolve(home, &arguments.paths, deadline).await?;
        ask_and_show(home, &AwaitPaths { paths, quorum: arguments.quorum.into() }, deadline, to_stderr).await
    };
    explaining_timeout(home, waiting.await).await
}

pub(super) async fn archive(
    home: &Home,
    ArchiveArguments { file, path, quorum, timeout }: ArchiveArguments,
) -> Result<Exit> {
    let deadline = deadline_after(timeout);
    ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), Invalid(format!("add the file's name to {path:?}")));
    // The daemon would not tell this user its `DATA_DIR`.
    let path = under_data_dir(&home.data_dir(&home.config()?), &[path])?.remove(0);
    // Opening a FIFO would wait for a writer.
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&file);
    let file = opened.with_context(|| format!("cannot read {file:?}"))?;
    let request = ArchiveFile { path, quorum: Quorum { count: Some(quorum.get()), nodes: Vec::new() } };
    let archiving =
        show(to_stderr, async |on_finding| control::archive(home, &file, &request, deadline, on_finding).await);
    explaining_timeout(home, archiving.await).await
}

async fn explaining_timeout(home: &Home, outcome: Result<Exit>) -> Result<Exit> {
    match outcome {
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
    ask_and_show(home, &VerifyPaths { paths, repair: arguments.repair, quorum: arguments.quorum.into() }, None, say)
        .await
}

pub(super) async fn prune(home: &Home, arguments: PruneArguments) -> Result<Exit> {
    let PruneArguments { paths, older_than, dry_run, trust_age, quorum } = arguments;
    let paths = resolve(home, &paths, None).await?;
    ask_and_show(
        home,
        &PrunePaths { paths, terms: PruneTerms { older_than, dry_run, trust_age }, quorum: quorum.into() },
        None,
        say,
    )
    .await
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

async fn ask_and_show(
    home: &Home,
    request: &impl Request<Service = DaemonService, Update = Finding, Reply = String>,
    deadline: Option<Instant>,
    print: fn(Finding) -> Result<()>,
) -> Result<Exit> {
    show(print, async |on_finding| ask_with_updates(home, request, deadline, on_finding).await).await
}

/// Passes each finding of `work` to `print` as it comes, and then prints the closing line.
async fn show(
    print: fn(Finding) -> Result<()>,
    work: impl AsyncFnOnce(&mut dyn FnMut(Finding) -> Result<()>) -> Result<String>,
) -> Result<Exit> {
    let mut exit = Exit::Done;
    let mut on_finding = |finding: Finding| {
        if finding.is_failure {
            exit = Exit::SomeFilesFailed;
        }
        print(finding)
    };
    let closing_line = work(&mut on_finding).await?;
    if !closing_line.is_empty() {
        say(closing_line)?;
    }
    Ok(exit)
}
