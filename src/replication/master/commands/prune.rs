//! `pts prune`: picks the old files that a quorum of subordinates proves it has. The watcher's thread deletes them.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::finding::{Client, Finding};
use super::quorum::Quorum;
use super::reach::Attendance;
use crate::replication::master::compare::{Comparison, Pace};
use crate::replication::master::decisions::index::IndexNode;
use crate::replication::master::member::Reached;
use crate::replication::master::shared::Master;
use crate::replication::unlink::PruneTerms;
use crate::store::aside::{Spared, check_unused};
use crate::telemetry::human_bytes;
use crate::wire::RelPath;

/// What one run of the command has pruned so far, on a master or on a subordinate.
pub struct PruneTally<'a> {
    pub terms: PruneTerms,
    client: &'a dyn Client,
    files: u64,
    bytes: u64,
    /// The directories above the pruned files.
    dirs: BTreeSet<RelPath>,
}

impl<'a> PruneTally<'a> {
    pub fn new(terms: PruneTerms, client: &'a dyn Client) -> Self {
        Self { terms, client, files: 0, bytes: 0, dirs: BTreeSet::new() }
    }

    fn verb(&self) -> &'static str {
        if self.terms.dry_run { "would prune" } else { "pruned" }
    }

    pub fn note(&mut self, path: &RelPath, size: u64, outcome: Result<(), Spared>) {
        self.client.report(match outcome {
            Ok(()) => {
                self.files += 1;
                self.dirs.extend(path.parent().ancestry());
                self.bytes += size;
                Finding::note(path, self.verb())
            }
            Err(Spared::InUse) => Finding::note(path, "left, because it is open for writing or has just changed"),
            Err(Spared::Companion) => Finding::note(path, "left, because the database beside it needs it"),
            Err(Spared::Failed(cause)) => Finding::failed(path, cause),
        });
    }

    /// The directories that may be empty now, deepest first. One that was named stays.
    pub fn take_emptied_dirs(&mut self, tops: &[RelPath]) -> Vec<RelPath> {
        let is_inside = |dir: &RelPath| tops.iter().any(|top| dir.is_within(top)) && !tops.contains(dir);
        std::mem::take(&mut self.dirs).into_iter().rev().filter(|dir| !self.terms.dry_run && is_inside(dir)).collect()
    }

    pub fn closing_line(&self) -> String {
        format!("{} {} file(s), {}", self.verb(), self.files, human_bytes(self.bytes))
    }
}

impl Master {
    /// Only the files for which `may_go` holds are considered.
    pub fn prune(
        &self,
        tops: &[RelPath],
        quorum: &Quorum,
        tally: &mut PruneTally<'_>,
        may_go: &dyn Fn(&RelPath) -> bool,
    ) -> Result<()> {
        let client = tally.client;
        let attendance = self.deliver(tops, quorum, &|| client.has_left())?;
        attendance.report_absent(client);
        self.report_unscanned(tops, client)?;
        let Attendance { reached, needed, .. } = attendance;
        let mut pruning = Pruning { master: self, quorum, reached, needed, tally };
        let pruned = tops.iter().try_for_each(|top| self.each_page(top, |nodes| pruning.prune_page(nodes, may_go)));
        self.watcher.prune_dirs(tally.take_emptied_dirs(tops))?;
        pruned
    }
}

/// One run of the command.
struct Pruning<'a, 'c> {
    master: &'a Master,
    quorum: &'a Quorum,
    reached: Vec<Reached>,
    needed: usize,
    tally: &'a mut PruneTally<'c>,
}

impl Pruning<'_, '_> {
    fn prune_page(&mut self, mut nodes: Vec<IndexNode>, may_go: &dyn Fn(&RelPath) -> bool) -> Result<()> {
        let terms = self.tally.terms;
        nodes.retain(|node| terms.covers(&node.path, &node.stat) && may_go(&node.path));
        // A writer that is there during the comparison could change the file without a trace.
        nodes.retain(|node| self.is_unused_or_report(node));
        let confirmed = self.confirm(nodes)?;
        let has_lost_session = self.reached.iter().any(|reached| reached.session.source.has_ended());
        if has_lost_session || self.quorum.among(self.master.members())?.needed != self.needed {
            bail!("the subordinates changed while files were being compared; run it again");
        }
        let outcomes = if terms.dry_run {
            confirmed.iter().map(|_| Ok(())).collect()
        } else {
            self.master.watcher.prune(confirmed.clone(), terms)?
        };
        for (node, outcome) in confirmed.iter().zip(outcomes) {
            self.tally.note(&node.path, node.stat.size, outcome);
        }
        Ok(())
    }

    /// Returns the nodes that a quorum has, whole and synced, and that are still unused. Reports the others.
    fn confirm(&mut self, nodes: Vec<IndexNode>) -> Result<Vec<IndexNode>> {
        let client = self.tally.client;
        let has_left = || client.has_left();
        let pace = Pace { syncs: true, ..Pace::full_speed(&has_left) };
        let comparisons = self.master.compare_all(&self.reached, &nodes, &pace)?;
        let mut confirmed = Vec::new();
        for (node, row) in nodes.into_iter().zip(comparisons) {
            if !self.is_unused_or_report(&node) {
                continue;
            }
            let is_whole =
                |found: &_| matches!(found, Comparison::Equal { theirs, .. } if theirs.size == node.stat.size);
            match row.iter().position(|comparison| !is_whole(comparison)) {
                Some(column) if row.iter().filter(|comparison| is_whole(comparison)).count() < self.needed => {
                    let cause = "not pruned: the replica does not match it; run `pts verify --repair`";
                    client.report(Finding::failed(&node.path, cause).on(&self.reached[column].member));
                }
                _ => confirmed.push(node),
            }
        }
        Ok(confirmed)
    }

    fn is_unused_or_report(&mut self, node: &IndexNode) -> bool {
        let Err(spared) = check_unused(&self.master.tree, &node.path, &node.stat, self.tally.terms.trust_age) else {
            return true;
        };
        self.tally.note(&node.path, node.stat.size, Err(spared));
        false
    }
}
