//! The index's tables as maps in memory. A clone is a snapshot, or the state that a crash goes back to.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::Result;

use crate::replication::master::decisions::index::{
    Claims, Counters, EntryKey, IndexNode, JournalEntries, JournalEntry, ReadIndex, WriteIndex,
};
use crate::wire::control::Lane;
use crate::wire::{RelPath, Timestamp};

#[derive(Clone, Default)]
pub struct ModelIndex {
    counters: Counters,
    pub nodes: BTreeMap<u64, Rc<IndexNode>>,
    pub names: BTreeMap<RelPath, u64>,
    identities: BTreeMap<u64, u64>,
    pub journal: [BTreeMap<u64, Rc<JournalEntry>>; 2],
    pub barriers: BTreeMap<RelPath, u64>,
    pub found: BTreeSet<(u64, Timestamp, RelPath)>,
    /// Every clone shares the claims.
    pub must_be_durable: bool,
    pub claims: Rc<RefCell<[Claims; 2]>>,
}

fn set<K: Ord, V>(table: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> Result<()> {
    match value {
        Some(value) => table.insert(key, value),
        None => table.remove(&key),
    };
    Ok(())
}

impl ReadIndex for ModelIndex {
    fn counters(&self) -> Counters {
        self.counters
    }

    fn node(&self, id: u64) -> Result<Option<IndexNode>> {
        Ok(self.nodes.get(&id).map(|node| IndexNode::clone(node)))
    }

    fn id_at(&self, path: &RelPath) -> Result<Option<u64>> {
        Ok(self.names.get(path).copied())
    }

    fn id_with_identity(&self, identity: u64) -> Result<Option<u64>> {
        Ok(self.identities.get(&identity).copied())
    }

    fn ids_under(&self, top: &RelPath, after: Option<&RelPath>, most: usize) -> Result<Vec<(RelPath, u64)>> {
        let is_next = |path: &&RelPath| path.is_within(top) && Some(*path) > after;
        Ok(self
            .names
            .iter()
            .filter(|(path, _)| is_next(path))
            .take(most)
            .map(|(path, id)| (path.clone(), *id))
            .collect())
    }

    fn stored_entries_after(&self, lane: Lane, position: u64) -> Result<JournalEntries<'_>> {
        let entries = self.journal[lane].range(position + 1..);
        Ok(Box::new(entries.map(|(position, entry)| Ok((*position, JournalEntry::clone(entry))))))
    }
}

impl WriteIndex for ModelIndex {
    fn counters_mut(&mut self) -> &mut Counters {
        &mut self.counters
    }

    fn save_node(&mut self, node: &IndexNode) -> Result<()> {
        set(&mut self.nodes, node.id, Some(node.clone().into()))
    }

    fn remove_node(&mut self, id: u64) -> Result<()> {
        set(&mut self.nodes, id, None)
    }

    fn set_name(&mut self, path: &RelPath, id: Option<u64>) -> Result<()> {
        set(&mut self.names, path.clone(), id)
    }

    fn set_identity(&mut self, identity: u64, id: Option<u64>) -> Result<()> {
        set(&mut self.identities, identity, id)
    }

    fn entry(&self, key: EntryKey) -> Result<Option<JournalEntry>> {
        Ok(self.journal[key.lane].get(&key.position).map(|entry| JournalEntry::clone(entry)))
    }

    fn set_entry(&mut self, key: EntryKey, entry: Option<&JournalEntry>) -> Result<()> {
        set(&mut self.journal[key.lane], key.position, entry.cloned().map(Rc::new))
    }

    fn barrier(&self, path: &RelPath) -> Result<Option<u64>> {
        Ok(self.barriers.get(path).copied())
    }

    fn set_barrier(&mut self, path: &RelPath, position: Option<u64>) -> Result<()> {
        set(&mut self.barriers, path.clone(), position)
    }

    fn push_found(&mut self, scan: u64, mtime: Timestamp, path: &RelPath) -> Result<()> {
        self.found.insert((scan, mtime, path.clone()));
        Ok(())
    }

    fn pop_found(&mut self, scan: u64, most: usize) -> Result<Vec<RelPath>> {
        let first = self.found.extract_if(.., |(owner, _, _)| *owner == scan).take(most);
        Ok(first.map(|(_, _, path)| path).collect())
    }

    fn require_durability(&mut self) {
        self.must_be_durable = true;
    }

    fn claim_for_merging(&mut self, head: EntryKey, position: u64) -> bool {
        self.claims.borrow_mut()[head.lane].claim_for_merging(head.position, position)
    }
}
