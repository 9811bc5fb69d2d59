//! What the ledger knows of one file. Touches nothing.

use crate::wire::Stat;

/// How far a subordinate can vouch for a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    /// The file is as the master last sent it.
    Sound,
    /// The master's file may differ in bytes that were not read again.
    Unchecked,
    /// The file is missing, was changed here, or missed a change.
    Stale,
    /// The file should have left this path, and could not be deleted or renamed.
    Doomed,
    /// The master no longer has this file. If it is a journal, it goes when its database next arrives.
    Spent,
}

impl Trust {
    /// Whether the file holds what the master last sent.
    pub fn is_current(self) -> bool {
        matches!(self, Self::Sound | Self::Unchecked)
    }

    /// Whether the master must settle the file.
    pub(super) fn is_doubt(self) -> bool {
        !matches!(self, Self::Sound | Self::Spent)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub lineage: u64,
    /// The position in the master's journal whose loss would leave the master ignorant of these bytes.
    pub as_of: u64,
    /// The version token of the master's file, or 0 if it has none.
    pub version: u64,
    /// How the file looked when we last wrote it.
    pub stat: Option<Stat>,
    pub trust: Trust,
}

impl Record {
    /// The record of a file that should be here, but that we did not write.
    pub fn missing(lineage: u64) -> Self {
        Self { lineage, as_of: 0, version: 0, stat: None, trust: Trust::Stale }
    }

    /// Whether the file still looks as we left it.
    pub fn describes(&self, found: &Stat) -> bool {
        self.stat.is_some_and(|written| written.matches(found))
    }
}
