//! The steps with which `wait`, `verify` and `prune` begin: scan some paths, and wait until the subordinates
//! have them. This module asks the watcher, and blocks on the subordinates' state.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::finding::{Client, Finding};
use super::quorum::{Quorum, UnknownYet, Voters};
use crate::replication::master::compare::{Comparison, Pace, Subject, compare};
use crate::replication::master::decisions::index::{IndexNode, ReadIndex};
use crate::replication::master::decisions::watcher::Scanned;
use crate::replication::master::member::{Line, Member, Reached};
use crate::replication::master::peer::{PeerHandle, PeerSession};
use crate::replication::master::shared::Master;
use crate::replication::requests::{AwaitNode, FileFailure, ListBehind, PAGE_ENTRIES, Patience};
use crate::wire::control::Lane;
use crate::wire::request::AsJson;
use crate::wire::{Kind, RelPath, one_line};

/// How often a waiting command looks whether its client is still there.
pub(super) const CLIENT_PATIENCE: Duration = Duration::from_millis(250);

/// What to do while a fault holds up the watcher or a subordinate.
#[derive(Clone, Copy, PartialEq)]
pub enum OnTrouble {
    Wait,
    Fail,
}

impl From<Patience> for OnTrouble {
    fn from(patience: Patience) -> Self {
        if patience == Patience::None { Self::Fail } else { Self::Wait }
    }
}

/// What a subordinate must reach to have some paths as they were scanned.
pub struct ScanGoal {
    pub positions: [u64; 2],
    pub scanned: Scanned,
}

/// The subordinates that a command can ask.
pub struct Attendance {
    pub reached: Vec<Reached>,
    /// How many of them must agree.
    pub needed: usize,
    /// Why each of the others is left out.
    pub excuses: Vec<String>,
}

impl Attendance {
    pub(super) fn report_absent(&self, client: &dyn Client) {
        for excuse in &self.excuses {
            client.report(Finding::note(&RelPath::ROOT, format!("left out {excuse}")));
        }
    }
}

/// Raises `positions` until they cover all the entries of these nodes.
pub fn cover(positions: &mut [u64; 2], nodes: &[IndexNode]) {
    for node in nodes {
        for lane in Lane::ALL {
            positions[lane] = positions[lane].max(node.touched[lane]);
        }
    }
}

/// Has a relay wait until one of its nodes has all that the relay has under `tops`. Returns the files that failed.
///
/// An inner error is the relay's verdict. An outer one means that the relay could not be asked.
pub(super) fn await_behind(
    relay: Line<'_>,
    address: &str,
    tops: &[RelPath],
    patience: Patience,
    cancelled: &dyn Fn() -> bool,
) -> Result<Result<Vec<FileFailure>>> {
    let mut failures = Vec::new();
    for tops in tops.chunks(PAGE_ENTRIES).chain(tops.is_empty().then_some(tops)) {
        let id = u64::from_le_bytes(crate::config::random()?);
        let request = AwaitNode { id, address: address.into(), tops: tops.into(), patience };
        let outcome = loop {
            match relay.ask(&request)()? {
                Some(outcome) => break outcome,
                None if cancelled() => bail!("stopped"),
                None => {}
            }
        };
        match outcome {
            Ok(failed) => failures.extend(failed.into_iter().map(FileFailure::sanitised)),
            Err(cause) => return Ok(Err(anyhow!(one_line(&cause)))),
        }
    }
    Ok(Ok(failures))
}

/// Asks a relay which nodes are behind it now, so that a command counts one that was just added.
pub(super) fn list_behind(peer: &PeerHandle, session: &PeerSession) -> Result<()> {
    if session.is_relay {
        let AsJson(behind) = session.source.ask(&ListBehind).wait()?;
        peer.note_behind(behind);
    }
    Ok(())
}

impl Master {
    pub(super) fn scan_for_goal(
        &self,
        tops: &[RelPath],
        on_trouble: OnTrouble,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<ScanGoal> {
        let may_go_on = || {
            if cancelled() {
                bail!("stopped");
            }
            match self.faults.lock().holding.clone() {
                Some(fault) if on_trouble == OnTrouble::Fail => bail!(fault),
                _ => Ok(()),
            }
        };
        let scanned = self.watcher.scan(tops, &may_go_on)?;
        if tops.iter().any(RelPath::is_root) {
            return Ok(ScanGoal { positions: scanned.heads_after, scanned });
        }
        let mut positions = [0; 2];
        for top in tops {
            if self.index.read()?.node_at(top)?.is_none() {
                // The path's delete, if it had one, is somewhere in the journal.
                positions = scanned.heads_after;
            }
            self.each_page(top, |nodes| {
                cover(&mut positions, &nodes);
                Ok(())
            })?;
        }
        Ok(ScanGoal { positions, scanned })
    }

    /// Blocks until the subordinate is connected and has reached the positions. Returns `None` if a reload removes it.
    pub(super) fn reach(
        &self,
        peer: &Arc<PeerHandle>,
        positions: [u64; 2],
        on_trouble: OnTrouble,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Option<Arc<PeerSession>>> {
        loop {
            if cancelled() {
                bail!("stopped");
            }
            if self.has_stopped() {
                return Err(self.watcher.why_stopped());
            }
            if !self.peers().iter().any(|listed| Arc::ptr_eq(listed, peer)) {
                return Ok(None);
            }
            let mut state = peer.state.lock();
            if let Some(session) = &state.session
                && Lane::ALL.iter().all(|&lane| state.delivery.positions[lane] >= positions[lane])
                && !session.source.has_ended()
            {
                return Ok(Some(session.clone()));
            }
            if let Some(trouble) = state.trouble()
                && on_trouble == OnTrouble::Fail
            {
                bail!("subordinate {}: {trouble}", peer.address);
            }
            peer.changed.wait_for(&mut state, CLIENT_PATIENCE);
        }
    }

    /// Works like `reach`. A member behind a relay is reached once each relay on the way has passed `tops` on.
    pub(in crate::replication::master) fn reach_member(
        &self,
        member: Member,
        positions: [u64; 2],
        tops: &[RelPath],
        patience: Patience,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Option<Reached>> {
        let Some(session) = self.reach(&member.peer, positions, patience.into(), cancelled)? else { return Ok(None) };
        for (depth, address) in member.route.iter().enumerate() {
            let relay = Line { source: &session.source, route: &member.route[..depth] };
            await_behind(relay, address, tops, patience, cancelled)??;
        }
        list_behind(&member.peer, &session)?;
        Ok(Some(Reached { member, session }))
    }

    /// Waits out the first attempts to connect, in which the subordinates tell their names.
    pub(super) fn voters(&self, quorum: &Quorum, cancelled: &dyn Fn() -> bool) -> Result<Voters> {
        loop {
            match quorum.among(self.members()) {
                Err(error) if error.downcast_ref().is_some_and(|unknown: &UnknownYet| unknown.is_dialling) => {
                    Pace::full_speed(cancelled).sleep(CLIENT_PATIENCE)?;
                }
                voters => return voters,
            }
        }
    }

    /// Delivers what is pending under these paths to every subordinate that is asked and is up. Fails if too few are.
    pub(super) fn deliver(
        &self,
        tops: &[RelPath],
        quorum: &Quorum,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Attendance> {
        let goal = self.scan_for_goal(tops, OnTrouble::Fail, cancelled)?;
        let mut attendance = Attendance { reached: Vec::new(), needed: 0, excuses: Vec::new() };
        let mut asked = Vec::new();
        // A relay that is reached may turn out to have further nodes behind it.
        loop {
            let Voters { members, needed } = self.voters(quorum, cancelled)?;
            attendance.needed = needed;
            let unasked: Vec<_> = members.into_iter().filter(|member| !asked.contains(member)).collect();
            if attendance.reached.len() + unasked.len() < needed {
                bail!(attendance.excuses.join("; "));
            }
            let Some(member) = unasked.into_iter().next() else { return Ok(attendance) };
            asked.push(member.clone());
            match self.reach_member(member.clone(), goal.positions, tops, Patience::None, cancelled) {
                Ok(Some(reached)) => attendance.reached.push(reached),
                Ok(None) => attendance.excuses.push(format!("subordinate {member}: a reload removed it")),
                Err(error) => attendance.excuses.push(format!("{error:#}")),
            }
        }
    }

    /// Returns, for each node, a comparison for each of `reached`.
    pub(super) fn compare_all(
        &self,
        reached: &[Reached],
        nodes: &[IndexNode],
        pace: &Pace<'_>,
    ) -> Result<Vec<Vec<Comparison>>> {
        let sources: Vec<_> = reached.iter().map(Reached::line).collect();
        let subjects: Vec<_> = nodes.iter().map(Subject::whole).collect();
        compare(&self.tree, &sources, &subjects, pace)
    }

    /// Reports each path that is not replicated at all, or not yet, or could not be scanned.
    pub(super) fn report_unscanned(&self, tops: &[RelPath], client: &dyn Client) -> Result<()> {
        for path in self.unfinished.open_paths().iter().filter(|path| tops.iter().any(|top| path.is_within(top))) {
            let note = Finding::note(path, "left out: it is one of WHOLE_FILES, and its writer has not closed it");
            client.report(Finding { is_failure: tops.contains(path), ..note });
        }
        for top in tops.iter().filter(|top| !top.is_root() && !self.unfinished.is_open(top)) {
            if self.index.read()?.node_at(top)?.is_none() {
                client.report(Finding::failed(top, self.why_not_indexed(top)));
            }
        }
        let faults = self.faults.lock().all.clone();
        for fault in faults {
            if tops.iter().any(|top| fault.path.is_within(top) || top.is_within(&fault.path)) {
                client.report(Finding::failed(&fault.path, fault.to_string()));
            }
        }
        Ok(())
    }

    fn why_not_indexed(&self, path: &RelPath) -> String {
        match self.tree.stat(path) {
            Ok(None) => "there is no such file in DATA_DIR".into(),
            Ok(Some(found)) if found.kind == Kind::Special => "FIFOs, sockets and devices are not replicated".into(),
            Ok(Some(_)) => "it is excluded".into(),
            Err(error) => error.to_string(),
        }
    }
}
