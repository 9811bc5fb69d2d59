//! The daemon's status in words, for `pts status`, `pts top` and `pts wait`. Touches nothing.

use crate::daemon::{DaemonStatus, DirectoryStatus, HookStatus, MasterStatus, PositionStatus};
use crate::pool::records::Progress;
use crate::pool::worker::{Presence, TransferKind, TransferStatus};
use crate::replication::report::SubordinateStatus;
use crate::telemetry::latency::Summaries;
use crate::telemetry::{PathFigures, human_bytes};
use crate::wire::one_line;

const MOST_ERRORS_SHOWN: usize = 20;
pub const PAUSED: &str = "this node is paused; `pts resume` goes on";

pub fn render(status: &DaemonStatus) -> String {
    let DaemonStatus { node_name, role, io_backend, data_dir, .. } = status;
    let mut lines = vec![format!("{node_name}: {role}, {io_backend}, {data_dir}")];
    if status.paused {
        lines.push(PAUSED.into());
    }
    if let Some(master) = &status.master {
        lines.push(describe_master(master));
    } else if awaits_first_master(status) {
        lines.push("no master has connected yet; ptsd logs the calls that it refuses".into());
    }
    lines.extend(status.position.iter().map(describe_position));
    lines.extend(status.history_since.iter().map(|start| format!("history since {start}")));
    lines.extend(status.hook.iter().map(describe_hook));
    for directory in &status.directories {
        lines.push(describe_directory(directory));
        lines.extend(
            directory.hook.iter().filter(|hook| hook.pending > 0).map(|hook| format!("  {}", describe_hook(hook))),
        );
    }
    lines.extend(status.pool.iter().flat_map(describe_pool).map(|line| line.text));
    for transfer in &status.pool_transfers {
        lines.push(describe_transfer(transfer));
        lines.extend(transfer.path.iter().flat_map(describe_path));
    }
    if status.scanning {
        lines.push("the first scan is still running".into());
    }
    for subordinate in &status.subordinates {
        let mut own = vec![describe_subordinate(subordinate), describe_traffic(subordinate)];
        own.extend(subordinate.path.iter().flat_map(describe_path));
        own.extend(subordinate.bottleneck.map(|bottleneck| format!("  bottleneck: {}", bottleneck.in_words())));
        lines.extend(own.into_iter().map(|line| "    ".repeat(subordinate.via.len()) + &line));
    }
    lines.extend(describe_awaited(status));
    lines.extend(describe_files(status));
    lines.extend(latency_table(&status.latency));
    lines.join("\n")
}

pub fn awaits_first_master(status: &DaemonStatus) -> bool {
    status.master.is_none() && status.role == "subordinate" && status.pool.is_none() && status.directories.is_empty()
}

fn describe_master(master: &MasterStatus) -> String {
    let state = match master.seconds_behind {
        None if master.paused => "it has paused this node".into(),
        None => "not connected".into(),
        Some(0.0) => "connected".into(),
        Some(seconds) => format!("connected, {seconds:.1} s behind"),
    };
    format!("master {}: {state}", master.name)
}

pub fn describe_directory(directory: &DirectoryStatus) -> String {
    let master = directory.master.as_ref().map_or("no master".into(), describe_master);
    let remarks = [(directory.paused, "; paused here"), (directory.revoked, "; its key is revoked")];
    let remarks: String = remarks.into_iter().filter_map(|(holds, remark)| holds.then_some(remark)).collect();
    format!("directory {}: {master}{remarks}", directory.dir)
}

pub fn describe_hook(hook: &HookStatus) -> String {
    if hook.pending == 0 {
        return "ON_ARRIVAL: nothing to do".into();
    }
    let doing = match (&hook.problem, &hook.running) {
        (Some(problem), _) => format!("; will be tried again: {problem}"),
        (None, Some(path)) => format!("; running on {path}"),
        (None, None) => String::new(),
    };
    format!("ON_ARRIVAL: {} file(s) to do, {:.1} s behind{doing}", hook.pending, hook.seconds_behind)
}

/// What a `pts wait` that timed out was waiting for.
pub fn reasons_for_waiting(status: &DaemonStatus) -> Vec<String> {
    let mut reasons: Vec<_> = status.subordinates.iter().map(describe_subordinate).collect();
    if let Some(own_error) = status.errors.iter().find(|error| error.subordinate.is_none()) {
        reasons.push(own_error.cause.clone());
    }
    reasons
}

fn describe_position(own: &PositionStatus) -> String {
    let priority = if own.priority_position > 0 {
        format!(", priority position {}", own.priority_position)
    } else {
        String::new()
    };
    format!(
        "term {}, position {}{priority}; last change {}",
        own.term,
        own.position,
        own.last_change.as_deref().unwrap_or("never")
    )
}

pub fn describe_awaited(status: &DaemonStatus) -> impl Iterator<Item = String> {
    status
        .awaited
        .iter()
        .map(|node| format!("awaiting {}: {}", node.address, node.problem.as_deref().unwrap_or("connecting")))
}

pub fn describe_subordinate(subordinate: &SubordinateStatus) -> String {
    let link = match &subordinate.problem {
        _ if subordinate.paused => "paused".into(),
        Some(problem) if subordinate.connected => format!("halted ({problem})"),
        Some(problem) => format!("not connected ({problem})"),
        None if subordinate.connected => format!("connected, {} stream(s)", subordinate.streams),
        None => "connecting".into(),
    };
    let behind = format!("{} and {:.1} s behind", human_bytes(subordinate.bytes_behind), subordinate.seconds_behind);
    let lag = match &subordinate.waiting_on {
        Some(path) => format!("{behind}, waiting on {path}"),
        None if subordinate.seconds_behind > 0.0 => format!("{behind}, in files that were passed over"),
        None => "nothing to send".into(),
    };
    format!("subordinate {}: {link}; {lag}", subordinate.label())
}

fn describe_path(path: &PathFigures) -> impl Iterator<Item = String> {
    [path.to_string()].into_iter().chain(path.advice()).map(|line| format!("  {line}"))
}

fn describe_traffic(subordinate: &SubordinateStatus) -> String {
    let limit =
        subordinate.bandwidth_limit.map_or(String::new(), |limit| format!("; limited to {}/s", human_bytes(limit)));
    format!(
        "  now {}/s ({}/s on the wire); so far {} ({} on the wire){limit}",
        human_bytes(subordinate.raw_bytes_per_second),
        human_bytes(subordinate.wire_bytes_per_second),
        human_bytes(subordinate.raw_bytes),
        human_bytes(subordinate.wire_bytes)
    )
}

pub struct StatusLine {
    pub text: String,
    /// Whether the line tells of something that needs attention.
    pub is_bad: bool,
}

/// Describes this worker and its pool.
pub fn describe_pool(worker: &Presence) -> Vec<StatusLine> {
    let post = if worker.is_planner { ", and the planner" } else { "" };
    let text = format!("pool: this worker is {}{post}; {} free", worker.state, human_bytes(worker.free_bytes));
    let mut lines = vec![StatusLine { text, is_bad: false }];
    if let Some(problem) = &worker.problem {
        lines.push(StatusLine { text: format!("  {}", one_line(problem)), is_bad: true });
    }
    if let Some(pool) = &worker.progress {
        lines.push(describe_health(pool));
        lines.push(describe_moves(pool));
    }
    lines
}

fn describe_health(pool: &Progress) -> StatusLine {
    let text = format!(
        "  {} worker(s) up, {} down; {} table(s), {} short of copies, {} unreadable",
        pool.workers_up, pool.workers_down, pool.tables, pool.tables_short_of_copies, pool.tables_unreadable
    );
    StatusLine { text, is_bad: pool.workers_down > 0 || pool.tables_short_of_copies > 0 }
}

fn describe_moves(pool: &Progress) -> StatusLine {
    let moved = human_bytes(pool.bytes_moved);
    let left = human_bytes(pool.bytes_left);
    let text = match &pool.stall {
        Some(stall) => format!("  {left} to move, stalled: {}", one_line(stall)),
        None if pool.bytes_left == 0 => format!("  nothing to move; {moved} moved so far"),
        None => format!("  {left} to move at {}/s; {moved} moved so far", human_bytes(pool.bytes_per_second)),
    };
    StatusLine { text, is_bad: pool.stall.is_some() }
}

fn describe_transfer(transfer: &TransferStatus) -> String {
    let verb = match transfer.kind {
        TransferKind::Move => "moving data to worker",
        TransferKind::Get => "sending a table to",
    };
    let rate = human_bytes(transfer.wire_bytes_per_second);
    let so_far = human_bytes(transfer.wire_bytes);
    let bottleneck = transfer
        .bottleneck
        .map(|bottleneck| format!("; bottleneck: {}", bottleneck.in_words_for_worker()))
        .unwrap_or_default();
    format!("  {verb} {}: {} stream(s), now {rate}/s, so far {so_far}{bottleneck}", transfer.to, transfer.streams)
}

fn describe_files(status: &DaemonStatus) -> Vec<String> {
    let mut lines = Vec::new();
    for error in status.errors.iter().take(MOST_ERRORS_SHOWN) {
        let place = error.subordinate.as_ref().map(|address| format!(" (subordinate {address})")).unwrap_or_default();
        lines.push(format!("failing: {}{place}", error.cause));
    }
    if status.errors.len() > MOST_ERRORS_SHOWN {
        lines.push(format!("failing: {} more, which --json lists", status.errors.len() - MOST_ERRORS_SHOWN));
    }
    let inconsistent = status.inconsistent_files.iter().take(MOST_ERRORS_SHOWN);
    lines.extend(inconsistent.map(|path| format!("not yet consistent: {path} was being written when it was sent")));
    let open = status.open_files.iter().take(MOST_ERRORS_SHOWN);
    lines.extend(open.map(|path| format!("not yet whole: {path} is open for writing")));
    if status.vanished_files > 0 {
        let count = status.vanished_files;
        lines.push(format!("{count} file(s) vanished before they could be sent; sender.log names them"));
    }
    if status.kept_bytes > 0 {
        let kept = human_bytes(status.kept_bytes);
        lines.push(format!("{kept} kept in .nzptskept, for a person to look at and remove"));
    }
    lines
}

/// The table has no lines at all until some stage has been measured.
fn latency_table(latency: &Summaries) -> Vec<String> {
    let row =
        |name: &str, [count, p50, p99, max]: [&str; 4]| format!("{name:<14}{count:>10}{p50:>11}{p99:>11}{max:>11}");
    let mut lines = Vec::new();
    for (stage, summary) in latency.iter().filter(|(_, summary)| summary.count > 0) {
        if lines.is_empty() {
            lines.push(String::new());
            lines.push(row("stage", ["count", "p50", "p99", "max"]));
        }
        let count = summary.count.to_string();
        let p50 = human_time(summary.p50_us);
        let p99 = human_time(summary.p99_us);
        let max = human_time(summary.max_us);
        lines.push(row(stage.name(), [&count, &p50, &p99, &max]));
    }
    lines
}

pub fn human_time(time_us: u64) -> String {
    match time_us {
        0..1000 => format!("{time_us} us"),
        1000..1_000_000 => format!("{:.1} ms", time_us as f64 / 1e3),
        _ => format!("{:.2} s", time_us as f64 / 1e6),
    }
}
