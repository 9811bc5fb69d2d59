//! `ptsd`.

use std::process::ExitCode;

use clap::Parser;

use super::{Exit, HomeOption, finish};

/// The replication daemon. It runs in the foreground; SIGHUP applies changed parameters, and
/// SIGTERM stops it.
#[derive(Parser)]
#[command(name = "ptsd", version)]
pub(super) struct Arguments {
    #[command(flatten)]
    home: HomeOption,
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    super::log_to_stderr(tracing::Level::INFO);
    finish("ptsd", arguments.home.open().and_then(|home| crate::daemon::run(&home)).map(|()| Exit::Done))
}
