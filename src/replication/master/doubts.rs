//! Settles what a subordinate cannot vouch for: files that it lost, that failed, or that grew without their
//! earlier bytes being read again. This module asks the subordinate, reads files, and gives errands to the feeders.

use anyhow::{Result, bail};
use crossbeam::channel::unbounded;

use super::compare::{Comparison, Pace, Subject, compare};
use super::decisions::doubts::{DoubtSubject, Remedy, clear_doomed, identify};
use super::decisions::feeder::{Errand, Repair};
use super::decisions::index::IndexNode;
use super::member::Line;
use super::peer::{ErrandReply, FeederInput, PeerHandle, PeerSession};
use super::shared::Master;
use crate::engine::source::AskError;
use crate::replication::requests::FileFailure;
use crate::replication::requests::{ClearDoubts, Doubt, ListDoubts, PAGE_ENTRIES};
use crate::store::writers;
use crate::telemetry::PathFigures;
use crate::wire::control::Lane;
use crate::wire::{RelPath, Stat};

/// What a repair does with the bytes that the replica had.
#[derive(Clone, Copy, PartialEq)]
pub enum OldBytes {
    MayBeReplaced,
    AreKept,
}

/// Has `send` give out one errand for each item, and returns the failures once all have finished.
fn run_errands<T>(items: impl IntoIterator<Item = T>, send: impl Fn(T, ErrandReply)) -> Result<Vec<FileFailure>> {
    let (reply, replies) = unbounded();
    let mut count = 0;
    for item in items {
        send(item, reply.clone());
        count += 1;
    }
    // The replies then end if the feeders do.
    drop(reply);
    let outcomes: Vec<_> = replies.iter().take(count).collect();
    if outcomes.len() < count {
        bail!(AskError::Disconnected);
    }
    Ok(outcomes.into_iter().flatten().collect())
}

/// Sends these nodes again, and returns those that fail.
pub fn repair<'a>(
    session: &PeerSession,
    nodes: impl IntoIterator<Item = &'a IndexNode>,
    old_bytes: OldBytes,
) -> Result<Vec<FileFailure>> {
    let may_replace = old_bytes == OldBytes::MayBeReplaced;
    run_errands(nodes, |node, reply| {
        let repair = Repair { node: node.id, path: node.path.clone(), may_replace, reply };
        session.tell_feeder(node.lane(), FeederInput::Errand(Errand::Repair(repair)));
    })
}

/// A replica that is as it was written, and only needs comparing.
struct UncheckedFile<'a> {
    node: IndexNode,
    replica_path: &'a RelPath,
    replica_stat: Stat,
}

/// Settles the doubts of one session.
#[derive(Clone, Copy)]
pub struct Settler<'a> {
    pub master: &'a Master,
    pub peer: &'a PeerHandle,
    pub session: &'a PeerSession,
}

impl Settler<'_> {
    /// Goes through the doubts under `top`, and returns how many there were. `is_due` picks those to settle now.
    ///
    /// `doubts` is their first page.
    pub fn settle(
        self,
        top: &RelPath,
        mut doubts: Vec<Doubt>,
        pace: &Pace<'_>,
        mut is_due: impl FnMut(&IndexNode, Remedy) -> bool,
        mut on_failure: impl FnMut(FileFailure),
    ) -> Result<usize> {
        let mut count = 0;
        while !doubts.is_empty() {
            count += doubts.len();
            self.settle_page(&doubts, pace, &mut is_due)?.into_iter().for_each(&mut on_failure);
            let Some(last) = doubts.get(PAGE_ENTRIES - 1) else { break };
            doubts =
                self.session.source.ask(&ListDoubts { top: top.clone(), after: Some(last.path.clone()) }).wait()?;
        }
        Ok(count)
    }

    fn settle_page(
        self,
        doubts: &[Doubt],
        pace: &Pace<'_>,
        is_due: &mut impl FnMut(&IndexNode, Remedy) -> bool,
    ) -> Result<Vec<FileFailure>> {
        let mut unchecked = Vec::new();
        let mut broken = Vec::new();
        for doubt in doubts.iter().filter(|doubt| !doubt.is_doomed) {
            let Some(node) = self.node_behind(doubt)? else { continue };
            if let Some(replica_stat) = doubt.unchecked
                && node.id == doubt.lineage
            {
                // An open file's next version is not due yet, so there is nothing to compare with.
                if !self.master.unfinished.is_open(&node.path) && is_due(&node, Remedy::Compare) {
                    unchecked.push(UncheckedFile { node, replica_path: &doubt.path, replica_stat });
                }
            } else if is_due(&node, Remedy::Resend) {
                broken.push(node);
            }
        }
        broken.extend(self.clear_equal(unchecked, pace)?);
        let mut failures = repair(self.session, &broken, OldBytes::MayBeReplaced)?;
        failures.extend(self.remove_doomed(doubts)?);
        Ok(failures)
    }

    /// Returns the node that a doubt is about, and has the subordinate drop a record that nothing stands behind.
    fn node_behind(self, doubt: &Doubt) -> Result<Option<IndexNode>> {
        let positions = self.peer.positions();
        let DoubtSubject { node, forget } = identify(&self.master.index.read()?, positions, doubt)?;
        if let Some(op) = forget {
            self.session.tell_feeder(Lane::Ordered, FeederInput::Errand(Errand::Tidy { op: op.into(), reply: None }));
        }
        Ok(node)
    }

    /// Compares files with their replicas, clears the doubts of those that are equal, and returns the others.
    fn clear_equal(self, files: Vec<UncheckedFile<'_>>, pace: &Pace<'_>) -> Result<Vec<IndexNode>> {
        let tree = &self.master.tree;
        let is_quiet = |path| tree.open_file(path).is_ok_and(|(file, stat)| writers::is_quiet(&file, &stat));
        let were_quiet: Vec<_> = files.iter().map(|file| is_quiet(&file.node.path)).collect();
        let subjects: Vec<_> = files
            .iter()
            .map(|file| Subject {
                node: &file.node,
                replica_path: file.replica_path,
                length_bytes: file.replica_stat.size,
            })
            .collect();
        let comparisons = compare(tree, &[Line::direct(&self.session.source)], &subjects, pace)?;
        let mut cleared = Vec::new();
        let mut differing = Vec::new();
        for ((file, comparisons), was_quiet) in files.into_iter().zip(comparisons).zip(were_quiet) {
            match comparisons[..] {
                [Comparison::Equal { .. }] if was_quiet => cleared.push((file.replica_path.clone(), file.replica_stat)),
                // A file that may change without a trace stays in doubt, so that each `pts wait` reads it again.
                [Comparison::Equal { .. }] => {}
                _ => {
                    // The pages that the master remembers cannot be trusted if the file has not changed since.
                    if was_quiet {
                        self.peer.pages.forget(file.node.id);
                    }
                    differing.push(file.node);
                }
            }
        }
        if !cleared.is_empty() {
            let clearing = self.session.source.ask(&ClearDoubts(cleared));
            // A doubt that stays only costs another comparison, which is not worth a long round trip of `pts wait`.
            if !self.peer.totals.path.lock().as_ref().is_some_and(PathFigures::is_long) {
                clearing.wait()?;
            }
        }
        Ok(differing)
    }

    /// Tries again to clear the paths that a delete or a rename could not, and returns those that fail.
    fn remove_doomed(self, doubts: &[Doubt]) -> Result<Vec<FileFailure>> {
        let ops = {
            let index = self.master.index.read()?;
            let rules = self.master.rules();
            // Entries go before their directories.
            let doomed = doubts.iter().rev().filter(|doubt| doubt.is_doomed);
            doomed.map(|doubt| clear_doomed(&index, &rules, doubt)).collect::<Result<Vec<_>>>()?
        };
        run_errands(ops, |op, reply| {
            let errand = Errand::Tidy { op: op.into(), reply: Some(reply) };
            self.session.tell_feeder(Lane::Ordered, FeederInput::Errand(errand));
        })
    }
}
