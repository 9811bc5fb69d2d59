//! A table whose writes wait in memory, so that a transaction's tables can be written side by side.

use anyhow::Result;
use foldhash::HashMap;
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};
use redb::{Key, ReadableTable, Table, Value};

struct Rows<'a, K: Key + 'static, V: Value + 'static> {
    table: Table<'a, K, V>,
    /// Keys and values as bytes. `None` removes the row.
    waiting: HashMap<Vec<u8>, Option<Vec<u8>>>,
}

pub struct BufferedTable<'a, K: Key + 'static, V: Value + 'static>(RwLock<Rows<'a, K, V>>);

/// What a transaction does with each of its tables, whatever their types.
pub trait Flush: Sync {
    fn waiting_count(&self) -> usize;

    fn flush(&self) -> Result<()>;
}

impl<'a, K: Key, V: Value> BufferedTable<'a, K, V>
where
    Self: Flush,
{
    pub fn new(table: Table<'a, K, V>) -> Self {
        Self(RwLock::new(Rows { table, waiting: HashMap::default() }))
    }

    /// Writes a row, or removes it for `None`.
    pub fn set(&mut self, key: K::SelfType<'_>, value: Option<V::SelfType<'_>>) {
        let value = value.map(|value| V::as_bytes(&value).as_ref().to_vec());
        self.0.get_mut().waiting.insert(K::as_bytes(&key).as_ref().to_vec(), value);
    }

    pub fn get<T>(&self, key: K::SelfType<'_>, read: impl FnOnce(V::SelfType<'_>) -> Result<T>) -> Result<Option<T>> {
        let rows = self.0.read();
        if let Some(waiting) = rows.waiting.get(K::as_bytes(&key).as_ref()) {
            return waiting.as_ref().map(|value| read(V::from_bytes(value))).transpose();
        }
        rows.table.get(key)?.map(|value| read(value.value())).transpose()
    }

    /// The table with every write made, for reading a range.
    pub fn flushed(&self) -> Result<MappedRwLockReadGuard<'_, Table<'a, K, V>>> {
        self.flush()?;
        Ok(RwLockReadGuard::map(self.0.read(), |rows| &rows.table))
    }

    pub fn flushed_mut(&mut self) -> Result<&mut Table<'a, K, V>> {
        self.flush()?;
        Ok(&mut self.0.get_mut().table)
    }
}

impl<K: Key + Send + Sync, V: Value + Send + Sync> Flush for BufferedTable<'_, K, V> {
    fn waiting_count(&self) -> usize {
        self.0.read().waiting.len()
    }

    fn flush(&self) -> Result<()> {
        let Rows { table, waiting } = &mut *self.0.write();
        let mut rows: Vec<_> = waiting.drain().collect();
        // In order, each write finds the page of the one before.
        rows.sort_unstable_by(|(one, _), (other, _)| K::compare(one, other));
        for (key, value) in &rows {
            match value {
                Some(value) => table.insert(K::from_bytes(key), V::from_bytes(value))?,
                None => table.remove(K::from_bytes(key))?,
            };
        }
        Ok(())
    }
}
