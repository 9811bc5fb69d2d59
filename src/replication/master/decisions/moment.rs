//! The time, as a value that is handed to the machines. This module reads no clock.

use std::time::{Duration, Instant};

use crate::wire::Timestamp;

/// One reading of both clocks.
#[derive(Clone, Copy)]
pub struct Moment {
    /// For deadlines, because this clock never jumps.
    pub instant: Instant,
    /// For what is stored, or compared with a file's times.
    pub wall: Timestamp,
}

impl Moment {
    /// Returns zero for a time in the future.
    pub fn age_of(self, earlier: Timestamp) -> Duration {
        let nanos = |time: Timestamp| i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
        Duration::from_nanos((nanos(self.wall) - nanos(earlier)).clamp(0, u64::MAX.into()) as u64)
    }
}
