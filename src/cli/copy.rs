//! `pts copy`.

use std::cell::{Cell, RefCell};
use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use super::{Exit, say, warn};
use crate::config::{Home, Invalid, SetKey};
use crate::copy::{self, Endpoint, Job, Remote};
use crate::link::{Dialer, Keys};
use crate::telemetry::human_bytes;
use crate::wire::copy::{Failure, Note, Tally};
use crate::wire::one_line;

/// More are shown as they happen, but not kept for the JSON.
const MOST_LISTED_FAILURES: usize = 10_000;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The sources, then the destination. One side is pts://HOST[:PORT]/PATH. `dir/` means what is in dir
    #[arg(value_name = "PATH", num_args = 2.., required = true)]
    paths: Vec<OsString>,
    /// The set key of a pts:// daemon [default: the home's]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Set parameters. Compression defaults to AUTO, and thread counts fit the machine
    #[arg(long, value_name = "KEY=VALUE,...")]
    param: Vec<String>,
    /// Skip a file whose size and mtime match, without comparing its bytes
    #[arg(long)]
    trust_mtime: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    tally: Tally,
    seconds: f64,
    errors: Vec<Failure>,
}

fn plan(arguments: &Arguments) -> Result<(Remote, Job), Invalid> {
    let mut sources = arguments.paths.iter().map(|path| Endpoint::parse(path)).collect::<Result<Vec<_>, _>>()?;
    let (Some(destination), Some(first)) = (sources.pop(), sources.first()) else {
        return Err(Invalid("give a source and a destination".into()));
    };
    if sources.iter().any(|source| source.remote != first.remote) {
        return Err(Invalid("all sources must be on one host".into()));
    }
    let (remote, push) = match (first.remote.clone(), destination.remote) {
        (None, Some(remote)) => (remote, true),
        (Some(remote), None) => (remote, false),
        _ => return Err(Invalid("exactly one side must be on another host, as pts://HOST/PATH".into())),
    };
    if arguments.paths.iter().any(|path| path.is_empty()) {
        return Err(Invalid("a path is empty".into()));
    }
    let params = arguments.param.join(",");
    copy::config(&params)?;
    let sources = sources.into_iter().map(|source| source.path).collect();
    Ok((
        remote,
        Job {
            sources,
            destination: destination.path,
            push,
            params,
            trust_mtime: arguments.trust_mtime,
            shows_progress: std::io::stderr().is_terminal(),
        },
    ))
}

async fn transfer(home: &Home, arguments: &Arguments, remote: Remote, job: Job, user: &dyn Fn(Note)) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let interrupted = Cell::new(false);
    let stop = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        interrupted.set(true);
    };
    let Remote::Daemon(address) = remote;
    let keys = match &arguments.key {
        Some(path) => SetKey::load(path)?,
        None => home.keys().context("a pts:// copy needs the daemon's key; name its file with --key")?,
    };
    let dialer = Dialer { address, keys: tokio::sync::watch::channel(Arc::new(Keys::new(&keys)?)).1 };
    match copy::run(job, dialer, user, stop).await {
        Err(_) if interrupted.get() => {
            bail!("interrupted; the same command resumes the copy, from the destination's .nzptstmp directory")
        }
        outcome => outcome,
    }
}

pub(super) fn run(home: &Home, arguments: &Arguments) -> Result<Exit> {
    let (remote, job) = plan(arguments)?;
    super::log_to_stderr(tracing::Level::WARN);
    crate::io::cores::allowed();
    crate::io::sys::reserve_descriptors();
    let started = Instant::now();
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(
        "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left",
    )?);
    let report = RefCell::new(Report { tally: Tally::default(), seconds: 0.0, errors: Vec::new() });
    let user = |note| match note {
        Note::Progress { done, total } => {
            bar.set_length(total.max(done));
            bar.set_position(done);
        }
        Note::Failure(Failure { path, cause }) => {
            bar.suspend(|| warn("pts", if cause.contains(&path) { cause.clone() } else { format!("{path}: {cause}") }));
            let errors = &mut report.borrow_mut().errors;
            errors.extend(
                (errors.len() < MOST_LISTED_FAILURES)
                    .then(|| Failure { path: one_line(&path), cause: one_line(&cause) }),
            );
        }
        Note::Done { tally, .. } => report.borrow_mut().tally = tally,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, transfer(home, arguments, remote, job, &user));
    runtime.shutdown_background();
    bar.finish_and_clear();

    let mut report = Report { seconds: started.elapsed().as_secs_f64(), ..report.into_inner() };
    let exit = if report.errors.is_empty() { Exit::Done } else { Exit::SomeFilesFailed };
    if arguments.json {
        report.errors.extend(
            outcome.as_ref().err().map(|error| Failure { path: ".".into(), cause: one_line(&format!("{error:#}")) }),
        );
        say(serde_json::to_string_pretty(&report)?)?;
    } else if outcome.is_ok() {
        let Report { tally: Tally { files_sent, files_unchanged, raw_bytes, wire_bytes }, seconds, .. } = report;
        let [raw, wire, rate] = [raw_bytes, wire_bytes, (raw_bytes as f64 / seconds) as u64].map(human_bytes);
        say(format_args!(
            "{files_sent} file(s) sent, {files_unchanged} unchanged: {raw} ({wire} on the wire) in {seconds:.2} s, {rate}/s"
        ))?;
    }
    outcome.map(|()| exit)
}
