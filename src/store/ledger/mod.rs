//! A subordinate's record of the files that it wrote for its master, and of its position in the master's journal.
//! Owns a redb file and the log of intents, and looks at the replica only to recover.
//!
//! A file is ours only while it still looks as its record says. A record reaches the disk after
//! the file did, so a crash can only make the ledger claim too little. The log of intents fills that gap.

mod events;
mod format;
mod former;
mod intents;
mod record;
mod tables;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use redb::{Database, ReadableDatabase, ReadableTable, Table};
use tokio::sync::watch;

pub use events::{ANY_EVENT, ArrivalEvent, ConsumedFile, present_event_position};
use intents::IntentLog;
pub use intents::IntentRecord;
pub use record::{PRESUMED_VERSION, Record, Trust};
use tables::{DOUBTS, RECORDS, RecordTables, read_page, read_record};

use super::database::{self, NUMBERS, number, page};
use super::redo;
use super::staging::Staging;
use super::tree::Tree;
use crate::wire::control::Lane;
use crate::wire::{Era, RelPath, Standing, Timestamp};

/// The master's run that was last heard from.
const RUN: &str = "run";
/// The durable position of each lane. The keys are stored, and so cannot be renamed.
const POSITIONS: [&str; 2] = ["ordered_mark", "urgent_mark"];
/// For each lane, the number of the last note of intents whose changes are committed.
const LAST_INTENTS: [&str; 2] = ["ordered_intent", "urgent_intent"];
/// How far equalizing has brought each lane. A master resumes from `POSITIONS` all the same.
const EQUALIZED: [&str; 2] = ["ordered_equalized", "urgent_equalized"];
const TERM: &str = "term";
const INDEX_BORN: &str = "index_born";
/// In microseconds.
const CHANGED_AT: &str = "changed_at";

pub enum LedgerChange {
    Set(RelPath, Option<Record>),
    /// Like `Set`, and adds an event unless the path has had this record's arrival already.
    Arrive(RelPath, Record),
    /// The master no longer has the file of this record, which stays where it is.
    Leave(RelPath, Record),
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
    /// The old and the new path of a directory whose records have yet to follow it.
    pending_move: Mutex<Option<(RelPath, RelPath)>>,
    intents: Mutex<IntentLog>,
    /// This lock is held shared while files and their records change, and exclusively to see both at rest.
    pub publishing: RwLock<()>,
    /// The position of the latest event.
    pub last_event: watch::Sender<u64>,
    hooked: AtomicU64,
    /// The file on which the hook is running.
    lent: Mutex<Option<RelPath>>,
    has_failed: AtomicBool,
}

/// Reads a number that is stored once for each lane.
fn lane_numbers(numbers: &impl ReadableTable<&'static str, u64>, names: [&str; 2]) -> Result<[u64; 2]> {
    let [ordered, urgent] = names;
    Ok([number(numbers, ordered)?, number(numbers, urgent)?])
}

/// Records the file that an intent explains, as one that must be compared again.
fn claim(tables: &mut RecordTables<'_>, tree: &Tree, intent: &IntentRecord) -> Result<()> {
    let path = intent.path()?;
    let earlier = read_record(&tables.records, &path)?;
    if intent.is_torn() {
        return tables
            .set(&path, Some(&Record { trust: Trust::Torn, ..earlier.unwrap_or(Record::missing(0)) }))
            .map(drop);
    }
    let Some(found) = tree.stat(&path).ok().flatten().filter(|found| intent.explains(found)) else { return Ok(()) };
    if earlier.is_some_and(|record| record.describes(&found)) {
        return Ok(());
    }
    let was_torn = earlier.is_some_and(|record| record.trust == Trust::Torn);
    set_keeping_arrival(tables, &path, Record::claimed(intent.lineage, intent.as_of, found, was_torn))
}

/// A record that names no arrival keeps the token of the file's last one, so that the arrival is not news again.
fn set_keeping_arrival(tables: &mut RecordTables<'_>, path: &RelPath, record: Record) -> Result<()> {
    let is_same_file = |old: &Record| {
        old.lineage == record.lineage || old.stat.map(|stat| stat.inode) == record.stat.map(|stat| stat.inode)
    };
    let old = tables.set(path, Some(&record))?;
    if let Some(old) = old.filter(|old| record.arrival == 0 && old.arrival != 0 && is_same_file(old)) {
        tables.set(path, Some(&Record { arrival: old.arrival, ..record }))?;
    }
    Ok(())
}

impl Ledger {
    pub fn open(path: &Path) -> Result<Self> {
        let ledger = Self {
            database: database::open_migrating(path, format::FORMAT, format::migrate)?,
            pending: Mutex::default(),
            intents: Mutex::new(IntentLog::open(&path.with_extension("intents"))?),
            publishing: RwLock::default(),
            pending_move: Mutex::default(),
            last_event: watch::Sender::new(0),
            hooked: AtomicU64::new(0),
            lent: Mutex::default(),
            has_failed: AtomicBool::new(false),
        };
        // An empty write creates the tables, which reads expect to find.
        ledger.write(|_, _| Ok(()))?;
        ledger.load_events()?;
        Ok(ledger)
    }

    fn write(
        &self,
        change: impl FnOnce(&mut RecordTables<'_>, &mut Table<'_, &'static str, u64>) -> Result<()>,
    ) -> Result<()> {
        let transaction = self.database.begin_write()?;
        change(&mut RecordTables::open(&transaction)?, &mut transaction.open_table(NUMBERS)?)?;
        Ok(transaction.commit()?)
    }

    /// After an I/O error redb refuses everything until it is opened again.
    pub fn is_usable(&self) -> bool {
        let is_usable = self.database.begin_write().is_ok() && self.position().is_ok();
        self.has_failed.fetch_or(!is_usable, Relaxed);
        is_usable
    }

    /// Whether `is_usable` has said no. Every holder must then let go of the ledger.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// The master's run last heard from, and the durable position of each lane.
    pub fn position(&self) -> Result<(u64, [u64; 2])> {
        let numbers = self.database.begin_read()?.open_table(NUMBERS)?;
        Ok((number(&numbers, RUN)?, lane_numbers(&numbers, POSITIONS)?))
    }

    pub fn standing(&self) -> Result<Standing> {
        let numbers = self.database.begin_read()?.open_table(NUMBERS)?;
        let [received, equalized] = [lane_numbers(&numbers, POSITIONS)?, lane_numbers(&numbers, EQUALIZED)?];
        Ok(Standing {
            era: Era { term: number(&numbers, TERM)?, index_born: number(&numbers, INDEX_BORN)? },
            positions: Lane::ALL.map(|lane| received[lane].max(equalized[lane])),
            changed_at: Some(number(&numbers, CHANGED_AT)?).filter(|micros| *micros > 0).map(Timestamp::from_micros),
        })
    }

    /// Call once the replica has all that another has at these positions of the same era.
    pub fn note_equalized(&self, positions: [u64; 2]) -> Result<()> {
        self.write(|_, numbers| {
            for lane in Lane::ALL {
                numbers.insert(EQUALIZED[lane], number(numbers, EQUALIZED[lane])?.max(positions[lane]))?;
            }
            Ok(())
        })
    }

    /// Takes back the files that the last session published and did not record. Call it before each session.
    pub fn recover(&self, tree: &Tree) -> Result<()> {
        let mut log = self.intents.lock();
        let numbers = self.database.begin_read()?.open_table(NUMBERS)?;
        let committed = lane_numbers(&numbers, LAST_INTENTS)?;
        let intents = log.read(committed)?;
        if !intents.is_empty() {
            self.write(|tables, _| intents.iter().try_for_each(|intent| claim(tables, tree, intent)))?;
        }
        Ok(log.restart(committed[Lane::Ordered].max(committed[Lane::Urgent]))?)
    }

    /// Finishes the patches in place that a crash or a fault cut short, and takes their files back.
    pub fn finish_patches(&self, tree: &Tree, staging: &Staging) -> Result<()> {
        redo::recover(tree, staging, |path, redo| {
            let record = tree.stat(path)?.map(|found| Record::claimed(redo.lineage, redo.as_of, found, redo.is_torn));
            self.write(|tables, _| match record {
                Some(record) => set_keeping_arrival(tables, path, record),
                None => tables.set(path, None).map(drop),
            })
        })
    }

    /// The files that are torn, as far as the first so many doubts show.
    pub fn torn_files(&self) -> Result<Vec<RelPath>> {
        const MOST_DOUBTS: usize = 100_000;
        let pending = self.pending.lock().clone();
        let committed = self.doubts(&RelPath::ROOT, None, MOST_DOUBTS)?;
        let records =
            committed.into_iter().chain(pending.into_iter().filter_map(|(path, record)| Some((path, record?))));
        // After a crash, some are known only to the intents until the next session.
        let committed = lane_numbers(&self.database.begin_read()?.open_table(NUMBERS)?, LAST_INTENTS)?;
        let intents = self.intents.lock().read(committed)?;
        let intended = intents.iter().filter(|intent| intent.is_torn()).filter_map(|intent| intent.path().ok());
        let torn: BTreeSet<_> =
            records.filter(|(_, record)| record.trust == Trust::Torn).map(|(path, _)| path).chain(intended).collect();
        Ok(torn.into_iter().collect())
    }

    /// Notes changes that are about to be made, and returns the number of the note.
    pub fn intend(&self, lane: Lane, intents: Vec<IntentRecord>) -> std::io::Result<u64> {
        self.intents.lock().append(lane, intents)
    }

    pub fn sync_intents(&self) -> std::io::Result<()> {
        self.intents.lock().sync()
    }

    /// Starts writing the log to disk. Call it before the changes are synced, so that their intents arrive no later.
    pub fn start_writing_intents(&self) {
        self.intents.lock().start_write_back();
    }

    /// Begins a session. A master in a new run may have lost the end of its journal, and the bytes
    /// that it described; files written from that part stop being its to overwrite.
    pub fn resume(&self, run: u64, valid_through: u64, era: Era) -> Result<()> {
        self.pending.lock().clear();
        self.pending_move.lock().take();
        let (last_run, _) = self.position()?;
        let last_era = self.standing()?.era;
        let is_same_era = last_era == era;
        let is_successor = (1..era.term).contains(&last_era.term);
        if last_run == run && is_same_era {
            return Ok(());
        }
        self.write(|tables, numbers| {
            numbers.insert(RUN, run)?;
            numbers.insert(TERM, era.term)?;
            numbers.insert(INDEX_BORN, era.index_born)?;
            for name in EQUALIZED.into_iter().filter(|_| !is_same_era || valid_through == 0) {
                numbers.remove(name)?;
            }
            for name in POSITIONS {
                numbers.insert(name, number(numbers, name)?.min(valid_through))?;
            }
            let disown = |tables: &mut RecordTables<'_>, path: &RelPath, record: Record| {
                let successor = match valid_through {
                    0 => record.inherited().filter(|_| is_successor),
                    _ if record.as_of.max(record.lineage) > valid_through => Some(Record::missing(0)),
                    _ => return Ok(()),
                };
                tables.set(path, successor.as_ref())?;
                numbers.insert(former::AWAITS_OFFERS, 1)?;
                // Another master has other tokens, so a consumed file is known to it only by its size and mtime.
                let arrival = if is_successor && record.trust == Trust::Consumed { 0 } else { record.arrival };
                match successor {
                    Some(Record { stat: Some(_), .. }) => Ok(()),
                    _ => tables.keep_as_former(path, &Record { arrival, ..record }),
                }
            };
            tables.visit_under(|tables| &tables.records, &RelPath::ROOT, disown)
        })
    }

    pub fn get(&self, path: &RelPath) -> Result<Option<Record>> {
        if let Some(record) = self.pending.lock().get(path) {
            return Ok(*record);
        }
        read_record(&self.database.begin_read()?.open_table(RECORDS)?, path)
    }

    /// Makes a record visible before it is committed.
    pub fn set_pending(&self, path: &RelPath, record: Option<Record>) {
        self.pending.lock().insert(path.clone(), record);
    }

    /// Makes the rename of a directory visible to `last_known` before it is committed.
    pub fn set_pending_move(&self, from: &RelPath, to: &RelPath) {
        *self.pending_move.lock() = Some((from.clone(), to.clone()));
    }

    /// Returns the files whose arrivals are news.
    fn apply<'a>(tables: &mut RecordTables<'_>, changes: &'a [LedgerChange]) -> Result<Vec<(&'a RelPath, &'a Record)>> {
        let mut arrived = Vec::new();
        for change in changes {
            match change {
                LedgerChange::Set(path, Some(record)) => set_keeping_arrival(tables, path, *record)?,
                LedgerChange::Set(path, None) => _ = tables.set(path, None)?,
                LedgerChange::Arrive(path, record) => {
                    let is_news = tables.set(path, Some(record))?.is_none_or(|old| old.arrival != record.arrival);
                    arrived.extend(is_news.then_some((path, record)));
                }
                LedgerChange::Leave(path, record) => {
                    // The committed record may know more: the hook changes it outside any batch.
                    let record = read_record(&tables.records, path)?.unwrap_or(*record);
                    tables.set(path, None)?;
                    tables.keep_as_former(path, &record)?;
                }
                LedgerChange::MoveTree { from, to } => tables.move_tree(from, to)?,
            }
        }
        Ok(arrived)
    }

    /// Stores the changes and the lane's new position together. Call it once the files that they describe are synced.
    pub fn commit(&self, lane: Lane, position: u64, last_intent: u64, changes: &[LedgerChange]) -> Result<()> {
        let transaction = self.database.begin_write()?;
        let mut numbers = transaction.open_table(NUMBERS)?;
        numbers.insert(POSITIONS[lane], number(&numbers, POSITIONS[lane])?.max(position))?;
        numbers.insert(LAST_INTENTS[lane], number(&numbers, LAST_INTENTS[lane])?.max(last_intent))?;
        if !changes.is_empty() {
            numbers.insert(CHANGED_AT, Timestamp::now().micros())?;
        }
        drop(numbers);
        let arrived = Self::apply(&mut RecordTables::open(&transaction)?, changes)?;
        if arrived.is_empty() {
            transaction.commit()?;
        } else {
            let mut last_position = events::LAST_POSITION.lock();
            let last_event = events::add(&transaction, &arrived, &mut last_position)?;
            transaction.commit()?;
            self.last_event.send_replace(last_event);
            ANY_EVENT.send_replace(());
        }
        self.intents.lock().drop_committed(lane, last_intent)?;
        let mut pending = self.pending.lock();
        for change in changes {
            let (path, record) = match change {
                LedgerChange::Set(path, record) => (path, *record),
                LedgerChange::Arrive(path, record) => (path, Some(*record)),
                LedgerChange::Leave(path, _) => (path, None),
                LedgerChange::MoveTree { .. } => {
                    self.pending_move.lock().take();
                    continue;
                }
            };
            if pending.get(path) == Some(&record) {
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
                if read_record(&tables.records, path)? == Some(*record) {
                    tables.set(path, Some(&Record { trust, ..*record }))?;
                }
            }
            Ok(())
        })
    }

    /// The next committed records at or under `top`.
    pub fn records(&self, top: &RelPath, after: Option<&RelPath>) -> Result<Vec<(RelPath, Record)>> {
        read_page(&self.database.begin_read()?.open_table(RECORDS)?, top, after)
    }

    /// Hands `visit` each committed record at or under `top`, until it returns false.
    pub fn each_record(&self, top: &RelPath, mut visit: impl FnMut(RelPath, Record) -> bool) -> Result<()> {
        let mut records = self.records(top, None)?;
        while let Some((last, _)) = records.last().cloned()
            && records.into_iter().all(|(path, record)| visit(path, record))
        {
            records = self.records(top, Some(&last))?;
        }
        Ok(())
    }

    /// Works like `records`, for those that the master must settle.
    pub fn doubts(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<(RelPath, Record)>> {
        let transaction = self.database.begin_read()?;
        let records = transaction.open_table(RECORDS)?;
        let paths = page(&transaction.open_table(DOUBTS)?, top, after, most, |()| Ok(()))?;
        let mut listed = Vec::new();
        for (path, ()) in paths {
            if let Some(record) = read_record(&records, &path)? {
                listed.push((path, record));
            }
        }
        Ok(listed)
    }
}
