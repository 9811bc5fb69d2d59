//! `pts verify`, and each page of the scrub: rereads both sides, compares by hash, and may repair.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;

use super::finding::{Client, Finding};
use super::quorum::Quorum;
use super::reach::{Attendance, cover};
use crate::replication::master::compare::{Comparison, Pace, Subject, compare};
use crate::replication::master::decisions::index::{IndexNode, ReadIndex};
use crate::replication::master::doubts::{OldBytes, repair};
use crate::replication::master::member::Reached;
use crate::replication::master::shared::Master;
use crate::replication::requests::{Digested, FileFailure, ListNames, Patience, ReadDigests, RepairNode};
use crate::store::companions;
use crate::telemetry::human_bytes;
use crate::wire::{Kind, RelPath};

/// Keeps the listings of commands that run at once apart.
static NEXT_LISTING: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, PartialEq)]
pub enum OnDifference {
    Report,
    Repair,
}

/// A node whose replica is wrong, and in what way.
struct Mismatch<'a> {
    node: &'a IndexNode,
    what: String,
    /// A quorum of other subordinates has the node as it should be.
    is_outvoted: bool,
}

/// What is wrong with a replica, given that the master had delivered `node`.
fn difference(node: &IndexNode, comparison: &Comparison) -> Option<String> {
    match comparison {
        // The file's size and attributes have moved on, so only its bytes can be judged.
        Comparison::Equal { ours, .. } if !ours.matches(&node.stat) => None,
        Comparison::Equal { ours, theirs, .. } if ours.kind == Kind::File && ours.size != theirs.size => {
            Some("the replica is longer".into())
        }
        Comparison::Equal { difference, .. } => difference.map(Into::into),
        Comparison::Differs => Some("the contents differ".into()),
        Comparison::Missing => Some("it is missing".into()),
        Comparison::Unreadable(cause) => Some(cause.clone()),
    }
}

/// Whether the node has been neither rewritten, renamed nor ended since it was read.
fn is_steady(index: &dyn ReadIndex, node: &IndexNode) -> Result<bool> {
    Ok(index.live_node(node.id)?.is_some_and(|now| now.rewritten == node.rewritten && now.path == node.path))
}

fn replica_has_bytes(reached: &Reached, path: &RelPath) -> Result<bool> {
    let digests = reached.line().ask(&ReadDigests { ranges: vec![(path.clone(), 0..1)], sync: false })()?;
    Ok(matches!(digests[..], [Digested::Found(digest)] if digest.hash.is_some()))
}

/// Sends these nodes again. Nobody saw their bytes change, so either side may be the rotten one, and both are kept.
fn send_again<'a>(reached: &Reached, nodes: impl IntoIterator<Item = &'a IndexNode>) -> Result<Vec<FileFailure>> {
    let Some((relay, address)) = reached.relay() else { return repair(&reached.session, nodes, OldBytes::AreKept) };
    let paths = nodes.into_iter().map(|node| node.path.clone()).collect();
    Ok(relay.ask(&RepairNode { address, paths })()?.into_iter().map(FileFailure::sanitised).collect())
}

impl Master {
    pub fn verify(&self, tops: &[RelPath], repairs: bool, quorum: &Quorum, client: &dyn Client) -> Result<String> {
        let has_left = || client.has_left();
        let on_difference = if repairs { OnDifference::Repair } else { OnDifference::Report };
        let verification =
            Verification { master: self, on_difference, quorum, pace: &Pace::full_speed(&has_left), client };
        let attendance = self.deliver(tops, quorum, &has_left)?;
        attendance.report_absent(client);
        let reached = attendance.reached;
        self.report_unscanned(tops, client)?;
        let mut files = 0;
        let mut bytes = 0;
        for top in tops {
            self.each_page(top, |nodes| {
                for node in nodes.iter().filter(|node| node.stat.kind == Kind::File) {
                    files += 1;
                    bytes += node.stat.size;
                }
                verification.verify_nodes(&reached, &nodes)
            })?;
            for subordinate in &reached {
                verification.report_extras(subordinate, top)?;
            }
        }
        Ok(format!("compared {files} file(s), {}, with {} subordinate(s)", human_bytes(bytes), reached.len()))
    }
}

/// One run of `pts verify` or of the scrub.
pub struct Verification<'a> {
    pub master: &'a Master,
    pub on_difference: OnDifference,
    pub quorum: &'a Quorum,
    pub pace: &'a Pace<'a>,
    pub client: &'a dyn Client,
}

impl Verification<'_> {
    /// Compares some nodes, and reports or repairs those that differ.
    pub fn verify_nodes(&self, reached: &[Reached], nodes: &[IndexNode]) -> Result<()> {
        let mut suspects = Vec::new();
        for (node, comparisons) in nodes.iter().zip(self.master.compare_all(reached, nodes, self.pace)?) {
            if comparisons.iter().any(|comparison| difference(node, comparison).is_some()) {
                suspects.push(node.path.clone());
            }
        }
        // A change may simply have been on its way. Only what differs twice counts.
        if suspects.is_empty() { Ok(()) } else { self.verify_again(&suspects) }
    }

    fn verify_again(&self, paths: &[RelPath]) -> Result<()> {
        let Self { master, quorum, pace, .. } = *self;
        let Attendance { reached, needed, .. } = master.deliver(paths, quorum, pace.cancelled)?;
        let mut nodes = Vec::new();
        for path in paths {
            nodes.extend(master.index.read()?.node_at(path)?);
        }
        let mut positions = [0; 2];
        cover(&mut positions, &nodes);
        for subordinate in &reached {
            master.reach_member(subordinate.member.clone(), positions, paths, Patience::None, pace.cancelled)?;
        }
        let comparisons = master.compare_all(&reached, &nodes, pace)?;
        let index = master.index.read()?;
        for (column, subordinate) in reached.iter().enumerate() {
            let mut mismatches = Vec::new();
            for (node, row) in nodes.iter().zip(&comparisons) {
                let Some(what) = row.get(column).and_then(|comparison| difference(node, comparison)) else { continue };
                if is_steady(&index, node)? && !master.unfinished.is_open(&node.path) {
                    let equal_count = row.iter().filter(|comparison| difference(node, comparison).is_none()).count();
                    mismatches.push(Mismatch { node, what, is_outvoted: equal_count >= needed });
                } else {
                    let note = Finding::note(&node.path, "not compared, because it keeps changing");
                    self.client.report(note.on(&subordinate.member));
                }
            }
            match self.on_difference {
                OnDifference::Repair => self.repair_and_report(subordinate, &mismatches)?,
                OnDifference::Report => {
                    for Mismatch { node, what, is_outvoted } in mismatches {
                        let finding = Finding { is_failure: !is_outvoted, ..Finding::note(&node.path, what) };
                        self.client.report(finding.on(&subordinate.member));
                    }
                }
            }
        }
        Ok(())
    }

    /// Sends these nodes again, and compares them once more to say whether that helped.
    fn repair_and_report(&self, reached: &Reached, mismatches: &[Mismatch<'_>]) -> Result<()> {
        let nodes = || mismatches.iter().map(|mismatch| mismatch.node);
        let failures = send_again(reached, nodes())?;
        let subjects: Vec<_> = nodes().map(Subject::whole).collect();
        let comparisons = compare(&self.master.tree, &[reached.line()], &subjects, self.pace)?;
        for (Mismatch { node, what, is_outvoted }, row) in mismatches.iter().zip(comparisons) {
            let finding = if let Some(failure) = failures.iter().find(|failure| failure.path == node.path) {
                Finding::failed(&node.path, format!("{what}, and the repair failed: {}", failure.cause))
            } else if let Some(still) = row.first().and_then(|comparison| difference(node, comparison)) {
                Finding::failed(&node.path, format!("{still}, even after a repair"))
            } else {
                Finding::note(&node.path, format!("repaired: {what}"))
            };
            self.client
                .report(Finding { is_failure: finding.is_failure && !is_outvoted, ..finding }.on(&reached.member));
        }
        Ok(())
    }

    /// Reports the names under `top` that only the replica has.
    fn report_extras(&self, reached: &Reached, top: &RelPath) -> Result<()> {
        let id = NEXT_LISTING.fetch_add(1, Relaxed);
        let mut start = Some(top.clone());
        while let names = reached.line().ask(&ListNames { id, start: start.take() })()?
            && !names.is_empty()
        {
            let index = self.master.index.read()?;
            for name in names {
                if index.node_at(&name)?.is_none() {
                    self.client.report(self.judge_extra(reached, &name)?.on(&reached.member));
                }
            }
        }
        Ok(())
    }

    /// A file that only the replica has is no fault, unless it is a database's journal.
    fn judge_extra(&self, reached: &Reached, path: &RelPath) -> Result<Finding> {
        let harmless = Finding::note(path, "only on the replica");
        let Some(database) = self.database_of_stale_journal(path)? else { return Ok(harmless) };
        // The journal's delete may be on its way.
        if self.master.deliver(std::slice::from_ref(path), self.quorum, &|| false).is_err()
            || !replica_has_bytes(reached, path)?
        {
            return Ok(harmless);
        }
        let what = "only on the replica, where it changes how the database beside it is read";
        if self.on_difference == OnDifference::Repair
            && send_again(reached, [&database])?.is_empty()
            && !replica_has_bytes(reached, path)?
        {
            return Ok(Finding::note(path, format!("repaired: it was {what}")));
        }
        Ok(Finding::failed(path, what))
    }

    /// The database whose journal `path` would be, if the master has the database and no such journal.
    fn database_of_stale_journal(&self, path: &RelPath) -> Result<Option<IndexNode>> {
        let tree = &self.master.tree;
        let is_stale = companions::is_journal(tree, path) && tree.stat(path)?.is_none();
        match companions::database_of(path) {
            Some(database) if is_stale => self.master.index.read()?.node_at(&database),
            _ => Ok(None),
        }
    }
}
