//! Keeps the active workers in order of fullness, zone by zone. This file touches nothing outside.
//!
//! A worker's fullness is the bytes that it holds, divided by its weight.

use std::collections::BTreeSet;

use super::model::{Standing, WorkerLoad};

/// A worker's place in the order, with the emptiest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkerRank {
    level: u64,
    pub worker: usize,
}

pub struct FullnessIndex<'a> {
    workers: &'a [WorkerLoad],
    held_bytes: Vec<u64>,
    /// Free space only shrinks, because the space that a move frees comes too late to be counted on.
    free_bytes: Vec<u64>,
    /// The active workers of each zone.
    zones: Vec<BTreeSet<WorkerRank>>,
    emptiest_of_each_zone: BTreeSet<WorkerRank>,
}

impl<'a> FullnessIndex<'a> {
    pub fn new(workers: &'a [WorkerLoad], held_bytes: Vec<u64>) -> Self {
        let zone_count = workers.iter().map(|worker| worker.zone + 1).max().unwrap_or(0);
        let mut index = Self {
            workers,
            held_bytes,
            free_bytes: workers.iter().map(|worker| worker.free_bytes).collect(),
            zones: vec![BTreeSet::new(); zone_count],
            emptiest_of_each_zone: BTreeSet::new(),
        };
        for worker in 0..workers.len() {
            index.set_held_bytes(worker, index.held_bytes[worker]);
        }
        index
    }

    pub fn of(&self, worker: usize) -> f64 {
        self.with_more(worker, 0)
    }

    /// Returns the fullness that the worker would have with so many more bytes.
    pub fn with_more(&self, worker: usize, bytes: u64) -> f64 {
        (self.held_bytes[worker] + bytes) as f64 / self.workers[worker].weight
    }

    /// Returns an integer that sorts as the fullness does, as the bits of a float that is not negative do.
    pub fn level(&self, worker: usize) -> u64 {
        if self.workers[worker].standing == Standing::Active { self.of(worker).to_bits() } else { 0 }
    }

    pub fn rank(&self, worker: usize) -> WorkerRank {
        WorkerRank { level: self.level(worker), worker }
    }

    pub fn add(&mut self, worker: usize, bytes: u64) {
        self.set_held_bytes(worker, self.held_bytes[worker] + bytes);
        self.free_bytes[worker] -= bytes;
    }

    pub fn subtract(&mut self, worker: usize, bytes: u64) {
        self.set_held_bytes(worker, self.held_bytes[worker] - bytes);
    }

    fn set_held_bytes(&mut self, worker: usize, bytes: u64) {
        let old_rank = self.rank(worker);
        self.held_bytes[worker] = bytes;
        if self.workers[worker].standing != Standing::Active {
            return;
        }
        let new_rank = self.rank(worker);
        let zone = &mut self.zones[self.workers[worker].zone];
        if let Some(emptiest) = zone.first() {
            self.emptiest_of_each_zone.remove(emptiest);
        }
        zone.remove(&old_rank);
        zone.insert(new_rank);
        self.emptiest_of_each_zone.extend(zone.first());
    }

    pub fn emptiest(&self) -> Option<usize> {
        self.emptiest_of_each_zone.first().map(|rank| rank.worker)
    }

    /// Returns the emptiest worker that has room for `bytes` and is not among `holders`.
    ///
    /// Only zones with at most `most_mates` holders are searched. `giver` is about to give its copy up,
    /// and is not counted.
    pub fn emptiest_for(
        &self,
        holders: &[usize],
        giver: Option<usize>,
        most_mates: usize,
        bytes: u64,
    ) -> Option<usize> {
        let can_take = |rank: &&WorkerRank| !holders.contains(&rank.worker) && self.free_bytes[rank.worker] > bytes;
        let mut best: Option<WorkerRank> = None;
        for &emptiest_of_zone in &self.emptiest_of_each_zone {
            // No worker of this zone or a later one can be emptier than the best so far.
            if best.is_some_and(|best| best <= emptiest_of_zone) {
                break;
            }
            let zone = self.workers[emptiest_of_zone.worker].zone;
            let mates = holders.iter().filter(|&&holder| Some(holder) != giver && self.workers[holder].zone == zone);
            if mates.count() <= most_mates
                && let Some(&candidate) = self.zones[zone].iter().find(can_take)
                && best.is_none_or(|best| candidate < best)
            {
                best = Some(candidate);
            }
        }
        best.map(|rank| rank.worker)
    }
}
