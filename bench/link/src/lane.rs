//! One direction of the link: decides whether each packet arrives, and when. Touches nothing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A short link's queue must still take a burst.
const SHORTEST_QUEUE: Duration = Duration::from_millis(10);

struct Packet {
    arrives_at: Instant,
    bytes: Vec<u8>,
}

pub struct Lane {
    bytes_per_second: f64,
    delay: Duration,
    loss: f64,
    /// When the bottleneck will have sent all that it has taken.
    idle_at: Instant,
    in_flight: VecDeque<Packet>,
}

impl Lane {
    pub fn new(mbit: f64, round_trip: Duration, loss_percent: f64) -> Self {
        Self {
            bytes_per_second: mbit * 1e6 / 8.0,
            delay: round_trip / 2,
            loss: loss_percent / 100.0,
            idle_at: Instant::now(),
            in_flight: VecDeque::new(),
        }
    }

    /// Puts a packet on its way, unless it is lost or the queue is full. The queue holds half a round trip.
    pub fn admit(&mut self, bytes: &[u8], now: Instant) {
        let wait = self.idle_at.saturating_duration_since(now);
        if wait > self.delay.max(SHORTEST_QUEUE) || fastrand::f64() < self.loss {
            return;
        }
        self.idle_at = now + wait + Duration::from_secs_f64(bytes.len() as f64 / self.bytes_per_second);
        self.in_flight.push_back(Packet { arrives_at: self.idle_at + self.delay, bytes: bytes.to_vec() });
    }

    pub fn next_arrival(&self) -> Option<Instant> {
        self.in_flight.front().map(|packet| packet.arrives_at)
    }

    pub fn take_arrived(&mut self, now: Instant) -> Option<Vec<u8>> {
        self.in_flight.pop_front_if(|packet| packet.arrives_at <= now).map(|packet| packet.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// At 8 Mbit/s, a packet of this size takes a millisecond.
    const PACKET: [u8; 1000] = [0; 1000];
    const MILLISECOND: Duration = Duration::from_millis(1);

    fn count_arrived(lane: &mut Lane, now: Instant) -> usize {
        std::iter::from_fn(|| lane.take_arrived(now)).count()
    }

    #[test]
    fn a_burst_arrives_late_at_the_rate_and_without_what_overflowed_the_queue() {
        let mut lane = Lane::new(8.0, 100 * MILLISECOND, 0.0);
        let start = Instant::now();
        for _ in 0..200 {
            lane.admit(&PACKET, start);
        }
        assert_eq!(lane.next_arrival(), Some(start + 51 * MILLISECOND));
        assert_eq!(count_arrived(&mut lane, start + 50 * MILLISECOND), 0);
        assert_eq!(count_arrived(&mut lane, start + 60 * MILLISECOND), 10);
        assert_eq!(count_arrived(&mut lane, start + 1000 * MILLISECOND), 41);
    }

    #[test]
    fn the_stated_share_of_packets_is_lost() {
        fastrand::seed(1);
        let mut lane = Lane::new(8.0, 100 * MILLISECOND, 2.0);
        let start = Instant::now();
        for number in 0..10_000 {
            lane.admit(&PACKET, start + number * MILLISECOND);
        }
        let lost = 10_000 - count_arrived(&mut lane, start + 20_000 * MILLISECOND);
        assert!((150..250).contains(&lost), "{lost}");
    }
}
