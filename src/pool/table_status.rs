//! A table as `pts table list` shows it, and the desk at which the planner is asked for those. Touches nothing.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::settings::Policy;

#[derive(Clone, Serialize, Deserialize)]
pub struct TableStatus {
    pub name: String,
    pub copies: u8,
    /// How many more workers can fail with the table still readable, or -1 if it cannot be read now.
    pub failures_survivable: i64,
    /// The same count for whole zones, which is lower where copies have to share a zone.
    pub zone_failures_survivable: i64,
    pub bytes: u64,
    /// The stored bytes of one copy of the table.
    pub stored_bytes: u64,
    pub segments: usize,
    pub is_directory: bool,
    /// The policy in force, which the table may have inherited.
    pub redist_up_policy: Policy,
}

/// Those who wait for the planner's next look at the catalogue.
#[derive(Default)]
pub struct TableDesk(Mutex<Vec<oneshot::Sender<Vec<TableStatus>>>>);

impl TableDesk {
    pub fn ask(&self) -> oneshot::Receiver<Vec<TableStatus>> {
        let (answer, answered) = oneshot::channel();
        let mut waiting = self.0.lock();
        waiting.retain(|earlier| !earlier.is_closed());
        waiting.push(answer);
        answered
    }

    pub fn take_waiting(&self) -> Vec<oneshot::Sender<Vec<TableStatus>>> {
        std::mem::take(&mut self.0.lock())
    }
}
