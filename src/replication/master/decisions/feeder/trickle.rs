//! Gathers the lines of a log that is written hundreds of times a second. This module touches nothing.
//!
//! An operation costs about 300 bytes on the wire, which is more than a line. So once one file has had a long run of
//! quick, short appends, the lane rests between offers. A log that is written now and then never waits.

use std::time::{Duration, Instant};

use crate::wire::control::{Action, Op};

const QUICK: Duration = Duration::from_millis(4);
const SHORT_BYTES: u64 = 1024;
/// Beside so many bytes, an operation's own cost is nothing.
const MOST_GATHERED_BYTES: u64 = 64 << 10;
const RUN_APPENDS: u64 = 128;
const REST: Duration = Duration::from_millis(12);
/// After a rest in vain, the next run must be so much longer. That writer may be waiting for each line to arrive.
const RUN_APPENDS_AFTER_VAIN_REST: u64 = 2048;
const MOST_VAIN_RESTS: u32 = 3;

#[derive(Default)]
pub struct Trickle {
    lineage: u64,
    last_offer: Option<Instant>,
    /// The count and the bytes of the present run's appends.
    appends: u64,
    bytes: u64,
    has_rested_in_vain: bool,
    /// How many more rests may gather nothing. The lane rests while this is not 0.
    patience: u32,
}

impl Trickle {
    /// Call with each batch that has operations.
    pub fn handle_offers<'a>(&mut self, mut ops: impl Iterator<Item = &'a Op>, now: Instant) {
        let gap = self.last_offer.replace(now).map_or(Duration::MAX, |last| now - last);
        let appended = ops.try_fold(0, |bytes, op| match op.action {
            Action::Append { from, size, .. } if std::mem::replace(&mut self.lineage, op.lineage) == op.lineage => {
                Some(size.saturating_sub(from).saturating_add(bytes))
            }
            _ => None,
        });
        match appended {
            Some(bytes @ ..=MOST_GATHERED_BYTES) if self.patience > 0 => {
                let has_gathered = bytes * self.appends >= 2 * self.bytes;
                self.patience = if has_gathered { MOST_VAIN_RESTS } else { self.patience - 1 };
                if self.patience == 0 {
                    *self = Self { appends: 0, bytes: 0, has_rested_in_vain: true, ..*self };
                }
            }
            Some(bytes @ ..=SHORT_BYTES) if gap <= QUICK => {
                self.appends += 1;
                self.bytes += bytes;
                if self.appends >= if self.has_rested_in_vain { RUN_APPENDS_AFTER_VAIN_REST } else { RUN_APPENDS } {
                    self.patience = MOST_VAIN_RESTS;
                }
            }
            // One late turn of this thread does not end a run.
            Some(..=MOST_GATHERED_BYTES) if gap <= REST => {}
            _ => *self = Self { lineage: self.lineage, last_offer: self.last_offer, ..Self::default() },
        }
    }

    /// How much longer the lane rests, if it does.
    pub fn poll_rest(&self, now: Instant) -> Option<Duration> {
        (self.last_offer.filter(|_| self.patience > 0)? + REST).checked_duration_since(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::RelPath;

    const LINE_BYTES: u64 = 200;

    /// Runs for three seconds, and returns how many offers there were and how many milliseconds the lane rested.
    /// `writes` is given the millisecond and the bytes that wait, and returns the file that gets a line.
    fn run(writes: impl Fn(u64, u64) -> Option<u64>) -> (u32, u32) {
        let start = Instant::now();
        let mut trickle = Trickle::default();
        let [mut offers, mut rested] = [0; 2];
        let [mut waiting, mut lineage] = [0; 2];
        for millisecond in 0..3000 {
            let now = start + Duration::from_millis(millisecond);
            if let Some(file) = writes(millisecond, waiting) {
                lineage = file;
                waiting += LINE_BYTES;
            }
            if trickle.poll_rest(now).is_some() {
                rested += 1;
            } else if waiting > 0 {
                let size = std::mem::take(&mut waiting);
                let append =
                    Action::Append { attributes: Default::default(), from: 0, size, sparse: false, guard: [0; 16] };
                trickle.handle_offers([Op::new(RelPath::ROOT, lineage, append)].iter(), now);
                offers += 1;
            }
        }
        (offers, rested)
    }

    #[test]
    fn only_a_busy_log_is_gathered() {
        assert!(run(|_, _| Some(1)).0 < 400);
        assert_eq!(run(|millisecond, _| millisecond.is_multiple_of(10).then_some(1)), (300, 0));
        assert_eq!(run(|millisecond, _| Some(millisecond % 2 + 1)), (3000, 0));
    }

    #[test]
    fn a_writer_that_waits_for_each_line_is_hardly_slowed() {
        assert!(run(|_, waiting| (waiting == 0).then_some(1)).1 < 100);
    }
}
