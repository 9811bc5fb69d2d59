//! `pts wait`: returns once paths, as they were at the call, are verified and durable everywhere.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};

use super::compare::Pace;
use super::doubts::{Failure, repair, resolve};
use super::index::{Node, Nodes};
use super::peer::{Peer, Session};
use super::watcher::Scanned;
use super::{Client, Finding, Master};
use crate::replication::requests::Audit;
use crate::store::{FileSystem, writers};
use crate::wire::control::Lane;
use crate::wire::{Kind, RelPath};

/// How often a waiting command looks whether its client is still there.
const PATIENCE: Duration = Duration::from_millis(250);

/// The journal positions that cover some paths.
pub struct Target {
    pub positions: [u64; 2],
    /// The last position before the paths were scanned.
    last_before: u64,
    has_unstamped_writes: bool,
}

impl Master {
    /// Scans the paths, and returns what a subordinate must reach to have them.
    /// Without `patient`, a fault that holds the scan up is an error.
    pub(super) fn target(&self, tops: &[RelPath], patient: bool, cancelled: &dyn Fn() -> bool) -> Result<Target> {
        let may_go_on = || match self.holding_fault() {
            _ if cancelled() => bail!("stopped"),
            Some(fault) if !patient => bail!(fault),
            _ => Ok(()),
        };
        let scanned = self.watcher.scan(tops, &may_go_on)?;
        let Scanned { last_before, has_unstamped_writes, .. } = scanned;
        if tops.iter().any(RelPath::is_root) {
            return Ok(Target { positions: scanned.heads_after, last_before, has_unstamped_writes });
        }
        let mut positions = [0; 2];
        for top in tops {
            if self.index.read()?.node_at(top)?.is_none() {
                // Its delete, if any, is somewhere in the journal.
                positions = scanned.heads_after;
            }
            self.each_page(top, |nodes| {
                for (node, lane) in nodes.iter().flat_map(|node| Lane::ALL.map(|lane| (node, lane))) {
                    positions[lane] = positions[lane].max(node.touched[lane]);
                }
                Ok(())
            })?;
        }
        Ok(Target { positions, last_before, has_unstamped_writes })
    }

    /// Blocks until the peer is connected and has reached the marks. `None` if it was removed.
    /// Without `patient`, a peer that has a problem is an error.
    pub(super) fn reach(
        &self,
        peer: &Arc<Peer>,
        positions: [u64; 2],
        patient: bool,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Option<Arc<Session>>> {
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
            match (&state.session, state.trouble()) {
                (Some(session), _)
                    if Lane::ALL.iter().all(|&lane| state.positions[lane] >= positions[lane])
                        && !session.source.has_ended() =>
                {
                    return Ok(Some(session.clone()));
                }
                (_, Some(trouble)) if !patient => bail!("subordinate {}: {trouble}", peer.address),
                _ => drop(peer.changed.wait_for(&mut state, PATIENCE)),
            }
        }
    }

    /// Reports each path that is not replicated at all, or could not be scanned.
    pub(super) fn report_unscanned(&self, tops: &[RelPath], client: &dyn Client) -> Result<()> {
        for top in tops.iter().filter(|top| !top.is_root()) {
            if self.index.read()?.node_at(top)?.is_none() {
                let cause = match self.tree.stat(top) {
                    Ok(None) => "there is no such file in DATA_DIR".into(),
                    Ok(Some(found)) if found.kind == Kind::Special => {
                        "FIFOs, sockets and devices are not replicated".into()
                    }
                    Ok(Some(_)) => "it is excluded".into(),
                    Err(error) => error.to_string(),
                };
                client.report(Finding::failed(top, None, cause));
            }
        }
        for (path, cause) in self
            .faults()
            .into_iter()
            .filter(|(path, _)| tops.iter().any(|top| path.is_within(top) || top.is_within(path)))
        {
            client.report(Finding::failed(&path, None, cause));
        }
        Ok(())
    }

    pub fn wait(&self, tops: &[RelPath], client: &dyn Client) -> Result<String> {
        let target = self.target(tops, true, &|| client.has_left())?;
        self.report_unscanned(tops, client)?;
        let mut done: Vec<Arc<Peer>> = Vec::new();
        // A reload may add subordinates meanwhile.
        while let peers = self
            .peers()
            .into_iter()
            .filter(|peer| !done.iter().any(|other| Arc::ptr_eq(peer, other)))
            .collect::<Vec<_>>()
            && !peers.is_empty()
        {
            std::thread::scope(|scope| {
                let waits: Vec<_> =
                    peers.iter().map(|peer| scope.spawn(|| self.wait_on(peer, tops, &target, client))).collect();
                waits
                    .into_iter()
                    .try_for_each(|wait| wait.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            })?;
            done.extend(peers);
        }
        if self.has_stopped() {
            return Err(self.watcher.why_stopped());
        }
        for path in self.vanished_between(target.last_before, target.positions[0].max(target.positions[1]), tops) {
            client.report(Finding::failed(&path, None, "it vanished before it could be sent".into()));
        }
        Ok(String::new())
    }

    fn wait_on(&self, peer: &Arc<Peer>, tops: &[RelPath], target: &Target, client: &dyn Client) -> Result<()> {
        let cancelled = || client.has_left();
        while let Some(session) = self.reach(peer, target.positions, true, &cancelled)? {
            match self.confirm(peer, &session, tops, target, &cancelled) {
                Ok(failures) => {
                    failures
                        .into_iter()
                        .for_each(|(path, cause)| client.report(Finding::failed(&path, Some(peer), cause)));
                    break;
                }
                // The next session starts over, perhaps from a replica that was wiped.
                Err(_)
                    if (Pace { rest: 0, sync: false, cancelled: &|| session.source.has_ended() })
                        .sleep(PATIENCE * 4)
                        .is_err() => {}
                Err(error) => return Err(error.context(format!("subordinate {}", peer.address))),
            }
        }
        Ok(())
    }

    /// Whether someone may be writing to the file through a mapping that leaves no stamp.
    fn may_change_unstamped(&self, node: &Node) -> bool {
        self.tree.open_file(&node.path).is_ok_and(|(file, _)| {
            !writers::stamps_every_mapping(FileSystem::of(&file)) && writers::has_writer(&file) != Some(false)
        })
    }

    /// Has the subordinate look at its disk, then settles every doubt about these paths.
    fn confirm(
        &self,
        peer: &Peer,
        session: &Session,
        tops: &[RelPath],
        target: &Target,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<Failure>> {
        session.protect_top(self)?;
        let (rules, mut failures) = (self.rules(), Vec::new());
        for top in tops {
            session.source.ask(&Audit(top.clone())).wait()?;
            let must_reread =
                |node: &Node, is_broken: bool| is_broken || !rules.append_only.matches(node.path.as_path(), false);
            resolve((self, peer, session), top, &Pace { rest: 0, sync: false, cancelled }, must_reread, |failure| {
                failures.push(failure)
            })?;
            if target.has_unstamped_writes {
                self.each_page(top, |mut nodes| {
                    nodes.retain(|node| must_reread(node, false) && self.may_change_unstamped(node));
                    repair(session, &nodes, true).map(|more| failures.extend(more))
                })?;
            }
        }
        Ok(failures)
    }
}
