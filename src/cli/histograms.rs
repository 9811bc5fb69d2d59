//! `pts histograms`: the daemon's latencies in HdrHistogram's interval log format.
//! Asks the daemon, and writes to stdout.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use crate::config::Home;
use crate::daemon::control::{STATUS_PATIENCE, fetch_latencies, fetch_status};
use crate::telemetry::latency::Latencies;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// The first interval runs from the daemon's start. With `every`, more follow until the command is stopped.
pub(super) async fn run(home: &Home, every: Option<Duration>) -> Result<()> {
    let uptime = Duration::from_secs(fetch_status(home, STATUS_PATIENCE).await?.uptime_seconds);
    let started = SystemTime::now() - uptime;
    let mut out = io::stdout();
    let mut serializer = V2DeflateSerializer::new();
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("[Histogram log format version 1.3]")
        .add_comment("Values are microseconds, and each interval's maximum is in milliseconds.")
        .with_start_time(started)
        .with_base_time(started)
        .with_max_value_divisor(1e3)
        .begin_log_with(&mut out, &mut serializer)?;
    let mut previous = Latencies::default();
    let mut interval_start = Duration::ZERO;
    loop {
        let latest = fetch_latencies(home).await?;
        // The system's clock may have been set back.
        let interval_end = started.elapsed().unwrap_or_default().max(interval_start);
        for (stage, histogram) in latest.since(&previous).histograms() {
            if !histogram.is_empty() {
                log.write_histogram(&histogram, interval_start, interval_end - interval_start, Tag::new(stage.name()))
                    .map_err(|error| anyhow!("cannot write the output: {error}"))?;
            }
        }
        io::stdout().flush()?;
        let Some(pause) = every else { return Ok(()) };
        previous = latest;
        interval_start = interval_end;
        tokio::time::sleep(pause.max(SHORTEST_INTERVAL)).await;
    }
}
