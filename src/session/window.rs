//! Sizes a session's windows from its rate and its round trip. Touches nothing.
//!
//! Windows count bytes before compression, so they must follow the rate at which those arrive, not the wire's.

use std::time::{Duration, Instant};

/// The most that a broken stream can make the source send again, unless the link itself holds more.
const LEAST_WINDOW_BYTES: u64 = 64 << 20;
/// 10 Gbit/s over 100 ms at a ratio of 3 needs this much.
const MOST_WINDOW_BYTES: u64 = 1 << 30;
/// A frame also waits in its socket and for the disk. And a window of one round trip could never grow.
const ROUND_TRIPS_IN_WINDOW: f64 = 3.0;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
/// The share of its size that the estimate keeps in each interval with a lower rate.
const DECAY: f64 = 0.9;

#[derive(Default)]
pub struct Window {
    /// When the present interval began.
    since: Option<Instant>,
    received_bytes: u64,
    needed_bytes: u64,
}

impl Window {
    /// Call when the sink has received a frame of so many bytes.
    pub fn note_received(&mut self, bytes: u64, round_trip: Duration, now: Instant) {
        let took = now - *self.since.get_or_insert(now);
        self.received_bytes += bytes;
        if took >= round_trip.max(SHORTEST_INTERVAL) {
            let per_round_trip = std::mem::take(&mut self.received_bytes) as f64 * round_trip.div_duration_f64(took);
            self.needed_bytes = (ROUND_TRIPS_IN_WINDOW * per_round_trip).max(DECAY * self.needed_bytes as f64) as u64;
            self.since = Some(now);
        }
    }

    /// What has to be under way to keep the link at its rate.
    pub fn needed_bytes(&self) -> u64 {
        self.needed_bytes.min(MOST_WINDOW_BYTES)
    }

    /// What may be under way.
    pub fn bytes(&self) -> u64 {
        self.needed_bytes().max(LEAST_WINDOW_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends all that the window allows in each round trip, up to the link's rate. Returns the last round's bytes.
    fn send_rounds(window: &mut Window, now: &mut Instant, rounds: u32, round_trip: Duration, rate: f64) -> u64 {
        let mut sent_bytes = 0;
        for _ in 0..rounds {
            sent_bytes = window.bytes().min((rate * round_trip.as_secs_f64()) as u64);
            *now += round_trip;
            window.note_received(sent_bytes, round_trip, *now);
        }
        sent_bytes
    }

    #[test]
    fn the_window_opens_to_a_long_fast_link_within_bounds_and_closes_again() {
        let mut window = Window::default();
        let mut now = Instant::now();
        let round_trip = Duration::from_millis(250);
        assert_eq!(send_rounds(&mut window, &mut now, 4, round_trip, 800e6), 200_000_000);
        assert_eq!(send_rounds(&mut window, &mut now, 10, round_trip, 1e12), MOST_WINDOW_BYTES);
        send_rounds(&mut window, &mut now, 50, round_trip, 1e6);
        assert_eq!(window.bytes(), LEAST_WINDOW_BYTES);
    }

    #[test]
    fn a_short_link_keeps_the_least_window_at_any_rate() {
        let mut window = Window::default();
        send_rounds(&mut window, &mut Instant::now(), 1000, Duration::from_micros(500), 12e9);
        assert_eq!(window.bytes(), LEAST_WINDOW_BYTES);
    }
}
