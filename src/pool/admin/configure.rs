//! `pts pool set`, `pause` and `resume`: changes the settings in the catalogue, and tells the workers.

use anyhow::Result;
use tokio::time::timeout;

use super::workers::tidy_workers;
use crate::pool::catalogue::{Txn, keys};
use crate::pool::settings::{Scope, Settings};
use crate::pool::view::Overview;
use crate::pool::world::{RENEW_EVERY, World};

/// Makes the settings what `edit` makes of them. `edit` is called again if another command changes them first.
pub async fn configure(world: &impl World, edit: impl Fn(&mut Settings) -> Result<()>) -> Result<()> {
    loop {
        let overview = Overview::read(world).await?;
        overview.check_unfrozen()?;
        let old = &overview.settings;
        let mut new = Settings { version: old.version.saturating_add(1), ..old.clone() };
        edit(&mut new)?;
        check_room_for_changed_copies(&overview, &new)?;
        // Version 0 stands for a catalogue that has no settings yet.
        let stored = (old.version > 0).then_some(old);
        if world.attempt(Txn::unless_frozen().swap(&keys::settings(), stored, Some(&new))).await? {
            // A worker that misses this call catches up at its next heartbeat.
            let _ = timeout(RENEW_EVERY, tidy_workers(world, &overview)).await;
            return Ok(());
        }
    }
}

fn check_room_for_changed_copies(overview: &Overview, new: &Settings) -> Result<()> {
    // A pool may be set up before its workers start.
    if overview.roster.members.is_empty() {
        return Ok(());
    }
    let check = |old: Scope, new: Scope| match new.copies {
        Some(copies) if new.copies != old.copies => overview.check_room_for(copies),
        _ => Ok(()),
    };
    for (library, scope) in &new.libraries {
        check(overview.settings.libraries.get(library).copied().unwrap_or_default(), *scope)?;
    }
    check(overview.settings.pool, new.pool)
}
