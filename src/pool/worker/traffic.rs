//! What a worker is sending, for its status. The figures are the engine's, as they are for a subordinate.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::engine::source::Totals;
use crate::telemetry::{Bottleneck, PathFigures, Rate};

/// A rebalance is many short sessions, and its figures should run on across the gaps between them.
const SHOWN_AFTER_END: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TransferKind {
    Move,
    Get,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TransferStatus {
    pub kind: TransferKind,
    /// A worker's name for a move, and an address for a get.
    pub to: String,
    pub streams: usize,
    pub path: Option<PathFigures>,
    pub raw_bytes: u64,
    pub wire_bytes: u64,
    pub wire_bytes_per_second: u64,
    pub bottleneck: Option<Bottleneck>,
}

struct Flow {
    kind: TransferKind,
    to: String,
    /// Each open session holds a reference too.
    totals: Arc<Totals>,
    rate: Rate,
    last_open: Instant,
}

#[derive(Default)]
pub(super) struct Traffic(RefCell<Vec<Flow>>);

impl Traffic {
    /// The totals for a new session. All moves to one worker share theirs, and so share one bandwidth limit.
    pub fn totals_for(&self, kind: TransferKind, to: String) -> Arc<Totals> {
        let mut flows = self.0.borrow_mut();
        if kind == TransferKind::Move
            && let Some(flow) = flows.iter_mut().find(|flow| flow.kind == kind && flow.to == to)
        {
            flow.last_open = Instant::now();
            return flow.totals.clone();
        }
        let totals = Arc::<Totals>::default();
        let mut rate = Rate::default();
        rate.sample(Instant::now(), 0);
        flows.push(Flow { kind, to, totals: totals.clone(), rate, last_open: Instant::now() });
        totals
    }

    /// Call once a second.
    pub fn sample_rates(&self) {
        let now = Instant::now();
        self.0.borrow_mut().retain_mut(|flow| {
            flow.rate.sample(now, flow.totals.wire.bytes());
            if Arc::strong_count(&flow.totals) > 1 {
                flow.last_open = now;
            }
            now - flow.last_open < SHOWN_AFTER_END
        });
    }

    pub fn status(&self) -> Vec<TransferStatus> {
        let describe = |Flow { kind, to, totals, rate, .. }: &Flow| TransferStatus {
            kind: *kind,
            to: to.clone(),
            streams: totals.streams.load(Relaxed),
            path: totals.path.lock().clone(),
            raw_bytes: totals.raw_bytes.load(Relaxed),
            wire_bytes: totals.wire.bytes(),
            wire_bytes_per_second: rate.per_second(Instant::now(), totals.wire.bytes()),
            bottleneck: *totals.bottleneck.lock(),
        };
        self.0.borrow().iter().map(describe).collect()
    }
}
