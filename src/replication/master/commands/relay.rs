//! What a relay does for its own master: it answers for the nodes behind it, and hears what its replica publishes.
//! This module asks the watcher and the subordinates, and waits on threads of its own.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::reach::{OnTrouble, list_behind};
use crate::replication::master::decisions::index::ReadIndex;
use crate::replication::master::doubts::{OldBytes, repair};
use crate::replication::master::peer::{PeerHandle, PeerSession};
use crate::replication::master::shared::{Master, RelayedWait};
use crate::replication::requests::{
    AwaitNode, Digested, FileFailure, Forward, ListBehind, PAGE_ENTRIES, Patience, PauseNode, ReadDigests, RepairNode,
};
use crate::store::Trust;
use crate::wire::RelPath;
use crate::wire::request::{Answer, AsJson, Call, route};

const ANSWER_WITHIN: Duration = Duration::from_secs(1);
/// A wait ends if the master has not asked about it for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);
const MOST_WAITS: usize = 1024;
/// With these, the list fits one message.
const MOST_LISTED_ERRORS: usize = 20;
const MOST_NODES_BEHIND: usize = 256;

impl Master {
    /// Answers the requests that only a relay takes. It blocks.
    pub fn answer_for_nodes_behind(self: &Arc<Self>, call: &Call) -> Result<Answer> {
        route!(call, {
            ListBehind => {
                let mut tree = self.status()?;
                // A relay that has stopped lists no nodes, and its master would stop counting them.
                ensure!(self.watcher.end_cause().is_none() && !self.has_stopped(), "its relay has stopped");
                ensure!(tree.subordinates.len() <= MOST_NODES_BEHIND, "a relay may have {MOST_NODES_BEHIND} nodes behind it");
                tree.errors.truncate(MOST_LISTED_ERRORS);
                tree.subordinates.iter_mut().for_each(|node| node.latency.clear());
                AsJson(tree)
            },
            Forward { route, call } => self.forward(&route, call)?,
            request @ AwaitNode { .. } => self.poll_wait(request)?,
            RepairNode { address, paths } => self.repair_node(&address, &paths)?,
            PauseNode { address, is_paused } => self.pause_peer(&*self.peer_at(&address)?, is_paused)?,
        })
    }

    fn peer_at(&self, address: &str) -> Result<Arc<PeerHandle>> {
        let peer = self.peers().into_iter().find(|peer| peer.address.to_string() == address);
        peer.context("a reload has removed the node from its relay")
    }

    fn session_with(&self, address: &str) -> Result<Arc<PeerSession>> {
        let peer = self.peer_at(address)?;
        let session = peer.state.lock().session.clone();
        session.with_context(|| format!("{} is not connected to its relay", peer.address))
    }

    fn forward(&self, route: &[String], call: Call) -> Result<Answer> {
        let (next, rest) = route.split_first().context("the route is empty")?;
        let source = &self.session_with(next)?.source;
        Ok(if rest.is_empty() {
            source.pass_on(call)?
        } else {
            source.ask(&Forward { route: rest.into(), call }).wait()?
        })
    }

    fn repair_node(&self, address: &str, paths: &[RelPath]) -> Result<Vec<FileFailure>> {
        ensure!(paths.len() <= PAGE_ENTRIES && !paths.iter().any(RelPath::is_reserved), "that cannot be asked");
        // The relay's own files may just have been repaired.
        self.scan_for_goal(paths, OnTrouble::Fail, &|| false)?;
        let index = self.index.read()?;
        let nodes = paths.iter().filter_map(|path| index.node_at(path).transpose()).collect::<Result<Vec<_>>>()?;
        drop(index);
        repair(&*self.session_with(address)?, &nodes, OldBytes::AreKept)
    }

    /// The files that this relay's hook has consumed, and that the node lacks. Nobody can send them to it any more.
    fn consumed_and_missing(&self, address: &str, tops: &[RelPath]) -> Result<Vec<FileFailure>> {
        let mut failures = Vec::new();
        let Some(upstream) = self.upstream.as_ref().filter(|upstream| upstream.ledger.hook_position() != 0) else {
            return Ok(failures);
        };
        for top in tops {
            let mut after = None;
            while let records = upstream.ledger.records(top, after.as_ref())?
                && let Some((last, _)) = records.last()
                && failures.len() < MOST_LISTED_ERRORS
            {
                after = Some(last.clone());
                let consumed = records.into_iter().filter(|(_, record)| record.trust == Trust::Consumed);
                for ranges in consumed.map(|(path, _)| (path, 0..0)).collect::<Vec<_>>().chunks(PAGE_ENTRIES) {
                    let found = self
                        .session_with(address)?
                        .source
                        .ask(&ReadDigests { ranges: ranges.into(), sync: false })
                        .wait()?;
                    let missing = ranges
                        .iter()
                        .zip(found)
                        .filter(|(_, found)| !matches!(found, Digested::Found(_) | Digested::Consumed(_)));
                    let cause = "it is missing, and its relay's ON_ARRIVAL has consumed the relay's copy";
                    failures
                        .extend(missing.map(|((path, _), _)| FileFailure { path: path.clone(), cause: cause.into() }));
                }
            }
        }
        Ok(failures)
    }

    fn await_node(&self, request: AwaitNode, cancelled: &dyn Fn() -> bool) -> Result<Vec<FileFailure>> {
        let AwaitNode { address, tops, patience, .. } = request;
        let peer = self.peer_at(&address)?;
        if patience == Patience::UntilConfirmed {
            let mut failures = self.confirm_for_master(&peer, tops.clone(), cancelled)?;
            failures.extend(self.consumed_and_missing(&address, &tops)?);
            return Ok(failures);
        }
        let goal = self.scan_for_goal(&tops, patience.into(), cancelled)?;
        let session = self.reach(&peer, goal.positions, patience.into(), cancelled)?;
        list_behind(&peer, &*session.context("a reload has removed the node from its relay")?).map(|()| Vec::new())
    }

    fn start_wait(self: &Arc<Self>, request: AwaitNode) -> Result<Arc<RelayedWait>> {
        let wait =
            Arc::new(RelayedWait { asked_at: Instant::now().into(), outcome: None.into(), ended: Default::default() });
        let master = self.clone();
        let own = wait.clone();
        std::thread::Builder::new().name("pts-command".into()).spawn(move || {
            let outcome = master.await_node(request, &|| own.asked_at.lock().elapsed() > ABANDONED_AFTER);
            *own.outcome.lock() = Some(outcome.map_err(|error| format!("{error:#}")));
            own.ended.notify_all();
        })?;
        Ok(wait)
    }

    fn poll_wait(self: &Arc<Self>, request: AwaitNode) -> Result<Option<Result<Vec<FileFailure>, String>>> {
        ensure!(
            request.tops.len() <= PAGE_ENTRIES && !request.tops.iter().any(RelPath::is_reserved),
            "that cannot be asked"
        );
        let id = request.id;
        let mut waits = self.waits.lock();
        waits.retain(|_, wait| wait.asked_at.lock().elapsed() <= ABANDONED_AFTER);
        let wait = match waits.remove(&id) {
            Some(wait) => wait,
            None if waits.len() >= MOST_WAITS => bail!("its relay has too many commands waiting"),
            None => self.start_wait(request)?,
        };
        drop(waits);
        *wait.asked_at.lock() = Instant::now();
        let mut outcome = wait.outcome.lock();
        wait.ended.wait_while_for(&mut outcome, |outcome| outcome.is_none(), ANSWER_WITHIN);
        let ended = outcome.take();
        drop(outcome);
        // A relay that is stopping has no verdict, and the master asks the next one.
        ensure!(!self.has_stopped(), "its relay has stopped");
        if ended.is_none() {
            self.waits.lock().insert(id, wait);
        }
        Ok(ended.map(|ended| ended.map(|failures| failures.into_iter().take(MOST_LISTED_ERRORS).collect())))
    }

    /// See `Guard::note_partial`.
    pub fn note_partial(&self, path: &RelPath, partial: &File, size: u64, version: u64) {
        self.unfinished.note_partial(path, partial, size, version);
    }

    pub fn note_partial_ready(&self, path: &RelPath, ready_bytes: u64) {
        if self.unfinished.note_ready(path, ready_bytes) {
            self.wake_feeders();
        }
    }

    pub fn note_published(&self, path: &RelPath) {
        self.unfinished.forget(path);
    }

    /// Call before the replica deletes a file for its master.
    pub fn note_delete(&self, path: &RelPath) {
        self.upstream.iter().for_each(|upstream| upstream.note_delete(path));
    }

    /// Returns once the journal has these deletes on disk. After a crash, nothing else would tell them from a person's.
    ///
    /// `unheard` are those whose files were gone already.
    pub fn save_deletes(&self, deleted: &[RelPath], unheard: &[RelPath]) {
        // If the watcher has a fault, the files stay on the nodes behind, which is the safe side.
        let _ = self.scan_for_goal(unheard, OnTrouble::Fail, &|| false);
        for upstream in self.upstream.iter() {
            deleted.iter().for_each(|path| upstream.forget_delete(path));
        }
    }
}
