//! A catalogue in memory, with etcd's rules and limits. It is handed the time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::Instant;

use super::requests::{Compact, GrantLease, ListChanges, RenewLease, RevokeLease};
use super::{Entry, Lease, Txn, TxnReply, Write, keys};
use crate::wire::request::{Answer, Call, route};

const MOST_HISTORY_BYTES: usize = 16 << 20;
const LONGEST_LEASE: Duration = Duration::from_secs(3600);
const MOST_OPS: usize = 128;

#[derive(Clone)]
struct Stored {
    value: Vec<u8>,
    revision: i64,
    lease: Option<Lease>,
}

#[derive(Clone, Default)]
pub struct Memory {
    records: BTreeMap<String, Stored>,
    revision: i64,
    /// Each lease's length and end.
    leases: BTreeMap<Lease, (Duration, Instant)>,
    history: VecDeque<Entry>,
    history_bytes: usize,
    /// The history is whole only after this revision.
    forgotten: i64,
}

fn weight(entry: &Entry) -> usize {
    entry.key.len() + entry.value.as_ref().map_or(0, Vec::len)
}

impl Memory {
    pub fn new(records: impl Iterator<Item = (String, Vec<u8>)>) -> Self {
        Self {
            records: records.map(|(key, value)| (key, Stored { value, revision: 0, lease: None })).collect(),
            ..Self::default()
        }
    }

    /// `persist` sees a transaction's writes first, and can refuse them.
    pub fn serve(&mut self, call: &Call, now: Instant, persist: impl FnOnce(&[Write]) -> Result<()>) -> Result<Answer> {
        self.expire_leases(now);
        route!(call, {
            txn @ Txn { .. } => self.transact(txn, persist)?,
            ListChanges { from, through } => self.list_changes(from, through),
            GrantLease { lease, length } => {
                ensure!(length <= LONGEST_LEASE, "the lease is too long");
                self.leases.insert(lease, (length, now + length));
            },
            RenewLease(lease) => self.leases.get_mut(&lease).map(|(length, end)| *end = now + *length).is_some(),
            RevokeLease(lease) => self.revoke(lease),
            Compact(_) => (),
        })
    }

    pub fn expire_leases(&mut self, now: Instant) {
        let expired: Vec<_> = self.leases.iter().filter(|(_, (_, end))| *end <= now).map(|(lease, _)| *lease).collect();
        expired.into_iter().for_each(|lease| self.revoke(lease));
    }

    fn list_changes(&self, from: i64, through: i64) -> Option<Vec<Entry>> {
        let first = self.history.partition_point(|entry| entry.revision < from);
        let changes = self.history.range(first..).take_while(|entry| entry.revision <= through);
        (from > self.forgotten).then(|| changes.cloned().collect())
    }

    fn revoke(&mut self, lease: Lease) {
        self.leases.remove(&lease);
        // Only this part of the catalogue has leases.
        self.records.extract_if(keys::STATE.to_owned().., |_, stored| stored.lease == Some(lease)).for_each(drop);
    }

    pub fn transact(
        &mut self,
        Txn { guards, reads, writes }: Txn,
        persist: impl FnOnce(&[Write]) -> Result<()>,
    ) -> Result<TxnReply> {
        ensure!(guards.len().max(reads.len() + writes.len()) <= MOST_OPS, "a transaction has too many operations");
        let mut entries = Vec::new();
        for read in reads.into_iter().filter(|read| read.from <= read.to) {
            let found = self.records.range(read.from..read.to).take(read.limit);
            entries.extend(found.map(|(key, stored)| Entry {
                key: key.clone(),
                value: Some(stored.value.clone()),
                revision: stored.revision,
            }));
        }
        let succeeded =
            guards.iter().all(|(key, value)| self.records.get(key).map(|stored| &stored.value) == value.as_ref());
        if succeeded && !writes.is_empty() {
            ensure!(
                writes.iter().filter_map(|write| write.lease).all(|lease| self.leases.contains_key(&lease)),
                "the lease has run out"
            );
            persist(&writes)?;
            self.revision += 1;
            writes.into_iter().for_each(|write| self.apply(write));
        }
        Ok(TxnReply { succeeded, entries })
    }

    fn apply(&mut self, Write { key, value, lease }: Write) {
        if key.starts_with(keys::RECORDS) {
            let entry = Entry { key: key.clone(), value: value.clone(), revision: self.revision };
            self.history_bytes += weight(&entry);
            self.history.push_back(entry);
        }
        while self.history_bytes > MOST_HISTORY_BYTES
            && let Some(oldest) = self.history.pop_front()
        {
            (self.history_bytes, self.forgotten) = (self.history_bytes - weight(&oldest), oldest.revision);
        }
        match value {
            Some(value) => self.records.insert(key, Stored { value, revision: self.revision, lease }),
            None => self.records.remove(&key),
        };
    }
}
