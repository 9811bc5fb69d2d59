//! Places new segments by weighted rendezvous hashing across zones.

use crate::pool::records::{Id, Member, SegmentId};
use crate::wire::fingerprint;

struct Candidate {
    id: Id,
    zone: Option<String>,
    weight: f64,
    placed: u64,
}

/// For one put. A worker that has had its share of it is passed over, because chance alone would
/// leave a table's 128 segments uneven enough to be moved again at once.
pub struct Placer {
    candidates: Vec<Candidate>,
}

impl Placer {
    pub fn new<'a>(workers: impl Iterator<Item = (Id, &'a Member)>) -> Self {
        Self {
            candidates: workers
                .map(|(id, member)| Candidate { id, zone: member.zone.clone(), weight: member.weight, placed: 0 })
                .collect(),
        }
    }

    /// How many workers can still be chosen.
    pub fn usable(&self) -> usize {
        self.candidates.iter().filter(|candidate| candidate.weight > 0.0).count()
    }

    /// Gives the worker nothing more.
    pub fn rule_out(&mut self, worker: Id) {
        self.candidates
            .iter_mut()
            .filter(|candidate| candidate.id == worker)
            .for_each(|candidate| candidate.weight = 0.0);
    }

    /// One more holder, besides these.
    pub fn choose(&mut self, segment: SegmentId, holders: &[Id]) -> Option<Id> {
        let usable = || self.candidates.iter().filter(|candidate| candidate.weight > 0.0);
        let share = (usable().map(|candidate| candidate.placed).sum::<u64>() + 1) as f64
            / usable().map(|candidate| candidate.weight).sum::<f64>();
        let zones: Vec<_> = self
            .candidates
            .iter()
            .filter(|other| holders.contains(&other.id))
            .filter_map(|other| other.zone.as_ref())
            .collect();
        let rank = |candidate: &Candidate| {
            let mates = zones.iter().filter(|zone| Some(**zone) == candidate.zone.as_ref()).count();
            // An exponential draw: the least of them falls to each worker in proportion to its weight.
            let draw = -(fingerprint(&(segment, candidate.id)) as f64 / u64::MAX as f64).ln() / candidate.weight;
            (mates, candidate.placed as f64 >= share * candidate.weight, draw.abs().to_bits())
        };
        let chosen =
            usable().filter(|candidate| !holders.contains(&candidate.id)).min_by_key(|candidate| rank(candidate))?.id;
        self.candidates
            .iter_mut()
            .filter(|candidate| candidate.id == chosen)
            .for_each(|candidate| candidate.placed += 1);
        Some(chosen)
    }
}
