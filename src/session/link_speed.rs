//! Tells whether the link carries bytes about as fast as a source could search them for changes. Touches nothing.

use std::time::Duration;

/// About what one core narrows in a second, where changes are dense.
const FAST_BYTES_PER_SECOND: f64 = 250e6;
/// A shaper lets a shorter burst through at any rate.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(30);

/// A link counts as slow until it has shown otherwise.
#[derive(Default)]
pub struct LinkSpeed {
    is_fast: bool,
    took: Duration,
    delivered_bytes: u64,
    has_idled: bool,
}

impl LinkSpeed {
    pub fn observe(&mut self, took: Duration, delivered_bytes: u64, link_is_busy: bool) {
        self.took += took;
        self.delivered_bytes += delivered_bytes;
        self.has_idled |= !link_is_busy;
        if self.took >= SHORTEST_INTERVAL {
            let was_fast = self.delivered_bytes as f64 >= FAST_BYTES_PER_SECOND * self.took.as_secs_f64();
            // A low rate says nothing about a link that had nothing to carry.
            *self = Self { is_fast: was_fast || (self.is_fast && self.has_idled), ..Self::default() };
        }
    }

    pub fn is_fast(&self) -> bool {
        self.is_fast
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_stays_fast_until_it_is_busy_at_a_low_rate() {
        let mut speed = LinkSpeed::default();
        let steps = [(1_000, false, false), (20_000_000, false, true), (1_000, false, true), (1_000_000, true, false)];
        for (delivered_bytes, link_is_busy, is_fast) in steps {
            speed.observe(Duration::from_millis(40), delivered_bytes, link_is_busy);
            assert_eq!(speed.is_fast(), is_fast);
        }
    }
}
