//! Plans moves. This file touches nothing outside.
//!
//! Copies are first rearranged on paper until nothing is left to improve. The moves are then the difference between
//! where the copies are and where they ended up, so that no copy moves twice.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::fullness::FullnessIndex;
use super::model::{Move, MoveReason, SegmentLoad, Standing, WorkerLoad};

/// Two workers whose fullness differs by less than this share count as even.
const TOLERANCE: f64 = 0.02;
/// Sorting numbers by their product with this odd constant shuffles them, and does so the same way every time.
const SHUFFLE_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

/// Returns the moves, the most urgent first. Planning again after all of them finds nothing to do.
pub fn plan(workers: &[WorkerLoad], segments: &[SegmentLoad]) -> Vec<Move> {
    let mut arrangement = Arrangement::new(workers, segments);
    arrangement.meet_copy_counts();
    arrangement.balance();
    let mut moves = Vec::new();
    for segment in 0..segments.len() {
        arrangement.list_moves(segment, &mut moves);
    }
    moves.sort_by_cached_key(|planned| {
        // Among repairs, the segments that are nearest to loss go first.
        let copies_up = if planned.reason == MoveReason::Repair { arrangement.copies_up(planned.segment) } else { 0 };
        (planned.reason, copies_up)
    });
    moves
}

/// Where the copies will be.
struct Arrangement<'a> {
    workers: &'a [WorkerLoad],
    segments: &'a [SegmentLoad],
    /// For each segment, the active and away workers that will hold it.
    holders: Vec<Vec<usize>>,
    fullness: FullnessIndex<'a>,
}

impl<'a> Arrangement<'a> {
    /// Starts from the copies that can stay where they are.
    fn new(workers: &'a [WorkerLoad], segments: &'a [SegmentLoad]) -> Self {
        let keeps_copies = |worker: &usize| workers[*worker].standing.keeps_copies();
        let holders: Vec<Vec<_>> =
            segments.iter().map(|segment| segment.holders.iter().copied().filter(keeps_copies).collect()).collect();
        let mut held_bytes = vec![0; workers.len()];
        for (segment, holders) in segments.iter().zip(&holders) {
            for &worker in holders {
                held_bytes[worker] += segment.bytes;
            }
        }
        Self { workers, segments, holders, fullness: FullnessIndex::new(workers, held_bytes) }
    }

    fn is_active(&self, worker: usize) -> bool {
        self.workers[worker].standing == Standing::Active
    }

    fn count(&self, holders: &[usize], standing: Standing) -> usize {
        holders.iter().filter(|&&worker| self.workers[worker].standing == standing).count()
    }

    /// Counts the segment's copies that can be read now, before any move.
    fn copies_up(&self, segment: usize) -> usize {
        let holders = &self.segments[segment].holders;
        self.count(holders, Standing::Active) + self.count(holders, Standing::Leaving)
    }

    /// Counts the segment's other holders in this worker's zone.
    fn zone_mates(&self, segment: usize, worker: usize) -> usize {
        let zone = self.workers[worker].zone;
        self.holders[segment].iter().filter(|&&other| other != worker && self.workers[other].zone == zone).count()
    }

    fn add_copy(&mut self, segment: usize, worker: usize) {
        self.holders[segment].push(worker);
        self.fullness.add(worker, self.segments[segment].bytes);
    }

    fn remove_copy(&mut self, segment: usize, worker: usize) {
        self.holders[segment].retain(|&holder| holder != worker);
        self.fullness.subtract(worker, self.segments[segment].bytes);
    }

    fn move_copy(&mut self, segment: usize, from: usize, to: usize) {
        self.remove_copy(segment, from);
        self.add_copy(segment, to);
    }

    /// Gives each segment as many copies as it wants, as far as there is room and a copy to read.
    fn meet_copy_counts(&mut self) {
        let mut short = Vec::new();
        for segment in 0..self.segments.len() {
            self.remove_surplus_copies(segment);
            if self.holders[segment].len() < self.segments[segment].holders_wanted && self.copies_up(segment) > 0 {
                short.push(segment);
            }
        }
        // Scarce space goes to the segments that are nearest to loss. Among those, the largest first pack most evenly.
        short.sort_by_cached_key(|&segment| (self.copies_up(segment), Reverse(self.segments[segment].bytes)));
        for segment in short {
            self.add_missing_copies(segment);
        }
    }

    /// Takes each surplus copy from the most crowded zone, and there from the fullest worker.
    fn remove_surplus_copies(&mut self, segment: usize) {
        while self.count(&self.holders[segment], Standing::Active) > self.segments[segment].holders_wanted {
            let active = self.holders[segment].iter().copied().filter(|&worker| self.is_active(worker));
            let chosen = active.max_by_key(|&worker| (self.zone_mates(segment, worker), self.fullness.level(worker)));
            self.remove_copy(segment, chosen.expect("a surplus copy has an active holder"));
        }
    }

    /// Puts each missing copy in the least crowded zone that has room, and there on the emptiest worker.
    fn add_missing_copies(&mut self, segment: usize) {
        let SegmentLoad { bytes, holders_wanted, .. } = self.segments[segment];
        while self.holders[segment].len() < holders_wanted {
            let emptiest = |most_mates| self.fullness.emptiest_for(&self.holders[segment], None, most_mates, bytes);
            let Some(worker) = (0..holders_wanted).find_map(emptiest) else { return };
            self.add_copy(segment, worker);
        }
    }

    /// Only a segment that has exactly its copies, all on active workers, is balanced.
    fn is_movable(&self, segment: usize) -> bool {
        let SegmentLoad { may_balance, holders_wanted, .. } = self.segments[segment];
        let holders = &self.holders[segment];
        may_balance && holders.len() == holders_wanted && self.count(holders, Standing::Active) == holders.len()
    }

    /// Spreads copies over zones and evens out the workers, in rounds until a round finds the workers even.
    fn balance(&mut self) {
        let mut movable: Vec<_> = (0..self.segments.len()).filter(|&segment| self.is_movable(segment)).collect();
        // The order is shuffled, so that a new worker gets some of every table.
        movable.sort_unstable_by_key(|&segment| (segment as u64).wrapping_mul(SHUFFLE_FACTOR));
        loop {
            let mut candidates = vec![Vec::new(); self.workers.len()];
            for &segment in &movable {
                self.spread_over_zones(segment);
                for &worker in &self.holders[segment] {
                    candidates[worker].push(segment);
                }
            }
            // A copy that has yet to be made costs nothing to send elsewhere, so it goes last, to be tried first.
            for (worker, segments) in candidates.iter_mut().enumerate() {
                segments.sort_by_cached_key(|&segment| !self.segments[segment].holders.contains(&worker));
            }
            if !self.even_out_workers(candidates) {
                return;
            }
        }
    }

    /// Moves each copy that shares a zone to a zone with fewer copies, however full that one is.
    fn spread_over_zones(&mut self, segment: usize) {
        'rearranged: loop {
            for &from in &self.holders[segment] {
                if let Some(fewer_mates) = self.zone_mates(segment, from).checked_sub(1)
                    && let Some(to) = self.emptiest_instead_of(segment, from, fewer_mates)
                {
                    self.move_copy(segment, from, to);
                    continue 'rearranged;
                }
            }
            return;
        }
    }

    fn emptiest_instead_of(&self, segment: usize, from: usize, most_mates: usize) -> Option<usize> {
        self.fullness.emptiest_for(&self.holders[segment], Some(from), most_mates, self.segments[segment].bytes)
    }

    /// Moves one copy at a time off whichever worker is fullest, and returns whether any moved.
    ///
    /// `candidates` has the segments that each worker may give up. Each is tried once, from the end of its list.
    fn even_out_workers(&mut self, mut candidates: Vec<Vec<usize>>) -> bool {
        let mut fullest_first: BinaryHeap<_> =
            (0..self.workers.len()).map(|worker| self.fullness.rank(worker)).collect();
        let mut has_moved = false;
        while let Some(fullest) = fullest_first.pop() {
            let from = fullest.worker;
            if !self.fullness.emptiest().is_some_and(|to| self.is_uneven(from, to)) {
                break;
            }
            while let Some(segment) = candidates[from].pop() {
                if let Some(to) = self.better_place(segment, from) {
                    self.move_copy(segment, from, to);
                    fullest_first.push(self.fullness.rank(from));
                    has_moved = true;
                    break;
                }
            }
        }
        has_moved
    }

    fn is_uneven(&self, from: usize, to: usize) -> bool {
        self.fullness.of(to) < self.fullness.of(from) * (1.0 - TOLERANCE)
    }

    /// Returns where the copy should go, if that evens things out and crowds no zone more than now.
    ///
    /// The new holder must end up less full than the old one was, or the copy could move back and forth for ever.
    fn better_place(&self, segment: usize, from: usize) -> Option<usize> {
        let bytes = self.segments[segment].bytes;
        let to = self.emptiest_instead_of(segment, from, self.zone_mates(segment, from))?;
        let is_better =
            bytes > 0 && self.is_uneven(from, to) && self.fullness.with_more(to, bytes) < self.fullness.of(from);
        is_better.then_some(to)
    }

    /// Adds the moves that take the segment's copies from where they are to where they will be.
    fn list_moves(&self, segment: usize, moves: &mut Vec<Move>) {
        let SegmentLoad { holders: ref before, holders_wanted, has_useless_copies, .. } = self.segments[segment];
        let after = &self.holders[segment];
        let active = self.count(before, Standing::Active);
        let leaving = self.count(before, Standing::Leaving);
        let staying = active + self.count(before, Standing::Away);
        let has_unwanted_copies = has_useless_copies || staying < before.len();
        let mut givers: Vec<_> =
            before.iter().copied().filter(|worker| self.is_active(*worker) && !after.contains(worker)).collect();

        let moves_before = moves.len();
        for (added, &to) in after.iter().filter(|worker| !before.contains(worker)).enumerate() {
            let reason = if staying + added + leaving < holders_wanted {
                MoveReason::Repair
            } else if staying + added < holders_wanted {
                MoveReason::Drain
            } else {
                MoveReason::Balance
            };
            // A giver in the new holder's zone is taken first, so that the zones stay as they are between two moves.
            givers.sort_by_key(|&giver| self.workers[giver].zone == self.workers[to].zone);
            let from = if reason == MoveReason::Balance { givers.pop() } else { None };
            moves.push(Move { reason, segment, to: Some(to), from });
        }
        for giver in givers {
            moves.push(Move { reason: MoveReason::Trim, segment, to: None, from: Some(giver) });
        }
        // Any move retires the unwanted copies, so they need a trim of their own only if there is no other move.
        if moves.len() == moves_before && active >= holders_wanted && has_unwanted_copies {
            moves.push(Move { reason: MoveReason::Trim, segment, to: None, from: None });
        }
    }
}
