//! `pts copy`: reaches the other host, and has `crate::copy` do the work. Reads a key file, or starts ssh.

mod arguments;
mod report;

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

pub(super) use arguments::CopyArguments;
use report::{CopyReporter, ReportStyle};

use super::exit::Exit;
use super::foreground::Interruption;
use super::output::warn;
use crate::config::{Address, Home, SetKey};
use crate::copy::messages::{Note, Purpose};
use crate::copy::{self, Job, Peer, Remote};
use crate::link::{Dialer, Keys};

pub(super) async fn run(home: &Home, arguments: &CopyArguments) -> Result<Exit> {
    let (remote, job) = arguments.plan()?;
    let style = if arguments.json { ReportStyle::Json } else { ReportStyle::Lines };
    let reporter = RefCell::new(CopyReporter::start(style, job.purpose)?);
    let outcome = transfer(home, arguments, remote, &job, &|note| reporter.borrow_mut().show(note)).await;
    reporter.into_inner().finish(outcome)
}

async fn transfer(
    home: &Home,
    arguments: &CopyArguments,
    remote: Remote,
    job: &Job,
    show: &dyn Fn(Note),
) -> Result<()> {
    let interruption = Interruption::watch()?;
    let outcome = match remote {
        Remote::Daemon(address) => {
            let peer = daemon_peer(home, arguments, address)?;
            copy::run(job, &peer, show, interruption.wait()).await
        }
        Remote::Ssh(host) => {
            let ssh = interruption.or(arguments.ssh()?.start(&host, &job.params)).await?;
            if let Some(why) = &ssh.detour {
                let cure = "for full speed, have --direct-port name a port there that is free and not blocked";
                warn("pts", format_args!("falling back to the ssh channel to {host}, because {why}; {cure}"));
            }
            let outcome = copy::run(job, &ssh.peer, show, interruption.wait()).await;
            match ssh.close().await {
                Some(cause) => outcome.context(cause),
                None => outcome,
            }
        }
    };
    if outcome.is_err() && interruption.has_come() && job.purpose == Purpose::Copy {
        bail!("interrupted; the same command resumes the copy, from the destination's .nzptstmp directory");
    }
    outcome
}

fn daemon_peer(home: &Home, arguments: &CopyArguments, address: Address) -> Result<Peer> {
    let keys = match &arguments.key {
        Some(path) => SetKey::load(path)?,
        None => home.keys().context("a pts:// copy needs the daemon's key; name its file with --key")?,
    };
    Ok(Peer { name: address.to_string(), dialer: Dialer::new(address, Arc::new(Keys::new(&keys)?)), is_guest: false })
}
