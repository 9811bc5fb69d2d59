//! One pool's keys in etcd: turns the catalogue's requests into etcd's, and etcd's responses into replies. Touches
//! the network, through the cluster.

use std::time::Duration;

use anyhow::{Context, Result};

use super::cluster::EtcdCluster;
use super::messages::{
    CompactionRequest, Compare, CompareOperand, CompareTarget, DeleteRangeRequest, KeyEventKind, KeyValue,
    LeaseGrantRequest, LeaseKeepAliveRequest, LeaseRevokeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest,
    TxnStep, WatchCreateRequest, WatchRequest, WatchResponse,
};
use crate::pool::catalogue::entry::Entry;
use crate::pool::catalogue::keys;
use crate::pool::catalogue::requests::{Compact, GrantLease, ListChanges, OutOfSpace, RenewLease, RevokeLease};
use crate::pool::catalogue::txn::KeyGuard;
use crate::pool::catalogue::txn::{Lease, Read, Txn, TxnReply, Write};
use crate::wire::request::{Answer, Call, route};

/// As a revision to read at, etcd takes this for its latest.
const LATEST_REVISION: i64 = 0;
const NO_LEASE: Lease = 0;

pub struct Keyspace {
    cluster: EtcdCluster,
    /// What every key of this pool starts with.
    prefix: String,
}

impl Keyspace {
    pub fn new(cluster: EtcdCluster, pool_name: &str) -> Self {
        Self { cluster, prefix: format!("/pts/{pool_name}/") }
    }

    pub async fn serve(&self, call: &Call) -> Result<Answer> {
        route!(call, {
            txn @ Txn { .. } => self.transact(&txn).await?,
            ListChanges { from, through } => self.list_changes(from, through).await?,
            GrantLease { lease, length } => self.grant(lease, length).await?,
            RenewLease(lease) => self.renew(lease).await?,
            RevokeLease(lease) => self.revoke(lease).await?,
            Compact(revision) => self.compact(revision).await?,
        })
    }

    async fn transact(&self, txn: &Txn) -> Result<TxnReply> {
        let only_deletes = txn.writes.iter().all(|write| write.value.is_none());
        let response = match self.cluster.ask(&self.txn_request(txn)).await {
            Err(error) if error.is::<OutOfSpace>() && only_deletes => return self.transact_in_steps(txn).await,
            outcome => outcome?,
        };
        let pairs = response.responses.into_iter().filter_map(|op| op.range).flat_map(|range| range.kvs);
        let entries = pairs.map(|pair| self.entry(pair)).collect::<Result<_>>()?;
        Ok(TxnReply { succeeded: response.succeeded, entries })
    }

    /// Before 3.4.23 and 3.5.7, an etcd that is out of space refuses even the transactions that add nothing, but takes
    /// their steps one by one. Nobody can write between those steps until an operator has made room.
    async fn transact_in_steps(&self, txn: &Txn) -> Result<TxnReply> {
        let mut revision = LATEST_REVISION;
        let mut reply = TxnReply { succeeded: true, entries: Vec::new() };
        for read in &txn.reads {
            reply.entries.extend(self.read_at(read, &mut revision).await?);
        }
        for KeyGuard { key, expected } in &txn.guards {
            let found = self.read_at(&Read::one(key), &mut revision).await?.pop();
            reply.succeeded &= found.and_then(|entry| entry.value) == *expected;
        }
        if reply.succeeded {
            for write in &txn.writes {
                assert!(write.value.is_none(), "a full etcd is sent only deletes");
                self.cluster.ask(&DeleteRangeRequest { key: self.full_key(&write.key) }).await?;
            }
        }
        Ok(reply)
    }

    /// Replaces [`LATEST_REVISION`] with the revision that was read, so that later reads see the same moment.
    async fn read_at(&self, read: &Read, revision: &mut i64) -> Result<Vec<Entry>> {
        let response = self.cluster.ask(&self.range_request(read, *revision)).await?;
        if *revision == LATEST_REVISION {
            *revision = response.header.revision;
        }
        response.kvs.into_iter().map(|pair| self.entry(pair)).collect()
    }

    /// etcd gives its history only to a watch, so one is opened in the past and dropped when it gets to `through`.
    async fn list_changes(&self, from: i64, through: i64) -> Result<Option<Vec<Entry>>> {
        let create = WatchCreateRequest {
            key: self.full_key(keys::RECORDS),
            range_end: self.full_key(&keys::end_of(keys::RECORDS)),
            start_revision: from,
        };
        // The events of one revision come in one response.
        let is_through =
            |response: &WatchResponse| response.events.last().is_some_and(|event| event.kv.mod_revision >= through);
        let is_last = |response: &WatchResponse| response.canceled || is_through(response);
        let responses = self.cluster.ask_until(&WatchRequest { create }, &is_last).await?;
        if !responses.last().is_some_and(is_through) {
            return Ok(None);
        }
        let events = responses.into_iter().flat_map(|response| response.events);
        let mut changes = Vec::new();
        for event in events.take_while(|event| event.kv.mod_revision <= through) {
            let is_delete = event.kind == KeyEventKind::Delete as i32;
            let mut change = self.entry(event.kv)?;
            if is_delete {
                change.value = None;
            }
            changes.push(change);
        }
        Ok(Some(changes))
    }

    async fn grant(&self, lease: Lease, length: Duration) -> Result<()> {
        self.cluster.ask(&LeaseGrantRequest { id: lease, ttl_seconds: length.as_secs().try_into()? }).await?;
        Ok(())
    }

    async fn renew(&self, lease: Lease) -> Result<bool> {
        Ok(self.cluster.ask(&LeaseKeepAliveRequest { id: lease }).await?.ttl_seconds > 0)
    }

    async fn revoke(&self, lease: Lease) -> Result<()> {
        self.cluster.ask(&LeaseRevokeRequest { id: lease }).await?;
        Ok(())
    }

    async fn compact(&self, revision: i64) -> Result<()> {
        match self.cluster.ask(&CompactionRequest { revision }).await {
            Ok(_) => Ok(()),
            // Another pool, or etcd itself, has got there first.
            Err(error) if error.to_string().contains("has been compacted") => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn full_key(&self, key: &str) -> Vec<u8> {
        [self.prefix.as_bytes(), key.as_bytes()].concat()
    }

    fn entry(&self, pair: KeyValue) -> Result<Entry> {
        let key = pair.key.strip_prefix(self.prefix.as_bytes()).context("etcd answers with another pool's key")?;
        Ok(Entry { key: String::from_utf8_lossy(key).into(), value: Some(pair.value), revision: pair.mod_revision })
    }

    /// Both branches begin with the reads, because those happen whether or not the guards hold.
    fn txn_request(&self, txn: &Txn) -> TxnRequest {
        let reads: Vec<_> = txn.reads.iter().map(|read| self.read_op(read)).collect();
        let writes = txn.writes.iter().map(|write| self.write_op(write));
        TxnRequest {
            compare: txn
                .guards
                .iter()
                .map(|KeyGuard { key, expected }| self.comparison(key, expected.as_deref()))
                .collect(),
            success: reads.iter().cloned().chain(writes).collect(),
            failure: reads,
        }
    }

    fn comparison(&self, key: &str, expected: Option<&[u8]>) -> Compare {
        let (target, operand) = match expected {
            Some(value) => (CompareTarget::Value, CompareOperand::Value(value.into())),
            // Only an absent key was created at revision 0.
            None => (CompareTarget::Create, CompareOperand::CreateRevision(0)),
        };
        Compare { key: self.full_key(key), target: target.into(), operand: Some(operand) }
    }

    fn range_request(&self, read: &Read, revision: i64) -> RangeRequest {
        RangeRequest {
            key: self.full_key(&read.from),
            range_end: self.full_key(&read.to),
            limit: read.limit.try_into().unwrap_or(i64::MAX),
            revision,
        }
    }

    fn read_op(&self, read: &Read) -> RequestOp {
        RequestOp { step: Some(TxnStep::Range(self.range_request(read, LATEST_REVISION))) }
    }

    fn write_op(&self, write: &Write) -> RequestOp {
        let key = self.full_key(&write.key);
        let step = match write.value.clone() {
            Some(value) => TxnStep::Put(PutRequest { key, value, lease: write.lease.unwrap_or(NO_LEASE) }),
            None => TxnStep::DeleteRange(DeleteRangeRequest { key }),
        };
        RequestOp { step: Some(step) }
    }
}
