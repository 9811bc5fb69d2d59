//! What the ledger knows of one file. Touches nothing.

use crate::wire::{CHUNK_BYTES, Kind, Stat};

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
    /// The file was being written when it was sent, and may not be consistent. It may have missed a change since.
    Torn,
    /// The hook has taken the file away, with success. It is not sent again unless it changes.
    Consumed,
}

impl Trust {
    /// Whether the file holds what the master last sent.
    pub fn is_current(self) -> bool {
        matches!(self, Self::Sound | Self::Unchecked)
    }

    /// Whether the master wants a file at this path.
    pub fn is_wanted(self) -> bool {
        !matches!(self, Self::Spent | Self::Doomed | Self::Consumed)
    }

    /// Whether the master must settle the file.
    pub(super) fn is_doubt(self) -> bool {
        !matches!(self, Self::Sound | Self::Spent | Self::Consumed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub lineage: u64,
    /// The position in the master's journal whose loss would leave the master ignorant of these bytes.
    pub as_of: u64,
    /// The version token of the master's file, or else the label that the master gave these bytes, or 0.
    /// For a consumed file it is the fingerprint of its bytes, or 0.
    pub version: u64,
    /// How the file looked when we last wrote it.
    pub stat: Option<Stat>,
    pub trust: Trust,
    /// The token of the file's latest arrival, or 0.
    pub arrival: u64,
    /// The file was given a hard link. Its ctime then moves with its other names, and proves nothing.
    pub is_linked: bool,
}

/// The version of a file that a new master has offered, and that was taken for equal by its size and mtime alone.
pub const PRESUMED_VERSION: u64 = u64::MAX;

impl Record {
    /// What stays of the record when another master takes over. A smaller file is as quickly compared.
    pub(super) fn inherited(self) -> Option<Self> {
        let is_worth_it = self.trust.is_current() && self.stat.is_some_and(|stat| stat.size > CHUNK_BYTES);
        is_worth_it.then_some(Self { lineage: 0, as_of: 0, version: 0, trust: Trust::Sound, ..self })
    }

    /// Whether the file came from an earlier master, and the present one has not offered it yet.
    pub fn is_inherited(&self) -> bool {
        self.lineage == 0 && self.trust.is_current()
    }

    /// Whether the file has yet to be compared with the new master's. Until then either may be the true one.
    pub fn is_presumed(&self) -> bool {
        self.version == PRESUMED_VERSION && self.trust != Trust::Sound
    }

    /// The record of a file that should be here, but that we did not write.
    pub fn missing(lineage: u64) -> Self {
        Self { lineage, as_of: 0, version: 0, stat: None, trust: Trust::Stale, arrival: 0, is_linked: false }
    }

    /// The record of a file that we wrote just before a crash, and that must be sent again.
    pub(super) fn claimed(lineage: u64, as_of: u64, found: Stat, is_torn: bool) -> Self {
        let trust = if is_torn { Trust::Torn } else { Trust::Stale };
        Self { as_of, stat: Some(found), trust, ..Self::missing(lineage) }
    }

    /// The same record once the file has missed a change. A torn file is sent again anyway, and must stay known as torn.
    pub fn doubted(self) -> Self {
        Self { trust: if self.trust == Trust::Torn { Trust::Torn } else { Trust::Stale }, ..self }
    }

    /// Whether someone else has written to the file. A change of owner or mode does not count.
    pub fn is_altered(&self, found: &Stat) -> bool {
        let contents = |stat: &Stat| (stat.kind, (stat.kind != Kind::Dir).then_some((stat.size, stat.meta.mtime)));
        self.stat.is_some_and(|written| contents(&written) != contents(found))
    }

    /// Whether the file still looks as we left it.
    pub fn describes(&self, found: &Stat) -> bool {
        let with_ctime = |written: Stat| if self.is_linked { Stat { ctime: found.ctime, ..written } } else { written };
        self.stat.is_some_and(|written| with_ctime(written).matches(found))
    }
}
