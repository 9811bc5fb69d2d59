//! A histogram for each stage and each queue. Threads record into their own and a reader adds
//! them up, so the data path never contends. Touches only memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hdrhistogram::Histogram;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// A planned frame waits for a compressor.
    ReadQueue,
    Read,
    Compress,
    /// A frame waits for a sender.
    Queue,
    Send,
    Decompress,
    /// A verified frame waits for its turn at the disk.
    WriteQueue,
    Write,
    /// A complete file waits for those before it.
    PublishQueue,
    Sync,
    /// A change goes from being seen by the master to being durable on the subordinate.
    EndToEnd,
}

impl Stage {
    pub const ALL: [Self; 11] = {
        use Stage::*;
        [ReadQueue, Read, Compress, Queue, Send, Decompress, WriteQueue, Write, PublishQueue, Sync, EndToEnd]
    };

    pub fn name(self) -> &'static str {
        match self {
            Self::ReadQueue => "read_queue",
            Self::Read => "read",
            Self::Compress => "compress",
            Self::Queue => "queue",
            Self::Send => "send",
            Self::Decompress => "decompress",
            Self::WriteQueue => "write_queue",
            Self::Write => "write",
            Self::PublishQueue => "publish_queue",
            Self::Sync => "sync",
            Self::EndToEnd => "end_to_end",
        }
    }

    pub fn is_on_sink(self) -> bool {
        (Self::Decompress..=Self::Sync).contains(&self)
    }
}

/// A wait of more than a week counts as a week.
const LONGEST_US: u64 = 7 * 24 * 3600 * 1_000_000;

type Histograms = BTreeMap<Stage, Histogram<u64>>;

/// The histograms of every thread. A new thread takes over those of one that has ended.
static OF_ALL_THREADS: Mutex<Vec<Arc<Mutex<Histograms>>>> = Mutex::new(Vec::new());

thread_local! {
    static OF_THIS_THREAD: Arc<Mutex<Histograms>> = claim_histograms();
}

fn claim_histograms() -> Arc<Mutex<Histograms>> {
    let mut all = OF_ALL_THREADS.lock();
    if let Some(unowned) = all.iter().find(|histograms| Arc::strong_count(histograms) == 1) {
        return unowned.clone();
    }
    let fresh = Arc::<Mutex<Histograms>>::default();
    all.push(fresh.clone());
    fresh
}

fn empty_histogram() -> Histogram<u64> {
    Histogram::new_with_max(LONGEST_US, 2).expect("the bounds are valid")
}

pub fn record(stage: Stage, took: Duration) {
    let took_us = u64::try_from(took.as_micros()).unwrap_or(u64::MAX);
    OF_THIS_THREAD.with(|own| own.lock().entry(stage).or_insert_with(empty_histogram).saturating_record(took_us));
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub count: u64,
    pub p50_us: u64,
    pub p99_us: u64,
    pub max_us: u64,
    pub total_us: u64,
}

impl Summary {
    fn of(histogram: &Histogram<u64>) -> Self {
        Self {
            count: histogram.len(),
            p50_us: histogram.value_at_quantile(0.5),
            p99_us: histogram.value_at_quantile(0.99),
            max_us: histogram.max(),
            total_us: (histogram.mean() * histogram.len() as f64) as u64,
        }
    }
}

pub type Summaries = BTreeMap<Stage, Summary>;

/// How often each number of microseconds occurred.
type Bins = BTreeMap<u64, u64>;

/// The histograms of all threads added up, in a form that can be sent and subtracted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Latencies(BTreeMap<Stage, Bins>);

impl Latencies {
    /// All that was recorded since the process started.
    pub fn now() -> Self {
        let mut sums = BTreeMap::from(Stage::ALL.map(|stage| (stage, Bins::new())));
        for histograms in OF_ALL_THREADS.lock().iter() {
            for (stage, histogram) in &*histograms.lock() {
                let bins = sums.entry(*stage).or_default();
                for bin in histogram.iter_recorded() {
                    *bins.entry(bin.value_iterated_to()).or_default() += bin.count_at_value();
                }
            }
        }
        Self(sums)
    }

    pub fn since(&self, earlier: &Self) -> Self {
        let mut recent = self.clone();
        for (stage, bins) in &mut recent.0 {
            for (took_us, count) in bins.iter_mut() {
                *count = count.saturating_sub(earlier.count(*stage, *took_us));
            }
            bins.retain(|_, count| *count > 0);
        }
        recent
    }

    fn count(&self, stage: Stage, took_us: u64) -> u64 {
        self.0.get(&stage).and_then(|bins| bins.get(&took_us)).copied().unwrap_or(0)
    }

    pub fn histograms(&self) -> impl Iterator<Item = (Stage, Histogram<u64>)> {
        self.0.iter().map(|(stage, bins)| {
            let mut histogram = empty_histogram();
            for (&took_us, &count) in bins {
                histogram.saturating_record_n(took_us, count);
            }
            (*stage, histogram)
        })
    }

    pub fn summaries(&self) -> Summaries {
        self.histograms().map(|(stage, histogram)| (stage, Summary::of(&histogram))).collect()
    }
}
