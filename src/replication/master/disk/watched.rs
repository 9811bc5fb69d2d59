//! [`WatchedDisk`] over the real tree. This module reads the disk and the clock, and decides nothing.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::inotify::KernelWatches;
use crate::io::parallel;
use crate::replication::master::clock;
use crate::replication::master::decisions::index::IndexNode;
use crate::replication::master::decisions::watcher::{
    DirWalk, EventRead, FoundFile, Glance, ListedName, Sight, WatchId, WatchedDisk, Watching,
};
use crate::replication::master::upstream::Upstream;
use crate::store::aside;
use crate::store::attributes::read_dir_xattrs;
use crate::store::{Dir, Doing, FileSystem, Result, Tree, Walk, WalkEntry, companions, stat_of, writers};
use crate::wire::{Kind, RelPath, Stat, Xattrs};

pub struct WatchedTree {
    tree: Tree,
    watches: KernelWatches,
    upstream: Option<Arc<Upstream>>,
    is_remote: bool,
    has_untimed_writes: bool,
}

impl WatchedTree {
    pub fn new(tree: Tree, upstream: Option<Arc<Upstream>>) -> Self {
        Self { is_remote: tree.is_remote(), tree, upstream, watches: KernelWatches::new(), has_untimed_writes: false }
    }

    /// Readable when events are waiting.
    pub fn event_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.watches.descriptor()
    }

    pub fn open_for_feeder(tree: &Tree, path: &RelPath) -> Result<FoundFile<File>> {
        let dir = tree.dir(&path.parent())?;
        let (file, stat) = dir.open(path, OFlags::RDONLY)?;
        Ok(FoundFile { file, stat, identity: dir.identity(path) })
    }
}

fn look_in(dir: &Dir, path: &RelPath, upstream: Option<&Upstream>) -> Result<Option<Sight>> {
    let found = match upstream.filter(|_| !path.is_root()) {
        Some(upstream) => upstream.published(dir, path)?.map(|(stat, record)| (stat, record.arrival)),
        None => dir.stat(path)?.map(|stat| (stat, 0)),
    };
    let Some((stat, arrival)) = found else { return Ok(None) };
    if dir.is_lost_and_found(path) {
        return Ok(None);
    }
    let link_target = if stat.kind == Kind::Symlink { dir.read_link(path)? } else { Vec::new() };
    // The roots of two file systems can have the same inode number and handle.
    let mount = if stat.kind == Kind::Dir { dir.mounted_at(path) } else { None };
    let identity = mount.or_else(|| dir.identity(path));
    let xattrs = match stat.kind {
        Kind::Dir => read_dir_xattrs(&dir.child(path)?).doing("read the attributes of", path)?,
        _ => Xattrs::new(),
    };
    Ok(Some(Sight { stat, identity, link_target, xattrs, arrival }))
}

fn glance_in(dir: &Dir, path: &RelPath) -> Glance {
    match dir.stat(path) {
        _ if dir.is_lost_and_found(path) => Glance::LostAndFound,
        Ok(Some(stat)) => Glance::Found(stat),
        Ok(None) | Err(_) => Glance::Unknown,
    }
}

impl DirWalk for Walk {
    fn descend(&mut self, dir: RelPath) {
        Walk::descend(self, dir);
    }

    fn next_name(&mut self) -> Option<Result<ListedName>> {
        Some(self.next()?.map(|WalkEntry { path, kind }| ListedName { path, kind }))
    }
}

impl WatchedDisk for WatchedTree {
    fn read_events(&mut self) -> io::Result<EventRead> {
        Ok(EventRead { events: self.watches.read()?, at: clock::now() })
    }

    fn watch(&mut self, path: &RelPath) -> Watching {
        let Ok(dir) = self.tree.dir(path) else { return Watching::Unreachable };
        self.has_untimed_writes |= !writers::times_show_every_mapping(FileSystem::of(&dir));
        self.watches.add(&dir, path).map_or(Watching::Refused, Watching::Watched)
    }

    fn unwatch(&mut self, watch: WatchId) {
        self.watches.remove(watch);
    }

    fn reports_every_change(&self) -> bool {
        !self.watches.has_gaps && !self.is_remote
    }

    fn has_untimed_writes(&self) -> bool {
        self.has_untimed_writes
    }

    fn look(&self, path: &RelPath) -> Result<Option<Sight>> {
        look_in(&self.tree.dir(&path.parent())?, path, self.upstream.as_deref())
    }

    fn look_at_all(&self, paths: &[&RelPath]) -> Vec<Option<Sight>> {
        let tree = &self.tree;
        let upstream = self.upstream.as_deref();
        parallel::map_runs(paths, |run| {
            let mut lookups = tree.lookups();
            run.iter().map(|path| look_in(lookups.dir_of(path).ok()??, path, upstream).ok()?).collect()
        })
    }

    fn stat_after_write(&self, path: &RelPath) -> Result<Stat> {
        let (file, _) = self.tree.open_file(path)?;
        writers::stat_after_write(&file).doing("look at", path)
    }

    fn has_writer(&self, path: &RelPath) -> Option<bool> {
        writers::has_writer(&self.tree.open_file(path).ok()?.0)
    }

    fn was_deleted_upstream(&self, path: &RelPath) -> bool {
        self.upstream.as_ref().is_some_and(|upstream| upstream.was_deleted(path))
    }

    fn was_renamed_here(&self, node: &IndexNode) -> bool {
        self.upstream.as_ref().is_some_and(|upstream| upstream.still_has(&node.path, node.stat.inode))
    }

    fn is_awaited(&self, path: &RelPath) -> bool {
        self.upstream.as_ref().is_some_and(|upstream| upstream.is_awaited(path))
    }

    fn glance(&self, nodes: &[IndexNode]) -> Vec<Glance> {
        let tree = &self.tree;
        parallel::map_runs(nodes, |run| {
            let mut lookups = tree.lookups();
            let glance = |IndexNode { path, .. }: &IndexNode| match lookups.dir_of(path) {
                Ok(Some(dir)) => glance_in(dir, path),
                _ => Glance::Unknown,
            };
            run.iter().map(glance).collect()
        })
    }

    fn start_walk(&self) -> Box<dyn DirWalk> {
        // On NFS a stat drops the names that are cached for the top, as a look does for any other directory.
        let _ = stat_of(self.tree.root());
        let mut walk = Walk::new(&self.tree);
        walk.shows_reserved = true;
        Box::new(walk)
    }

    fn restore_if_set_aside(&self, path: &RelPath, path_of: &dyn Fn(u64) -> Option<RelPath>) -> Option<RelPath> {
        aside::restore_if_set_aside(&self.tree, path, path_of)
    }

    fn was_spent(&self, companion: &IndexNode, database: &Stat) -> bool {
        companions::was_spent(&companion.path, &companion.stat, database)
    }
}
