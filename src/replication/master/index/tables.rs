//! [`ReadIndex`] and [`WriteIndex`] over redb's tables. This module only stores and fetches.

use anyhow::Result;
use parking_lot::Mutex;
use redb::{AccessGuard, ReadOnlyTable, ReadTransaction, ReadableTable, Table, WriteTransaction};

use super::buffered::{BufferedTable, Flush};
use super::format::StoredForm;
use super::schema::{BARRIERS, COUNTERS, FOUND, FoundKey, IDENTITIES, JOURNAL, JournalKey, NAMES, NODES};
use crate::io::parallel;
use crate::replication::master::decisions::index::{
    Claims, Counters, EntryKey, IndexNode, JournalEntries, JournalEntry, ReadIndex, WriteIndex,
};
use crate::store::database::page;
use crate::wire::control::Lane;
use crate::wire::{RelPath, Timestamp};

/// Fewer waiting rows than this are written sooner than threads are started.
const LEAST_PARALLEL_ROWS: usize = 256;
const ENTRIES_PER_READ: usize = 128;

fn decoded<T: StoredForm>(bytes: Option<AccessGuard<'_, &[u8]>>) -> Result<Option<T>> {
    bytes.map(|bytes| T::decode(bytes.value())).transpose()
}

fn journal_key(key: EntryKey) -> JournalKey {
    (key.lane as u8, key.position)
}

fn entries_after(
    journal: &impl ReadableTable<JournalKey, &'static [u8]>,
    lane: Lane,
    position: u64,
) -> Result<JournalEntries<'_>> {
    let rows = journal.range((lane as u8, position.saturating_add(1))..=(lane as u8, u64::MAX))?;
    Ok(Box::new(rows.map(|row| {
        let (key, bytes) = row?;
        let (_, position) = key.value();
        Ok((position, JournalEntry::decode(bytes.value())?))
    })))
}

pub struct IndexSnapshot {
    counters: Counters,
    nodes: ReadOnlyTable<u64, &'static [u8]>,
    names: ReadOnlyTable<&'static [u8], u64>,
    identities: ReadOnlyTable<u64, u64>,
    journal: ReadOnlyTable<JournalKey, &'static [u8]>,
}

impl IndexSnapshot {
    pub fn open(transaction: &ReadTransaction) -> Result<Self> {
        Ok(Self {
            counters: decoded(transaction.open_table(COUNTERS)?.get(())?)?.unwrap_or_default(),
            nodes: transaction.open_table(NODES)?,
            names: transaction.open_table(NAMES)?,
            identities: transaction.open_table(IDENTITIES)?,
            journal: transaction.open_table(JOURNAL)?,
        })
    }
}

impl ReadIndex for IndexSnapshot {
    fn counters(&self) -> Counters {
        self.counters
    }

    fn node(&self, id: u64) -> Result<Option<IndexNode>> {
        decoded(self.nodes.get(id)?)
    }

    fn id_at(&self, path: &RelPath) -> Result<Option<u64>> {
        Ok(self.names.get(path.as_bytes())?.map(|id| id.value()))
    }

    fn id_with_identity(&self, identity: u64) -> Result<Option<u64>> {
        Ok(self.identities.get(identity)?.map(|id| id.value()))
    }

    fn ids_under(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<(RelPath, u64)>> {
        page(&self.names, top, after, most, Ok)
    }

    fn stored_entries_after(&self, lane: Lane, position: u64) -> Result<JournalEntries<'_>> {
        entries_after(&self.journal, lane, position)
    }
}

pub struct IndexTransaction<'a> {
    /// `close` writes the counters to `saved_counters`.
    counters: Counters,
    pub must_be_durable: bool,
    claims: &'a Mutex<[Claims; 2]>,
    nodes: BufferedTable<'a, u64, &'static [u8]>,
    names: BufferedTable<'a, &'static [u8], u64>,
    identities: BufferedTable<'a, u64, u64>,
    journal: BufferedTable<'a, JournalKey, &'static [u8]>,
    barriers: BufferedTable<'a, &'static [u8], u64>,
    found: BufferedTable<'a, FoundKey, ()>,
    saved_counters: Table<'a, (), &'static [u8]>,
}

impl<'a> IndexTransaction<'a> {
    pub fn open(transaction: &'a WriteTransaction, claims: &'a Mutex<[Claims; 2]>) -> Result<Self> {
        let saved_counters = transaction.open_table(COUNTERS)?;
        let counters = decoded(saved_counters.get(())?)?.unwrap_or_default();
        Ok(Self {
            counters,
            must_be_durable: false,
            claims,
            nodes: BufferedTable::new(transaction.open_table(NODES)?),
            names: BufferedTable::new(transaction.open_table(NAMES)?),
            identities: BufferedTable::new(transaction.open_table(IDENTITIES)?),
            journal: BufferedTable::new(transaction.open_table(JOURNAL)?),
            barriers: BufferedTable::new(transaction.open_table(BARRIERS)?),
            found: BufferedTable::new(transaction.open_table(FOUND)?),
            saved_counters,
        })
    }

    pub fn close(mut self) -> Result<()> {
        let tables: [&dyn Flush; 6] =
            [&self.identities, &self.found, &self.nodes, &self.journal, &self.names, &self.barriers];
        if tables.iter().map(|table| table.waiting_count()).sum::<usize>() < LEAST_PARALLEL_ROWS {
            tables.into_iter().try_for_each(Flush::flush)?;
        } else {
            parallel::all(tables.into_iter(), |table| table.flush().map(|()| true))?;
        }
        if decoded(self.saved_counters.get(())?)? != Some(self.counters) {
            self.saved_counters.insert((), &*self.counters.encode())?;
        }
        Ok(())
    }
}

impl ReadIndex for IndexTransaction<'_> {
    fn counters(&self) -> Counters {
        self.counters
    }

    fn node(&self, id: u64) -> Result<Option<IndexNode>> {
        self.nodes.get(id, IndexNode::decode)
    }

    fn id_at(&self, path: &RelPath) -> Result<Option<u64>> {
        self.names.get(path.as_bytes(), Ok)
    }

    fn id_with_identity(&self, identity: u64) -> Result<Option<u64>> {
        self.identities.get(identity, Ok)
    }

    fn ids_under(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<(RelPath, u64)>> {
        page(&*self.names.flushed()?, top, after, most, Ok)
    }

    fn stored_entries_after(&self, lane: Lane, mut position: u64) -> Result<JournalEntries<'_>> {
        let mut read_page = move || -> Result<Vec<_>> {
            let journal = self.journal.flushed()?;
            let page: Vec<_> =
                entries_after(&*journal, lane, position)?.take(ENTRIES_PER_READ).collect::<Result<_>>()?;
            position = page.last().map_or(position, |(last, _)| *last);
            Ok(page)
        };
        let pages = std::iter::from_fn(move || match read_page() {
            Ok(page) => (!page.is_empty()).then(|| page.into_iter().map(Ok).collect()),
            Err(error) => Some(vec![Err(error)]),
        });
        Ok(Box::new(pages.flatten()))
    }

    fn nodes_under(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<IndexNode>> {
        let ids = self.ids_under(top, after, most)?;
        let read = |run: &[(RelPath, u64)]| run.iter().filter_map(|(_, id)| self.node(*id).transpose()).collect();
        parallel::map_runs(&ids, read).into_iter().collect()
    }
}

impl WriteIndex for IndexTransaction<'_> {
    fn counters_mut(&mut self) -> &mut Counters {
        &mut self.counters
    }

    fn are_named(&self, paths: &[RelPath]) -> Result<Vec<bool>> {
        let look_up = |run: &[RelPath]| run.iter().map(|path| Ok(self.id_at(path)?.is_some())).collect();
        parallel::map_runs(paths, look_up).into_iter().collect()
    }

    fn save_node(&mut self, node: &IndexNode) -> Result<()> {
        self.nodes.set(node.id, Some(&node.encode()));
        Ok(())
    }

    fn remove_node(&mut self, id: u64) -> Result<()> {
        self.nodes.set(id, None);
        Ok(())
    }

    fn set_name(&mut self, path: &RelPath, id: Option<u64>) -> Result<()> {
        self.names.set(path.as_bytes(), id);
        Ok(())
    }

    fn set_identity(&mut self, identity: u64, id: Option<u64>) -> Result<()> {
        self.identities.set(identity, id);
        Ok(())
    }

    fn entry(&self, key: EntryKey) -> Result<Option<JournalEntry>> {
        self.journal.get(journal_key(key), JournalEntry::decode)
    }

    fn set_entry(&mut self, key: EntryKey, entry: Option<&JournalEntry>) -> Result<()> {
        self.journal.set(journal_key(key), entry.map(JournalEntry::encode).as_deref());
        Ok(())
    }

    fn barrier(&self, path: &RelPath) -> Result<Option<u64>> {
        self.barriers.get(path.as_bytes(), Ok)
    }

    fn set_barrier(&mut self, path: &RelPath, position: Option<u64>) -> Result<()> {
        self.barriers.set(path.as_bytes(), position);
        Ok(())
    }

    fn push_found(&mut self, scan: u64, mtime: Timestamp, path: &RelPath) -> Result<()> {
        self.found.set((scan, mtime.seconds, mtime.nanos, path.as_bytes()), Some(()));
        Ok(())
    }

    fn pop_found(&mut self, scan: u64, most: usize) -> Result<Vec<RelPath>> {
        let first_key_of = |scan| (scan, i64::MIN, 0, &[][..]);
        let found = self.found.flushed_mut()?;
        let rows = found.extract_if(first_key_of(scan)..first_key_of(scan + 1), |_, ()| true)?;
        rows.take(most).map(|row| Ok(RelPath::new(row?.0.value().3)?)).collect()
    }

    fn require_durability(&mut self) {
        self.must_be_durable = true;
    }

    fn claim_for_merging(&mut self, head: EntryKey, position: u64) -> bool {
        self.claims.lock()[head.lane].claim_for_merging(head.position, position)
    }
}
