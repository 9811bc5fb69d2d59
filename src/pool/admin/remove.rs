//! `pts pool remove`: checks that workers can leave, sets them draining, and waits for the planner to empty them.
//!
//! This file reads the catalogue, changes the roster, and calls the workers at the end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::messages::{Tell, hindrance_clause, short_list};
use super::workers::tidy_workers;
use crate::config::Invalid;
use crate::pool::catalogue::{Txn, keys};
use crate::pool::plan::MoveReason;
use crate::pool::planner::moves::{PlanHints, PlannedMove, plan_moves};
use crate::pool::records::{Holder, Id, Roster, SegmentId, Service};
use crate::pool::settings::Mode;
use crate::pool::view::{LiveSegment, Overview, View};
use crate::pool::world::{World, persistently};
use crate::telemetry::human_bytes;

/// An estimate uses this rate before any move has been timed.
const ASSUMED_BYTES_PER_SECOND: u64 = 100_000_000;
const POLL_EVERY: Duration = Duration::from_millis(100);

/// A removal that was found possible.
pub struct Removal {
    workers: BTreeSet<Id>,
    /// The roster and the demand on which the check rests.
    roster: Roster,
    demand: Option<Id>,
    /// What will move and for how long, a line at a time.
    pub preview: Vec<String>,
}

impl Removal {
    /// Plans the pool as it would be without these workers, and fails if some table could not keep its copies.
    pub async fn check(world: &impl World, names: &[String]) -> Result<Self> {
        // The demand is read first, so that a table which the view lacks makes `begin` fail.
        let demand = world.get(&keys::demand()).await?;
        let view = View::read(world).await?;
        view.overview.check_unfrozen()?;
        let workers = names.iter().map(|name| find_worker(&view.overview, name)).collect::<Result<BTreeSet<_>, _>>()?;
        let mut after = view.overview.clone();
        set_draining(&mut after.roster, &workers);
        check_enough_stay(&view, &after)?;

        let without_balancing = PlanHints { expects_more_workers: true, ..PlanHints::default() };
        let mut moves = plan_moves(&view, &after, &without_balancing);
        moves.retain(|planned| matches!(planned.reason, MoveReason::Repair | MoveReason::Drain));
        check_copies_can_move(&view, &after, &workers, &moves)?;
        Ok(Self { workers, roster: view.overview.roster, demand, preview: preview(&after, &moves) })
    }

    /// Returns false if the pool's workers, or what its tables need, have changed since the check.
    pub async fn begin(&self, world: &impl World) -> Result<bool> {
        let guarded = Txn::unless_frozen().expect(&keys::demand(), self.demand.as_ref());
        world.attempt(self.roster.change(guarded, |roster| set_draining(roster, &self.workers))).await
    }

    /// Returns when the planner has removed all the workers.
    pub async fn finish(&self, world: &impl World, tell: Tell<'_>) -> Result<()> {
        loop {
            let overview = persistently(async || Overview::read(world).await).await?;
            overview.check_unfrozen()?;
            let leavers = self.workers.iter().filter_map(|id| overview.roster.members.get(id));
            let least_advanced = leavers.map(|member| member.service).min();
            match least_advanced {
                Some(Service::New | Service::Settled) => {
                    bail!("the catalogue has forgotten this removal; run it again")
                }
                Some(Service::Draining(_)) => {}
                Some(Service::Removed(_)) | None => {
                    // Tidying makes the leavers free their space, and tells a last worker that it is the last.
                    let _ = tidy_workers(world, &overview).await;
                    return Ok(());
                }
            }
            let bytes_left = overview.progress.as_ref().map_or(0, |progress| progress.bytes_left);
            tell(format!("draining: {} left to move{}", human_bytes(bytes_left), hindrance_clause(&overview)));
            tokio::time::sleep(POLL_EVERY).await;
        }
    }
}

/// Finds a worker by its name, address or id. One that was removed counts only if no other fits.
fn find_worker(overview: &Overview, name: &str) -> Result<Id, Invalid> {
    let mut present = Vec::new();
    let mut removed = Vec::new();
    for (&id, member) in &overview.roster.members {
        if overview.name_of(id) == name || member.address == name || id.to_string() == name {
            if member.is_removed() { removed.push(id) } else { present.push(id) }
        }
    }
    if present.len() > 1 {
        return Err(Invalid(format!(
            "several workers are called {name:?}; give the address or the id from `pts pool status --json`"
        )));
    }
    let found = present.first().or(removed.first()).copied();
    found.ok_or_else(|| Invalid(format!("the pool has no worker {name:?}; `pts pool status` lists them")))
}

fn set_draining(roster: &mut Roster, workers: &BTreeSet<Id>) {
    for (id, member) in &mut roster.members {
        if workers.contains(id) && member.is_serving() {
            member.service = Service::Draining(roster.version);
        }
    }
}

fn check_enough_stay(view: &View, after: &Overview) -> Result<()> {
    let staying = after.active().count();
    ensure!(
        staying > 0,
        "that would remove the last workers that are up; a pool keeps at least one, so add another first"
    );
    let needy: Vec<_> = view.heads.values().filter(|head| head.holders_wanted() > staying).collect();
    ensure!(
        needy.is_empty(),
        "that would leave {staying} worker(s) up, too few for {}; add workers, or lower COPIES with `pts table alter`",
        short_list(needy.iter().map(|head| format!("{} (COPIES={})", head.name, head.copies)))
    );
    Ok(())
}

/// Fails unless each segment on a leaver can be read, and has all its copies after `moves`.
fn check_copies_can_move(view: &View, after: &Overview, leavers: &BTreeSet<Id>, moves: &[PlannedMove]) -> Result<()> {
    let mut new_copies: BTreeMap<SegmentId, usize> = BTreeMap::new();
    for planned in moves {
        *new_copies.entry(planned.segment).or_default() += 1;
    }
    let stays = |holder: &&Holder| !holder.is_damaged && after.standing(holder.worker).keeps_copies();
    let mut unreadable = BTreeSet::new();
    let mut without_room = BTreeSet::new();
    for LiveSegment { head, id, segment } in view.live_segments() {
        if !segment.holders.iter().any(|holder| leavers.contains(&holder.worker)) {
            continue;
        }
        let copies_after = segment.holders.iter().filter(stays).count() + new_copies.get(&id).unwrap_or(&0);
        if after.reachable_copies(&segment.holders) == 0 {
            unreadable.insert(&head.name);
        } else if copies_after < head.holders_wanted() {
            without_room.insert(&head.name);
        }
    }
    ensure!(
        unreadable.is_empty(),
        "no worker that is up has all of {}; bring one back, or drop those tables first",
        short_list(&unreadable)
    );
    ensure!(
        without_room.is_empty(),
        "the workers that stay have no room for {}; add one first",
        short_list(&without_room)
    );
    Ok(())
}

struct RateEstimate {
    bytes_per_second: u64,
    /// Where the figure comes from, in the preview's words.
    basis: &'static str,
}

fn estimate_rate(overview: &Overview) -> RateEstimate {
    let settings = &overview.settings;
    if settings.scale_down == Mode::Background
        && let Some(limit) = settings.rebalance_limit
    {
        return RateEstimate { bytes_per_second: limit, basis: "REBALANCE_LIMIT" };
    }
    // A move that was throttled, or was over in a moment, says little about the link.
    let least_telling_rate = settings.rebalance_limit.unwrap_or(0).saturating_mul(2).max(ASSUMED_BYTES_PER_SECOND / 20);
    match &overview.progress {
        Some(progress) if progress.bytes_per_second > least_telling_rate => {
            RateEstimate { bytes_per_second: progress.bytes_per_second, basis: "the rate of the last move" }
        }
        _ => RateEstimate { bytes_per_second: ASSUMED_BYTES_PER_SECOND, basis: "an assumed rate" },
    }
}

fn preview(after: &Overview, moves: &[PlannedMove]) -> Vec<String> {
    let mut bytes_by_target: BTreeMap<String, u64> = BTreeMap::new();
    for planned in moves {
        let name = planned.to.map(|target| after.name_of(target)).unwrap_or_default();
        *bytes_by_target.entry(name).or_default() += planned.bytes;
    }
    let bytes: u64 = bytes_by_target.values().sum();
    let RateEstimate { bytes_per_second, basis } = estimate_rate(after);
    let meanwhile = if after.settings.scale_down == Mode::Suspend { "wait" } else { "go on" };
    let mut lines = vec![format!(
        "{} to move in {} segment(s): about {} s at {}/s ({basis}); table commands {meanwhile} meanwhile",
        human_bytes(bytes),
        moves.len(),
        bytes.div_ceil(bytes_per_second.max(1)),
        human_bytes(bytes_per_second)
    )];
    lines.extend(bytes_by_target.iter().map(|(name, bytes)| format!("  {} to {name}", human_bytes(*bytes))));
    lines
}
