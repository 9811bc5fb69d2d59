//! Journals renames, of a file or of a directory with all that it holds.
//! This module touches only the [`Recorder`] that it is given.

use anyhow::Result;

use super::arrivals;
use super::recorder::{Farewell, Looked, NODES_PER_READ, Occasion, Recorder, RenameEvidence};
use crate::replication::master::decisions::index::{Change, Fate, IndexNode};
use crate::wire::RelPath;
use crate::wire::control::Lane;

impl Recorder<'_> {
    pub fn rename(&mut self, mut node: IndexNode, to: &RelPath, evidence: RenameEvidence) -> Result<()> {
        if self.withdraw_if_open(&node, to)? {
            return Ok(());
        }
        if node.is_dir() && !self.rules().whole_files.is_empty() {
            self.withdraw_open_contents(&node.path, to)?;
        }
        let lane = node.lane();
        if lane == Lane::Ordered && self.rules().lane_for(to, node.stat.kind) == Lane::Urgent {
            return self.supersede(node, to, evidence);
        }
        let is_dir = node.is_dir();
        let victim = match self.index.node_at(to)? {
            Some(victim) if evidence == RenameEvidence::Event && !is_dir && self.is_overwritten_by_rename(&victim) => {
                self.index.unlink(&victim)?;
                Some(victim)
            }
            _ => {
                self.remove(to, Farewell::Forgotten)?;
                None
            }
        };
        self.index.unlink(&node)?;
        let from = std::mem::replace(&mut node.path, to.clone());
        let replaces = victim.as_ref().map_or(0, |victim| victim.id);
        self.journal(&mut node, lane, Change::Rename { from: from.clone(), is_dir, replaces })?;
        if let Some(victim) = victim {
            self.end_unlinked(victim, Farewell::Forgotten)?;
        }
        self.settle_moved(node)?;
        if is_dir {
            self.move_contents(&from, to)?;
            // The rename leaves no trace in the files' times. If a crash lost it, and the directory got its old
            // name back meanwhile, no scan could tell that a replica has the files elsewhere.
            self.index.require_durability();
        }
        Ok(())
    }

    /// Ends a file that is still open, and that becomes one of `WHOLE_FILES` at `to`. Returns whether it is one.
    ///
    /// The replica's bytes must not show under the new name yet. The file begins anew when it is closed.
    fn withdraw_if_open(&mut self, node: &IndexNode, to: &RelPath) -> Result<bool> {
        let is_open = !self.rules().is_whole_file(&node.path) && self.is_open(to, &node.stat);
        if is_open {
            self.index.unlink(node)?;
            self.journal_end(node.clone(), Fate::Goes, Farewell::Forgotten)?;
        }
        Ok(is_open)
    }

    fn withdraw_open_contents(&mut self, from: &RelPath, to: &RelPath) -> Result<()> {
        let mut after = None;
        while let nodes = self.index.nodes_under(from, after.as_ref(), NODES_PER_READ)?
            && let Some(last) = nodes.last()
        {
            after = Some(last.path.clone());
            for node in &nodes {
                if let Some(place) = node.path.rebased(from, to) {
                    self.withdraw_if_open(node, &place)?;
                }
            }
        }
        Ok(())
    }

    /// Whether a file that an event renames onto the node's path is sure to have overwritten the node's file.
    fn is_overwritten_by_rename(&self, node: &IndexNode) -> bool {
        !node.is_dir() && !self.events.may_have_missed_end_of(node)
    }

    fn move_contents(&mut self, from: &RelPath, to: &RelPath) -> Result<()> {
        while let nodes = self.index.nodes_under(from, None, NODES_PER_READ)?
            && !nodes.is_empty()
        {
            for node in nodes {
                self.index.unlink(&node)?;
                match node.path.rebased(from, to) {
                    Some(path) => self.settle_moved(IndexNode { path, ..node })?,
                    // The new path is too long.
                    None => self.end_unlinked(node, Farewell::Forgotten)?,
                }
            }
        }
        Ok(())
    }

    /// Journals a rename to a `PRIORITY` name, which cannot wait for the old name to arrive. The file is sent
    /// anew, and the old name goes only after that, because it may hold the replica's only copy.
    fn supersede(&mut self, node: IndexNode, to: &RelPath, evidence: RenameEvidence) -> Result<()> {
        self.index.unlink(&node)?;
        let looked =
            self.look(to, if evidence == RenameEvidence::Event { Occasion::REPLACED } else { Occasion::PLAIN })?;
        // Without a successor, the replica keeps its old copy unless the new file starts with the same bytes.
        let may_have_changed_unwatched = self.is_cold && !self.run.has_seen(&node);
        let found =
            if looked == Looked::Present && !may_have_changed_unwatched { self.index.node_at(to)? } else { None };
        // Another file counts as the successor only if the master saw it overwrite this one.
        let is_successor = |found: &IndexNode| {
            node.is_same_file(&found.stat, || found.identity) || !self.events.may_have_missed_end_of(&node)
        };
        let successor = found.filter(is_successor).map(|found| found.id);
        let propagate = self.rules().propagate_deletes;
        let fate = match looked {
            Looked::Deleted if propagate => Fate::Goes,
            _ => Fate::Superseded { to: to.clone(), successor, propagate },
        };
        let farewell = if looked == Looked::Deleted { Farewell::Deleted } else { Farewell::Forgotten };
        self.journal_end(node, fate, farewell)
    }

    /// Gives a moved node an entry under its new path. That entry outlives the rename in the journal,
    /// and mends a replica on which the rename did nothing.
    fn settle_moved(&mut self, mut node: IndexNode) -> Result<()> {
        let lane = node.lane();
        let size = node.data_bytes();
        node.arrived = self.journal(&mut node, lane, Change::Moved { size })?;
        node.arrival = arrivals::of_moved(self.rules(), &node);
        self.index.link(&node)?;
        self.index.save_node(&node)
    }
}
