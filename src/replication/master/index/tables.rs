//! [`ReadIndex`] and [`WriteIndex`] over redb's tables. This module only stores and fetches.

use anyhow::Result;
use parking_lot::Mutex;
use redb::{AccessGuard, ReadOnlyTable, ReadTransaction, ReadableTable, Table, WriteTransaction};

use super::format::StoredForm;
use super::schema::{BARRIERS, COUNTERS, FOUND, FoundKey, IDENTITIES, JOURNAL, JournalKey, NAMES, NODES};
use crate::replication::master::decisions::index::{
    Claims, Counters, EntryKey, IndexNode, JournalEntries, JournalEntry, ReadIndex, WriteIndex,
};
use crate::store::database::page;
use crate::wire::control::Lane;
use crate::wire::{RelPath, Timestamp};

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

/// Writes a row, or removes it for `None`.
fn set<K: redb::Key, V: redb::Value>(
    table: &mut Table<'_, K, V>,
    key: K::SelfType<'_>,
    value: Option<V::SelfType<'_>>,
) -> Result<()> {
    match value {
        Some(value) => table.insert(key, value)?,
        None => table.remove(key)?,
    };
    Ok(())
}

pub struct IndexSnapshot {
    counters: Counters,
    nodes: ReadOnlyTable<u64, &'static [u8]>,
    names: ReadOnlyTable<&'static [u8], u64>,
    journal: ReadOnlyTable<JournalKey, &'static [u8]>,
}

impl IndexSnapshot {
    pub fn open(transaction: &ReadTransaction) -> Result<Self> {
        Ok(Self {
            counters: decoded(transaction.open_table(COUNTERS)?.get(())?)?.unwrap_or_default(),
            nodes: transaction.open_table(NODES)?,
            names: transaction.open_table(NAMES)?,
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
    nodes: Table<'a, u64, &'static [u8]>,
    names: Table<'a, &'static [u8], u64>,
    identities: Table<'a, u64, u64>,
    journal: Table<'a, JournalKey, &'static [u8]>,
    barriers: Table<'a, &'static [u8], u64>,
    found: Table<'a, FoundKey, ()>,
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
            nodes: transaction.open_table(NODES)?,
            names: transaction.open_table(NAMES)?,
            identities: transaction.open_table(IDENTITIES)?,
            journal: transaction.open_table(JOURNAL)?,
            barriers: transaction.open_table(BARRIERS)?,
            found: transaction.open_table(FOUND)?,
            saved_counters,
        })
    }

    pub fn close(mut self) -> Result<()> {
        self.saved_counters.insert((), &*self.counters.encode())?;
        Ok(())
    }
}

impl ReadIndex for IndexTransaction<'_> {
    fn counters(&self) -> Counters {
        self.counters
    }

    fn node(&self, id: u64) -> Result<Option<IndexNode>> {
        decoded(self.nodes.get(id)?)
    }

    fn id_at(&self, path: &RelPath) -> Result<Option<u64>> {
        Ok(self.names.get(path.as_bytes())?.map(|id| id.value()))
    }

    fn ids_under(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<(RelPath, u64)>> {
        page(&self.names, top, after, most, Ok)
    }

    fn stored_entries_after(&self, lane: Lane, position: u64) -> Result<JournalEntries<'_>> {
        entries_after(&self.journal, lane, position)
    }
}

impl WriteIndex for IndexTransaction<'_> {
    fn counters_mut(&mut self) -> &mut Counters {
        &mut self.counters
    }

    fn save_node(&mut self, node: &IndexNode) -> Result<()> {
        set(&mut self.nodes, node.id, Some(&node.encode()))
    }

    fn remove_node(&mut self, id: u64) -> Result<()> {
        set(&mut self.nodes, id, None)
    }

    fn set_name(&mut self, path: &RelPath, id: Option<u64>) -> Result<()> {
        set(&mut self.names, path.as_bytes(), id)
    }

    fn id_with_identity(&self, identity: u64) -> Result<Option<u64>> {
        Ok(self.identities.get(identity)?.map(|id| id.value()))
    }

    fn set_identity(&mut self, identity: u64, id: Option<u64>) -> Result<()> {
        set(&mut self.identities, identity, id)
    }

    fn entry(&self, key: EntryKey) -> Result<Option<JournalEntry>> {
        decoded(self.journal.get(journal_key(key))?)
    }

    fn set_entry(&mut self, key: EntryKey, entry: Option<&JournalEntry>) -> Result<()> {
        set(&mut self.journal, journal_key(key), entry.map(JournalEntry::encode).as_deref())
    }

    fn barrier(&self, path: &RelPath) -> Result<Option<u64>> {
        Ok(self.barriers.get(path.as_bytes())?.map(|position| position.value()))
    }

    fn set_barrier(&mut self, path: &RelPath, position: Option<u64>) -> Result<()> {
        set(&mut self.barriers, path.as_bytes(), position)
    }

    fn push_found(&mut self, scan: u64, mtime: Timestamp, path: &RelPath) -> Result<()> {
        set(&mut self.found, (scan, mtime.seconds, mtime.nanos, path.as_bytes()), Some(()))
    }

    fn pop_found(&mut self, scan: u64) -> Result<Option<RelPath>> {
        let first_key_of = |scan| (scan, i64::MIN, 0, &[][..]);
        let Some((key, _)) = self.found.range(first_key_of(scan)..first_key_of(scan + 1))?.next().transpose()? else {
            return Ok(None);
        };
        let (_, seconds, nanos, path) = key.value();
        let path = RelPath::new(path)?;
        drop(key);
        self.found.remove((scan, seconds, nanos, path.as_bytes()))?;
        Ok(Some(path))
    }

    fn require_durability(&mut self) {
        self.must_be_durable = true;
    }

    fn claim_for_merging(&mut self, head: EntryKey, position: u64) -> bool {
        self.claims.lock()[head.lane].claim_for_merging(head.position, position)
    }
}
