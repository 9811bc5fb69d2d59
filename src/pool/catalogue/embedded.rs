//! `POOL=embedded`: the catalogue in the daemon's memory, with each change synced to a file first. Touches the disk and
//! the clock, and every call blocks.

use std::path::PathBuf;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use redb::{Database, ReadableTable, TableDefinition};

use super::memory::Memory;
use super::txn::Write;
use crate::pool::records::CATALOGUE_FORMAT;
use crate::store::database;
use crate::wire::request::{Answer, Call};

const RECORDS: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("records");

/// The open file, and the records that it holds.
struct LoadedCatalogue {
    database: Database,
    memory: Memory,
}

pub struct Embedded {
    path: PathBuf,
    /// Nothing is loaded at first, or after a failed write, whose outcome only the file knows.
    loaded: Mutex<Option<LoadedCatalogue>>,
}

fn read_records(database: &Database) -> Result<Memory> {
    // Only a write transaction can open a table that does not exist yet.
    let transaction = database.begin_write()?;
    let table = transaction.open_table(RECORDS)?;
    let mut records = Vec::new();
    for record in table.iter()? {
        let (key, value) = record?;
        records.push((key.value().to_owned(), value.value().to_vec()));
    }
    Ok(Memory::new(records.into_iter()))
}

/// Leased keys stay out of the file, because no lease outlives the daemon.
fn persist(database: &Database, writes: &[Write]) -> Result<()> {
    if writes.iter().all(|write| write.lease.is_some()) {
        return Ok(());
    }
    let transaction = database.begin_write()?;
    let mut records = transaction.open_table(RECORDS)?;
    for write in writes.iter().filter(|write| write.lease.is_none()) {
        match &write.value {
            Some(value) => records.insert(write.key.as_str(), value.as_slice())?,
            None => records.remove(write.key.as_str())?,
        };
    }
    drop(records);
    Ok(transaction.commit()?)
}

impl Embedded {
    /// The file is opened by the first request.
    pub fn new(path: PathBuf) -> Self {
        Self { path, loaded: Mutex::default() }
    }

    fn load(&self) -> Result<LoadedCatalogue> {
        let database = database::open(&self.path, CATALOGUE_FORMAT.into())?;
        let memory = read_records(&database)?;
        Ok(LoadedCatalogue { database, memory })
    }

    pub fn serve(&self, call: &Call) -> Result<Answer> {
        let mut loaded = self.loaded.lock();
        let mut catalogue = match loaded.take() {
            Some(catalogue) => catalogue,
            None => self.load()?,
        };
        let mut has_failed_write = false;
        let answer = catalogue.memory.serve(call, tokio::time::Instant::now(), |writes| {
            let outcome = persist(&catalogue.database, writes);
            has_failed_write = outcome.is_err();
            outcome.with_context(|| format!("cannot write {}", self.path.display()))
        });
        if !has_failed_write {
            *loaded = Some(catalogue);
        }
        answer
    }
}
