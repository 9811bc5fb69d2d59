//! The little that the pool asks of a catalogue, which etcd and the embedded one both provide.

mod embedded;
mod etcd;
pub mod keys;
mod memory;
pub mod requests;
mod socket;

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

pub use embedded::Embedded;
pub use etcd::Etcd;
use keys::Key;
pub use memory::Memory;

use super::format::{Stored, Unreadable, decode, encode};
use super::records::{Id, Segment, SegmentId};
use crate::wire::printable;

/// etcd takes 128 comparisons and 128 operations, and two of those are the clock and the stamp.
pub const MOST_OPS: usize = 120;
/// etcd takes 1.5 MiB.
pub const MOST_TXN_BYTES: usize = 1400 << 10;

/// Chosen by its holder, and above 0.
pub type Lease = i64;

/// The catalogue takes only reads and deletes. As after any error, the write may have happened.
#[derive(Debug, thiserror::Error)]
#[error(
    "etcd is out of space, so tables can only be read and dropped; run etcdctl's `compact`, `defrag` and \
     `alarm disarm`, and raise --quota-backend-bytes if that frees too little"
)]
pub struct OutOfSpace;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub key: String,
    /// `None` for a delete.
    pub value: Option<Vec<u8>>,
    pub revision: i64,
}

impl Entry {
    pub fn decode<T: Stored>(&self) -> Result<Option<T>> {
        self.value.as_deref().map(decode).transpose().map_err(|fault| {
            let key = printable(&self.key);
            match fault {
                Unreadable::Damaged => {
                    anyhow!("the catalogue's record {key} is unreadable; delete it, and run `pts pool recover`")
                }
                Unreadable::Newer { .. } => anyhow!("cannot read the catalogue's record {key}: {fault}"),
            }
        })
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TxnReply {
    pub succeeded: bool,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write {
    pub key: String,
    pub value: Option<Vec<u8>>,
    pub lease: Option<Lease>,
}

/// The keys from `from` up to, but without, `to`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Read {
    pub from: String,
    pub to: String,
    pub limit: usize,
}

impl Read {
    fn one(key: &str) -> Self {
        Self { from: key.into(), to: format!("{key}\0"), limit: 1 }
    }
}

/// The reads always happen, and first. The writes happen if every guard holds.
///
/// Guards compare values and not revisions, because a catalogue restored from a snapshot gives the
/// same revisions out again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Txn {
    pub guards: Vec<(String, Option<Vec<u8>>)>,
    pub reads: Vec<Read>,
    pub writes: Vec<Write>,
}

impl Txn {
    /// One that does nothing in a frozen pool.
    pub fn unless_frozen() -> Self {
        Self::default().expect(&keys::freeze(), None)
    }

    pub fn expect<T: Stored>(mut self, key: &Key<T>, value: Option<&T>) -> Self {
        self.guards.push((key.0.clone(), value.map(encode)));
        self
    }

    pub fn write<T: Stored>(mut self, key: &Key<T>, value: Option<&T>) -> Self {
        self.writes.push(Write { key: key.0.clone(), value: value.map(encode), lease: None });
        self
    }

    pub fn put<T: Stored>(self, key: &Key<T>, value: &T) -> Self {
        self.write(key, Some(value))
    }

    pub fn put_leased<T: Stored>(mut self, key: &Key<T>, value: &T, lease: Lease) -> Self {
        self.writes.push(Write { key: key.0.clone(), value: Some(encode(value)), lease: Some(lease) });
        self
    }

    /// Writes `new` if the value is still `old`.
    pub fn swap<T: Stored>(self, key: &Key<T>, old: Option<&T>, new: Option<&T>) -> Self {
        self.expect(key, old).write(key, new)
    }

    pub fn read<T>(mut self, key: &Key<T>) -> Self {
        self.reads.push(Read::one(&key.0));
        self
    }

    /// A prefix ends with a slash.
    pub fn read_under(mut self, prefix: &str, limit: usize) -> Self {
        self.reads.push(Read {
            from: prefix.into(),
            to: format!("{}0", prefix.strip_suffix('/').unwrap_or(prefix)),
            limit,
        });
        self
    }
}

/// What a transaction read.
pub struct Found {
    pub succeeded: bool,
    entries: BTreeMap<String, Entry>,
}

impl From<TxnReply> for Found {
    fn from(TxnReply { succeeded, entries }: TxnReply) -> Self {
        Self { succeeded, entries: entries.into_iter().map(|entry| (entry.key.clone(), entry)).collect() }
    }
}

impl Found {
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
        self.keyed(keys::segment_id)
    }

    /// The records whose key is the prefix and then an id.
    pub fn by_id<T: Stored>(&self, prefix: &str) -> Result<BTreeMap<Id, T>> {
        self.keyed(|key| key.strip_prefix(prefix)?.parse().ok())
    }

    fn keyed<K: Ord, T: Stored>(&self, parse: impl Fn(&str) -> Option<K>) -> Result<BTreeMap<K, T>> {
        let mut records = BTreeMap::new();
        for entry in self.entries.values() {
            if let Some(id) = parse(&entry.key) {
                records.extend(entry.decode()?.map(|record| (id, record)));
            }
        }
        Ok(records)
    }
}
