//! What a transaction read, to be looked up by key and decoded. Touches nothing.

use std::collections::BTreeMap;

use anyhow::Result;

use super::entry::Entry;
use super::keys::{self, Key};
use super::txn::TxnReply;
use crate::pool::format::Stored;
use crate::pool::records::{Id, Segment, SegmentId};

pub struct Found {
    /// Whether every guard held.
    pub succeeded: bool,
    entries: BTreeMap<String, Entry>,
}

impl From<TxnReply> for Found {
    fn from(TxnReply { succeeded, entries }: TxnReply) -> Self {
        Self { succeeded, entries: entries.into_iter().map(|entry| (entry.key.clone(), entry)).collect() }
    }
}

impl Found {
    /// The revision of the latest change to any key that was read, or 0 if none was found.
    pub fn latest_revision(&self) -> i64 {
        self.entries.values().map(|entry| entry.revision).max().unwrap_or(0)
    }

    pub fn entry<T>(&self, key: &Key<T>) -> Option<&Entry> {
        self.entries.get(&key.0)
    }

    pub fn get<T: Stored>(&self, key: &Key<T>) -> Result<Option<T>> {
        self.entry(key).map_or(Ok(None), Entry::decode)
    }

    pub fn segments(&self) -> Result<BTreeMap<SegmentId, Segment>> {
        self.decode_matching(keys::segment_id)
    }

    /// Decodes the records whose key is the prefix and then an id.
    pub fn by_id<T: Stored>(&self, prefix: &str) -> Result<BTreeMap<Id, T>> {
        self.decode_matching(|key| key.strip_prefix(prefix)?.parse().ok())
    }

    /// Decodes the records whose key `parse_key` accepts.
    fn decode_matching<K: Ord, T: Stored>(&self, parse_key: impl Fn(&str) -> Option<K>) -> Result<BTreeMap<K, T>> {
        let mut records = BTreeMap::new();
        for entry in self.entries.values() {
            if let Some(id) = parse_key(&entry.key)
                && let Some(record) = entry.decode()?
            {
                records.insert(id, record);
            }
        }
        Ok(records)
    }
}
