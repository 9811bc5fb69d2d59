//! `pts pool wait`: waits until the pool is at rest. This file polls the catalogue, and calls the workers at the end.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep};

use super::messages::{Tell, hindrance_clause, short_list};
use super::workers::tidy_workers;
use crate::pool::catalogue::{Txn, keys};
use crate::pool::plan::Standing;
use crate::pool::planner::moves::{PlanHints, plan_moves};
use crate::pool::records::{Head, Holder, Id, Intent, Phase, Receipt};
use crate::pool::view::{NO_WORKER, Overview, View};
use crate::pool::world::{World, persistently};
use crate::telemetry::human_bytes;

const POLL_EVERY: Duration = Duration::from_millis(50);

/// Returns once every table has its copies, nothing is left to move, and what is retired is unlinked.
pub async fn wait(world: &impl World, tell: Tell<'_>) -> Result<()> {
    let mut view = View::read(world).await?;
    let earlier_intents = view.intents.keys().copied().collect();
    loop {
        view.overview.check_unfrozen()?;
        let began = Instant::now();
        let moves = plan_moves(&view, &view.overview, &PlanHints::default());
        let bytes_left = moves.iter().map(|planned| planned.bytes).sum();
        // A large pool is polled less often, so that planning takes only a small share of the time.
        let pause = POLL_EVERY.max(5 * began.elapsed());
        if !moves.is_empty() {
            tell(format!("{} left to move{}", human_bytes(bytes_left), hindrance_clause(&view.overview)));
            let patience = if bytes_left == 0 { pause } else { 20 * pause };
            // The refresh below meets any error again.
            let _ = await_lull(world, view.overview.bytes_moved, patience).await;
        } else if let Some(pending) = describe_pending(&view, &earlier_intents)? {
            tell(pending);
            sleep(pause).await;
        } else {
            // A worker that has just died is still listed as up, and one that has just started may know better.
            let Err(error) = tidy_workers(world, &view.overview).await else { return Ok(()) };
            tell(format!("{error:#}"));
            sleep(pause).await;
        }
        persistently(async || view.refresh(world).await).await?;
    }
}

/// Returns when moves were made and none is under way, or after `patience`. Waiting so costs etcd far less than
/// following each move.
async fn await_lull(world: &impl World, bytes_moved_before: u64, patience: Duration) -> Result<()> {
    let deadline = Instant::now() + patience;
    loop {
        sleep(POLL_EVERY / 2).await;
        let found = world.transact(Txn::default().read(&keys::bytes_moved()).read_under(keys::INTENTS, 1)).await?;
        let has_moved = found.get(&keys::bytes_moved())?.unwrap_or(0) > bytes_moved_before;
        let is_lull = has_moved && found.by_id::<Intent>(keys::INTENTS)?.is_empty();
        if is_lull || Instant::now() >= deadline {
            return Ok(());
        }
    }
}

/// Describes what is left to do when no move is. Fails if some table is lost, because no wait would help then.
fn describe_pending(view: &View, earlier_intents: &BTreeSet<Id>) -> Result<Option<String>> {
    let overview = &view.overview;
    let short: Vec<_> = view.heads.values().filter(|head| view.is_short_of_copies(head)).collect();
    let lost: Vec<_> = short.iter().filter(|head| is_lost(view, head)).map(|head| &head.name).collect();
    ensure!(
        lost.is_empty(),
        "every copy of some segment is damaged or on a worker that is gone, in {}; bring such a worker back, or drop and put them again",
        short_list(&lost)
    );
    if overview.alive.is_empty() {
        return Ok(Some(NO_WORKER.into()));
    }
    if !short.is_empty() {
        let names = short_list(short.iter().map(|head| &head.name));
        return Ok(Some(format!("short of copies: {names}; {}", why_unrepaired(overview))));
    }
    if let Some((id, _)) = overview.roster.members.iter().find(|(_, member)| member.is_draining()) {
        return Ok(Some(format!("{} is being drained{}", overview.name_of(*id), hindrance_clause(overview))));
    }
    // Commands that began after the wait are not waited for, or a busy pool would never be at rest.
    let awaited =
        view.intents.iter().find(|(id, intent)| earlier_intents.contains(id) || intent.phase == Phase::Aborted);
    Ok(awaited.map(|(_, intent)| describe_intent(overview, intent)))
}

fn is_lost(view: &View, head: &Head) -> bool {
    let is_useless = |holder: &Holder| holder.is_damaged || view.overview.standing(holder.worker) == Standing::Lost;
    head.segment_ids().any(|id| view.holders_of(id).iter().all(is_useless))
}

fn why_unrepaired(overview: &Overview) -> String {
    let away: Vec<_> = overview.roster.members.keys().filter(|id| overview.standing(**id) == Standing::Away).collect();
    if away.is_empty() {
        return "no other worker has room; add one".into();
    }
    format!("{} down, for less than REPAIR_AFTER", short_list(away.iter().map(|id| overview.name_of(**id))))
}

fn describe_intent(overview: &Overview, intent: &Intent) -> String {
    match intent.unheard_receipt() {
        Some(Receipt { name, missed: Some(missed), .. }) => format!(
            "a change to {name} is yet to be recorded by {}; check that host and its disk",
            short_list(missed.iter().map(|id| overview.name_of(*id)))
        ),
        _ => "an earlier command is still running, or being cleaned up after".into(),
    }
}
