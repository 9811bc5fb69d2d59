//! The active workers in order of fullness, zone by zone.

use std::collections::BTreeSet;

use super::{Standing, WorkerLoad};

pub(super) struct Targets<'a> {
    workers: &'a [WorkerLoad],
    loads: Vec<u64>,
    /// Space that a move frees comes too late to be counted on.
    free_bytes: Vec<u64>,
    zones: Vec<BTreeSet<(u64, usize)>>,
    /// The emptiest of each zone.
    firsts: BTreeSet<(u64, usize)>,
}

impl<'a> Targets<'a> {
    pub fn new(workers: &'a [WorkerLoad], loads: Vec<u64>) -> Self {
        let zones = vec![BTreeSet::new(); workers.iter().map(|worker| worker.zone + 1).max().unwrap_or(0)];
        let mut targets = Self {
            workers,
            loads,
            free_bytes: workers.iter().map(|worker| worker.free_bytes).collect(),
            zones,
            firsts: BTreeSet::new(),
        };
        (0..workers.len()).for_each(|worker| targets.set_load(worker, targets.loads[worker]));
        targets
    }

    pub fn fullness(&self, worker: usize, more_bytes: u64) -> f64 {
        (self.loads[worker] + more_bytes) as f64 / self.workers[worker].weight
    }

    /// Sorts as the fullness does.
    pub fn key(&self, worker: usize) -> u64 {
        if self.workers[worker].standing == Standing::Active { self.fullness(worker, 0).to_bits() } else { 0 }
    }

    fn set_load(&mut self, worker: usize, load: u64) {
        let (old, WorkerLoad { zone, standing, .. }) = ((self.key(worker), worker), self.workers[worker]);
        self.loads[worker] = load;
        if standing == Standing::Active {
            let (new, zone) = ((self.key(worker), worker), &mut self.zones[zone]);
            zone.first().map(|first| self.firsts.remove(first));
            zone.remove(&old);
            zone.insert(new);
            self.firsts.extend(zone.first());
        }
    }

    pub fn shift(&mut self, bytes: u64, from: Option<usize>, to: Option<usize>) {
        if let Some(from) = from {
            self.set_load(from, self.loads[from] - bytes);
        }
        if let Some(to) = to {
            self.set_load(to, self.loads[to] + bytes);
            self.free_bytes[to] -= bytes;
        }
    }

    pub fn emptiest_of_all(&self) -> Option<usize> {
        self.firsts.first().map(|(_, worker)| *worker)
    }

    /// Among those with room and without a copy, in zones that have at most `mates` holders besides `mover`.
    pub fn emptiest(&self, holders: &[usize], mover: Option<usize>, mates: usize, bytes: u64) -> Option<usize> {
        let mut best: Option<(u64, usize)> = None;
        for &first in &self.firsts {
            if best.is_some_and(|best| best <= first) {
                break;
            }
            let zone = self.workers[first.1].zone;
            if holders.iter().filter(|&&holder| Some(holder) != mover && self.workers[holder].zone == zone).count()
                <= mates
            {
                let fitting = self.zones[zone]
                    .iter()
                    .find(|(_, worker)| !holders.contains(worker) && self.free_bytes[*worker] > bytes);
                best = best.into_iter().chain(fitting.copied()).min();
            }
        }
        best.map(|(_, worker)| worker)
    }
}
