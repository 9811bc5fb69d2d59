//! `ptsd`: its arguments. `crate::daemon` does the work.

use std::process::ExitCode;

use clap::Parser;

use super::exit::{Exit, finish};
use super::home_option::HomeOption;
use super::logging::{abort_on_panic, log_to_stderr};
use crate::daemon::arrivals::{SUPERVISE_FLAG, supervise};

/// The replication daemon. It runs in the foreground; SIGHUP applies changed parameters, and
/// SIGTERM stops it.
#[derive(Parser)]
#[command(name = "ptsd", version)]
pub(super) struct PtsdArguments {
    #[command(flatten)]
    home: HomeOption,
}

pub fn main() -> ExitCode {
    let mut words = std::env::args_os().skip(1);
    if words.next().is_some_and(|first| first == SUPERVISE_FLAG) {
        return supervise(words);
    }
    let arguments = PtsdArguments::parse();
    log_to_stderr(tracing::Level::INFO);
    abort_on_panic();
    let outcome = arguments.home.open().and_then(|home| crate::daemon::run(&home));
    finish("ptsd", outcome.map(|()| Exit::Done))
}
