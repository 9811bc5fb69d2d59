//! `pts pool recover`: freezes the pool, asks every worker what it has, and makes the catalogue say so.
//!
//! This file and `inventories` call the catalogue and the workers. The decisions touch nothing outside: `evidence`
//! gathers the facts, `tables` chooses the tables, with `overlap` to keep each row once, and `rebuild`
//! lists the writes.

mod evidence;
mod inventories;
mod overlap;
mod rebuild;
mod tables;

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep};

use evidence::Evidence;
use inventories::{Inventories, merge_roster, roster_with_remembered_workers, take_inventories};
use rebuild::Rebuild;

use super::catalogue::{MOST_OPS, MOST_TXN_BYTES, Txn, Write, keys};
use super::records::{Freeze, Roster};
use super::settings::Settings;
use super::view::{Overview, View};
use super::world::{LEASE_LENGTH, World};

const OVERTAKEN: &str = "another recovery has taken over, or the catalogue went back again; run this once more";

/// Why a recovery runs.
#[derive(Clone, Copy, PartialEq)]
pub enum RecoveryCause {
    /// The catalogue has lost records.
    Loss,
    /// A worker arrives from an embedded pool. The newcomer brings its tables, but does not impose its settings on
    /// other workers.
    Newcomer,
}

/// Rebuilds the catalogue, and returns a report in lines.
pub async fn recover(world: &impl World, cause: RecoveryCause) -> Result<Vec<String>> {
    let freeze = Freeze { cause: "a recovery is running, or was cut short".into(), by: world.fresh_id() };
    let earlier_freeze = Overview::read(world).await?.freeze;
    world.attempt(Txn::default().put(&keys::freeze(), &freeze)).await?;
    let inventories = match take_inventories(world).await {
        Ok(inventories) => inventories,
        Err(error) => {
            // Nothing else has been changed, so the pool goes back to how it was.
            world.attempt(while_frozen_by(&freeze).write(&keys::freeze(), earlier_freeze.as_ref())).await?;
            return Err(error);
        }
    };

    let view = View::read(world).await?;
    let roster = roster_with_remembered_workers(view.overview.roster.clone(), &inventories);
    let evidence = Evidence::new(&view, &roster, &inventories);
    let fresh_id = || world.fresh_id();
    let rebuild = Rebuild::new(&evidence, &fresh_id);
    write_in_order(world, &freeze, rebuild.writes()).await?;

    let has_other_workers = roster.members.values().filter(|member| !member.is_removed()).count() > 1;
    let settings =
        if cause == RecoveryCause::Newcomer && has_other_workers { None } else { latest_settings(&inventories) };
    unfreeze(world, &freeze, &roster, settings).await?;
    await_workers(world, &inventories).await;
    Ok(rebuild.report())
}

/// Begins a transaction that takes effect only while this recovery's own freeze stands.
fn while_frozen_by(freeze: &Freeze) -> Txn {
    Txn::default().expect(&keys::freeze(), Some(freeze))
}

fn latest_settings(inventories: &Inventories) -> Option<&Settings> {
    inventories.values().map(|inventory| &inventory.settings).max_by_key(|settings| settings.version)
}

/// Makes the writes in as many transactions as etcd's limits call for.
async fn write_in_order(world: &impl World, freeze: &Freeze, writes: Vec<Write>) -> Result<()> {
    let mut writes = writes.into_iter().peekable();
    while writes.peek().is_some() {
        let mut txn = while_frozen_by(freeze);
        let mut txn_bytes = 0;
        while txn.writes.len() < MOST_OPS
            && txn_bytes < MOST_TXN_BYTES / 2
            && let Some(write) = writes.next()
        {
            txn_bytes += write.key.len() + write.value.as_ref().map_or(0, Vec::len);
            txn.writes.push(write);
        }
        ensure!(world.attempt(txn).await?, OVERTAKEN);
    }
    Ok(())
}

/// Restores the roster, restores the settings if they are later than the catalogue's, and lifts the
/// freeze, all at once.
async fn unfreeze(world: &impl World, freeze: &Freeze, roster: &Roster, settings: Option<&Settings>) -> Result<()> {
    // The transaction fails whenever a worker has added itself to the roster meanwhile.
    loop {
        let overview = Overview::read(world).await?;
        ensure!(overview.freeze.as_ref() == Some(freeze), OVERTAKEN);
        let mut txn = overview.roster.change(while_frozen_by(freeze), |next| {
            merge_roster(next, roster);
            next.version = next.version.max(roster.version.saturating_add(1));
        });
        if let Some(settings) = settings
            && settings.version > overview.settings.version
        {
            txn = txn.put(&keys::settings(), settings);
        }
        if world.attempt(txn.write(&keys::freeze(), None)).await? {
            return Ok(());
        }
    }
}

/// Waits a little for the workers that answered to show as up, because a script's next command needs them.
async fn await_workers(world: &impl World, inventories: &Inventories) {
    let deadline = Instant::now() + LEASE_LENGTH / 2;
    while Instant::now() < deadline {
        let Ok(overview) = Overview::read(world).await else { return };
        if inventories.keys().all(|worker| overview.is_up(*worker)) {
            return;
        }
        sleep(Duration::from_millis(50)).await;
    }
}
