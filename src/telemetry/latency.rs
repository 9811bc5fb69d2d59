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

const STAGES: [Stage; 11] = {
    use Stage::*;
    [ReadQueue, Read, Compress, Queue, Send, Decompress, WriteQueue, Write, PublishQueue, Sync, EndToEnd]
};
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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub count: u64,
    pub p50_us: u64,
    pub p99_us: u64,
    pub max_us: u64,
}

/// Every stage since the process started.
pub fn summaries() -> BTreeMap<Stage, Summary> {
    let all = ALL.lock();
    let summarise = |stage: Stage| {
        let mut sum = empty();
        for set in all.iter() {
            if let Some(part) = set.lock().get(&stage) {
                sum += part;
            }
        }
        let (p50_us, p99_us) = (sum.value_at_quantile(0.5), sum.value_at_quantile(0.99));
        (stage, Summary { count: sum.len(), p50_us, p99_us, max_us: sum.max() })
    };
    STAGES.into_iter().map(summarise).collect()
}
