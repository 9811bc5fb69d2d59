//! The two traits through which decisions reach the index's tables, and the lookups built on them.
//!
//! An implementation only stores and fetches. The real one is redb, and the simulation's is a few maps.

use anyhow::Result;

use super::records::{Change, Counters, EntryKey, IndexNode, JournalEntry};
use crate::wire::control::Lane;
use crate::wire::{RelPath, Timestamp};

/// Entries with their positions, in order.
pub type JournalEntries<'a> = Box<dyn Iterator<Item = Result<(u64, JournalEntry)>> + 'a>;

/// One consistent view of the index.
pub trait ReadIndex {
    fn counters(&self) -> Counters;

    /// Finds a node that has ended too, until it is trimmed.
    fn node(&self, id: u64) -> Result<Option<IndexNode>>;

    fn id_at(&self, path: &RelPath) -> Result<Option<u64>>;

    /// Of a file with several names, this finds the one that came first.
    fn id_with_identity(&self, identity: u64) -> Result<Option<u64>>;

    /// The next paths at or under `top` with their nodes, each before those under it.
    fn ids_under(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<(RelPath, u64)>>;

    /// The entries as they were written. Readers of the journal want [`Self::entries_after`].
    fn stored_entries_after(&self, lane: Lane, position: u64) -> Result<JournalEntries<'_>>;

    fn live_node(&self, id: u64) -> Result<Option<IndexNode>> {
        Ok(self.node(id)?.filter(|node| node.ending.is_none()))
    }

    fn node_at(&self, path: &RelPath) -> Result<Option<IndexNode>> {
        self.id_at(path)?.map_or(Ok(None), |id| self.node(id))
    }

    fn node_with_identity(&self, identity: u64) -> Result<Option<IndexNode>> {
        self.id_with_identity(identity)?.map_or(Ok(None), |id| self.node(id))
    }

    /// The node `id` while it lives, and after that whichever node has `path`.
    fn node_or_successor(&self, id: u64, path: &RelPath) -> Result<Option<IndexNode>> {
        match self.live_node(id)? {
            Some(node) => Ok(Some(node)),
            None => self.node_at(path),
        }
    }

    /// The next nodes at or under `top`, each before those under it.
    fn nodes_under(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<IndexNode>> {
        self.ids_under(top, after, most)?.iter().filter_map(|(_, id)| self.node(*id).transpose()).collect()
    }

    /// The position of a node's `Delete` entry. For one that is not journalled yet, the earliest that it can have.
    fn end_position(&self, id: u64) -> Result<u64> {
        let ending = self.node(id)?.and_then(|node| node.ending);
        Ok(ending.map_or(self.counters().last + 1, |ending| ending.position))
    }

    /// An entry below the floor is all that is left of its node's history, so it is read as the whole node.
    fn entries_after(&self, lane: Lane, position: u64) -> Result<JournalEntries<'_>> {
        let floor = self.counters().floors[lane];
        let widen = move |(position, entry): (u64, JournalEntry)| match entry.change.size() {
            Some(size) if position <= floor => (position, JournalEntry { change: Change::Whole { size }, ..entry }),
            _ => (position, entry),
        };
        Ok(Box::new(self.stored_entries_after(lane, position)?.map(move |entry| entry.map(widen))))
    }

    fn first_entry_after(&self, lane: Lane, position: u64) -> Result<Option<(u64, JournalEntry)>> {
        self.entries_after(lane, position)?.next().transpose()
    }

    /// The bytes of all entries beyond these positions.
    fn bytes_after(&self, positions: [u64; 2]) -> Result<u64> {
        let mut sum = 0u64;
        for lane in Lane::ALL {
            for entry in self.entries_after(lane, positions[lane])? {
                let (_, entry) = entry?;
                sum = sum.wrapping_add(entry.change.bytes());
            }
        }
        Ok(sum)
    }
}

/// One transaction on the index. In the `set_` methods, `None` removes the row.
pub trait WriteIndex: ReadIndex {
    fn counters_mut(&mut self) -> &mut Counters;

    /// Whether each path has a node.
    fn are_named(&self, paths: &[RelPath]) -> Result<Vec<bool>> {
        paths.iter().map(|path| Ok(self.id_at(path)?.is_some())).collect()
    }

    fn save_node(&mut self, node: &IndexNode) -> Result<()>;

    fn remove_node(&mut self, id: u64) -> Result<()>;

    fn set_name(&mut self, path: &RelPath, id: Option<u64>) -> Result<()>;

    fn set_identity(&mut self, identity: u64, id: Option<u64>) -> Result<()>;

    fn entry(&self, key: EntryKey) -> Result<Option<JournalEntry>>;

    fn set_entry(&mut self, key: EntryKey, entry: Option<&JournalEntry>) -> Result<()>;

    /// The position of the last untrimmed entry of the ordered lane that renamed or deleted `path`, or
    /// changed who may enter it. Urgent entries at or under the path wait for that entry.
    fn barrier(&self, path: &RelPath) -> Result<Option<u64>>;

    fn set_barrier(&mut self, path: &RelPath, position: Option<u64>) -> Result<()>;

    /// Notes a path that a scan must journal. The notes are in the index because a million would fill memory.
    fn push_found(&mut self, scan: u64, mtime: Timestamp, path: &RelPath) -> Result<()>;

    /// Takes a scan's first paths by mtime and then by name.
    fn pop_found(&mut self, scan: u64, most: usize) -> Result<Vec<RelPath>>;

    /// Calls [`super::Claims::claim_for_merging`] on the claims that the feeders share.
    fn claim_for_merging(&mut self, head: EntryKey, position: u64) -> bool;

    /// Has this transaction reach the disk before any feeder sees it.
    fn require_durability(&mut self);

    fn is_held_by_sibling(&self, identity: u64, node: &IndexNode) -> Result<bool> {
        let is_sibling = |holder: IndexNode| holder.id != node.id && holder.is_live_name_of(node);
        Ok(self.node_with_identity(identity)?.is_some_and(is_sibling))
    }

    /// Makes the node findable by its path and identity.
    fn link(&mut self, node: &IndexNode) -> Result<()> {
        self.set_name(&node.path, Some(node.id))?;
        match node.identity {
            Some(identity) if !self.is_held_by_sibling(identity, node)? => self.set_identity(identity, Some(node.id)),
            _ => Ok(()),
        }
    }

    fn unlink(&mut self, node: &IndexNode) -> Result<()> {
        self.set_name(&node.path, None)?;
        // Another name of the file may hold the identity.
        if let Some(identity) = node.identity
            && self.id_with_identity(identity)? == Some(node.id)
        {
            self.set_identity(identity, None)?;
        }
        Ok(())
    }
}
