//! Has workers record commits, and asks them whether the catalogue has lost any.

use anyhow::{Context, Result, anyhow};
use futures_util::future::join_all;

use super::catalogue::{Txn, keys};
use super::records::{Id, Intent, Member, Phase, Receipt, Segment};
use super::requests::{Vouch, Witness};
use super::view::Overview;
use super::world::World;

/// The holders of a table's anchor have heard of any later commit. This fails if one of them knows of a commit that
/// the catalogue has lost.
pub async fn vouch(world: &impl World, overview: &Overview, anchor: &Segment) -> Result<()> {
    // A worker that starts while etcd is out of space cannot say that it is up.
    let asked = anchor.holders.iter().filter(|holder| overview.is_up(holder.worker) || overview.is_out_of_space);
    let contacts: Vec<_> = asked.filter_map(|holder| overview.roster.contact(holder.worker)).collect();
    for report in join_all(contacts.iter().map(|contact| world.ask(contact, &Vouch))).await {
        if let Ok(Some(freeze)) = report {
            return Err(freeze.into());
        }
    }
    Ok(())
}

/// Has workers record a commit. Any that is staying stands in for a witness that fails, and the planner calls that
/// one again later. Returns whether every witness that is up has heard.
pub async fn witness(world: &impl World, overview: &Overview, id: Id, intent: &Intent) -> Result<bool> {
    let Phase::Committed(receipt) = &intent.phase else { return Ok(true) };
    let is_staying = |worker: &&Id| overview.roster.members.get(worker).is_some_and(Member::is_serving);
    let tell = async |worker: &Id| {
        let contact = overview.roster.contact(*worker).context("a witness has left the pool")?;
        world.ask(&contact, &Witness { intent: id, table: receipt.name.clone() }).await.map(|_| *worker)
    };
    // Those that have heard need no second call, unless some of them may be leaving.
    let stragglers = receipt.missed.as_ref().filter(|_| intent.roster_version == overview.roster.version);
    let called = stragglers.unwrap_or(&receipt.witnesses).iter().filter(|worker| overview.is_up(**worker));
    let mut outcomes = join_all(called.map(tell)).await;
    if stragglers.is_none() {
        let wanted = receipt.witnesses.len().max(receipt.quorum);
        let count = |outcomes: &[Result<Id>]| outcomes.iter().flatten().filter(is_staying).count();
        let others = overview.alive.keys().filter(is_staying).filter(|worker| !receipt.witnesses.contains(worker));
        for other in others.take(wanted.saturating_mul(2).saturating_add(1)) {
            if count(&outcomes) < wanted {
                outcomes.push(tell(other).await);
            }
        }
        let is_patient = receipt.has_new_data && receipt.missed.is_none();
        let able =
            overview.roster.members.keys().filter(is_staying).filter(|worker| is_patient || overview.is_up(**worker));
        if count(&outcomes) < receipt.quorum.min(able.count()).max(1) {
            return Err(outcomes.into_iter().find_map(Result::err).unwrap_or_else(|| anyhow!("too few are up")));
        }
    }
    let mut missed = receipt.missed.clone().unwrap_or_else(|| receipt.witnesses.clone());
    missed.retain(|worker| !outcomes.iter().flatten().any(|told| told == worker));
    let is_heard = !missed.iter().any(|worker| overview.is_up(*worker));
    let is_over = missed.is_empty() && receipt.obsolete_parts.is_empty() && receipt.strays.is_empty();
    let rest = (!is_over).then(|| Intent {
        roster_version: overview.roster.version,
        target: intent.target,
        phase: Phase::Committed(Receipt { missed: Some(missed), ..receipt.clone() }),
    });
    if rest.as_ref() != Some(intent) {
        // If this fails, the planner does it again.
        let _ = world
            .attempt(
                Txn::unless_frozen().swap(&keys::intent(id), Some(intent), rest.as_ref()).write(&keys::owner(id), None),
            )
            .await;
    }
    Ok(is_heard)
}
