//! What the running daemon knows that keeps files from arriving.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::Finding;
use crate::config::Home;
use crate::daemon::Status;
use crate::daemon::control::{Call, Request, Response};

const PATIENCE: Duration = Duration::from_secs(10);
/// A subordinate that has just come up is dialled within this time.
const REDIAL_PATIENCE: Duration = Duration::from_secs(3);
const MOST_FILES_SHOWN: usize = 10;

fn fetch(home: &Home) -> Result<Status> {
    let deadline = Some(Instant::now() + PATIENCE);
    match Call::new(home, &Request::Status, deadline)?.next(deadline)? {
        Response::Status(status) => Ok(*status),
        _ => bail!("ptsd gave an answer that does not fit"),
    }
}

fn fetch_settled(home: &Home) -> Result<Status> {
    let began = Instant::now();
    loop {
        let status = fetch(home)?;
        if status.subordinates.iter().all(|subordinate| subordinate.connected) || began.elapsed() > REDIAL_PATIENCE {
            return Ok(status);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub(super) fn troubles(home: &Home) -> Vec<Finding> {
    let status = match fetch_settled(home) {
        Ok(status) => status,
        Err(error) => return vec![Finding::failure("status", error)],
    };
    let mut findings = Vec::new();
    for subordinate in status.subordinates.iter().filter(|subordinate| !subordinate.connected) {
        let problem = subordinate.problem.as_deref().unwrap_or("it does not answer");
        findings.push(Finding::failure(format!("{} session", subordinate.address), problem));
    }
    if let Some(master) = status.master.filter(|master| !master.connected) {
        let cause = format!("{} is not connected; run `pts doctor` there", master.name);
        findings.push(Finding::failure("master", cause));
    }
    for error in status.errors.iter().take(MOST_FILES_SHOWN) {
        let check = error.subordinate.as_ref().map_or("files".into(), |address| format!("{address} files"));
        findings.push(Finding::failure(check, &error.cause));
    }
    if status.errors.len() > MOST_FILES_SHOWN {
        let more = status.errors.len() - MOST_FILES_SHOWN;
        findings.push(Finding::failure("files", format!("{more} more are failing; `pts status --json` lists them")));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("files", "none is failing or held up"));
    }
    findings
}
