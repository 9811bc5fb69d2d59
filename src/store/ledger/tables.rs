//! The ledger's tables of files, which always change together. This module only stores and fetches.

use anyhow::Result;
use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};

use super::format;
use super::record::Record;
use crate::store::database::page;
use crate::wire::RelPath;

pub type RecordTable<'a> = Table<'a, &'static [u8], &'static [u8]>;

pub const RECORDS: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new("records");
/// The paths whose records the master must settle.
pub const DOUBTS: TableDefinition<'_, &[u8], ()> = TableDefinition::new("doubts");
/// The last records of files that came from a master, and that the present one does not stand behind.
pub const FORMER: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new("former");
pub const PAGE_RECORDS: usize = 1024;

pub struct RecordTables<'a> {
    pub records: RecordTable<'a>,
    doubts: Table<'a, &'static [u8], ()>,
    pub former: RecordTable<'a>,
}

pub fn read_record(table: &impl ReadableTable<&'static [u8], &'static [u8]>, path: &RelPath) -> Result<Option<Record>> {
    table.get(path.as_bytes())?.map(|bytes| format::decode(bytes.value())).transpose()
}

pub fn read_page(
    table: &impl ReadableTable<&'static [u8], &'static [u8]>,
    top: &RelPath,
    after: Option<&RelPath>,
) -> Result<Vec<(RelPath, Record)>> {
    page(table, top, after, PAGE_RECORDS, format::decode)
}

impl<'a> RecordTables<'a> {
    pub fn open(transaction: &'a WriteTransaction) -> Result<Self> {
        Ok(Self {
            records: transaction.open_table(RECORDS)?,
            doubts: transaction.open_table(DOUBTS)?,
            former: transaction.open_table(FORMER)?,
        })
    }

    /// Returns what was last known of a file that was written at the path, if the new record is of one too.
    pub fn set(&mut self, path: &RelPath, record: Option<&Record>) -> Result<Option<Record>> {
        let key = path.as_bytes();
        if record.is_some_and(|record| record.trust.is_doubt()) {
            self.doubts.insert(key, ())?;
        } else {
            self.doubts.remove(key)?;
        }
        let Some(record) = record else {
            self.records.remove(key)?;
            return Ok(None);
        };
        let old = self.records.insert(key, &*format::encode(record))?.map(|old| format::decode(old.value()));
        if let Some(old) = old.transpose()?.filter(|old| old.stat.is_some()) {
            return Ok(Some(old));
        }
        let former = record.stat.map(|_| self.former.remove(key)).transpose()?.flatten();
        former.map(|former| format::decode(former.value())).transpose()
    }

    /// Remembers a record that is being given up, if a file was written for it.
    pub fn keep_as_former(&mut self, path: &RelPath, record: &Record) -> Result<()> {
        if record.stat.is_some() {
            self.former.insert(path.as_bytes(), &*format::encode(record))?;
        }
        Ok(())
    }

    /// Visits each record at or under `top`, a page at a time, so that `visit` may change the tables.
    pub fn visit_under(
        &mut self,
        table: for<'t> fn(&'t Self) -> &'t RecordTable<'a>,
        top: &RelPath,
        mut visit: impl FnMut(&mut Self, &RelPath, Record) -> Result<()>,
    ) -> Result<()> {
        let mut after = None;
        loop {
            let mut records = read_page(table(self), top, after.as_ref())?;
            for (path, record) in &records {
                visit(self, path, *record)?;
            }
            after = records.pop().map(|(path, _)| path);
            if after.is_none() {
                return Ok(());
            }
        }
    }

    pub fn move_tree(&mut self, from: &RelPath, to: &RelPath) -> Result<()> {
        let move_former = |tables: &mut Self, path: &RelPath, record| {
            tables.former.remove(path.as_bytes())?;
            path.rebased(from, to).map_or(Ok(()), |moved| tables.keep_as_former(&moved, &record))
        };
        let move_record = |tables: &mut Self, path: &RelPath, record| {
            tables.set(path, None)?;
            path.rebased(from, to).map_or(Ok(()), |moved| tables.set(&moved, Some(&record)).map(drop))
        };
        self.visit_under(|tables| &tables.former, from, move_former)?;
        self.visit_under(|tables| &tables.records, from, move_record)
    }
}
