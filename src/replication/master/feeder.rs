//! Reads one lane of the journal for one subordinate, and turns its entries into operations.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use crossbeam::channel::{Receiver, Sender, select};

use super::Master;
use super::describe::{Described, Describer, Part, Unavailable, plain};
use super::hold::{Hold, LOOK_EVERY, Next};
use super::index::{Change, Entry, Fate, Nodes, Snapshot};
use super::peer::{Debt, Peer, Session};
use crate::engine::source::{AskError, Submission};
use crate::replication::requests::CheckReady;
use crate::session::Finished;
use crate::telemetry::latency::{Stage, record};
use crate::wire::control::{Action, Halt, Lane, Op};
use crate::wire::{Kind, RelPath};

const ENTRIES_PER_READ: usize = 256;
/// With this many of one file's appends under way, the next waits and gathers more bytes.
const MOST_APPENDS_IN_FLIGHT: u32 = 16;

/// Gets the path and the cause if the operation fails.
pub type Reply = Sender<Option<(RelPath, String)>>;

/// Sends a file outside the journal's order.
pub struct Repair {
    pub node: u64,
    pub path: RelPath,
    pub may_replace: bool,
    pub reply: Reply,
}

pub enum Input {
    Finished(Vec<Finished>),
    Repair(Repair),
    /// An operation on a path that the master does not have, outside the journal's order.
    Tidy(Box<Op>, Option<Reply>),
    Stop,
}

#[derive(Default)]
struct Ticket {
    debt: Debt,
    weight: usize,
    /// The node whose bytes it carries.
    carries: Option<u64>,
    repair: Option<Repair>,
    reply: Option<Reply>,
}

#[derive(Clone, Copy)]
enum Shortcut {
    /// Those before this rewrite. It is sent even if there is another by then, so that a file that
    /// is rewritten all the time still gets through.
    Before(u64),
    /// Those up to here, because the file was sent as it was at this position.
    Through(u64),
}

impl Shortcut {
    fn skips(self, position: u64) -> bool {
        match self {
            Self::Before(end) => position < end,
            Self::Through(end) => position <= end,
        }
    }
}

pub struct Feeder {
    master: Arc<Master>,
    peer: Arc<Peer>,
    session: Arc<Session>,
    lane: Lane,
    window: usize,
    /// Entries up to here have been submitted.
    cursor: u64,
    tickets: VecDeque<Ticket>,
    /// The sum of their weights.
    load: usize,
    batch: Vec<Submission>,
    waiting: VecDeque<Input>,
    /// For each node, how many of its operations are under way.
    in_flight: HashMap<u64, u32>,
    /// For nodes that were rewritten after the entry being read: which entries to leave out.
    shortcuts: HashMap<u64, Shortcut>,
    /// Repairs that wait for the cursor to reach the position at which their path is right.
    parked: BTreeMap<u64, Vec<Repair>>,
    /// The lane is held, and one operation may try to get past the fault.
    is_on_trial: bool,
}

fn nothing(lineage: u64) -> Submission {
    plain(&RelPath::ROOT, lineage, Action::Nothing)
}

/// What the subordinate is to do with its copy of a node that has ended.
fn action_for(fate: &Fate, snapshot: &Snapshot) -> Result<Action> {
    Ok(match *fate {
        Fate::Stays => Action::Forget,
        Fate::Goes => Action::Delete,
        Fate::Companion { was_watched, propagate } => Action::Withdraw { was_watched, propagate },
        Fate::Superseded { ref to, successor: None, propagate } => {
            Action::Supersede { by: to.clone(), lineage: 0, may_move: !propagate }
        }
        Fate::Superseded { ref to, successor: Some(lineage), propagate } => {
            let successor = snapshot.node(lineage)?;
            if propagate && successor.as_ref().is_none_or(|node| node.gone.is_some_and(|gone| gone.vanished)) {
                return Ok(Action::Delete);
            }
            Action::Supersede { by: successor.map_or(to.clone(), |node| node.path), lineage, may_move: !propagate }
        }
    })
}

impl Feeder {
    pub fn new(
        master: Arc<Master>,
        peer: Arc<Peer>,
        session: Arc<Session>,
        lane: Lane,
        window: usize,
        cursor: u64,
    ) -> Self {
        Self {
            master,
            peer,
            session,
            lane,
            window,
            cursor,
            tickets: VecDeque::new(),
            load: 0,
            batch: Vec::new(),
            waiting: VecDeque::new(),
            in_flight: HashMap::new(),
            shortcuts: HashMap::new(),
            parked: BTreeMap::new(),
            is_on_trial: false,
        }
    }

    pub fn run(mut self, inputs: &Receiver<Input>, wakes: &Receiver<()>) -> Result<()> {
        loop {
            let more = self.feed()?;
            let patience = match self.peer.state.lock().holds[self.lane] {
                _ if more => Duration::ZERO,
                Some(_) => LOOK_EVERY,
                None => Duration::MAX,
            };
            let first = select! {
                recv(inputs) -> input => Some(input.unwrap_or(Input::Stop)),
                recv(wakes) -> _ => None,
                default(patience) => None,
            };
            for input in first.into_iter().chain(inputs.try_iter()) {
                match input {
                    Input::Finished(finished) => self.finish(finished),
                    Input::Stop => return Ok(()),
                    request => self.waiting.push_back(request),
                }
            }
        }
    }

    fn has_room(&self) -> bool {
        self.load < if self.is_on_trial { 1 } else { self.window } && self.batch.len() < ENTRIES_PER_READ
    }

    /// Whether a lane that is held should try its next operation now.
    fn is_worth_a_try(&self, hold: &Halt, next: Next) -> Result<bool> {
        let Next::AskFirst { trusts_estimate } = next else { return Ok(matches!(next, Next::Try)) };
        // A file that is no longer to be sent needs no room.
        let is_gone =
            hold.lineage != 0 && self.master.index.read()?.node(hold.lineage)?.is_none_or(|node| node.gone.is_some());
        let needed_bytes = if is_gone || !trusts_estimate { 0 } else { hold.needed_bytes };
        match self.session.source.ask(&CheckReady { lane: self.lane, path: hold.path.clone(), needed_bytes }).wait() {
            Err(AskError::Failed(_)) => Ok(false),
            answer => Ok(answer.map(|_| true)?),
        }
    }

    /// False while the lane is held.
    fn may_go_on(&mut self) -> Result<bool> {
        let mut state = self.peer.state.lock();
        let Some(hold) = &mut state.holds[self.lane] else { return Ok(true) };
        if !self.tickets.is_empty() {
            return Ok(false);
        }
        let next = hold.next(Instant::now());
        let halt = hold.halt.clone();
        drop(state);
        self.is_on_trial = self.is_worth_a_try(&halt, next)?;
        Ok(self.is_on_trial)
    }

    fn end_trial(&mut self) {
        if std::mem::take(&mut self.is_on_trial) {
            self.peer.state.lock().holds[self.lane] = None;
        }
    }

    fn push(&mut self, submission: Submission, mut ticket: Ticket) {
        ticket.carries = submission.carries_bytes().then_some(submission.op.lineage);
        ticket.carries.into_iter().for_each(|node| *self.in_flight.entry(node).or_default() += 1);
        ticket.weight = submission.op.weight();
        self.load += ticket.weight;
        self.tickets.push_back(ticket);
        self.batch.push(submission);
    }

    /// Returns whether there may be more to do at once.
    fn feed(&mut self) -> Result<bool> {
        if !self.may_go_on()? {
            return Ok(false);
        }
        let master = self.master.clone();
        let is_cold = master.is_cold();
        let snapshot = &master.index.read()?;
        let mut describer = Describer { master: &master, snapshot, is_cold, latest_dir: (RelPath::ROOT, false) };
        while self.has_room()
            && let Some(request) = self.waiting.pop_front()
        {
            match request {
                Input::Repair(repair) => self.park(snapshot, repair)?,
                Input::Tidy(op, reply) => self.push(Submission::plain(*op), Ticket { reply, ..Ticket::default() }),
                Input::Finished(_) | Input::Stop => {}
            }
        }
        if let Some(halt) = self.follow_journal(&mut describer)? {
            self.is_on_trial = false;
            self.peer.hold(halt, |halt, _| Hold::on_master(halt, Instant::now()));
        }
        let more = self.batch.len() >= ENTRIES_PER_READ;
        if self.batch.is_empty() {
            // Nothing is left that the fault could stop.
            self.end_trial();
        } else {
            self.session.protect_top(&master)?;
            self.session.source.submit(self.lane, std::mem::take(&mut self.batch));
        }
        Ok(more)
    }

    /// Returns the fault at which it had to stop, if one did.
    fn follow_journal(&mut self, describer: &mut Describer<'_>) -> Result<Option<Halt>> {
        let snapshot = describer.snapshot;
        let head = snapshot.counters.heads[self.lane];
        let mut entries = snapshot.entries_after(self.lane, self.cursor)?.peekable();
        while self.has_room() {
            let next_position = entries
                .peek()
                .and_then(|next| next.as_ref().ok())
                .map_or(snapshot.counters.last + 1, |(position, _)| *position);
            if let Some(mut due) = self.parked.first_entry().filter(|due| *due.key() < next_position) {
                match due.get_mut().pop() {
                    Some(repair) => self.repair(describer, repair)?,
                    None => drop(due.remove()),
                }
                continue;
            }
            let Some((mut position, mut entry)) = entries.next().transpose()? else {
                // The last entries were trimmed away.
                if self.cursor < head {
                    self.submit_at(head, nothing(0), Ticket::default());
                }
                break;
            };
            let mut debt = Debt { bytes: entry.change.bytes(), seen_at: Some(entry.seen_at) };
            while let Some(Ok((later, next))) = entries.peek()
                && let Some(both) = entry
                    .change
                    .then(&next.change)
                    .filter(|_| (next.node, &next.path, next.after) == (entry.node, &entry.path, entry.after))
            {
                debt.bytes = debt.bytes.wrapping_add(next.change.bytes());
                (position, entry.change) = (*later, both);
                entries.next();
            }
            if self.must_wait(&entry, position, entries.peek().is_none())
                || self.other_lane_owes(snapshot, entry.after)?
                || (position == head && !self.master.index.claim(self.lane, head))
            {
                break;
            }
            let shortcut = self.shortcuts.get(&entry.node).copied();
            match self.translate(describer, position, &entry)? {
                Ok(submission) => self.submit_at(position, submission, Ticket { debt, ..Ticket::default() }),
                Err(Unavailable(error)) => {
                    // The entry will be translated again.
                    self.shortcuts.remove(&entry.node);
                    self.shortcuts.extend(shortcut.map(|shortcut| (entry.node, shortcut)));
                    return Ok(Some(Halt { lineage: entry.node, ..Halt::new(self.lane, &entry.path, error) }));
                }
            }
        }
        Ok(None)
    }

    fn submit_at(&mut self, position: u64, mut submission: Submission, ticket: Ticket) {
        (self.cursor, submission.op.position) = (position, position);
        self.push(submission, ticket);
    }

    fn other_lane_owes(&self, snapshot: &Snapshot, position: u64) -> Result<bool> {
        let lane = self.lane.other();
        let durable = self.peer.state.lock().positions[lane];
        Ok(durable < position
            && snapshot.entries_after(lane, durable)?.next().transpose()?.is_some_and(|(first, _)| first <= position))
    }

    /// The sink takes one rewrite of a file at a time. Waiting here instead lets one operation
    /// stand for all that happened meanwhile, so a file that changes often cannot clog the lane.
    fn must_wait(&self, entry: &Entry, position: u64, is_newest: bool) -> bool {
        let in_flight = self.in_flight.get(&entry.node).copied().unwrap_or(0);
        match entry.change {
            Change::Whole { .. } => {
                in_flight > 0 && self.shortcuts.get(&entry.node).is_none_or(|shortcut| !shortcut.skips(position))
            }
            Change::Tail { .. } => is_newest && in_flight >= MOST_APPENDS_IN_FLIGHT,
            _ => false,
        }
    }

    fn translate(&mut self, describer: &mut Describer<'_>, position: u64, entry: &Entry) -> Result<Described> {
        let id = entry.node;
        let path = &entry.path;
        let without_bytes = |action| Ok(Ok(plain(path, id, action)));
        let snapshot = describer.snapshot;
        let found = snapshot.node(id)?;
        let mut describe = |node, part| describer.describe(node, path, entry.since, part);
        let node = match (&entry.change, &found) {
            (&Change::Rename { ref from, is_dir, replaces }, _) => {
                let mut rename = plain(path, id, Action::Rename { from: from.clone(), is_dir, replaces });
                rename.op.as_of = position;
                return Ok(Ok(rename));
            }
            (Change::Delete(fate), _) => {
                self.shortcuts.remove(&id);
                return without_bytes(action_for(fate, snapshot)?);
            }
            (_, None) => return Ok(Ok(nothing(id))),
            // The index has all of a directory or a link, so these can be sent even when they are gone.
            (_, Some(node)) if node.stat.kind != Kind::File => return describe(node, Part::FirstBytes(0)),
            (Change::Moved { .. }, _) => return without_bytes(Action::Expect),
            (_, Some(node)) => node,
        };
        let shortcut = self.shortcuts.remove(&id);
        if let Some(shortcut) = shortcut.filter(|shortcut| shortcut.skips(position)) {
            if !matches!(shortcut, Shortcut::Through(end) if end == position) {
                self.shortcuts.insert(id, shortcut);
            }
            return Ok(Ok(nothing(id)));
        }
        // A change that cannot be sent leaves a doubt, so that `pts wait` waits for what replaced it.
        match (node.gone, &entry.change) {
            (Some(gone), change) => {
                if gone.vanished && (change.bytes() > 0 || matches!(change, Change::Whole { .. })) {
                    self.master.note_vanished(path, Some((node, entry.since, gone.at)));
                }
                without_bytes(Action::Missed)
            }
            _ if node.rewritten > position && matches!(shortcut, Some(Shortcut::Before(_))) => {
                self.shortcuts.insert(id, Shortcut::Through(node.touched[self.lane]));
                describe(node, Part::FirstBytes(u64::MAX))
            }
            // Those bytes are gone, and the rewrite has its own place in the order.
            _ if node.rewritten > position => {
                self.shortcuts.insert(id, Shortcut::Before(node.rewritten));
                without_bytes(Action::Missed)
            }
            (None, &Change::Tail { from, size }) => describe(node, Part::Tail(from..size)),
            (None, change) => describe(node, Part::FirstBytes(change.size().unwrap_or(u64::MAX))),
        }
    }

    /// Puts a repair in line behind its node's last entry, since only then is the path right.
    fn park(&mut self, snapshot: &Snapshot, mut repair: Repair) -> Result<()> {
        let own = snapshot.node(repair.node)?.filter(|node| node.gone.is_none());
        match own.map_or_else(|| snapshot.node_at(&repair.path), |node| Ok(Some(node)))? {
            Some(node) => {
                (repair.node, repair.path) = (node.id, node.path);
                self.parked.entry(node.touched[self.lane]).or_default().push(repair);
            }
            None => drop(repair.reply.send(None)),
        }
        Ok(())
    }

    fn repair(&mut self, describer: &mut Describer<'_>, repair: Repair) -> Result<()> {
        let snapshot = describer.snapshot;
        let Some(node) = snapshot.node(repair.node)?.filter(|node| node.gone.is_none()) else {
            return self.park(snapshot, repair);
        };
        let described = describer.describe(&node, &repair.path, node.id, Part::FirstBytes(node.stat.size))?;
        // A repair has no place in the order, so nothing need wait for it.
        let mut submission = described.unwrap_or_else(|Unavailable(error)| {
            plain(&repair.path, node.id, Action::Missed).with_fault(Some(error.to_string()))
        });
        submission.holds_lane = false;
        submission.op.may_replace &= repair.may_replace;
        self.push(submission, Ticket { repair: Some(repair), ..Ticket::default() });
        Ok(())
    }

    fn finish(&mut self, finished: Vec<Finished>) {
        let mut debts = Vec::new();
        let mut replies = Vec::new();
        for (done, ticket) in finished.iter().zip(self.tickets.drain(..finished.len().min(self.tickets.len()))) {
            if let Some(std::collections::hash_map::Entry::Occupied(mut count)) =
                ticket.carries.map(|node| self.in_flight.entry(node))
            {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
            if let Some(seen_at) = ticket.debt.seen_at.filter(|_| done.op.action != Action::Nothing) {
                record(Stage::EndToEnd, seen_at.age());
            }
            debts.push(ticket.debt);
            self.load -= ticket.weight;
            match ticket.repair {
                // It was replaced under our hands. Its successor is as good.
                Some(repair) if done.op.action == Action::Missed && done.fault.is_none() => {
                    self.waiting.push_back(Input::Repair(repair))
                }
                repair => {
                    let reply = repair.map(|repair| repair.reply).or(ticket.reply);
                    replies.extend(
                        reply.map(|reply| (reply, done.fault.clone().map(|cause| (done.op.path.clone(), cause)))),
                    );
                }
            }
        }
        let sent = finished.iter().filter(|done| done.fault.is_none()).filter_map(|done| {
            let verb = match done.op.action {
                Action::File(_) => "sent",
                Action::Append { from, size, .. } if from < size => "appended",
                _ => return None,
            };
            Some(format!("{verb} to={} {} path={}", self.peer.address, done.moved, done.op.path))
        });
        self.master.log.write(sent);
        self.end_trial();
        self.peer.note_finished(self.lane, &finished, &debts);
        self.peer.wake();
        replies.into_iter().for_each(|(reply, outcome)| drop(reply.send(outcome)));
    }
}
