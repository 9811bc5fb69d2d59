//! `POOL=embedded`: the catalogue in the daemon's memory, with each change synced to a file first.

use std::path::PathBuf;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use redb::{Database, ReadableTable, TableDefinition};

use super::{Memory, Write};
use crate::pool::records::CATALOGUE_FORMAT;
use crate::store::database;
use crate::wire::request::{Answer, Call};

const RECORDS: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("records");

pub struct Embedded {
    path: PathBuf,
    /// `None` at first and after a failed write, whose outcome only the file knows.
    open: Mutex<Option<(Database, Memory)>>,
}

fn persist(database: &Database, writes: &[Write]) -> Result<()> {
    if writes.iter().all(|write| write.lease.is_some()) {
        return Ok(());
    }
    let transaction = database.begin_write()?;
    let mut records = transaction.open_table(RECORDS)?;
    for write in writes.iter().filter(|write| write.lease.is_none()) {
        match &write.value {
            Some(value) => drop(records.insert(&*write.key, &**value)?),
            None => drop(records.remove(&*write.key)?),
        }
    }
    drop(records);
    Ok(transaction.commit()?)
}

impl Embedded {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: Mutex::default() }
    }

    fn load(&self) -> Result<(Database, Memory)> {
        let database = database::open(&self.path, CATALOGUE_FORMAT.into())?;
        let transaction = database.begin_write()?;
        let table = transaction.open_table(RECORDS)?;
        let records =
            table.iter()?.map(|record| record.map(|(key, value)| (key.value().to_owned(), value.value().to_vec())));
        let memory = Memory::new(records.collect::<Result<Vec<_>, _>>()?.into_iter());
        drop(table);
        drop(transaction);
        Ok((database, memory))
    }

    pub fn serve(&self, call: &Call) -> Result<Answer> {
        let mut open = self.open.lock();
        let (database, mut memory) = open.take().map_or_else(|| self.load(), Ok)?;
        let mut is_sound = true;
        let response = memory.serve(call, tokio::time::Instant::now(), |writes| {
            persist(&database, writes)
                .inspect_err(|_| is_sound = false)
                .with_context(|| format!("cannot write {}", self.path.display()))
        });
        *open = is_sound.then_some((database, memory));
        response
    }
}
