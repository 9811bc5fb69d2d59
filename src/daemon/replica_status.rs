//! The part of the status that is about one replica: its master, and its hook. Reads the replica's state and ledger.

use serde::{Deserialize, Serialize};

use super::state::Daemon;
use crate::io::blocking;
use crate::replication::subordinate::{Collector, Following, Subordinate};
use crate::wire::{Timestamp, printable};

/// More events may be waiting than are counted.
const MOST_COUNTED_EVENTS: usize = 10_000;

#[derive(Debug, Serialize, Deserialize)]
pub struct MasterStatus {
    pub name: String,
    pub connected: bool,
    /// The master has paused this node.
    pub paused: bool,
    /// The age of the oldest change that this node lacks, while the master is connected.
    pub seconds_behind: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HookStatus {
    /// The files that it has yet to succeed for.
    pub pending: u64,
    /// How long ago the first of those arrived.
    pub seconds_behind: f64,
    pub running: Option<String>,
    pub problem: Option<String>,
}

/// One directory of a collector.
#[derive(Debug, Serialize, Deserialize)]
pub struct DirectoryStatus {
    pub dir: String,
    pub master: Option<MasterStatus>,
    pub paused: bool,
    pub revoked: bool,
    pub hook: Option<HookStatus>,
}

pub(super) async fn master_of(replica: &Subordinate) -> Option<MasterStatus> {
    let home = replica.home.clone();
    let following = blocking(move || Following::load(&home)).await.ok()?;
    let name = following.master.map(|master| master.name).or(following.awaited)?;
    let lag = replica.lag();
    Some(MasterStatus {
        name: printable(name),
        connected: lag.is_some(),
        paused: replica.is_paused_by_master(),
        seconds_behind: lag.map(|lag| lag.as_secs_f64()),
    })
}

pub(super) async fn hook_of(daemon: &Daemon, replica: &Subordinate) -> Option<HookStatus> {
    daemon.config().on_arrival.as_ref()?;
    let ledger = replica.existing_ledger().await.ok()??;
    let pending = blocking(move || ledger.events_after(ledger.hook_position(), MOST_COUNTED_EVENTS)).await.ok()?;
    let activity = daemon.hooks.borrow().get(&replica.dir).cloned().unwrap_or_default();
    Some(HookStatus {
        pending: pending.len() as u64,
        seconds_behind: pending.first().map_or(0.0, |first| Timestamp::from_micros(first.position).age().as_secs_f64()),
        running: activity.running.map(|path| path.to_string()),
        problem: activity.problem,
    })
}

pub(super) async fn directory_of(daemon: &Daemon, replica: &Subordinate) -> DirectoryStatus {
    DirectoryStatus {
        dir: replica.pause_name().unwrap_or_default().into(),
        master: master_of(replica).await,
        paused: daemon.pauses.is_paused(replica.pause_name()),
        revoked: Collector::is_revoked(&replica.home),
        hook: hook_of(daemon, replica).await,
    }
}
