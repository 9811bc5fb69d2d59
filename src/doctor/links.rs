//! The checks of the link to each subordinate, and of the pool.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::future::join_all;

use super::Finding;
use super::host::{is_full, is_short_of_space};
use crate::config::{Address, Config, Home};
use crate::io::sys::sysctl;
use crate::link::{Dialer, Keys, Link};
use crate::pool::{Access, status::status};
use crate::replication::subordinate::Following;
use crate::telemetry::human_bytes;
use crate::wire::hello::{Node, Probe, ProbeReport, ReadClock, Token};
use crate::wire::{Timestamp, one_line, printable};

const PATIENCE: Duration = Duration::from_secs(4);
const PINGS: usize = 5;
/// 1 Gbit/s.
const ASSUMED_RATE: u64 = 125_000_000;

fn seconds(time: Timestamp) -> f64 {
    time.seconds as f64 + f64::from(time.nanos) / 1e9
}

/// The round trip and how far ahead the peer's clock is, in seconds, from the quickest exchange.
async fn ping(link: &Link) -> Result<(f64, f64)> {
    let mut best = (f64::MAX, 0.0);
    for _ in 0..PINGS {
        let (began, ours) = (Instant::now(), Timestamp::now());
        let theirs = tokio::time::timeout(PATIENCE, crate::link::ask(link, &ReadClock, drop)).await??;
        let round_trip = began.elapsed().as_secs_f64();
        if round_trip < best.0 {
            best = (round_trip, seconds(theirs) - seconds(ours) - round_trip / 2.0);
        }
    }
    Ok(best)
}

async fn sender_ports(dialer: &Dialer, caller: &Node, count: u8, probe: &ProbeReport) -> Finding {
    let base = dialer.address.port;
    let try_port = async |number: u8| {
        let (port, hello) = (base.saturating_add(number.into()), Probe { caller: caller.clone(), ports: 0 });
        match probe.open_ports.contains(&number) {
            true => dialer.call(port, &hello, PATIENCE).await.err().map(|_| format!("{port} is blocked")),
            false => Some(format!("{port} is taken there")),
        }
    };
    let faults: Vec<_> = join_all((1..=count).map(try_port)).await.into_iter().flatten().collect();
    let all = if count == 0 { base.to_string() } else { format!("{base}-{}", base.saturating_add(count.into())) };
    let found = if faults.is_empty() { format!("{all} open") } else { faults.join(", ") };
    Finding::ok("ports", found).warn_if(
        !faults.is_empty(),
        format!("those streams fall back to {base}; open and reserve TCP ports {all} there"),
    )
}

fn buffers(config: &Config, probe: &ProbeReport, round_trip: f64, link_rate: Option<u64>) -> Finding {
    let rate = link_rate.or(config.bandwidth_limit);
    let basis = if rate.is_some() { "" } else { " (assumed; see --link-rate)" };
    let rate = rate.unwrap_or(ASSUMED_RATE);
    let product = (rate as f64 * round_trip) as u64;
    // The kernel keeps up to half of a buffer for its own accounts.
    let wanted = 2 * product / u64::from(config.sender_threads);
    let (send, receive) = (sysctl("net/ipv4/tcp_wmem", 2).unwrap_or(0), probe.receive_buffer_bytes);
    let [product, send_shown, receive_shown] = [product, send, receive].map(human_bytes);
    let mbit = rate / 125_000;
    let found = format!(
        "{send_shown} here and {receive_shown} there for each of {} stream(s); the bandwidth-delay product is {product} at {mbit} Mbit/s{basis}",
        config.sender_threads
    );
    Finding::ok("socket buffers", found).warn_if(send.min(receive) < wanted, format!(
  "raise SENDER_THREADS, or the last number of net.ipv4.tcp_wmem here and tcp_rmem there to {wanted}, as `tune-host --mbit {mbit} --rtt-ms {:.0} --apply` does", (round_trip * 1e3).ceil()))
}

async fn call(dialer: &Dialer, caller: &Node, ports: u8) -> Result<(Link, ProbeReport)> {
    Ok(dialer.call(dialer.address.port, &Probe { caller: caller.clone(), ports }, PATIENCE).await?)
}

/// The `NODE_NAME` of each subordinate. `None` for one that does not answer.
pub async fn names_of_subordinates(home: &Home, config: &Config) -> Result<Vec<Option<String>>> {
    let keys = Arc::new(Keys::new(&home.keys()?)?);
    let ask = async |address: &Address| {
        let answer = call(&Dialer::new(address.clone(), keys.clone()), &Node::default(), 0).await;
        answer.ok().map(|(_, probe)| printable(probe.name))
    };
    Ok(join_all(config.subordinates.iter().map(ask)).await)
}

/// `reached` has the address under which each daemon has answered so far.
async fn one(
    dialer: &Dialer,
    caller: &Node,
    config: &Config,
    link_rate: Option<u64>,
    reached: &RefCell<HashMap<Token, Address>>,
) -> Result<Vec<Finding>> {
    let ports = if config.single_threaded() { 0 } else { config.sender_threads };
    let (link, probe) = call(dialer, caller, ports).await?;
    if let Some(other) = reached.borrow_mut().insert(probe.process, dialer.address.clone()) {
        bail!("it is the same node as {other}; list it only once in SUBORDINATES");
    }
    let (round_trip, offset) = ping(&link).await?;
    Ok(vec![
        match &probe.objection {
            Some(objection) => Finding::failure("replication", one_line(objection)),
            None => Finding::ok(
                "replication",
                format!("{} takes it, and has {} free", printable(&probe.name), human_bytes(probe.free_bytes)),
            )
            .warn_if(is_short_of_space(probe.free_bytes), "free some space in its DATA_DIR")
            .fail_if(is_full(probe.free_bytes), "free some space in its DATA_DIR; nothing more can be written there"),
        },
        sender_ports(dialer, caller, ports, &probe).await,
        Finding::ok("round trip", format!("{:.2} ms", round_trip * 1e3)),
        Finding::ok("clock offset", format!("{:+.1} ms", offset * 1e3)).warn_if(
            offset.abs() > 1.0 + round_trip,
            "replication does not mind, but logs will disagree; run chrony or another NTP client on both",
        ),
        buffers(config, &probe, round_trip, link_rate),
    ])
}

async fn pool(home: &Home, config: &Config, keys: Arc<Keys>) -> Result<Vec<Finding>> {
    let status = status(&Access::new(home, config, tokio::sync::watch::channel(keys).1, None)?.net()).await?;
    let count = |state| status.workers.iter().filter(|worker| worker.state == state).count();
    let short = status.tables.iter().filter(|table| table.failures_survivable < table.copies.into()).count();
    let found = format!("{} worker(s) up and {} down, {short} table(s) short of copies", count("up"), count("down"));
    let finding = Finding::ok("pool", found)
        .warn_if(count("down") + short > 0, "start those that are down, or remove them; `pts pool status` lists them");
    let finding = status.frozen.map_or(finding, |why| Finding::failure("pool", why));
    // A catalogue that is not compacted ends up full, so both are failures.
    let problems = status.catalogue_problems.iter().map(|problem| Finding::failure("catalogue", problem));
    Ok([finding].into_iter().chain(problems).collect())
}

pub(super) async fn all(home: &Home, config: &Config, link_rate: Option<u64>) -> Vec<Finding> {
    // A fault of the key has its own finding.
    let Ok(keys) = home.keys().and_then(|keys| Keys::new(&keys)).map(Arc::new) else { return Vec::new() };
    let id = std::fs::read_to_string(home.state("node.id")).unwrap_or_default().trim().into();
    let term = Following::load(home).unwrap_or_default().term_as_master();
    let caller = Node { id, name: config.node_name.clone(), term };
    let reached = RefCell::default();
    let examine = async |dialer: Dialer| {
        let findings = one(&dialer, &caller, config, link_rate, &reached)
            .await
            .unwrap_or_else(|error| vec![Finding::failure("connection", error)]);
        findings
            .into_iter()
            .map(move |finding| Finding { check: format!("{} {}", dialer.address, finding.check), ..finding })
    };
    let dialers = config.subordinates.iter().map(|address| Dialer::new(address.clone(), keys.clone()));
    let mut findings: Vec<_> = join_all(dialers.map(examine)).await.into_iter().flatten().collect();
    if config.pool.catalogue.is_some() {
        findings.extend(pool(home, config, keys).await.unwrap_or_else(|error| vec![Finding::failure("pool", error)]));
    }
    findings
}
