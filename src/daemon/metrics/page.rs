//! Collects metrics, and writes them in Prometheus's text format. Touches nothing.

use std::collections::BTreeMap;

use anyhow::Result;
use hdrhistogram::Histogram;
use prometheus::proto::{self, MetricFamily, MetricType};

const BUCKETS_US: [u64; 13] =
    [100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000, 60_000_000, 600_000_000];

/// Each label is a name and a value.
type Labels<'a> = &'a [(&'a str, &'a str)];

/// Every name on the page gets the prefix `pts_`.
#[derive(Default)]
pub struct MetricsPage(BTreeMap<&'static str, MetricFamily>);

impl MetricsPage {
    /// Adds a number without labels.
    pub fn count(&mut self, name: &'static str, help: &str, value: impl Into<u64>) {
        self.number(name, help, &[], value.into() as f64);
    }

    /// Adds a counter if the name ends in `_total`, and else a gauge.
    pub fn number(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        let mut metric = labelled(labels);
        if name.ends_with("_total") {
            let mut counter = proto::Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            self.add(name, help, MetricType::COUNTER, metric);
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            self.add(name, help, MetricType::GAUGE, metric);
        }
    }

    /// Adds a histogram in seconds.
    pub fn durations(&mut self, name: &'static str, help: &str, labels: Labels<'_>, measured_us: &Histogram<u64>) {
        let bucket = |bound_us: u64| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound_us as f64 / 1e6);
            bucket.set_cumulative_count(measured_us.count_between(0, bound_us));
            bucket
        };
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(BUCKETS_US.map(bucket).into());
        histogram.set_sample_count(measured_us.len());
        histogram.set_sample_sum(measured_us.mean() * measured_us.len() as f64 / 1e6);
        let mut metric = labelled(labels);
        metric.set_histogram(histogram);
        self.add(name, help, MetricType::HISTOGRAM, metric);
    }

    fn add(&mut self, name: &'static str, help: &str, kind: MetricType, metric: proto::Metric) {
        let family = self.0.entry(name).or_default();
        family.set_name(format!("pts_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.mut_metric().push(metric);
    }

    pub fn into_text(self) -> Result<String> {
        let families: Vec<_> = self.0.into_values().collect();
        Ok(prometheus::TextEncoder::new().encode_to_string(&families)?)
    }
}

fn labelled(labels: Labels<'_>) -> proto::Metric {
    let mut pairs = Vec::new();
    for &(name, value) in labels {
        let mut pair = proto::LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pairs.push(pair);
    }
    let mut metric = proto::Metric::default();
    metric.set_label(pairs);
    metric
}
