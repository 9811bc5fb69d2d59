//! Owns the index's file: its runs, its transactions, and when they reach the disk.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use redb::{Database, Durability, ReadableDatabase, ReadableTable, WriteTransaction};

use super::format;
use super::schema::{FOUND, HISTORY, RUNS, position_key};
use super::tables::{IndexSnapshot, IndexTransaction};
use crate::replication::master::decisions::index::{Claims, EntryKey, IndexRun, ReadIndex, WriteIndex};
use crate::replication::master::decisions::watcher::PeerPositions;
use crate::store::database::{self, NUMBERS};
use crate::wire::Timestamp;
use crate::wire::control::Lane;

const MOST_RUNS_IN_HISTORY: u64 = 64;
/// A crash loses the end of the journal, which a subordinate may have heard. Each run skips more positions than that
/// can be, so that no position is given out twice and subordinates stay comparable.
const POSITIONS_BETWEEN_RUNS: u64 = 10_000_000;
const BORN: &str = "born";

pub struct Index {
    database: Database,
    path: PathBuf,
    pub run: IndexRun,
    /// The ids of the latest runs, newest first.
    pub history: Vec<u64>,
    /// When the index was made, in microseconds.
    pub born: u64,
    claims: Mutex<[Claims; 2]>,
}

impl Index {
    /// Begins a new run.
    pub fn open(path: &Path) -> Result<Self> {
        let database = database::open_migrating(path, format::FORMAT, format::migrate)?;
        let id = u64::from_le_bytes(crate::config::random()?);
        let claims = Mutex::default();
        let transaction = database.begin_write()?;
        transaction.delete_table(FOUND)?;
        let mut tables = IndexTransaction::open(&transaction, &claims)?;
        let previous = tables.counters();
        let start =
            if previous.run == 0 { 0 } else { (previous.last / POSITIONS_BETWEEN_RUNS + 2) * POSITIONS_BETWEEN_RUNS };
        tables.counters_mut().run = id;
        tables.counters_mut().last = start;
        tables.close()?;
        transaction.open_table(RUNS)?.insert(previous.run, previous.last)?;
        let history = add_to_history(&transaction, id)?;
        let born = birth_time(&transaction)?;
        transaction.commit()?;
        *claims.lock() = previous.heads.map(Claims::starting_at);
        Ok(Self { database, path: path.into(), run: IndexRun { id, start }, history, born, claims })
    }

    /// See [`Claims::claim_for_sending`].
    pub fn claim_for_sending(&self, head: EntryKey) -> bool {
        self.claims.lock()[head.lane].claim_for_sending(head.position)
    }

    /// The position up to which the journal still has what a subordinate heard in `run`.
    pub fn valid_through(&self, run: u64) -> Result<u64> {
        let known = self.database.begin_read()?.open_table(RUNS)?.get(run)?.map_or(0, |end| end.value());
        Ok(if run == self.run.id { u64::MAX } else { known })
    }

    /// A subordinate's positions as last saved. Only its own word counts once it is connected.
    pub fn saved_positions(&self, address: &str) -> Result<[u64; 2]> {
        let numbers = self.database.begin_read()?.open_table(NUMBERS)?;
        let position = |lane| database::number(&numbers, &position_key(address, lane));
        Ok([position(Lane::Ordered)?, position(Lane::Urgent)?])
    }

    pub fn read(&self) -> Result<IndexSnapshot> {
        IndexSnapshot::open(&self.database.begin_read()?)
    }

    /// Changes are visible at once, and on disk after the next `flush`, unless they require durability.
    /// What a crash loses, the first scan finds again.
    pub fn write<T>(&self, change: impl FnOnce(&mut dyn WriteIndex) -> Result<T>) -> Result<T> {
        let mut transaction = self.database.begin_write()?;
        let mut tables = IndexTransaction::open(&transaction, &self.claims)?;
        let result = change(&mut tables)?;
        let durability = if tables.must_be_durable { Durability::Immediate } else { Durability::None };
        tables.close()?;
        transaction.set_durability(durability)?;
        transaction.commit()?;
        Ok(result)
    }

    pub fn flush(&self, peers: &[PeerPositions]) -> Result<()> {
        let transaction = self.database.begin_write()?;
        for PeerPositions { address, positions } in peers {
            let mut numbers = transaction.open_table(NUMBERS)?;
            for lane in Lane::ALL {
                numbers.insert(&*position_key(address, lane), positions[lane])?;
            }
        }
        Ok(transaction.commit()?)
    }

    pub fn explain_failure(&self, error: &anyhow::Error) -> anyhow::Error {
        let path = self.path.display();
        anyhow!(
            "cannot write the index {path}: {error:#}; if its disk is full, free some space, and replication resumes"
        )
    }
}

fn birth_time(transaction: &WriteTransaction) -> Result<u64> {
    let mut numbers = transaction.open_table(NUMBERS)?;
    let born = Some(database::number(&numbers, BORN)?).filter(|born| *born > 0).unwrap_or(Timestamp::now().micros());
    numbers.insert(BORN, born)?;
    Ok(born)
}

/// Returns the history, newest first.
fn add_to_history(transaction: &WriteTransaction, run: u64) -> Result<Vec<u64>> {
    let mut history = transaction.open_table(HISTORY)?;
    let number = history.last()?.map_or(0, |(number, _)| number.value() + 1);
    history.insert(number, run)?;
    if let Some(too_old) = number.checked_sub(MOST_RUNS_IN_HISTORY) {
        history.remove(too_old)?;
    }
    history.iter()?.rev().map(|row| Ok(row.map(|(_, run)| run.value())?)).collect()
}
