//! The changes to a table that store nothing.

use anyhow::{Result, anyhow, bail};

use crate::pool::catalogue::{Lease, keys};
use crate::pool::commit::{Draft, Upload};
use crate::pool::records::{Head, Id};
use crate::pool::requests::DropTable;
use crate::pool::settings::{Scope, Setting, TableName};
use crate::pool::view::Overview;
use crate::pool::witness::vouch;
use crate::pool::world::World;

pub(super) fn existing<'a>(name: &TableName, head: Option<&'a Head>) -> Result<&'a Head> {
    head.ok_or_else(|| anyhow!("the pool has no table {name}; `pts table list` shows those that it has"))
}

pub async fn alter(world: &impl World, lease: Lease, name: &TableName, settings: &[Setting]) -> Result<()> {
    let draft = Draft::open(world, lease).await?;
    draft
        .commit(world, name, Upload::default(), async |old| {
            let old = existing(name, old)?;
            let Scope { copies, policy } = Scope { copies: Some(old.copies), policy: old.policy }.with(settings)?;
            let copies = copies.unwrap_or(draft.overview.settings.copies(name));
            if copies > old.copies {
                draft.overview.check_room_for(copies)?;
            }
            Ok(Some(Head { copies, policy, ..old.clone() }))
        })
        .await
}

pub async fn drop(world: &impl World, lease: Lease, name: &TableName) -> Result<()> {
    Draft::open(world, lease)
        .await?
        .commit(world, name, Upload::default(), async |old| existing(name, old).map(|_| None))
        .await
}

/// For a catalogue that is out of space. As many workers as hold the table note the drop on their disks, and
/// finish it once there is room. Returns the table that was dropped.
pub async fn drop_through_workers(world: &impl World, name: &TableName) -> Result<Id> {
    'changed: loop {
        let mut overview = Overview::read(world).await?;
        overview.is_out_of_space = true;
        overview.check_unfrozen()?;
        let head = existing(name, world.get(&keys::head(name)).await?.as_ref())?.clone();
        for witness_segment in world.segments([head.witness_segment()]).await?.values() {
            vouch(world, &overview, witness_segment).await?;
        }
        let mut staying: Vec<_> =
            overview.roster.members.iter().filter(|(_, member)| member.is_serving()).map(|(id, _)| *id).collect();
        staying.sort_by_key(|worker| !overview.is_up(*worker));
        let mut confirmations = 0;
        let mut fault = anyhow!("too few are up");
        for worker in staying.iter().filter_map(|worker| overview.roster.contact(*worker)) {
            match world.ask(&worker, &DropTable(head.clone())).await {
                Ok(true) => confirmations += 1,
                Ok(false) => continue 'changed,
                Err(error) => fault = error,
            }
            if confirmations == head.holders_wanted() {
                return Ok(head.table);
            }
        }
        // Like any drop, it does not wait for workers that are down.
        if confirmations < staying.iter().filter(|worker| overview.is_up(**worker)).count().max(1) {
            bail!("{name} may or may not be dropped, because too few workers have confirmed it: {fault:#}");
        }
        return Ok(head.table);
    }
}
