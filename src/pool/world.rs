//! All that the pool's logic can do to anything outside itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::catalogue::keys::{self, Key};
use super::catalogue::{Entry, Found, Lease, MOST_OPS, OutOfSpace, Request, Response, Txn};
use super::format::Stored;
use super::format::worker::Lineage;
use super::records::{Contents, CopyName, Freeze, Head, Id, Roster, Segment, SegmentId};
use super::settings::{Settings, TableName};
use crate::wire::one_line;

/// How long a process may be silent before it counts as gone.
pub const LEASE_LENGTH: Duration = Duration::from_secs(8);
pub const RENEW_EVERY: Duration = Duration::from_secs(1);
/// Counted from the first failure, however long the attempt before it took.
const RETRY_FOR: Duration = Duration::from_secs(20);
const PAGE_ENTRIES: usize = 5000;

/// Enough to call a worker, and to name it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contact {
    pub id: Id,
    pub name: String,
    pub address: String,
}

impl std::fmt::Display for Contact {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "worker {} at {}", self.name, one_line(&self.address))
    }
}

/// The places where the same bytes can be read, best first.
pub type Sources = Vec<(Contact, CopyName)>;

/// A segment for a worker to assemble: one input is a move, and several are a merge.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wanted {
    pub segment: SegmentId,
    pub inputs: Vec<Sources>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Check that the catalogue has lost nothing that you know, and freeze it if it has.
    Vouch,
    /// Vouch, and unlink all that is retired.
    Tidy,
    /// Record this intent's commit on your disk.
    Witness {
        intent: Id,
        table: TableName,
    },
    /// Get these from other workers, and record the heads of their tables.
    Fetch {
        intent: Id,
        wanted: Vec<Wanted>,
        tables: Vec<TableName>,
        bytes_per_second: Option<u64>,
        /// For a merge.
        lineage: Option<Lineage>,
    },
    /// Look for these, tell the catalogue of any that are damaged, and have the heads of their tables.
    Check {
        copies: Vec<CopyName>,
        tables: Vec<TableName>,
        reread: bool,
    },
    Inventory,
    /// Drop this table, although the catalogue has no room for a receipt.
    Drop(Head),
}

/// What a worker found when it looked at a copy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Sound,
    /// Missing or rotten.
    Damaged,
    /// As it was written, but it does not decode. No other copy does either.
    Miscoded,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Done,
    /// For each that was wanted. It is verified and synced.
    Fetched(Vec<Result<Contents, String>>),
    Checked(Vec<Verdict>),
    /// The worker cannot vouch for the catalogue.
    Frozen(Freeze),
    /// False if the table has changed, and was kept.
    Dropped(bool),
    Inventory(Box<Inventory>),
}

/// What a worker has on its disk, from which a catalogue can be rebuilt.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub mark: u64,
    pub roster: Roster,
    pub settings: Settings,
    pub heads: Vec<Head>,
    /// The latest tables and parts to be dropped, oldest first.
    pub gone: Vec<Id>,
    /// Parts of which it took copies, and then heard of no commit.
    pub unconfirmed: BTreeSet<Id>,
    pub copies: Vec<CopyName>,
    /// The latest merges that it made, oldest first.
    pub merges: Vec<Lineage>,
    /// Tables that it was told to drop, and for which it has filed no receipt yet.
    pub drops: Vec<Head>,
}

#[expect(async_fn_in_trait, reason = "no task changes threads")]
pub trait World {
    /// After an error, a write may have happened, or may still happen.
    async fn catalogue(&self, request: Request) -> Result<Response>;

    /// `on_progress` hears of bytes as the worker gets through them.
    async fn order_watched(&self, worker: &Contact, order: Order, on_progress: &dyn Fn(u64)) -> Result<Report>;

    fn fresh_id(&self) -> Id;

    async fn order(&self, worker: &Contact, order: Order) -> Result<Report> {
        self.order_watched(worker, order, &drop).await
    }

    async fn transact(&self, mut txn: Txn) -> Result<Found> {
        if txn.writes.iter().any(|write| write.key.starts_with(keys::RECORDS)) {
            txn = txn.put(&keys::clock(), &self.fresh_id());
        }
        if txn.writes.iter().any(|write| [keys::roster().0, keys::settings().0].contains(&write.key)) {
            txn = txn.put(&keys::stamp(), &self.fresh_id());
        }
        Ok(self.catalogue(Request::Txn(txn)).await?.into())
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
            let entries = self.catalogue(Request::Txn(txn.clone())).await?.entries;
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
    ) -> Result<Vec<Verdict>> {
        match self.order(worker, Order::Check { copies: copies.into(), tables, reread }).await? {
            Report::Checked(verdicts) if verdicts.len() == copies.len() => Ok(verdicts),
            _ => bail!("{worker}: its answer does not fit"),
        }
    }

    /// etcd refuses a write for lack of space before it looks at the guards, so this one is asked for and never made.
    async fn is_out_of_space(&self) -> bool {
        let probe = Txn::default().swap(&keys::probe(), Some(&true), Some(&true));
        self.attempt(probe).await.is_err_and(|error| error.is::<OutOfSpace>())
    }

    async fn grant(&self) -> Result<Lease> {
        let lease = ((u128::from_le_bytes(self.fresh_id().0) as u64 >> 1) as Lease).max(1);
        self.catalogue(Request::Grant(lease, LEASE_LENGTH)).await.map(|_| lease)
    }
}

/// Runs `work` under a lease. Nothing's safety depends on the lease lasting.
pub async fn leased<T>(world: &impl World, work: impl AsyncFnOnce(Lease) -> Result<T>) -> Result<T> {
    let lease = world.grant().await?;
    let renewing = async {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            let _ = world.catalogue(Request::Renew(lease)).await;
        }
    };
    let outcome = tokio::select! {
     biased;
     outcome = work(lease) => outcome,
     never = renewing => never,
    };
    let _ = tokio::time::timeout(RENEW_EVERY, world.catalogue(Request::Revoke(lease))).await;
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
