//! The feeder's state machine: how far a lane has been offered, and what its next entry waits for.
//! This module touches only the view and the port that it is given.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::copies;
use super::describe::{Described, Describer, DueBytes, DueChange, UpcomingFile};
use super::merge::{Gathering, MergedEntry, gather_appends, next_merged};
use super::port::{DueOperation, FeederPort, IndexView};
use super::siblings::Siblings;
use super::translate::Translator;
use crate::replication::master::decisions::Moment;
use crate::replication::master::decisions::delivery::{Debt, DeliveryState};
use crate::replication::master::decisions::hold::{Clearance, Hold, LOOK_EVERY};
use crate::replication::master::decisions::index::{Change, EntryKey, JournalEntry, ReadIndex};
use crate::replication::requests::FileFailure;
use crate::session::Finished;
use crate::wire::control::{Action, BRIEF_PER_PLACE, Halt, Lane, MOST_OUTSTANDING, Op};
use crate::wire::{CHUNK_BYTES, Kind, RelPath, Timestamp};

const OPERATIONS_PER_BATCH: usize = 256;
/// With this many of one file's appends or snapshots under way, the next waits and gathers more bytes.
const MOST_CHANGES_IN_FLIGHT: u32 = 16;

/// Sends a file again. `reply` is handed back with the outcome.
pub struct Repair<R> {
    pub node: u64,
    pub path: RelPath,
    /// The subordinate may overwrite its bytes, rather than keep them aside.
    pub may_replace: bool,
    pub reply: R,
}

/// A repair that waits for the cursor to reach `position`, at which its path is right.
struct ParkedRepair<R> {
    repair: Repair<R>,
    position: u64,
    /// The file's size at that position. Later appends keep their own places in the order.
    size: u64,
}

/// Work outside the journal's order.
pub enum Errand<R> {
    Repair(Repair<R>),
    /// An operation on a path that the master does not have.
    Tidy {
        op: Box<Op>,
        reply: Option<R>,
    },
}

/// Why an operation was offered.
enum Motive<R> {
    Journal(Debt),
    Repair(Repair<R>),
    Tidy(Option<R>),
    Ahead,
}

/// An operation that was offered and has not finished.
struct Outstanding<R> {
    motive: Motive<R>,
    weight: usize,
    /// The node whose bytes the operation carries.
    carries: Option<u64>,
    /// The path of a file that is large enough to use its partial file.
    stages: Option<RelPath>,
}

/// The next operations to submit.
pub struct FeedBatch<B> {
    pub operations: Vec<DueOperation<B>>,
    /// The file on the master at which the batch had to stop.
    halt: Option<Halt>,
    has_more: bool,
}

impl<B> FeedBatch<B> {
    /// Whether the batch was cut short, so that another may follow at once.
    pub fn is_full(&self) -> bool {
        self.has_more || self.operations.len() >= OPERATIONS_PER_BATCH
    }
}

/// Reads one lane of the journal for one session. `R` is the caller's way to reply to an errand.
///
/// After each input, and when the journal grows or the other lane advances, the caller asks `poll_clearance`.
/// If the lane may go, the caller takes `poll_batch`, shows it to `handle_batch`, and submits its operations.
pub struct Feeder<R> {
    lane: Lane,
    /// How many places the outstanding operations may take.
    window: usize,
    /// Entries up to here have been offered.
    cursor: u64,
    translator: Translator,
    siblings: Siblings,
    gathering: Gathering,
    outstanding: VecDeque<Outstanding<R>>,
    /// In brief appends, of which several share a place.
    outstanding_weight: usize,
    /// For each node, how many outstanding operations carry its bytes.
    in_flight: HashMap<u64, u32>,
    /// How often the lane has looked at the copy that it waits for.
    copy_looks: u32,
    /// For each copy that was put off, the node that has its bytes.
    originals: HashMap<u64, u64>,
    errands: VecDeque<Errand<R>>,
    /// By position.
    parked: BTreeMap<u64, Vec<ParkedRepair<R>>>,
    replies: VecDeque<(R, Option<FileFailure>)>,
    /// The lane is held, and one operation may try to get past the fault.
    is_on_trial: bool,
}

impl<R> Feeder<R> {
    /// `position` is how far the subordinate has the lane.
    pub fn new(lane: Lane, window: usize, position: u64) -> Self {
        Self {
            lane,
            window,
            cursor: position,
            translator: Translator::default(),
            siblings: Siblings::default(),
            gathering: Gathering { appends: VecDeque::new(), through: 0 },
            outstanding: VecDeque::new(),
            outstanding_weight: 0,
            in_flight: HashMap::new(),
            copy_looks: 0,
            originals: HashMap::new(),
            errands: VecDeque::new(),
            parked: BTreeMap::new(),
            replies: VecDeque::new(),
            is_on_trial: false,
        }
    }

    pub fn handle_errand(&mut self, errand: Errand<R>) {
        self.errands.push_back(errand);
    }

    /// Returns an errand's reply, with the failure if the errand failed.
    pub fn poll_reply(&mut self) -> Option<(R, Option<FileFailure>)> {
        self.replies.pop_front()
    }

    /// How long the caller may wait for an input. `None` is for ever.
    pub fn poll_timeout(&self, delivery: &DeliveryState) -> Option<Duration> {
        delivery.holds[self.lane].is_some().then_some(LOOK_EVERY)
    }

    pub fn poll_clearance(&mut self, delivery: &mut DeliveryState, now: Instant) -> Clearance {
        let Some(hold) = &mut delivery.holds[self.lane] else { return Clearance::Go };
        if !self.outstanding.is_empty() {
            return Clearance::Wait;
        }
        let clearance = hold.poll_clearance(now);
        self.is_on_trial = matches!(clearance, Clearance::Go);
        clearance
    }

    /// Call when the subordinate has answered an inquiry by saying that its fault is over. The lane may then go.
    pub fn handle_fault_over(&mut self) {
        self.is_on_trial = true;
    }

    fn end_trial(&mut self, delivery: &mut DeliveryState) {
        if std::mem::take(&mut self.is_on_trial) {
            delivery.holds[self.lane] = None;
        }
    }

    pub fn poll_batch<P: FeederPort>(&mut self, view: IndexView<'_>, port: &mut P) -> Result<FeedBatch<P::Bytes>> {
        let mut batch = FeedBatch { operations: Vec::new(), halt: None, has_more: false };
        while self.has_room(&batch)
            && let Some(errand) = self.errands.pop_front()
        {
            match errand {
                Errand::Repair(repair) => self.park(view.index, repair)?,
                Errand::Tidy { op, reply } => self.offer(&mut batch, DueOperation::plain(*op), Motive::Tidy(reply)),
            }
        }
        let mut siblings = std::mem::take(&mut self.siblings);
        let followed = self.follow_journal(&mut Describer::new(view, port, &mut siblings), &mut batch);
        self.siblings = siblings;
        followed.map(|()| batch)
    }

    /// Whether bytes of an unfinished file may join the batch. They wait while an earlier version has the partial file.
    pub fn may_send_ahead<B>(&self, batch: &FeedBatch<B>, path: &RelPath) -> bool {
        self.has_room(batch)
            && !self.changes_hold(batch)
            && self.outstanding.iter().all(|outstanding| outstanding.stages.as_ref() != Some(path))
    }

    pub fn send_ahead<B>(&mut self, batch: &mut FeedBatch<B>, op: Op, bytes: B) {
        let outgoing = DueOperation { bytes: Some(bytes), holds_lane: false, ..DueOperation::plain(op) };
        self.offer(batch, outgoing, Motive::Ahead);
    }

    /// Whether `handle_batch` has anything to do, which it seldom has.
    pub fn changes_hold<B>(&self, batch: &FeedBatch<B>) -> bool {
        batch.halt.is_some() || self.is_on_trial
    }

    /// Sets or lifts the lane's hold. The step is apart from `poll_batch`, so that nobody waits for
    /// `delivery` while files are opened.
    pub fn handle_batch<B>(&mut self, batch: &FeedBatch<B>, delivery: &mut DeliveryState, now: Instant) {
        if let Some(halt) = &batch.halt {
            self.is_on_trial = false;
            delivery.set_hold(Hold::on_master(halt.clone(), now));
        } else if batch.operations.is_empty() {
            // Nothing is left that the fault could stop.
            self.end_trial(delivery);
        }
    }

    fn has_room<B>(&self, batch: &FeedBatch<B>) -> bool {
        self.free_places() > 0 && !batch.is_full()
    }

    fn free_places(&self) -> usize {
        let window = if self.is_on_trial { 1 } else { self.window };
        let free = window.saturating_sub(self.outstanding_weight.div_ceil(BRIEF_PER_PLACE));
        free.min(MOST_OUTSTANDING - self.outstanding.len())
    }

    fn offer<B>(&mut self, batch: &mut FeedBatch<B>, outgoing: DueOperation<B>, motive: Motive<R>) {
        let carries = outgoing.bytes.is_some().then_some(outgoing.op.lineage);
        if let Some(node) = carries {
            *self.in_flight.entry(node).or_default() += 1;
        }
        let weight = outgoing.op.weight() * if outgoing.op.action.is_brief() { 1 } else { BRIEF_PER_PLACE };
        self.outstanding_weight += weight;
        let is_large = matches!(&outgoing.op.action, Action::File(offer) if offer.size_now > CHUNK_BYTES);
        let stages = is_large.then(|| outgoing.op.path.clone());
        self.outstanding.push_back(Outstanding { motive, weight, carries, stages });
        batch.operations.push(outgoing);
    }

    fn offer_at<B>(&mut self, batch: &mut FeedBatch<B>, position: u64, mut outgoing: DueOperation<B>, debt: Debt) {
        assert!(position > self.cursor, "a lane's positions only rise");
        self.cursor = position;
        outgoing.op.position = position;
        self.offer(batch, outgoing, Motive::Journal(debt));
    }

    fn follow_journal<P: FeederPort>(
        &mut self,
        describer: &mut Describer<'_, P>,
        batch: &mut FeedBatch<P::Bytes>,
    ) -> Result<()> {
        let view = describer.view;
        let counters = view.index.counters();
        let head = counters.heads[self.lane];
        let is_behind = head.saturating_sub(self.cursor) > self.window.min(OPERATIONS_PER_BATCH) as u64;
        if is_behind && self.cursor >= self.gathering.through {
            let entries = view.index.entries_after(self.lane, self.cursor)?;
            self.gathering = gather_appends(entries, head, view.positions[self.lane.other()])?;
        }
        if !self.gathering.appends.is_empty() {
            self.offer_gathered(describer, batch)?;
            batch.has_more = self.gathering.appends.is_empty();
            return Ok(());
        }
        let mut entries = view.index.entries_after(self.lane, self.cursor)?.peekable();
        let mut described_through = self.cursor;
        while self.has_room(batch) {
            if self.cursor >= described_through && self.parked.is_empty() {
                described_through = self.describe_ahead(describer, OPERATIONS_PER_BATCH - batch.operations.len())?;
            }
            let next_position = match entries.peek() {
                Some(Ok((position, _))) => *position,
                _ => counters.last + 1,
            };
            if let Some(repair) = self.take_repair_before(next_position) {
                self.offer_repair(describer, batch, repair)?;
                continue;
            }
            let Some(MergedEntry { position, entry, debt }) = next_merged(&mut entries)? else {
                // The last entries were trimmed away.
                if self.cursor < head {
                    self.offer_at(batch, head, DueOperation::nothing(0), Debt::default());
                }
                break;
            };
            let key = EntryKey { lane: self.lane, position };
            if self.waits_for_own_file(describer.port, &entry, position, entries.peek().is_none())
                || self.waits_for_other_lane(view, &entry)?
                || self.waits_for_copy(describer, batch, position, &entry)?
                || (position == head && !describer.port.claim_for_sending(key))
            {
                break;
            }
            match self.translator.translate(describer, key, &entry)? {
                Described::Ready(outgoing) => self.offer_at(batch, position, outgoing, debt),
                Described::Unavailable(error) => {
                    batch.halt = Some(Halt { lineage: entry.node, ..Halt::new(self.lane, &entry.path, error) });
                    break;
                }
            }
        }
        Ok(())
    }

    /// Has the next run of whole files opened side by side. The run ends before any entry that may have to wait, or
    /// that depends on another. Returns the position of that entry.
    fn describe_ahead<P: FeederPort>(&self, describer: &mut Describer<'_, P>, most: usize) -> Result<u64> {
        let IndexView { index, positions, .. } = describer.view;
        let head = index.counters().heads[self.lane];
        let mut files = Vec::new();
        let mut through = head;
        for next in index.entries_after(self.lane, self.cursor)?.take(most.min(self.free_places())) {
            let (position, entry) = next?;
            through = position;
            let is_free = position < head
                && matches!(entry.change, Change::Whole { .. })
                && entry.after <= positions[self.lane.other()]
                && self.translator.is_plain(entry.node)
                && !self.in_flight.contains_key(&entry.node)
                && copies::suspect(describer, &entry)?.is_none();
            let node = if is_free { index.live_node(entry.node)? } else { None };
            match node {
                Some(node) if node.stat.kind != Kind::File => {}
                Some(node) if node.touched.iter().max() == Some(&position) => {
                    files.push(UpcomingFile { position, entry, node })
                }
                _ => break,
            }
        }
        describer.describe_ahead(files)?;
        Ok(through)
    }

    fn offer_gathered<P: FeederPort>(
        &mut self,
        describer: &mut Describer<'_, P>,
        batch: &mut FeedBatch<P::Bytes>,
    ) -> Result<()> {
        while self.has_room(batch)
            && let Some(&MergedEntry { position, ref entry, debt }) = self.gathering.appends.front()
        {
            let mut outgoing =
                match self.translator.translate(describer, EntryKey { lane: self.lane, position }, entry)? {
                    Described::Ready(outgoing) => outgoing,
                    Described::Unavailable(error) => {
                        batch.halt = Some(Halt { lineage: entry.node, ..Halt::new(self.lane, &entry.path, error) });
                        break;
                    }
                };
            self.gathering.appends.pop_front();
            if self.gathering.appends.is_empty() {
                self.offer_at(batch, position, outgoing, debt);
            } else {
                // Earlier entries are still to come, so the subordinate stays where it is.
                outgoing.op.position = self.cursor;
                self.offer(batch, outgoing, Motive::Journal(debt));
            }
        }
        Ok(())
    }

    /// The sink compares one rewrite of a file at a time. Waiting here instead lets one operation
    /// stand for all that happened meanwhile, so a file that changes often cannot clog the lane.
    fn waits_for_own_file(
        &self,
        port: &mut impl FeederPort,
        entry: &JournalEntry,
        position: u64,
        is_newest: bool,
    ) -> bool {
        let in_flight = self.in_flight.get(&entry.node).copied().unwrap_or(0);
        match entry.change {
            Change::Whole { .. } if in_flight == 0 || self.translator.skips(entry.node, position) => false,
            Change::Whole { .. } => in_flight >= MOST_CHANGES_IN_FLIGHT || !port.may_overlap(entry.node),
            Change::Tail { .. } => is_newest && in_flight >= MOST_CHANGES_IN_FLIGHT,
            _ => false,
        }
    }

    /// Lets a copy on the master end, and has it sent whole, so that the subordinate compares it with the original.
    fn waits_for_copy<P: FeederPort>(
        &mut self,
        describer: &mut Describer<'_, P>,
        batch: &mut FeedBatch<P::Bytes>,
        position: u64,
        entry: &JournalEntry,
    ) -> Result<bool> {
        if self.translator.is_plain(entry.node)
            && let Some(copy) = copies::suspect(describer, entry)?
        {
            if self.copy_looks < copies::MOST_LOOKS && describer.port.is_being_copied_to(&copy.node) {
                self.copy_looks += 1;
                // The next batch has a fresh view of the index.
                batch.has_more = true;
                return Ok(true);
            }
            let last =
                describer.view.index.first_entry_after(self.lane, copy.node.touched[self.lane].max(position) - 1)?;
            if let Some((last, JournalEntry { change: Change::Tail { .. } | Change::Whole { .. }, .. })) = last
                && copy.is_large()
            {
                self.translator.put_off(entry.node, last);
                self.originals.insert(entry.node, copy.original);
            }
        }
        self.copy_looks = 0;
        if self.translator.skips(entry.node, position) {
            return Ok(false);
        }
        // A subordinate takes bytes only from a file that it is not writing.
        let is_busy = self.originals.get(&entry.node).is_some_and(|original| self.in_flight.contains_key(original));
        if !is_busy {
            self.originals.remove(&entry.node);
        }
        Ok(is_busy)
    }

    fn waits_for_other_lane(&self, view: IndexView<'_>, entry: &JournalEntry) -> Result<bool> {
        let other = self.lane.other();
        let durable = view.positions[other];
        if durable >= entry.after {
            return Ok(false);
        }
        // The entry that `after` names may have been merged or trimmed away.
        Ok(view.index.first_entry_after(other, durable)?.is_some_and(|(first, _)| first <= entry.after))
    }

    /// Puts a repair in line behind its node's last entry, since only then is the path right.
    fn park(&mut self, index: &dyn ReadIndex, repair: Repair<R>) -> Result<()> {
        match index.node_or_successor(repair.node, &repair.path)? {
            Some(node) => {
                let position = node.touched[self.lane];
                let repair = Repair { node: node.id, path: node.path, ..repair };
                self.parked.entry(position).or_default().push(ParkedRepair { repair, position, size: node.stat.size });
            }
            None => self.replies.push_back((repair.reply, None)),
        }
        Ok(())
    }

    fn take_repair_before(&mut self, position: u64) -> Option<ParkedRepair<R>> {
        let mut line = self.parked.first_entry().filter(|line| *line.key() < position)?;
        let repair = line.get_mut().pop();
        if line.get().is_empty() {
            line.remove();
        }
        repair
    }

    fn offer_repair<P: FeederPort>(
        &mut self,
        describer: &mut Describer<'_, P>,
        batch: &mut FeedBatch<P::Bytes>,
        ParkedRepair { repair, position, size }: ParkedRepair<R>,
    ) -> Result<()> {
        let index = describer.view.index;
        let Some(node) = index.live_node(repair.node)? else { return self.park(index, repair) };
        let size = if node.rewritten <= position { size } else { node.stat.size };
        let due =
            DueChange { node: &node, path: &repair.path, since: node.id, position: None, bytes: DueBytes::UpTo(size) };
        let mut outgoing = match describer.describe(&due)? {
            Described::Ready(outgoing) => outgoing,
            Described::Unavailable(error) => {
                let missed = Op::new(repair.path.clone(), node.id, Action::Missed);
                DueOperation { fault: Some(error.to_string()), ..DueOperation::plain(missed) }
            }
        };
        // A repair has no place in the order, so nothing need wait for it.
        outgoing.holds_lane = false;
        outgoing.op.may_replace &= repair.may_replace;
        self.offer(batch, outgoing, Motive::Repair(repair));
        Ok(())
    }

    /// Takes the oldest outstanding operations as finished. Returns when each change among them had been seen.
    pub fn handle_finished(
        &mut self,
        finished: &[Finished],
        delivery: &mut DeliveryState,
        now: Moment,
    ) -> Vec<Timestamp> {
        let mut seen_times = Vec::new();
        for done in finished {
            let Some(Outstanding { motive, weight, carries, .. }) = self.outstanding.pop_front() else { break };
            self.outstanding_weight -= weight;
            if let Some(node) = carries {
                self.note_landed(node);
            }
            let debt = if let Motive::Journal(debt) = motive { debt } else { Debt::default() };
            if done.op.action != Action::Nothing {
                seen_times.extend(debt.seen_at);
            }
            if !matches!(motive, Motive::Ahead) {
                delivery.note_outcome(done, debt, now);
            }
            delivery.positions[self.lane] = delivery.positions[self.lane].max(done.op.position);
            self.conclude(motive, done);
        }
        delivery.activity += 1;
        self.end_trial(delivery);
        seen_times
    }

    fn note_landed(&mut self, node: u64) {
        let count = self.in_flight.get_mut(&node).expect("each operation with bytes is counted");
        *count -= 1;
        if *count == 0 {
            self.in_flight.remove(&node);
        }
    }

    /// Replies to the errand that an operation was for, if it was for one.
    fn conclude(&mut self, motive: Motive<R>, done: &Finished) {
        match motive {
            // The file was replaced before it could be read. Its successor is as good.
            Motive::Repair(repair) if done.op.action == Action::Missed && done.fault.is_none() => {
                self.errands.push_back(Errand::Repair(repair));
            }
            Motive::Repair(Repair { reply, .. }) | Motive::Tidy(Some(reply)) => {
                let failure = done.fault.clone().map(|cause| FileFailure { path: done.op.path.clone(), cause });
                self.replies.push_back((reply, failure));
            }
            Motive::Journal(_) | Motive::Tidy(None) | Motive::Ahead => {}
        }
    }
}
