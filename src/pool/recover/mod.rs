//! `pts pool recover`: freezes the pool, asks every worker what it has, and makes the catalogue say so.

mod overlap;
mod rebuild;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use tokio::time::Instant;

use super::catalogue::{MOST_OPS, MOST_TXN_BYTES, Txn, keys};
use super::records::{Freeze, Id, Roster};
use super::requests::{Inventory, TakeInventory};
use super::view::{Overview, View};
use super::world::{LEASE_LENGTH, World};

const ASKED_AT_ONCE: usize = 32;

/// Takes in the workers that `other` knows, and any steps out of the pool that it has seen.
fn merge(roster: &mut Roster, other: &Roster) {
    roster.version = roster.version.max(other.version);
    for (id, member) in &other.members {
        let known = roster.members.entry(*id).or_insert_with(|| member.clone());
        known.service = known.service.max(member.service);
    }
}

/// In an empty catalogue, workers take a moment to list themselves. Each remembers the others.
async fn take_stock(world: &impl World) -> Result<BTreeMap<Id, Inventory>> {
    let (began, mut inventories) = (Instant::now(), BTreeMap::<Id, Inventory>::new());
    let mut silent = BTreeMap::new();
    loop {
        let Overview { mut roster, alive, .. } = Overview::read(world).await?;
        inventories.values().for_each(|inventory| merge(&mut roster, &inventory.roster));
        // One that was silent is asked again if it has shown up since.
        let is_unasked = |id: &&Id| {
            !inventories.contains_key(*id) && silent.get(*id).is_none_or(|was_up| !was_up && alive.contains_key(*id))
        };
        let unasked: Vec<_> = roster
            .members
            .keys()
            .filter(is_unasked)
            .filter(|id| alive.contains_key(id) || !roster.members[id].is_removed())
            .filter_map(|id| roster.contact(*id))
            .collect();
        if unasked.is_empty() && !inventories.is_empty() {
            return Ok(inventories);
        }
        if unasked.is_empty() {
            ensure!(
                began.elapsed() < LEASE_LENGTH,
                "no worker answers; start them, with the same POOL and POOL_NAME, and run this again"
            );
            tokio::time::sleep(Duration::from_millis(100)).await;
            silent.clear();
        }
        let asking = futures_util::stream::iter(&unasked)
            .map(async |contact| (contact.id, world.ask(contact, &TakeInventory).await));
        for (id, report) in asking.buffered(ASKED_AT_ONCE).collect::<Vec<_>>().await {
            match report {
                Ok(inventory) => drop(inventories.insert(id, inventory)),
                _ => drop(silent.insert(id, alive.contains_key(&id))),
            }
        }
    }
}

/// Returns what it did, a line at a time. A newcomer brings its tables into a pool, but not its settings.
pub async fn recover(world: &impl World, is_newcomer: bool) -> Result<Vec<String>> {
    let freeze = Freeze { cause: "a recovery is running, or was cut short".into(), by: world.fresh_id() };
    let before = Overview::read(world).await?;
    world.attempt(Txn::default().put(&keys::freeze(), &freeze)).await?;
    let guarded = || Txn::default().expect(&keys::freeze(), Some(&freeze));
    let inventories = match take_stock(world).await {
        Ok(inventories) => inventories,
        Err(error) => {
            return world.attempt(guarded().write(&keys::freeze(), before.freeze.as_ref())).await.and(Err(error));
        }
    };
    let view = View::read(world).await?;
    let mut known = view.overview.roster.clone();
    inventories.values().for_each(|inventory| merge(&mut known, &inventory.roster));
    let (writes, notes) = rebuild::rebuild(&view, &known, &inventories, &|| world.fresh_id());

    let (mut writes, overtaken) = (
        writes.into_iter().peekable(),
        "another recovery has taken over, or the catalogue went back again; run this once more",
    );
    while writes.peek().is_some() {
        let (mut txn, mut bytes) = (guarded(), 0);
        while txn.writes.len() < MOST_OPS
            && bytes < MOST_TXN_BYTES / 2
            && let Some(write) = writes.next()
        {
            bytes += write.key.len() + write.value.as_ref().map_or(0, Vec::len);
            txn.writes.push(write);
        }
        ensure!(world.attempt(txn).await?, overtaken);
    }
    // Workers may list themselves meanwhile.
    loop {
        let Overview { roster, mut settings, freeze: now, .. } = Overview::read(world).await?;
        ensure!(now.as_ref() == Some(&freeze), overtaken);
        let mut txn = roster.change(guarded(), |roster| {
            merge(roster, &known);
            roster.version = roster.version.max(known.version.saturating_add(1));
        });
        let joins_others = is_newcomer && known.members.values().filter(|member| !member.is_removed()).count() > 1;
        if let Some(latest) =
            inventories.values().map(|inventory| &inventory.settings).max_by_key(|latest| latest.version)
            && latest.version > settings.version
            && !joins_others
        {
            settings.clone_from(latest);
            txn = txn.put(&keys::settings(), &settings);
        }
        if world.attempt(txn.write(&keys::freeze(), None)).await? {
            break;
        }
    }
    // A script's next command needs the workers to have noticed.
    let deadline = Instant::now() + LEASE_LENGTH / 2;
    while Instant::now() < deadline
        && Overview::read(world).await.is_ok_and(|now| !inventories.keys().all(|id| now.is_up(*id)))
    {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(notes)
}
