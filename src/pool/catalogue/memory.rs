//! A catalogue in memory, with etcd's rules and limits. Touches nothing: its caller gives it the time, and makes its
//! writes durable.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::Instant;

use super::entry::Entry;
use super::keys;
use super::requests::{Compact, GrantLease, ListChanges, RenewLease, RevokeLease};
use super::txn::{Lease, Read, Txn, TxnReply, Write};
use crate::wire::request::{Answer, Call, route};

const MOST_HISTORY_BYTES: usize = 16 << 20;
const LONGEST_LEASE: Duration = Duration::from_secs(3600);
/// etcd's default for `--max-txn-ops`.
const ETCD_MOST_OPS: usize = 128;

#[derive(Clone)]
struct CurrentValue {
    bytes: Vec<u8>,
    revision: i64,
    lease: Option<Lease>,
}

#[derive(Clone)]
struct LeaseTerm {
    length: Duration,
    ends_at: Instant,
}

/// The latest changes under [`keys::RECORDS`], oldest first.
#[derive(Clone, Default)]
struct ChangeLog {
    changes: VecDeque<Entry>,
    size_bytes: usize,
    /// The log is whole only after this revision.
    forgotten_through: i64,
}

fn size_bytes(change: &Entry) -> usize {
    change.key.len() + change.value.as_ref().map_or(0, Vec::len)
}

impl ChangeLog {
    fn push(&mut self, change: Entry) {
        self.size_bytes += size_bytes(&change);
        self.changes.push_back(change);
        while self.size_bytes > MOST_HISTORY_BYTES
            && let Some(oldest) = self.changes.pop_front()
        {
            self.size_bytes -= size_bytes(&oldest);
            self.forgotten_through = oldest.revision;
        }
    }

    fn list(&self, from: i64, through: i64) -> Option<Vec<Entry>> {
        if from <= self.forgotten_through {
            return None;
        }
        let first = self.changes.partition_point(|change| change.revision < from);
        Some(self.changes.range(first..).take_while(|change| change.revision <= through).cloned().collect())
    }
}

#[derive(Clone, Default)]
pub struct Memory {
    records: BTreeMap<String, CurrentValue>,
    revision: i64,
    leases: BTreeMap<Lease, LeaseTerm>,
    history: ChangeLog,
}

impl Memory {
    /// Starts from these keys and values, with no history and no leases.
    pub fn new(records: impl Iterator<Item = (String, Vec<u8>)>) -> Self {
        let records = records.map(|(key, bytes)| (key, CurrentValue { bytes, revision: 0, lease: None }));
        Self { records: records.collect(), ..Self::default() }
    }

    /// `persist` sees a transaction's writes first, and can refuse them.
    pub fn serve(&mut self, call: &Call, now: Instant, persist: impl FnOnce(&[Write]) -> Result<()>) -> Result<Answer> {
        self.expire_leases(now);
        route!(call, {
            txn @ Txn { .. } => self.transact(txn, persist)?,
            ListChanges { from, through } => self.history.list(from, through),
            GrantLease { lease, length } => self.grant(lease, length, now)?,
            RenewLease(lease) => self.renew(lease, now),
            RevokeLease(lease) => self.revoke(lease),
            // The history bounds itself.
            Compact(_) => (),
        })
    }

    pub fn expire_leases(&mut self, now: Instant) {
        let expired: Vec<_> = self.leases.extract_if(.., |_, term| term.ends_at <= now).collect();
        for (lease, _) in expired {
            self.revoke(lease);
        }
    }

    fn grant(&mut self, lease: Lease, length: Duration, now: Instant) -> Result<()> {
        ensure!(length <= LONGEST_LEASE, "the lease is too long");
        self.leases.insert(lease, LeaseTerm { length, ends_at: now + length });
        Ok(())
    }

    fn renew(&mut self, lease: Lease, now: Instant) -> bool {
        let Some(term) = self.leases.get_mut(&lease) else { return false };
        term.ends_at = now + term.length;
        true
    }

    fn revoke(&mut self, lease: Lease) {
        self.leases.remove(&lease);
        // Only the keys under `STATE` have leases, and they sort after the many under `RECORDS`.
        let leased = self.records.extract_if(keys::STATE.to_owned().., |_, value| value.lease == Some(lease));
        leased.for_each(drop);
    }

    /// `persist` sees the writes first, and can refuse them.
    pub fn transact(&mut self, txn: Txn, persist: impl FnOnce(&[Write]) -> Result<()>) -> Result<TxnReply> {
        let Txn { guards, reads, writes } = txn;
        ensure!(guards.len().max(reads.len() + writes.len()) <= ETCD_MOST_OPS, "a transaction has too many operations");
        let entries = reads.into_iter().flat_map(|read| self.read(read)).collect();
        let succeeded = guards.iter().all(|guard| self.value(&guard.key) == guard.expected.as_deref());
        if succeeded && !writes.is_empty() {
            for lease in writes.iter().filter_map(|write| write.lease) {
                ensure!(self.leases.contains_key(&lease), "the lease has run out");
            }
            persist(&writes)?;
            self.revision += 1;
            for write in writes {
                self.apply(write);
            }
        }
        Ok(TxnReply { succeeded, entries })
    }

    fn value(&self, key: &str) -> Option<&[u8]> {
        Some(&self.records.get(key)?.bytes)
    }

    fn read(&self, read: Read) -> Vec<Entry> {
        // A peer may send a range that runs backwards, on which the map would panic.
        if read.from > read.to {
            return Vec::new();
        }
        let found = self.records.range(read.from..read.to).take(read.limit);
        found
            .map(|(key, value)| Entry { key: key.clone(), value: Some(value.bytes.clone()), revision: value.revision })
            .collect()
    }

    fn apply(&mut self, Write { key, value, lease }: Write) {
        if key.starts_with(keys::RECORDS) {
            self.history.push(Entry { key: key.clone(), value: value.clone(), revision: self.revision });
        }
        match value {
            Some(bytes) => self.records.insert(key, CurrentValue { bytes, revision: self.revision, lease }),
            None => self.records.remove(&key),
        };
    }
}
