//! `pts histograms`: the daemon's latencies in HdrHistogram's interval log format.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::calls::{STATUS_PATIENCE, fetch_latencies, fetch_status};
use crate::config::Home;
use crate::telemetry::latency::Latencies;

/// The first interval runs from the daemon's start. With `every`, more follow until it is stopped.
pub(super) fn run(home: &Home, every: Option<Duration>) -> Result<()> {
    let started = SystemTime::now() - Duration::from_secs(fetch_status(home, STATUS_PATIENCE)?.uptime_seconds);
    let (mut out, mut serializer) = (io::stdout(), V2DeflateSerializer::new());
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("[Histogram log format version 1.3]")
        .add_comment("Values are microseconds, and each interval's maximum is in milliseconds.")
        .with_start_time(started)
        .with_base_time(started)
        .with_max_value_divisor(1e3)
        .begin_log_with(&mut out, &mut serializer)?;
    let (mut before, mut from) = (Latencies::default(), Duration::ZERO);
    loop {
        let (now, to) = (fetch_latencies(home)?, started.elapsed().unwrap_or(from).max(from));
        for (stage, histogram) in now.since(&before).histograms().filter(|(_, histogram)| !histogram.is_empty()) {
            log.write_histogram(&histogram, from, to - from, Tag::new(stage.name()))
                .map_err(|error| anyhow!("cannot write the output: {error}"))?;
        }
        io::stdout().flush()?;
        let Some(pause) = every else { return Ok(()) };
        (before, from) = (now, to);
        std::thread::sleep(pause.max(Duration::from_millis(100)));
    }
}
