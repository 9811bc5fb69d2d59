//! Reads the clocks for the machines, which read none themselves.

use std::time::Instant;

use super::decisions::Moment;
use crate::wire::Timestamp;

pub fn now() -> Moment {
    Moment { instant: Instant::now(), wall: Timestamp::now() }
}
