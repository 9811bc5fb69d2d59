//! Taking workers out of the pool.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::wait::{POLL_EVERY, hindrance};
use super::{Tell, roll_call, some_of};
use crate::config::Invalid;
use crate::pool::catalogue::{Txn, keys};
use crate::pool::plan::{Reason, Standing};
use crate::pool::planner::jobs::{Hints, jobs};
use crate::pool::records::{Id, Roster, Service};
use crate::pool::settings::Mode;
use crate::pool::view::{Overview, View};
use crate::pool::world::{World, persistently};
use crate::telemetry::human_bytes;

/// For an estimate before any move has been timed.
const ASSUMED_BYTES_PER_SECOND: u64 = 100_000_000;

/// A removal that was found possible.
pub struct Removal {
    workers: BTreeSet<Id>,
    roster: Roster,
    demand: Option<Id>,
    /// What will move and for how long, a line at a time.
    pub preview: Vec<String>,
}

/// By name, address or id. One that was removed counts only if no other fits.
fn find(overview: &Overview, name: &str) -> Result<Id, Invalid> {
    let members = &overview.roster.members;
    let mut fitting: Vec<_> = members
        .iter()
        .filter(|(id, member)| {
            [&overview.name_of(**id), &member.address, &id.to_string()].iter().any(|known| *known == name)
        })
        .collect();
    fitting.sort_by_key(|(_, member)| member.is_removed());
    match fitting[..] {
        [] => Err(Invalid(format!("the pool has no worker {name:?}; `pts pool status` lists them"))),
        [_, (_, second), ..] if !second.is_removed() => Err(Invalid(format!(
            "several workers are called {name:?}; give the address or the id from `pts pool status --json`"
        ))),
        [(id, _), ..] => Ok(*id),
    }
}

fn drain(roster: &mut Roster, workers: &BTreeSet<Id>) {
    let leaving = roster.members.iter_mut().filter(|(id, member)| workers.contains(id) && member.is_serving());
    leaving.for_each(|(_, member)| member.service = Service::Draining(roster.version));
}

impl Removal {
    pub async fn check(world: &impl World, names: &[String]) -> Result<Self> {
        let (demand, view) = (world.get(&keys::demand()).await?, View::read(world).await?);
        view.overview.check_unfrozen()?;
        let workers = names.iter().map(|name| find(&view.overview, name)).collect::<Result<BTreeSet<_>, _>>()?;
        let mut after = view.overview.clone();
        drain(&mut after.roster, &workers);
        let staying = after.active().count();
        ensure!(
            staying > 0,
            "that would remove the last workers that are up; a pool keeps at least one, so add another first"
        );
        let needy: Vec<_> = view
            .heads
            .values()
            .filter(|head| head.holders_wanted() > staying)
            .map(|head| format!("{} (COPIES={})", head.name, head.copies))
            .collect();
        ensure!(
            needy.is_empty(),
            "that would leave {staying} worker(s) up, too few for {}; add workers, or lower COPIES with `pts table alter`",
            some_of(needy.iter())
        );

        let planned: Vec<_> = jobs(&view, &after, &Hints { is_unsettled: true, ..Hints::default() })
            .into_iter()
            .filter(|job| job.reason < Reason::Trim)
            .collect();
        let (mut new_copies, mut arriving) = (BTreeMap::<_, usize>::new(), BTreeMap::<_, u64>::new());
        for job in &planned {
            *new_copies.entry(job.segment).or_default() += 1;
            *arriving.entry(job.to.map(|to| after.name_of(to)).unwrap_or_default()).or_default() += job.bytes;
        }
        let (mut unreadable, mut homeless) = (BTreeSet::new(), BTreeSet::new());
        for (head, id, segment) in view
            .live_segments()
            .filter(|(_, _, segment)| segment.holders.iter().any(|holder| workers.contains(&holder.worker)))
        {
            let kept = segment.holders.iter().filter(|holder| {
                !holder.is_damaged && matches!(after.standing(holder.worker), Standing::Active | Standing::Away)
            });
            if after.reachable_copies(&segment.holders) == 0 {
                unreadable.insert(&head.name);
            } else if kept.count() + new_copies.get(&id).unwrap_or(&0) < head.holders_wanted() {
                homeless.insert(&head.name);
            }
        }
        ensure!(
            unreadable.is_empty(),
            "no worker that is up has all of {}; bring one back, or drop those tables first",
            some_of(unreadable.iter())
        );
        ensure!(
            homeless.is_empty(),
            "the workers that stay have no room for {}; add one first",
            some_of(homeless.iter())
        );

        let (bytes, settings): (u64, _) = (arriving.values().sum(), &after.settings);
        // A move that was throttled, or was over in a moment, says little about the link.
        let least = settings.rebalance_limit.unwrap_or(0).saturating_mul(2).max(ASSUMED_BYTES_PER_SECOND / 20);
        let measured = after.progress.as_ref().map(|progress| progress.bytes_per_second).filter(|rate| *rate > least);
        let (rate, basis) =
            match (settings.rebalance_limit.filter(|_| settings.scale_down == Mode::Background), measured) {
                (Some(limit), _) => (limit, "REBALANCE_LIMIT"),
                (None, Some(rate)) => (rate, "the rate of the last move"),
                (None, None) => (ASSUMED_BYTES_PER_SECOND, "an assumed rate"),
            };
        let meanwhile = if settings.scale_down == Mode::Suspend { "wait" } else { "go on" };
        let mut preview = vec![format!(
            "{} to move in {} segment(s): about {} s at {}/s ({basis}); table commands {meanwhile} meanwhile",
            human_bytes(bytes),
            planned.len(),
            bytes.div_ceil(rate.max(1)),
            human_bytes(rate)
        )];
        preview.extend(arriving.iter().map(|(name, bytes)| format!("  {} to {name}", human_bytes(*bytes))));
        Ok(Self { workers, roster: view.overview.roster, demand, preview })
    }

    /// False if the pool's workers, or what its tables need, have changed since the check.
    pub async fn begin(&self, world: &impl World) -> Result<bool> {
        world
            .attempt(self.roster.change(Txn::unless_frozen().expect(&keys::demand(), self.demand.as_ref()), |roster| {
                drain(roster, &self.workers)
            }))
            .await
    }

    pub async fn finish(&self, world: &impl World, tell: Tell<'_>) -> Result<()> {
        loop {
            let overview = persistently(async || Overview::read(world).await).await?;
            overview.check_unfrozen()?;
            match self
                .workers
                .iter()
                .filter_map(|id| overview.roster.members.get(id))
                .map(|member| member.service)
                .min()
            {
                None | Some(Service::Removed(_)) => {
                    // So that the leavers free their space, and the last worker knows that it is the last.
                    let _ = roll_call(world, &overview).await;
                    return Ok(());
                }
                Some(Service::Draining(_)) => {}
                Some(_) => bail!("the catalogue has forgotten this removal; run it again"),
            }
            let left = overview.progress.as_ref().map_or(0, |progress| progress.bytes_left);
            tell(format!("draining: {} left to move{}", human_bytes(left), hindrance(&overview)));
            tokio::time::sleep(2 * POLL_EVERY).await;
        }
    }
}
