//! The pool's status in words, for `pts pool status` and `pts table list`. Touches nothing.

use crate::cli::output::columns;
use crate::pool::status::{PoolStatus, TableStatus, WorkerStatus};
use crate::telemetry::human_bytes;

pub fn render_pool(status: &PoolStatus) -> String {
    let worker_header = ["WORKER", "STATE", "HOLDS", "FREE", "WEIGHT", "ZONE", "ADDRESS"];
    let mut lines = vec![
        columns(worker_header, status.workers.iter().map(worker_row)),
        String::new(),
        render_tables(&status.tables),
        String::new(),
        describe_moves(status),
    ];
    if status.progress.paused {
        lines.push("moves and repairs are paused until `pts pool resume`".into());
    }
    if let Some(why) = &status.progress.suspended {
        lines.push(format!("table commands are suspended while {why}"));
    }
    if let Some(why) = &status.progress.stalled {
        lines.push(format!("stalled: {why}"));
    }
    if let Some(why) = &status.frozen {
        lines.push(why.clone());
    }
    lines.extend_from_slice(&status.catalogue_problems);
    lines.push(format!("planner: {}", status.planner.as_deref().unwrap_or("none")));
    lines.extend(status.settings.iter().map(|setting| format!("  {setting}")));
    lines.join("\n")
}

fn worker_row(worker: &WorkerStatus) -> [String; 7] {
    [
        worker.name.clone(),
        format!("{}{}", worker.state, if worker.is_flapping { ", flapping" } else { "" }),
        human_bytes(worker.bytes),
        worker.free_bytes.map_or("-".into(), human_bytes),
        worker.weight.to_string(),
        worker.zone.clone().unwrap_or("-".into()),
        worker.address.clone(),
    ]
}

fn describe_moves(status: &PoolStatus) -> String {
    let progress = &status.progress;
    let left = human_bytes(progress.bytes_left);
    let moved = human_bytes(status.bytes_moved);
    if progress.bytes_left == 0 {
        format!("nothing to move; {moved} moved so far")
    } else if let Some(seconds) = progress.seconds_left {
        let rate = human_bytes(progress.bytes_per_second);
        format!("{left} to move at {rate}/s, about {seconds:.0} s left; {moved} moved so far")
    } else {
        format!("{left} to move; {moved} moved so far")
    }
}

pub fn render_tables(tables: &[TableStatus]) -> String {
    columns(["TABLE", "SIZE", "STORED", "COPIES", "SURVIVES", "POLICY"], tables.iter().map(table_row))
}

fn table_row(table: &TableStatus) -> [String; 6] {
    let survives = if table.failures_survivable < 0 {
        "UNREADABLE".into()
    } else if table.zone_failures_survivable < table.failures_survivable {
        format!("{} failure(s), {} zone(s)", table.failures_survivable, table.zone_failures_survivable)
    } else {
        format!("{} failure(s)", table.failures_survivable)
    };
    [
        format!("{}{}", table.name, if table.is_directory { "/" } else { "" }),
        human_bytes(table.bytes),
        human_bytes(table.stored_bytes),
        table.copies.to_string(),
        survives,
        format!("{:?}", table.redist_up_policy).to_uppercase(),
    ]
}
