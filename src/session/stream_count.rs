//! `SENDER_THREADS=AUTO`: decides how many streams carry a session's frames. Touches nothing.
//!
//! One TCP stream is held to its socket buffers, to its sender's core, and with most congestion controls to the
//! link's loss. More streams lift those limits. They cannot lift the link's own rate: there they only lengthen its
//! queue, and take other flows' share. The round trip tells the two cases apart, because a full link has a queue.
//!
//! So the controller adds streams while the link has no queue and the rate grows, and drops them while a queue stands.

use std::time::{Duration, Instant};

use crate::wire::hello::MAX_STREAMS;

/// With two, one stream's wait for a lost packet does not idle the link.
pub const FEWEST_STREAMS: u8 = 2;
const MOST_FIRST_STREAMS: u8 = 16;
/// Linux's stock buffers let a stream carry 3 MB a round trip, so each 20 ms take one stream for 1.2 Gbit/s.
const ROUND_TRIP_PER_STREAM: Duration = Duration::from_millis(20);

const ROUND_TRIPS_PER_PERIOD: u32 = 3;
const SHORTEST_PERIOD: Duration = Duration::from_millis(60);
/// A period says something about the link only if data waited in this share of it.
const LEAST_DEMAND: f32 = 0.75;
/// The link has a queue if the round trip is an eighth longer than its least, and longer by this much.
const LEAST_QUEUE: Duration = Duration::from_millis(2);
/// TCP's own probing makes a queue for a period or two.
const STANDING_QUEUE_PERIODS: u32 = 3;
/// The periods that new streams get for their handshakes and slow start, and that a drop gets to drain.
const PERIODS_TO_JUDGE_ADD: u32 = 5;
const PERIODS_TO_JUDGE_DROP: u32 = 2;
/// New streams must bring this share of what as many old ones carried.
const LEAST_YIELD: f32 = 0.3;
/// A rate within this factor of the last one has stopped growing.
const PLATEAU: f32 = 1.1;
/// A drop is undone if it empties the queue and leaves less than this share of the rate.
const LEAST_KEPT_RATE: f32 = 0.96;
/// The wait before streams are tried on a guess. It grows fourfold with each try that brings nothing.
const FIRST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(120);
/// How long a count that just fills the link is left alone.
const SETTLED_REST: Duration = Duration::from_secs(20);

/// The streams with which a session starts, so that a gigabit link needs no trial.
pub fn first_stream_count(round_trip: Duration) -> u8 {
    let count = round_trip.div_duration_f32(ROUND_TRIP_PER_STREAM).round() as u8;
    count.clamp(FEWEST_STREAMS, MOST_FIRST_STREAMS)
}

/// What a session's streams did since the last sample.
#[derive(Clone, Copy)]
pub struct StreamSample {
    pub took: Duration,
    pub delivered_bytes: u64,
    pub round_trip: Duration,
    pub least_round_trip: Duration,
    /// Data waited for the streams, and neither for the receiver nor for `BANDWIDTH_LIMIT`.
    pub has_demand: bool,
    /// The share of the time in which a stream's own buffers or its sender's core held it back.
    pub strain: f32,
}

/// Sums over the samples of a period. All but the bytes are weighted by each sample's seconds.
#[derive(Default)]
struct PeriodSums {
    seconds: f32,
    delivered_bytes: u64,
    round_trip_seconds: f32,
    demand: f32,
    strain: f32,
}

struct PeriodFigures {
    rate: f32,
    has_queue: bool,
    is_strained: bool,
}

/// A change of the count whose effect is not known yet.
struct CountTrial {
    old_count: u8,
    old_rate: f32,
    periods_left: u32,
}

pub struct StreamCount {
    count: u8,
    sums: PeriodSums,
    last_rate: Option<f32>,
    queued_periods: u32,
    trial: Option<CountTrial>,
    add_after: Instant,
    /// Until then, streams are added only if they show strain.
    guess_after: Instant,
    drop_after: Instant,
    rest: Duration,
}

impl StreamCount {
    pub fn new(round_trip: Duration, now: Instant) -> Self {
        Self {
            count: first_stream_count(round_trip),
            sums: PeriodSums::default(),
            last_rate: None,
            queued_periods: 0,
            trial: None,
            add_after: now,
            guess_after: now + FIRST_REST,
            drop_after: now,
            rest: FIRST_REST,
        }
    }

    pub fn count(&self) -> u8 {
        self.count
    }

    /// Call every few milliseconds while frames are on their way.
    pub fn observe(&mut self, sample: StreamSample, now: Instant) {
        let seconds = sample.took.as_secs_f32();
        self.sums.seconds += seconds;
        self.sums.delivered_bytes += sample.delivered_bytes;
        self.sums.round_trip_seconds += seconds * sample.round_trip.as_secs_f32();
        self.sums.demand += if sample.has_demand { seconds } else { 0.0 };
        self.sums.strain += seconds * sample.strain;
        let least = sample.least_round_trip;
        if self.sums.seconds < (least * ROUND_TRIPS_PER_PERIOD).max(SHORTEST_PERIOD).as_secs_f32() {
            return;
        }
        let sums = std::mem::take(&mut self.sums);
        if sums.demand < LEAST_DEMAND * sums.seconds {
            return self.pause();
        }
        let queued_round_trip = least + (least / 8).max(LEAST_QUEUE);
        let period = PeriodFigures {
            rate: sums.delivered_bytes as f32 / sums.seconds,
            has_queue: sums.round_trip_seconds / sums.seconds > queued_round_trip.as_secs_f32(),
            is_strained: sums.strain > sums.seconds / 3.0,
        };
        self.queued_periods = if period.has_queue { self.queued_periods + 1 } else { 0 };
        match self.trial.take() {
            Some(trial) => self.follow(trial, &period, now),
            None => self.consider(&period, now),
        }
        self.last_rate = Some(period.rate);
    }

    /// Call when the streams had too little to send. The count stays, and no rate is compared across the pause.
    pub fn pause(&mut self) {
        self.sums = PeriodSums::default();
        self.last_rate = None;
        self.queued_periods = 0;
        self.trial = None;
    }

    fn consider(&mut self, period: &PeriodFigures, now: Instant) {
        if period.has_queue {
            if self.queued_periods >= STANDING_QUEUE_PERIODS && now >= self.drop_after {
                self.try_count(self.count - self.count.div_ceil(5), period.rate, PERIODS_TO_JUDGE_DROP);
            }
            return;
        }
        let is_on_plateau = self.last_rate.is_some_and(|last| period.rate < PLATEAU * last);
        if is_on_plateau && now >= self.add_after && (period.is_strained || now >= self.guess_after) {
            self.try_count(self.count.saturating_mul(2), period.rate, PERIODS_TO_JUDGE_ADD);
        }
    }

    fn try_count(&mut self, count: u8, old_rate: f32, periods: u32) {
        let old_count = self.count;
        self.count = count.clamp(FEWEST_STREAMS, MAX_STREAMS);
        if self.count != old_count {
            self.trial = Some(CountTrial { old_count, old_rate, periods_left: periods });
        }
    }

    fn follow(&mut self, mut trial: CountTrial, period: &PeriodFigures, now: Instant) {
        trial.periods_left -= 1;
        if trial.periods_left > 0 {
            self.trial = Some(trial);
        } else if self.count > trial.old_count {
            self.judge_add(&trial, period, now);
        } else if !period.has_queue {
            // The count is now the least that fills the link, or the one before was. Under a queue, dropping goes on.
            if period.rate < LEAST_KEPT_RATE * trial.old_rate {
                self.count = trial.old_count;
                self.drop_after = now + SETTLED_REST;
            }
            self.add_after = now + SETTLED_REST;
        }
    }

    fn judge_add(&mut self, trial: &CountTrial, period: &PeriodFigures, now: Instant) {
        let gain = period.rate / trial.old_rate - 1.0;
        let added_share = f32::from(self.count) / f32::from(trial.old_count) - 1.0;
        let has_filled_link = period.has_queue && period.rate > PLATEAU * trial.old_rate;
        if gain >= LEAST_YIELD * added_share || has_filled_link {
            self.rest = FIRST_REST;
            return;
        }
        self.count = trial.old_count;
        self.rest = (self.rest * 4).min(LONGEST_REST);
        self.add_after = now + self.rest;
        self.queued_periods = 0;
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const STEP: Duration = Duration::from_millis(5);
    const GIGABIT: f32 = 125e6;

    /// A bottleneck that its flows share equally, each up to its own limit.
    #[derive(Clone, Copy)]
    struct ModelPath {
        rate: f32,
        round_trip: Duration,
        /// The most that one of the session's streams can carry.
        stream_rate: f32,
        /// The kernel shows that limit, as it does for buffers and does not for loss or a policer.
        shows_strain: bool,
        /// Other flows, which take whatever they are left.
        rivals: u8,
    }

    impl ModelPath {
        fn on_stock_buffers(rate: f32, round_trip_ms: u64) -> Self {
            let round_trip = Duration::from_millis(round_trip_ms);
            Self { rate, round_trip, stream_rate: 3.3e6 / round_trip.as_secs_f32(), shows_strain: true, rivals: 0 }
        }
    }

    struct ModelSender {
        control: StreamCount,
        random: Rng,
        now: Instant,
        /// The streams at work. New ones take some round trips to get there.
        streams: f32,
    }

    /// Means over the second half of a run.
    struct RunMeans {
        link_share: f32,
        streams: f32,
    }

    impl ModelSender {
        fn new(path: &ModelPath, seed: u64) -> Self {
            let now = Instant::now();
            Self { control: StreamCount::new(path.round_trip, now), random: Rng::with_seed(seed), now, streams: 0.1 }
        }

        fn step(&mut self, path: &ModelPath) -> f32 {
            let wanted = f32::from(self.control.count());
            self.streams = wanted.min(self.streams + wanted * STEP.div_duration_f32(10 * path.round_trip));
            let offered = self.streams * path.stream_rate;
            let rate = offered.min(path.rate * self.streams / (self.streams + f32::from(path.rivals)));
            let overload = if path.rivals > 0 { 1.5 } else { (offered / path.rate).clamp(1.0, 1.5) };
            let sample = StreamSample {
                took: STEP,
                delivered_bytes: (rate * STEP.as_secs_f32() * (0.9 + 0.2 * self.random.f32())) as u64,
                round_trip: path.round_trip.mul_f32(overload + 0.04 * self.random.f32()),
                least_round_trip: path.round_trip,
                has_demand: true,
                strain: if path.shows_strain && offered < 1.5 * path.rate { 1.0 } else { 0.0 },
            };
            self.now += STEP;
            self.control.observe(sample, self.now);
            rate / path.rate
        }

        fn run(&mut self, path: &ModelPath, seconds: u32) -> RunMeans {
            let steps = seconds * 100;
            for _ in 0..steps {
                self.step(path);
            }
            let mut means = RunMeans { link_share: 0.0, streams: 0.0 };
            for _ in 0..steps {
                means.link_share += self.step(path) / steps as f32;
                means.streams += f32::from(self.control.count()) / steps as f32;
            }
            means
        }
    }

    #[test]
    fn any_link_within_the_bound_is_filled_by_few_more_streams_than_it_needs() {
        for seed in 0..200 {
            let mut random = Rng::with_seed(seed);
            let round_trip = Duration::from_millis(random.u64(20..300));
            let needed = 0.2 + 40.0 * random.f32().powi(2);
            let stream_rate = GIGABIT / needed;
            let path = ModelPath { rate: GIGABIT, round_trip, stream_rate, shows_strain: random.bool(), rivals: 0 };
            let means = ModelSender::new(&path, seed).run(&path, 120);
            assert!(means.link_share > 0.9, "seed {seed} fills {}", means.link_share);
            assert!(means.streams < 1.5 * needed + 2.0, "seed {seed} has {} streams for {needed}", means.streams);
        }
    }

    #[test]
    fn a_gigabit_on_stock_buffers_is_full_from_the_start() {
        for round_trip_ms in [30, 100, 250] {
            let path = ModelPath::on_stock_buffers(GIGABIT, round_trip_ms);
            assert!(ModelSender::new(&path, 0).run(&path, 6).link_share > 0.97, "{round_trip_ms} ms");
        }
    }

    #[test]
    fn streams_that_only_take_a_rivals_share_are_dropped_and_come_back_after_it() {
        let alone = ModelPath::on_stock_buffers(2.0 * GIGABIT, 100);
        let mut sender = ModelSender::new(&alone, 0);
        assert!(sender.run(&alone, 20).streams > 7.0);
        assert!(sender.run(&ModelPath { rivals: 1, ..alone }, 60).streams < 2.01);
        assert!(sender.run(&alone, 60).link_share > 0.95);
    }

    #[test]
    fn the_count_stops_at_its_bound_and_is_kept_while_there_is_little_to_send() {
        let path = ModelPath::on_stock_buffers(100.0 * GIGABIT, 100);
        let mut sender = ModelSender::new(&path, 0);
        sender.run(&path, 20);
        let idle = StreamSample {
            took: STEP,
            delivered_bytes: 10,
            round_trip: 2 * path.round_trip,
            least_round_trip: path.round_trip,
            has_demand: false,
            strain: 0.0,
        };
        for step in 0..10_000 {
            sender.control.observe(idle, sender.now + STEP * step);
        }
        assert_eq!(sender.control.count(), MAX_STREAMS);
    }
}
