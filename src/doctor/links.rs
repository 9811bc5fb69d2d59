//! Checks the link to each subordinate. Dials the subordinates, and reads the clock.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::future::join_all;

use super::result::CheckResult;
use super::space::{is_full, is_short_of_space};
use crate::config::{Address, Config, Home, Recipient, Senders};
use crate::io::sys::sysctl;
use crate::io::tcp;
use crate::link::{Dialer, Keys, Link};
use crate::replication::subordinate::Following;
use crate::telemetry::{BBR_CURE, PathFigures, human_bytes};
use crate::wire::hello::{MAX_STREAMS, Node, Probe, ProbeReport, ReadClock, Token};
use crate::wire::{Timestamp, one_line, printable};

const PATIENCE: Duration = Duration::from_secs(4);
const PINGS: usize = 5;
const MBIT_BYTES: u64 = 125_000;
const ASSUMED_BYTES_PER_SECOND: u64 = 1000 * MBIT_BYTES;

pub(super) async fn check(
    home: &Home,
    config: &Config,
    keys: &Arc<Keys>,
    link_bytes_per_second: Option<u64>,
) -> Vec<CheckResult> {
    let caller = Node {
        // `Home::node_id` would make an id where there is none, and the doctor changes nothing.
        id: std::fs::read_to_string(home.state("node.id")).unwrap_or_default().trim().into(),
        name: config.node_name.clone(),
        term: Following::load(home).unwrap_or_default().term_as_master(),
    };
    let checker = LinkChecker {
        config,
        keys,
        caller,
        link_bytes_per_second: link_bytes_per_second.or(config.bandwidth_limit.now()),
        reached: RefCell::default(),
    };
    let of_each = join_all(config.recipients().map(|address| checker.check(address))).await;
    of_each.into_iter().flatten().collect()
}

/// The `NODE_NAME` of each subordinate, or `None` for one that does not answer.
pub async fn names_of_subordinates(home: &Home, config: &Config) -> Result<Vec<Option<String>>> {
    let keys = Arc::new(Keys::of_home(home)?);
    Ok(join_all(config.subordinates.iter().map(|subordinate| name_at(&keys, &subordinate.address))).await)
}

/// `None` if the node does not answer.
pub async fn name_at(keys: &Arc<Keys>, address: &Address) -> Option<String> {
    let probe = Probe { caller: Node::default(), dir: None, ports: 0 };
    let (_, report) = Dialer::new(address.clone(), keys.clone()).call(address.port, &probe, PATIENCE).await.ok()?;
    Some(printable(report.name))
}

struct LinkChecker<'a> {
    config: &'a Config,
    keys: &'a Arc<Keys>,
    caller: Node,
    link_bytes_per_second: Option<u64>,
    /// The address under which each daemon has answered so far.
    reached: RefCell<HashMap<(Token, Option<String>), Recipient>>,
}

impl LinkChecker<'_> {
    async fn check(&self, address: &Recipient) -> Vec<CheckResult> {
        let mut results =
            self.try_check(address).await.unwrap_or_else(|error| vec![CheckResult::failure("connection", error)]);
        for result in &mut results {
            result.check = format!("{address} {}", result.check);
        }
        results
    }

    async fn try_check(&self, address: &Recipient) -> Result<Vec<CheckResult>> {
        let dir = address.dir.as_ref().map(ToString::to_string);
        let probe = Probe { caller: self.caller.clone(), dir, ports: self.sender_port_count() };
        let keys = tokio::sync::watch::channel(self.keys.clone()).1;
        let (dialer, link, report) = Dialer::call_recipient(address, keys, &probe, PATIENCE).await?;
        if let Some(other) = self.reached.borrow_mut().insert((report.process, probe.dir.clone()), address.clone()) {
            bail!("it is the same node as {other}; list it only once in SUBORDINATES");
        }
        let ping = quickest_ping(&link).await?;
        Ok(vec![
            check_replication(&report),
            self.check_sender_ports(&dialer, &Probe { ports: 0, ..probe }, &report).await,
            CheckResult::ok("round trip", format!("{:.2} ms", ping.round_trip_seconds * 1e3)),
            check_congestion_control(&link, &ping),
            check_clock(&ping),
            self.check_buffers(&report, &ping),
        ])
    }

    fn sender_port_count(&self) -> u8 {
        match self.config.sender_threads {
            Senders::Fixed(count) if !self.config.is_single_threaded() => count,
            Senders::Fixed(_) | Senders::Auto => 0,
        }
    }

    async fn check_sender_ports(&self, dialer: &Dialer, probe: &Probe, report: &ProbeReport) -> CheckResult {
        let base = dialer.address.port;
        let count = self.sender_port_count();
        let fault_of_port = async |number: u8| {
            let port = base.saturating_add(number.into());
            if !report.open_ports.contains(&number) {
                return Some(format!("{port} is taken there"));
            }
            match dialer.call(port, probe, PATIENCE).await {
                Ok(_) => None,
                Err(_) => Some(format!("{port} is blocked")),
            }
        };
        let faults: Vec<_> = join_all((1..=count).map(fault_of_port)).await.into_iter().flatten().collect();
        let ports = if count == 0 { base.to_string() } else { format!("{base}-{}", base.saturating_add(count.into())) };
        if faults.is_empty() {
            return CheckResult::ok("ports", format!("{ports} open"));
        }
        CheckResult::ok("ports", faults.join(", "))
            .warn(format!("those streams fall back to {base}; open and reserve TCP ports {ports} there"))
    }

    fn check_buffers(&self, report: &ProbeReport, ping: &TimedPing) -> CheckResult {
        let (streams, bound) = match self.config.sender_threads {
            Senders::Fixed(count) => (count, ""),
            Senders::Auto => (MAX_STREAMS, "up to "),
        };
        let bytes_per_second = self.link_bytes_per_second.unwrap_or(ASSUMED_BYTES_PER_SECOND);
        let basis = if self.link_bytes_per_second.is_some() { "" } else { " (assumed; see --link-rate)" };
        let mbit = bytes_per_second / MBIT_BYTES;
        let in_flight_bytes = (bytes_per_second as f64 * ping.round_trip_seconds) as u64;
        // The kernel keeps up to half of a buffer for its own accounts.
        let wanted_bytes = 2 * in_flight_bytes / u64::from(streams);
        let send_bytes = sysctl("net/ipv4/tcp_wmem", 2).unwrap_or(0);
        let receive_bytes = report.receive_buffer_bytes;
        let found = format!(
            "{} here and {} there for each of {bound}{streams} stream(s); the bandwidth-delay product is {} at {mbit} Mbit/s{basis}",
            human_bytes(send_bytes),
            human_bytes(receive_bytes),
            human_bytes(in_flight_bytes)
        );
        let round_trip_ms = (ping.round_trip_seconds * 1e3).ceil();
        let cure = format!(
            "set SENDER_THREADS=AUTO, or raise the last number of net.ipv4.tcp_wmem here and tcp_rmem there to {wanted_bytes}, \
             as `tune-host --mbit {mbit} --rtt-ms {round_trip_ms:.0} --apply` does"
        );
        CheckResult::ok("socket buffers", found).warn_if(send_bytes.min(receive_bytes) < wanted_bytes, cure)
    }
}

fn check_replication(report: &ProbeReport) -> CheckResult {
    if let Some(objection) = &report.objection {
        return CheckResult::failure("replication", one_line(objection));
    }
    let found = format!("{} takes it, and has {} free", printable(&report.name), human_bytes(report.free_bytes));
    CheckResult::ok("replication", found)
        .warn_if(is_short_of_space(report.free_bytes), "free some space in its DATA_DIR")
        .fail_if(is_full(report.free_bytes), "free some space in its DATA_DIR; nothing more can be written there")
}

/// A few pings show no loss, so that comes from the daemon's own transfers.
fn check_congestion_control(link: &Link, ping: &TimedPing) -> CheckResult {
    let path = PathFigures {
        round_trip_ms: ping.round_trip_seconds * 1e3,
        congestion_control: tcp::congestion_control(link.socket()).unwrap_or_default(),
        ..PathFigures::default()
    };
    CheckResult::ok("congestion control", &path.congestion_control).warn_if(path.lacks_bbr(), BBR_CURE)
}

fn check_clock(ping: &TimedPing) -> CheckResult {
    CheckResult::ok("clock offset", format!("{:+.1} ms", ping.peer_ahead_seconds * 1e3)).warn_if(
        ping.peer_ahead_seconds.abs() > 1.0 + ping.round_trip_seconds,
        "replication does not mind, but logs will disagree; run chrony or another NTP client on both",
    )
}

struct TimedPing {
    round_trip_seconds: f64,
    /// How far the peer's clock is ahead of this host's.
    peer_ahead_seconds: f64,
}

/// The quickest exchange waited least in queues, so it gives the best figures.
async fn quickest_ping(link: &Link) -> Result<TimedPing> {
    let mut quickest = ping(link).await?;
    for _ in 1..PINGS {
        let next = ping(link).await?;
        if next.round_trip_seconds < quickest.round_trip_seconds {
            quickest = next;
        }
    }
    Ok(quickest)
}

async fn ping(link: &Link) -> Result<TimedPing> {
    let began = Instant::now();
    let ours = Timestamp::now();
    let theirs = tokio::time::timeout(PATIENCE, crate::link::ask(link, &ReadClock, drop)).await??;
    let round_trip_seconds = began.elapsed().as_secs_f64();
    Ok(TimedPing { round_trip_seconds, peer_ahead_seconds: seconds(theirs) - seconds(ours) - round_trip_seconds / 2.0 })
}

fn seconds(time: Timestamp) -> f64 {
    time.seconds as f64 + f64::from(time.nanos) / 1e9
}
