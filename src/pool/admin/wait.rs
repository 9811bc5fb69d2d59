//! Waiting for the pool: until it is at rest, or until a suspension is over.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::{Instant, sleep};

use super::{Tell, roll_call, some_of};
use crate::pool::catalogue::{Txn, keys};
use crate::pool::plan::Standing;
use crate::pool::planner::STALLED_AFTER;
use crate::pool::planner::jobs::{Hints, jobs};
use crate::pool::records::{Head, Id, Intent, Phase, Receipt, Service};
use crate::pool::view::{NO_WORKER, Overview, View};
use crate::pool::world::{World, persistently};
use crate::telemetry::human_bytes;
use crate::wire::one_line;

pub(super) const POLL_EVERY: Duration = Duration::from_millis(50);

/// Returns when a table command may start.
pub async fn await_turn(world: &impl World, tell: Tell<'_>) -> Result<()> {
    let (mut overview, mut planned_at, mut has_told) = (Overview::read(world).await?, Instant::now(), false);
    loop {
        overview.check_unfrozen()?;
        ensure!(!overview.roster.members.is_empty(), NO_WORKER);
        let Some(why) = overview.suspending_move() else { return Ok(()) };
        planned_at = if overview.planner.is_some() { Instant::now() } else { planned_at };
        let cause = match overview.progress.as_ref().and_then(|progress| progress.stall.as_deref()) {
            _ if overview.settings.is_paused => Some("the move is paused".into()),
            // The planner could not even report the stall.
            _ if world.is_out_of_space().await => Some("etcd is out of space".into()),
            Some(stall) => Some(format!("the move has stalled: {}", one_line(stall))),
            None => {
                (planned_at.elapsed() >= STALLED_AFTER).then(|| "the move has stalled: no worker is planning".into())
            }
        };
        match cause {
            Some(cause) => {
                tell(format!("the suspension is lifted, because {cause}"));
                return Ok(());
            }
            None if !std::mem::replace(&mut has_told, true) => {
                tell(format!("waiting: table commands are suspended while {why}"))
            }
            None => {}
        }
        sleep(4 * POLL_EVERY).await;
        overview = persistently(async || Overview::read(world).await).await?;
    }
}

/// What holds the moves back, if anything is known to.
pub(super) fn hindrance(overview: &Overview) -> String {
    match overview.progress.as_ref().and_then(|progress| progress.stall.as_deref()) {
        _ if overview.settings.is_paused => "; the pool is paused until `pts pool resume`".into(),
        Some(stall) => format!("; stalled: {}", one_line(stall)),
        None => String::new(),
    }
}

fn is_lost(view: &View, head: &Head) -> bool {
    head.segment_ids().any(|id| {
        let mut holders = view.segments.get(&id).into_iter().flat_map(|segment| &segment.holders);
        holders.all(|holder| holder.is_damaged || view.overview.standing(holder.worker) == Standing::Lost)
    })
}

/// What is left to do when no move is. An error if that can never be done.
fn outstanding(view: &View, earlier_intents: &BTreeSet<Id>) -> Result<Option<String>> {
    let overview = &view.overview;
    let (lost, short): (Vec<_>, Vec<_>) = view
        .heads
        .values()
        .filter(|head| view.failures_survivable(head) < head.copies.into())
        .partition(|head| is_lost(view, head));
    if !lost.is_empty() {
        bail!(
            "every copy of some segment is damaged or on a worker that is gone, in {}; bring such a worker back, or drop and put them again",
            some_of(lost.iter().map(|head| &head.name))
        );
    }
    let mut members = overview.roster.members.iter();
    Ok(if overview.alive.is_empty() {
        Some(NO_WORKER.into())
    } else if !short.is_empty() {
        let away: Vec<_> = members
            .filter(|(id, _)| overview.standing(**id) == Standing::Away)
            .map(|(id, _)| overview.name_of(*id))
            .collect();
        let cause = if away.is_empty() {
            "no other worker has room; add one".into()
        } else {
            format!("{} down, for less than REPAIR_AFTER", some_of(away.iter()))
        };
        Some(format!("short of copies: {}; {cause}", some_of(short.iter().map(|head| &head.name))))
    } else if let Some((id, _)) = members.find(|(_, member)| matches!(member.service, Service::Draining(_))) {
        Some(format!("{} is being drained{}", overview.name_of(*id), hindrance(overview)))
    } else {
        let is_awaited = |id: &Id, phase: &Phase| earlier_intents.contains(id) || *phase == Phase::Aborted;
        view.intents.iter().find(|(id, intent)| is_awaited(id, &intent.phase)).map(|(_, intent)| {
            match intent.unheard() {
                Some(Receipt { name, missed: Some(missed), .. }) => format!(
                    "a change to {name} is yet to be recorded by {}; check that host and its disk",
                    some_of(missed.iter().map(|id| overview.name_of(*id)))
                ),
                _ => "an earlier command is still running, or being cleaned up after".into(),
            }
        })
    })
}

/// Returns once every table has its copies, nothing is left to move, and what is retired is unlinked.
pub async fn wait(world: &impl World, tell: Tell<'_>) -> Result<()> {
    let mut view = View::read(world).await?;
    let earlier_intents = view.intents.keys().copied().collect();
    loop {
        view.overview.check_unfrozen()?;
        let began = Instant::now();
        let planned = jobs(&view, &view.overview, &Hints::default());
        let (bytes_left, pause) = (planned.iter().map(|job| job.bytes).sum(), POLL_EVERY.max(5 * began.elapsed()));
        if !planned.is_empty() {
            tell(format!("{} left to move{}", human_bytes(bytes_left), hindrance(&view.overview)));
            // The refresh below meets any error again.
            let _ =
                await_lull(world, view.overview.bytes_moved, if bytes_left == 0 { pause } else { 20 * pause }).await;
        } else if let Some(pending) = outstanding(&view, &earlier_intents)? {
            tell(pending);
            sleep(pause).await;
        } else {
            // A worker that has just died is still listed as up, and one that has just started may know better.
            let Err(error) = roll_call(world, &view.overview).await else { return Ok(()) };
            tell(format!("{error:#}"));
            sleep(pause).await;
        }
        persistently(async || view.refresh(world).await).await?;
    }
}

/// Returns when moves were made and none is under way. That costs etcd far less than following each.
async fn await_lull(world: &impl World, moved_before: u64, patience: Duration) -> Result<()> {
    let deadline = Instant::now() + patience;
    loop {
        sleep(POLL_EVERY / 2).await;
        let found = world.transact(Txn::default().read(&keys::bytes_moved()).read_under(keys::INTENTS, 1)).await?;
        let is_lull = found.get(&keys::bytes_moved())?.unwrap_or(0) > moved_before
            && found.by_id::<Intent>(keys::INTENTS)?.is_empty();
        if is_lull || Instant::now() >= deadline {
            return Ok(());
        }
    }
}
