//! `pts restore`: a pull from a daemon, as of some moment. Its exit codes are those that a `restore_command` needs.

use std::cell::RefCell;
use std::io::IsTerminal;
use std::net::IpAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::select_ok;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::copy::{CopyReporter, ReportStyle};
use super::exit::Exit;
use super::foreground::Interruption;
use super::output::warn;
use super::paths::under_data_dir;
use crate::config::{Address, Config, Home, parse_duration};
use crate::copy::messages::{Moment, Purpose};
use crate::copy::{self, Absent, Credentials, Direction, Job, Options, Remote, Ssh};
use crate::doctor::name_at;
use crate::replication::set::SetRecord;
use crate::wire::{Timestamp, printable};

#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 restored, 1 the node says that PATH does not exist, 200 any other failure.")]
pub(super) struct RestoreArguments {
    /// A file or a directory under DATA_DIR
    path: PathBuf,
    /// What the file or the directory is to be called on this host
    #[arg(value_name = "DEST")]
    destination: PathBuf,
    /// As it stood at this moment: an age such as 10m, or a time such as 2030-01-31T09:30:00+01:00 [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    at: Option<Moment>,
    /// The node to ask, by its NODE_NAME or its address [default: this one]
    #[arg(long, value_name = "NODE")]
    from: Option<String>,
    /// The set key [default: the home's]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Replace files that are in the way and differ
    #[arg(long)]
    overwrite: bool,
}

fn parse_moment(text: &str) -> Result<Moment, String> {
    let at = |time: OffsetDateTime| Moment::At(Timestamp { seconds: time.unix_timestamp(), nanos: time.nanosecond() });
    let cure =
        "use an age such as 10m, or a time with its zone, such as 2030-01-31T09:30:00Z or 2030-01-31T09:30:00+01:00";
    OffsetDateTime::parse(text.trim(), &Rfc3339)
        .map(at)
        .or_else(|_| parse_duration(text).map(Moment::Ago))
        .map_err(|_| cure.into())
}

fn own_address(config: &Config) -> Address {
    let ip = config.listen.filter(|ip| !ip.is_unspecified());
    Address { host: ip.map_or("localhost".into(), |ip| ip.to_string()), port: config.port }
}

/// A name is looked for among the nodes of the home's set, if there is a home and this user may read it.
async fn find_node(credentials: &Credentials<'_>, node: Option<&str>) -> Result<Address> {
    let config = credentials.home.config();
    let Some(node) = node else { return Ok(own_address(&config.context("name the node to ask with --from")?)) };
    let typed: Result<Address, _> = node.parse();
    if node.contains(':') {
        return typed.map_err(anyhow::Error::msg);
    }
    if let Some(config) = config.ok().filter(|config| config.node_name == node) {
        return Ok(own_address(&config));
    }
    let set = SetRecord::load(credentials.home).ok().flatten();
    let members: Vec<_> = set.iter().flat_map(SetRecord::members).collect();
    if let Some(member) = members.iter().find(|member| member.host.eq_ignore_ascii_case(node)) {
        return Ok((*member).clone());
    }
    if !members.is_empty() && node.parse::<IpAddr>().is_err() {
        let keys = credentials.keys()?;
        let answer_to_name = async |member: &Address| {
            (name_at(&keys, member).await.as_deref() == Some(node)).then(|| member.clone()).ok_or(())
        };
        if let Ok((address, _)) = select_ok(members.into_iter().map(|member| Box::pin(answer_to_name(member)))).await {
            return Ok(address);
        }
    }
    typed.map_err(anyhow::Error::msg)
}

pub(super) async fn run(home: &Home, arguments: RestoreArguments) -> Result<()> {
    let RestoreArguments { mut path, destination, at, from, key, overwrite } = arguments;
    ensure!(
        !destination.as_os_str().is_empty() && !path.as_os_str().is_empty(),
        "a path is empty; write . for all of DATA_DIR"
    );
    if path.is_absolute() {
        let config = home.config().context("give PATH relative to DATA_DIR")?;
        path = under_data_dir(&home.data_dir(&config), &[path])?.remove(0).as_path().into();
    }
    let interruption = Interruption::watch()?;
    let credentials = Credentials { home, key_file: key.as_deref(), ssh: Ssh::default() };
    let address = interruption.or(find_node(&credentials, from.as_deref())).await?;
    let source = path.into_os_string().into_vec();
    let subject = printable(&source);
    let job = Job {
        sources: vec![source],
        destination: destination.into_os_string().into_vec(),
        list: Vec::new(),
        direction: Direction::Pull,
        options: Options::default(),
        shows_progress: std::io::stderr().is_terminal(),
        purpose: Purpose::Copy,
        restore: Some(at.unwrap_or(Moment::Now)),
        overwrites: overwrite,
    };
    // A database would log a closing line for each segment.
    let style = if job.shows_progress { ReportStyle::Lines } else { ReportStyle::OnlyTroubles };
    let reporter = RefCell::new(CopyReporter::start(style, &job)?);
    let show = |note| reporter.borrow_mut().show(note);
    let outcome = copy::run(
        &job,
        Some(Remote::Daemon(address)),
        &credentials,
        &show,
        &|text| warn("pts", text),
        interruption.wait(),
    )
    .await;
    if reporter.into_inner().finish(outcome).with_context(|| format!("cannot restore {subject}"))? != Exit::Done {
        bail!("not all of {subject} was restored");
    }
    Ok(())
}

/// Reports an error, and picks the exit code.
pub(super) fn exit_for(outcome: Result<Exit>) -> Exit {
    outcome.unwrap_or_else(|error| {
        warn("pts", format_args!("{error:#}"));
        if error.is::<Absent>() { Exit::Failed } else { Exit::NotRestored }
    })
}
