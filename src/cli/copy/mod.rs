//! `pts copy`: has `crate::copy` do the work, and reports on it.

mod arguments;
mod report;

use std::cell::RefCell;

use anyhow::{Result, bail};

pub(super) use arguments::CopyArguments;
pub(super) use report::{CopyReporter, ReportStyle};

use super::exit::Exit;
use super::foreground::Interruption;
use super::output::warn;
use crate::config::Home;
use crate::copy::messages::{Note, Purpose};
use crate::copy::{self, Credentials, Job, Remote};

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
    let credentials = Credentials { home, key_file: arguments.key.as_deref(), ssh: arguments.ssh()? };
    let outcome = copy::run(job, remote, &credentials, show, &|text| warn("pts", text), interruption.wait()).await;
    if outcome.is_err() && interruption.has_come() && job.purpose == Purpose::Copy {
        bail!("interrupted; the same command resumes the copy, from the destination's .nzptstmp directory");
    }
    outcome
}
