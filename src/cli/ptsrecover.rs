//! `ptsrecover`: its arguments. The daemon does the work.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use super::dashes::parse_with_single_dashes;
use super::exit::{Exit, finish};
use super::foreground::block_on;
use super::home_option::HomeOption;
use super::output::{say, warn};
use crate::daemon::control::ask;
use crate::daemon::control::requests::EqualizeReplica;

/// Recovers a replication set whose master is lost. Flags take one dash or two.
#[derive(Parser)]
#[command(name = "ptsrecover", version, arg_required_else_help = true)]
#[command(after_help = "Exit codes: 0 done, 1 failed, 2 bad usage, 3 a file failed or a subordinate did not answer.")]
pub(super) struct RecoverArguments {
    #[command(flatten)]
    home: HomeOption,
    /// Fetch whatever the other subordinates have that is further. Run it on each of them
    #[arg(long, required = true)]
    equalize: bool,
}

pub fn main() -> ExitCode {
    finish("ptsrecover", run(&parse_with_single_dashes()))
}

fn run(arguments: &RecoverArguments) -> Result<Exit> {
    let recovery = block_on(ask(&arguments.home.open()?, &EqualizeReplica, None))?;
    recovery.shortfalls.iter().for_each(|shortfall| warn("ptsrecover", shortfall));
    say(recovery.closing_line)?;
    Ok(if recovery.shortfalls.is_empty() { Exit::Done } else { Exit::SomeFilesFailed })
}
