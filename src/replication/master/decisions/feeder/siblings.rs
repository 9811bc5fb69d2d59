//! Finds a *sibling*: another name of a file, under which the subordinate probably has it. Touches only the index.
//!
//! A wrong guess costs a round trip, because the subordinate checks the sibling and asks for a plain offer.

use std::collections::HashMap;

use anyhow::Result;

use crate::replication::master::decisions::index::{IndexNode, ReadIndex};
use crate::wire::control::Sibling;
use crate::wire::{Kind, fingerprint};

const MOST_REMEMBERED: usize = 1 << 18;

/// The index knows a file's first name. This remembers, by identity, the further name that was last sent.
#[derive(Default)]
pub struct Siblings(HashMap<u64, SentName>);

#[derive(Clone, Copy)]
struct SentName {
    node: u64,
    /// A fingerprint of the file's size and attributes at the time.
    look: u64,
}

impl Siblings {
    /// Call for each file in the order in which it is sent, with the position of its entry.
    pub fn find(&mut self, index: &dyn ReadIndex, node: &IndexNode, position: u64) -> Result<Option<Sibling>> {
        let Some(identity) = node.identity.filter(|_| node.stat.kind == Kind::File) else { return Ok(None) };
        // There is none if the first name has gone before the others.
        let first = index.id_with_identity(identity)?;
        let look = || fingerprint(&(node.stat.size, node.stat.meta));
        // The subordinate has an old version under a name that still awaits its turn.
        let further = self.0.get(&identity).filter(|sent| sent.look == look()).map(|sent| sent.node);
        if first != Some(node.id) {
            if self.0.len() == MOST_REMEMBERED {
                self.0.clear();
            }
            self.0.insert(identity, SentName { node: node.id, look: look() });
        }
        let is_sent = |first: &IndexNode| {
            // Below the floor, a node's latest entry is its only one.
            let is_untrimmed = position > index.counters().floors[node.lane()];
            first.latest.is_some_and(|latest| latest.position < position) || (first.id < position && is_untrimmed)
        };
        let look_up = |id: Option<u64>| id.filter(|id| *id != node.id).map_or(Ok(None), |id| index.node(id));
        let is_alike = |other: &IndexNode| {
            other.is_live_name_of(node) && other.stat.size == node.stat.size && other.stat.meta == node.stat.meta
        };
        let found = look_up(further)?.filter(is_alike).or(look_up(first)?.filter(is_alike).filter(is_sent));
        Ok(found.map(|other| Sibling { path: other.path, lineage: other.id }))
    }
}
