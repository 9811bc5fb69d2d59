//! `pts prune` on a subordinate: removes the files that came from its master, and that the master no longer has.
//! Reads the ledger, and unlinks in the replica.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::replication::master::{Client, Finding, Master, PruneTally, Quorum};
use crate::replication::unlink::remove_if_empty;
use crate::store::aside::{SetAside, check_unused};
use crate::store::{Ledger, Record, Tree};
use crate::wire::RelPath;

const EVENTS_PER_READ: usize = 4096;

/// Prunes one replica.
pub struct Pruner {
    /// All of `DATA_DIR`.
    pub tree: Tree,
    /// Where the replica is in that tree.
    pub top: RelPath,
    pub ledger: Arc<Ledger>,
    pub has_hook: bool,
}

/// The files that the hook has yet to run on. More may arrive during a prune.
#[derive(Default)]
struct AwaitingHook {
    paths: HashSet<RelPath>,
    read_through: u64,
}

impl Pruner {
    fn awaits_hook(&self, path: &RelPath, awaiting: &mut AwaitingHook) -> Result<bool> {
        while self.has_hook
            && let position = awaiting.read_through.max(self.ledger.hook_position())
            && let events = self.ledger.events_after(position, EVENTS_PER_READ)?
            && let Some(last) = events.last()
        {
            awaiting.read_through = last.position;
            awaiting.paths.extend(events.into_iter().map(|event| event.path));
        }
        Ok(awaiting.paths.contains(path))
    }

    fn check_ready(&self) -> Result<()> {
        ensure!(
            !self.ledger.awaits_offers()?,
            "the master of {} is new, or has lost its index, and has not yet said which files it has; run this when it has",
            self.top
        );
        Ok(())
    }

    /// A relay keeps a file until the nodes behind it have proved that they have it.
    pub fn prune_relay(
        &self,
        relay: &Master,
        tops: &[RelPath],
        quorum: &Quorum,
        tally: &mut PruneTally<'_>,
    ) -> Result<()> {
        self.check_ready()?;
        let awaiting = RefCell::default();
        let may_go = |path: &RelPath| {
            matches!(self.ledger.get(path), Ok(None))
                && matches!(self.awaits_hook(path, &mut awaiting.borrow_mut()), Ok(false))
        };
        relay.prune(tops, quorum, tally, &may_go)
    }

    /// `tops` are relative to `DATA_DIR`.
    pub fn prune(&self, tops: &[RelPath], tally: &mut PruneTally<'_>, client: &dyn Client) -> Result<()> {
        let inside = |top: &RelPath| {
            if self.top.is_within(top) { Some(RelPath::ROOT) } else { top.rebased(&self.top, &RelPath::ROOT) }
        };
        for top in tops.iter().filter_map(inside) {
            self.check_ready()?;
            let mut awaiting = AwaitingHook::default();
            let mut after = None;
            while let records = self.ledger.former_records(&top, after.as_ref())?
                && let Some((last, _)) = records.last()
            {
                ensure!(!client.has_left(), "stopped");
                after = Some(last.clone());
                let mut pruned = Vec::new();
                for (path, record) in records {
                    if self.prune_one(&path, &record, self.awaits_hook(&path, &mut awaiting)?, tally, client)? {
                        pruned.push(path);
                    }
                }
                self.ledger.drop_former(&pruned)?;
            }
        }
        for dir in tally.take_emptied_dirs(tops) {
            let _at_rest = self.ledger.publishing.write();
            let own = dir.rebased(&self.top, &RelPath::ROOT).filter(|own| !own.is_root());
            if own.is_some_and(|own| matches!(self.ledger.get(&own), Ok(None))) {
                remove_if_empty(&self.tree, &dir);
            }
        }
        Ok(())
    }

    /// Returns whether the file was removed.
    fn prune_one(
        &self,
        own_path: &RelPath,
        record: &Record,
        awaits_hook: bool,
        tally: &mut PruneTally<'_>,
        client: &dyn Client,
    ) -> Result<bool> {
        let terms = tally.terms;
        let path = self.top.join(own_path.as_bytes())?;
        // The master could otherwise put a new file at the path meanwhile.
        let at_rest = self.ledger.publishing.write();
        let Some(found) = self.tree.stat(&path)?.filter(|found| terms.covers(&path, found)) else { return Ok(false) };
        let excuse = match self.ledger.get(own_path)? {
            Some(_) => return Ok(false),
            None if record.is_altered(&found) => Some("left, because it was changed on this node"),
            None => awaits_hook.then_some("left, because ON_ARRIVAL has yet to run on it"),
        };
        if let Some(excuse) = excuse {
            drop(at_rest);
            client.report(Finding::note(&path, excuse));
            return Ok(false);
        }
        let outcome = if terms.dry_run {
            check_unused(&self.tree, &path, &found, terms.trust_age).map(drop)
        } else {
            SetAside::new(&self.tree, &path, &found, terms.trust_age).and_then(SetAside::delete_or_restore)
        };
        // A command that is slow to read must not hold up replication.
        drop(at_rest);
        let is_removed = outcome.is_ok() && !terms.dry_run;
        tally.note(&path, found.size, outcome);
        Ok(is_removed)
    }
}
