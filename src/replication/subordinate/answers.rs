//! A subordinate's answers to its master's questions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use tokio::sync::Notify;

use super::replica::Replica;
use super::troubles::ReplicaTroubles;
use crate::files::target::Destination;
use crate::io::parallel;
use crate::replication::requests::{
    Audit, CheckReady, ClearDoubts, Digested, Doubt, ListDoubts, ListNames, PAGE_ENTRIES, ReadDigests, Reclaim,
    Restrict,
};
use crate::store::{Lookups, Mount, Record, Trust, Walk, WalkEntry, attributes, digest};
use crate::wire::request::{Answer, Call, UnknownRequest, route};
use crate::wire::{Attributes, Kind, RelPath, Stat};

/// Listings that a master began and never finished are dropped beyond this many.
const MOST_LISTINGS: usize = 16;

type NameWalk = Box<dyn Iterator<Item = crate::store::Result<WalkEntry>> + Send>;

pub(super) struct Answers {
    destination: Arc<Destination>,
    replica: Arc<Replica>,
    troubles: Arc<ReplicaTroubles>,
    listings: Mutex<BTreeMap<u64, NameWalk>>,
    pub session_ended: AtomicBool,
    /// Raised when the replica turns out to have been wiped or replaced under the session.
    pub displaced: Notify,
}

impl Answers {
    pub fn new(destination: Arc<Destination>, replica: Arc<Replica>, troubles: Arc<ReplicaTroubles>) -> Self {
        Self {
            destination,
            replica,
            troubles,
            listings: Mutex::default(),
            session_ended: AtomicBool::new(false),
            displaced: Notify::new(),
        }
    }

    pub fn answer(&self, call: &Call) -> Result<Answer> {
        self.destination.check_in_place().inspect_err(|_| self.displaced.notify_one())?;
        let outcome = self.answer_for_replica(call);
        match (&outcome, &self.replica.relay) {
            (Err(error), Some(relay)) if error.is::<UnknownRequest>() => relay.answer_for_nodes_behind(call),
            _ => outcome,
        }
    }

    fn answer_for_replica(&self, call: &Call) -> Result<Answer> {
        route!(call, {
            Audit(top) => {
                self.audit(&top)?;
                self.list_doubts(&top, None)?
            },
            ListDoubts { top, after } => self.list_doubts(&top, after.as_ref())?,
            ClearDoubts(files) => self.clear_doubts(files)?,
            ReadDigests { ranges, sync } => self.read_digests(ranges, sync)?,
            ListNames { id, start } => self.list_names(id, start)?,
            Reclaim { idle } => {
                self.destination.staging.reclaim(idle);
                self.replica.ledger.note_all_offered()?;
            },
            CheckReady { lane, path, needed_bytes } => {
                self.check_ready(&path, needed_bytes)?;
                self.troubles.note_ready(lane);
            },
            Restrict(top) => self.restrict(&top)?,
        })
    }

    fn list_doubts(&self, top: &RelPath, after: Option<&RelPath>) -> Result<Vec<Doubt>> {
        let doubt = |(path, record): (RelPath, Record)| Doubt {
            path,
            lineage: record.lineage,
            unchecked: record.stat.filter(|_| record.trust == Trust::Unchecked),
            is_doomed: record.trust == Trust::Doomed,
        };
        Ok(self.replica.ledger.doubts(top, after, PAGE_ENTRIES)?.into_iter().map(doubt).collect())
    }

    fn clear_doubts(&self, files: Vec<(RelPath, Stat)>) -> Result<()> {
        let mut unchanged = Vec::new();
        for (path, stat) in files {
            if let Some(record) = self.replica.ledger.get(&path)?
                && record.trust == Trust::Unchecked
                && record.stat == Some(stat)
            {
                unchanged.push((path, record));
            }
        }
        self.replica.ledger.set_trust(&unchanged, Trust::Sound)?;
        Ok(())
    }

    fn read_digests(&self, ranges: Vec<(RelPath, Range<u64>)>, sync: bool) -> Result<Vec<Digested>> {
        let Destination { tree, spelling, .. } = &*self.destination;
        ensure!(
            ranges.len() <= PAGE_ENTRIES && ranges.iter().all(|(path, _)| !path.is_reserved()),
            "that cannot be asked"
        );
        let read = |(path, range)| {
            let found = spelling.check(tree, &path).and_then(|()| digest(tree, &path, range, sync));
            Ok(match found {
                Ok(Some((digest, _))) => Digested::Found(digest),
                Err(error) => Digested::Unreadable(error.to_string()),
                Ok(None) => match self.replica.ledger.consumed(&path)? {
                    Some(Record { trust: Trust::Consumed, stat: Some(stat), .. }) => Digested::Consumed(stat),
                    Some(_) => Digested::Unreadable("its hook has moved it, and has not ended yet".into()),
                    None => Digested::Missing,
                },
            })
        };
        ranges.into_iter().map(read).collect()
    }

    fn restrict(&self, top: &Attributes) -> Result<()> {
        if !attributes::restrict(self.destination.tree.root(), top)? {
            tracing::warn!("DATA_DIR is open to users whom the master's keeps out, and its mode cannot be changed");
        }
        Ok(())
    }

    /// Fails if the fault that halted a lane at `path` can be seen to be still there.
    fn check_ready(&self, path: &RelPath, needed_bytes: u64) -> Result<()> {
        ensure!(!path.is_reserved(), "that cannot be asked");
        let (above, dir) = self.destination.tree.nearest_dir_above(path)?;
        self.destination.history.make_room(&self.destination.tree, path, needed_bytes);
        let space = rustix::fs::fstatvfs(&dir)?;
        let free_blocks = if rustix::process::geteuid().is_root() { space.f_bfree } else { space.f_bavail };
        ensure!(free_blocks.saturating_mul(space.f_frsize) >= needed_bytes, "the disk is still full");
        let is_leased = above == path.parent() && dir.open(path, OFlags::RDWR).is_err_and(|error| error.is_leased());
        ensure!(!is_leased, "the lease is still held");
        Ok(())
    }

    /// Takes note of a volume that is mounted at `path`, if one is.
    fn look_for_mount(&self, path: &RelPath) -> Result<()> {
        let Destination { tree, staging, .. } = &*self.destination;
        let mount = |path: &RelPath| tree.dir(path).ok().and_then(|dir| Mount::of(dir).ok());
        if mount(path).is_some_and(|inner| Some(inner) != mount(&path.parent())) {
            self.replica.volumes.observe(path)?;
            staging.adopt_leftovers_in(path);
        }
        Ok(())
    }

    /// Doubts every file under `top` that is no longer as we wrote it.
    fn audit(&self, top: &RelPath) -> Result<()> {
        let tree = &self.destination.tree;
        let ledger = &self.replica.ledger;
        let is_damaged = |lookups: &mut Lookups<'_>, path: &RelPath, record: &Record| {
            record.trust.is_current()
                && !lookups.stat(path).is_ok_and(|found| found.is_some_and(|found| record.describes(&found)))
        };
        let mut after = None;
        while let mut records = ledger.records(top, after.as_ref())?
            && let Some((last, _)) = records.last()
        {
            ensure!(!self.session_ended.load(Relaxed), "the session ended");
            after = Some(last.clone());
            let mut dirs = records.iter().filter(|(_, record)| record.stat.is_some_and(|stat| stat.kind == Kind::Dir));
            dirs.try_for_each(|(path, _)| self.look_for_mount(path))?;
            let verdicts = parallel::map_runs(&records, |run| {
                let mut lookups = tree.lookups();
                run.iter().map(|(path, record)| is_damaged(&mut lookups, path, record)).collect()
            });
            let mut verdicts = verdicts.into_iter();
            records.retain(|_| verdicts.next() == Some(true));
            if !records.is_empty() {
                // Some of those may only have been caught in the middle of being published.
                let at_rest = ledger.publishing.write();
                records.retain(|(path, record)| {
                    !ledger.is_lent(path)
                        && ledger.get(path).is_ok_and(|now| now == Some(*record))
                        && is_damaged(&mut tree.lookups(), path, record)
                });
                drop(at_rest);
                ledger.set_trust(&records, Trust::Stale)?;
            }
        }
        Ok(())
    }

    fn list_names(&self, id: u64, start: Option<RelPath>) -> Result<Vec<RelPath>> {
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
        Ok(names)
    }
}
