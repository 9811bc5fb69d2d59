//! The list of metrics, and the figure of the status that each one shows. Touches nothing.
//!
//! No metric names a file, because anyone may read the metrics.

use anyhow::Result;

use super::page::MetricsPage;
use crate::daemon::replica_status::HookStatus;
use crate::daemon::status::DaemonStatus;
use crate::pool::records::Progress;
use crate::pool::worker::Presence;
use crate::replication::report::SubordinateStatus;
use crate::telemetry::latency::Latencies;

const MASTER_UP: &str = "Whether this node's master is connected.";
const LAG: &str = "The age of the oldest change that this subordinate lacks.";

pub fn render(status: &DaemonStatus, latencies: &Latencies) -> Result<String> {
    let mut page = MetricsPage::default();
    add_daemon(&mut page, status);
    page.count("paused", "Whether this whole node is paused.", status.paused);
    status.hook.iter().for_each(|hook| add_hook(&mut page, hook, &[]));
    for directory in status.directories.iter().filter(|directory| !directory.revoked) {
        let labels = [("dir", &*directory.dir)];
        let lag = directory.master.as_ref().and_then(|master| master.seconds_behind);
        page.number("master_up", MASTER_UP, &labels, lag.is_some().into());
        lag.inspect(|lag| page.number("lag_seconds", LAG, &labels, *lag));
        directory.hook.iter().for_each(|hook| add_hook(&mut page, hook, &labels));
    }
    for subordinate in &status.subordinates {
        add_subordinate(&mut page, subordinate);
    }
    if let Some(worker) = &status.pool {
        add_worker(&mut page, worker);
        if let Some(progress) = &worker.progress {
            add_pool(&mut page, progress);
        }
    }
    for (stage, measured_us) in latencies.histograms() {
        page.durations("stage_duration_seconds", "Time spent in each stage.", &[("stage", stage.name())], &measured_us);
    }
    page.into_text()
}

fn add_daemon(page: &mut MetricsPage, status: &DaemonStatus) {
    let DaemonStatus { version, node_name, role, io_backend, .. } = status;
    let labels = [("version", &**version), ("node", node_name), ("role", role), ("io_backend", io_backend)];
    page.number("info", "This daemon.", &labels, 1.0);
    page.count("uptime_seconds", "Time since the daemon started.", status.uptime_seconds);
    page.count("failing_files", "Files that cannot be replicated at present.", status.errors.len() as u64);
    page.count("vanished_files_total", "Files deleted before they could be sent.", status.vanished_files);
    page.count(
        "inconsistent_files",
        "Files that are not yet consistent on a replica.",
        status.inconsistent_files.len() as u64,
    );
    page.count("kept_bytes", "The size of .nzptskept.", status.kept_bytes);
    page.count("data_dir_free_bytes", "Free space in DATA_DIR.", status.free_bytes);
    page.count("received_raw_bytes_total", "File bytes received.", status.received_raw_bytes);
    page.count("received_wire_bytes_total", "The same bytes as they travelled.", status.received_wire_bytes);
    if let Some(master) = &status.master {
        page.count("master_up", MASTER_UP, master.connected);
    }
    if let Some(lag) = status.master.as_ref().and_then(|master| master.seconds_behind) {
        page.number("lag_seconds", LAG, &[], lag);
    }
    if let Some(own) = &status.position {
        page.count("term", "The term of the master that this subordinate last heard.", own.term);
        page.count("position", "How far this subordinate has come in that term.", own.position);
        page.count("priority_position", "The same for PRIORITY files.", own.priority_position);
        if let Some(time) = own.last_change_unix_seconds {
            page.number("last_change_timestamp_seconds", "When a change last became durable here.", &[], time);
        }
    }
    page.count("awaited_nodes", "Nodes in AWAITED, which are not subordinates yet.", status.awaited.len() as u64);
}

fn add_hook(page: &mut MetricsPage, hook: &HookStatus, labels: &[(&str, &str)]) {
    page.number("hook_pending_files", "Files that ON_ARRIVAL has yet to succeed for.", labels, hook.pending as f64);
    page.number("hook_lag_seconds", "How long ago the first of those arrived.", labels, hook.seconds_behind);
}

fn add_subordinate(page: &mut MetricsPage, peer: &SubordinateStatus) {
    let label = peer.label();
    let mut add = |name, help, value| page.number(name, help, &[("subordinate", &label)], value);
    add("subordinate_paused", "Whether it is paused.", peer.paused.into());
    let is_up = peer.connected && peer.problem.is_none();
    add("subordinate_up", "Whether it is connected and not halted.", is_up.into());
    add("subordinate_streams", "Its open data streams.", peer.streams as f64);
    add("subordinate_position", "How far it has come.", peer.position as f64);
    add("subordinate_lag_seconds", "The age of the oldest change that it does not hold durably.", peer.seconds_behind);
    add("subordinate_lag_bytes", "File bytes that it does not hold yet.", peer.bytes_behind as f64);
    add("subordinate_raw_bytes_total", "File bytes sent to it.", peer.raw_bytes as f64);
    add("subordinate_wire_bytes_total", "Bytes sent to it on the wire.", peer.wire_bytes as f64);
}

fn add_worker(page: &mut MetricsPage, worker: &Presence) {
    let is_healthy = worker.problem.is_none() && worker.state != "joining";
    page.count("pool_healthy", "Whether this worker can reach the catalogue and act on it.", is_healthy);
    page.count("pool_frozen", "Whether the pool waits for a recovery.", worker.is_frozen);
    page.count("pool_planner", "Whether this worker is the planner.", worker.is_planner);
    page.count("pool_free_bytes", "Room for copies on this worker.", worker.free_bytes);
}

fn add_pool(page: &mut MetricsPage, pool: &Progress) {
    page.count("pool_workers_up", "Workers that are up.", pool.workers_up);
    page.count("pool_workers_down", "Workers that are down and not removed.", pool.workers_down);
    page.count("pool_tables", "Tables in the pool.", pool.tables);
    page.count(
        "pool_tables_short_of_copies",
        "Tables with fewer copies within reach than they should have.",
        pool.tables_short_of_copies,
    );
    page.count("pool_tables_unreadable", "Tables with no copy of some segment within reach.", pool.tables_unreadable);
    page.count("pool_moved_bytes_total", "Stored bytes copied between workers.", pool.bytes_moved);
    page.count("pool_left_to_move_bytes", "Stored bytes still to be copied.", pool.bytes_left);
    page.count("pool_stalled", "Whether moves are due and none has advanced for 30 s.", pool.stall.is_some());
}
