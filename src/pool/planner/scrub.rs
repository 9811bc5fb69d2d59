//! Has workers reread their copies.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::Result;

use crate::pool::records::{CopyName, Id};
use crate::pool::requests::{Condition, Contact};
use crate::pool::view::View;
use crate::pool::world::World;
use crate::wire::fingerprint;

const COPIES_AT_ONCE: usize = 64;

/// Each worker's copies for which `is_due` holds.
pub fn copies(view: &View, is_due: impl Fn(Id, &CopyName) -> bool) -> BTreeMap<Id, Vec<CopyName>> {
    let mut due: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (_, id, segment) in view.live_segments() {
        for holder in segment.holders.iter().filter(|holder| is_due(holder.worker, &segment.copy(id, holder))) {
            due.entry(holder.worker).or_default().push(segment.copy(id, holder));
        }
    }
    due
}

/// Each copy has its own moment in every period of the wall clock, so no position has to be kept.
pub fn has_its_moment(copy: &CopyName, period: Duration, from: SystemTime, to: SystemTime) -> bool {
    let moment = fingerprint(copy) as f64 / u64::MAX as f64;
    let passes = |time: SystemTime| {
        (time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64() / period.as_secs_f64().max(1.0)
            - moment)
            .floor()
    };
    passes(to) > passes(from)
}

/// Returns a verdict for each. The worker tells the catalogue of those that are not sound.
pub async fn reread(world: &impl World, worker: &Contact, copies: &[CopyName]) -> Result<Vec<Condition>> {
    let mut verdicts = Vec::new();
    for some in copies.chunks(COPIES_AT_ONCE) {
        verdicts.extend(world.check(worker, some, Vec::new(), true).await?);
    }
    Ok(verdicts)
}
