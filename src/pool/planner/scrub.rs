//! Chooses copies to scrub, and has their workers reread them. This file calls workers.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use crate::pool::records::{CopyName, Id};
use crate::pool::requests::{CheckDepth, Condition, Contact};
use crate::pool::view::View;
use crate::pool::world::World;
use crate::wire::fingerprint;

const COPIES_AT_ONCE: usize = 64;

/// A stretch of the wall clock, for a worker that rereads each copy once in every `period`.
///
/// A hash of its name gives each copy a fixed moment in the period, so a scrub has no progress to store.
pub struct ScrubWindow {
    pub period: Duration,
    pub from: SystemTime,
    pub to: SystemTime,
}

impl ScrubWindow {
    /// Returns whether the copy's moment falls in this window.
    pub fn includes(&self, copy: &CopyName) -> bool {
        let fraction_of_period = fingerprint(copy) as f64 / u64::MAX as f64;
        let moments_before = |time: SystemTime| {
            let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            (seconds / self.period.as_secs_f64().max(1.0) - fraction_of_period).floor()
        };
        moments_before(self.to) > moments_before(self.from)
    }
}

/// Returns each worker's copies of live segments for which `is_due` is true.
pub fn copies_by_worker(view: &View, is_due: impl Fn(Id, &CopyName) -> bool) -> BTreeMap<Id, Vec<CopyName>> {
    let mut due: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for copy in view.live_segments().flat_map(|live| live.segment.worker_copies(live.id)) {
        if is_due(copy.worker, &copy.name) {
            due.entry(copy.worker).or_default().push(copy.name);
        }
    }
    due
}

/// Returns the condition of each copy. The worker tells the catalogue of those that are not sound.
pub async fn reread(world: &impl World, worker: &Contact, copies: &[CopyName]) -> Result<Vec<Condition>> {
    let mut conditions = Vec::new();
    for chunk in copies.chunks(COPIES_AT_ONCE) {
        conditions.extend(world.check(worker, chunk, Vec::new(), CheckDepth::Reread).await?);
    }
    Ok(conditions)
}
