//! `pts wait`: returns once paths, as they were at the call, are verified and durable on a quorum of subordinates.
//! This module waits on a thread for each member of the tree.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use crossbeam::channel::unbounded;
use parking_lot::Mutex;

use super::finding::{Client, Finding};
use super::quorum::{Quorum, UnknownYet, Voters};
use super::reach::{CLIENT_PATIENCE, OnTrouble, ScanGoal, await_behind, list_behind};
use crate::engine::source::Asked;
use crate::replication::master::compare::Pace;
use crate::replication::master::decisions::doubts::Remedy;
use crate::replication::master::decisions::index::{IndexNode, ReadIndex};
use crate::replication::master::doubts::{OldBytes, Settler, repair};
use crate::replication::master::member::Member;
use crate::replication::master::peer::{PeerHandle, PeerSession};
use crate::replication::master::shared::Master;
use crate::replication::requests::FileFailure;
use crate::replication::requests::{Audit, Patience};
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
struct Awaited {
    tops: Vec<RelPath>,
    goal: ScanGoal,
    early_audits: Mutex<Vec<EarlyAudit>>,
    /// Sessions that are older than the paths. What one of them acknowledges needs no second look.
    witnesses: Vec<Arc<PeerSession>>,
    /// The command has ended, so the threads that still wait may too.
    is_over: AtomicBool,
}

/// The wait on one member.
struct Ballot {
    member: Member,
    /// The files that failed. `None` until the wait has ended.
    outcome: Option<Result<Vec<FileFailure>>>,
}

impl Ballot {
    fn is_in_favour(&self) -> bool {
        matches!(&self.outcome, Some(Ok(failures)) if failures.is_empty())
    }

    fn report(self, client: &dyn Client) -> Result<()> {
        for FileFailure { path, cause } in self.outcome.transpose()?.into_iter().flatten() {
            client.report(Finding::failed(&path, cause).on(&self.member));
        }
        Ok(())
    }
}

impl Master {
    pub fn wait(self: &Arc<Self>, tops: &[RelPath], quorum: &Quorum, client: &dyn Client) -> Result<String> {
        self.wait_with(tops, quorum, Vec::new(), client)
    }

    /// Like `wait`, but fails at once if the subordinate is not receiving.
    pub fn hand_over(self: &Arc<Self>, heir: String, client: &dyn Client) -> Result<String> {
        let quorum = Quorum { count: None, nodes: vec![heir] };
        self.deliver(&[RelPath::ROOT], &quorum, &|| client.has_left())?;
        self.wait(&[RelPath::ROOT], &quorum, client)
    }

    /// `witnesses` are the sessions that were open before the paths existed.
    pub(super) fn wait_with(
        self: &Arc<Self>,
        tops: &[RelPath],
        quorum: &Quorum,
        witnesses: Vec<Arc<PeerSession>>,
        client: &dyn Client,
    ) -> Result<String> {
        let mut early_audits = if witnesses.is_empty() { self.start_audits(tops)? } else { Vec::new() };
        let goal = self.scan_for_goal(tops, OnTrouble::Wait, &|| client.has_left())?;
        self.report_unscanned(tops, client)?;
        // An audit vouches only for a subordinate that has had nothing to receive since.
        early_audits.retain(|audit| Lane::ALL.iter().all(|&lane| audit.positions[lane] >= goal.positions[lane]));
        let early_audits = Mutex::new(early_audits);
        let awaited = Arc::new(Awaited { tops: tops.into(), goal, early_audits, witnesses, is_over: false.into() });
        let polled = self.poll_subordinates(&awaited, quorum, client);
        awaited.is_over.store(true, Relaxed);
        polled?;
        let goal = &awaited.goal;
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

    /// On a relay: waits for one node as `wait` would. The master has reported what is wrong with the paths themselves.
    pub(super) fn confirm_for_master(
        &self,
        peer: &Arc<PeerHandle>,
        tops: Vec<RelPath>,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<FileFailure>> {
        let goal = self.scan_for_goal(&tops, OnTrouble::Wait, cancelled)?;
        let awaited =
            Awaited { tops, goal, early_audits: Mutex::default(), witnesses: Vec::new(), is_over: false.into() };
        let mut failures = self.wait_on(peer, &awaited, cancelled)?;
        let faults = self.faults.lock().all.clone();
        let is_in_the_way = |path: &RelPath| awaited.tops.iter().any(|top| path.is_within(top) || top.is_within(path));
        let faults = faults.into_iter().filter(|fault| is_in_the_way(&fault.path));
        failures.extend(faults.map(|fault| FileFailure { cause: format!("on its relay, {fault}"), path: fault.path }));
        Ok(failures)
    }

    /// Returns once a quorum has the paths, or every member has answered.
    fn poll_subordinates(self: &Arc<Self>, awaited: &Arc<Awaited>, quorum: &Quorum, client: &dyn Client) -> Result<()> {
        let (tell, outcomes) = unbounded();
        let mut ballots: Vec<Ballot> = Vec::new();
        while !client.has_left() {
            if self.has_stopped() {
                return Err(self.watcher.why_stopped());
            }
            // A reload may add or remove members meanwhile.
            let mut members = self.members();
            match quorum.among(members.clone()) {
                Err(error) if error.is::<UnknownYet>() => {}
                Err(error) => return Err(error),
                Ok(Voters { members: voters, needed }) => {
                    // A node is asked once its relays have the paths, even if those have no vote.
                    members.retain(|member| voters.iter().any(|voter| voter == member || member.is_above(voter)));
                    ballots.retain(|ballot| members.contains(&ballot.member));
                    let in_favour =
                        ballots.iter().filter(|ballot| ballot.is_in_favour() && voters.contains(&ballot.member));
                    if in_favour.count() >= needed {
                        return Ok(());
                    }
                    for member in &members {
                        let ballot_of = |member: &Member| ballots.iter().find(|ballot| ballot.member == *member);
                        let mut relays = members.iter().filter(|relay| relay.is_above(member));
                        if ballot_of(member).is_none()
                            && relays.all(|relay| ballot_of(relay).is_some_and(Ballot::is_in_favour))
                        {
                            ballots.push(Ballot { member: member.clone(), outcome: None });
                            let master = self.clone();
                            let member = member.clone();
                            let awaited = awaited.clone();
                            let tell = tell.clone();
                            // The thread is not joined, because its member may hang while the others are enough.
                            let wait = move || tell.send((master.wait_on_member(&member, &awaited), member)).is_ok();
                            std::thread::Builder::new().name("pts-command".into()).spawn(wait)?;
                        }
                    }
                    if ballots.iter().all(|ballot| ballot.outcome.is_some()) {
                        return ballots.into_iter().try_for_each(|ballot| ballot.report(client));
                    }
                }
            }
            if let Ok((outcome, member)) = outcomes.recv_timeout(CLIENT_PATIENCE)
                && let Some(ballot) = ballots.iter_mut().find(|ballot| ballot.member == member)
            {
                ballot.outcome = Some(outcome);
            }
        }
        bail!("stopped")
    }

    fn wait_on_member(&self, member: &Member, awaited: &Awaited) -> Result<Vec<FileFailure>> {
        let cancelled = || awaited.is_over.load(Relaxed);
        let Some((address, route)) = member.route.split_last() else {
            return self.wait_on(&member.peer, awaited, &cancelled);
        };
        let relay = Member { route: route.into(), ..member.clone() };
        let Awaited { goal, tops, .. } = awaited;
        let ask_relay = || {
            // Each relay is reached anew, because one that was wiped meanwhile would have nothing to wait for.
            let relay = self.reach_member(relay.clone(), goal.positions, tops, Patience::UntilDelivered, &cancelled)?;
            let relay = relay.ok_or_else(|| anyhow!("a reload removed the relay"))?;
            let outcome = await_behind(relay.line(), address, tops, Patience::UntilConfirmed, &cancelled)?;
            list_behind(&member.peer, &relay.session).map(|()| outcome)
        };
        loop {
            // A node that is away is not worth a scan on its relay.
            let is_away = self.members().iter().any(|now| now == member && now.has_problem);
            if !is_away && let Ok(outcome) = ask_relay() {
                return outcome;
            }
            Pace::full_speed(&cancelled).sleep(CLIENT_PATIENCE)?;
        }
    }

    fn wait_on(
        &self,
        peer: &Arc<PeerHandle>,
        awaited: &Awaited,
        cancelled: &dyn Fn() -> bool,
    ) -> Result<Vec<FileFailure>> {
        while let Some(session) = self.reach(peer, awaited.goal.positions, OnTrouble::Wait, cancelled)? {
            let is_witness = awaited.witnesses.iter().any(|witness| Arc::ptr_eq(witness, &session));
            let confirmed = if is_witness && peer.state.lock().delivery.has_missed_nothing() {
                Ok(Vec::new())
            } else {
                confirm(Settler { master: self, peer, session: &session }, awaited, cancelled)
            };
            match confirmed.and_then(|failures| list_behind(peer, &session).map(|()| failures)) {
                // The next session starts over, perhaps from a replica that was wiped.
                Err(_) if ends_soon(&session) => {}
                outcome => return outcome.map_err(|error| error.context(format!("subordinate {}", peer.address))),
            }
        }
        bail!("a reload removed the subordinate {}", peer.address)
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
    Awaited { tops, goal, early_audits, .. }: &Awaited,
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
