//! A transaction: the one request that reads or changes records. Touches nothing.

use serde::{Deserialize, Serialize};

use super::entry::Entry;
use super::keys::{self, Key};
use crate::pool::format::{Stored, encode};

/// etcd takes 128 comparisons and 128 operations, and two of those are the clock and the generation.
pub const MOST_OPS: usize = 120;
/// etcd takes 1.5 MiB.
pub const MOST_TXN_BYTES: usize = 1400 << 10;

/// A lease's id, which is above 0. Whoever asks for the lease chooses it.
pub type Lease = i64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write {
    pub key: String,
    /// A write with no value deletes the key.
    #[serde(with = "serde_bytes")]
    pub value: Option<Vec<u8>>,
    /// The key is deleted when this lease ends.
    pub lease: Option<Lease>,
}

/// The first `limit` keys from `from` up to, but without, `to`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Read {
    pub from: String,
    pub to: String,
    pub limit: usize,
}

impl Read {
    pub(super) fn one(key: &str) -> Self {
        Self { from: key.into(), to: format!("{key}\0"), limit: 1 }
    }
}

/// The reads always happen, and first. The writes happen if every guard holds.
///
/// Guards compare values and not revisions, because a catalogue restored from a snapshot gives the
/// same revisions out again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Txn {
    /// Each guard is a key and the value that it must have. With no value, the key must be absent.
    pub guards: Vec<KeyGuard>,
    pub reads: Vec<Read>,
    pub writes: Vec<Write>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TxnReply {
    /// Whether every guard held.
    pub succeeded: bool,
    /// What the reads found, in their order.
    pub entries: Vec<Entry>,
}

impl Txn {
    /// Begins a transaction that writes nothing in a frozen pool.
    pub fn unless_frozen() -> Self {
        Self::default().expect(&keys::freeze(), None)
    }

    /// Adds a guard. With no `value`, the key must be absent.
    pub fn expect<T: Stored>(mut self, key: &Key<T>, value: Option<&T>) -> Self {
        self.guards.push(KeyGuard { key: key.0.clone(), expected: value.map(encode) });
        self
    }

    /// With no `value`, the key is deleted.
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

    /// The prefix must end with a slash.
    pub fn read_under(mut self, prefix: &str, limit: usize) -> Self {
        self.reads.push(Read { from: prefix.into(), to: keys::end_of(prefix), limit });
        self
    }
}

/// A condition of a transaction: that a key has this value, or has none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyGuard {
    pub key: String,
    pub expected: Option<Vec<u8>>,
}
