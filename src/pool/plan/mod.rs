//! Where copies should be. Pure functions over numbered workers and segments.

mod placer;
mod targets;
#[cfg(test)]
mod tests;

use std::collections::BinaryHeap;

pub use placer::Placer;
use targets::Targets;

/// Two workers whose fullness differs by less than this share are even.
const TOLERANCE: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Active,
    /// Up, but to be emptied.
    Leaving,
    /// Down, and expected back: its copies count.
    Away,
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkerLoad {
    pub zone: usize,
    pub weight: f64,
    pub standing: Standing,
    pub free_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub bytes: u64,
    pub holders_wanted: usize,
    /// The workers that have a sound copy, each once.
    pub holders: Vec<usize>,
    /// It also has copies that are damaged or repeated.
    pub has_junk: bool,
    pub may_balance: bool,
}

/// In order of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Repair,
    Drain,
    /// Nothing is copied.
    Trim,
    Balance,
}

/// Whoever carries it out also retires the copies that are junk, or on lost or leaving workers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Move {
    pub reason: Reason,
    pub segment: usize,
    pub to: Option<usize>,
    /// An active worker that gives up its copy.
    pub from: Option<usize>,
}

struct Planner<'a> {
    workers: &'a [WorkerLoad],
    segments: &'a [Segment],
    /// For each segment, the active and away workers that will hold it.
    holders: Vec<Vec<usize>>,
    targets: Targets<'a>,
}

/// Repairs first, then drains, then balances. Planning again after all of it finds nothing to do.
pub fn plan(workers: &[WorkerLoad], segments: &[Segment]) -> Vec<Move> {
    let stays = |worker: &usize| matches!(workers[*worker].standing, Standing::Active | Standing::Away);
    let holders: Vec<Vec<_>> =
        segments.iter().map(|segment| segment.holders.iter().copied().filter(stays).collect()).collect();
    let mut loads = vec![0; workers.len()];
    for (segment, holders) in segments.iter().zip(&holders) {
        holders.iter().for_each(|&worker| loads[worker] += segment.bytes);
    }
    let mut planner = Planner { workers, segments, holders, targets: Targets::new(workers, loads) };
    planner.meet_counts();
    planner.balance();
    let mut moves = Vec::new();
    (0..segments.len()).for_each(|segment| planner.list_moves(segment, &mut moves));
    moves.sort_by_cached_key(|planned| {
        (planned.reason, if planned.reason == Reason::Repair { planner.copies_up(planned.segment) } else { 0 })
    });
    moves
}

impl Planner<'_> {
    fn count(&self, holders: &[usize], standing: Standing) -> usize {
        holders.iter().filter(|&&worker| self.workers[worker].standing == standing).count()
    }

    fn copies_up(&self, segment: usize) -> usize {
        let holders = &self.segments[segment].holders;
        self.count(holders, Standing::Active) + self.count(holders, Standing::Leaving)
    }

    /// How many other holders are in this one's zone.
    fn zone_mates(&self, segment: usize, worker: usize) -> usize {
        self.holders[segment]
            .iter()
            .filter(|&&other| other != worker && self.workers[other].zone == self.workers[worker].zone)
            .count()
    }

    fn shift(&mut self, segment: usize, from: Option<usize>, to: Option<usize>) {
        self.holders[segment].retain(|&worker| Some(worker) != from);
        self.holders[segment].extend(to);
        self.targets.shift(self.segments[segment].bytes, from, to);
    }

    fn meet_counts(&mut self) {
        let mut short = Vec::new();
        for (index, segment) in self.segments.iter().enumerate() {
            while self.count(&self.holders[index], Standing::Active) > segment.holders_wanted {
                let active = self.holders[index]
                    .iter()
                    .copied()
                    .filter(|&worker| self.workers[worker].standing == Standing::Active);
                self.shift(
                    index,
                    active.max_by_key(|&worker| (self.zone_mates(index, worker), self.targets.key(worker))),
                    None,
                );
            }
            if self.holders[index].len() < segment.holders_wanted && self.copies_up(index) > 0 {
                short.push(index);
            }
        }
        // Where space is short, it goes to those nearest to loss. The largest first pack most evenly.
        short.sort_by_cached_key(|&index| (self.copies_up(index), std::cmp::Reverse(self.segments[index].bytes)));
        for index in short {
            let Segment { bytes, holders_wanted, .. } = self.segments[index];
            while self.holders[index].len() < holders_wanted
                && let Some(to) = (0..holders_wanted)
                    .find_map(|mates| self.targets.emptiest(&self.holders[index], None, mates, bytes))
            {
                self.shift(index, None, Some(to));
            }
        }
    }

    fn is_movable(&self, index: usize) -> bool {
        let (segment, holders) = (&self.segments[index], &self.holders[index]);
        segment.may_balance
            && holders.len() == segment.holders_wanted
            && self.count(holders, Standing::Active) == holders.len()
    }

    /// A copy that shares a zone moves to one that has fewer, however full that is.
    fn spread(&mut self, index: usize) {
        while let Some((from, to)) = self.holders[index].iter().find_map(|&from| {
            let fewer = self.zone_mates(index, from).checked_sub(1)?;
            Some((from, self.targets.emptiest(&self.holders[index], Some(from), fewer, self.segments[index].bytes)?))
        }) {
            self.shift(index, Some(from), Some(to));
        }
    }

    fn is_uneven(&self, from: usize, to: usize) -> bool {
        self.targets.fullness(to, 0) < self.targets.fullness(from, 0) * (1.0 - TOLERANCE)
    }

    /// Where the copy should go, if that evens things out and leaves the target less full than the source was.
    fn better_place(&self, index: usize, from: usize) -> Option<usize> {
        let bytes = self.segments[index].bytes;
        let to = self.targets.emptiest(&self.holders[index], Some(from), self.zone_mates(index, from), bytes)?;
        (bytes > 0 && self.is_uneven(from, to) && self.targets.fullness(to, bytes) < self.targets.fullness(from, 0))
            .then_some(to)
    }

    fn balance(&mut self) {
        let mut movable: Vec<_> = (0..self.segments.len()).filter(|&index| self.is_movable(index)).collect();
        // Shuffled, so that a new worker gets some of every table.
        movable.sort_unstable_by_key(|&index| (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        loop {
            let mut held = vec![Vec::new(); self.workers.len()];
            for &index in &movable {
                self.spread(index);
                self.holders[index].iter().for_each(|&worker| held[worker].push(index));
            }
            // A copy that is being made anyway is the cheapest to send elsewhere, so those are tried first.
            for (worker, held) in held.iter_mut().enumerate() {
                held.sort_by_cached_key(|&index| !self.segments[index].holders.contains(&worker));
            }
            let mut fullest: BinaryHeap<_> = (0..held.len()).map(|worker| (self.targets.key(worker), worker)).collect();
            let mut has_moved = false;
            while let Some((_, from)) = fullest.pop()
                && self.targets.emptiest_of_all().is_some_and(|to| self.is_uneven(from, to))
            {
                let mut candidates = std::iter::from_fn(|| held[from].pop());
                if let Some((index, to)) = candidates.find_map(|index| Some((index, self.better_place(index, from)?))) {
                    self.shift(index, Some(from), Some(to));
                    fullest.push((self.targets.key(from), from));
                    has_moved = true;
                }
            }
            if !has_moved {
                return;
            }
        }
    }

    /// From the difference between where the copies are and where they will be, so that none moves twice.
    fn list_moves(&self, index: usize, moves: &mut Vec<Move>) {
        let (segment, after) = (&self.segments[index], &self.holders[index]);
        let [active, leaving, away, lost] = [Standing::Active, Standing::Leaving, Standing::Away, Standing::Lost]
            .map(|standing| self.count(&segment.holders, standing));
        let mut given_up: Vec<_> = segment
            .holders
            .iter()
            .copied()
            .filter(|worker| self.workers[*worker].standing == Standing::Active && !after.contains(worker))
            .collect();
        let first = moves.len();
        for (made, &to) in after.iter().filter(|worker| !segment.holders.contains(worker)).enumerate() {
            let reason = match active + away + made {
                count if count + leaving < segment.holders_wanted => Reason::Repair,
                count if count < segment.holders_wanted => Reason::Drain,
                _ => Reason::Balance,
            };
            given_up.sort_by_key(|&worker| self.workers[worker].zone == self.workers[to].zone);
            moves.push(Move {
                reason,
                segment: index,
                to: Some(to),
                from: if reason == Reason::Balance { given_up.pop() } else { None },
            });
        }
        let trim = |from| Move { reason: Reason::Trim, segment: index, to: None, from };
        moves.extend(given_up.into_iter().map(Some).map(trim));
        if moves.len() == first && active >= segment.holders_wanted && (segment.has_junk || leaving + lost > 0) {
            moves.push(trim(None));
        }
    }
}
