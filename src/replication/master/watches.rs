//! Reads inotify and turns its watches and names into paths.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

use crate::store::{Dir, FileSystem, writers};
use crate::wire::RelPath;

pub enum Notice {
    Changed {
        wrote: bool,
    },
    Created,
    Removed,
    /// The two halves of a rename share a cookie.
    MovedFrom(u32),
    MovedTo(u32),
}

pub enum Report {
    At {
        path: RelPath,
        is_dir: bool,
        notice: Notice,
    },
    /// Events were lost, or a file system went away.
    Incomplete,
}

pub struct Watches {
    /// `None` if the kernel would not give us one. Scans then do all the work.
    inotify: Option<Inotify>,
    paths: HashMap<WatchDescriptor, RelPath>,
    by_path: BTreeMap<Vec<u8>, WatchDescriptor>,
    /// The watches under directories that have left one name and not yet reached another.
    in_transit: HashMap<u32, (RelPath, Vec<(RelPath, WatchDescriptor)>)>,
    buffer: Vec<u8>,
    /// Some directory has no watch.
    pub has_gaps: bool,
    /// Some directory is on a file system where a write through a mapping may leave no stamp.
    pub has_unstamped_writes: bool,
}

impl Watches {
    pub fn new() -> Self {
        let cure = "raise fs.inotify.max_user_instances";
        let inotify = Inotify::init()
            .inspect_err(|error| tracing::warn!("changes are found by scanning only: inotify: {error}; {cure}"))
            .ok();
        let (paths, by_path, in_transit) = Default::default();
        Self {
            has_gaps: inotify.is_none(),
            has_unstamped_writes: false,
            inotify,
            paths,
            by_path,
            in_transit,
            buffer: vec![0; 64 << 10],
        }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    pub fn add(&mut self, dir: &Dir, path: &RelPath) {
        self.has_unstamped_writes |= !writers::stamps_every_mapping(FileSystem::of(dir));
        let Some(inotify) = &self.inotify else { return };
        let content = WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::ATTRIB | WatchMask::EXCL_UNLINK;
        match inotify.watches().add(dir.proc_path(), content | WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE)
        {
            Ok(watch) => self.attach(path.clone(), watch),
            // The scan reports that it cannot list the directory.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            Err(error) if !self.has_gaps => {
                self.has_gaps = true;
                let cure = "raise fs.inotify.max_user_watches";
                tracing::warn!("cannot watch {path} ({error}), so some changes are found only by scanning; {cure}");
            }
            Err(_) => {}
        }
    }

    fn attach(&mut self, path: RelPath, watch: WatchDescriptor) {
        self.detach(&watch);
        if let Some(displaced) = self.by_path.insert(path.as_bytes().into(), watch.clone()) {
            self.paths.remove(&displaced);
        }
        self.paths.insert(watch, path);
    }

    fn detach(&mut self, watch: &WatchDescriptor) -> Option<RelPath> {
        self.paths.remove(watch).inspect(|path| drop(self.by_path.remove(path.as_bytes())))
    }

    fn depart(&mut self, cookie: u32, top: &RelPath) {
        let below = self.by_path.range(top.descendant_keys()).map(|(_, watch)| watch);
        let watches: Vec<_> = below.chain(self.by_path.get(top.as_bytes())).cloned().collect();
        let moving = watches.into_iter().filter_map(|watch| Some((self.detach(&watch)?, watch))).collect();
        self.in_transit.insert(cookie, (top.clone(), moving));
    }

    fn arrive(&mut self, cookie: u32, to: &RelPath) {
        let Some((from, moving)) = self.in_transit.remove(&cookie) else { return };
        for (path, watch) in moving {
            path.rebased(&from, to).into_iter().for_each(|path| self.attach(path, watch.clone()));
        }
    }

    /// The rename with this cookie led out of the tree.
    pub fn give_up_on(&mut self, cookie: u32) {
        for (_, watch) in self.in_transit.remove(&cookie).into_iter().flat_map(|(_, moving)| moving) {
            // It may have been found again, in a directory that had no watch yet.
            if let Some(inotify) = self.inotify.as_ref().filter(|_| !self.paths.contains_key(&watch)) {
                let _ = inotify.watches().remove(watch);
            }
        }
    }

    /// One read's worth. `None` when nothing is waiting.
    pub fn read(&mut self) -> io::Result<Option<Vec<Report>>> {
        let Some(inotify) = &mut self.inotify else { return Ok(None) };
        let events: Vec<_> = match inotify.read_events(&mut self.buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            events => events?.map(|event| event.to_owned()).collect(),
        };
        Ok(Some(events.into_iter().filter_map(|event| self.translate(event)).collect()))
    }

    fn translate(&mut self, event: inotify::EventOwned) -> Option<Report> {
        let has = |flags| event.mask.intersects(flags);
        if has(EventMask::Q_OVERFLOW | EventMask::UNMOUNT) {
            return Some(Report::Incomplete);
        }
        if has(EventMask::IGNORED) {
            self.detach(&event.wd);
        }
        let Ok(path) = self.paths.get(&event.wd)?.join(event.name.as_ref()?.as_encoded_bytes()) else {
            // The path is too long. A scan reports that.
            return has(EventMask::CREATE | EventMask::MOVED_TO).then_some(Report::Incomplete);
        };
        let is_dir = has(EventMask::ISDIR);
        let notice = if has(EventMask::MOVED_FROM) {
            if is_dir {
                self.depart(event.cookie, &path);
            }
            Notice::MovedFrom(event.cookie)
        } else if has(EventMask::MOVED_TO) {
            self.arrive(event.cookie, &path);
            Notice::MovedTo(event.cookie)
        } else if has(EventMask::CREATE) {
            Notice::Created
        } else if has(EventMask::DELETE) {
            Notice::Removed
        } else {
            Notice::Changed {
                wrote: has(EventMask::MODIFY) || (self.has_unstamped_writes && has(EventMask::CLOSE_WRITE)),
            }
        };
        Some(Report::At { path, is_dir, notice })
    }
}
