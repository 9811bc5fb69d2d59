//! `pts status --check`: one line and an exit code. Asks the daemon.

use std::time::Duration;

use anyhow::Result;

use super::exit::Exit;
use super::output::say;
use super::status::{
    PAUSED, awaits_first_master, describe_awaited, describe_directory, describe_hook, describe_pool,
    describe_subordinate,
};
use crate::config::Home;
use crate::daemon::DaemonStatus;
use crate::daemon::control::{STATUS_PATIENCE, fetch_status};
use crate::replication::report::SubordinateStatus;
use crate::wire::one_line;

pub(super) const DEFAULT_MAX_LAG: Duration = Duration::from_secs(60);

fn problems(status: &DaemonStatus, max_lag: Duration) -> Vec<String> {
    let is_late = |seconds: f64| seconds > max_lag.as_secs_f64();
    let mut problems = Vec::new();
    problems.extend(status.paused.then(|| PAUSED.into()));
    match status.master.as_ref().map(|master| (&master.name, master.seconds_behind)) {
        Some((name, None)) if status.master.as_ref().is_some_and(|master| master.paused) => {
            problems.push(format!("the master {name} has paused this node"))
        }
        Some((name, None)) => problems.push(format!("the master {name} is not connected")),
        Some((name, Some(seconds))) if is_late(seconds) => {
            problems.push(format!("{seconds:.1} s behind the master {name}"))
        }
        None if awaits_first_master(status) => problems.push("no master has connected yet".into()),
        _ => {}
    }
    for directory in status.directories.iter().filter(|directory| !directory.revoked) {
        let lag = directory.master.as_ref().and_then(|master| master.seconds_behind);
        problems.extend(lag.is_none_or(is_late).then(|| describe_directory(directory)));
    }
    let hooks = status.hook.iter().chain(status.directories.iter().flat_map(|directory| &directory.hook));
    problems.extend(hooks.filter(|hook| is_late(hook.seconds_behind)).map(describe_hook));
    let is_unwell =
        |peer: &&SubordinateStatus| !peer.connected || peer.problem.is_some() || is_late(peer.seconds_behind);
    problems.extend(status.subordinates.iter().filter(is_unwell).map(describe_subordinate));
    problems.extend(describe_awaited(status));
    problems
        .extend(status.errors.first().map(|first| format!("{} failing, first: {}", status.errors.len(), first.cause)));
    let pool_lines = status.pool.iter().flat_map(describe_pool);
    problems.extend(pool_lines.filter(|line| line.is_bad).map(|line| format!("pool: {}", line.text.trim())));
    problems
}

fn summary(status: &DaemonStatus) -> String {
    let own_lag = status.master.as_ref().and_then(|master| master.seconds_behind);
    let lag = status.subordinates.iter().map(|peer| peer.seconds_behind).chain(own_lag).fold(0.0, f64::max);
    match &status.master {
        Some(master) => format!("follows {}, {lag:.1} s behind", master.name),
        None if !status.directories.is_empty() => format!("collects {} directories", status.directories.len()),
        None if status.subordinates.is_empty() => "is a worker of a pool".into(),
        None => format!("has {} subordinate(s), at most {lag:.1} s behind", status.subordinates.len()),
    }
}

pub(super) async fn check(home: &Home, max_lag: Duration) -> Result<Exit> {
    let verdict = fetch_status(home, STATUS_PATIENCE).await.map_err(|error| format!("{error:#}")).and_then(|status| {
        let problems = problems(&status, max_lag);
        if problems.is_empty() {
            Ok(format!("{} {}", status.node_name, summary(&status)))
        } else {
            Err(problems.join("; "))
        }
    });
    match verdict {
        Ok(summary) => say(format_args!("OK: {}", one_line(&summary))).map(|()| Exit::Done),
        Err(problems) => say(format_args!("FAILING: {}", one_line(&problems))).map(|()| Exit::Failed),
    }
}
