//! Tells which parts hold the same rows.
//!
//! A merge copies parts into a new one. If the catalogue loses the merge, some heads list the inputs and
//! others the result, and keeping both would keep their rows twice. So parts are compared by the puts and
//! appends that they are made of, which this file calls their *writes*.

use std::collections::{BTreeMap, BTreeSet};

use crate::pool::format::worker::{MergeInput, MergeRecord};
use crate::pool::records::{Id, Part};

pub struct Overlap<'a> {
    inputs: BTreeMap<Id, &'a [MergeInput]>,
    /// The parts that some table has been given.
    claimed: BTreeSet<Id>,
    /// The writes in those of them that are known to be on a disk.
    secured: BTreeSet<Id>,
}

impl<'a> Overlap<'a> {
    pub fn new(merges: impl Iterator<Item = &'a MergeRecord>) -> Self {
        Self {
            inputs: merges.map(|merge| (merge.part, &merge.inputs[..])).collect(),
            claimed: BTreeSet::new(),
            secured: BTreeSet::new(),
        }
    }

    /// In their order, and without those that the part skips.
    fn writes(&self, part: &Part) -> Vec<MergeInput> {
        let mut pending = vec![MergeInput { part: part.id, data_bytes: part.data_bytes }];
        let mut visited = BTreeSet::new();
        let mut writes = Vec::new();
        let mut bytes_left = part.data_bytes;
        // From the last one backwards, because a part skips only its first.
        while let Some(input) = pending.pop() {
            match self.inputs.get(&input.part) {
                Some(inputs) if visited.insert(input.part) => pending.extend(*inputs),
                _ => {
                    let Some(rest) = bytes_left.checked_sub(input.data_bytes) else { break };
                    bytes_left = rest;
                    writes.push(input);
                }
            }
        }
        if bytes_left > 0 {
            // The records do not account for it, so nothing is known to repeat it.
            return vec![MergeInput { part: part.id, data_bytes: part.data_bytes }];
        }
        writes.reverse();
        writes
    }

    /// Those of `others` that together hold all that `part` does, if there are such.
    pub fn substitutes(&self, part: &Part, others: &[Part]) -> Option<Vec<Part>> {
        let holding: BTreeMap<_, _> = others
            .iter()
            .flat_map(|other| self.writes(other).into_iter().map(move |write| (write.part, other)))
            .collect();
        let mut found: Vec<_> =
            self.writes(part).iter().map(|write| holding.get(&write.part).copied().copied()).collect::<Option<_>>()?;
        found.dedup();
        Some(found).filter(|found| !found.is_empty())
    }

    /// Gives a table what no other has of this part. Two histories of a table differ only at its end, so what
    /// they share of a part is its beginning.
    pub fn claim(&mut self, part: Part, is_on_disk: bool) -> Option<Part> {
        let writes = self.writes(&part);
        let first_new = writes.iter().position(|write| !self.secured.contains(&write.part))?;
        if !self.claimed.insert(part.id) {
            return None;
        }
        if is_on_disk {
            self.secured.extend(writes.iter().map(|write| write.part));
        }
        Some(Part { data_bytes: writes[first_new..].iter().map(|write| write.data_bytes).sum(), ..part })
    }

    /// Whether no table has it, and other parts that are on a disk hold all that it does.
    pub fn is_redundant(&self, part: &Part) -> bool {
        let writes = self.writes(part);
        !self.claimed.contains(&part.id)
            && !writes.is_empty()
            && writes.iter().all(|write| self.secured.contains(&write.part))
    }
}
