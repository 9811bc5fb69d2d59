//! `pts pool status` and `pts table list`, as their JSON has it. This file reads the catalogue, and may call the planner.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::catalogue::OutOfSpace;
use super::planner::moves::{PlanHints, plan_moves};
use super::records::{Id, Member, Service};
use super::requests::ListTables;
pub use super::table_status::TableStatus;
use super::view::{LiveSegment, Overview, View};
use super::world::World;
use crate::wire::{one_line, printable};

/// A catalogue that takes longer to read is large, and the planner has it in memory.
const SCAN_PATIENCE: Duration = Duration::from_millis(30);

#[derive(Serialize)]
pub struct PoolStatus {
    pub workers: Vec<WorkerStatus>,
    pub tables: Vec<TableStatus>,
    /// The stored bytes that repairs, drains and balancing have copied since the pool began.
    pub bytes_moved: u64,
    pub progress: MoveStatus,
    /// Why nothing can be committed, moved or deleted.
    pub frozen: Option<String>,
    /// What keeps etcd from taking writes, or will in time.
    pub catalogue_problems: Vec<String>,
    pub planner: Option<String>,
    pub settings: Vec<String>,
}

#[derive(Serialize)]
pub struct WorkerStatus {
    pub name: String,
    pub id: String,
    pub state: &'static str,
    /// The stored bytes of the worker's copies.
    pub bytes: u64,
    pub free_bytes: Option<u64>,
    pub address: String,
    pub zone: Option<String>,
    pub weight: f64,
    pub is_flapping: bool,
}

#[derive(Serialize)]
pub struct MoveStatus {
    pub bytes_left: u64,
    pub bytes_per_second: u64,
    pub seconds_left: Option<f64>,
    pub paused: bool,
    /// The move for which table commands wait.
    pub suspended: Option<String>,
    pub stalled: Option<String>,
}

fn stored_bytes_by_worker(view: &View) -> BTreeMap<Id, u64> {
    let mut stored_bytes = BTreeMap::<Id, u64>::new();
    for LiveSegment { segment, .. } in view.live_segments() {
        for holder in &segment.holders {
            let sum = stored_bytes.entry(holder.worker).or_default();
            *sum = sum.saturating_add(segment.contents.stored_bytes);
        }
    }
    stored_bytes
}

fn worker_state(overview: &Overview, id: Id, member: &Member) -> &'static str {
    match member.service {
        Service::Removed(_) => "removed",
        _ if !overview.is_up(id) => "down",
        Service::Draining(_) => "draining",
        Service::New | Service::Settled => "up",
    }
}

/// Lists the workers by name. A removed worker is left out once another shelf has taken its place.
fn worker_statuses(view: &View) -> Vec<WorkerStatus> {
    let overview = &view.overview;
    let stored_bytes = stored_bytes_by_worker(view);
    let mut workers = Vec::new();
    for (&id, member) in &overview.roster.members {
        if member.is_removed() && overview.superseded.contains(&id) {
            continue;
        }
        workers.push(WorkerStatus {
            name: overview.name_of(id),
            id: id.to_string(),
            state: worker_state(overview, id, member),
            bytes: stored_bytes.get(&id).copied().unwrap_or(0),
            free_bytes: overview.alive.get(&id).map(|alive| alive.free_bytes),
            address: printable(&member.address),
            zone: member.zone.as_ref().map(printable),
            weight: member.weight,
            is_flapping: overview.downtimes.get(&id).is_some_and(|downtime| downtime.is_flapping),
        });
    }
    workers.sort_by(|one, other| one.name.cmp(&other.name));
    workers
}

/// The moves are planned here anew, because the planner's own report may be a second old, or missing.
fn move_status(view: &View) -> MoveStatus {
    let overview = &view.overview;
    let bytes_left = plan_moves(view, overview, &PlanHints::default()).iter().map(|planned| planned.bytes).sum();
    let is_held_up = overview.settings.is_paused || overview.stall().is_some();
    let bytes_per_second = match &overview.progress {
        Some(progress) if bytes_left > 0 && !is_held_up => progress.bytes_per_second,
        _ => 0,
    };
    let can_estimate = bytes_left == 0 || bytes_per_second > 0;
    MoveStatus {
        bytes_left,
        bytes_per_second,
        seconds_left: can_estimate.then(|| bytes_left as f64 / bytes_per_second.max(1) as f64),
        paused: overview.settings.is_paused,
        suspended: if is_held_up { None } else { overview.suspending_move() },
        stalled: overview.stall().map(one_line),
    }
}

pub async fn status(world: &impl World) -> Result<PoolStatus> {
    let view = View::read(world).await?;
    let overview = &view.overview;
    let mut catalogue_problems = Vec::new();
    if world.is_out_of_space().await {
        catalogue_problems.push(OutOfSpace.to_string());
    }
    catalogue_problems.extend(overview.compaction_refusal.as_deref().map(one_line));
    Ok(PoolStatus {
        workers: worker_statuses(&view),
        tables: view.table_statuses(),
        bytes_moved: overview.bytes_moved,
        progress: move_status(&view),
        frozen: overview.freeze.as_ref().map(ToString::to_string),
        catalogue_problems,
        planner: overview.planner.map(|id| overview.name_of(id)),
        settings: overview.settings.to_lines(),
    })
}

/// The tables, and the pool in which they are.
pub async fn list_tables(world: &impl World) -> Result<(Vec<TableStatus>, Overview)> {
    let overview = Overview::read(world).await?;
    let from_planner = async {
        tokio::time::sleep(SCAN_PATIENCE).await;
        let planner = overview.roster.contact(overview.planner?)?;
        let tables = world.ask(&planner, &ListTables).await.ok()?;
        Some(tables.into_iter().map(|table| TableStatus { name: one_line(&table.name), ..table }).collect())
    };
    tokio::select! {
        view = View::read(world) => view.map(|view| (view.table_statuses(), view.overview)),
        Some(tables) = from_planner => Ok((tables, overview.clone())),
    }
}
