//! `COMPRESSION_LEVEL=AUTO`: spends on compression whatever time the link leaves the CPU.
//!
//! Most bytes arrive when the link is never idle and compression is as strong as that allows. So
//! effort rises while compressed frames queue for a busy link, and falls fast while the link waits,
//! whether for our CPU, our disk or the receiver. Between two rungs of the ladder, chunks
//! alternate in proportion.

use crate::codec::{Codec, Method};
use crate::wire::CHUNK_BYTES;

const fn zstd(level: u8) -> Method {
    Method { codec: Codec::Zstd, level }
}

/// Where columns do not help, this is zstd at two levels higher.
const fn columnar(level: u8) -> Method {
    Method { codec: Codec::Columnar, level }
}

/// Each rung costs up to twice the one below.
const LADDER: [Method; 8] = [
    Method::STORED,
    Method { codec: Codec::Lz4, level: 1 },
    zstd(1),
    columnar(1),
    columnar(3),
    columnar(5),
    columnar(7),
    columnar(10),
];
/// A table skips this rung. Its columns cost about as much, and take half the bytes.
const ZSTD_RUNG: usize = 2;
/// The lowest rung for data that is stored as it was sent.
const KEPT_RUNG: usize = 3;
/// A fast link leaves this within a few chunks, and a slow one is lifted to its floor at once.
const FIRST_EFFORT: f32 = 2.0;

/// The queue's length moves the choice by up to this many rungs either way. That alone holds a
/// steady balance; effort only has to drift to within reach of it.
const LEAN: f32 = 0.6;
/// Rungs for one chunk on every core, at a full or an empty queue. A choice shows in the queue only when its chunk is
/// done, so a step for each single chunk would overshoot on many cores.
const DRIFT: f32 = 0.12;
/// Rungs for each sample that finds the link waiting, and the most of that between two chunks.
const FALL: f32 = 0.15;
const STEEPEST_FALL: f32 = 0.3;
/// Effort rises only after the link has been busy for this many samples in a row.
const CALM_SAMPLES: u32 = 8;
/// The weight of a new sample of the queue.
const SMOOTHING: f32 = 0.4;
/// Below so many wire bytes a second for each core, effort stays at this or above. On a slow link
/// a few chunks sent with too little cost more than a busy moment of the CPU could.
const FLOORS: [(f32, f32); 2] = [(10e6, 3.0 + LEAN), (25e6, 2.0 + LEAN)];
/// One in this many chunks that look like noise is tried anyway: a sample cannot see long repeats.
const TRY_NOISE_EVERY: u32 = 32;
/// One in this many chunks for [`ZSTD_RUNG`] is tried by column, in case the data is a table.
const TRY_COLUMNS_EVERY: u32 = 32;
/// A frame this small is a live change, and compression delays it by microseconds.
const ALWAYS_COMPRESSED_BYTES: usize = 64 << 10;

pub struct Auto {
    /// A position on the ladder.
    effort: f32,
    /// From -1 when no frame waits for a sender, to 1 when the compressors have run out of room.
    slack: f32,
    /// What the link's waiting has cost since the last chunk.
    fall: f32,
    busy_samples: u32,
    /// What the link carries when it is busy, in bytes a second for each core.
    link_rate: Option<f32>,
    /// How many cores compress. One counts as two, which keeps its steps small.
    cores: f32,
    /// The fraction of a rung that is owed to the next chunk.
    carry: f32,
    noise_to_skip: u32,
    /// The latest chunk that went by column was a table.
    is_table: bool,
    chunks_for_zstd: u32,
    last: Method,
}

impl Default for Auto {
    fn default() -> Self {
        let last = LADDER[FIRST_EFFORT as usize];
        Self {
            effort: FIRST_EFFORT,
            slack: 0.0,
            fall: 0.0,
            busy_samples: 0,
            link_rate: None,
            cores: 2.0,
            carry: 0.0,
            noise_to_skip: 0,
            is_table: false,
            chunks_for_zstd: 0,
            last,
        }
    }
}

impl Auto {
    /// Call every few milliseconds while frames are on their way. `fullness` is the share of the
    /// frame budget that waits for a sender, and `rate` what was delivered since the last call.
    pub fn observe(&mut self, link_is_busy: bool, fullness: f32, rate: f32, cores: usize) {
        let rate = rate / cores as f32;
        self.cores = cores.max(2) as f32;
        if (link_is_busy && self.busy_samples > 0) || self.link_rate.is_some_and(|known| rate > known) {
            let known = self.link_rate.get_or_insert(rate);
            *known += SMOOTHING / 4.0 * (rate - *known);
        }
        if link_is_busy {
            self.busy_samples = self.busy_samples.saturating_add(1);
        } else {
            self.busy_samples = 0;
            self.fall = (self.fall + FALL).min(STEEPEST_FALL);
        }
        self.slack += SMOOTHING * (2.0 * fullness.min(1.0) - 1.0 - self.slack);
    }

    /// Work resumes after a pause, on a link that may have changed.
    pub fn resume(&mut self) {
        *self = Self { effort: self.effort.max(FIRST_EFFORT), ..Self::default() };
    }

    /// The method for the next chunk. Noise says nothing about what suits its neighbours.
    pub fn choose(&mut self, bytes: usize, looks_like_noise: bool) -> Method {
        if looks_like_noise {
            let skipped = self.noise_to_skip.checked_sub(1).inspect(|&left| self.noise_to_skip = left);
            return if skipped.is_some() || self.effort < 1.0 { Method::STORED } else { zstd(1) };
        }
        let top = (LADDER.len() - 1) as f32;
        // The slack is cubed, so that the drift is slow near the balance and quick far from it.
        let drift = DRIFT * self.slack.powi(3) * bytes as f32 / CHUNK_BYTES as f32 / self.cores;
        let step =
            if self.busy_samples < CALM_SAMPLES { drift.min(0.0) } else { drift } - std::mem::take(&mut self.fall);
        let floor = FLOORS.iter().find(|(slow, _)| self.link_rate.is_some_and(|rate| rate < *slow));
        // Effort may sink below the ladder, so that one busy moment on a fast link starts no compression.
        self.effort = (self.effort + step).clamp(floor.map_or(-1.0, |(_, effort)| *effort), top);
        let wanted = (self.effort + LEAN * self.slack).clamp(0.0, top) + self.carry;
        self.carry = wanted.fract();
        let least_rung = usize::from(bytes <= ALWAYS_COMPRESSED_BYTES);
        let mut rung = (wanted as usize).clamp(least_rung, LADDER.len() - 1);
        if rung == ZSTD_RUNG {
            self.chunks_for_zstd = (self.chunks_for_zstd + 1) % TRY_COLUMNS_EVERY;
            rung += usize::from(self.is_table || self.chunks_for_zstd == TRY_COLUMNS_EVERY / 4);
        }
        self.last = LADDER[rung];
        self.last
    }

    /// The method for the next chunk that a target will store. Space saved there is saved for good, so a
    /// slow link may raise the effort, and a fast one never lowers it below [`KEPT_RUNG`].
    pub fn choose_to_keep(&mut self, bytes: usize) -> Method {
        let least_effort = KEPT_RUNG as f32 - LEAN;
        self.effort = self.effort.max(least_effort);
        if LADDER[..KEPT_RUNG].contains(&self.choose(bytes, false)) {
            self.last = LADDER[KEPT_RUNG];
        }
        self.last
    }

    /// Takes note of whether a chunk shrank.
    pub fn learn(&mut self, shrank: bool) {
        if !shrank {
            self.noise_to_skip = TRY_NOISE_EVERY;
        }
    }

    /// Takes note of what the columnar codec made of a chunk.
    pub fn learn_shape(&mut self, is_table: bool) {
        self.is_table = is_table;
    }

    pub fn last_choice(&self) -> Method {
        self.last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ratio of each rung, and the chunks that it compresses in a millisecond.
    const RUNGS: [(f32, f32); 8] =
        [(1.0, 2.0), (1.9, 0.8), (3.0, 0.5), (3.3, 0.3), (3.6, 0.15), (3.9, 0.08), (4.1, 0.04), (4.2, 0.015)];
    const TICK_MS: f32 = 0.05;
    const TICKS: usize = 200_000;

    /// Chunks a millisecond through so many compressors, a queue and a link. `link` is the rate for each compressor.
    fn deliver(cores: usize, link: f32, mut choose: impl FnMut(bool, f32, bool) -> usize) -> f32 {
        // As in a pipeline, a frame counts against the budget from before it is read.
        let budget = 4 * cores + 2;
        let mut queue = std::collections::VecDeque::new();
        let mut on_wire = 0.0;
        // Each compressor's chunk: its ratio, and the milliseconds that it still needs.
        let mut in_hand = vec![None; cores];
        let mut delivered = 0;
        for _ in 0..TICKS {
            let fullness = queue.len() as f32 / budget as f32;
            choose(on_wire > 0.0, fullness, false);
            let mut room = budget.saturating_sub(queue.len() + in_hand.iter().flatten().count());
            for chunk in &mut in_hand {
                if chunk.is_none() && room > 0 {
                    room -= 1;
                    let (ratio, chunks_per_ms) = RUNGS[choose(on_wire > 0.0, fullness, true)];
                    *chunk = Some((ratio, 1.0 / chunks_per_ms));
                }
                let done = chunk.take_if(|(_, work_left)| {
                    *work_left -= TICK_MS;
                    *work_left <= 0.0
                });
                queue.extend(done.map(|(ratio, _)| ratio));
            }
            let carried = TICK_MS * link * cores as f32;
            on_wire = (on_wire - carried).max(-carried);
            while on_wire <= 0.0
                && let Some(ratio) = queue.pop_front()
            {
                on_wire += 1.0 / ratio;
                delivered += 1;
            }
        }
        delivered as f32 / (TICKS as f32 * TICK_MS)
    }

    fn keeps_up_with_the_best_rung_as_the_link_changes(cores: usize) {
        let mut auto = Auto::default();
        let mut ticks = 0;
        let mut busy_ticks = 0;
        for link in [0.012, 1.2, 0.12, 3.0, 0.04] {
            let best = (0..RUNGS.len()).map(|rung| deliver(cores, link, |_, _, _| rung)).fold(0.0, f32::max);
            let achieved = deliver(cores, link, |busy, fullness, starts| {
                if starts {
                    let method = auto.choose(CHUNK_BYTES as usize, false);
                    return LADDER.iter().position(|rung| *rung == method).unwrap();
                }
                ticks += 1;
                busy_ticks += u8::from(busy);
                if ticks % 60 == 0 {
                    // As on a real link, the rate is what was delivered since the last sample.
                    let busy_share = f32::from(std::mem::take(&mut busy_ticks)) / 60.0;
                    auto.observe(busy, fullness, busy_share * link * 1e9 * cores as f32, cores);
                }
                0
            });
            assert!(achieved > 0.92 * best, "{achieved} against {best} on a link of {link}");
        }
    }

    #[test]
    fn one_core_keeps_up_with_the_best_rung() {
        keeps_up_with_the_best_rung_as_the_link_changes(1);
    }

    #[test]
    fn many_cores_keep_up_with_the_best_rung() {
        keeps_up_with_the_best_rung_as_the_link_changes(64);
    }

    #[test]
    fn stored_data_gets_columns_on_any_link_and_more_effort_on_a_slow_one() {
        let choices = |link_is_busy: bool| {
            let mut auto = Auto::default();
            let choose = |_| {
                auto.observe(link_is_busy, if link_is_busy { 1.0 } else { 0.0 }, 1e6, 1);
                auto.choose_to_keep(CHUNK_BYTES as usize)
            };
            (0..100).map(choose).collect::<Vec<_>>()
        };
        assert!(choices(false).iter().all(|method| *method == columnar(1)));
        assert_eq!(choices(true).last(), LADDER.last());
    }

    #[test]
    fn a_table_is_found_and_then_never_goes_by_zstd() {
        let choices = |is_table: bool| {
            let mut auto = Auto::default();
            let choose = |_| {
                let method = auto.choose(CHUNK_BYTES as usize, false);
                auto.learn_shape(is_table && method == columnar(1));
                method
            };
            (0..64).map(choose).filter(|method| *method == zstd(1)).count()
        };
        assert_eq!([choices(true), choices(false)], [7, 62]);
    }

    #[test]
    fn noise_is_seldom_tried_and_leaves_the_effort_alone() {
        let mut auto = Auto::default();
        auto.observe(false, 0.0, 0.0, 1);
        let tries = (0..330).filter(|_| {
            let tried = auto.choose(CHUNK_BYTES as usize, true) != Method::STORED;
            tried.then(|| auto.learn(false)).is_some()
        });
        assert_eq!((tries.count(), auto.effort), (10, FIRST_EFFORT));
    }
}
