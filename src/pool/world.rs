//! All that the pool's logic can do to anything outside itself.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::catalogue::keys::{self, Key};
use super::catalogue::requests::{CatalogueService, GrantLease, RenewLease, RevokeLease};
use super::catalogue::{Entry, Found, Lease, MOST_OPS, OutOfSpace, Txn};
use super::format::Stored;
use super::records::{CopyName, Id, Segment, SegmentId};
use super::requests::{Check, Condition, Contact, WorkerService};
use super::settings::TableName;
use crate::wire::request::{Answer, Call, Request};

/// How long a process may be silent before it counts as gone.
pub const LEASE_LENGTH: Duration = Duration::from_secs(8);
pub const RENEW_EVERY: Duration = Duration::from_secs(1);
/// Counted from the first failure, however long the attempt before it took.
const RETRY_FOR: Duration = Duration::from_secs(20);
const PAGE_ENTRIES: usize = 5000;

#[expect(async_fn_in_trait, reason = "no task changes threads")]
pub trait World {
    /// After an error, a write may have happened, or may still happen.
    async fn call_catalogue(&self, call: Call) -> Result<Answer>;

    /// `on_update` hears the worker's updates as they come.
    async fn ask_with_updates<R: Request<Service = WorkerService>>(
        &self,
        worker: &Contact,
        request: &R,
        on_update: &dyn Fn(R::Update),
    ) -> Result<R::Reply>;

    fn fresh_id(&self) -> Id;

    async fn catalogue<R: Request<Service = CatalogueService>>(&self, request: &R) -> Result<R::Reply> {
        Ok(self.call_catalogue(Call::new(request)).await?.open::<R>()?)
    }

    async fn ask<R: Request<Service = WorkerService>>(&self, worker: &Contact, request: &R) -> Result<R::Reply> {
        self.ask_with_updates(worker, request, &drop).await
    }

    async fn transact(&self, mut txn: Txn) -> Result<Found> {
        if txn.writes.iter().any(|write| write.key.starts_with(keys::RECORDS)) {
            txn = txn.put(&keys::clock(), &self.fresh_id());
        }
        if txn.writes.iter().any(|write| [keys::roster().0, keys::settings().0].contains(&write.key)) {
            txn = txn.put(&keys::generation(), &self.fresh_id());
        }
        Ok(self.catalogue(&txn).await?.into())
    }

    /// Whether the guards held.
    async fn attempt(&self, txn: Txn) -> Result<bool> {
        Ok(self.transact(txn).await?.succeeded)
    }

    async fn get<T: Stored>(&self, key: &Key<T>) -> Result<Option<T>> {
        self.transact(Txn::default().read(key)).await?.get(key)
    }

    /// Those that exist. They are not all read at one moment.
    async fn segments(&self, ids: impl IntoIterator<Item = SegmentId>) -> Result<BTreeMap<SegmentId, Segment>> {
        let (ids, mut segments) = (Vec::from_iter(ids), BTreeMap::new());
        for some in ids.chunks(MOST_OPS) {
            let found =
                self.transact(some.iter().fold(Txn::default(), |txn, id| txn.read(&keys::segment(*id)))).await?;
            segments.extend(found.segments()?);
        }
        Ok(segments)
    }

    /// Visits all that is under [`keys::RECORDS`], a page at a time.
    async fn scan_records(&self, mut visit: impl FnMut(&Entry) -> Result<()>) -> Result<()> {
        let mut txn = Txn::default().read_under(keys::RECORDS, PAGE_ENTRIES);
        let end = txn.reads[0].to.clone();
        loop {
            let entries = self.catalogue(&txn).await?.entries;
            entries.iter().try_for_each(&mut visit)?;
            let page = &mut txn.reads[0];
            page.from = match entries.get(PAGE_ENTRIES - 1) {
                Some(last) => format!("{}\0", last.key),
                None if page.to == end => return Ok(()),
                None => page.to.clone(),
            };
            // etcd 3.4 walks every key of a range whatever the limit, so pages to the very end would take quadratic time.
            page.to = keys::segment_slices().find(|start| *start > page.from).unwrap_or_else(|| end.clone());
        }
    }

    /// Has a worker look at copies. Returns a verdict for each.
    async fn check(
        &self,
        worker: &Contact,
        copies: &[CopyName],
        tables: Vec<TableName>,
        reread: bool,
    ) -> Result<Vec<Condition>> {
        let conditions = self.ask(worker, &Check { copies: copies.into(), tables, reread }).await?;
        ensure!(
            conditions.len() == copies.len(),
            "{worker}: it reports on another number of copies than it was asked about"
        );
        Ok(conditions)
    }

    /// etcd refuses a write for lack of space before it looks at the guards, so this one is asked for and never made.
    async fn is_out_of_space(&self) -> bool {
        let probe = Txn::default().swap(&keys::probe(), Some(&true), Some(&true));
        self.attempt(probe).await.is_err_and(|error| error.is::<OutOfSpace>())
    }

    async fn grant(&self) -> Result<Lease> {
        let lease = ((u128::from_le_bytes(self.fresh_id().0) as u64 >> 1) as Lease).max(1);
        self.catalogue(&GrantLease { lease, length: LEASE_LENGTH }).await.map(|_| lease)
    }
}

/// Runs `work` under a lease. Nothing's safety depends on the lease lasting.
pub async fn leased<T>(world: &impl World, work: impl AsyncFnOnce(Lease) -> Result<T>) -> Result<T> {
    let lease = world.grant().await?;
    let renewing = async {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            let _ = world.catalogue(&RenewLease(lease)).await;
        }
    };
    let outcome = tokio::select! {
     biased;
     outcome = work(lease) => outcome,
     never = renewing => never,
    };
    let _ = tokio::time::timeout(RENEW_EVERY, world.catalogue(&RevokeLease(lease))).await;
    outcome
}

/// Tries again for as long as etcd might take to restart, or to elect a leader.
pub async fn persistently<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut first_failure = None;
    loop {
        let outcome = attempt().await;
        if outcome.is_ok() || first_failure.get_or_insert_with(tokio::time::Instant::now).elapsed() >= RETRY_FOR {
            return outcome;
        }
        tokio::time::sleep(RENEW_EVERY / 4).await;
    }
}
