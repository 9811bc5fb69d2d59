//! `METRICS_LISTEN`: the status, as Prometheus reads it. It names no files.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use hyper::{Response, StatusCode, header::CONTENT_TYPE};
use prometheus::proto::{self, MetricFamily, MetricType};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use super::listener::Service;
use super::{Daemon, Status};
use crate::pool::worker::Presence;
use crate::telemetry::latency::Latencies;

pub const SERVICE: Service = Service {
    answer: |daemon, stream, _| drop(tokio::task::spawn_local(answer(daemon, stream))),
    params: ["METRICS_LISTEN"; 2],
};

/// Anyone may call, so callers are few, brief, and served one at a time.
static CALLERS: Semaphore = Semaphore::const_new(64);
static SCRAPES: Semaphore = Semaphore::const_new(1);
const PATIENCE: Duration = Duration::from_secs(10);
const MOST_REQUEST_BYTES: usize = 16 << 10;
const BUCKETS_US: [u64; 13] =
    [100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000, 60_000_000, 600_000_000];

async fn answer(daemon: Rc<Daemon>, stream: TcpStream) -> Result<()> {
    let _turn = CALLERS.try_acquire()?;
    let respond = |request: hyper::Request<_>| {
        let (is_wanted, daemon) = (request.uri().path() == "/metrics", &daemon);
        async move {
            let scrape = async {
                let _turn = SCRAPES.acquire().await?;
                render(&daemon.status().await?, &Latencies::now())
            };
            let (status, body) = match is_wanted {
                true => scrape.await.map_or((StatusCode::SERVICE_UNAVAILABLE, "see pts status\n".into()), |text| {
                    (StatusCode::OK, text)
                }),
                false => (StatusCode::NOT_FOUND, "the metrics are at /metrics\n".into()),
            };
            Response::builder().status(status).header(CONTENT_TYPE, prometheus::TEXT_FORMAT).body(body)
        }
    };
    let serving = hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MOST_REQUEST_BYTES)
        .serve_connection(hyper_util::rt::TokioIo::new(stream), hyper::service::service_fn(respond));
    Ok(tokio::time::timeout(PATIENCE, serving).await??)
}

#[derive(Default)]
struct Page(BTreeMap<&'static str, MetricFamily>);

impl Page {
    fn add(
        &mut self,
        name: &'static str,
        help: &str,
        kind: MetricType,
        labels: &[(&str, &str)],
        mut metric: proto::Metric,
    ) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        let family = self.0.entry(name).or_default();
        family.set_name(format!("pts_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.mut_metric().push(metric);
    }

    /// A name that ends in `_total` is a counter's.
    fn number(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: f64) {
        let (mut metric, mut counter, mut gauge) =
            (proto::Metric::default(), proto::Counter::default(), proto::Gauge::default());
        counter.set_value(value);
        gauge.set_value(value);
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        self.add(
            name,
            help,
            if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE },
            labels,
            metric,
        );
    }

    fn pool(&mut self, pool: &Presence) {
        let own = [
            (
                "pool_healthy",
                "Whether this worker can reach the catalogue and act on it.",
                (pool.problem.is_none() && pool.state != "joining").into(),
            ),
            ("pool_frozen", "Whether the pool waits for a recovery.", pool.is_frozen.into()),
            ("pool_planner", "Whether this worker is the planner.", pool.is_planner.into()),
            ("pool_free_bytes", "Room for copies on this worker.", pool.free_bytes),
        ];
        let whole = pool.progress.iter().flat_map(|progress| {
            [
                ("pool_workers_up", "Workers that are up.", progress.workers_up),
                ("pool_workers_down", "Workers that are down and not removed.", progress.workers_down),
                ("pool_tables", "Tables in the pool.", progress.tables),
                (
                    "pool_tables_short_of_copies",
                    "Tables with fewer copies within reach than they should have.",
                    progress.tables_short_of_copies,
                ),
                (
                    "pool_tables_unreadable",
                    "Tables with no copy of some segment within reach.",
                    progress.tables_unreadable,
                ),
                ("pool_moved_bytes_total", "Stored bytes copied between workers.", progress.bytes_moved),
                ("pool_left_to_move_bytes", "Stored bytes still to be copied.", progress.bytes_left),
                (
                    "pool_stalled",
                    "Whether moves are due and none has advanced for 30 s.",
                    progress.stall.is_some().into(),
                ),
            ]
        });
        own.into_iter().chain(whole).for_each(|(name, help, value)| self.number(name, help, &[], value as f64));
    }

    fn latencies(&mut self, latencies: &Latencies) {
        for (stage, measured) in latencies.histograms() {
            let bucket = |micros: u64| {
                let mut bucket = proto::Bucket::default();
                bucket.set_upper_bound(micros as f64 / 1e6);
                bucket.set_cumulative_count(measured.count_between(0, micros));
                bucket
            };
            let (mut metric, mut histogram) = (proto::Metric::default(), proto::Histogram::default());
            histogram.set_bucket(BUCKETS_US.map(bucket).into());
            histogram.set_sample_count(measured.len());
            histogram.set_sample_sum(measured.mean() * measured.len() as f64 / 1e6);
            metric.set_histogram(histogram);
            self.add(
                "stage_duration_seconds",
                "Time spent in each stage.",
                MetricType::HISTOGRAM,
                &[("stage", stage.name())],
                metric,
            );
        }
    }
}

fn render(status: &Status, latencies: &Latencies) -> Result<String> {
    let mut page = Page::default();
    let Status { version, node_name, role, io_backend, .. } = status;
    page.number(
        "info",
        "This daemon.",
        &[("version", version), ("node", node_name), ("role", role), ("io_backend", io_backend)],
        1.0,
    );
    for (name, help, value) in [
        ("uptime_seconds", "Time since the daemon started.", status.uptime_seconds),
        ("failing_files", "Files that cannot be replicated at present.", status.errors.len() as u64),
        ("vanished_files_total", "Files deleted before they could be sent.", status.vanished_files),
        ("kept_bytes", "The size of .nzptskept.", status.kept_bytes),
        ("data_dir_free_bytes", "Free space in DATA_DIR.", status.free_bytes),
        ("received_raw_bytes_total", "File bytes received.", status.received_raw_bytes),
        ("received_wire_bytes_total", "The same bytes as they travelled.", status.received_wire_bytes),
    ] {
        page.number(name, help, &[], value as f64);
    }
    if let Some(master) = &status.master {
        page.number("master_up", "Whether this node's master is connected.", &[], master.connected.into());
    }
    for peer in &status.subordinates {
        for (name, help, value) in [
            (
                "subordinate_up",
                "Whether it is connected and not halted.",
                (peer.connected && peer.problem.is_none()).into(),
            ),
            ("subordinate_streams", "Its open data streams.", peer.streams as f64),
            (
                "subordinate_lag_seconds",
                "The age of the oldest change that it does not hold durably.",
                peer.seconds_behind,
            ),
            ("subordinate_lag_bytes", "File bytes that it does not hold yet.", peer.bytes_behind as f64),
            ("subordinate_raw_bytes_total", "File bytes sent to it.", peer.raw_bytes as f64),
            ("subordinate_wire_bytes_total", "Bytes sent to it on the wire.", peer.wire_bytes as f64),
        ] {
            page.number(name, help, &[("subordinate", &peer.address)], value);
        }
    }
    status.pool.iter().for_each(|pool| page.pool(pool));
    page.latencies(latencies);
    Ok(prometheus::TextEncoder::new().encode_to_string(&page.0.into_values().collect::<Vec<_>>())?)
}
