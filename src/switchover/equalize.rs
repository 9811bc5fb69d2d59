//! Gives this node the furthest version of every file that any of some others has. Talks on the network, and changes the replica.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::{try_join, try_join_all};
use tokio::sync::SetOnce;

use super::inventory::{BUCKETS, Stock};
use super::plan::{Inventory, Plan, plan};
use super::requests::{ListBuckets, MemberService, Order, ReadSums, Supply, ask};
use crate::config::{Address, Patterns, Senders, random};
use crate::copy::messages::{Failure, Note};
use crate::engine::{End, Receivers, StreamPlan, hold_streams};
use crate::io::blocking;
use crate::link::{Dialer, GREETING_PATIENCE, Keys};
use crate::replication::set::MasterParams;
use crate::replication::subordinate::Subordinate;
use crate::wire::control::Lane;
use crate::wire::request::Request;
use crate::wire::{Standing, one_line};

/// A fetch may fail because its source is being equalized too, and has just renamed the file.
const MOST_ROUNDS: usize = 3;
/// With two of the longest paths each, so many still fit a message.
const ORDERS_PER_PAGE: usize = 128;

pub struct Equalizer<'a> {
    pub subordinate: &'a Subordinate,
    pub stock: Stock,
    pub keys: Arc<Keys>,
    pub receivers: Arc<Receivers>,
    pub others: &'a [Address],
    pub params: &'a MasterParams,
}

#[derive(Default)]
pub struct Equalized {
    /// How many paths were fetched, renamed or removed.
    pub changes: usize,
    pub failures: Vec<String>,
}

impl Equalizer<'_> {
    /// Runs `own` here while the others answer `request`. This node's result comes first.
    async fn ask_all<R>(
        &self,
        request: R,
        own: impl FnOnce(Stock) -> Result<R::Reply> + Send + 'static,
    ) -> Result<Vec<R::Reply>>
    where
        R: Request<Service = MemberService, Reply: Send + 'static>,
    {
        let stock = self.stock.clone();
        let ask_one = async |address| ask(&self.keys, address, &request).await.with_context(|| format!("{address}"));
        let (own, others) =
            try_join(blocking(move || own(stock)), try_join_all(self.others.iter().map(ask_one))).await?;
        Ok([own].into_iter().chain(others).collect())
    }

    async fn take_inventories(&self, exclude: &Patterns) -> Result<Vec<Inventory>> {
        let own_exclude = exclude.clone();
        let sums = self.ask_all(ReadSums(self.params.clone()), move |stock| stock.sums(&own_exclude)).await?;
        let differs = |bucket| sums.windows(2).any(|pair| pair[0].buckets.get(bucket) != pair[1].buckets.get(bucket));
        let is_wanted: Vec<bool> = (0..BUCKETS).map(differs).collect();
        let mut listings = Vec::new();
        if is_wanted.contains(&true) {
            let request = ListBuckets { params: self.params.clone(), is_wanted: is_wanted.clone() };
            let own_exclude = exclude.clone();
            listings = self.ask_all(request, move |stock| stock.list(&own_exclude, &is_wanted)).await?;
        }
        let mut listings = listings.into_iter();
        let inventory = |standing| Inventory { standing, holdings: listings.next().into_iter().flatten().collect() };
        Ok(sums.iter().map(|sums| sums.standing).map(inventory).collect())
    }

    /// Has the node at `address` offer these operations, and returns those that failed.
    async fn fetch(&self, seen: Standing, address: &Address, orders: &[Order]) -> Result<Vec<String>> {
        let data_dir = self.stock.tree.location();
        let mending = self.subordinate.mend(seen, data_dir, self.receivers.clone(), address.to_string()).await?;
        let session = random()?;
        let dialer = Dialer::new(address.clone(), self.keys.clone());
        let (link, ()) =
            dialer.call(address.port, &Supply { session, window: mending.window as u32 }, GREETING_PATIENCE).await?;
        for page in orders.chunks(ORDERS_PER_PAGE).chain([&[][..]]) {
            link.send_message(&page).await?;
        }
        let end = Rc::new(SetOnce::new_with(Some(End::Sink(mending.sink.clone()))));
        let done = SetOnce::new();
        let failures = RefCell::new(Vec::new());
        let on_note = |note| match note {
            Note::Failure(Failure { path, cause }) => failures.borrow_mut().push(one_line(&format!("{path}: {cause}"))),
            Note::Done(_) => _ = done.set(()),
            _ => {}
        };
        let cause = tokio::select! {
            cause = mending.run(link, done.wait(), on_note) => cause,
            never = hold_streams(dialer, session, StreamPlan::on_one_port(Senders::Auto), end) => match never {},
        };
        ensure!(done.initialized(), cause);
        Ok(failures.into_inner())
    }

    async fn run_round(&self, equalized: &mut Equalized) -> Result<()> {
        let config = self.params.config()?;
        let seen = self.stock.ledger.standing()?;
        let inventories = self.take_inventories(&config.exclude).await?;
        let standings: Vec<_> = inventories.iter().map(|inventory| inventory.standing).collect();
        let Plan { renames, fetches, removals } = blocking(move || plan(&inventories, &config.priority)).await;
        equalized.failures.clear();
        // Any other node can echo the renames and the removals.
        for (node, orders) in [(1, renames)].into_iter().chain(fetches).chain([(1, removals)]) {
            let Some(address) = self.others.get(node - 1).filter(|_| !orders.is_empty()) else { continue };
            let failures =
                self.fetch(seen, address, &orders).await.with_context(|| format!("cannot fetch from {address}"))?;
            equalized.changes += orders.len().saturating_sub(failures.len());
            equalized.failures.extend(failures);
        }
        if equalized.failures.is_empty() && self.stock.own_term.is_none() {
            let same_era = || standings.iter().filter(|standing| standing.era == seen.era);
            let furthest = Lane::ALL.map(|lane| same_era().map(|standing| standing.positions[lane]).max().unwrap_or(0));
            let ledger = self.stock.ledger.clone();
            blocking(move || if ledger.standing()?.era == seen.era { ledger.note_equalized(furthest) } else { Ok(()) })
                .await?;
        }
        Ok(())
    }

    pub async fn run(&self) -> Result<Equalized> {
        let mut equalized = Equalized::default();
        for _ in (0..MOST_ROUNDS).filter(|_| !self.others.is_empty()) {
            self.run_round(&mut equalized).await?;
            if equalized.failures.is_empty() {
                break;
            }
        }
        Ok(equalized)
    }
}
