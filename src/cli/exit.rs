//! Exit codes, and the error that leads to each. Writes a program's last error to stderr.

use std::process::ExitCode;

use anyhow::Result;

use super::output::warn;
use crate::config::Invalid;
use crate::daemon::control::TimedOut;
use crate::store::pipes::ReaderLeft;

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    BadUsage = 2,
    SomeFilesFailed = 3,
    TimedOut = 4,
    /// As a shell reports SIGPIPE.
    ReaderLeft = 141,
    /// For `pts restore`. PostgreSQL takes any code up to 125 for the end of the archive, and opens. With a higher one it stops.
    NotRestored = 200,
}

pub fn finish(program: &str, outcome: Result<Exit>) -> ExitCode {
    let exit = outcome.unwrap_or_else(|error| {
        if error.is::<ReaderLeft>() {
            return Exit::ReaderLeft;
        }
        warn(program, format_args!("{error:#}"));
        exit_for(&error)
    });
    ExitCode::from(exit as u8)
}

fn exit_for(error: &anyhow::Error) -> Exit {
    if error.is::<Invalid>() {
        Exit::BadUsage
    } else if error.is::<TimedOut>() {
        Exit::TimedOut
    } else {
        Exit::Failed
    }
}
