//! The master's part of `pts status`.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Master;
use super::index::{Entry, Snapshot};
use super::peer::Peer;
use crate::telemetry::Bottleneck;
use crate::telemetry::latency::Summaries;
use crate::wire::RelPath;
use crate::wire::control::Lane;

#[derive(Debug, Serialize, Deserialize)]
pub struct FileError {
    pub path: String,
    pub cause: String,
    pub subordinate: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SubordinateStatus {
    pub address: String,
    pub name: Option<String>,
    pub connected: bool,
    /// Why it is not receiving.
    pub problem: Option<String>,
    pub streams: usize,
    /// The codec and level in use, which `AUTO` keeps changing.
    pub compression: Option<String>,
    pub bytes_behind: u64,
    pub seconds_behind: f64,
    /// The file that the others wait behind.
    pub waiting_on: Option<String>,
    pub raw_bytes: u64,
    pub wire_bytes: u64,
    pub raw_bytes_per_second: u64,
    pub wire_bytes_per_second: u64,
    /// What held the transfer back in the last second, if there was one.
    pub bottleneck: Option<Bottleneck>,
    /// Its own stages, in its latest second of work.
    pub latency: Summaries,
}

fn oldest_undelivered(index: &Snapshot, positions: [u64; 2]) -> Result<Option<Entry>> {
    let mut firsts = Vec::new();
    for lane in Lane::ALL {
        firsts.extend(index.entries_after(lane, positions[lane])?.next().transpose()?);
    }
    Ok(firsts.into_iter().min_by_key(|(position, _)| *position).map(|(_, entry)| entry))
}

impl Peer {
    fn status(&self, index: &Snapshot, errors: &mut Vec<FileError>) -> Result<SubordinateStatus> {
        let (state, now) = (self.state.lock(), Instant::now());
        let halts = || state.holds.iter().flatten().map(|hold| &hold.halt);
        for (path, cause) in halts()
            .map(|halt| (&halt.path, &halt.cause))
            .chain(state.failing.values().map(|(path, cause)| (path, cause)))
        {
            errors.push(FileError {
                path: path.to_string(),
                cause: cause.clone(),
                subordinate: Some(self.address.to_string()),
            });
        }
        let oldest = oldest_undelivered(index, state.positions)?;
        let owed = index.counters.bytes.wrapping_sub(state.paid_bytes).cast_signed().max(0).cast_unsigned();
        // Never 0 while data is still to be made durable.
        let bytes_behind = owed.saturating_sub(self.totals.settled_bytes.load(Relaxed)).max(owed.min(1));
        let queued_bytes = if oldest.is_some() { bytes_behind } else { 0 };
        let lacked_bytes = state.lacks.values().fold(0u64, |sum, lack| sum.saturating_add(lack.bytes));
        let oldest_change =
            state.lacks.values().map(|lack| lack.since).chain(oldest.as_ref().map(|entry| entry.seen_at)).min();
        let held_path = halts().map(|halt| halt.path.clone()).find(|path| !path.is_root());
        let (raw_bytes, wire_bytes) = (self.totals.raw_bytes.load(Relaxed), self.totals.wire.bytes());
        Ok(SubordinateStatus {
            address: self.address.to_string(),
            name: state.name.clone(),
            // A halt ends the session, and the next is opened at once.
            connected: state.session.is_some() || (state.problem.is_none() && held_path.is_some()),
            problem: state.trouble().cloned(),
            streams: if state.session.is_some() { self.totals.streams.load(Relaxed) } else { 0 },
            compression: self.totals.method.lock().map(|method| method.to_string()),
            bytes_behind: queued_bytes.saturating_add(lacked_bytes),
            seconds_behind: oldest_change.map_or(0.0, |seen_at| seen_at.age().as_secs_f64()),
            waiting_on: held_path.or(oldest.map(|entry| entry.path)).map(|path| path.to_string()),
            raw_bytes,
            wire_bytes,
            raw_bytes_per_second: state.raw_rate.per_second(now, raw_bytes),
            wire_bytes_per_second: state.wire_rate.per_second(now, wire_bytes),
            bottleneck: *self.totals.bottleneck.lock(),
            latency: self.totals.sink_latency.lock().clone(),
        })
    }
}

impl Master {
    pub fn status(&self) -> Result<(Vec<SubordinateStatus>, Vec<FileError>)> {
        let own_error =
            |(path, cause): (RelPath, String)| FileError { path: path.to_string(), cause, subordinate: None };
        if let Some(cause) = self.watcher.ending() {
            return Ok((Vec::new(), vec![own_error((RelPath::ROOT, cause.clone()))]));
        }
        let index = self.index.read()?;
        let mut errors = self.faults().into_iter().map(own_error).collect();
        let subordinates = self.peers().iter().map(|peer| peer.status(&index, &mut errors)).collect::<Result<_>>()?;
        Ok((subordinates, errors))
    }

    /// Call once a second.
    pub fn sample_rates(&self) {
        for peer in self.peers() {
            let (mut state, now) = (peer.state.lock(), Instant::now());
            state.raw_rate.sample(now, peer.totals.raw_bytes.load(Relaxed));
            state.wire_rate.sample(now, peer.totals.wire.bytes());
        }
    }
}
