//! `pts pool status` and `pts table list`, as their JSON has it.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use super::World;
use super::catalogue::OutOfSpace;
use super::planner::jobs::{Hints, jobs};
use super::records::{Head, Id, Service};
use super::settings::Policy;
use super::view::View;
use crate::wire::{one_line, printable};

#[derive(Serialize)]
pub struct Status {
    pub workers: Vec<WorkerStatus>,
    pub tables: Vec<Table>,
    /// Stored bytes copied by repairs, drains and balancing, since the pool began.
    pub bytes_moved: u64,
    pub progress: Progress,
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
    /// Of the copies that it holds, as stored.
    pub bytes: u64,
    pub free_bytes: Option<u64>,
    pub address: String,
    pub zone: Option<String>,
    pub weight: f64,
    pub is_flapping: bool,
}

#[derive(Serialize)]
pub struct Table {
    pub name: String,
    pub copies: u8,
    /// -1 if it cannot be read now.
    pub failures_survivable: i64,
    /// Of whole zones. It is lower where copies have to share one.
    pub zone_failures_survivable: i64,
    pub bytes: u64,
    /// Of one copy.
    pub stored_bytes: u64,
    pub segments: usize,
    pub is_directory: bool,
    /// The one in force.
    pub redist_up_policy: Policy,
}

#[derive(Serialize)]
pub struct Progress {
    pub bytes_left: u64,
    pub bytes_per_second: u64,
    pub seconds_left: Option<f64>,
    pub paused: bool,
    /// The move for which table commands wait.
    pub suspended: Option<String>,
    pub stalled: Option<String>,
}

fn table(view: &View, head: &Head) -> Table {
    let segments = head.parts.iter().flat_map(|part| view.segments_of(part.id));
    Table {
        name: head.name.to_string(),
        copies: head.copies,
        failures_survivable: view.failures_survivable(head),
        zone_failures_survivable: view.zone_failures_survivable(head),
        bytes: head.data_bytes(),
        stored_bytes: segments.clone().fold(0, |sum, (_, segment)| sum.saturating_add(segment.contents.stored_bytes)),
        segments: segments.count(),
        is_directory: head.is_dir,
        redist_up_policy: view.overview.settings.policy(&head.name, head.policy),
    }
}

fn workers(view: &View) -> Vec<WorkerStatus> {
    let (overview, mut bytes) = (&view.overview, BTreeMap::<Id, u64>::new());
    for (_, _, segment) in view.live_segments() {
        for holder in &segment.holders {
            let sum = bytes.entry(holder.worker).or_default();
            *sum = sum.saturating_add(segment.contents.stored_bytes);
        }
    }
    let listed =
        overview.roster.members.iter().filter(|(id, member)| !member.is_removed() || !overview.superseded.contains(id));
    let mut workers: Vec<_> = listed
        .map(|(id, member)| WorkerStatus {
            name: overview.name_of(*id),
            id: id.to_string(),
            state: match member.service {
                Service::Removed(_) => "removed",
                _ if !overview.is_up(*id) => "down",
                Service::Draining(_) => "draining",
                _ => "up",
            },
            bytes: bytes.get(id).copied().unwrap_or(0),
            free_bytes: overview.alive.get(id).map(|alive| alive.free_bytes),
            address: printable(&member.address),
            zone: member.zone.as_ref().map(printable),
            weight: member.weight,
            is_flapping: overview.downtimes.get(id).is_some_and(|downtime| downtime.is_flapping),
        })
        .collect();
    workers.sort_by(|one, other| one.name.cmp(&other.name));
    workers
}

pub async fn status(world: &impl World) -> Result<Status> {
    let view = View::read(world).await?;
    let (overview, report) = (&view.overview, view.overview.progress.clone().unwrap_or_default());
    let bytes_left = jobs(&view, overview, &Hints::default()).iter().map(|job| job.bytes).sum();
    let paused = overview.settings.is_paused;
    let bytes_per_second =
        if bytes_left == 0 || paused || report.stall.is_some() { 0 } else { report.bytes_per_second };
    let mut catalogue_problems = Vec::from_iter(world.is_out_of_space().await.then(|| OutOfSpace.to_string()));
    catalogue_problems.extend(overview.compaction_refusal.as_deref().map(one_line));
    Ok(Status {
        catalogue_problems,
        workers: workers(&view),
        tables: view.heads.values().map(|head| table(&view, head)).collect(),
        bytes_moved: overview.bytes_moved,
        progress: Progress {
            bytes_left,
            bytes_per_second,
            seconds_left: (bytes_left == 0 || bytes_per_second > 0)
                .then(|| bytes_left as f64 / bytes_per_second.max(1) as f64),
            paused,
            suspended: overview.suspending_move().filter(|_| !paused && report.stall.is_none()),
            stalled: report.stall.as_deref().map(one_line),
        },
        frozen: overview.freeze.as_ref().map(ToString::to_string),
        planner: overview.planner.map(|id| overview.name_of(id)),
        settings: overview.settings.spelled(),
    })
}
