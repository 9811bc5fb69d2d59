//! [`World`] is all that the pool's logic can do outside itself: call the catalogue, call a worker and draw an id.
//!
//! The daemon implements it over the network, and the simulation in memory. The helpers here also use the clock.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep, timeout};

use super::catalogue::keys::{self, Key};
use super::catalogue::requests::{CatalogueService, GrantLease, RenewLease, RevokeLease};
use super::catalogue::{Entry, Found, Lease, MOST_OPS, OutOfSpace, Txn};
use super::format::Stored;
use super::records::{CopyName, Id, Segment, SegmentId};
use super::requests::{Check, CheckDepth, Condition, Contact, WorkerService};
use super::settings::TableName;
use crate::wire::request::{Answer, Call, Request};

/// A process that is silent for this long counts as dead.
pub const LEASE_LENGTH: Duration = Duration::from_secs(8);
/// Leases are renewed at this interval, which also paces heartbeats and most retries.
pub const RENEW_EVERY: Duration = Duration::from_secs(1);
/// The time for retries is counted from the first failure, however long the attempt before it took.
const RETRY_FOR: Duration = Duration::from_secs(20);
const PAGE_ENTRIES: usize = 5000;

#[expect(async_fn_in_trait, reason = "no task changes threads")]
pub trait World {
    /// Sends an encoded request to the catalogue. After an error, a write may have happened, or may still happen.
    async fn call_catalogue(&self, call: Call) -> Result<Answer>;

    /// Sends a request to a worker, and passes the worker's updates to `on_update` as they come.
    async fn ask_with_updates<R: Request<Service = WorkerService>>(
        &self,
        worker: &Contact,
        request: &R,
        on_update: &dyn Fn(R::Update),
    ) -> Result<R::Reply>;

    /// Returns a random id. The logic has no other randomness, so that a seed decides a whole simulation.
    fn fresh_id(&self) -> Id;

    /// Sends a request to the catalogue as it is. Transactions go through [`Self::transact`] instead.
    async fn catalogue<R: Request<Service = CatalogueService>>(&self, request: &R) -> Result<R::Reply> {
        let answer = self.call_catalogue(Call::new(request)).await?;
        Ok(answer.open::<R>()?)
    }

    async fn ask<R: Request<Service = WorkerService>>(&self, worker: &Contact, request: &R) -> Result<R::Reply> {
        self.ask_with_updates(worker, request, &|_| {}).await
    }

    /// Runs a transaction, and has it change the catalogue's clock or generation if it writes what they stand for.
    async fn transact(&self, mut txn: Txn) -> Result<Found> {
        if txn.writes.iter().any(|write| write.key.starts_with(keys::RECORDS)) {
            txn = txn.put(&keys::clock(), &self.fresh_id());
        }
        if txn.writes.iter().any(|write| write.key == keys::roster().0 || write.key == keys::settings().0) {
            txn = txn.put(&keys::generation(), &self.fresh_id());
        }
        Ok(self.catalogue(&txn).await?.into())
    }

    /// Runs a transaction, and returns whether its guards held.
    async fn attempt(&self, txn: Txn) -> Result<bool> {
        Ok(self.transact(txn).await?.succeeded)
    }

    async fn get<T: Stored>(&self, key: &Key<T>) -> Result<Option<T>> {
        self.transact(Txn::default().read(key)).await?.get(key)
    }

    /// Reads the records of those segments that exist. A long list is not read at one moment.
    async fn segments(&self, ids: impl IntoIterator<Item = SegmentId>) -> Result<BTreeMap<SegmentId, Segment>> {
        let ids = Vec::from_iter(ids);
        let mut segments = BTreeMap::new();
        for chunk in ids.chunks(MOST_OPS) {
            let mut txn = Txn::default();
            for id in chunk {
                txn = txn.read(&keys::segment(*id));
            }
            segments.extend(self.transact(txn).await?.segments()?);
        }
        Ok(segments)
    }

    /// Visits all that is under [`keys::RECORDS`], a page at a time.
    async fn scan_records(&self, mut visit: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
        let mut txn = Txn::default().read_under(keys::RECORDS, PAGE_ENTRIES);
        let end = txn.reads[0].to.clone();
        loop {
            let entries = self.catalogue(&txn).await?.entries;
            for entry in &entries {
                visit(entry)?;
            }
            let page = &mut txn.reads[0];
            page.from = match entries.get(PAGE_ENTRIES - 1) {
                Some(last_of_full_page) => format!("{}\0", last_of_full_page.key),
                None if page.to == end => return Ok(()),
                None => page.to.clone(),
            };
            // etcd 3.4 walks every key of a range whatever the limit, so pages that all reached to the end would take
            // quadratic time.
            page.to = keys::segment_slices().find(|start| *start > page.from).unwrap_or_else(|| end.clone());
        }
    }

    /// Sends a worker a [`Check`], and returns the condition of each copy.
    async fn check(
        &self,
        worker: &Contact,
        copies: &[CopyName],
        tables: Vec<TableName>,
        depth: CheckDepth,
    ) -> Result<Vec<Condition>> {
        let conditions = self.ask(worker, &Check { copies: copies.into(), tables, depth }).await?;
        ensure!(
            conditions.len() == copies.len(),
            "{worker}: it reports on another number of copies than it was asked about"
        );
        Ok(conditions)
    }

    /// Probes with a write whose guard never holds, because etcd checks for space before it looks at the guards.
    async fn is_out_of_space(&self) -> bool {
        let probe = Txn::default().swap(&keys::probe(), Some(&true), Some(&true));
        self.attempt(probe).await.is_err_and(|error| error.is::<OutOfSpace>())
    }

    /// Takes out a lease of [`LEASE_LENGTH`], under a random number above 0.
    async fn grant(&self) -> Result<Lease> {
        let random = u128::from_le_bytes(self.fresh_id().0) as u64;
        let lease = ((random >> 1) as Lease).max(1);
        self.catalogue(&GrantLease { lease, length: LEASE_LENGTH }).await?;
        Ok(lease)
    }
}

/// Runs `work` under a lease, which is renewed meanwhile and revoked afterwards.
///
/// No table's safety depends on the lease lasting, so a failure to renew or revoke it is ignored.
pub async fn leased<T>(world: &impl World, work: impl AsyncFnOnce(Lease) -> Result<T>) -> Result<T> {
    let lease = world.grant().await?;
    let renewing = async {
        loop {
            sleep(RENEW_EVERY).await;
            let _ = world.catalogue(&RenewLease(lease)).await;
        }
    };
    let outcome = tokio::select! {
        biased;
        outcome = work(lease) => outcome,
        never = renewing => never,
    };
    let _ = timeout(RENEW_EVERY, world.catalogue(&RevokeLease(lease))).await;
    outcome
}

/// Repeats a failing `attempt` for as long as etcd might take to restart, or to elect a leader.
pub async fn persistently<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut first_failed_at = None;
    loop {
        let error = match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        if first_failed_at.get_or_insert_with(Instant::now).elapsed() >= RETRY_FOR {
            return Err(error);
        }
        sleep(RENEW_EVERY / 4).await;
    }
}
