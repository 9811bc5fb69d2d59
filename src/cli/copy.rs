//! `pts copy`.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::{Exit, Interruption, block_on, say, warn};
use crate::config::{Home, Invalid, SetKey};
use crate::copy::{self, Endpoint, Job, Peer, Remote, Ssh};
use crate::link::{Dialer, Keys};
use crate::telemetry::human_bytes;
use crate::wire::copy::{Failure, Note, Purpose, Tally};
use crate::wire::one_line;

/// More are shown as they happen, but not kept for the JSON.
const MOST_LISTED_FAILURES: usize = 10_000;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The sources, then the destination. One side is [USER@]HOST:PATH (over ssh) or pts://HOST[:PORT]/PATH (a daemon). `dir/` means what is in dir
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
    /// Compare and list what would be sent, but write nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Have a daemon write and sync the files, and then throw them away: for measuring a link
    #[arg(long, conflicts_with = "dry_run")]
    discard: bool,
    /// The ssh program and its options
    #[arg(short = 'e', long = "rsh", value_name = "COMMAND", default_value = "ssh")]
    ssh: String,
    /// The port of sshd
    #[arg(short = 'P', value_name = "PORT")]
    ssh_port: Option<u16>,
    /// The private key for ssh
    #[arg(short = 'i', value_name = "FILE")]
    identity: Option<String>,
    /// The pts program on the other host
    #[arg(long, value_name = "PATH", default_value = "pts")]
    remote_pts: String,
    /// Over ssh, the other host's port for direct connections [default: any free one]
    #[arg(long, value_name = "PORT")]
    direct_port: Option<u16>,
    /// Accepted from habit: directories are always copied whole
    #[arg(short = 'r', hide = true)]
    _recursive: bool,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    would_send: Option<Vec<String>>,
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
        _ => return Err(Invalid("exactly one side must be on another host, as HOST:PATH or pts://HOST/PATH; put ./ before a local name with a colon".into())),
    };
    if arguments.paths.iter().any(|path| path.is_empty()) {
        return Err(Invalid("a path is empty".into()));
    }
    let purpose = match (arguments.dry_run, arguments.discard) {
        (_, true) if !push || !matches!(remote, Remote::Daemon(_)) => {
            return Err(Invalid("--discard needs a pts:// destination".into()));
        }
        (_, true) => Purpose::Discard,
        (true, _) => Purpose::DryRun,
        _ => Purpose::Copy,
    };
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
            purpose,
        },
    ))
}

fn ssh(arguments: &Arguments) -> Result<Ssh, Invalid> {
    let words = shlex::split(&arguments.ssh).filter(|words| !words.is_empty());
    let mut command = words.ok_or_else(|| Invalid("-e needs a command, with its quotes closed".into()))?;
    command.extend(arguments.ssh_port.map(|port| format!("-p{port}")));
    command.extend(arguments.identity.iter().flat_map(|file| ["-i".into(), file.clone()]));
    Ok(Ssh { command, remote_pts: arguments.remote_pts.clone(), direct_port: arguments.direct_port.unwrap_or(0) })
}

async fn transfer(home: &Home, arguments: &Arguments, remote: Remote, job: &Job, user: &dyn Fn(Note)) -> Result<()> {
    let interruption = Interruption::watch()?;
    let outcome = match remote {
        Remote::Daemon(address) => {
            let keys = match &arguments.key {
                Some(path) => SetKey::load(path)?,
                None => home.keys().context("a pts:// copy needs the daemon's key; name its file with --key")?,
            };
            let peer = Peer {
                name: address.to_string(),
                dialer: Dialer::new(address, Arc::new(Keys::new(&keys)?)),
                is_guest: false,
            };
            copy::run(job, &peer, user, interruption.wait()).await
        }
        Remote::Ssh(destination) => {
            let session = interruption.or(ssh(arguments)?.start(&destination, &job.params)).await?;
            if let Some(why) = &session.detour {
                let cure = "for full speed, have --direct-port name a port there that is free and not blocked";
                warn("pts", format_args!("falling back to the ssh channel to {destination}, because {why}; {cure}"));
            }
            let outcome = copy::run(job, &session.peer, user, interruption.wait()).await;
            match session.close().await {
                Some(cause) => outcome.context(cause),
                None => outcome,
            }
        }
    };
    match outcome {
        Err(_) if interruption.has_come() && job.purpose == Purpose::Copy => {
            bail!("interrupted; the same command resumes the copy, from the destination's .nzptstmp directory")
        }
        outcome => outcome,
    }
}

pub(super) fn run(home: &Home, arguments: &Arguments) -> Result<Exit> {
    let (remote, job) = plan(arguments)?;

    let started = Instant::now();
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(
        "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left",
    )?);
    let report = RefCell::new(Report {
        tally: Tally::default(),
        seconds: 0.0,
        errors: Vec::new(),
        would_send: arguments.dry_run.then(Vec::new),
    });
    let user = |note| match note {
        Note::Progress { done, total, tally } => {
            report.borrow_mut().tally = tally;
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
        Note::Done(tally) => report.borrow_mut().tally = tally,
        Note::Top { .. } => {}
        Note::WouldSend { path, .. } if arguments.json => {
            report.borrow_mut().would_send.iter_mut().for_each(|paths| paths.push(path.to_string()))
        }
        Note::WouldSend { path, is_new } => {
            drop(say(format_args!("{:8}{path}", if is_new { "new" } else { "changed" })))
        }
    };
    let outcome = block_on(transfer(home, arguments, remote, &job, &user));
    bar.finish_and_clear();

    let mut report = Report { seconds: started.elapsed().as_secs_f64(), ..report.into_inner() };
    let exit = if report.errors.is_empty() { Exit::Done } else { Exit::SomeFilesFailed };
    if arguments.json {
        report.errors.extend(
            outcome.as_ref().err().map(|error| Failure { path: ".".into(), cause: one_line(&format!("{error:#}")) }),
        );
        say(serde_json::to_string_pretty(&report)?)?;
    } else if outcome.is_ok() && arguments.dry_run {
        let Tally { files_sent, files_unchanged, raw_bytes, .. } = report.tally;
        say(format_args!(
            "dry run: {files_sent} file(s) of {} would be sent, {files_unchanged} unchanged",
            human_bytes(raw_bytes)
        ))?;
    } else if outcome.is_ok() {
        let Report { tally: Tally { files_sent, files_unchanged, raw_bytes, wire_bytes }, seconds, .. } = report;
        let [raw, wire, rate] = [raw_bytes, wire_bytes, (raw_bytes as f64 / seconds) as u64].map(human_bytes);
        say(format_args!(
            "{files_sent} file(s) sent, {files_unchanged} unchanged: {raw} ({wire} on the wire) in {seconds:.2} s, {rate}/s"
        ))?;
    }
    outcome.map(|()| exit)
}
