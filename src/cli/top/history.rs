//! What `pts top` remembers from one second to the next. Touches nothing.

use std::collections::VecDeque;
use std::time::Instant;

use crate::daemon::DaemonStatus;
use crate::telemetry::Rate;
use crate::telemetry::latency::{Latencies, Summaries};

const LATENCY_SECONDS: usize = 10;
const CHART_SECONDS: usize = 400;

/// The latest status, and what only a series of them shows.
pub struct StatusHistory {
    pub status: DaemonStatus,
    /// Why the status is stale, if it is.
    pub trouble: Option<String>,
    pub receiving_raw_bytes_per_second: u64,
    pub receiving_wire_bytes_per_second: u64,
    /// File bytes in and out for each second, newest first.
    pub chart_bytes_per_second: VecDeque<u64>,
    received_raw: Rate,
    received_wire: Rate,
    /// The newest come first.
    latencies: VecDeque<Latencies>,
}

impl StatusHistory {
    pub fn new(status: DaemonStatus) -> Self {
        Self {
            status,
            trouble: None,
            receiving_raw_bytes_per_second: 0,
            receiving_wire_bytes_per_second: 0,
            chart_bytes_per_second: VecDeque::new(),
            received_raw: Rate::default(),
            received_wire: Rate::default(),
            latencies: VecDeque::new(),
        }
    }

    pub fn add(&mut self, now: Instant, status: DaemonStatus, latencies: Latencies) {
        // A daemon that has restarted counts from zero, so its histograms cannot be compared with the earlier ones.
        let may_have_restarted = self.trouble.is_some() || status.uptime_seconds < self.status.uptime_seconds;
        if may_have_restarted {
            self.latencies.clear();
        }
        self.latencies.push_front(latencies);
        self.latencies.truncate(LATENCY_SECONDS + 1);

        self.receiving_raw_bytes_per_second = self.received_raw.per_second(now, status.received_raw_bytes);
        self.receiving_wire_bytes_per_second = self.received_wire.per_second(now, status.received_wire_bytes);
        self.received_raw.sample(now, status.received_raw_bytes);
        self.received_wire.sample(now, status.received_wire_bytes);

        let sending_bytes_per_second: u64 = status.subordinates.iter().map(|peer| peer.raw_bytes_per_second).sum();
        self.chart_bytes_per_second.push_front(self.receiving_raw_bytes_per_second + sending_bytes_per_second);
        self.chart_bytes_per_second.truncate(CHART_SECONDS);

        self.status = status;
        self.trouble = None;
    }

    /// The latencies of the last [`LATENCY_SECONDS`].
    pub fn recent_latencies(&self) -> Summaries {
        match self.latencies.front().zip(self.latencies.back()) {
            Some((newest, oldest)) => newest.since(oldest).summaries(),
            None => Summaries::new(),
        }
    }
}
