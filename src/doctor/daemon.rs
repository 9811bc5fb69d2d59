//! Reports what the running daemon knows to keep files from arriving. Asks the daemon for its status.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::result::CheckResult;
use crate::config::Home;
use crate::daemon::DaemonStatus;
use crate::daemon::control::{STATUS_PATIENCE, fetch_status};

/// A subordinate that has just come up is dialled within this time.
const REDIAL_PATIENCE: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MOST_FILES_SHOWN: usize = 10;

pub(super) async fn check(home: &Home) -> Vec<CheckResult> {
    let status = match fetch_status_after_redials(home).await {
        Ok(status) => status,
        Err(error) => return vec![CheckResult::failure("status", error)],
    };
    let mut results = Vec::new();
    for subordinate in status.subordinates.iter().filter(|subordinate| !subordinate.connected) {
        let problem = subordinate.problem.as_deref().unwrap_or("it does not answer");
        results.push(CheckResult::failure(format!("{} session", subordinate.label()), problem));
    }
    for subordinate in &status.subordinates {
        if let Some(path) = &subordinate.path {
            let found = format!("{} stream(s), {path}", subordinate.streams);
            let result = CheckResult::ok(format!("{} path", subordinate.label()), found);
            results.push(match path.advice() {
                Some(advice) => result.warn(advice),
                None => result,
            });
        }
    }
    let path_count = status.subordinates.iter().filter(|subordinate| subordinate.path.is_some()).count();
    if let Some(master) = &status.master
        && !master.connected
    {
        let cause = format!("{} is not connected; run `pts doctor` there", master.name);
        results.push(CheckResult::failure("master", cause));
    }
    for error in status.errors.iter().take(MOST_FILES_SHOWN) {
        let check = error.subordinate.as_ref().map_or("files".into(), |address| format!("{address} files"));
        results.push(CheckResult::failure(check, &error.cause));
    }
    if status.errors.len() > MOST_FILES_SHOWN {
        let more = status.errors.len() - MOST_FILES_SHOWN;
        results.push(CheckResult::failure("files", format!("{more} more are failing; `pts status --json` lists them")));
    }
    if results.len() == path_count {
        results.push(CheckResult::ok("files", "none is failing or held up"));
    }
    results
}

async fn fetch_status_after_redials(home: &Home) -> Result<DaemonStatus> {
    let began = Instant::now();
    loop {
        let status = fetch_status(home, STATUS_PATIENCE).await?;
        if status.subordinates.iter().all(|subordinate| subordinate.connected) || began.elapsed() > REDIAL_PATIENCE {
            return Ok(status);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
