//! `pts status` for people.

use crate::daemon::Status;
use crate::pool::records::Progress;
use crate::pool::worker::{Presence, TransferKind, TransferStatus};
use crate::replication::master::SubordinateStatus;
use crate::telemetry::human_bytes;
use crate::wire::one_line;

const MOST_ERRORS_SHOWN: usize = 20;

/// One line on how a subordinate is doing.
pub fn describe(subordinate: &SubordinateStatus) -> String {
    let SubordinateStatus { address, streams, bytes_behind, seconds_behind, .. } = subordinate;
    let link = match (&subordinate.problem, subordinate.connected) {
        (Some(problem), true) => format!("halted ({problem})"),
        (Some(problem), false) => format!("not connected ({problem})"),
        (None, true) => format!("connected, {streams} stream(s)"),
        (None, false) => "connecting".into(),
    };
    let lag = match &subordinate.waiting_on {
        Some(path) => format!("{} and {seconds_behind:.1} s behind, waiting on {path}", human_bytes(*bytes_behind)),
        None if *seconds_behind > 0.0 => {
            format!("{} and {seconds_behind:.1} s behind, in files that were passed over", human_bytes(*bytes_behind))
        }
        None => "nothing to send".into(),
    };
    format!("subordinate {address}: {link}; {lag}")
}

/// What a `pts wait` that timed out was waiting for.
pub fn reasons_for_waiting(status: &Status) -> Vec<String> {
    let own_fault = status.errors.iter().find(|error| error.subordinate.is_none());
    status.subordinates.iter().map(describe).chain(own_fault.map(|error| error.cause.clone())).collect()
}

/// Lines on this worker and its pool, each with whether it is bad news.
pub fn describe_pool(pool: &Presence) -> Vec<(String, bool)> {
    let post = if pool.is_planner { ", and the planner" } else { "" };
    let mut lines =
        vec![(format!("pool: this worker is {}{post}; {} free", pool.state, human_bytes(pool.free_bytes)), false)];
    lines.extend(pool.problem.iter().map(|problem| (format!("  {}", one_line(problem)), true)));
    if let Some(progress) = &pool.progress {
        let Progress {
            workers_up,
            workers_down,
            tables,
            tables_short_of_copies: short,
            tables_unreadable: unreadable,
            ..
        } = progress;
        let health = format!(
            "  {workers_up} worker(s) up, {workers_down} down; {tables} table(s), {short} short of copies, {unreadable} unreadable"
        );
        let [moved, left, rate] =
            [progress.bytes_moved, progress.bytes_left, progress.bytes_per_second].map(human_bytes);
        lines.push((health, workers_down + short > 0));
        lines.push(match (&progress.stall, progress.bytes_left) {
            (Some(stall), _) => (format!("  {left} to move, stalled: {}", one_line(stall)), true),
            (None, 0) => (format!("  nothing to move; {moved} moved so far"), false),
            (None, _) => (format!("  {left} to move at {rate}/s; {moved} moved so far"), false),
        });
    }
    lines
}

fn describe_transfer(transfer: &TransferStatus) -> String {
    let verb = match transfer.kind {
        TransferKind::Move => "moving data to worker",
        TransferKind::Get => "sending a table to",
    };
    let rate = human_bytes(transfer.wire_bytes_per_second);
    let so_far = human_bytes(transfer.wire_bytes);
    let bottleneck =
        transfer.bottleneck.map(|bottleneck| format!("; bottleneck: {}", bottleneck.in_words())).unwrap_or_default();
    format!("  {verb} {}: {} stream(s), now {rate}/s, so far {so_far}{bottleneck}", transfer.to, transfer.streams)
}

pub fn micros(value: u64) -> String {
    match value {
        0..1000 => format!("{value} us"),
        1000..1_000_000 => format!("{:.1} ms", value as f64 / 1e3),
        _ => format!("{:.2} s", value as f64 / 1e6),
    }
}

pub fn render(status: &Status) -> String {
    let Status { node_name, role, io_backend, data_dir, .. } = status;
    let mut lines = vec![format!("{node_name}: {role}, {io_backend}, {data_dir}")];
    match &status.master {
        Some(master) => lines.push(format!(
            "master {}: {}",
            master.name,
            if master.connected { "connected" } else { "not connected" }
        )),
        None if role == "subordinate" && status.pool.is_none() => {
            lines.push("no master has connected yet; ptsd logs the calls that it refuses".into())
        }
        None => {}
    }
    lines.extend(status.pool.iter().flat_map(describe_pool).map(|(line, _)| line));
    lines.extend(status.pool_transfers.iter().map(describe_transfer));
    if status.scanning {
        lines.push("the first scan is still running".into());
    }
    for subordinate in &status.subordinates {
        let [rate, wire_rate, raw, wire] = [
            subordinate.raw_bytes_per_second,
            subordinate.wire_bytes_per_second,
            subordinate.raw_bytes,
            subordinate.wire_bytes,
        ]
        .map(human_bytes);
        lines.push(describe(subordinate));
        lines.push(format!("  now {rate}/s ({wire_rate}/s on the wire); so far {raw} ({wire} on the wire)"));
        lines.extend(subordinate.bottleneck.map(|bottleneck| format!("  bottleneck: {}", bottleneck.in_words())));
    }
    for error in status.errors.iter().take(MOST_ERRORS_SHOWN) {
        let place = error.subordinate.as_ref().map(|address| format!(" (subordinate {address})")).unwrap_or_default();
        lines.push(format!("failing: {}{place}", error.cause));
    }
    if status.errors.len() > MOST_ERRORS_SHOWN {
        lines.push(format!("failing: {} more, which --json lists", status.errors.len() - MOST_ERRORS_SHOWN));
    }
    if status.vanished_files > 0 {
        lines.push(format!(
            "{} file(s) vanished before they could be sent; sender.log names them",
            status.vanished_files
        ));
    }
    if status.kept_bytes > 0 {
        lines
            .push(format!("{} kept in .nzptskept, for a person to look at and remove", human_bytes(status.kept_bytes)));
    }
    let row =
        |name: &str, [count, p50, p99, max]: [String; 4]| format!("{name:<14}{count:>10}{p50:>11}{p99:>11}{max:>11}");
    let mut measured = status.latency.iter().filter(|(_, summary)| summary.count > 0).peekable();
    if measured.peek().is_some() {
        lines.extend([String::new(), row("stage", ["count", "p50", "p99", "max"].map(String::from))]);
    }
    for (stage, summary) in measured {
        let figures =
            [summary.count.to_string(), micros(summary.p50_us), micros(summary.p99_us), micros(summary.max_us)];
        lines.push(row(stage.name(), figures));
    }
    lines.join("\n")
}
