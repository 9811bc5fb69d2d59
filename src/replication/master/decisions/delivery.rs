//! What one subordinate has, what it still lacks, and what its lanes wait behind. The record outlives
//! sessions. This module touches nothing.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::Instant;

use super::Moment;
use super::hold::Hold;
use crate::replication::requests::FileFailure;
use crate::session::Finished;
use crate::wire::control::{Action, Halt};
use crate::wire::{RelPath, Timestamp};

/// More files may be failing or lacking than are listed. All are retried.
const MOST_LISTED_FILES: usize = 1000;

/// What an operation stood for in the journal.
#[derive(Clone, Copy, Default)]
pub struct Debt {
    pub bytes: u64,
    /// `None` for an operation that stands for no entry.
    pub seen_at: Option<Timestamp>,
}

/// A file that the journal has moved past, and that the subordinate still lacks.
pub struct Lack {
    /// When the oldest change that the subordinate lacks was seen.
    pub since: Timestamp,
    pub bytes: u64,
    noted_at: Instant,
}

/// Something to log, which is given once and not again while it lasts.
pub enum DeliveryWarning {
    Held(Halt),
    PassedOver { cause: String },
}

#[derive(Default)]
pub struct DeliveryState {
    /// How far each lane is durable.
    pub positions: [u64; 2],
    /// What the journal's byte counter would read if nothing were owed.
    pub paid_bytes: u64,
    /// What each lane waits behind.
    pub holds: [Option<Hold>; 2],
    /// The files that count in the lag, by node. A file can be lacking without an error, as when it was
    /// rewritten before its turn, and stays so across sessions.
    pub lacks: HashMap<u64, Lack>,
    /// The errors of this session, by node. They have a list of their own, so that lacks cannot crowd them out.
    pub failures: BTreeMap<u64, FileFailure>,
    /// The files whose latest version went out torn, by node.
    pub torn: BTreeMap<u64, RelPath>,
    /// Counts batches of finished operations, so that others can tell whether anything happened.
    pub activity: u64,
    warnings: VecDeque<DeliveryWarning>,
}

impl DeliveryState {
    pub fn halts(&self) -> impl Iterator<Item = &Halt> {
        self.holds.iter().flatten().map(|hold| &hold.halt)
    }

    /// Whether the subordinate has every change up to its positions.
    pub fn has_missed_nothing(&self) -> bool {
        self.lacks.is_empty() && self.failures.is_empty()
    }

    pub fn handle_session_start(&mut self) {
        self.failures.clear();
    }

    /// Holds the lane whose fault ended a session.
    pub fn handle_session_halt(&mut self, halt: Halt, now: Instant) {
        let earlier = self.holds[halt.lane].as_ref();
        self.set_hold(Hold::after_session(halt, earlier, now));
    }

    pub fn set_hold(&mut self, hold: Hold) {
        let held = &mut self.holds[hold.halt.lane];
        if held.as_ref().is_none_or(|earlier| earlier.halt.cause != hold.halt.cause) {
            self.warnings.push_back(DeliveryWarning::Held(hold.halt.clone()));
        }
        *held = Some(hold);
    }

    /// Notes what became of one operation, apart from its position.
    pub fn note_outcome(&mut self, Finished { op, fault, .. }: &Finished, debt: Debt, now: Moment) {
        self.paid_bytes = self.paid_bytes.wrapping_add(debt.bytes);
        if fault.is_some() || op.action == Action::Missed {
            self.note_lack(op.lineage, debt.seen_at.unwrap_or(now.wall), debt.bytes, now.instant);
        }
        let settles_file =
            !matches!(op.action, Action::Nothing | Action::Expect | Action::Missed | Action::Rename { .. });
        match &op.action {
            _ if fault.is_some() => {}
            Action::File(offer) if offer.is_torn() => _ = self.torn.insert(op.lineage, op.path.clone()),
            Action::Append { .. } | Action::Nothing | Action::Missed => {}
            Action::Rename { .. } | Action::Expect => {
                _ = self.torn.get_mut(&op.lineage).map(|path| path.clone_from(&op.path))
            }
            _ => _ = self.torn.remove(&op.lineage),
        }
        if let Some(cause) = fault {
            self.note_failure(op.lineage, FileFailure { path: op.path.clone(), cause: cause.clone() });
        } else if settles_file {
            self.failures.remove(&op.lineage);
            self.lacks.remove(&op.lineage);
        }
    }

    fn note_failure(&mut self, node: u64, failure: FileFailure) {
        if !self.failures.contains_key(&node) {
            if self.failures.len() >= MOST_LISTED_FILES {
                return;
            }
            self.warnings.push_back(DeliveryWarning::PassedOver { cause: failure.cause.clone() });
        }
        self.failures.insert(node, failure);
    }

    pub fn note_lack(&mut self, node: u64, since: Timestamp, bytes: u64, now: Instant) {
        if self.lacks.len() < MOST_LISTED_FILES || self.lacks.contains_key(&node) {
            let lack = self.lacks.entry(node).or_insert(Lack { since, bytes, noted_at: now });
            lack.bytes = lack.bytes.max(bytes);
            lack.noted_at = now;
        }
    }

    /// Forgets the lacks that a round of checks did not find among the `broken` nodes, because word that a file
    /// has arrived can be lost with a session.
    pub fn forget_lacks_except(&mut self, broken: &HashSet<u64>, round_started_at: Instant) {
        self.lacks.retain(|node, lack| lack.noted_at >= round_started_at || broken.contains(node));
    }

    pub fn poll_warning(&mut self) -> Option<DeliveryWarning> {
        self.warnings.pop_front()
    }
}
