//! The names and types of the index's tables. This module touches nothing.

use redb::TableDefinition;

use crate::wire::control::Lane;

/// A lane and a position.
pub type JournalKey = (u8, u64);
/// A scan, the seconds and nanoseconds of an mtime, and a path.
pub type FoundKey = (u64, i64, u32, &'static [u8]);

pub const NODES: TableDefinition<'_, u64, &[u8]> = TableDefinition::new("nodes");
/// The live node at each path.
pub const NAMES: TableDefinition<'_, &[u8], u64> = TableDefinition::new("names");
/// The live node with each identity.
pub const IDENTITIES: TableDefinition<'_, u64, u64> = TableDefinition::new("identities");
pub const JOURNAL: TableDefinition<'_, JournalKey, &[u8]> = TableDefinition::new("journal");
pub const COUNTERS: TableDefinition<'_, (), &[u8]> = TableDefinition::new("counters");
/// The last position that each earlier run is known to have reached.
pub const RUNS: TableDefinition<'_, u64, u64> = TableDefinition::new("runs");
/// The latest runs, numbered in their order.
pub const HISTORY: TableDefinition<'_, u64, u64> = TableDefinition::new("history");
/// See `WriteIndex::barrier`.
pub const BARRIERS: TableDefinition<'_, &[u8], u64> = TableDefinition::new("reshaped");
/// The paths that scans have yet to journal.
pub const FOUND: TableDefinition<'_, FoundKey, ()> = TableDefinition::new("found");

/// The key of a subordinate's saved position, in the table of numbers.
pub fn position_key(address: &str, lane: Lane) -> String {
    format!("mark {} {address}", lane as u8)
}
