//! Finds the workers and asks each what is on its shelf. This file reads the catalogue and calls workers.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::pool::records::{Id, Roster};
use crate::pool::requests::{Contact, Inventory, TakeInventory};
use crate::pool::view::Overview;
use crate::pool::world::{LEASE_LENGTH, World};

const WORKERS_AT_ONCE: usize = 32;

/// The inventory of each worker that answered.
pub type Inventories = BTreeMap<Id, Inventory>;

/// How the catalogue showed a worker when it failed to answer.
#[derive(Clone, Copy)]
enum SilentWhile {
    Up,
    Down,
}

/// Adds to `roster` the workers that `other` lists, and any steps out of the pool that `other` has seen them take.
pub fn merge_roster(roster: &mut Roster, other: &Roster) {
    roster.version = roster.version.max(other.version);
    for (id, member) in &other.members {
        let known = roster.members.entry(*id).or_insert_with(|| member.clone());
        known.service = known.service.max(member.service);
    }
}

pub fn roster_with_remembered_workers(mut roster: Roster, inventories: &Inventories) -> Roster {
    for inventory in inventories.values() {
        merge_roster(&mut roster, &inventory.roster);
    }
    roster
}

/// Asks in rounds, because the catalogue may have lost workers and each answer may name more of them.
pub async fn take_inventories(world: &impl World) -> Result<Inventories> {
    let began = Instant::now();
    let mut inventories = Inventories::new();
    let mut silent = BTreeMap::new();
    loop {
        let overview = Overview::read(world).await?;
        let unasked = workers_to_ask(&overview, &inventories, &silent);
        if unasked.is_empty() {
            if !inventories.is_empty() {
                return Ok(inventories);
            }
            // In an empty catalogue, workers take a moment to list themselves.
            ensure!(
                began.elapsed() < LEASE_LENGTH,
                "no worker answers; start them, with the same POOL and POOL_NAME, and run this again"
            );
            sleep(Duration::from_millis(100)).await;
            silent.clear();
            continue;
        }
        let calls = stream::iter(&unasked).map(|contact| world.ask(contact, &TakeInventory));
        let replies: Vec<_> = calls.buffered(WORKERS_AT_ONCE).collect().await;
        for (contact, reply) in unasked.iter().zip(replies) {
            if let Ok(inventory) = reply {
                inventories.insert(contact.id, inventory);
            } else {
                silent.insert(contact.id, if overview.is_up(contact.id) { SilentWhile::Up } else { SilentWhile::Down });
            }
        }
    }
}

fn workers_to_ask(overview: &Overview, inventories: &Inventories, silent: &BTreeMap<Id, SilentWhile>) -> Vec<Contact> {
    let roster = roster_with_remembered_workers(overview.roster.clone(), inventories);
    let mut contacts = Vec::new();
    for (id, member) in roster.members.iter().filter(|(id, _)| !inventories.contains_key(id)) {
        let is_up = overview.is_up(*id);
        let should_ask = match silent.get(id) {
            None => is_up || !member.is_removed(),
            // A silent worker is asked again only if it has come up since.
            Some(SilentWhile::Down) => is_up,
            Some(SilentWhile::Up) => false,
        };
        if should_ask {
            contacts.extend(roster.contact(*id));
        }
    }
    contacts
}
