//! How entries join the journal and leave it: merging, the order between the lanes, and trimming.
//! This module touches only the [`WriteIndex`] that it is given.

use anyhow::{Result, ensure};

use super::records::{Change, EntryKey, IndexNode, JournalEntry};
use super::tables::WriteIndex;
use crate::wire::control::Lane;
use crate::wire::{RelPath, Timestamp};

/// Adds an entry for `node` at its present path, and returns the entry's position. The caller saves the node.
pub fn append(
    index: &mut dyn WriteIndex,
    node: &mut IndexNode,
    lane: Lane,
    change: Change,
    seen_at: Timestamp,
) -> Result<u64> {
    // An entry for an ended node would have a replica overwrite or delete whatever has its path now.
    ensure!(node.ending.is_none(), "{} was to be journalled after its end", node.path);
    let position = index.counters().last + 1;
    let key = EntryKey { lane, position };
    let path = node.path.clone();
    let mut entry = JournalEntry { node: node.id, path, change, seen_at, since: position, after: 0, supersedes: None };
    entry.after = prerequisite(index, node, lane, &entry)?;
    if lane == Lane::Ordered {
        for path in entry.reshaped_paths() {
            index.set_barrier(path, Some(position))?;
        }
    }
    if entry.change.size().is_some() || matches!(entry.change, Change::Delete(_)) {
        entry.supersedes = node.latest.replace(key);
    }
    let entry = merge_with_head(index, key, entry)?;
    if matches!(entry.change, Change::Whole { .. }) {
        node.rewritten = position;
    }
    node.touched[lane] = position;
    let counters = index.counters_mut();
    counters.bytes = counters.bytes.wrapping_add(entry.change.bytes());
    counters.last = position;
    counters.heads[lane] = position;
    index.set_entry(key, Some(&entry))?;
    Ok(position)
}

/// Folds the lane's last entry into a new one, so that a busy file makes one entry while no subordinate is reading.
fn merge_with_head(index: &mut dyn WriteIndex, key: EntryKey, entry: JournalEntry) -> Result<JournalEntry> {
    let head = EntryKey { lane: key.lane, position: index.counters().heads[key.lane] };
    if entry.supersedes == Some(head)
        && let Some(last) = index.entry(head)?
        && let Some(change) = last.change.merged_with(&entry.change)
        && index.claim_for_merging(head, key.position)
    {
        index.set_entry(head, None)?;
        let counters = index.counters_mut();
        counters.bytes = counters.bytes.wrapping_sub(last.change.bytes());
        return Ok(JournalEntry { change, after: entry.after.max(last.after), ..last });
    }
    Ok(entry)
}

/// How far the other lane must have been delivered before `entry` is offered.
fn prerequisite(index: &dyn WriteIndex, node: &IndexNode, lane: Lane, entry: &JournalEntry) -> Result<u64> {
    if lane == Lane::Ordered {
        return Ok(match entry.change {
            Change::Tail { .. } | Change::Touch => node.touched[Lane::Urgent],
            _ => index.counters().heads[Lane::Urgent],
        });
    }
    let mut after = node.touched[Lane::Ordered];
    if let Change::Rename { replaces, .. } = entry.change
        && let Some(victim) = index.node(replaces)?
    {
        after = after.max(victim.touched[Lane::Ordered]);
    }
    for path in entry.reshaped_paths().into_iter().chain([&entry.path]).flat_map(RelPath::ancestry) {
        after = after.max(index.barrier(&path)?.unwrap_or(0));
    }
    Ok(after)
}

/// Drops history up to `passed`, which every subordinate has reached. Goes through up to `most`
/// entries in each lane, and returns how many it went through.
pub fn trim(index: &mut dyn WriteIndex, passed: [u64; 2], most: usize) -> Result<usize> {
    let mut entries = Vec::new();
    for lane in Lane::ALL {
        for stored in index.stored_entries_after(lane, index.counters().floors[lane])?.take(most) {
            let (position, entry) = stored?;
            entries.push((EntryKey { lane, position }, entry));
        }
    }
    entries.sort_by_key(|(key, _)| key.position);
    let mut is_stopped = [false; 2];
    let mut count = 0;
    for (at, (key, entry)) in entries.iter().enumerate() {
        is_stopped[key.lane] = is_stopped[key.lane] || !may_trim(&entries[at..], passed, index.counters().floors);
        if !is_stopped[key.lane] {
            raise_floor(index, *key, entry)?;
            count += 1;
        }
    }
    Ok(count)
}

/// Whether the first of `entries`, which are of both lanes and in order, may be trimmed now.
fn may_trim(entries: &[(EntryKey, JournalEntry)], passed: [u64; 2], floors: [u64; 2]) -> bool {
    let is_passed = |key: &EntryKey| key.position <= passed[key.lane];
    let [(key, entry), later @ ..] = entries else { return false };
    // An entry is dropped only below its lane's floor. Otherwise the entry that it supersedes would stay for ever.
    let is_ahead_of_other_lane = entry.supersedes.is_some_and(|earlier| earlier.position > floors[earlier.lane]);
    if !is_passed(key) || is_ahead_of_other_lane {
        return false;
    }
    if !matches!(entry.change, Change::Rename { .. }) {
        return true;
    }
    // A rename goes together with the entries that give the new paths. A new replica would otherwise keep the old ones.
    let mut sequel =
        later.iter().take_while(|(_, next)| matches!(next.change, Change::Moved { .. } | Change::Delete(_)));
    sequel.all(|(key, _)| is_passed(key))
}

/// Moves a lane's floor past one entry. The entry stays only if it can stand for its whole node.
fn raise_floor(index: &mut dyn WriteIndex, key: EntryKey, entry: &JournalEntry) -> Result<()> {
    if let Some(superseded) = entry.supersedes {
        index.set_entry(superseded, None)?;
    }
    let barred = if entry.change == Change::Touch { vec![&entry.path] } else { entry.reshaped_paths() };
    for path in barred {
        if index.barrier(path)? == Some(key.position) {
            index.set_barrier(path, None)?;
        }
    }
    if entry.change.size().is_none() {
        index.set_entry(key, None)?;
    }
    if matches!(entry.change, Change::Delete(_)) {
        index.remove_node(entry.node)?;
    }
    index.counters_mut().floors[key.lane] = key.position;
    Ok(())
}
