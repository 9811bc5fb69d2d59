//! The short questions that commands put to the daemon.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::config::Home;
use crate::daemon::Status;
use crate::daemon::control::{Call, Request, Response, TimedOut};
use crate::telemetry::latency::Latencies;

pub const STATUS_PATIENCE: Duration = Duration::from_secs(10);

pub fn ask(home: &Home, request: &Request, deadline: Option<Instant>) -> Result<Response> {
    Call::new(home, request, deadline)?.next(deadline)
}

pub fn fetch_status(home: &Home, patience: Duration) -> Result<Status> {
    match ask(home, &Request::Status, Some(Instant::now() + patience)) {
        Ok(Response::Status(status)) => Ok(*status),
        Ok(_) => bail!("ptsd gave an answer that does not fit"),
        Err(error) if error.is::<TimedOut>() => Err(error.context("ptsd is running but does not answer")),
        Err(error) => Err(error),
    }
}

pub fn fetch_latencies(home: &Home) -> Result<Latencies> {
    match ask(home, &Request::Latencies, Some(Instant::now() + STATUS_PATIENCE))? {
        Response::Latencies(latencies) => Ok(latencies),
        _ => bail!("ptsd gave an answer that does not fit"),
    }
}

/// Sends the daemon SIGHUP, and returns what it then runs as.
pub fn reload(home: &Home) -> Result<String> {
    let mut call = Call::new(home, &Request::AwaitReload, None)?;
    call.next(None)?;
    rustix::process::kill_process(call.daemon_pid()?, rustix::process::Signal::HUP)?;
    match call.next(None) {
        Ok(Response::Done(summary)) => Ok(summary),
        Ok(_) => bail!("ptsd gave an answer that does not fit"),
        Err(error) => Err(error.context("ptsd did not reload")),
    }
}
