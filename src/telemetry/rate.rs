//! The recent rate of a growing counter. Touches nothing: the caller passes the time in.

use std::collections::VecDeque;
use std::time::Instant;

const MOST_READINGS: usize = 4;
/// A shorter interval counts as this long, so that nothing is divided by zero.
const SHORTEST_INTERVAL_SECONDS: f64 = 0.001;

struct CounterReading {
    taken_at: Instant,
    total: u64,
}

#[derive(Default)]
pub struct Rate {
    readings: VecDeque<CounterReading>,
}

impl Rate {
    pub fn sample(&mut self, now: Instant, total: u64) {
        if self.readings.len() == MOST_READINGS {
            self.readings.pop_front();
        }
        self.readings.push_back(CounterReading { taken_at: now, total });
    }

    /// The rate between the oldest reading that is kept and the given one.
    pub fn per_second(&self, now: Instant, total: u64) -> u64 {
        let Some(oldest) = self.readings.front() else { return 0 };
        let growth = total.saturating_sub(oldest.total);
        let seconds = (now - oldest.taken_at).as_secs_f64().max(SHORTEST_INTERVAL_SECONDS);
        (growth as f64 / seconds) as u64
    }
}
