//! A lane that waits behind a fault that may pass, and when it tries again. This module touches nothing.
//!
//! A try can cost megabytes on the wire. So the subordinate is first asked whether the fault is still
//! there, and tries that fail all the same come ever more rarely.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::index::ReadIndex;
use crate::replication::requests::CheckReady;
use crate::wire::control::Halt;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How often the subordinate is asked, or a file on the master is opened again.
pub const LOOK_EVERY: Duration = Duration::from_millis(250);
/// The room that a file needs is an estimate, so it is not believed for longer than this.
const TRY_ANYWAY_AFTER: Duration = Duration::from_secs(60);

pub struct Hold {
    pub halt: Halt,
    pause: Duration,
    next_look: Instant,
    /// When the halt ended a session. `None` if it did not, and the subordinate knows nothing of it.
    ended_session_at: Option<Instant>,
}

/// Whether a lane may offer anything now.
pub enum Clearance {
    Go,
    Wait,
    /// The lane may go if the subordinate says that its fault is over.
    AskFirst(Inquiry),
}

/// What to ask a subordinate about the fault that holds a lane.
pub struct Inquiry {
    halt: Halt,
    trusts_estimate: bool,
}

impl Inquiry {
    pub fn into_request(self, index: &dyn ReadIndex) -> Result<CheckReady> {
        let Halt { lane, path, lineage, needed_bytes, .. } = self.halt;
        // A file that is no longer to be sent needs no room.
        let has_ended = lineage != 0 && index.live_node(lineage)?.is_none();
        let needed_bytes = if has_ended || !self.trusts_estimate { 0 } else { needed_bytes };
        Ok(CheckReady { lane, path, needed_bytes })
    }
}

impl Hold {
    /// For a halt that ended a session. `earlier` is the hold whose try that was.
    pub fn after_session(halt: Halt, earlier: Option<&Self>, now: Instant) -> Self {
        let pause = earlier.map_or(FIRST_PAUSE, |earlier| (earlier.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE));
        Self { halt, pause, next_look: now + pause, ended_session_at: Some(now) }
    }

    /// For a file on the master that cannot be opened. Trying again costs nothing.
    pub fn on_master(halt: Halt, now: Instant) -> Self {
        Self { halt, pause: LOOK_EVERY, next_look: now + LOOK_EVERY, ended_session_at: None }
    }

    pub fn poll_clearance(&mut self, now: Instant) -> Clearance {
        if now < self.next_look {
            return Clearance::Wait;
        }
        self.next_look = now + LOOK_EVERY;
        match self.ended_session_at {
            Some(ended_at) => Clearance::AskFirst(Inquiry {
                halt: self.halt.clone(),
                trusts_estimate: now < ended_at + TRY_ANYWAY_AFTER,
            }),
            None => Clearance::Go,
        }
    }
}
