//! The changes to a table that store nothing.

use anyhow::{Result, anyhow};

use crate::pool::World;
use crate::pool::catalogue::Lease;
use crate::pool::commit::{Draft, Upload};
use crate::pool::records::Head;
use crate::pool::settings::{Scope, Setting, TableName};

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
