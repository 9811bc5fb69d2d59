//! Compacts etcd's history, which would otherwise keep every revision. This file touches the catalogue and the clock.

use std::time::Duration;

use tokio::time::Instant;

use crate::pool::catalogue::{Lease, Txn, keys, requests::Compact};
use crate::pool::view::Overview;
use crate::pool::world::World;

const COMPACT_EVERY: Duration = Duration::from_secs(120);
/// A compaction affects every user of that etcd, so a pool that writes less than this leaves the history alone.
const FEWEST_COMPACTED_REVISIONS: u64 = 1000;

pub struct Compactor {
    last_round_at: Instant,
    /// The catalogue's revision at the last round, or 0 before the first.
    last_round_revision: i64,
}

impl Compactor {
    pub fn new() -> Self {
        Self { last_round_at: Instant::now(), last_round_revision: 0 }
    }

    /// Compacts only up to the revision of the last round, so that a view which replays changes can still catch up.
    pub async fn compact_if_due(&mut self, world: &impl World, overview: &Overview, lease: Lease) {
        let up_to = self.last_round_revision;
        let new_revisions = overview.revision.abs_diff(up_to);
        if self.last_round_at.elapsed() <= COMPACT_EVERY || new_revisions <= FEWEST_COMPACTED_REVISIONS {
            return;
        }
        self.last_round_at = Instant::now();
        self.last_round_revision = overview.revision;
        // There is nothing to compact in the first round, or if the catalogue has gone back since the last.
        if !(1..overview.revision).contains(&up_to) {
            return;
        }
        let key = keys::compaction_refusal();
        let report = match world.catalogue(&Compact(up_to)).await {
            Ok(_) if overview.compaction_refusal.is_none() => return,
            Ok(_) => Txn::default().write(&key, None),
            Err(error) => {
                let refusal = format!(
                    "etcd's history cannot be compacted, and will fill it unless etcd runs with \
                     --auto-compaction-retention: {error:#}"
                );
                tracing::warn!("pool: {refusal}");
                Txn::default().put_leased(&key, &refusal, lease)
            }
        };
        // If the report fails, the next compaction makes it again.
        let _ = world.attempt(report).await;
    }
}
