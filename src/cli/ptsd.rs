//! `ptsd`.

use std::process::ExitCode;

use clap::Parser;

use super::{Exit, HomeOption, finish};

/// The replication daemon. It runs in the foreground; SIGHUP applies changed parameters, and
/// SIGTERM stops it.
#[derive(Parser)]
#[command(name = "ptsd", version)]
struct Arguments {
    #[command(flatten)]
    home: HomeOption,
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false).init();
    // A worker that died alone would stall its transfers in silence. A restart resumes them.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if !crate::store::database::is_opening() {
            std::process::abort();
        }
    }));
    finish("ptsd", arguments.home.open().and_then(|home| crate::daemon::run(&home)).map(|()| Exit::Done))
}
