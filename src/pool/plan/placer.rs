//! Places new segments by weighted rendezvous hashing across zones. This file touches nothing outside.

use crate::pool::records::{Id, Member, SegmentId};
use crate::wire::fingerprint;

struct Candidate {
    id: Id,
    zone: Option<String>,
    /// A worker that is ruled out has weight 0.
    weight: f64,
    placed_copies: u64,
}

/// How poorly a worker suits a copy. The fields are compared in their order, and the least wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Unsuitability {
    holders_in_zone: usize,
    /// Chance alone would leave a table's 128 segments uneven enough to be moved again at once.
    has_had_its_share: bool,
    /// The bits of an exponential draw. The least draw falls to each worker in proportion to its weight.
    draw: u64,
}

/// Chooses the holders for the segments of one put.
pub struct Placer {
    candidates: Vec<Candidate>,
}

impl Placer {
    pub fn new<'a>(workers: impl Iterator<Item = (Id, &'a Member)>) -> Self {
        let candidates = workers
            .map(|(id, member)| Candidate { id, zone: member.zone.clone(), weight: member.weight, placed_copies: 0 })
            .collect();
        Self { candidates }
    }

    fn usable_candidates(&self) -> impl Iterator<Item = &Candidate> {
        self.candidates.iter().filter(|candidate| candidate.weight > 0.0)
    }

    fn candidate_mut(&mut self, worker: Id) -> Option<&mut Candidate> {
        self.candidates.iter_mut().find(|candidate| candidate.id == worker)
    }

    /// Counts the workers that can still be chosen.
    pub fn usable_workers(&self) -> usize {
        self.usable_candidates().count()
    }

    /// Gives the worker nothing more.
    pub fn rule_out(&mut self, worker: Id) {
        if let Some(candidate) = self.candidate_mut(worker) {
            candidate.weight = 0.0;
        }
    }

    /// Chooses one more holder for the segment, besides `holders`.
    pub fn choose(&mut self, segment: SegmentId, holders: &[Id]) -> Option<Id> {
        let placed_copies: u64 = self.usable_candidates().map(|candidate| candidate.placed_copies).sum();
        let total_weight: f64 = self.usable_candidates().map(|candidate| candidate.weight).sum();
        let copies_per_weight = (placed_copies + 1) as f64 / total_weight;
        let holding = self.candidates.iter().filter(|candidate| holders.contains(&candidate.id));
        let holder_zones: Vec<_> = holding.filter_map(|holder| holder.zone.as_ref()).collect();

        let unsuitability = |candidate: &&Candidate| {
            let uniform = fingerprint(&(segment, candidate.id)) as f64 / u64::MAX as f64;
            Unsuitability {
                holders_in_zone: holder_zones.iter().filter(|zone| Some(**zone) == candidate.zone.as_ref()).count(),
                has_had_its_share: candidate.placed_copies as f64 >= copies_per_weight * candidate.weight,
                draw: (-uniform.ln() / candidate.weight).abs().to_bits(),
            }
        };
        let others = self.usable_candidates().filter(|candidate| !holders.contains(&candidate.id));
        let chosen = others.min_by_key(unsuitability)?.id;
        self.candidate_mut(chosen)?.placed_copies += 1;
        Some(chosen)
    }
}
