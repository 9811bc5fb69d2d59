//! Arguments, output and exit codes of the three programs.

mod calls;
mod copy;
mod doctor;
mod follow;
mod foreground;
mod histograms;
mod manuals;
mod paths;
mod pool;
pub mod pts;
pub mod ptsconfigure;
pub mod ptsd;
mod status;
mod table;
mod top;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};

use calls::reload;
use foreground::{Interruption, block_on};

use crate::config::{DEFAULT_HOME, Home, Invalid};
use crate::daemon::control::TimedOut;
use crate::wire::one_line;

#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Done = 0,
    Failed = 1,
    BadUsage = 2,
    SomeFilesFailed = 3,
    TimedOut = 4,
}

#[derive(clap::Args)]
struct HomeOption {
    /// The directory with pts.conf, the key, the logs and the state
    #[arg(long, global = true, value_name = "DIR", env = "PTS_HOME", default_value = DEFAULT_HOME)]
    home: PathBuf,
}

impl HomeOption {
    fn open(&self) -> Result<Home> {
        Home::new(&self.home)
    }
}

/// Like `println!`, but a reader that has gone away is not a crash.
fn say(line: impl std::fmt::Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(anyhow!("cannot write the output: {error}")),
        _ => Ok(()),
    }
}

/// Rows under a header, each column as wide as it needs.
fn columns<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn log_to_stderr(level: tracing::Level) {
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    // A worker that died alone would stall its transfers in silence. A restart resumes them.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if !crate::store::database::is_opening() {
            std::process::abort();
        }
    }));
}

fn warn(program: &str, line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{program}: {}", one_line(&line.to_string()));
}

fn finish(program: &str, outcome: Result<Exit>) -> ExitCode {
    let exit = outcome.unwrap_or_else(|error| {
        warn(program, format_args!("{error:#}"));
        match error {
            _ if error.is::<Invalid>() => Exit::BadUsage,
            _ if error.is::<TimedOut>() => Exit::TimedOut,
            _ => Exit::Failed,
        }
    });
    ExitCode::from(exit as u8)
}
