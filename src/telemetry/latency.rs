//! A histogram for each stage and each queue. Threads record into their own and a reader adds
//! them up, so the data path never contends.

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
    /// From the master seeing a change to the subordinate holding it durably.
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

    pub fn is_the_sinks(self) -> bool {
        (Self::Decompress..=Self::Sync).contains(&self)
    }
}

/// A week. Longer waits count as this.
const LONGEST_US: u64 = 7 * 24 * 3600 * 1_000_000;

type Histograms = BTreeMap<Stage, Histogram<u64>>;

/// Those of an ended thread are taken over by the next new one.
static ALL: Mutex<Vec<Arc<Mutex<Histograms>>>> = Mutex::new(Vec::new());

thread_local! {
    static OWN: Arc<Mutex<Histograms>> = {
        let mut all = ALL.lock();
        all.iter().find(|set| Arc::strong_count(set) == 1).cloned().unwrap_or_else(|| {
            let fresh = Arc::<Mutex<Histograms>>::default();
            all.push(fresh.clone());
            fresh
        })
    };
}

fn empty() -> Histogram<u64> {
    Histogram::new_with_max(LONGEST_US, 2).expect("the bounds are valid")
}

pub fn record(stage: Stage, took: Duration) {
    let micros = u64::try_from(took.as_micros()).unwrap_or(u64::MAX);
    OWN.with(|own| own.lock().entry(stage).or_insert_with(empty).saturating_record(micros));
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub count: u64,
    pub p50_us: u64,
    pub p99_us: u64,
    pub max_us: u64,
    pub total_us: u64,
}

pub type Summaries = BTreeMap<Stage, Summary>;

/// For each stage, the microseconds that occurred and how often, in rising order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Latencies(pub BTreeMap<Stage, BTreeMap<u64, u64>>);

impl Latencies {
    /// Every stage since the process started.
    pub fn now() -> Self {
        let mut sums = Self(Stage::ALL.map(|stage| (stage, BTreeMap::new())).into());
        for set in ALL.lock().iter() {
            for (stage, part) in &*set.lock() {
                let sum = sums.0.entry(*stage).or_default();
                part.iter_recorded()
                    .for_each(|bin| *sum.entry(bin.value_iterated_to()).or_default() += bin.count_at_value());
            }
        }
        sums
    }

    pub fn since(&self, earlier: &Self) -> Self {
        let mut recent = self.clone();
        for (stage, bins) in &mut recent.0 {
            bins.retain(|micros, count| {
                *count =
                    count.saturating_sub(earlier.0.get(stage).and_then(|bins| bins.get(micros)).copied().unwrap_or(0));
                *count > 0
            });
        }
        recent
    }

    pub fn histograms(&self) -> impl Iterator<Item = (Stage, Histogram<u64>)> {
        self.0.iter().map(|(stage, bins)| {
            let mut histogram = empty();
            bins.iter().for_each(|(&micros, &count)| histogram.saturating_record_n(micros, count));
            (*stage, histogram)
        })
    }

    pub fn summaries(&self) -> Summaries {
        let summarise = |(stage, of): (Stage, Histogram<u64>)| {
            let (p50_us, p99_us, total_us) =
                (of.value_at_quantile(0.5), of.value_at_quantile(0.99), (of.mean() * of.len() as f64) as u64);
            (stage, Summary { count: of.len(), p50_us, p99_us, max_us: of.max(), total_us })
        };
        self.histograms().map(summarise).collect()
    }
}
