//! What the master's index means: each file as last seen, and a journal of changes in the order seen.
//!
//! A subordinate is a position in the journal. Trimming leaves each file's latest entry, so the
//! journal read from its start is a whole tree, and a new subordinate needs nothing special.
//! This folder reaches storage only through the traits in `tables`.

mod claims;
pub mod journal;
mod records;
mod tables;

pub use claims::Claims;
pub use records::{Change, Counters, Ending, EntryKey, Fate, IndexNode, IndexRun, JournalEntry, MOST_TAIL_BYTES};
pub use tables::{JournalEntries, ReadIndex, WriteIndex};
