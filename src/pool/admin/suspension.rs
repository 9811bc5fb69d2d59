//! Holds a table command back while a move in suspend mode runs. This file polls the catalogue.

use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{Instant, sleep};

use super::messages::Tell;
use crate::pool::planner::STALLED_AFTER;
use crate::pool::settings::TableName;
use crate::pool::view::{NO_WORKER, Overview, TableOpening};
use crate::pool::world::{World, persistently};
use crate::wire::one_line;

const POLL_EVERY: Duration = Duration::from_millis(200);

/// Returns when a command on this table may start.
pub async fn await_end_of_suspension(world: &impl World, name: &TableName, tell: Tell<'_>) -> Result<TableOpening> {
    let mut opening = TableOpening::read(world, name).await?;
    let mut planner_seen_at = Instant::now();
    let mut has_told = false;
    loop {
        let overview = &opening.overview;
        overview.check_unfrozen()?;
        ensure!(!overview.roster.members.is_empty(), NO_WORKER);
        let Some(suspending_move) = overview.suspending_move() else { return Ok(opening) };
        if overview.planner.is_some() {
            planner_seen_at = Instant::now();
        }
        if let Some(cause) = cause_to_lift_suspension(world, overview, planner_seen_at).await {
            tell(format!("the suspension is lifted, because {cause}"));
            return Ok(opening);
        }
        if !has_told {
            tell(format!("waiting: table commands are suspended while {suspending_move}"));
            has_told = true;
        }
        sleep(POLL_EVERY).await;
        opening = persistently(async || TableOpening::read(world, name).await).await?;
    }
}

/// Commands do not wait for a move that is getting nowhere.
async fn cause_to_lift_suspension(world: &impl World, overview: &Overview, planner_seen_at: Instant) -> Option<String> {
    if overview.settings.is_paused {
        Some("the move is paused".into())
    } else if world.is_out_of_space().await {
        // In a full etcd, the planner could not even report the stall.
        Some("etcd is out of space".into())
    } else if let Some(stall) = overview.stall() {
        Some(format!("the move has stalled: {}", one_line(stall)))
    } else if planner_seen_at.elapsed() >= STALLED_AFTER {
        Some("the move has stalled: no worker is planning".into())
    } else {
        None
    }
}
