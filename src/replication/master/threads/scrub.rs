//! The `pts-scrub` thread, which slowly rereads everything on both sides to find what the kernel never reports.
//! The thread keeps its place in a file of its own.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::write_atomically;
use crate::replication::master::commands::{Client, Finding, OnDifference, Quorum, Verification};
use crate::replication::master::compare::Pace;
use crate::replication::master::decisions::index::ReadIndex;
use crate::replication::master::shared::Master;
use crate::replication::requests::{PAGE_ENTRIES, Patience};
use crate::store::stored::TimeV1;
use crate::wire::{RelPath, Timestamp};

/// The scrub works a twentieth of the time.
const REST_MULTIPLE: u32 = 19;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// How far the scrub has got, which is saved so that restarts neither repeat a pass nor put it off for ever.
#[derive(Serialize, Deserialize)]
struct ScrubProgress {
    last_pass: TimeV1,
    /// The last path done in a pass that is under way.
    after: Option<Vec<u8>>,
}

impl ScrubProgress {
    fn load_or_start(path: &Path) -> Self {
        if let Ok(bytes) = std::fs::read(path)
            && let Ok(progress) = serde_json::from_slice(&bytes)
        {
            return progress;
        }
        let first = Self { last_pass: Timestamp::now().into(), after: None };
        let _ = first.save(path);
        first
    }

    fn save(&self, path: &Path) -> Result<()> {
        write_atomically(path, &serde_json::to_vec(self)?, 0o644)
    }

    fn is_due(&self, every: Duration) -> bool {
        self.after.is_some() || Timestamp::from(self.last_pass).age() >= every
    }
}

struct ScrubLog;

impl Client for ScrubLog {
    fn report(&self, finding: Finding) {
        tracing::warn!("scrub: {finding}");
    }

    fn has_left(&self) -> bool {
        false
    }
}

pub fn run(master: &Master, progress_path: &Path) {
    let has_stopped = || master.has_stopped();
    let pace = Pace { rest_multiple: REST_MULTIPLE, ..Pace::full_speed(&has_stopped) };
    let mut progress = ScrubProgress::load_or_start(progress_path);
    while pace.sleep(LOOK_EVERY).is_ok() {
        while !master.is_cold() && master.rules().scrub_every.is_some_and(|every| progress.is_due(every)) {
            // A subordinate that is away makes the scrub wait for it. `pts status` already shows why it is away.
            let stepped = scrub_page(master, &mut progress, &pace).and_then(|()| progress.save(progress_path));
            if stepped.is_err() || progress.after.is_none() {
                break;
            }
        }
    }
}

fn scrub_page(master: &Master, progress: &mut ScrubProgress, pace: &Pace<'_>) -> Result<()> {
    let after = progress.after.as_ref().and_then(|after| RelPath::new(after).ok());
    let mut nodes = master.index.read()?.nodes_under(&RelPath::ROOT, after.as_ref(), PAGE_ENTRIES)?;
    let last = nodes.last().map(|node| node.path.as_bytes().to_vec());
    let mut reached = Vec::new();
    for member in master.members() {
        reached.extend(master.reach_member(member, [0; 2], &[], Patience::None, pace.cancelled)?);
    }
    nodes.retain(|node| reached.iter().all(|reached| node.is_delivered(reached.member.peer.positions())));
    Verification { master, on_difference: OnDifference::Repair, quorum: &Quorum::default(), pace, client: &ScrubLog }
        .verify_nodes(&reached, &nodes)?;
    if last.is_none() {
        progress.last_pass = Timestamp::now().into();
    }
    progress.after = last;
    Ok(())
}
