//! The calls to workers that several commands make.

use anyhow::Result;
use futures_util::{StreamExt, stream};

use crate::pool::requests::Tidy;
use crate::pool::view::Overview;
use crate::pool::world::World;

pub const WORKERS_AT_ONCE: usize = 64;

/// Fails if a worker refuses this node's key.
pub async fn check_key(world: &impl World) -> Result<()> {
    Overview::read(world).await?.check_key(world, None).await
}

/// Has every worker that seems up catch up with the catalogue. Returns the first failure of one that is not removed.
pub async fn tidy_workers(world: &impl World, overview: &Overview) -> Result<()> {
    let contacts = overview.alive.keys().filter_map(|id| overview.roster.contact(*id));
    let calls = stream::iter(contacts).map(async |contact| {
        let outcome = world.ask(&contact, &Tidy).await;
        if overview.roster.members[&contact.id].is_removed() { Ok(()) } else { outcome }
    });
    let outcomes: Vec<_> = calls.buffered(WORKERS_AT_ONCE).collect().await;
    outcomes.into_iter().collect()
}
