//! Which load files must arrive before the commits that vouch for them.
//!
//! A load file that is not written again after a commit always must. One that is written again may be overtaken,
//! as `docs/promises.md` says: an event does not tell how much was written, so writes that the master sees at once
//! take the place of the last. The model still demands their order wherever the master can keep it.

use std::time::Duration;

/// What is demanded for the rest of a round.
#[derive(Clone, Copy, PartialEq)]
pub enum OrderPromise {
    /// A trimmed journal has only a file's latest entry, and a crash may end a lineage while an entry is unsent.
    LoadsWrittenOnce,
    AllLoads,
}

/// In a backlog this long, the commit file's deferral may run out while that of a busy load file has not.
pub const LONG_BACKLOG: Duration = Duration::from_millis(50);
