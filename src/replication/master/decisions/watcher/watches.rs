//! Knows the path of each watched directory, also across renames, and so the path of each kernel event.
//! This module touches only the [`WatchedDisk`] that it is given.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::disk::{KernelEvent, KernelEventKind, WatchId, WatchedDisk, Watching};
use crate::wire::{Kind, RelPath};

/// A kernel event with its path worked out.
pub enum PathEvent {
    /// `kind` only tells a directory from anything else.
    At { path: RelPath, kind: Kind, what: KernelEventKind },
    /// Something happened that only a scan can find.
    Incomplete,
}

/// The watches at and under a directory that has left one name and not yet reached another.
struct Transit {
    from: RelPath,
    watches: Vec<(WatchId, RelPath)>,
}

#[derive(Default)]
pub struct Watches {
    paths: HashMap<WatchId, RelPath>,
    by_path: BTreeMap<Vec<u8>, WatchId>,
    /// By the cookie of the rename.
    in_transit: HashMap<u32, Transit>,
    /// The watches whose directories may have been renamed among lost events.
    unverified: HashSet<WatchId>,
}

impl Watches {
    /// Call when the kernel has just given this watch for this path.
    pub fn attach(&mut self, path: RelPath, watch: WatchId) {
        self.unverified.remove(&watch);
        self.set_path(path, watch);
    }

    fn set_path(&mut self, path: RelPath, watch: WatchId) {
        self.detach(watch);
        if let Some(displaced) = self.by_path.insert(path.as_bytes().into(), watch) {
            self.paths.remove(&displaced);
        }
        self.paths.insert(watch, path);
    }

    fn detach(&mut self, watch: WatchId) -> Option<RelPath> {
        let path = self.paths.remove(&watch)?;
        self.by_path.remove(path.as_bytes());
        Some(path)
    }

    fn depart(&mut self, cookie: u32, top: &RelPath) {
        let below = self.by_path.range(top.descendant_keys()).map(|(_, watch)| watch);
        let moving: Vec<_> = below.chain(self.by_path.get(top.as_bytes())).copied().collect();
        let watches = moving.into_iter().filter_map(|watch| Some((watch, self.detach(watch)?))).collect();
        self.in_transit.insert(cookie, Transit { from: top.clone(), watches });
    }

    fn arrive(&mut self, cookie: u32, to: &RelPath) {
        let Some(Transit { from, watches }) = self.in_transit.remove(&cookie) else { return };
        for (watch, path) in watches {
            if let Some(path) = path.rebased(&from, to) {
                self.set_path(path, watch);
            }
        }
    }

    /// Ends a rename that led out of the tree, and returns the watches that are of no more use.
    pub fn abandon(&mut self, cookie: u32) -> Vec<WatchId> {
        let Some(transit) = self.in_transit.remove(&cookie) else { return Vec::new() };
        // A directory may have been found again, inside one that had no watch yet.
        transit.watches.into_iter().map(|(watch, _)| watch).filter(|watch| !self.paths.contains_key(watch)).collect()
    }

    fn doubt_all(&mut self) {
        let in_transit = self.in_transit.values().flat_map(|transit| &transit.watches).map(|(watch, _)| watch);
        self.unverified = self.paths.keys().chain(in_transit).copied().collect();
    }

    /// Detaches a watch whose directory has left its path unheard, because its events would name the wrong files.
    /// The scan that follows the loss attaches the watch again, and finds what those events were about.
    fn verify(&mut self, watch: WatchId, disk: &mut dyn WatchedDisk) {
        if let Some(path) = self.paths.get(&watch)
            && self.unverified.remove(&watch)
            && !matches!(disk.watch(path), Watching::Watched(found) if found == watch)
        {
            self.detach(watch);
        }
    }

    /// Returns `None` for an event that says nothing about the tree.
    pub fn translate(&mut self, event: KernelEvent, disk: &mut dyn WatchedDisk) -> Option<PathEvent> {
        match event.kind {
            KernelEventKind::EventsLost => {
                self.doubt_all();
                return Some(PathEvent::Incomplete);
            }
            KernelEventKind::WatchEnded => {
                self.detach(event.watch);
                return None;
            }
            _ => self.verify(event.watch, disk),
        }
        let Ok(path) = self.paths.get(&event.watch)?.join(&event.name?) else {
            // The path is too long. A scan reports that.
            let is_new = matches!(event.kind, KernelEventKind::Created | KernelEventKind::MovedTo { .. });
            return is_new.then_some(PathEvent::Incomplete);
        };
        match event.kind {
            KernelEventKind::MovedFrom { cookie } if event.is_dir => self.depart(cookie, &path),
            KernelEventKind::MovedTo { cookie } => self.arrive(cookie, &path),
            _ => {}
        }
        let kind = if event.is_dir { Kind::Dir } else { Kind::File };
        Some(PathEvent::At { path, kind, what: event.kind })
    }
}
