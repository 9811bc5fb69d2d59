//! The master's part of `pts status`. This module reads the index and the subordinates' state.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::replication::master::decisions::delivery::DeliveryState;
use crate::replication::master::decisions::index::{JournalEntry, ReadIndex};
use crate::replication::master::peer::PeerHandle;
use crate::replication::master::shared::Master;
use crate::replication::report::{FileError, SubordinateStatus, TreeStatus};
use crate::wire::RelPath;
use crate::wire::control::Lane;

fn oldest_undelivered(index: &dyn ReadIndex, positions: [u64; 2]) -> Result<Option<JournalEntry>> {
    let mut firsts = Vec::new();
    for lane in Lane::ALL {
        firsts.extend(index.first_entry_after(lane, positions[lane])?);
    }
    Ok(firsts.into_iter().min_by_key(|(position, _)| *position).map(|(_, entry)| entry))
}

/// The age of the oldest change that a subordinate lacks.
fn lag(delivery: &DeliveryState, oldest_undelivered: Option<&JournalEntry>) -> Duration {
    let lacking_since = delivery.lacks.values().map(|lack| lack.since);
    lacking_since.chain(oldest_undelivered.map(|entry| entry.seen_at)).min().map_or(Duration::ZERO, |since| since.age())
}

/// The bytes of the entries that a subordinate has not reached, less what it holds of those under way.
fn queued_bytes(index: &dyn ReadIndex, peer: &PeerHandle, delivery: &DeliveryState) -> u64 {
    // The counters wrap, and the subordinate's may be ahead of this view of the index.
    let owed = index.counters().bytes.wrapping_sub(delivery.paid_bytes).cast_signed().max(0).cast_unsigned();
    // The figure is never 0 while data is still to be made durable.
    owed.saturating_sub(peer.totals.settled_bytes.load(Relaxed)).max(owed.min(1))
}

fn errors_of(peer: &PeerHandle, delivery: &DeliveryState) -> Vec<FileError> {
    let error = |path: &RelPath, cause: &String| FileError {
        path: path.to_string(),
        cause: cause.clone(),
        subordinate: Some(peer.address.to_string()),
    };
    let halts = delivery.halts().map(|halt| error(&halt.path, &halt.cause));
    halts.chain(delivery.failures.values().map(|failure| error(&failure.path, &failure.cause))).collect()
}

/// Adds the subordinate's errors to `errors`.
fn status_of(
    peer: &PeerHandle,
    paused: bool,
    index: &dyn ReadIndex,
    errors: &mut Vec<FileError>,
) -> Result<SubordinateStatus> {
    let state = peer.state.lock();
    let now = Instant::now();
    let delivery = &state.delivery;
    let totals = &peer.totals;
    errors.extend(errors_of(peer, delivery));
    let oldest = oldest_undelivered(index, delivery.positions)?;
    let queued_bytes = if oldest.is_some() { queued_bytes(index, peer, delivery) } else { 0 };
    let lacked_bytes = delivery.lacks.values().fold(0u64, |sum, lack| sum.saturating_add(lack.bytes));
    let held_path = delivery.halts().map(|halt| halt.path.clone()).find(|path| !path.is_root());
    let raw_bytes = totals.raw_bytes.load(Relaxed);
    let wire_bytes = totals.wire.bytes();
    Ok(SubordinateStatus {
        address: peer.address.to_string(),
        name: state.name.clone(),
        via: Vec::new(),
        paused,
        bandwidth_limit: totals.wire.limit(),
        // A halt ends the session, and the next is opened at once.
        connected: state.session.is_some() || (state.problem.is_none() && held_path.is_some()),
        problem: state.trouble().cloned(),
        streams: if state.session.is_some() { totals.streams.load(Relaxed) } else { 0 },
        path: totals.path.lock().clone().filter(|_| state.session.is_some()),
        compression: totals.method.lock().map(|method| method.to_string()),
        bytes_behind: queued_bytes.saturating_add(lacked_bytes),
        position: delivery.positions[Lane::Ordered],
        seconds_behind: lag(delivery, oldest.as_ref()).as_secs_f64(),
        waiting_on: held_path.or(oldest.map(|entry| entry.path)).map(|path| path.to_string()),
        raw_bytes,
        wire_bytes,
        raw_bytes_per_second: state.raw_rate.per_second(now, raw_bytes),
        wire_bytes_per_second: state.wire_rate.per_second(now, wire_bytes),
        bottleneck: *totals.bottleneck.lock(),
        latency: totals.sink_latency.lock().clone(),
    })
}

/// Adds the nodes behind a relay, which also lack whatever the relay does.
fn add_behind(tree: &mut TreeStatus, relay: &SubordinateStatus, behind: TreeStatus) {
    for mut node in behind.subordinates {
        node.via.insert(0, relay.address.clone());
        node.bytes_behind = node.bytes_behind.saturating_add(relay.bytes_behind);
        node.seconds_behind = node.seconds_behind.max(relay.seconds_behind);
        node.waiting_on = node.waiting_on.or(relay.waiting_on.clone());
        if !relay.connected {
            node.connected = false;
            node.problem = Some("its relay is not connected".into());
        }
        tree.subordinates.push(node);
    }
    for error in behind.errors.into_iter().filter(|_| relay.connected) {
        let label = error.subordinate.map_or(relay.address.clone(), |node| format!("{node} via {}", relay.address));
        tree.errors.push(FileError { subordinate: Some(label), ..error });
    }
}

impl Master {
    pub fn status(&self) -> Result<TreeStatus> {
        let own_error = |path: &RelPath, cause| FileError { path: path.to_string(), cause, subordinate: None };
        if let Some(cause) = self.watcher.end_cause() {
            return Ok(TreeStatus { subordinates: Vec::new(), errors: vec![own_error(&RelPath::ROOT, cause.clone())] });
        }
        let index = self.index.read()?;
        let errors = self.faults.lock().all.iter().map(|fault| own_error(&fault.path, fault.to_string())).collect();
        let mut tree = TreeStatus { subordinates: Vec::new(), errors };
        for peer in self.peers() {
            let is_paused = self.pauses.is_paused(Some(&peer.address.to_string()));
            let status = status_of(&peer, is_paused, &index, &mut tree.errors)?;
            tree.subordinates.push(status.clone());
            add_behind(&mut tree, &status, peer.state.lock().behind.clone().unwrap_or_default());
        }
        Ok(tree)
    }

    /// The `WHOLE_FILES` that wait for their writers.
    pub fn open_files(&self) -> Vec<RelPath> {
        self.unfinished.open_paths()
    }

    /// Whether `typed` is sure to name none of the subordinates.
    pub fn is_no_subordinate(&self, typed: &str) -> bool {
        let mut subordinates = self.members().into_iter().filter(|member| member.route.is_empty());
        subordinates.all(|member| member.name.is_some() && !member.is_called(typed))
    }

    /// Frees the space of a relay's partial files that were removed. It may block.
    pub fn close_removed_partials(&self) {
        self.unfinished.forget_removed();
    }

    pub(in crate::replication::master) fn lag_of(&self, peer: &PeerHandle) -> Result<Duration> {
        let oldest = oldest_undelivered(&self.index.read()?, peer.positions())?;
        Ok(lag(&peer.state.lock().delivery, oldest.as_ref()))
    }

    /// The files that some subordinate has in a state that is not known to be consistent.
    pub fn torn_files(&self) -> Vec<RelPath> {
        let of_peer = |peer: &Arc<PeerHandle>| peer.state.lock().delivery.torn.values().cloned().collect::<Vec<_>>();
        self.peers().iter().flat_map(of_peer).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Call once a second.
    pub fn sample_rates(&self) {
        for peer in self.peers() {
            let mut state = peer.state.lock();
            let now = Instant::now();
            state.raw_rate.sample(now, peer.totals.raw_bytes.load(Relaxed));
            state.wire_rate.sample(now, peer.totals.wire.bytes());
        }
    }
}
