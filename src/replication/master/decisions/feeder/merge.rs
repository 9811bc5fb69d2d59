//! Merges journal entries, so that one operation stands for several. This module touches only the index that it is given.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::iter::Peekable;

use anyhow::Result;

use crate::replication::master::decisions::delivery::Debt;
use crate::replication::master::decisions::index::{Change, JournalEntries, JournalEntry};

/// Appends to fewer files than this keep their exact order, because the subordinate keeps up with them.
const LEAST_GATHERED_FILES: usize = 64;
const MOST_GATHERED_ENTRIES: usize = 50_000;

/// Entries of one node, merged into one.
pub struct MergedEntry {
    /// The position of the last of the entries.
    pub position: u64,
    pub entry: JournalEntry,
    pub debt: Debt,
}

impl MergedEntry {
    fn new(position: u64, entry: JournalEntry) -> Self {
        Self { position, debt: Debt { bytes: entry.change.bytes(), seen_at: Some(entry.seen_at) }, entry }
    }

    /// Returns false, and changes nothing, if no one operation can stand for both.
    fn absorb(&mut self, position: u64, next: &JournalEntry) -> bool {
        let is_alike = next.node == self.entry.node && next.path == self.entry.path && next.after == self.entry.after;
        let Some(merged) = self.entry.change.merged_with(&next.change).filter(|_| is_alike) else { return false };
        self.debt.bytes = self.debt.bytes.wrapping_add(next.change.bytes());
        self.position = position;
        self.entry.change = merged;
        true
    }
}

/// Takes the next entry, and with it those right after it that one operation can also stand for.
pub fn next_merged(entries: &mut Peekable<JournalEntries<'_>>) -> Result<Option<MergedEntry>> {
    let Some((position, entry)) = entries.next().transpose()? else { return Ok(None) };
    let mut merged = MergedEntry::new(position, entry);
    while entries.next_if(|next| next.as_ref().is_ok_and(|(position, next)| merged.absorb(*position, next))).is_some() {
    }
    Ok(Some(merged))
}

/// The appends to many files that a lane has fallen behind on.
pub struct Gathering {
    /// One for each file, in the place of its last append. Empty if the appends keep their own places.
    pub appends: VecDeque<MergedEntry>,
    /// The position of the last entry that was looked at.
    pub through: u64,
}

/// Looks at the appends that `entries` begins with, short of the entry at `head`, which may still grow.
///
/// `durable_elsewhere` is how far the other lane is.
pub fn gather_appends(entries: JournalEntries<'_>, head: u64, durable_elsewhere: u64) -> Result<Gathering> {
    let mut by_node = HashMap::<u64, MergedEntry>::new();
    let mut through = 0;
    let mut count = 0;
    for next in entries.take(MOST_GATHERED_ENTRIES) {
        let (position, entry) = next?;
        if position >= head || entry.after > durable_elsewhere || !matches!(entry.change, Change::Tail { .. }) {
            break;
        }
        match by_node.get_mut(&entry.node).map(|earlier| earlier.absorb(position, &entry)) {
            Some(true) => {}
            Some(false) => break,
            None => _ = by_node.insert(entry.node, MergedEntry::new(position, entry)),
        }
        through = position;
        count += 1;
    }
    if by_node.len() < LEAST_GATHERED_FILES || by_node.len() == count {
        return Ok(Gathering { appends: VecDeque::new(), through });
    }
    let in_order: BTreeMap<_, _> = by_node.into_values().map(|merged| (merged.position, merged)).collect();
    let mut appends: VecDeque<_> = in_order.into_values().collect();
    // The position moves only with the last operation, so that one pays for all.
    let bytes = appends.iter_mut().fold(0u64, |sum, merged| sum.wrapping_add(std::mem::take(&mut merged.debt.bytes)));
    if let Some(last) = appends.back_mut() {
        last.debt.bytes = bytes;
    }
    Ok(Gathering { appends, through })
}
