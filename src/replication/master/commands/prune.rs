//! `pts prune`: picks the old files that every subordinate proves it has. The watcher's thread deletes them.

use anyhow::{Result, bail};

use super::finding::{Client, Finding};
use super::reach::Reached;
use crate::replication::master::compare::{Comparison, Pace};
use crate::replication::master::decisions::index::IndexNode;
use crate::replication::master::disk::unlink::{PruneTerms, Spared, check_unused};
use crate::replication::master::shared::Master;
use crate::telemetry::human_bytes;
use crate::wire::{Kind, RelPath};

impl Master {
    pub fn prune(&self, tops: &[RelPath], terms: PruneTerms, client: &dyn Client) -> Result<String> {
        let reached = self.deliver(tops, &|| client.has_left())?;
        self.report_unscanned(tops, client)?;
        let mut pruning = Pruning { master: self, terms, client, reached, files: 0, bytes: 0 };
        for top in tops {
            self.each_page(top, |nodes| pruning.prune_page(nodes))?;
        }
        Ok(format!("{} {} file(s), {}", pruning.verb(), pruning.files, human_bytes(pruning.bytes)))
    }
}

/// One run of the command, and how much it has pruned so far.
struct Pruning<'a> {
    master: &'a Master,
    terms: PruneTerms,
    client: &'a dyn Client,
    reached: Vec<Reached>,
    files: u64,
    bytes: u64,
}

impl Pruning<'_> {
    fn verb(&self) -> &'static str {
        if self.terms.dry_run { "would prune" } else { "pruned" }
    }

    fn prune_page(&mut self, mut nodes: Vec<IndexNode>) -> Result<()> {
        nodes.retain(|node| node.stat.kind == Kind::File && node.stat.meta.mtime.age() >= self.terms.older_than);
        // A writer that is there during the comparison could change the file without a trace.
        nodes.retain(|node| self.is_unused_or_report(node));
        let confirmed = self.confirm(nodes)?;
        let has_lost_session = self.reached.iter().any(|reached| reached.session.source.has_ended());
        if has_lost_session || self.master.peers().len() != self.reached.len() {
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
                    self.bytes += node.stat.size;
                    self.client.report(Finding::note(&node.path, self.verb()));
                }
                Err(spared) => self.report_spared(node, spared),
            }
        }
        Ok(())
    }

    /// Returns the nodes that every subordinate has, whole and synced, and that are still unused. Reports the others.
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
                Some(column) => {
                    let cause = "not pruned: the replica does not match it; run `pts verify --repair`";
                    self.client.report(Finding::failed(&node.path, cause).on(&self.reached[column].peer));
                }
                None => confirmed.push(node),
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
