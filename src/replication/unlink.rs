//! What `pts prune` may delete. Removes empty directories in `DATA_DIR`.

use std::time::Duration;

use rustix::fs::{AtFlags, unlinkat};
use serde::{Deserialize, Serialize};

use crate::store::Tree;
use crate::wire::{Kind, RelPath, Stat};

/// What the user asked for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PruneTerms {
    pub older_than: Duration,
    pub dry_run: bool,
    /// Where the kernel cannot tell whether a file is open for writing, its age decides.
    pub trust_age: bool,
}

/// PostgreSQL needs a timeline's history file for every later recovery, however old the file is.
fn is_timeline_history(path: &RelPath) -> bool {
    path.name()
        .strip_suffix(b".history")
        .is_some_and(|timeline| timeline.len() == 8 && timeline.iter().all(u8::is_ascii_hexdigit))
}

impl PruneTerms {
    pub fn covers(&self, path: &RelPath, stat: &Stat) -> bool {
        stat.kind == Kind::File && stat.meta.mtime.age() >= self.older_than && !is_timeline_history(path)
    }
}

/// Returns whether the directory is gone.
pub fn remove_if_empty(tree: &Tree, dir: &RelPath) -> bool {
    tree.dir(&dir.parent()).is_ok_and(|above| unlinkat(above, dir.name(), AtFlags::REMOVEDIR).is_ok())
}
