//! `pts prune`: picks the old files that a quorum of subordinates proves it has. The watcher's thread deletes them.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::finding::{Client, Finding};
use super::quorum::Quorum;
use super::reach::{Attendance, Reached};
use crate::replication::master::compare::{Comparison, Pace};
use crate::replication::master::decisions::index::IndexNode;
use crate::replication::master::disk::unlink::{PruneTerms, Spared, check_unused};
use crate::replication::master::shared::Master;
use crate::telemetry::human_bytes;
use crate::wire::{Kind, RelPath};

/// PostgreSQL needs a timeline's history file for every later recovery, however old the file is.
fn is_timeline_history(path: &RelPath) -> bool {
    path.name()
        .strip_suffix(b".history")
        .is_some_and(|timeline| timeline.len() == 8 && timeline.iter().all(u8::is_ascii_hexdigit))
}

impl Master {
    pub fn prune(&self, tops: &[RelPath], terms: PruneTerms, quorum: &Quorum, client: &dyn Client) -> Result<String> {
        let attendance = self.deliver(tops, quorum, &|| client.has_left())?;
        attendance.report_absent(client);
        self.report_unscanned(tops, client)?;
        let Attendance { reached, needed, .. } = attendance;
        let mut pruning =
            Pruning { master: self, terms, quorum, client, reached, needed, files: 0, bytes: 0, dirs: BTreeSet::new() };
        let pruned = tops.iter().try_for_each(|top| self.each_page(top, |nodes| pruning.prune_page(nodes)));
        // A directory that was named stays. The deepest go first.
        let is_inside = |dir: &&RelPath| tops.iter().any(|top| dir.is_within(top)) && !tops.contains(dir);
        if !terms.dry_run {
            self.watcher.prune_dirs(pruning.dirs.iter().rev().filter(is_inside).cloned().collect())?;
        }
        pruned.map(|()| format!("{} {} file(s), {}", pruning.verb(), pruning.files, human_bytes(pruning.bytes)))
    }
}

/// One run of the command, and how much it has pruned so far.
struct Pruning<'a> {
    master: &'a Master,
    terms: PruneTerms,
    quorum: &'a Quorum,
    client: &'a dyn Client,
    reached: Vec<Reached>,
    needed: usize,
    files: u64,
    bytes: u64,
    /// The directories above the pruned files.
    dirs: BTreeSet<RelPath>,
}

impl Pruning<'_> {
    fn verb(&self) -> &'static str {
        if self.terms.dry_run { "would prune" } else { "pruned" }
    }

    fn prune_page(&mut self, mut nodes: Vec<IndexNode>) -> Result<()> {
        nodes.retain(|node| node.stat.kind == Kind::File && node.stat.meta.mtime.age() >= self.terms.older_than);
        nodes.retain(|node| !is_timeline_history(&node.path));
        // A writer that is there during the comparison could change the file without a trace.
        nodes.retain(|node| self.is_unused_or_report(node));
        let confirmed = self.confirm(nodes)?;
        let has_lost_session = self.reached.iter().any(|reached| reached.session.source.has_ended());
        if has_lost_session || self.quorum.among(self.master.peers())?.needed != self.needed {
            bail!("the subordinates changed while files were being compared; run it again");
        }
        let outcomes = if self.terms.dry_run {
            confirmed.iter().map(|_| Ok(())).collect()
        } else {
            self.master.watcher.prune(confirmed.clone(), self.terms)?
        };
        for (node, outcome) in confirmed.iter().zip(outcomes) {
            match outcome {
                Ok(()) => {
                    self.files += 1;
                    self.dirs.extend(node.path.parent().ancestry());
                    self.bytes += node.stat.size;
                    self.client.report(Finding::note(&node.path, self.verb()));
                }
                Err(spared) => self.report_spared(node, spared),
            }
        }
        Ok(())
    }

    /// Returns the nodes that a quorum has, whole and synced, and that are still unused. Reports the others.
    fn confirm(&self, nodes: Vec<IndexNode>) -> Result<Vec<IndexNode>> {
        let has_left = || self.client.has_left();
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
                    self.client.report(Finding::failed(&node.path, cause).on(&self.reached[column].peer));
                }
                _ => confirmed.push(node),
            }
        }
        Ok(confirmed)
    }

    fn is_unused_or_report(&self, node: &IndexNode) -> bool {
        let Err(spared) = check_unused(&self.master.tree, node, self.terms) else { return true };
        self.report_spared(node, spared);
        false
    }

    fn report_spared(&self, node: &IndexNode, spared: Spared) {
        self.client.report(match spared {
            Spared::InUse => Finding::note(&node.path, "left, because it is open for writing or has just changed"),
            Spared::Companion => Finding::note(&node.path, "left, because the database beside it needs it"),
            Spared::Failed(cause) => Finding::failed(&node.path, cause),
        });
    }
}
