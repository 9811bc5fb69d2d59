//! The recent rate of a growing counter.

use std::collections::VecDeque;
use std::time::Instant;

const SAMPLES: usize = 4;

#[derive(Default)]
pub struct Rate {
    samples: VecDeque<(Instant, u64)>,
}

impl Rate {
    pub fn sample(&mut self, now: Instant, total: u64) {
        if self.samples.len() == SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back((now, total));
    }

    /// Between the oldest sample kept and the given reading.
    pub fn per_second(&self, now: Instant, total: u64) -> u64 {
        let since = |&(then, before): &(Instant, u64)| {
            total.saturating_sub(before) as f64 / (now - then).as_secs_f64().max(0.001)
        };
        self.samples.front().map_or(0.0, since) as u64
    }
}
