//! Settles what a subordinate cannot vouch for: files that it lost, that failed, or that grew
//! without their earlier bytes being read again.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use crossbeam::channel::unbounded;

use super::Master;
use super::compare::{Pace, Subject, Verdict, compare};
use super::feeder::{Input, Repair, Reply};
use super::index::{Node, Nodes};
use super::peer::{Peer, Session};
use crate::engine::source::AskError;
use crate::replication::requests::{Audit, ClearDoubts, Doubt, ListDoubts, Reclaim};
use crate::store::writers;
use crate::wire::control::{Action, Lane, Op};
use crate::wire::{RelPath, Timestamp};

const ROUND_EVERY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(5);
const AUDIT_EVERY: Duration = Duration::from_secs(600);
/// A file is not checked again, nor the replica audited, for this many times as long as it took.
const REST_MULTIPLE: u32 = 200;
/// A floor on what a background check is taken to cost, so that a log's checks thin out as it grows.
const ASSUMED_BYTES_PER_SECOND: f64 = 2e9;

pub type Failure = (RelPath, String);

/// Gives each request to the feeder of its lane, and returns the failures once all have finished.
fn carry_out<T>(
    session: &Session,
    requests: impl IntoIterator<Item = T>,
    input: impl Fn(T, Reply) -> (Lane, Input),
) -> Result<Vec<Failure>> {
    let (reply, outcomes) = unbounded();
    let inputs = requests.into_iter().map(|request| input(request, reply.clone()));
    let count = inputs.map(|(lane, input)| drop(session.feeders[lane].send(input))).count();
    drop(reply);
    let outcomes: Vec<_> = outcomes.iter().take(count).collect();
    if outcomes.len() < count {
        bail!(AskError::Disconnected);
    }
    Ok(outcomes.into_iter().flatten().collect())
}

/// Sends these nodes again, and returns those that fail.
pub fn repair<'a>(
    session: &Session,
    nodes: impl IntoIterator<Item = &'a Node>,
    may_replace: bool,
) -> Result<Vec<Failure>> {
    carry_out(session, nodes, |node, reply| {
        (node.lane(), Input::Repair(Repair { node: node.id, path: node.path.clone(), may_replace, reply }))
    })
}

/// Tries again to clear the paths that a delete or a rename could not, and returns those that fail.
fn remove_doomed(master: &Master, session: &Session, doubts: &[Doubt]) -> Result<Vec<Failure>> {
    let index = master.index.read()?;
    let mut ops = Vec::new();
    // Entries go before their directories.
    for Doubt { path, lineage, .. } in doubts.iter().rev().filter(|doubt| doubt.is_doomed) {
        let action = match index.node(*lineage)?.filter(|node| node.gone.is_none()) {
            // It was renamed back.
            Some(node) if node.path == *path => Action::Missed,
            Some(node) => Action::Supersede { by: node.path, lineage: *lineage, may_move: false },
            None => Action::Withdraw { was_watched: false, propagate: master.rules().propagate_deletes },
        };
        ops.push(Op::new(path.clone(), *lineage, action));
    }
    drop(index);
    carry_out(session, ops, |op, reply| (Lane::Ordered, Input::Tidy(op.into(), Some(reply))))
}

/// Goes through the doubts under `top`. `wanted` picks the files to deal with now, and is told whether
/// each is broken or only unchecked. Returns how many doubts there were.
pub fn resolve(
    (master, peer, session): (&Master, &Peer, &Session),
    top: &RelPath,
    pace: &Pace<'_>,
    mut wanted: impl FnMut(&Node, bool) -> bool,
    mut failed: impl FnMut(Failure),
) -> Result<usize> {
    let (mut after, mut count) = (None, 0);
    loop {
        let doubts = session.source.ask(&ListDoubts { top: top.clone(), after }).wait()?;
        after = doubts.last().map(|doubt| doubt.path.clone());
        if after.is_none() {
            return Ok(count);
        }
        count += doubts.len();
        let (mut unchecked, mut broken) = (Vec::new(), Vec::new());
        for doubt in doubts.iter().filter(|doubt| !doubt.is_doomed) {
            match (identify(master, peer, session, doubt)?, doubt.unchecked) {
                (Some(node), Some(stat)) if node.id == doubt.lineage => {
                    unchecked.extend(wanted(&node, false).then_some((node, &doubt.path, stat)))
                }
                (node, _) => broken.extend(node.filter(|node| wanted(node, true))),
            }
        }
        let subjects: Vec<_> = unchecked
            .iter()
            .map(|(node, replica_path, stat)| Subject { node, replica_path, length: stat.size })
            .collect();
        // A file that may change without a trace stays in doubt, so that each `pts wait` reads it again.
        let is_quiet =
            |node: &Node| master.tree.open_file(&node.path).is_ok_and(|(file, now)| writers::is_quiet(&file, &now));
        let were_quiet: Vec<_> = unchecked.iter().map(|(node, ..)| is_quiet(node)).collect();
        let verdicts = compare(&master.tree, &[&session.source], &subjects, pace)?;
        let mut equal = Vec::new();
        for (((node, path, stat), verdict), was_quiet) in unchecked.into_iter().zip(verdicts).zip(were_quiet) {
            match verdict[..] {
                [Verdict::Equal { .. }] => equal.extend(was_quiet.then(|| (path.clone(), stat))),
                _ => broken.push(node),
            }
        }
        if !equal.is_empty() {
            session.source.ask(&ClearDoubts(equal)).wait()?;
        }
        repair(session, &broken, true)?.into_iter().for_each(&mut failed);
        remove_doomed(master, session, &doubts)?.into_iter().for_each(&mut failed);
    }
}

/// The node that a doubt is about. A record that nothing stands behind any more is dropped.
fn identify(master: &Master, peer: &Peer, session: &Session, doubt: &Doubt) -> Result<Option<Node>> {
    let positions = peer.state.lock().positions;
    let index = master.index.read()?;
    let own = index.node(doubt.lineage)?;
    let settled = own.as_ref().is_none_or(|node| node.is_delivered(positions));
    let node =
        own.filter(|node| node.gone.is_none()).map_or_else(|| index.node_at(&doubt.path), |node| Ok(Some(node)))?;
    if settled && node.as_ref().is_none_or(|node| node.path != doubt.path) {
        let forget = Op::new(doubt.path.clone(), doubt.lineage, Action::Forget);
        let _ = session.feeders[Lane::Ordered].send(Input::Tidy(forget.into(), None));
    }
    Ok(node)
}

/// Runs beside a session, and ends with it.
pub fn keep_resolving(master: &Master, peer: &Peer, session: &Session) {
    let pace = Pace { rest: 4, sync: false, cancelled: &|| session.source.has_ended() };
    let mut background =
        Background { next_audit: Instant::now(), resting: HashMap::new(), idle: HashMap::new(), settled_at: None };
    loop {
        if let Err(error) = background.round((master, peer, session), &pace)
            && !session.source.has_ended()
        {
            tracing::warn!("cannot check the replica on {}: {error:#}", peer.address);
        }
        if pace.sleep(ROUND_EVERY).is_err() {
            return;
        }
    }
}

struct Background {
    next_audit: Instant,
    /// Files that were checked or repaired lately, and when that may be done again.
    resting: HashMap<(u64, bool), Instant>,
    /// Files that were checked and have not changed since: their ctime, and when to check again.
    idle: HashMap<u64, (Timestamp, Instant)>,
    /// The peer's activity count when it last had no doubts and nothing to receive.
    settled_at: Option<u64>,
}

impl Background {
    fn round(&mut self, scope @ (master, peer, session): (&Master, &Peer, &Session), pace: &Pace<'_>) -> Result<()> {
        let now = Instant::now();
        session.protect_top(master)?;
        if now >= self.next_audit {
            session.source.ask(&Audit(RelPath::ROOT)).wait()?;
            (self.next_audit, self.settled_at) =
                (Instant::now() + AUDIT_EVERY.max(now.elapsed() * REST_MULTIPLE), None);
        }
        let activity = peer.state.lock().activity;
        if self.settled_at == Some(activity) {
            return Ok(());
        }
        self.resting.retain(|_, until| *until > now);
        self.idle.retain(|_, (_, until)| *until > now);
        let mut broken = HashSet::new();
        let due = |node: &Node, is_broken: bool| {
            let ctime = node.stat.ctime;
            if is_broken {
                broken.insert(node.id);
                peer.state.lock().note_lack(node.id, Timestamp::now(), node.data_bytes());
            } else if self.idle.get(&node.id).is_some_and(|(checked, _)| *checked == ctime) {
                return false;
            }
            let rest = Duration::from_secs_f64(node.stat.size as f64 / ASSUMED_BYTES_PER_SECOND)
                .saturating_mul(REST_MULTIPLE)
                .min(AUDIT_EVERY * 144);
            let rest = if is_broken { rest.clamp(RETRY_AFTER, AUDIT_EVERY) } else { rest };
            let due = !self.resting.contains_key(&(node.id, is_broken));
            if due && rest > ROUND_EVERY {
                self.resting.insert((node.id, is_broken), now + rest);
            }
            if due && !is_broken {
                // The checks of a file that stays open thin out, until it is old enough to be proved quiet.
                self.idle.insert(node.id, (ctime, now + ctime.age().min(writers::WRITTEN_BACK_AFTER)));
            }
            due
        };
        let doubts = resolve(scope, &RelPath::ROOT, pace, due, drop)?;
        // Word that a file has arrived can be lost with a session.
        peer.state.lock().lacks.retain(|node, lack| lack.noted >= now || broken.contains(node));
        let caught_up = !master.is_cold() && peer.state.lock().positions == master.index.read()?.counters.heads;
        if caught_up {
            // A file that keeps failing touches its partial file at each attempt.
            session
                .source
                .ask(&Reclaim { idle: if broken.is_empty() { Duration::ZERO } else { AUDIT_EVERY * 6 } })
                .wait()?;
        }
        self.settled_at = (caught_up && doubts == 0).then_some(activity);
        Ok(())
    }
}
