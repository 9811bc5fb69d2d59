//! A subordinate's answers to its master's questions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::engine::sink::Destination;
use crate::store::{Found, Ledger, Record, Trust, Walk, digest};
use crate::wire::RelPath;
use crate::wire::query::{Answer, Doubt, PAGE_ENTRIES, Query};

/// Listings that a master began and never finished are dropped beyond this many.
const MOST_LISTINGS: usize = 16;

type Listing = Box<dyn Iterator<Item = crate::store::Result<Found>> + Send>;

pub(super) struct Answers {
    destination: Arc<Destination>,
    ledger: Arc<Ledger>,
    listings: Mutex<BTreeMap<u64, Listing>>,
    pub session_ended: AtomicBool,
    /// Raised when the replica turns out to have been wiped or replaced under the session.
    pub displaced: Notify,
}

impl Answers {
    pub fn new(destination: Arc<Destination>, ledger: Arc<Ledger>) -> Self {
        Self {
            destination,
            ledger,
            listings: Mutex::default(),
            session_ended: AtomicBool::new(false),
            displaced: Notify::new(),
        }
    }

    pub fn answer(&self, query: Query) -> Result<Answer> {
        let (Destination { tree, staging, .. }, ledger) = (&*self.destination, &self.ledger);
        self.destination.check_in_place().inspect_err(|_| self.displaced.notify_one())?;
        match query {
            Query::Audit(top) => self.audit(&top)?,
            Query::Doubts { top, after } => {
                let doubt = |(path, record): (RelPath, Record)| Doubt {
                    path,
                    lineage: record.lineage,
                    unchecked: record.stat.filter(|_| record.trust == Trust::Unchecked),
                };
                return Ok(Answer::Doubts(
                    ledger.doubts(&top, after.as_ref(), PAGE_ENTRIES)?.into_iter().map(doubt).collect(),
                ));
            }
            Query::Clear(files) => {
                let mut unchanged = Vec::new();
                for (path, stat) in files {
                    let record = ledger
                        .get(&path)?
                        .filter(|record| record.trust == Trust::Unchecked && record.stat == Some(stat));
                    unchanged.extend(record.map(|record| (path, record)));
                }
                ledger.set_trust(&unchanged, Trust::Sound)?;
            }
            Query::Digest { ranges, sync } => {
                ensure!(
                    ranges.len() <= PAGE_ENTRIES && ranges.iter().all(|(path, _)| !path.is_reserved()),
                    "that cannot be asked"
                );
                let read = |(path, range)| digest(tree, &path, range, sync).map_err(|error| error.to_string());
                return Ok(Answer::Digests(ranges.into_iter().map(read).collect()));
            }
            Query::List { id, start } => return self.list(id, start),
            Query::Reclaim { idle } => staging.reclaim(idle),
        }
        Ok(Answer::Done)
    }

    /// Doubts every file under `top` that is no longer as we wrote it.
    fn audit(&self, top: &RelPath) -> Result<()> {
        let (tree, ledger) = (&self.destination.tree, &self.ledger);
        let is_damaged = |path: &RelPath, record: &Record| {
            record.trust != Trust::Stale
                && !tree.stat(path).is_ok_and(|found| found.is_some_and(|found| record.describes(&found)))
        };
        let mut after = None;
        while let mut records = ledger.records(top, after.as_ref())?
            && let Some((last, _)) = records.last()
        {
            ensure!(!self.session_ended.load(Relaxed), "the session ended");
            after = Some(last.clone());
            records.retain(|(path, record)| is_damaged(path, record));
            if !records.is_empty() {
                // Some of those may only have been caught in the middle of being published.
                let at_rest = ledger.publishing.write();
                records.retain(|(path, record)| {
                    ledger.get(path).is_ok_and(|now| now == Some(*record)) && is_damaged(path, record)
                });
                drop(at_rest);
                ledger.set_trust(&records, Trust::Stale)?;
            }
        }
        Ok(())
    }

    fn list(&self, id: u64, start: Option<RelPath>) -> Result<Answer> {
        let resumed = self.listings.lock().remove(&id);
        let mut listing = match (start, resumed) {
            (Some(top), _) if !top.is_reserved() => Box::new(Walk::everything(&self.destination.tree, top)),
            (None, Some(listing)) => listing,
            _ => bail!("there is no such listing"),
        };
        let names: Vec<_> = listing.by_ref().flatten().take(PAGE_ENTRIES).map(|found| found.path).collect();
        if !names.is_empty() {
            let mut listings = self.listings.lock();
            listings.insert(id, listing);
            if listings.len() > MOST_LISTINGS {
                listings.pop_first();
            }
        }
        Ok(Answer::Names(names))
    }
}
