//! A subordinate's record of the files that it wrote for its master, and of how far it has got.
//!
//! A file is ours only while it still looks as its record says. A record reaches the disk after
//! the file did, so a crash can only make the ledger claim too little. The log of intents makes that up.

mod format;
mod intents;

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use redb::{Database, ReadableDatabase, ReadableTable, Table, TableDefinition, WriteTransaction};

use intents::IntentLog;
pub use intents::IntentRecord;

use super::Tree;
use super::database::{self, NUMBERS, number, page};
use crate::wire::control::Lane;
use crate::wire::{RelPath, Stat};

const RECORDS: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new("records");
/// The paths whose records the master must settle.
const DOUBTS: TableDefinition<'_, &[u8], ()> = TableDefinition::new("doubts");
const RUN: &str = "run";
const MARKS: [&str; 2] = ["ordered_mark", "urgent_mark"];
/// For each lane, the number of the last note of intents whose changes are committed.
const LAST_INTENTS: [&str; 2] = ["ordered_intent", "urgent_intent"];
const PAGE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    Sound,
    /// The master's file may differ in bytes that were not read again.
    Unchecked,
    /// The file is missing, was changed here, or missed a change.
    Stale,
    /// The file should have left this path, and could not be deleted or renamed.
    Doomed,
    /// The master no longer has this file. If it is a journal, it goes when its database next arrives.
    Spent,
}

impl Trust {
    /// Whether the file holds what the master last sent.
    pub fn is_current(self) -> bool {
        matches!(self, Self::Sound | Self::Unchecked)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub lineage: u64,
    pub as_of: u64,
    pub version: u64,
    /// How the file looked when we last wrote it.
    pub stat: Option<Stat>,
    pub trust: Trust,
}

impl Record {
    /// For a file that should be here but that we did not write.
    pub fn missing(lineage: u64) -> Self {
        Self { lineage, as_of: 0, version: 0, stat: None, trust: Trust::Stale }
    }

    pub fn describes(&self, found: &Stat) -> bool {
        self.stat.is_some_and(|written| written.matches(found))
    }
}

pub enum LedgerChange {
    Set(RelPath, Option<Record>),
    /// A directory was renamed.
    MoveTree {
        from: RelPath,
        to: RelPath,
    },
}

pub struct Ledger {
    database: Database,
    /// Records of files that are published but not yet synced.
    pending: Mutex<HashMap<RelPath, Option<Record>>>,
    intents: Mutex<IntentLog>,
    /// Held shared while files and their records change, and exclusively to see both at rest.
    pub publishing: RwLock<()>,
}

struct Tables<'a> {
    records: Table<'a, &'static [u8], &'static [u8]>,
    doubts: Table<'a, &'static [u8], ()>,
}

fn get(records: &impl ReadableTable<&'static [u8], &'static [u8]>, path: &RelPath) -> Result<Option<Record>> {
    records.get(path.as_bytes())?.map(|bytes| format::decode(bytes.value())).transpose()
}

impl<'a> Tables<'a> {
    fn open(transaction: &'a WriteTransaction) -> Result<Self> {
        Ok(Self { records: transaction.open_table(RECORDS)?, doubts: transaction.open_table(DOUBTS)? })
    }

    fn set(&mut self, path: &RelPath, record: Option<&Record>) -> Result<()> {
        match record {
            Some(record) => drop(self.records.insert(path.as_bytes(), &*format::encode(record))?),
            None => drop(self.records.remove(path.as_bytes())?),
        }
        match record {
            Some(record) if !matches!(record.trust, Trust::Sound | Trust::Spent) => {
                drop(self.doubts.insert(path.as_bytes(), ())?)
            }
            _ => drop(self.doubts.remove(path.as_bytes())?),
        }
        Ok(())
    }

    fn each(&mut self, top: &RelPath, mut visit: impl FnMut(&mut Self, &RelPath, Record) -> Result<()>) -> Result<()> {
        let mut after = None;
        loop {
            let mut paths = page(&self.records, top, after.as_ref(), PAGE)?;
            for path in &paths {
                if let Some(record) = get(&self.records, path)? {
                    visit(self, path, record)?;
                }
            }
            after = paths.pop();
            if after.is_none() {
                return Ok(());
            }
        }
    }

    /// Records the file that an intent explains, as one that must be compared again.
    fn claim(&mut self, tree: &Tree, intent: &IntentRecord) -> Result<()> {
        let path = intent.path()?;
        let Some(found) = tree.stat(&path).ok().flatten().filter(|found| intent.explains(found)) else { return Ok(()) };
        if get(&self.records, &path)?.is_some_and(|record| record.describes(&found)) {
            return Ok(());
        }
        self.set(&path, Some(&Record { as_of: intent.as_of, stat: Some(found), ..Record::missing(intent.lineage) }))
    }

    fn move_tree(&mut self, from: &RelPath, to: &RelPath) -> Result<()> {
        self.each(from, |tables, path, record| {
            tables.set(path, None)?;
            path.rebased(from, to).map_or(Ok(()), |moved| tables.set(&moved, Some(&record)))
        })
    }
}

impl Ledger {
    pub fn open(path: &Path) -> Result<Self> {
        let ledger = Self {
            database: database::open_migrating(path, format::FORMAT, format::migrate)?,
            pending: Mutex::default(),
            intents: Mutex::new(IntentLog::open(&path.with_extension("intents"))?),
            publishing: RwLock::default(),
        };
        ledger.write(|_, _| Ok(()))?;
        Ok(ledger)
    }

    fn write(
        &self,
        change: impl FnOnce(&mut Tables<'_>, &mut Table<'_, &'static str, u64>) -> Result<()>,
    ) -> Result<()> {
        let transaction = self.database.begin_write()?;
        change(&mut Tables::open(&transaction)?, &mut transaction.open_table(NUMBERS)?)?;
        Ok(transaction.commit()?)
    }

    pub fn is_usable(&self) -> bool {
        self.database.begin_write().is_ok() && self.position().is_ok()
    }

    /// The master's run last heard from, and the durable mark of each lane.
    pub fn position(&self) -> Result<(u64, [u64; 2])> {
        let numbers = self.database.begin_read()?.open_table(NUMBERS)?;
        Ok((number(&numbers, RUN)?, [number(&numbers, MARKS[0])?, number(&numbers, MARKS[1])?]))
    }

    /// Takes back the files that the last session published and did not record. Call it before each session.
    pub fn recover(&self, tree: &Tree) -> Result<()> {
        let mut log = self.intents.lock();
        let numbers = self.database.begin_read()?.open_table(NUMBERS)?;
        let committed = [number(&numbers, LAST_INTENTS[0])?, number(&numbers, LAST_INTENTS[1])?];
        let intents = log.read(committed)?;
        if !intents.is_empty() {
            self.write(|tables, _| intents.iter().try_for_each(|intent| tables.claim(tree, intent)))?;
        }
        Ok(log.restart(committed[0].max(committed[1]))?)
    }

    /// Notes changes that are about to be made, and returns the number of the note.
    pub fn intend(&self, lane: Lane, intents: Vec<IntentRecord>) -> std::io::Result<u64> {
        self.intents.lock().append(lane, intents)
    }

    /// Call before the changes are synced, so that their intents reach the disk no later.
    pub fn start_writing_intents(&self) {
        self.intents.lock().start_write_back();
    }

    /// Begins a session. A master in a new run may have lost the end of its journal, and the bytes
    /// that it described; files written from that part stop being its to overwrite.
    pub fn resume(&self, run: u64, valid_through: u64) -> Result<()> {
        self.pending.lock().clear();
        if self.position()?.0 == run {
            return Ok(());
        }
        self.write(|tables, numbers| {
            numbers.insert(RUN, run)?;
            for name in MARKS {
                numbers.insert(name, number(numbers, name)?.min(valid_through))?;
            }
            tables.each(&RelPath::ROOT, |tables, path, record| match valid_through {
                0 => tables.set(path, None),
                _ if record.as_of.max(record.lineage) > valid_through => tables.set(path, Some(&Record::missing(0))),
                _ => Ok(()),
            })
        })
    }

    pub fn get(&self, path: &RelPath) -> Result<Option<Record>> {
        if let Some(record) = self.pending.lock().get(path) {
            return Ok(*record);
        }
        get(&self.database.begin_read()?.open_table(RECORDS)?, path)
    }

    /// Makes a record visible before it is committed.
    pub fn note(&self, path: &RelPath, record: Option<Record>) {
        self.pending.lock().insert(path.clone(), record);
    }

    /// Call once the files that these changes describe are synced.
    pub fn commit(&self, lane: Lane, position: u64, last_intent: u64, changes: &[LedgerChange]) -> Result<()> {
        self.write(|tables, numbers| {
            numbers.insert(MARKS[lane], number(numbers, MARKS[lane])?.max(position))?;
            numbers.insert(LAST_INTENTS[lane], number(numbers, LAST_INTENTS[lane])?.max(last_intent))?;
            changes.iter().try_for_each(|change| match change {
                LedgerChange::Set(path, record) => tables.set(path, record.as_ref()),
                LedgerChange::MoveTree { from, to } => tables.move_tree(from, to),
            })
        })?;
        self.intents.lock().committed(lane, last_intent)?;
        let mut pending = self.pending.lock();
        for change in changes {
            if let LedgerChange::Set(path, record) = change
                && pending.get(path) == Some(record)
            {
                pending.remove(path);
            }
        }
        Ok(())
    }

    /// Changes the trust in each record that is still as the caller saw it.
    pub fn set_trust(&self, seen: &[(RelPath, Record)], trust: Trust) -> Result<()> {
        if seen.is_empty() {
            return Ok(());
        }
        self.write(|tables, _| {
            for (path, record) in seen {
                if get(&tables.records, path)? == Some(*record) {
                    tables.set(path, Some(&Record { trust, ..*record }))?;
                }
            }
            Ok(())
        })
    }

    /// The next committed records at or under `top`.
    pub fn records(&self, top: &RelPath, after: Option<&RelPath>) -> Result<Vec<(RelPath, Record)>> {
        self.list(RECORDS, top, after, PAGE)
    }

    /// Like `records`, for those that the master must settle.
    pub fn doubts(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<(RelPath, Record)>> {
        self.list(DOUBTS, top, after, most)
    }

    fn list<V: redb::Value + 'static>(
        &self,
        keys: TableDefinition<'_, &'static [u8], V>,
        top: &RelPath,
        after: Option<&RelPath>,
        most: usize,
    ) -> Result<Vec<(RelPath, Record)>> {
        let transaction = self.database.begin_read()?;
        let records = transaction.open_table(RECORDS)?;
        let paths = page(&transaction.open_table(keys)?, top, after, most)?;
        paths
            .into_iter()
            .filter_map(|path| get(&records, &path).map(|record| Some((path, record?))).transpose())
            .collect()
    }
}
