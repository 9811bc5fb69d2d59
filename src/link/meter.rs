//! Counts the bytes sent to one peer, and paces all of its streams together.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Timers fire late; this much lost time may be made up in a burst.
const CATCH_UP: Duration = Duration::from_millis(15);
const SLICES_PER_SECOND: u64 = 250;
const SMALLEST_SLICE_BYTES: u64 = 256;

#[derive(Default)]
pub struct Meter {
    bytes: AtomicU64,
    /// 0 for no limit.
    bytes_per_second: AtomicU64,
    /// When the bytes booked so far will have had their time.
    free_at: Mutex<Option<Instant>>,
}

impl Meter {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn limit(&self) -> Option<u64> {
        Some(self.bytes_per_second.load(Relaxed)).filter(|limit| *limit > 0)
    }

    pub fn set_limit(&self, bytes_per_second: Option<u64>) {
        let limit = bytes_per_second.unwrap_or(0);
        if self.bytes_per_second.swap(limit, Relaxed) != limit {
            *self.free_at.lock() = None;
        }
    }

    /// Whether senders are being held back at this moment, allowing for a late timer.
    pub fn is_limiting(&self, now: Instant) -> bool {
        self.free_at.lock().is_some_and(|free_at| free_at + CATCH_UP / 2 > now)
    }

    /// The most to send at once.
    pub(super) fn slice_bytes(&self) -> usize {
        match self.bytes_per_second.load(Relaxed) {
            0 => usize::MAX,
            limit => (limit / SLICES_PER_SECOND).max(SMALLEST_SLICE_BYTES) as usize,
        }
    }

    /// Returns when these bytes may go, if that is later than now.
    pub(super) fn book(&self, bytes: usize, now: Instant) -> Option<Instant> {
        let limit = self.bytes_per_second.load(Relaxed);
        if limit == 0 {
            return None;
        }
        let mut free_at = self.free_at.lock();
        let start = free_at.unwrap_or(now).max(now.checked_sub(CATCH_UP).unwrap_or(now));
        *free_at = Some(start + Duration::from_secs_f64(bytes as f64 / limit as f64));
        (start > now).then_some(start)
    }

    pub(super) fn count(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_timer_costs_no_rate_and_idleness_earns_no_burst() {
        for limit in [100_000, 50_000_000, 600_000_000] {
            let meter = Meter::default();
            meter.set_limit(Some(limit));
            let idle_since = Instant::now();
            meter.book(1, idle_since);
            let start = idle_since + Duration::from_secs(60);
            let mut now = start;
            let mut sent = 0;
            while now < start + Duration::from_secs(1) {
                now = meter.book(meter.slice_bytes(), now).map_or(now, |due| due + Duration::from_millis(3));
                sent += meter.slice_bytes();
            }
            assert!((sent as f64 / limit as f64 - 1.0).abs() < 0.03, "{sent} at {limit}");
        }
    }
}
