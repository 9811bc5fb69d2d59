//! The sentences of `pts top`, and the figures in them. Touches nothing.

use ratatui::style::Stylize;
use ratatui::text::Line;

use super::history::StatusHistory;
use crate::cli::status::describe_pool;
use crate::daemon::DaemonStatus;
use crate::replication::report::SubordinateStatus;
use crate::telemetry::human_bytes;

const MOST_ERRORS_SHOWN: usize = 3;

pub fn rate(bytes_per_second: u64) -> String {
    format!("{}/s", human_bytes(bytes_per_second))
}

pub fn ratio(raw_bytes: u64, wire_bytes: u64) -> String {
    if raw_bytes == 0 || wire_bytes == 0 { "-".into() } else { format!("{:.2}", raw_bytes as f64 / wire_bytes as f64) }
}

pub fn sentences(history: &StatusHistory) -> Vec<Line<'static>> {
    let status = &history.status;
    let mut lines = Vec::new();
    for peer in &status.subordinates {
        lines.push(about_subordinate(peer));
        if let Some(path) = &peer.waiting_on {
            lines.push(format!("  waiting on {path}").into());
        }
    }
    if let Some(master) = &status.master {
        let line = if master.connected {
            format!("Master {} is connected, and its own top names the bottleneck", master.name).green()
        } else {
            format!("Master {} is not connected", master.name).red()
        };
        lines.push(line.into());
    }
    for line in status.pool.iter().flat_map(describe_pool) {
        lines.push(if line.is_bad { line.text.red().into() } else { line.text.into() });
    }
    let raw = history.receiving_raw_bytes_per_second;
    let wire = history.receiving_wire_bytes_per_second;
    let only_receives = status.subordinates.is_empty() && status.pool.is_none();
    if only_receives || raw > 0 {
        lines.push(format!("Receiving {}, {} on the wire, ratio {}", rate(raw), rate(wire), ratio(raw, wire)).into());
    }
    lines.extend(about_files(status));
    lines
}

fn about_subordinate(peer: &SubordinateStatus) -> Line<'static> {
    let name = peer.label();
    if let Some(problem) = &peer.problem {
        let state = if peer.connected { "halted" } else { "down" };
        return format!("{name} is {state}: {problem}").red().into();
    }
    if let Some(bottleneck) = peer.bottleneck {
        return format!("Bottleneck to {name}: {}", bottleneck.in_words()).yellow().into();
    }
    let state = if peer.connected { "keeping up" } else { "connecting" };
    format!("Bottleneck to {name}: none, it is {state}").green().into()
}

fn about_files(status: &DaemonStatus) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for error in status.errors.iter().take(MOST_ERRORS_SHOWN) {
        lines.push(format!("Failing: {}", error.cause).red().into());
    }
    if status.errors.len() > MOST_ERRORS_SHOWN {
        lines.push(format!("{} files are failing; `pts status` lists them", status.errors.len()).red().into());
    }
    if let Some(first) = status.inconsistent_files.first() {
        let count = status.inconsistent_files.len();
        lines.push(format!("{count} file(s) not yet consistent, such as {first}").yellow().into());
    }
    if status.kept_bytes > 0 {
        lines.push(format!("{} is kept in .nzptskept", human_bytes(status.kept_bytes)).yellow().into());
    }
    lines
}
