//! What to do about a file for which a subordinate cannot vouch, and how often.
//! This module touches only the index that it is given.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::index::{IndexNode, ReadIndex};
use super::{Moment, Rules};
use crate::replication::requests::Doubt;
use crate::store::writers::WRITTEN_BACK_AFTER;
use crate::wire::Timestamp;
use crate::wire::control::{Action, Op};

pub const ROUND_EVERY: Duration = Duration::from_secs(2);
/// A hook that fails can leave a doubt while nothing is being sent.
const MOST_SKIPPED_ROUNDS: u32 = 2;
const RETRY_AFTER: Duration = Duration::from_secs(5);
const AUDIT_EVERY: Duration = Duration::from_secs(600);
const LONGEST_REST: Duration = Duration::from_secs(24 * 3600);
/// A file is not checked again, nor the replica audited, for this many times as long as that took.
const REST_MULTIPLE: u32 = 200;
/// A log that keeps growing is reread when it has doubled, and otherwise at this rate. So its checks cost about as
/// much as its appends.
const GROWING_BYTES_PER_SECOND: f64 = 10e3;
/// A floor on what a background check is taken to cost, so that a file's checks thin out as it grows.
const ASSUMED_BYTES_PER_SECOND: f64 = 2e9;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Remedy {
    /// The replica is as it was written, and needs only to be compared with the master's file.
    Compare,
    /// The replica is missing, or is not of this node.
    Resend,
}

/// What a doubt turns out to be about.
pub struct DoubtSubject {
    /// The node that the subordinate should have, if there is one.
    pub node: Option<IndexNode>,
    /// The operation that drops the subordinate's record, if nothing stands behind that record any more.
    pub forget: Option<Op>,
}

/// `positions` must have been read before the index was, so that they are not ahead of it.
pub fn identify(index: &dyn ReadIndex, positions: [u64; 2], doubt: &Doubt) -> Result<DoubtSubject> {
    let is_settled = index.node(doubt.lineage)?.is_none_or(|own| own.is_delivered(positions));
    let node = index.node_or_successor(doubt.lineage, &doubt.path)?;
    let is_obsolete = is_settled && node.as_ref().is_none_or(|node| node.path != doubt.path);
    let forget = is_obsolete.then(|| Op::new(doubt.path.clone(), doubt.lineage, Action::Forget));
    Ok(DoubtSubject { node, forget })
}

/// The operation that tries again to clear a path which a delete or a rename could not.
pub fn clear_doomed(index: &dyn ReadIndex, rules: &Rules, doubt: &Doubt) -> Result<Op> {
    let action = match index.live_node(doubt.lineage)? {
        // The file was renamed back.
        Some(node) if node.path == doubt.path => Action::Missed,
        Some(node) => Action::Supersede { by: node.path, lineage: doubt.lineage, may_move: false },
        None => Action::Withdraw { was_watched: false, propagate: rules.propagate_deletes },
    };
    Ok(Op::new(doubt.path.clone(), doubt.lineage, action))
}

/// A file that was compared, and need not be again while it stays as it was.
struct ComparedFile {
    ctime: Timestamp,
    until: Instant,
}

/// Paces the background checks of one session.
pub struct CheckSchedule {
    next_audit: Instant,
    /// For each node and remedy that was applied lately, when that may be done again.
    resting: HashMap<(u64, Remedy), Instant>,
    compared: HashMap<u64, ComparedFile>,
    /// For each file that was compared lately, its size then, and until when its growth alone is no reason to do so again.
    growing: HashMap<u64, (u64, Instant)>,
    /// The subordinate's activity count when it last had no doubts and nothing to receive.
    settled_at: Option<u64>,
    skipped_rounds: u32,
}

impl CheckSchedule {
    pub fn new(now: Instant) -> Self {
        Self {
            next_audit: now,
            resting: HashMap::new(),
            compared: HashMap::new(),
            growing: HashMap::new(),
            settled_at: None,
            skipped_rounds: 0,
        }
    }

    pub fn is_audit_due(&self, now: Instant) -> bool {
        now >= self.next_audit
    }

    pub fn handle_audit(&mut self, started_at: Instant, now: Instant) {
        self.next_audit = now + AUDIT_EVERY.max(now.saturating_duration_since(started_at) * REST_MULTIPLE);
        self.settled_at = None;
    }

    /// Returns whether to go through the doubts, which is seldom needed if nothing has happened since there were none.
    pub fn poll_round(&mut self, activity: u64, now: Instant) -> bool {
        if self.settled_at == Some(activity) && self.skipped_rounds < MOST_SKIPPED_ROUNDS {
            self.skipped_rounds += 1;
            return false;
        }
        self.skipped_rounds = 0;
        self.resting.retain(|_, until| *until > now);
        self.compared.retain(|_, file| file.until > now);
        self.growing.retain(|_, (_, until)| *until > now);
        true
    }

    /// Returns whether to apply the remedy now. If so, the node rests afterwards.
    pub fn poll_remedy(&mut self, node: &IndexNode, remedy: Remedy, is_append_only: bool, now: Moment) -> bool {
        let ctime = node.stat.ctime;
        let is_unchanged = self.compared.get(&node.id).is_some_and(|file| file.ctime == ctime);
        if (remedy == Remedy::Compare && is_unchanged) || self.resting.contains_key(&(node.id, remedy)) {
            return false;
        }
        let is_growing = |(size, _): &(u64, Instant)| (size + 1..size.saturating_mul(2)).contains(&node.stat.size);
        let may_wait = is_append_only || now.age_of(ctime) < WRITTEN_BACK_AFTER;
        if remedy == Remedy::Compare && may_wait && self.growing.get(&node.id).is_some_and(is_growing) {
            return false;
        }
        let cost = Duration::from_secs_f64(node.stat.size as f64 / ASSUMED_BYTES_PER_SECOND);
        let rest = match remedy {
            Remedy::Compare => cost.saturating_mul(REST_MULTIPLE).min(LONGEST_REST),
            Remedy::Resend => cost.saturating_mul(REST_MULTIPLE).clamp(RETRY_AFTER, AUDIT_EVERY),
        };
        if rest > ROUND_EVERY {
            self.resting.insert((node.id, remedy), now.instant + rest);
        }
        if remedy == Remedy::Compare {
            // The checks of a file that stays open thin out, until it is old enough to be proved quiet.
            let until = now.instant + now.age_of(ctime).min(WRITTEN_BACK_AFTER);
            self.compared.insert(node.id, ComparedFile { ctime, until });
            let rest = Duration::from_secs_f64(node.stat.size as f64 / GROWING_BYTES_PER_SECOND).min(LONGEST_REST);
            self.growing.insert(node.id, (node.stat.size, now.instant + rest));
        }
        true
    }

    /// `settled_at` is the activity count at the round's start, if the round found no doubts and nothing to send.
    pub fn handle_round_end(&mut self, settled_at: Option<u64>) {
        self.settled_at = settled_at;
    }
}
