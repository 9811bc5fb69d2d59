//! All that the watcher can ask of the tree and of inotify, as a trait and its plain answers.

use std::io;

use crate::replication::master::decisions::Moment;
use crate::replication::master::decisions::index::IndexNode;
use crate::store::Result;
use crate::wire::{Kind, RelPath, Stat, Xattrs};

/// The kernel's number for a watched directory, which follows the directory through renames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WatchId(pub i32);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelEventKind {
    Created,
    Removed,
    /// The two halves of a rename share a cookie.
    MovedFrom {
        cookie: u32,
    },
    MovedTo {
        cookie: u32,
    },
    Modified,
    ClosedByWriter,
    AttributesChanged,
    /// The watch has ended, because its directory was deleted or the watch was removed.
    WatchEnded,
    /// Events were dropped, or a file system went away.
    EventsLost,
}

#[derive(Clone, Debug)]
pub struct KernelEvent {
    pub watch: WatchId,
    /// The name in the watched directory. `None` for an event about the directory itself.
    pub name: Option<Vec<u8>>,
    pub is_dir: bool,
    pub kind: KernelEventKind,
}

/// One read's worth of events, which is empty if none was waiting.
pub struct EventRead {
    pub events: Vec<KernelEvent>,
    /// When the read ended. Every look is followed by a read, so this keeps the time fresh in a long job.
    pub at: Moment,
}

/// What one look at a path showed.
pub struct Sight {
    pub stat: Stat,
    pub identity: Option<u64>,
    pub link_target: Vec<u8>,
    /// A directory's extended attributes.
    pub xattrs: Xattrs,
    /// On a relay, the token of the file's latest arrival. Otherwise 0.
    pub arrival: u64,
}

impl Sight {
    pub fn is_of(&self, node: &IndexNode) -> bool {
        self.stat.kind == node.stat.kind && self.stat.inode == node.stat.inode && self.identity == node.identity
    }
}

/// What a stat alone showed, which is cheaper than a [`Sight`].
pub enum Glance {
    Found(Stat),
    /// The path is missing or cannot be looked at.
    Unknown,
    /// The path is a volume's `lost+found`, which is never sent.
    LostAndFound,
}

/// A file that was opened for a feeder.
pub struct FoundFile<F> {
    pub file: F,
    pub stat: Stat,
    pub identity: Option<u64>,
}

pub enum Watching {
    Watched(WatchId),
    /// The kernel refused a watch, so only scans see into the directory.
    Refused,
    /// The directory cannot be entered.
    Unreachable,
}

pub struct ListedName {
    pub path: RelPath,
    pub kind: Kind,
}

/// Lists the directories that it is told to descend into, a name at a time, reserved names included.
pub trait DirWalk {
    fn descend(&mut self, dir: RelPath);

    fn next_name(&mut self) -> Option<Result<ListedName>>;
}

/// The watched tree as it is now, which is always ahead of the index.
pub trait WatchedDisk {
    fn read_events(&mut self) -> io::Result<EventRead>;

    fn watch(&mut self, dir: &RelPath) -> Watching;

    fn unwatch(&mut self, watch: WatchId);

    /// False if some directory has no watch, or other hosts may change the tree.
    fn reports_every_change(&self) -> bool;

    /// Whether some directory is on a file system where a write through a mapping may leave the times unchanged.
    fn has_untimed_writes(&self) -> bool;

    fn look(&self, path: &RelPath) -> Result<Option<Sight>>;

    /// Looks at many paths, perhaps side by side. A path that cannot be looked at has no sight.
    fn look_at_all(&self, paths: &[&RelPath]) -> Vec<Option<Sight>> {
        paths.iter().map(|path| self.look(path).ok().flatten()).collect()
    }

    /// A file's stat once the write that is under way, if any, has ended.
    fn stat_after_write(&self, path: &RelPath) -> Result<Stat>;

    /// Whether anyone has the file open for writing. `None` if the kernel will not say.
    fn has_writer(&self, path: &RelPath) -> Option<bool>;

    /// On a relay: whether it was its master that deleted the file at `path`.
    fn was_deleted_upstream(&self, _path: &RelPath) -> bool {
        false
    }

    /// On a relay: whether it was someone other than its master that has renamed the node's file.
    fn was_renamed_here(&self, _node: &IndexNode) -> bool {
        false
    }

    /// On a relay: whether its master has yet to send, or to delete, the file that is missing at `path`.
    fn is_awaited(&self, _path: &RelPath) -> bool {
        false
    }

    /// Returns one glance for each node's path.
    fn glance(&self, nodes: &[IndexNode]) -> Vec<Glance>;

    fn start_walk(&self) -> Box<dyn DirWalk>;

    /// If a crash left `path` in the middle of being pruned, puts the file back and returns its own path.
    /// `path_of` gives the index's path for an identity.
    fn restore_if_set_aside(&self, path: &RelPath, path_of: &dyn Fn(u64) -> Option<RelPath>) -> Option<RelPath>;

    /// Whether a database's journal, which was just deleted, had done its job.
    fn was_spent(&self, companion: &IndexNode, database: &Stat) -> bool;
}
