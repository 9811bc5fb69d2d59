//! A file system in memory, with inotify's queue of events and a virtual clock.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use crate::replication::master::decisions::Moment;
use crate::replication::master::decisions::watcher::{KernelEvent, KernelEventKind, WatchId};
use crate::store::{Error, Result};
use crate::wire::{Kind, Meta, RelPath, Stat, Timestamp};

/// A file's contents. No value is written twice, so the first one names a version wherever it goes.
pub type Words = Vec<u32>;

pub struct ModelInode {
    pub kind: Kind,
    pub words: Words,
    /// What the file held at each earlier mtime.
    versions: BTreeMap<Timestamp, Words>,
    mtime: Timestamp,
    ctime: Timestamp,
    watch: Option<WatchId>,
}

/// A fault that keeps one inode from the master for a time.
#[derive(Clone, Copy)]
pub struct Obstruction {
    pub inode: usize,
    pub until: Instant,
    /// Even a stat fails, so the watcher meets the fault. Otherwise only an open does, as under a file lease.
    pub fails_stat: bool,
}

impl ModelInode {
    fn new(kind: Kind, now: Timestamp) -> Self {
        Self { kind, words: Words::new(), versions: BTreeMap::new(), mtime: now, ctime: now, watch: None }
    }
}

pub struct ModelTree {
    pub names: BTreeMap<RelPath, usize>,
    /// An inode is never freed, so an open file outlives its name.
    pub inodes: Vec<ModelInode>,
    pub events: VecDeque<KernelEvent>,
    /// Events beyond this many are dropped.
    pub most_events: usize,
    pub obstruction: Option<Obstruction>,
    last_watch: i32,
    last_cookie: u32,
    origin: Instant,
    elapsed: Duration,
}

impl ModelTree {
    pub fn new(origin: Instant) -> Self {
        Self {
            names: [(RelPath::ROOT, 0)].into(),
            inodes: vec![ModelInode::new(Kind::Dir, Timestamp::default())],
            events: VecDeque::new(),
            most_events: usize::MAX,
            obstruction: None,
            last_watch: 0,
            last_cookie: 0,
            origin,
            elapsed: Duration::ZERO,
        }
    }

    pub fn now(&self) -> Moment {
        let wall = Timestamp { seconds: self.elapsed.as_secs() as i64, nanos: self.elapsed.subsec_nanos() };
        Moment { instant: self.origin + self.elapsed, wall }
    }

    pub fn pass_time(&mut self, time: Duration) {
        self.elapsed += time;
    }

    /// Returns a time that no other change has.
    fn tick(&mut self) -> Timestamp {
        self.pass_time(Duration::from_micros(1));
        self.now().wall
    }

    pub fn stat_of(&self, inode: usize) -> Stat {
        let ModelInode { kind, ref words, mtime, ctime, .. } = self.inodes[inode];
        Stat { kind, inode: inode as u64, size: words.len() as u64, meta: Meta { mtime, ..Meta::default() }, ctime }
    }

    pub fn words_at(&self, path: &RelPath) -> &Words {
        &self.inodes[self.names[path]].words
    }

    pub fn words_when(&self, inode: usize, mtime: Timestamp) -> &Words {
        self.inodes[inode].versions.get(&mtime).unwrap_or(&self.inodes[inode].words)
    }

    pub fn is_dir(&self, path: &RelPath) -> bool {
        self.names.get(path).is_some_and(|&inode| self.inodes[inode].kind == Kind::Dir)
    }

    /// `top` and all under it, each before those under it.
    pub fn paths_within(&self, top: &RelPath) -> Vec<RelPath> {
        self.names.keys().filter(|path| path.is_within(top)).cloned().collect()
    }

    fn obstruction_of(&self, inode: usize) -> Option<Obstruction> {
        self.obstruction.filter(|fault| fault.inode == inode && self.now().instant < fault.until)
    }

    pub fn stat(&self, path: &RelPath) -> Result<Option<Stat>> {
        let Some(&inode) = self.names.get(path) else { return Ok(None) };
        match self.obstruction_of(inode) {
            Some(fault) if fault.fails_stat => Err(Error::new("look at", path, io::ErrorKind::ResourceBusy)),
            _ => Ok(Some(self.stat_of(inode))),
        }
    }

    pub fn open(&self, path: &RelPath) -> Result<usize> {
        let failure = |cause: io::Error| Err(Error::new("open", path, cause));
        match self.names.get(path) {
            None => failure(rustix::io::Errno::NOENT.into()),
            Some(_) if self.is_dir(path) => failure(io::Error::other("it is not a regular file")),
            Some(&inode) if self.obstruction_of(inode).is_some() => failure(io::ErrorKind::ResourceBusy.into()),
            Some(&inode) => Ok(inode),
        }
    }

    pub fn watch(&mut self, dir: &RelPath) -> WatchId {
        self.last_watch += 1;
        *self.inodes[self.names[dir]].watch.get_or_insert(WatchId(self.last_watch))
    }

    pub fn unwatch(&mut self, watch: WatchId) {
        if let Some(inode) = self.inodes.iter_mut().find(|inode| inode.watch == Some(watch)) {
            inode.watch = None;
            self.queue(KernelEvent { watch, name: None, is_dir: false, kind: KernelEventKind::WatchEnded });
        }
    }

    /// Does what the kernel does when the watching process dies.
    pub fn drop_watches(&mut self) {
        self.events.clear();
        for inode in &mut self.inodes {
            inode.watch = None;
        }
    }

    fn queue(&mut self, event: KernelEvent) {
        if self.events.len() < self.most_events {
            self.events.push_back(event);
        } else if self.events.back().is_none_or(|last| last.kind != KernelEventKind::EventsLost) {
            self.events.push_back(KernelEvent { kind: KernelEventKind::EventsLost, name: None, ..event });
        }
    }

    fn report(&mut self, path: &RelPath, inode: usize, kind: KernelEventKind) {
        if let Some(watch) = self.inodes[self.names[&path.parent()]].watch {
            let is_dir = self.inodes[inode].kind == Kind::Dir;
            self.queue(KernelEvent { watch, name: Some(path.name().into()), is_dir, kind });
        }
    }

    fn touch(&mut self, inode: usize) {
        let now = self.tick();
        self.inodes[inode].mtime = now;
        self.inodes[inode].ctime = now;
    }

    /// Notes that the directory of `path` gained or lost that name.
    fn report_naming(&mut self, path: &RelPath, inode: usize, kind: KernelEventKind) {
        self.touch(self.names[&path.parent()]);
        self.report(path, inode, kind);
    }

    pub fn create(&mut self, path: &RelPath, kind: Kind) {
        let now = self.tick();
        let inode = self.inodes.len();
        self.inodes.push(ModelInode::new(kind, now));
        assert!(self.names.insert(path.clone(), inode).is_none());
        self.report_naming(path, inode, KernelEventKind::Created);
    }

    pub fn write(&mut self, path: &RelPath, change: impl FnOnce(&mut Words)) {
        let inode = self.names[path];
        let file = &mut self.inodes[inode];
        file.versions.insert(file.mtime, file.words.clone());
        change(&mut file.words);
        self.touch(inode);
        self.report(path, inode, KernelEventKind::Modified);
        self.report(path, inode, KernelEventKind::ClosedByWriter);
    }

    /// Removes a file or an empty directory.
    pub fn remove(&mut self, path: &RelPath) {
        let inode = self.names.remove(path).unwrap();
        if let Some(watch) = self.inodes[inode].watch {
            self.unwatch(watch);
        }
        self.report_naming(path, inode, KernelEventKind::Removed);
    }

    pub fn rename(&mut self, from: &RelPath, to: &RelPath) {
        let inode = self.names[from];
        for path in self.paths_within(from) {
            let moved = self.names.remove(&path).unwrap();
            self.names.insert(path.rebased(from, to).unwrap(), moved);
        }
        self.inodes[inode].ctime = self.tick();
        self.last_cookie += 1;
        let cookie = self.last_cookie;
        self.report_naming(from, inode, KernelEventKind::MovedFrom { cookie });
        self.report_naming(to, inode, KernelEventKind::MovedTo { cookie });
    }
}
