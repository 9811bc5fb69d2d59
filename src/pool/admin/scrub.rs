//! `pts pool scrub`: has every copy reread and decoded now. This file reads the catalogue and calls the workers.

use std::collections::BTreeMap;

use anyhow::Result;
use futures_util::{StreamExt, stream};

use super::workers::WORKERS_AT_ONCE;
use crate::pool::frames::CopyFault;
use crate::pool::planner::scrub::{copies_by_worker, reread};
use crate::pool::records::SegmentId;
use crate::pool::requests::Condition;
use crate::pool::settings::TableName;
use crate::pool::view::{LiveSegment, View};
use crate::pool::world::World;

pub struct WorkerScrub {
    pub name: String,
    pub copies: usize,
    /// How many of the copies are not sound, or why the worker could not tell.
    pub damaged: Result<usize>,
}

pub struct ScrubReport {
    pub workers: Vec<WorkerScrub>,
    /// What is wrong with each table that has a copy which is not sound.
    pub tables: BTreeMap<TableName, String>,
}

pub async fn scrub(world: &impl World) -> Result<ScrubReport> {
    let view = View::read(world).await?;
    view.overview.check_unfrozen()?;
    let mut due = Vec::new();
    for (worker, copies) in copies_by_worker(&view, |_, _| true) {
        if let Some(contact) = view.overview.roster.contact(worker) {
            due.push((contact, copies));
        }
    }
    let calls = stream::iter(&due).map(|(contact, copies)| reread(world, contact, copies));
    let replies: Vec<_> = calls.buffered(WORKERS_AT_ONCE).collect().await;

    let mut workers = Vec::new();
    let mut unsound: BTreeMap<SegmentId, Vec<Condition>> = BTreeMap::new();
    for ((contact, copies), reply) in due.iter().zip(replies) {
        for (copy, &condition) in copies.iter().zip(reply.iter().flatten()) {
            if condition != Condition::Sound {
                unsound.entry(copy.segment).or_default().push(condition);
            }
        }
        let damaged = reply.map(|conditions| conditions.iter().filter(|found| **found != Condition::Sound).count());
        workers.push(WorkerScrub { name: view.overview.name_of(contact.id), copies: copies.len(), damaged });
    }
    Ok(ScrubReport { workers, tables: describe_tables(&view, &unsound) })
}

/// Damage that cannot be repaired is reported in preference to damage that can.
fn describe_tables(view: &View, unsound: &BTreeMap<SegmentId, Vec<Condition>>) -> BTreeMap<TableName, String> {
    let mut tables = BTreeMap::new();
    for LiveSegment { head, id, segment } in view.live_segments() {
        let Some(conditions) = unsound.get(&id) else { continue };
        let name = head.name.clone();
        if conditions.contains(&Condition::Miscoded) {
            tables.insert(name, CopyFault::Miscoded.to_string());
        } else if conditions.len() == segment.holders.len() {
            tables.insert(name, "every copy of one of its segments is damaged".into());
        } else {
            tables.entry(name).or_insert_with(|| "some copies are damaged, and will be replaced".into());
        }
    }
    tables
}
