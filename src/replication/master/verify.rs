//! `pts verify` and the background scrub: reread both sides and compare by hash.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, bail};

use super::compare::{Pace, Subject, Verdict, compare};
use super::doubts::repair;
use super::index::{Node, Nodes};
use super::peer::{Peer, Session};
use super::{Client, Finding, Master};
use crate::replication::requests::{ListNames, ReadDigests};
use crate::store::companions;
use crate::telemetry::human_bytes;
use crate::wire::control::Lane;
use crate::wire::{Kind, RelPath};

static NEXT_LISTING: AtomicU64 = AtomicU64::new(0);

pub type Reached = Vec<(Arc<Peer>, Arc<Session>)>;

/// What is wrong with a replica, given that the master had delivered `node`.
fn difference(node: &Node, verdict: &Verdict) -> Option<String> {
    match verdict {
        // Its size and attributes have moved on, and only its bytes can be judged.
        Verdict::Equal { ours, .. } if !ours.matches(&node.stat) => None,
        Verdict::Equal { ours, theirs, .. } if ours.kind == Kind::File && ours.size != theirs.size => {
            Some("the replica is longer".into())
        }
        Verdict::Equal { difference, .. } => difference.map(Into::into),
        Verdict::Differs => Some("the contents differ".into()),
        Verdict::Missing => Some("it is missing".into()),
        Verdict::Unreadable(cause) => Some(cause.clone()),
    }
}

impl Master {
    /// Delivers what is pending under these paths to every subordinate, all of which must be up.
    pub(super) fn deliver(&self, tops: &[RelPath], cancelled: &dyn Fn() -> bool) -> Result<Reached> {
        let positions = self.target(tops, false, cancelled)?.positions;
        let reach = |peer: Arc<Peer>| {
            self.reach(&peer, positions, false, cancelled).map(|session| Some((peer, session?))).transpose()
        };
        let reached: Reached = self.peers().into_iter().filter_map(reach).collect::<Result<_>>()?;
        if reached.is_empty() {
            bail!("this node has no subordinates");
        }
        Ok(reached)
    }

    pub(super) fn compare_all(&self, reached: &Reached, nodes: &[Node], pace: &Pace<'_>) -> Result<Vec<Vec<Verdict>>> {
        let sources: Vec<_> = reached.iter().map(|(_, session)| &session.source).collect();
        compare(&self.tree, &sources, &nodes.iter().map(Subject::whole).collect::<Vec<_>>(), pace)
    }

    /// Compares some nodes, and reports or mends those that differ.
    pub(super) fn verify_nodes(
        &self,
        reached: &Reached,
        nodes: &[Node],
        mend: bool,
        pace: &Pace<'_>,
        client: &dyn Client,
    ) -> Result<()> {
        let verdicts = self.compare_all(reached, nodes, pace)?;
        let differs = |(node, verdicts): &(&Node, Vec<Verdict>)| {
            verdicts.iter().any(|verdict| difference(node, verdict).is_some())
        };
        let suspects: Vec<_> = nodes.iter().zip(verdicts).filter(differs).map(|(node, _)| node.path.clone()).collect();
        if suspects.is_empty() {
            return Ok(());
        }
        // A change may simply have been on its way. Only what differs twice counts.
        let reached = self.deliver(&suspects, pace.cancelled)?;
        let nodes: Vec<_> = suspects
            .iter()
            .filter_map(|path| self.index.read().and_then(|index| index.node_at(path)).transpose())
            .collect::<Result<_>>()?;
        for (peer, _) in &reached {
            self.reach(
                peer,
                Lane::ALL.map(|lane| nodes.iter().map(|node| node.touched[lane]).max().unwrap_or(0)),
                false,
                pace.cancelled,
            )?;
        }
        let verdicts = self.compare_all(&reached, &nodes, pace)?;
        let index = self.index.read()?;
        for (column, (peer, session)) in reached.iter().enumerate() {
            let mut differing = Vec::new();
            for (node, verdicts) in nodes.iter().zip(&verdicts) {
                let steady = index.node(node.id)?.is_some_and(|now| {
                    now.gone.is_none() && (now.rewritten, &now.path) == (node.rewritten, &node.path)
                });
                match verdicts.get(column).and_then(|verdict| difference(node, verdict)) {
                    Some(what) if steady => differing.push((node, what)),
                    Some(_) => client.report(Finding::note(
                        &node.path,
                        Some(peer),
                        "not compared, because it keeps changing".into(),
                    )),
                    None => {}
                }
            }
            if mend {
                self.mend(peer, session, &differing, pace, client)?;
            } else {
                differing
                    .into_iter()
                    .for_each(|(node, what)| client.report(Finding::failed(&node.path, Some(peer), what)));
            }
        }
        Ok(())
    }

    /// Sends these nodes again, and compares them once more to say whether that helped.
    fn mend(
        &self,
        peer: &Peer,
        session: &Session,
        differing: &[(&Node, String)],
        pace: &Pace<'_>,
        client: &dyn Client,
    ) -> Result<()> {
        // Nobody saw these bytes change, so either side may be the rotten one. The old ones are kept.
        let failures = repair(session, differing.iter().map(|(node, _)| *node), false)?;
        let subjects: Vec<_> = differing.iter().map(|(node, _)| Subject::whole(node)).collect();
        let verdicts = compare(&self.tree, &[&session.source], &subjects, pace)?;
        for ((node, what), verdict) in differing.iter().zip(verdicts) {
            let failure = failures.iter().find(|(path, _)| *path == node.path);
            client.report(match (failure, verdict.first().and_then(|verdict| difference(node, verdict))) {
                (Some((_, cause)), _) => {
                    Finding::failed(&node.path, Some(peer), format!("{what}, and the repair failed: {cause}"))
                }
                (None, Some(still)) => Finding::failed(&node.path, Some(peer), format!("{still}, even after a repair")),
                (None, None) => Finding::note(&node.path, Some(peer), format!("repaired: {what}")),
            });
        }
        Ok(())
    }

    pub fn verify(&self, tops: &[RelPath], mend: bool, client: &dyn Client) -> Result<String> {
        let pace = Pace { rest: 0, sync: false, cancelled: &|| client.has_left() };
        let reached = self.deliver(tops, pace.cancelled)?;
        self.report_unscanned(tops, client)?;
        let (mut files, mut bytes) = (0, 0);
        for top in tops {
            self.each_page(top, |nodes| {
                for node in nodes.iter().filter(|node| node.stat.kind == Kind::File) {
                    (files, bytes) = (files + 1, bytes + node.stat.size);
                }
                self.verify_nodes(&reached, &nodes, mend, &pace, client)
            })?;
            reached.iter().try_for_each(|(peer, session)| self.list_extras(peer, session, top, mend, client))?;
        }
        Ok(format!("compared {files} file(s), {}, with {} subordinate(s)", human_bytes(bytes), reached.len()))
    }

    fn list_extras(
        &self,
        peer: &Peer,
        session: &Session,
        top: &RelPath,
        mend: bool,
        client: &dyn Client,
    ) -> Result<()> {
        let (id, mut start) = (NEXT_LISTING.fetch_add(1, Relaxed), Some(top.clone()));
        while let names = session.source.ask(&ListNames { id, start: start.take() }).wait()?
            && !names.is_empty()
        {
            let index = self.index.read()?;
            for name in names {
                if index.node_at(&name)?.is_none() {
                    client.report(self.judge_extra(peer, session, &name, mend)?);
                }
            }
        }
        Ok(())
    }

    /// A file that only the replica has is no fault, unless it is a database's journal.
    fn judge_extra(&self, peer: &Peer, session: &Session, path: &RelPath, mend: bool) -> Result<Finding> {
        let has_bytes = || -> Result<bool> {
            let digests =
                session.source.ask(&ReadDigests { ranges: vec![(path.clone(), 0..1)], sync: false }).wait()?;
            Ok(matches!(digests[..], [Ok(Some(digest))] if digest.hash.is_some()))
        };
        let is_stale = companions::is_journal(&self.tree, path) && self.tree.stat(path)?.is_none();
        let database = companions::database_of(path).filter(|_| is_stale);
        let database = database.map(|database| self.index.read()?.node_at(&database)).transpose()?.flatten();
        // Its delete may be on its way.
        if database.is_none() || self.deliver(std::slice::from_ref(path), &|| false).is_err() || !has_bytes()? {
            return Ok(Finding::note(path, Some(peer), "only on the replica".into()));
        }
        let what = "only on the replica, where it changes how the database beside it is read";
        if mend && repair(session, &database, false)?.is_empty() && !has_bytes()? {
            return Ok(Finding::note(path, Some(peer), format!("repaired: it was {what}")));
        }
        Ok(Finding::failed(path, Some(peer), what.into()))
    }
}
