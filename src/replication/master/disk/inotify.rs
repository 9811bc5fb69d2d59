//! Owns the inotify instance, and turns its flags into [`KernelEvent`]s.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

use crate::replication::master::decisions::watcher::{KernelEvent, KernelEventKind, WatchId};
use crate::store::Dir;
use crate::wire::RelPath;

const READ_BYTES: usize = 64 << 10;

pub struct KernelWatches {
    /// `None` if the kernel refused an instance. Scans then do all the work.
    inotify: Option<Inotify>,
    descriptors: HashMap<WatchId, WatchDescriptor>,
    buffer: Vec<u8>,
    /// Some directory has no watch.
    pub has_gaps: bool,
}

fn kind_of(mask: EventMask, cookie: u32) -> KernelEventKind {
    match mask {
        _ if mask.intersects(EventMask::Q_OVERFLOW | EventMask::UNMOUNT) => KernelEventKind::EventsLost,
        _ if mask.contains(EventMask::IGNORED) => KernelEventKind::WatchEnded,
        _ if mask.contains(EventMask::MOVED_FROM) => KernelEventKind::MovedFrom { cookie },
        _ if mask.contains(EventMask::MOVED_TO) => KernelEventKind::MovedTo { cookie },
        _ if mask.contains(EventMask::CREATE) => KernelEventKind::Created,
        _ if mask.contains(EventMask::DELETE) => KernelEventKind::Removed,
        _ if mask.contains(EventMask::MODIFY) => KernelEventKind::Modified,
        _ if mask.contains(EventMask::CLOSE_WRITE) => KernelEventKind::ClosedByWriter,
        _ => KernelEventKind::AttributesChanged,
    }
}

impl KernelWatches {
    pub fn new() -> Self {
        let inotify = Inotify::init();
        if let Err(error) = &inotify {
            let cure = "raise fs.inotify.max_user_instances";
            tracing::warn!("changes are found by scanning only: inotify: {error}; {cure}");
        }
        Self {
            has_gaps: inotify.is_err(),
            inotify: inotify.ok(),
            descriptors: HashMap::new(),
            buffer: vec![0; READ_BYTES],
        }
    }

    /// Readable when events are waiting.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Returns `None` if the kernel refuses. `path` is only for the log.
    pub fn add(&mut self, dir: &Dir, path: &RelPath) -> Option<WatchId> {
        let contents = WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::ATTRIB | WatchMask::EXCL_UNLINK;
        let names = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
        match self.inotify.as_ref()?.watches().add(dir.proc_path(), contents | names) {
            Ok(descriptor) => {
                let watch = WatchId(descriptor.get_watch_descriptor_id());
                self.descriptors.insert(watch, descriptor);
                return Some(watch);
            }
            // The scan reports that it cannot list the directory.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            Err(error) if !self.has_gaps => {
                self.has_gaps = true;
                let cure = "raise fs.inotify.max_user_watches";
                tracing::warn!("cannot watch {path} ({error}), so some changes are found only by scanning; {cure}");
            }
            Err(_) => {}
        }
        None
    }

    pub fn remove(&mut self, watch: WatchId) {
        if let Some(inotify) = &self.inotify
            && let Some(descriptor) = self.descriptors.remove(&watch)
        {
            let _ = inotify.watches().remove(descriptor);
        }
    }

    /// Returns one read's worth of events, which is none if nothing is waiting.
    pub fn read(&mut self) -> io::Result<Vec<KernelEvent>> {
        let Some(inotify) = &mut self.inotify else { return Ok(Vec::new()) };
        let raw_events = match inotify.read_events(&mut self.buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(Vec::new()),
            read => read?,
        };
        let mut events = Vec::new();
        for raw in raw_events {
            let watch = WatchId(raw.wd.get_watch_descriptor_id());
            let kind = kind_of(raw.mask, raw.cookie);
            if kind == KernelEventKind::WatchEnded {
                self.descriptors.remove(&watch);
            }
            let name = raw.name.map(|name| name.as_encoded_bytes().to_vec());
            events.push(KernelEvent { watch, name, is_dir: raw.mask.contains(EventMask::ISDIR), kind });
        }
        Ok(events)
    }
}
