//! A lane that waits behind a fault that may pass, and when it tries again.
//!
//! A try can cost megabytes on the wire. So the subordinate is first asked whether the fault is still
//! there, and tries that fail all the same come ever more rarely.

use std::time::{Duration, Instant};

use crate::wire::control::Halt;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How often the subordinate is asked, or a file on the master is opened again.
pub const LOOK_EVERY: Duration = Duration::from_millis(250);
/// The subordinate's answer rests on an estimate, so it is not believed for longer than this.
const TRY_ANYWAY_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Hold {
    pub halt: Halt,
    pause: Duration,
    next_look: Instant,
    /// Until then, a try needs the subordinate's word.
    asks_until: Instant,
}

pub enum Next {
    Wait,
    AskFirst,
    Try,
}

impl Hold {
    /// For a halt that ended a session. `earlier` is the hold whose try that was.
    pub fn after_session(halt: Halt, earlier: Option<&Self>, now: Instant) -> Self {
        let pause = earlier.map_or(FIRST_PAUSE, |earlier| (earlier.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE));
        Self { halt, pause, next_look: now + pause, asks_until: now + TRY_ANYWAY_AFTER }
    }

    /// For a file on the master that cannot be opened. Trying again costs nothing.
    pub fn on_master(halt: Halt, now: Instant) -> Self {
        Self { halt, pause: LOOK_EVERY, next_look: now + LOOK_EVERY, asks_until: now }
    }

    pub fn next(&mut self, now: Instant) -> Next {
        if now < self.next_look {
            return Next::Wait;
        }
        self.next_look = now + LOOK_EVERY;
        if now < self.asks_until { Next::AskFirst } else { Next::Try }
    }
}
