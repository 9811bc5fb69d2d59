//! Tells which parts hold the same rows. This file touches nothing outside.
//!
//! A merge copies parts into a new one. If the catalogue loses the merge, some heads list the inputs and others the
//! result, and keeping both would keep their rows twice. So parts are compared by their *originals*: the parts, each
//! from one put or append, of which they were merged. A part that no merge made is its own original.

use std::collections::{BTreeMap, BTreeSet};

use crate::pool::format::worker::{MergeInput, MergeRecord};
use crate::pool::records::{Id, Part};

pub struct Overlap<'a> {
    /// The inputs of each merged part that some worker has a record of.
    inputs: BTreeMap<Id, &'a [MergeInput]>,
    /// The parts that some table has been given.
    claimed_parts: BTreeSet<Id>,
    /// The originals of the claimed parts that are known to be on a disk.
    secured_originals: BTreeSet<Id>,
    /// The originals that were secured twice, each with the part that did so the second time.
    repeated_originals: BTreeMap<Id, Id>,
}

impl<'a> Overlap<'a> {
    pub fn new(merges: impl Iterator<Item = &'a MergeRecord>) -> Self {
        Self {
            inputs: merges.map(|merge| (merge.part, &merge.inputs[..])).collect(),
            claimed_parts: BTreeSet::new(),
            secured_originals: BTreeSet::new(),
            repeated_originals: BTreeMap::new(),
        }
    }

    /// Returns the part's originals in their order, without those that the part skips.
    fn originals(&self, part: &Part) -> Vec<MergeInput> {
        let whole = MergeInput { part: part.id, data_bytes: part.data_bytes };
        let mut pending = vec![whole];
        let mut expanded = BTreeSet::new();
        let mut originals = Vec::new();
        let mut bytes_left = part.data_bytes;
        // The walk goes backwards from the last original, because a part skips only its first ones.
        while let Some(input) = pending.pop() {
            // Each merge is expanded once, so that damaged records which form a loop cannot hang the walk.
            if let Some(inputs) = self.inputs.get(&input.part)
                && expanded.insert(input.part)
            {
                pending.extend(*inputs);
            } else if input.data_bytes <= bytes_left {
                bytes_left -= input.data_bytes;
                originals.push(input);
            } else {
                break;
            }
        }
        if bytes_left > 0 {
            // The merge records do not account for the part, so nothing is known to repeat it.
            return vec![whole];
        }
        originals.reverse();
        originals
    }

    /// Returns those of `candidates` that together hold all the rows of `part`, if there are such.
    ///
    /// Of two candidates that hold an original, the later one is chosen.
    pub fn substitutes(&self, part: &Part, candidates: &[Part]) -> Option<Vec<Part>> {
        let mut candidate_by_original = BTreeMap::new();
        for candidate in candidates {
            for original in self.originals(candidate) {
                candidate_by_original.insert(original.part, *candidate);
            }
        }
        let mut substitutes = Vec::new();
        for original in self.originals(part) {
            substitutes.push(*candidate_by_original.get(&original.part)?);
        }
        substitutes.dedup();
        (!substitutes.is_empty()).then_some(substitutes)
    }

    /// Gives a table as much of this part as no table has yet.
    ///
    /// Two histories of a table differ only at its end, so what they share of a part is its beginning. The returned
    /// part skips that beginning.
    pub fn claim(&mut self, part: Part) -> Option<Part> {
        let originals = self.originals(&part);
        let first_new = originals.iter().position(|original| !self.secured_originals.contains(&original.part))?;
        if !self.claimed_parts.insert(part.id) {
            return None;
        }
        Some(Part { data_bytes: originals[first_new..].iter().map(|original| original.data_bytes).sum(), ..part })
    }

    /// Notes that a claimed part is on a disk, so that no later claim repeats its rows.
    pub fn secure(&mut self, part: &Part) {
        for original in self.originals(part) {
            if !self.secured_originals.insert(original.part) {
                self.repeated_originals.insert(original.part, part.id);
            }
        }
    }

    /// Takes from a claimed part the beginning that a later claim had to repeat. `None` if nothing is left.
    ///
    /// A part can skip only its beginning. So a merged part that turns up late may bring, after some new rows, others
    /// that an earlier recovery has set aside.
    pub fn give_up_repeats(&mut self, part: Part) -> Option<Part> {
        let originals = self.originals(&part);
        let is_repeated =
            |original: &&MergeInput| self.repeated_originals.get(&original.part).is_some_and(|by| *by != part.id);
        let repeated: Vec<_> = originals.iter().take_while(is_repeated).collect();
        if !repeated.is_empty() && repeated.len() == originals.len() {
            self.claimed_parts.remove(&part.id);
            return None;
        }
        let repeated_bytes: u64 = repeated.iter().map(|original| original.data_bytes).sum();
        Some(Part { data_bytes: part.data_bytes - repeated_bytes, ..part })
    }

    /// Returns whether no table has the part, and claimed parts that are on a disk hold all its rows.
    pub fn is_redundant(&self, part: &Part) -> bool {
        let originals = self.originals(part);
        !self.claimed_parts.contains(&part.id)
            && !originals.is_empty()
            && originals.iter().all(|original| self.secured_originals.contains(&original.part))
    }
}
