//! The last step before an acknowledgement: sync what was published, then record it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::{Incoming, Policy, Shared};
use crate::store::attributes::Shortfall;
use crate::store::{Doing, Error, LedgerChange, Result, Unsynced};
use crate::telemetry::Moved;
use crate::telemetry::latency::{Stage, record};
use crate::wire::RelPath;
use crate::wire::control::{Action, Lane};

struct Arrival {
    verb: &'static str,
    path: RelPath,
    size: u64,
    moved: Moved,
    started: Instant,
}

/// All that is visible and not yet durable in one lane.
#[derive(Default)]
pub(super) struct Unacknowledged {
    pub unsynced: Unsynced,
    pub changes: Vec<LedgerChange>,
    pub position: u64,
    pub last_intent: u64,
    /// What could not be set, each with the first path that it befell.
    pub shortfalls: BTreeMap<Shortfall, RelPath>,
    /// Files that were appended to, with the length each had before.
    pub extended: Vec<(Arc<File>, u64)>,
    /// The operations whose file was there already.
    pub adopted: Vec<u64>,
    arrivals: Vec<Arrival>,
}

impl Unacknowledged {
    pub fn merge(&mut self, later: Self) {
        self.unsynced.merge(later.unsynced);
        self.changes.extend(later.changes);
        self.position = self.position.max(later.position);
        self.last_intent = self.last_intent.max(later.last_intent);
        self.extended.extend(later.extended);
        self.arrivals.extend(later.arrivals);
    }

    pub fn note_arrival(&mut self, incoming: &Incoming) {
        let Some((range, _)) = incoming.bounds() else { return };
        let progress = incoming.progress.lock();
        let verb = if matches!(incoming.offer.op.action, Action::File(_)) { "received" } else { "appended" };
        if verb == "received" || !range.is_empty() {
            let (path, started) = (incoming.offer.op.path.clone(), progress.started.unwrap_or_else(Instant::now));
            self.arrivals.push(Arrival { verb, path, size: range.end, moved: progress.moved, started });
        }
    }

    pub fn note_kept(&mut self, place: &RelPath, size: u64) {
        self.arrivals.push(Arrival {
            verb: "kept",
            path: place.clone(),
            size,
            moved: Moved::default(),
            started: Instant::now(),
        });
    }

    /// After a failed sync, the page cache shows appended bytes that the disk may lack. They were
    /// never acknowledged, so they are taken off again.
    pub fn roll_back(&self) {
        for (file, length) in self.extended.iter().rev() {
            if file.metadata().is_ok_and(|now| now.len() > *length) {
                let _ = file.set_len(*length);
            }
            let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
        }
    }
}

pub(super) fn sync(shared: &Shared, lane: Lane, mut batch: Unacknowledged) -> Result<()> {
    let destination = &shared.destination;
    let started = Instant::now();
    if let Policy::Replica { volumes, .. } = &destination.policy {
        destination.staging.hosts().iter().try_for_each(|host| volumes.observe(host))?;
    }
    destination.staging.tidy();
    if let Err(error) = std::mem::take(&mut batch.unsynced).sync() {
        let _at_rest = destination.ledger().map(|ledger| ledger.publishing.write());
        shared.sync_failed.store(true, Relaxed);
        batch.roll_back();
        return Err(error.generalised());
    }
    let committed = destination
        .ledger()
        .map_or(Ok(()), |ledger| ledger.commit(lane, batch.position, batch.last_intent, &batch.changes))
        .map_err(io::Error::other);
    committed.doing("write the ledger for", &RelPath::ROOT).map_err(Error::generalised)?;
    record(Stage::Sync, started.elapsed());
    destination.log.write(batch.arrivals.iter().map(|Arrival { verb, path, size, moved, started }| {
        format!(
            "{verb} from={} size={size} {} path={path}",
            destination.peer,
            Moved { took: started.elapsed(), ..*moved }
        )
    }));
    Ok(())
}
