//! `pts wait`: returns once paths, as they were at the call, are verified and durable everywhere.
//! This module waits on a thread for each subordinate.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;

use super::finding::{Client, Finding};
use super::reach::{OnTrouble, ScanGoal};
use crate::engine::source::Asked;
use crate::replication::master::compare::Pace;
use crate::replication::master::decisions::delivery::FileFailure;
use crate::replication::master::decisions::doubts::Remedy;
use crate::replication::master::decisions::index::{IndexNode, ReadIndex};
use crate::replication::master::doubts::{OldBytes, Settler, repair};
use crate::replication::master::peer::{PeerHandle, PeerSession};
use crate::replication::master::shared::Master;
use crate::replication::requests::Audit;
use crate::store::{FileSystem, Tree, writers};
use crate::wire::RelPath;
use crate::wire::control::Lane;

/// An error is put down to the session if that ends within this time.
const SESSION_END_PATIENCE: Duration = Duration::from_secs(1);

/// An audit that runs beside the master's scan.
struct EarlyAudit {
    session: Arc<PeerSession>,
    /// How far the subordinate was when it was asked.
    positions: [u64; 2],
    doubts: Asked<Audit>,
}

/// What one command waits for.
struct Awaited<'a> {
    tops: &'a [RelPath],
    goal: &'a ScanGoal,
    early_audits: &'a Mutex<Vec<EarlyAudit>>,
}

impl Master {
    pub fn wait(&self, tops: &[RelPath], client: &dyn Client) -> Result<String> {
        let mut early_audits = self.start_audits(tops)?;
        let goal = self.scan_for_goal(tops, OnTrouble::Wait, &|| client.has_left())?;
        self.report_unscanned(tops, client)?;
        // An audit vouches only for a subordinate that has had nothing to receive since.
        early_audits.retain(|audit| Lane::ALL.iter().all(|&lane| audit.positions[lane] >= goal.positions[lane]));
        let early_audits = Mutex::new(early_audits);
        let mut done: Vec<Arc<PeerHandle>> = Vec::new();
        // A reload may add subordinates meanwhile.
        loop {
            let mut peers = self.peers();
            peers.retain(|peer| !done.iter().any(|other| Arc::ptr_eq(peer, other)));
            if peers.is_empty() {
                break;
            }
            self.wait_on_all(&peers, &Awaited { tops, goal: &goal, early_audits: &early_audits }, client)?;
            done.extend(peers);
        }
        if self.has_stopped() {
            return Err(self.watcher.why_stopped());
        }
        let last_due = goal.positions[Lane::Ordered].max(goal.positions[Lane::Urgent]);
        for path in self.unsent.vanished_between(goal.scanned.last_before, last_due, tops) {
            client.report(Finding::failed(&path, "it vanished before it could be sent"));
        }
        let torn = self.torn_files().into_iter().filter(|path| tops.iter().any(|top| path.is_within(top)));
        let remark = |path| format!("{path} has all that was written before now, and is not yet consistent");
        Ok(torn.map(remark).collect::<Vec<_>>().join("\n"))
    }

    /// Has each subordinate that seems to have everything look at its disk, while the master looks at its own.
    fn start_audits(&self, tops: &[RelPath]) -> Result<Vec<EarlyAudit>> {
        let [top] = tops else { return Ok(Vec::new()) };
        let counters = self.index.read()?.counters();
        let start = |peer: Arc<PeerHandle>| {
            let positions = peer.positions();
            let session = peer.state.lock().session.clone().filter(|_| counters.is_delivered(positions))?;
            Some(EarlyAudit { doubts: session.source.ask(&Audit(top.clone())), session, positions })
        };
        Ok(self.peers().into_iter().filter_map(start).collect())
    }

    fn wait_on_all(&self, peers: &[Arc<PeerHandle>], awaited: &Awaited<'_>, client: &dyn Client) -> Result<()> {
        std::thread::scope(|scope| {
            let waits: Vec<_> = peers.iter().map(|peer| scope.spawn(|| self.wait_on(peer, awaited, client))).collect();
            for wait in waits {
                wait.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            Ok(())
        })
    }

    fn wait_on(&self, peer: &Arc<PeerHandle>, awaited: &Awaited<'_>, client: &dyn Client) -> Result<()> {
        let cancelled = || client.has_left();
        while let Some(session) = self.reach(peer, awaited.goal.positions, OnTrouble::Wait, &cancelled)? {
            match confirm(Settler { master: self, peer, session: &session }, awaited, &cancelled) {
                Ok(failures) => {
                    for FileFailure { path, cause } in failures {
                        client.report(Finding::failed(&path, cause).on(peer));
                    }
                    break;
                }
                // The next session starts over, perhaps from a replica that was wiped.
                Err(_) if ends_soon(&session) => {}
                Err(error) => return Err(error.context(format!("subordinate {}", peer.address))),
            }
        }
        Ok(())
    }
}

fn ends_soon(session: &PeerSession) -> bool {
    Pace::full_speed(&|| session.source.has_ended()).sleep(SESSION_END_PATIENCE).is_err()
}

/// Whether someone may be writing to the file through a mapping that leaves its times unchanged.
fn may_change_unseen(tree: &Tree, node: &IndexNode) -> bool {
    tree.open_file(&node.path).is_ok_and(|(file, _)| {
        !writers::times_show_every_mapping(FileSystem::of(&file)) && writers::has_writer(&file) != Some(false)
    })
}

/// Has the subordinate look at its disk, then settles every doubt about these paths.
fn confirm(
    settler: Settler<'_>,
    &Awaited { tops, goal, early_audits }: &Awaited<'_>,
    cancelled: &dyn Fn() -> bool,
) -> Result<Vec<FileFailure>> {
    let Settler { master, session, .. } = settler;
    session.protect_top(&master.tree)?;
    let rules = master.rules();
    let needs_rereading = |node: &IndexNode| !rules.append_only.matches(node.path.as_path(), false);
    let is_due = |node: &IndexNode, remedy| remedy == Remedy::Resend || needs_rereading(node);
    let mut failures = Vec::new();
    for top in tops {
        let early = early_audits.lock().extract_if(.., |audit| std::ptr::eq(&*audit.session, session)).next();
        let doubts = early.map_or_else(|| session.source.ask(&Audit(top.clone())), |audit| audit.doubts).wait()?;
        settler.settle(top, doubts, &Pace::full_speed(cancelled), is_due, |failure| failures.push(failure))?;
        if goal.scanned.has_untimed_writes {
            master.each_page(top, |mut nodes| {
                nodes.retain(|node| needs_rereading(node) && may_change_unseen(&master.tree, node));
                failures.extend(repair(session, &nodes, OldBytes::MayBeReplaced)?);
                Ok(())
            })?;
        }
    }
    Ok(failures)
}
