//! Says which nodes the index may have wrong, after a start or after lost events. This module touches nothing.
//!
//! An event that renames a file onto a name does not say whether the name was in use. Normally the index knows.
//! But the indexed file may have been deleted unheard, and a replica must not lose its copy for that.

use crate::replication::master::decisions::index::IndexNode;

/// Lasts from changes that were not heard until a scan of everything has made up for them.
#[derive(Clone, Copy)]
pub struct BlindSpell {
    /// The journal's last position when the spell began.
    position: u64,
    /// The number of the first event that was read after the scan had ended. A scan leaves a name to its queued events.
    end_event: Option<u64>,
}

impl BlindSpell {
    pub fn starting_at(position: u64) -> Self {
        Self { position, end_event: None }
    }

    /// Call when a scan of everything ends that began within the spell. `heard` events have been read by then.
    pub fn note_scan_end(&mut self, heard: u64) {
        self.end_event.get_or_insert(heard);
    }

    /// Makes the spell last until `heard` events have been taken, if its scan has ended.
    pub fn prolong(&mut self, heard: u64) {
        self.end_event = self.end_event.map(|_| heard);
    }

    /// Whether the node's file may have left its name unheard. `taken` events have been taken.
    pub fn covers(&self, node: &IndexNode, taken: u64) -> bool {
        node.seen <= self.position && self.end_event.is_none_or(|end| taken <= end)
    }
}
