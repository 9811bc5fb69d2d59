//! What an operator does to the pool as a whole.

mod remove;
mod wait;

use std::collections::BTreeMap;

use anyhow::Result;
use futures_util::StreamExt;

pub use remove::Removal;
pub use wait::{await_turn, wait};

use super::catalogue::{Txn, keys};
use super::frames::Fault;
use super::planner::scrub;
use super::records::SegmentId;
use super::requests::{Condition, Tidy};
use super::settings::{Settings, TableName};
use super::view::{Overview, View};
use super::world::World;

const WORKERS_AT_ONCE: usize = 64;

/// Hears why a command waits.
pub type Tell<'a> = &'a dyn Fn(String);

/// The first few, for a message.
fn some_of(names: impl Iterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 20;
    let names: Vec<_> = names.map(|name| name.to_string()).collect();
    let rest = if names.len() > SHOWN { format!(" and {} more", names.len() - SHOWN) } else { String::new() };
    names[..names.len().min(SHOWN)].join(", ") + &rest
}

/// Has every worker that seems up catch up with the catalogue. Returns the first failure.
async fn roll_call(world: &impl World, overview: &Overview) -> Result<()> {
    let contacts = overview.alive.keys().filter_map(|id| overview.roster.contact(*id));
    let calls = futures_util::stream::iter(contacts).map(async |contact| {
        let outcome = world.ask(&contact, &Tidy).await;
        if overview.roster.members[&contact.id].is_removed() { Ok(()) } else { outcome }
    });
    calls.buffered(WORKERS_AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
}

pub async fn check_key(world: &impl World) -> Result<()> {
    Overview::read(world).await?.check_key(world, None).await
}

pub async fn configure(world: &impl World, edit: impl Fn(&mut Settings) -> Result<()>) -> Result<()> {
    loop {
        let overview = Overview::read(world).await?;
        overview.check_unfrozen()?;
        let (old, mut new) = (
            &overview.settings,
            Settings { version: overview.settings.version.saturating_add(1), ..overview.settings.clone() },
        );
        edit(&mut new)?;
        let before = |library| old.libraries.get(library).copied().unwrap_or_default();
        for (old, new) in
            new.libraries.iter().map(|(library, scope)| (before(library), *scope)).chain([(old.pool, new.pool)])
        {
            // A pool may be set up before its workers start.
            new.copies
                .filter(|_| new.copies != old.copies && !overview.roster.members.is_empty())
                .map_or(Ok(()), |copies| overview.check_room_for(copies))?;
        }
        if world
            .attempt(Txn::unless_frozen().swap(&keys::settings(), Some(old).filter(|old| old.version > 0), Some(&new)))
            .await?
        {
            // One that misses this catches up at its next heartbeat.
            let _ = tokio::time::timeout(super::world::RENEW_EVERY, roll_call(world, &overview)).await;
            return Ok(());
        }
    }
}

pub struct WorkerScrub {
    pub name: String,
    pub copies: usize,
    /// How many of them are not sound.
    pub damaged: Result<usize>,
}

#[derive(Default)]
pub struct Scrub {
    pub workers: Vec<WorkerScrub>,
    /// What is wrong with each table that has a copy which is not sound.
    pub tables: BTreeMap<TableName, String>,
}

/// Has every copy reread and decoded now.
pub async fn scrub(world: &impl World) -> Result<Scrub> {
    let view = View::read(world).await?;
    view.overview.check_unfrozen()?;
    let due = scrub::copies(&view, |_, _| true)
        .into_iter()
        .filter_map(|(id, copies)| Some((view.overview.roster.contact(id)?, copies)));
    let rereads = futures_util::stream::iter(due).map(async |(contact, copies)| {
        let verdicts = scrub::reread(world, &contact, &copies).await;
        (contact.id, copies, verdicts)
    });
    let mut report = Scrub::default();
    let mut unsound: BTreeMap<SegmentId, Vec<Condition>> = BTreeMap::new();
    for (worker, copies, verdicts) in rereads.buffered(WORKERS_AT_ONCE).collect::<Vec<_>>().await {
        let damaged = verdicts.map(|verdicts| {
            let faults = copies.iter().zip(verdicts).filter(|(_, verdict)| *verdict != Condition::Sound);
            faults.map(|(copy, verdict)| unsound.entry(copy.segment).or_default().push(verdict)).count()
        });
        report.workers.push(WorkerScrub { name: view.overview.name_of(worker), copies: copies.len(), damaged });
    }
    for (head, id, segment) in view.live_segments() {
        let Some(verdicts) = unsound.get(&id) else { continue };
        if verdicts.contains(&Condition::Miscoded) {
            report.tables.insert(head.name.clone(), Fault::Miscoded.to_string());
        } else if verdicts.len() == segment.holders.len() {
            report.tables.insert(head.name.clone(), "every copy of one of its segments is damaged".into());
        } else {
            report
                .tables
                .entry(head.name.clone())
                .or_insert_with(|| "some copies are damaged, and will be replaced".into());
        }
    }
    Ok(report)
}
