//! Reads one lane of the journal for one subordinate, and turns its entries into operations.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use crossbeam::channel::{Receiver, Sender, select};
use rustix::fs::OFlags;

use super::Master;
use super::index::{Change, Entry, Node, Nodes, Snapshot};
use super::peer::Peer;
use super::watcher::Opened;
use crate::engine::source::{Source, SourceFile, Submission};
use crate::session::Finished;
use crate::telemetry::latency::{Stage, record};
use crate::wire::control::{Action, Lane, Op};
use crate::wire::{Kind, RelPath, Timestamp, fingerprint};

const ENTRIES_PER_READ: usize = 256;
/// With this many of one file's appends under way, the next waits and gathers more bytes.
const MOST_APPENDS_IN_FLIGHT: u32 = 16;

/// Sends a file outside the journal's order.
pub struct Repair {
    pub node: u64,
    pub path: RelPath,
    pub may_replace: bool,
    /// Gets the path and the cause if it fails.
    pub reply: Sender<Option<(RelPath, String)>>,
}

pub enum Input {
    Finished(Vec<Finished>),
    Repair(Repair),
    /// Drops the subordinate's record of a file that the master does not have.
    Forget(RelPath, u64),
    Stop,
}

#[derive(Default)]
struct Ticket {
    /// The bytes that its entries counted for.
    bytes: u64,
    seen_at: Option<Timestamp>,
    /// The node whose bytes it carries.
    carries: Option<u64>,
    repair: Option<Repair>,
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
    source: Source,
    lane: Lane,
    window: usize,
    /// Entries up to here have been submitted.
    cursor: u64,
    tickets: VecDeque<Ticket>,
    batch: Vec<Submission>,
    waiting: VecDeque<Input>,
    /// For each node, how many of its operations are under way.
    in_flight: HashMap<u64, u32>,
    /// For nodes that were rewritten after the entry being read: which entries to leave out.
    shortcuts: HashMap<u64, Shortcut>,
    /// Repairs that wait for the cursor to reach the position at which their path is right.
    parked: BTreeMap<u64, Vec<Repair>>,
    /// Read before each snapshot: whether the first scan was still running.
    cold: bool,
}

fn plain(path: &RelPath, lineage: u64, action: Action) -> Submission {
    Submission {
        op: Op { path: path.clone(), lineage, may_replace: true, mark: 0, as_of: 0, action },
        file: None,
        fault: None,
    }
}

fn nothing(lineage: u64) -> Submission {
    plain(&RelPath::ROOT, lineage, Action::Nothing)
}

impl Feeder {
    pub fn new(master: Arc<Master>, peer: Arc<Peer>, source: Source, lane: Lane, window: usize, cursor: u64) -> Self {
        let (tickets, batch, waiting, in_flight, shortcuts, parked) = Default::default();
        Self {
            master,
            peer,
            source,
            lane,
            window,
            cursor,
            tickets,
            batch,
            waiting,
            in_flight,
            shortcuts,
            parked,
            cold: true,
        }
    }

    pub fn run(mut self, inputs: &Receiver<Input>, wakes: &Receiver<()>) -> Result<()> {
        loop {
            let more = self.feed()?;
            let first = if more {
                None
            } else {
                select! { recv(inputs) -> input => Some(input.unwrap_or(Input::Stop)), recv(wakes) -> _ => None }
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
        self.tickets.len() < self.window
    }

    fn push(&mut self, submission: Submission, mut ticket: Ticket) {
        ticket.carries = submission.file.as_ref().map(|_| submission.op.lineage);
        ticket.carries.into_iter().for_each(|node| *self.in_flight.entry(node).or_default() += 1);
        self.tickets.push_back(ticket);
        self.batch.push(submission);
    }

    /// Returns whether there may be more to do at once.
    fn feed(&mut self) -> Result<bool> {
        self.cold = self.master.is_cold();
        let snapshot = self.master.index.read()?;
        while self.has_room()
            && self.batch.len() < ENTRIES_PER_READ
            && let Some(request) = self.waiting.pop_front()
        {
            match request {
                Input::Repair(repair) => self.park(&snapshot, repair)?,
                Input::Forget(path, lineage) => self.push(plain(&path, lineage, Action::Forget), Ticket::default()),
                Input::Finished(_) | Input::Stop => {}
            }
        }
        self.follow_journal(&snapshot)?;
        let more = self.batch.len() >= ENTRIES_PER_READ;
        if !self.batch.is_empty() {
            self.master.index.read_up_to[self.lane].fetch_max(self.cursor, Relaxed);
            self.source.submit(self.lane, std::mem::take(&mut self.batch));
        }
        Ok(more)
    }

    fn follow_journal(&mut self, snapshot: &Snapshot) -> Result<()> {
        let mut entries = snapshot.entries_after(self.lane, self.cursor)?.peekable();
        while self.has_room() && self.batch.len() < ENTRIES_PER_READ {
            let next_position = entries
                .peek()
                .and_then(|next| next.as_ref().ok())
                .map_or(snapshot.counters.last + 1, |(position, _)| *position);
            if let Some(mut due) = self.parked.first_entry().filter(|due| *due.key() < next_position) {
                match due.get_mut().pop() {
                    Some(repair) => self.repair(snapshot, repair)?,
                    None => drop(due.remove()),
                }
                continue;
            }
            let Some((mut position, mut entry)) = entries.next().transpose()? else {
                // The last entries were trimmed away.
                let head = snapshot.counters.heads[self.lane];
                if self.cursor < head {
                    self.submit_at(head, nothing(0), Ticket::default());
                }
                break;
            };
            let mut ticket = Ticket { bytes: entry.change.bytes(), seen_at: Some(entry.seen_at), ..Ticket::default() };
            while let Some(Ok((later, next))) = entries.peek()
                && let Some(both) = entry
                    .change
                    .then(&next.change)
                    .filter(|_| (next.node, &next.path, next.after) == (entry.node, &entry.path, entry.after))
            {
                ticket.bytes = ticket.bytes.wrapping_add(next.change.bytes());
                (position, entry.change) = (*later, both);
                entries.next();
            }
            if self.must_wait(&entry, position, entries.peek().is_none())
                || self.other_lane_owes(snapshot, entry.after)?
            {
                break;
            }

            let submission = self.translate(snapshot, position, &entry)?;
            self.submit_at(position, submission, ticket);
        }
        Ok(())
    }

    fn submit_at(&mut self, position: u64, mut submission: Submission, ticket: Ticket) {
        (self.cursor, submission.op.mark) = (position, position);
        self.push(submission, ticket);
    }

    fn other_lane_owes(&self, snapshot: &Snapshot, position: u64) -> Result<bool> {
        let lane = self.lane.other();
        let mark = self.peer.state.lock().marks[lane];
        Ok(mark < position
            && snapshot.entries_after(lane, mark)?.next().transpose()?.is_some_and(|(first, _)| first <= position))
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

    fn translate(&mut self, snapshot: &Snapshot, position: u64, entry: &Entry) -> Result<Submission> {
        let (id, path) = (entry.node, &entry.path);
        let node = match (&entry.change, snapshot.node(id)?) {
            (&Change::Rename { ref from, is_dir, replaces }, _) => {
                let mut rename = plain(path, id, Action::Rename { from: from.clone(), is_dir, replaces });
                rename.op.as_of = position;
                return Ok(rename);
            }
            (Change::Delete { propagate }, _) => {
                self.shortcuts.remove(&id);
                return Ok(plain(path, id, if *propagate { Action::Delete } else { Action::Forget }));
            }
            (_, None) => return Ok(nothing(id)),
            // The index has all of a directory or a link, so these can be sent even when they are gone.
            (_, Some(node)) if node.stat.kind != Kind::File => {
                return self.describe(&node, path, entry.since, None, None);
            }
            (Change::Moved { .. }, _) => return Ok(plain(path, id, Action::Expect)),
            (_, Some(node)) => node,
        };
        let shortcut = self.shortcuts.remove(&id);
        if let Some(shortcut) = shortcut.filter(|shortcut| shortcut.skips(position)) {
            if !matches!(shortcut, Shortcut::Through(end) if end == position) {
                self.shortcuts.insert(id, shortcut);
            }
            return Ok(nothing(id));
        }
        // A change that cannot be sent leaves a doubt, so that `pts wait` waits for what replaced it.
        match (node.gone, &entry.change) {
            (Some(gone), _) if gone.vanished => {
                if entry.change.bytes() > 0 || matches!(entry.change, Change::Whole { .. }) {
                    self.master.note_vanished(path, Some((&node, entry.since, gone.at)));
                }
                Ok(nothing(id))
            }
            (Some(_), _) => Ok(plain(path, id, Action::Missed)),
            _ if node.rewritten > position && matches!(shortcut, Some(Shortcut::Before(_))) => {
                self.shortcuts.insert(id, Shortcut::Through(node.touched[self.lane]));
                self.describe(&node, path, entry.since, None, None)
            }
            // Those bytes are gone, and the rewrite has its own place in the order.
            _ if node.rewritten > position => {
                self.shortcuts.insert(id, Shortcut::Before(node.rewritten));
                Ok(plain(path, id, Action::Missed))
            }
            (None, &Change::Tail { from, size }) => self.describe(&node, path, entry.since, None, Some(from..size)),
            (None, change) => self.describe(&node, path, entry.since, change.size(), None),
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

    fn repair(&mut self, snapshot: &Snapshot, repair: Repair) -> Result<()> {
        let Some(node) = snapshot.node(repair.node)?.filter(|node| node.gone.is_none()) else {
            return self.park(snapshot, repair);
        };
        let mut submission = self.describe(&node, &repair.path, node.id, Some(node.stat.size), None)?;
        submission.op.may_replace &= repair.may_replace;
        self.push(submission, Ticket { repair: Some(repair), ..Ticket::default() });
        Ok(())
    }

    fn open(&self, node: &Node) -> Result<Opened> {
        let in_place = self.master.tree.dir(&node.path.parent()).ok().and_then(|dir| {
            let (file, stat) = dir.open(&node.path, OFlags::RDONLY).ok()?;
            let same = stat == node.stat || (stat.inode, dir.identity(&node.path)) == (node.stat.inode, node.identity);
            same.then_some(Opened::File(file, stat))
        });
        match in_place.map_or_else(|| self.master.watcher.open(node.id), Ok)? {
            Opened::Lost { look_at } => {
                self.master.watcher.scan(&[look_at]).and_then(|_| self.master.watcher.open(node.id))
            }
            opened => Ok(opened),
        }
    }

    /// The operation that gives `path` the node's first `size` bytes, or adds `tail` to it.
    fn describe(
        &self,
        node: &Node,
        path: &RelPath,
        since: u64,
        size: Option<u64>,
        tail: Option<std::ops::Range<u64>>,
    ) -> Result<Submission> {
        let meta = node.stat.meta;
        let as_of = node.touched[0].max(node.touched[1]);
        let op = |action| Op { path: path.clone(), lineage: node.id, may_replace: true, mark: 0, as_of, action };
        let unreadable = |cause| Ok(Submission { op: op(Action::Missed), file: None, fault: Some(cause) });
        let (file, stat) = match node.stat.kind {
            Kind::Dir => return Ok(Submission { op: op(Action::Dir { meta }), file: None, fault: None }),
            Kind::Symlink => {
                return Ok(Submission {
                    op: op(Action::Symlink { meta, target: node.link_target.clone() }),
                    file: None,
                    fault: None,
                });
            }
            Kind::File | Kind::Special => match self.open(node)? {
                Opened::File(file, stat) => (Arc::new(file), stat),
                Opened::Unreadable(cause) => return unreadable(cause),
                Opened::Lost { .. } => return unreadable(format!("{path} keeps being replaced")),
                Opened::Gone { vanished } => {
                    if vanished && tail.is_none_or(|tail| !tail.is_empty()) {
                        let index = self.master.index.read()?;
                        let deleted = index
                            .node(node.id)?
                            .and_then(|now| now.gone)
                            .map_or(index.counters.last + 1, |gone| gone.at);
                        self.master.note_vanished(path, Some((node, since, deleted)));
                    }
                    return Ok(if vanished { nothing(node.id) } else { plain(path, node.id, Action::Missed) });
                }
            },
        };
        let same_inode = stat.inode == node.stat.inode;
        let offered = match tail {
            Some(tail) if stat.size < tail.end || !same_inode => return Ok(plain(path, node.id, Action::Missed)),
            Some(tail) => {
                SourceFile::tail(file, stat, tail, fingerprint(&(self.master.index.run, node.id, node.rewritten)))
            }
            None => SourceFile::whole(file, stat, size.filter(|_| same_inode), stat == node.stat),
        };
        let (file, action) = match offered {
            Ok(offered) => offered,
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                return unreadable(format!("{path} shrank while it was being read"));
            }
            Err(error) => return unreadable(format!("cannot read {path}: {error}")),
        };
        let mut op = op(action);
        if stat != node.stat {
            // The journal does not know these bytes yet, nor, before the first scan, when they came.
            op.as_of = u64::MAX;
            op.may_replace = !self.cold || node.seen > self.master.index.run_start;
        }
        Ok(Submission { op, file: Some(file), fault: None })
    }

    fn finish(&mut self, finished: Vec<Finished>) {
        let (mut bytes, mut replies) = (0u64, Vec::new());
        for (done, ticket) in finished.iter().zip(self.tickets.drain(..finished.len().min(self.tickets.len()))) {
            if let Some(std::collections::hash_map::Entry::Occupied(mut count)) =
                ticket.carries.map(|node| self.in_flight.entry(node))
            {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
            if let Some(seen_at) = ticket.seen_at.filter(|_| done.op.action != Action::Nothing) {
                record(Stage::EndToEnd, seen_at.age());
            }
            bytes = bytes.wrapping_add(ticket.bytes);
            match ticket.repair {
                // It was replaced under our hands. Its successor is as good.
                Some(repair) if done.op.action == Action::Missed && done.fault.is_none() => {
                    self.waiting.push_back(Input::Repair(repair))
                }
                Some(repair) => {
                    replies.push((repair.reply, done.fault.clone().map(|cause| (done.op.path.clone(), cause))))
                }
                None => {}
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
        self.peer.note_finished(self.lane, &finished, bytes);
        self.peer.wake();
        replies.into_iter().for_each(|(reply, outcome)| drop(reply.send(outcome)));
    }
}
