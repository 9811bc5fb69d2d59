//! The master's index: each file as last seen, and a journal of changes in the order seen.
//!
//! A subordinate is a position in the journal. Trimming leaves each file's latest entry, so the
//! journal read from its start is a whole tree, and a new subordinate needs nothing special.

mod format;

use std::path::Path;

use anyhow::Result;
use parking_lot::Mutex;
use redb::{
    AccessGuard, Database, Durability, ReadOnlyTable, ReadableDatabase, ReadableTable, Table, TableDefinition,
    WriteTransaction,
};

use format::Stored;

use crate::store::database::{self, NUMBERS, page};
use crate::wire::control::Lane;
use crate::wire::{Kind, RelPath, Stat, Timestamp, Xattrs};

const NODES: TableDefinition<'_, u64, &[u8]> = TableDefinition::new("nodes");
const NAMES: TableDefinition<'_, &[u8], u64> = TableDefinition::new("names");
const IDENTITIES: TableDefinition<'_, u64, u64> = TableDefinition::new("identities");
const JOURNAL: TableDefinition<'_, (u8, u64), &[u8]> = TableDefinition::new("journal");
const COUNTERS: TableDefinition<'_, (), &[u8]> = TableDefinition::new("counters");
/// The last position that each earlier run is known to have reached.
const RUNS: TableDefinition<'_, u64, u64> = TableDefinition::new("runs");
/// The latest runs, numbered in their order.
const HISTORY: TableDefinition<'_, u64, u64> = TableDefinition::new("history");
const MOST_RUNS_IN_HISTORY: usize = 64;
/// For each path, the last untrimmed entry of the ordered lane that renamed or deleted it, or
/// changed who may enter it.
const RESHAPED: TableDefinition<'_, &[u8], u64> = TableDefinition::new("reshaped");
/// What scans have found, sorted by scan, mtime and name.
const FOUND: TableDefinition<'_, FoundKey, ()> = TableDefinition::new("found");
type FoundKey = (u64, i64, u32, &'static [u8]);

/// An append entry covers at most this much, so that a long one becomes visible in steps.
pub const MOST_TAIL_BYTES: u64 = 16 << 20;

/// A file, directory or link. Its id is its lineage: the position of its first entry.
#[derive(Clone, Debug)]
pub struct Node {
    pub id: u64,
    pub path: RelPath,
    pub stat: Stat,
    pub identity: Option<u64>,
    pub link_target: Vec<u8>,
    /// A directory's. Those of a file are read when it is sent.
    pub xattrs: Xattrs,
    /// The entry that stands for the node once earlier ones are trimmed.
    pub latest: Option<(Lane, u64)>,
    /// Its last entry of any kind in each lane.
    pub touched: [u64; 2],
    /// Its last `Whole` entry.
    pub rewritten: u64,
    /// The position at which it was last looked at, and how many events had been read by then.
    pub seen: u64,
    pub heard: u64,
    pub gone: Option<Gone>,
}

impl Node {
    pub fn lane(&self) -> Lane {
        self.latest.map_or(Lane::Ordered, |(lane, _)| lane)
    }

    pub fn data_bytes(&self) -> u64 {
        if self.stat.kind == Kind::File { self.stat.size } else { 0 }
    }

    pub fn is_delivered(&self, positions: [u64; 2]) -> bool {
        Lane::ALL.iter().all(|&lane| self.touched[lane] <= positions[lane])
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Gone {
    pub at: u64,
    /// It was deleted, rather than replaced, pruned or excluded.
    pub vanished: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Whole {
        size: u64,
    },
    Tail {
        from: u64,
        size: u64,
    },
    /// The node has a new path, by an earlier rename.
    Moved {
        size: u64,
    },
    /// A directory's attributes changed.
    Touch,
    Rename {
        from: RelPath,
        is_dir: bool,
        replaces: u64,
    },
    Delete(Fate),
}

/// What becomes of a file on the replicas once the master no longer has it. `propagate` is `PROPAGATE_DELETES`.
#[derive(Clone, Debug, PartialEq)]
pub enum Fate {
    Stays,
    Goes,
    /// It is named like the journal of a database that is still there.
    Companion {
        was_watched: bool,
        propagate: bool,
    },
    /// It was renamed to `to`, where it is the node `successor` in the other lane.
    Superseded {
        to: RelPath,
        successor: Option<u64>,
        propagate: bool,
    },
}

impl Change {
    pub fn bytes(&self) -> u64 {
        match *self {
            Self::Whole { size } => size,
            Self::Tail { from, size } => size - from,
            _ => 0,
        }
    }

    /// The file's size, for a change that can stand for the whole node.
    pub fn size(&self) -> Option<u64> {
        match *self {
            Self::Whole { size } | Self::Tail { size, .. } | Self::Moved { size } => Some(size),
            _ => None,
        }
    }

    /// One change that does both this and the next to the same node.
    pub fn then(&self, next: &Self) -> Option<Self> {
        match (self, next) {
            (&Self::Tail { from, .. }, &Self::Tail { size, .. }) if size >= from && size - from <= MOST_TAIL_BYTES => {
                Some(Self::Tail { from, size })
            }
            (Self::Whole { .. }, &Self::Tail { size, .. } | &Self::Whole { size }) => Some(Self::Whole { size }),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub node: u64,
    /// The node's path at the time.
    pub path: RelPath,
    pub change: Change,
    pub seen_at: Timestamp,
    /// Its own position, or that of the first entry merged into it.
    pub since: u64,
    /// The other lane must have delivered its entries up to here first. An urgent entry overtakes
    /// everything but the history of its own path.
    pub after: u64,
    /// The entry that this one makes needless.
    supersedes: Option<(Lane, u64)>,
}

impl Entry {
    /// The paths that it renames or deletes.
    fn reshapes(&self) -> impl Iterator<Item = &RelPath> {
        match &self.change {
            Change::Rename { from, .. } => vec![from, &self.path],
            Change::Delete(_) => vec![&self.path],
            _ => vec![],
        }
        .into_iter()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counters {
    run: u64,
    /// The last position given out, in either lane.
    pub last: u64,
    pub heads: [u64; 2],
    /// Entries up to here are trimmed.
    pub floors: [u64; 2],
    /// The bytes of all entries ever made. It wraps.
    pub bytes: u64,
}

pub struct Index {
    database: Database,
    /// Random, and new each time the index is opened.
    pub run: u64,
    /// Positions above this are of this run.
    pub run_start: u64,
    /// The latest runs, newest first.
    pub history: Vec<u64>,
    claims: Mutex<[Claims; 2]>,
}

/// Settles the race for a lane's last entry, between a feeder that would send it and the watcher that
/// would merge it into the next. If both won, its bytes would go twice.
#[derive(Clone, Copy, Default)]
struct Claims {
    /// Entries up to here may have been sent.
    read_up_to: u64,
    /// The entry that the latest merge made.
    merged_into: u64,
}

fn decoded<T: Stored>(bytes: Option<AccessGuard<'_, &[u8]>>) -> Result<Option<T>> {
    bytes.map(|bytes| T::decode(bytes.value())).transpose()
}

impl Index {
    pub fn open(path: &Path) -> Result<Self> {
        let database = database::open_migrating(path, format::FORMAT, format::migrate)?;
        let run = u64::from_le_bytes(crate::config::random()?);
        let claims = Mutex::default();
        let transaction = database.begin_write()?;
        transaction.delete_table(FOUND)?;
        let mut writer = Writer::open(&transaction, &claims)?;
        let Counters { run: previous, last: run_start, heads, .. } = writer.counters;
        transaction.open_table(RUNS)?.insert(previous, run_start)?;
        writer.counters.run = run;
        writer.close()?;
        let history = add_to_history(&transaction, run)?;
        transaction.commit()?;
        *claims.lock() = heads.map(|head| Claims { read_up_to: head, merged_into: 0 });
        Ok(Self { database, run, run_start, history, claims })
    }

    /// Call before sending the entry at `head`, the last of its lane in some snapshot. False if it may
    /// have been merged since, in which case the watcher is about to wake the feeders.
    pub fn claim(&self, lane: Lane, head: u64) -> bool {
        let claims = &mut self.claims.lock()[lane];
        claims.read_up_to = claims.read_up_to.max(head).max(claims.merged_into);
        head >= claims.merged_into
    }

    /// How much of what a subordinate heard in `run` is still in the journal.
    pub fn valid_through(&self, run: u64) -> Result<u64> {
        let known = self.database.begin_read()?.open_table(RUNS)?.get(run)?.map_or(0, |end| end.value());
        Ok(if run == self.run { u64::MAX } else { known })
    }

    /// A subordinate's position as last saved. Only its own word counts once it is connected.
    pub fn saved_positions(&self, address: &str) -> Result<[u64; 2]> {
        let numbers = self.database.begin_read()?.open_table(NUMBERS)?;
        let position = |lane| database::number(&numbers, &mark_name(address, lane));
        Ok([position(Lane::Ordered)?, position(Lane::Urgent)?])
    }

    pub fn read(&self) -> Result<Snapshot> {
        let transaction = self.database.begin_read()?;
        Ok(Snapshot {
            counters: decoded(transaction.open_table(COUNTERS)?.get(())?)?.unwrap_or_default(),
            nodes: transaction.open_table(NODES)?,
            names: transaction.open_table(NAMES)?,
            journal: transaction.open_table(JOURNAL)?,
        })
    }

    /// Changes are visible at once, and on disk after the next `flush`. What a crash loses, the
    /// first scan finds again.
    pub fn write<T>(&self, change: impl FnOnce(&mut Writer<'_>) -> Result<T>) -> Result<T> {
        let mut transaction = self.database.begin_write()?;
        transaction.set_durability(Durability::None)?;
        let mut writer = Writer::open(&transaction, &self.claims)?;
        let result = change(&mut writer)?;
        writer.close()?;
        transaction.commit()?;
        Ok(result)
    }

    pub fn flush(&self, positions: &[(String, [u64; 2])]) -> Result<()> {
        let transaction = self.database.begin_write()?;
        for ((address, positions), lane) in positions.iter().flat_map(|peer| Lane::ALL.map(|lane| (peer, lane))) {
            transaction.open_table(NUMBERS)?.insert(&*mark_name(address, lane), positions[lane])?;
        }
        Ok(transaction.commit()?)
    }
}

fn add_to_history(transaction: &WriteTransaction, run: u64) -> Result<Vec<u64>> {
    let mut history = transaction.open_table(HISTORY)?;
    let number = history.last()?.map_or(0, |(number, _)| number.value() + 1);
    history.insert(number, run)?;
    if let Some(too_old) = number.checked_sub(MOST_RUNS_IN_HISTORY as u64) {
        history.remove(too_old)?;
    }
    history.iter()?.rev().map(|pair| Ok(pair?.1.value())).collect()
}

fn mark_name(address: &str, lane: Lane) -> String {
    format!("mark {} {address}", lane as u8)
}

/// Lookups that work the same in a snapshot and in a write.
pub trait Nodes {
    fn tables(&self) -> (&impl ReadableTable<u64, &'static [u8]>, &impl ReadableTable<&'static [u8], u64>);

    /// Includes nodes that are gone but not yet trimmed.
    fn node(&self, id: u64) -> Result<Option<Node>> {
        decoded(self.tables().0.get(id)?)
    }

    fn node_at(&self, path: &RelPath) -> Result<Option<Node>> {
        self.tables().1.get(path.as_bytes())?.map_or(Ok(None), |id| self.node(id.value()))
    }

    /// The next nodes at or under `top`, each before those under it.
    fn nodes_under(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<Node>> {
        page(self.tables().1, top, after, most)?.iter().filter_map(|path| self.node_at(path).transpose()).collect()
    }
}

pub struct Snapshot {
    pub counters: Counters,
    nodes: ReadOnlyTable<u64, &'static [u8]>,
    names: ReadOnlyTable<&'static [u8], u64>,
    journal: ReadOnlyTable<(u8, u64), &'static [u8]>,
}

impl Nodes for Snapshot {
    fn tables(&self) -> (&impl ReadableTable<u64, &'static [u8]>, &impl ReadableTable<&'static [u8], u64>) {
        (&self.nodes, &self.names)
    }
}

fn entries_after(
    journal: &impl ReadableTable<(u8, u64), &'static [u8]>,
    lane: Lane,
    position: u64,
) -> Result<impl Iterator<Item = Result<(u64, Entry)>>> {
    let range = journal.range((lane as u8, position.saturating_add(1))..=(lane as u8, u64::MAX))?;
    Ok(range.map(|pair| {
        let (key, bytes) = pair?;
        Ok((key.value().1, Entry::decode(bytes.value())?))
    }))
}

impl Snapshot {
    /// A trimmed entry is all that is left of its node's history, so it is read as the whole node.
    pub fn entries_after(&self, lane: Lane, position: u64) -> Result<impl Iterator<Item = Result<(u64, Entry)>>> {
        let floor = self.counters.floors[lane];
        let widen = move |(position, entry): (u64, Entry)| match entry.change.size() {
            Some(size) if position <= floor => (position, Entry { change: Change::Whole { size }, ..entry }),
            _ => (position, entry),
        };
        Ok(entries_after(&self.journal, lane, position)?.map(move |entry| entry.map(widen)))
    }

    /// The bytes of all entries beyond these marks.
    pub fn bytes_after(&self, positions: [u64; 2]) -> Result<u64> {
        let mut sum = 0u64;
        for lane in Lane::ALL {
            for entry in self.entries_after(lane, positions[lane])? {
                sum = sum.wrapping_add(entry?.1.change.bytes());
            }
        }
        Ok(sum)
    }
}

pub struct Writer<'a> {
    pub counters: Counters,
    claims: &'a Mutex<[Claims; 2]>,
    nodes: Table<'a, u64, &'static [u8]>,
    names: Table<'a, &'static [u8], u64>,
    identities: Table<'a, u64, u64>,
    journal: Table<'a, (u8, u64), &'static [u8]>,
    reshaped: Table<'a, &'static [u8], u64>,
    found: Table<'a, FoundKey, ()>,
    saved_counters: Table<'a, (), &'static [u8]>,
}

impl Nodes for Writer<'_> {
    fn tables(&self) -> (&impl ReadableTable<u64, &'static [u8]>, &impl ReadableTable<&'static [u8], u64>) {
        (&self.nodes, &self.names)
    }
}

impl<'a> Writer<'a> {
    fn open(transaction: &'a WriteTransaction, claims: &'a Mutex<[Claims; 2]>) -> Result<Self> {
        let saved_counters = transaction.open_table(COUNTERS)?;
        let counters = decoded(saved_counters.get(())?)?.unwrap_or_default();
        Ok(Self {
            counters,
            claims,
            nodes: transaction.open_table(NODES)?,
            names: transaction.open_table(NAMES)?,
            identities: transaction.open_table(IDENTITIES)?,
            journal: transaction.open_table(JOURNAL)?,
            reshaped: transaction.open_table(RESHAPED)?,
            found: transaction.open_table(FOUND)?,
            saved_counters,
        })
    }

    fn close(mut self) -> Result<()> {
        self.saved_counters.insert((), &*self.counters.encode())?;
        Ok(())
    }

    pub fn has_name(&self, path: &RelPath) -> Result<bool> {
        Ok(self.names.get(path.as_bytes())?.is_some())
    }

    pub fn node_with_identity(&self, identity: u64) -> Result<Option<Node>> {
        self.identities.get(identity)?.map_or(Ok(None), |id| self.node(id.value()))
    }

    pub fn save(&mut self, node: &Node) -> Result<()> {
        self.nodes.insert(node.id, &*node.encode())?;
        Ok(())
    }

    /// Makes the node findable by its path and identity.
    pub fn link(&mut self, node: &Node) -> Result<()> {
        self.names.insert(node.path.as_bytes(), node.id)?;
        node.identity.map(|identity| self.identities.insert(identity, node.id)).transpose()?;
        Ok(())
    }

    pub fn unlink(&mut self, node: &Node) -> Result<()> {
        self.names.remove(node.path.as_bytes())?;
        // A hard link may have taken the identity over.
        if let Some(identity) = node.identity
            && self.identities.get(identity)?.is_some_and(|id| id.value() == node.id)
        {
            self.identities.remove(identity)?;
        }
        Ok(())
    }

    /// Adds an entry for `node` at its present path. The caller saves the node.
    pub fn journal(&mut self, node: &mut Node, lane: Lane, change: Change) -> Result<u64> {
        // An entry for a buried node would have a replica overwrite or delete whatever has its path now.
        anyhow::ensure!(node.gone.is_none(), "{} was to be journalled after its end", node.path);
        let head = self.counters.heads[lane];
        let position = self.counters.last + 1;
        let mut entry = Entry {
            node: node.id,
            path: node.path.clone(),
            change,
            seen_at: Timestamp::now(),
            since: position,
            after: 0,
            supersedes: None,
        };
        entry.after = self.prerequisite(node, lane, &entry)?;
        for path in entry.reshapes().filter(|_| lane == Lane::Ordered) {
            self.reshaped.insert(path.as_bytes(), position)?;
        }
        if entry.change.size().is_some() || matches!(entry.change, Change::Delete(_)) {
            entry.supersedes = node.latest.replace((lane, position));
        }
        // One busy file makes one entry while no subordinate is reading.
        let may_merge = entry.supersedes == Some((lane, head));
        let last: Option<Entry> = if may_merge { decoded(self.journal.get((lane as u8, head))?)? } else { None };
        if let Some(last) = last
            && let Some(change) = last.change.then(&entry.change)
            && self.claim_for_merge(lane, head, position)
        {
            self.journal.remove((lane as u8, head))?;
            self.counters.bytes = self.counters.bytes.wrapping_sub(last.change.bytes());
            entry = Entry { change, after: entry.after.max(last.after), ..last };
        }
        if matches!(entry.change, Change::Whole { .. }) {
            node.rewritten = position;
        }
        self.counters.bytes = self.counters.bytes.wrapping_add(entry.change.bytes());
        (self.counters.last, self.counters.heads[lane], node.touched[lane]) = (position, position, position);
        self.journal.insert((lane as u8, position), &*entry.encode())?;
        Ok(position)
    }

    /// Has urgent entries under the directory `path` wait for the entry at `position`, which changes its access.
    pub fn guard_dir(&mut self, path: &RelPath, position: u64) -> Result<()> {
        self.reshaped.insert(path.as_bytes(), position)?;
        Ok(())
    }

    fn claim_for_merge(&self, lane: Lane, head: u64, position: u64) -> bool {
        let claims = &mut self.claims.lock()[lane];
        let is_unread = head > claims.read_up_to;
        if is_unread {
            claims.merged_into = position;
        }
        is_unread
    }

    fn prerequisite(&self, node: &Node, lane: Lane, entry: &Entry) -> Result<u64> {
        let mut after = match (lane, &entry.change) {
            (Lane::Ordered, Change::Tail { .. } | Change::Touch) => return Ok(node.touched[Lane::Urgent]),
            (Lane::Ordered, _) => return Ok(self.counters.heads[Lane::Urgent]),
            (Lane::Urgent, Change::Rename { replaces, .. }) => {
                self.node(*replaces)?.map_or(0, |victim| victim.touched[Lane::Ordered])
            }
            (Lane::Urgent, _) => 0,
        };
        for path in entry.reshapes().chain([&entry.path]).flat_map(RelPath::ancestry) {
            after = after.max(self.reshaped.get(path.as_bytes())?.map_or(0, |position| position.value()));
        }
        Ok(after.max(node.touched[Lane::Ordered]))
    }

    /// Drops history that every subordinate has passed. Returns how many entries it went through.
    pub fn trim(&mut self, passed: [u64; 2], most: usize) -> Result<usize> {
        let mut count = 0;
        for lane in Lane::ALL {
            let entries: Vec<_> =
                entries_after(&self.journal, lane, self.counters.floors[lane])?.take(most).collect::<Result<_>>()?;
            let is_passed = |(position, entry): &(u64, Entry)| {
                *position <= passed[lane] && entry.supersedes.is_none_or(|(lane, old)| old <= passed[lane])
            };
            for (position, entry) in entries.into_iter().take_while(is_passed) {
                if let Some((lane, old)) = entry.supersedes {
                    self.journal.remove((lane as u8, old))?;
                }
                for path in entry.reshapes().chain((entry.change == Change::Touch).then_some(&entry.path)) {
                    if self.reshaped.get(path.as_bytes())?.is_some_and(|last| last.value() == position) {
                        self.reshaped.remove(path.as_bytes())?;
                    }
                }
                if entry.change.size().is_none() {
                    self.journal.remove((lane as u8, position))?;
                }
                if matches!(entry.change, Change::Delete(_)) {
                    self.nodes.remove(entry.node)?;
                }
                self.counters.floors[lane] = position;
                count += 1;
            }
        }
        Ok(count)
    }

    pub fn push_found(&mut self, scan: u64, mtime: Timestamp, path: &RelPath) -> Result<()> {
        self.found.insert((scan, mtime.seconds, mtime.nanos, path.as_bytes()), ())?;
        Ok(())
    }

    /// Takes a scan's oldest finding.
    pub fn pop_found(&mut self, scan: u64) -> Result<Option<RelPath>> {
        let first =
            self.found.range((scan, i64::MIN, 0, &[][..])..(scan + 1, i64::MIN, 0, &[][..]))?.next().transpose()?;
        let Some((seconds, nanos, path)) = first.map(|(key, _)| (key.value().1, key.value().2, key.value().3.to_vec()))
        else {
            return Ok(None);
        };
        self.found.remove((scan, seconds, nanos, &path[..]))?;
        Ok(Some(path.try_into()?))
    }
}
