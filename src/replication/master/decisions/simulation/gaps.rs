//! The histories in which the master is known to fall short of `docs/promises.md`, and which the model excuses.
//! Each excuse is as narrow as it can be made. Whoever closes a gap deletes its excuse.

use std::time::Duration;

/// Which load files are sure to arrive before their commits, for the rest of a round.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum OrderPromise {
    /// A repair sends a file at its latest size, so a repaired commit file may be ahead of any load file.
    None,
    /// A load file that was written again may be overtaken. In a trimmed journal only its latest entry is left,
    /// which may be behind the commit file's. After a crash its lineage may end while an entry is unsent.
    LoadsWrittenOnce,
    AllLoads,
}

/// In a backlog this long, the commit file's deferral may run out while that of a busy load file, which
/// began later, has not. The commit is then journalled first.
pub const LONG_BACKLOG: Duration = Duration::from_millis(50);

/// Trimming can leave an old entry in the urgent lane for a file that has since lost its `PRIORITY` name.
/// A replica that starts from position 0 then gets the file under its old name too.
pub const TRIMMING_LEAVES_URGENT_ENTRIES: bool = true;

/// With `PROPAGATE_DELETES=off`, the replica of a deleted file is to be kept. But if the master never heard of the
/// delete, and applies a rename to that name before its scan gets there, the old file counts as overwritten.
pub const UNHEARD_DELETES_MAY_BE_OVERWRITTEN: bool = true;

/// If a directory's rename is among the lost events, its watch keeps the old path until the scan gets there.
/// Events of that time name the wrong files, and some changes then wait for the next routine scan.
pub const LOST_RENAMES_MISLEAD_WATCHES: bool = true;
