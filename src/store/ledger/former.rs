//! What the ledger remembers of files that its master no longer has. Looks at the replica only to tidy.

use std::time::Duration;

use anyhow::Result;
use redb::ReadableDatabase;

use super::tables::{FORMER, RECORDS, read_page, read_record};
use super::{Ledger, Record};
use crate::store::Tree;
use crate::store::database::{NUMBERS, number};
use crate::wire::RelPath;

/// Not 0 while some former records may be of files that the master has yet to offer again.
pub(super) const AWAITS_OFFERS: &str = "awaits_offers";

impl Ledger {
    /// Whether a change that is not yet committed takes the record away from `path`.
    pub fn is_leaving(&self, path: &RelPath) -> bool {
        matches!(self.pending.lock().get(path), Some(None))
            || self.pending_move.lock().as_ref().is_some_and(|(from, _)| path.is_within(from))
    }

    /// The record of what a master last had written at `path`, whether or not it still has the file.
    pub fn last_known(&self, path: &RelPath) -> Result<Option<Record>> {
        let is_written = |record: &Record| record.stat.is_some();
        if let Some(record) = self.pending.lock().get(path).copied().flatten().filter(is_written) {
            return Ok(Some(record));
        }
        let old_path = self.pending_move.lock().as_ref().and_then(|(from, to)| path.rebased(to, from));
        let transaction = self.database.begin_read()?;
        for table in [RECORDS, FORMER] {
            let table = transaction.open_table(table)?;
            for place in [path].into_iter().chain(&old_path) {
                if let Some(record) = read_record(&table, place)?.filter(is_written) {
                    return Ok(Some(record));
                }
            }
        }
        Ok(None)
    }

    /// The next former records at or under `top`.
    pub fn former_records(&self, top: &RelPath, after: Option<&RelPath>) -> Result<Vec<(RelPath, Record)>> {
        read_page(&self.database.begin_read()?.open_table(FORMER)?, top, after)
    }

    pub fn drop_former(&self, paths: &[RelPath]) -> Result<()> {
        if paths.is_empty() {
            return Ok(());
        }
        self.write(|tables, _| paths.iter().try_for_each(|path| Ok(tables.former.remove(path.as_bytes()).map(drop)?)))
    }

    /// Drops the former records of files that are gone, and that were written more than `age` ago.
    pub fn tidy_former(&self, tree: &Tree, age: Duration) -> Result<()> {
        let mut after = None;
        while let records = self.former_records(&RelPath::ROOT, after.as_ref())?
            && let Some((last, _)) = records.last()
            && !self.awaits_offers()?
        {
            after = Some(last.clone());
            let mut lookups = tree.lookups();
            let is_obsolete = |(path, record): &(RelPath, Record)| {
                record.stat.is_none_or(|stat| stat.ctime.age() >= age) && matches!(lookups.stat(path), Ok(None))
            };
            self.drop_former(&records.into_iter().filter(is_obsolete).map(|(path, _)| path).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Whether the master has lost track of files here, and has not finished offering its own again.
    pub fn awaits_offers(&self) -> Result<bool> {
        Ok(number(&self.database.begin_read()?.open_table(NUMBERS)?, AWAITS_OFFERS)? != 0)
    }

    /// Call when the master has nothing left to send.
    pub fn note_all_offered(&self) -> Result<()> {
        if self.awaits_offers()? {
            self.write(|_, numbers| Ok(numbers.remove(AWAITS_OFFERS).map(drop)?))?;
        }
        Ok(())
    }
}
