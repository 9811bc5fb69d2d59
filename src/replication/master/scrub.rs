//! Slowly rereads everything on both sides, to find what the kernel never reports.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::compare::Pace;
use super::index::Nodes;
use super::{Client, Finding, Master};
use crate::config::write_atomically;
use crate::replication::requests::PAGE_ENTRIES;
use crate::store::stored::TimeV1;
use crate::wire::{RelPath, Timestamp};

/// The scrub works a twentieth of the time.
const REST_MULTIPLE: u32 = 19;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Kept in a file, so that restarts neither repeat a pass nor put it off for ever.
#[derive(Serialize, Deserialize)]
struct Position {
    last_pass: TimeV1,
    /// The last path done in a pass that is under way.
    after: Option<Vec<u8>>,
}

struct Log;

impl Client for Log {
    fn report(&self, finding: Finding) {
        tracing::warn!("scrub: {finding}");
    }

    fn has_left(&self) -> bool {
        false
    }
}

pub fn run(master: &Master, saved: &Path) {
    let pace = Pace { rest: REST_MULTIPLE, sync: false, cancelled: &|| master.has_stopped() };
    let save = |position: &Position| write_atomically(saved, &serde_json::to_vec(position)?, 0o644);
    let mut position =
        std::fs::read(saved).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_else(|| {
            let first = Position { last_pass: Timestamp::now().into(), after: None };
            let _ = save(&first);
            first
        });
    while pace.sleep(LOOK_EVERY).is_ok() {
        while !master.is_cold()
            && master
                .rules()
                .scrub_every
                .is_some_and(|every| position.after.is_some() || Timestamp::from(position.last_pass).age() >= every)
        {
            // A subordinate that is away makes the scrub wait for it. Its own problem is on show.
            if step(master, &mut position, &pace).and_then(|()| save(&position)).is_err() || position.after.is_none() {
                break;
            }
        }
    }
}

fn step(master: &Master, position: &mut Position, pace: &Pace<'_>) -> Result<()> {
    let after = position.after.as_ref().and_then(|after| RelPath::new(after).ok());
    let mut nodes = master.index.read()?.nodes_under(&RelPath::ROOT, after.as_ref(), PAGE_ENTRIES)?;
    let last = nodes.last().map(|node| node.path.as_bytes().to_vec());
    let mut reached = Vec::new();
    for peer in master.peers() {
        reached.extend(master.reach(&peer, [0; 2], false, pace.cancelled)?.map(|session| (peer, session)));
    }
    nodes.retain(|node| reached.iter().all(|(peer, _)| node.is_delivered(peer.state.lock().positions)));
    master.verify_nodes(&reached, &nodes, true, pace, &Log)?;
    if last.is_none() {
        position.last_pass = Timestamp::now().into();
    }
    position.after = last;
    Ok(())
}
