//! `pts copy`: has `crate::copy` do the work, and reports on it.

mod arguments;
mod lists;
mod report;
mod rsync_flags;

use std::cell::RefCell;

use anyhow::{Result, bail};

pub(super) use arguments::CopyArguments;
pub(super) use report::{CopyReporter, ReportStyle};
pub(super) use rsync_flags::explain_unknown_flag;

use super::exit::Exit;
use super::foreground::Interruption;
use super::output::warn;
use crate::config::Home;
use crate::copy::messages::{Note, Purpose};
use crate::copy::{self, Credentials, Direction, Job, Remote};

pub(super) async fn run(home: &Home, arguments: &CopyArguments) -> Result<Exit> {
    let (remote, job) = arguments.plan()?;
    let reporter = RefCell::new(CopyReporter::start(arguments.report_style(), &job)?);
    let outcome = transfer(home, arguments, remote, &job, &|note| reporter.borrow_mut().show(note)).await;
    reporter.into_inner().finish(outcome)
}

async fn transfer(
    home: &Home,
    arguments: &CopyArguments,
    remote: Option<Remote>,
    job: &Job,
    show: &dyn Fn(Note),
) -> Result<()> {
    let interruption = Interruption::watch()?;
    let credentials = Credentials { home, key_file: arguments.key.as_deref(), ssh: arguments.ssh()? };
    let outcome = copy::run(job, remote, &credentials, show, &|text| warn("pts", text), interruption.wait()).await;
    let resumes = job.purpose == Purpose::Copy && matches!(job.direction, Direction::Push | Direction::Pull);
    if outcome.is_err() && interruption.has_come() && resumes {
        bail!("interrupted; the same command resumes the copy, from the destination's .nzptstmp directory");
    }
    outcome
}
